"""The forward of small heads takes a third warpgroup where few rows go to waste."""

import pytest
from judge import Case, check

LONG = Case(batch=1, heads=1, queries=1030, keys=200, gradients=(), lse=True, sharpness=2)


@pytest.mark.parametrize(
    ("case", "is_tall"),
    [
        (LONG.but(mask_type="causal_bottom_right", queries=2060), True),
        (LONG.but(mask_type="causal", queries=2050, keys=700), True),
        (LONG.but(format="thd", mask_type="padding", batch=3, lengths_q=(1030, 0, 5)), True),
        (LONG.but(mask_type="causal", queries=2060, window=(100, 0)), False),
        (LONG.but(mask_type="causal"), False),
        (LONG.but(queries=512), False),
    ],
    ids=["long", "across the diagonal", "packed", "narrow window", "short and causal", "short"],
)
def test_the_rule(hopper_target, case, is_tall):
    (forward,) = check(case, hopper_target)
    assert forward.kernel == f"hopper_forward{'_tall' * is_tall}_plain_bf16_d64"
