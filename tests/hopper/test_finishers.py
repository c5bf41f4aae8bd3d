"""The backward writes the dQ of early heads while it works on later ones."""

import emulation
import pytest
from judge import Case, Target, check

WAVES = Case(batch=2, heads=4, kv_heads=2, queries=260, mask_type="causal")
CASES = {
    "dense": WAVES.but(head_dim=72),
    "packed": WAVES.but(batch=4, heads=3, kv_heads=3, format="thd", mask_type="padding", gaps=True),
    "masked": WAVES.but(batch=4, heads=3, kv_heads=3, mask_type="padding", padding="holes"),
}


@pytest.mark.emulated_hopper
@pytest.mark.parametrize(
    ("name", "order"), [*zip(CASES, emulation.HARSH_SCHEDULES, strict=True)], ids=str
)
def test_in_any_order_of_warps(name, order):
    with emulation.schedule(**emulation.HARSH_SCHEDULES[order]):
        _, backward = check(CASES[name], Target("ck-v3", "cpu"))
    assert backward.kernel.startswith("hopper_backward")


@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize("padding", ["cu_seqlens", "right"])
def test_rows_past_the_end_need_no_sums(hopper_target, padding, head_dim):
    lengths = {"batch": 6, "lengths_q": (0, 16, 17, 128, 129, 260), "mask_type": "padding"}
    check(WAVES.but(**lengths, padding=padding, head_dim=head_dim), hopper_target)


@pytest.mark.gpu
@pytest.mark.parametrize("head_dim", [40, 80, 96, 128, 256])
@pytest.mark.parametrize("name", CASES)
def test_on_a_full_gpu(name, head_dim):
    case = CASES[name].but(batch=24, heads=32, kv_heads=16, head_dim=head_dim)
    check(case, Target("ck-v3", "cuda").or_skip())
