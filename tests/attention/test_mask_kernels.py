"""The GPU kernels that follow lists of a mask's tiles."""

import dataclasses
from contextlib import nullcontext

import emulation
import pytest
import torch
from judge import Case, check, make_inputs, run
from judge.layouts import stored_transposed

import transformer_engine_rocm.pytorch as te

TILE = 128
MASKED = Case(batch=1, heads=2, kv_heads=1, queries=400, mask_type="arbitrary", sharpness=2)
WINDOWED = {"mask_type": "causal_bottom_right", "window": (150, 0), "mask_shape": "11qk"}
PACKED = {"format": "thd", "batch": 3, "lengths_q": (300, 0, 70), "gaps": True, "spare_rows": 9}
CASES = {
    "shared by heads": MASKED.but(head_dim=128, lse=True, softmax_type="learnable"),
    "one for each head": MASKED.but(mask_shape="1hqk", queries=270, keys=300),
    "under a window": MASKED.but(**WINDOWED, heads=1, queries=300, keys=448),
    "packed": MASKED.but(**PACKED, heads=1, dtype=torch.float16, head_dim=88),
    "heads of 72": MASKED.but(heads=1, queries=260, head_dim=72),
    "one row for all": MASKED.but(mask_shape="b11k", batch=2, heads=1, queries=140, keys=400),
    "one column for all": MASKED.but(mask_shape="11q1", heads=1, keys=140),
    "key-major": MASKED.but(transposed_pairs=True, heads=1, queries=260, head_dim=192),
    "with dropout": MASKED.but(dropout=0.1, heads=1, queries=260),
    "with dropout, at 256": MASKED.but(dropout=0.1, heads=1, queries=260, head_dim=256),
    "with softcap": MASKED.but(softcap=5.0, heads=1, queries=260, head_dim=128),
    "with ALiBi and dropout": MASKED.but(bias_type="alibi", dropout=0.2, heads=2),
    "with both, at 128": MASKED.but(
        bias_type="alibi", dropout=0.2, heads=2, head_dim=128, dtype=torch.float16
    ),
    "with ALiBi": MASKED.but(bias_type="alibi", queries=140, keys=260, head_dim=128, lse=True),
    "with a bias": MASKED.but(bias_type="post_scale_bias", heads=1, queries=264, head_dim=128),
}


def with_tiles(case, device):
    """Hidden, shown and partial tiles in turn, from another one in each row and plane."""
    inputs = make_inputs(case, device)
    planes, rows, columns = torch.meshgrid(
        torch.arange(inputs.mask[..., 0, 0].numel(), device=device),
        *(torch.arange(size, device=device) // TILE for size in inputs.mask.shape[2:]),
        indexing="ij",
    )
    kind = ((planes + rows * 2 + columns) % 3).view(inputs.mask.shape)
    mask = (kind == 0) | (kind == 2) & inputs.mask
    return dataclasses.replace(
        inputs, mask=stored_transposed(mask, 2, 3) if case.transposed_pairs else mask
    )


@pytest.mark.parametrize("name", CASES)
def test_hidden_shown_and_partial_tiles(gpu_target, name):
    check(CASES[name], gpu_target, with_tiles(CASES[name], gpu_target.device))


@pytest.mark.parametrize("blocks", [(128, 128), (48, 200)], ids=str)
def test_a_block_mask(gpu_target, blocks):
    check(MASKED.but(heads=1, mask_blocks=blocks, as_block_mask=True), gpu_target)


def test_hidden_tiles_are_never_read(gpu_target):
    """Even a weight of zero would spread the NaN of the second document."""
    inputs = make_inputs(MASKED.but(heads=1, queries=3 * TILE), gpu_target.device)
    document = torch.arange(3 * TILE, device=gpu_target.device) // TILE % 2
    inputs.mask = (document[:, None] != document)[None, None]
    expected = run(inputs, gpu_target.backend)
    for tensor in (*inputs.tensors.values(), inputs.d_out):
        tensor.detach()[:, document == 1] = torch.nan
    with te.record_attention() as calls:
        results = run(inputs, gpu_target.backend)
    assert ["mask" in call.kernel for call in calls] == [True, True]
    for name, result in results.items():
        torch.testing.assert_close(result[:, document == 0], expected[name][:, document == 0])


PADDED = MASKED.but(batch=2, queries=300, lengths_q=(100, 290), mask_type="padding_causal")
BIAS_AND_DROPOUT = {"bias_type": "post_scale_bias", "dropout": 0.1}
CROSSED = {"keys": 200, "lengths_kv": (190, 60)}


@pytest.mark.parametrize(
    "case",
    [
        PADDED.but(padding="right", head_dim=128),
        PADDED.but(padding="left", **CROSSED, heads=1, softmax_type="learnable", lse=True),
        PADDED.but(padding="holes", **CROSSED, heads=1, mask_type="padding_causal_bottom_right"),
        PADDED.but(padding="holes", lengths_q=(0, 140), queries=150, heads=1, head_dim=256),
        PADDED.but(padding="left", heads=1, head_dim=256, dropout=0.1, dtype=torch.float16),
        PADDED.but(padding="holes", queries=296, bias_type="post_scale_bias", head_dim=32),
        PADDED.but(padding="left", queries=296, heads=1, **BIAS_AND_DROPOUT),
        PADDED.but(padding="left", **CROSSED, bias_type="alibi", mask_type="padding", slopes="bh"),
        PADDED.but(padding="holes", heads=1, bias_type="alibi", bottom_right_diagonal=True),
        PADDED.but(padding="right", queries=296, heads=1, head_dim=128, **BIAS_AND_DROPOUT),
    ],
    ids=repr,
)
def test_hopper_takes_padding_masks(hopper_target, case):
    assert all("_mask_" in call.kernel for call in check(case, hopper_target))


def test_sums_along_lists_repeat_bit_for_bit(hopper_target):
    case = MASKED.but(deterministic=True, queries=200, keys=700, mask_shape="1hqk")
    inputs = with_tiles(case, hopper_target.device)
    check(case, hopper_target, inputs)
    expected = run(inputs, "ck-v3")
    for schedule in emulation.HARSH_SCHEDULES.values():
        with emulation.schedule(**schedule) if hopper_target.device == "cpu" else nullcontext():
            results = run(inputs, "ck-v3")
        assert all(torch.equal(results[name], expected[name]) for name in expected)
