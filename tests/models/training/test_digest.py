"""Content digests."""

import torch

from isp2npu_models.training.digest import compute_digest


def test_digest_depends_on_all_content():
    values = torch.zeros(5000)
    changed = values.index_fill(0, torch.tensor(2500), 1)
    assert compute_digest({"a": values, "b": 1}) == compute_digest({"b": 1, "a": values.clone()})
    variants = [values, changed, values.view(50, 100), [[1], 2], [1, [2]], "1", 1, None]
    assert len(set(map(compute_digest, variants))) == len(variants)
