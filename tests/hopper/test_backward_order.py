"""Whatever the order of a backward's key tiles, each goes out once."""

import pytest
from judge import Case, Target, check

# Several heads before the last wave, and enough tiles in it for runs.
LONG = Case(batch=1, heads=3, kv_heads=3, queries=20, keys=1100)
PACKED = {"format": "thd", "batch": 4, "lengths_q": (20, 3, 0, 9), "lengths_kv": (700, 0, 140, 300)}
CASES = {
    "dense": LONG.but(mask_type="causal_bottom_right", heads=3, kv_heads=1, batch=2),
    "packed": LONG.but(**PACKED, mask_type="padding_causal_bottom_right", gaps=True),
    "masked": LONG.but(mask_type="arbitrary", mask_blocks=(16, 128)),
}


@pytest.mark.parametrize("name", CASES)
def test_few_heads(hopper_target, name):
    _, backward = check(CASES[name], hopper_target)
    assert backward.kernel.startswith("hopper_backward")


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("groups", "group"), [(29, 3), (40, 2), (7, 1)])
def test_many_heads(name, groups, group):
    case = CASES[name].but(heads=groups * group, kv_heads=groups, head_dim=128, queries=900)
    check(case, Target("ck-v3", "cuda").or_skip())
