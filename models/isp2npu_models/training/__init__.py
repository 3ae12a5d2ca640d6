"""Shared training code: the loop, checkpoints, weight files, losses and distillation."""
