"""The backward cuts its sweeps over the queries where few keys would leave the GPU idle."""

import pytest
from judge import Case, check

CROSS = Case(batch=1, heads=2, kv_heads=1, queries=2500, keys=77, sharpness=2)
PACKED = {"format": "thd", "mask_type": "padding", "gaps": True, "batch": 3}


@pytest.mark.parametrize(
    "case",
    [
        CROSS.but(softmax_type="learnable", lse=True),
        CROSS.but(head_dim=80, queries=1200, gradients=("q", "v")),
        CROSS.but(head_dim=128, queries=2100, keys=400, mask_type="padding"),
        CROSS.but(**PACKED, heads=4, lengths_q=(2500, 0, 100), lengths_kv=(77, 5, 20)),
    ],
    ids=repr,
)
def test_parts_add_up(hopper_target, case):
    _, backward = check(case, hopper_target)
    assert "backward_part" in backward.kernel
