"""Accuracy evaluation of a compiled model against its float model, and cost estimation.

`comparison.Comparison` runs both models. The evaluators in `tasks` accumulate each task's metrics,
and `verdict.BoundChecker` applies the bounds and records the outcome in a `results.Verification`.
"""
