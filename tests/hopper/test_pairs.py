"""A long forward runs in pairs of blocks that share their loads of K and V."""

import pytest
import torch
from judge import Case, check, make_inputs, run

pytestmark = pytest.mark.gpu

GROUPED = Case(batch=3, heads=12, kv_heads=2, queries=1100, head_dim=128, gradients=(), lse=True)
CAUSAL = GROUPED.but(mask_type="causal", sharpness=2)
PACKED = CAUSAL.but(format="thd", mask_type="padding_causal", batch=40, gaps=True, spare_rows=150)
MASKED = GROUPED.but(mask_type="arbitrary", mask_blocks=(256, 128))
UNGROUPED = GROUPED.but(kv_heads=12, queries=1000, keys=1100)
PAIRED = {
    "causal": CAUSAL,
    "one tile each": CAUSAL.but(batch=1, heads=2, kv_heads=1, queries=66 * 128 - 5),
    "keyless tiles": CAUSAL.but(mask_type="causal_bottom_right", queries=1500, keys=1030),
    "window and sinks": CAUSAL.but(window=(100, 0), softmax_type="learnable", max_logit=True),
    "packed": PACKED.but(lengths_q=(1100, *[0, 1, 129, 7] * 9, 300, 0, 2)),
    "one step each": PACKED.but(batch=301, lengths_q=(1100, *[30] * 300), gaps=False),
    "masked": MASKED,
    "block mask": MASKED.but(as_block_mask=True, mask_shape="11qk"),
    "neighbouring tiles": UNGROUPED,
    "odd groups": UNGROUPED.but(kv_heads=4),
}
ALONE = {
    "few keys": GROUPED.but(keys=500),
    "few tiles": GROUPED.but(batch=1, heads=2),
    "odd tiles": UNGROUPED.but(queries=1100),
    "causal, ungrouped": UNGROUPED.but(mask_type="causal"),
    "a mask for each head": MASKED.but(mask_shape="1hqk"),
    "padding": GROUPED.but(mask_type="padding", padding="holes"),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("head_dim", [104, 256])
@pytest.mark.parametrize("name", PAIRED)
def test_in_pairs(hopper, name, head_dim, dtype):
    (forward,) = check(PAIRED[name].but(head_dim=head_dim, dtype=dtype), hopper)
    assert forward.kernel.startswith("hopper_forward_pair_")


@pytest.mark.parametrize("name", ALONE)
def test_alone(hopper, name):
    (forward,) = check(ALONE[name], hopper)
    assert "pair" not in forward.kernel


@pytest.mark.parametrize("name", ["packed", "one step each", "masked"])
def test_pairs_repeat_beside_other_work(hopper, name):
    inputs, busy = make_inputs(PAIRED[name], "cuda"), torch.ones(1 << 24, device="cuda")
    first = run(inputs, "ck-v3")["out"]
    for _ in range(50):
        with torch.cuda.stream(torch.cuda.Stream()):
            busy.sin_()
        assert torch.equal(run(inputs, "ck-v3")["out"], first)
    torch.cuda.synchronize()
