"""The table of effort levels."""

from itertools import pairwise

from isp2npu import Recipe
from isp2npu.config.effort import EFFORT_BUDGETS


def test_budgets_cover_recipe_levels_in_ascending_order():
    schema = Recipe.model_json_schema()["$defs"]["Effort"]
    assert list(EFFORT_BUDGETS) == schema["enum"]
    for lower, higher in pairwise(EFFORT_BUDGETS.values()):
        assert lower.max_samples < higher.max_samples
        assert lower.max_tuning_steps < higher.max_tuning_steps
        assert lower.quantizer.max_rows < higher.quantizer.max_rows
