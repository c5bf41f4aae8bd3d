"""With few keys, the backward cuts its sweeps over the queries, or needs no sums for dQ."""

from unittest import mock

import pytest
import torch
from judge import Case, check, make_inputs

import transformer_engine_rocm.pytorch as te
from transformer_engine_rocm._attention.fused import launch

CROSS = Case(batch=1, heads=2, kv_heads=1, queries=2500, keys=77, sharpness=2)
WINDOWS = Case(batch=5, heads=4, kv_heads=2, queries=49, sharpness=2)
PACKED = {"format": "thd", "mask_type": "padding", "gaps": True, "batch": 3}
PADDED = {
    "mask_type": "padding",
    "queries": 300,
    "lengths_q": (300, 0, 17, 129, 64),
    "lengths_kv": (100, 50, 0, 1, 65),
}


@pytest.mark.parametrize(
    "case",
    [
        CROSS.but(keys=129, softmax_type="learnable", lse=True),
        CROSS.but(head_dim=80, queries=2400, keys=200, gradients=("q", "v")),
        CROSS.but(head_dim=128, queries=2100, keys=400, mask_type="padding"),
        CROSS.but(**PACKED, heads=4, lengths_q=(2500, 0, 100), lengths_kv=(77, 5, 20)),
    ],
    ids=repr,
)
def test_parts_add_up(hopper_target, case):
    _, backward = check(case, hopper_target)
    assert "backward_part" in backward.kernel


@pytest.mark.parametrize(
    "changes",
    [
        {"head_dim": 40, "keys": 128, "format": "sbhd", "layout": "2hd"},
        {"head_dim": 88, "keys": 1, "dtype": torch.float16, "softmax_type": "off-by-one"},
        {"head_dim": 120, "head_dim_v": 64, "queries": 1201},
        {"head_dim": 128, "gradients": ("k", "v")},
        {"head_dim": 72, "gradients": ("q", "v"), "softmax_type": "learnable", "lse": True},
    ],
    ids=str,
)
def test_one_tile_of_keys_writes_the_queries_gradient_itself(hopper_target, changes):
    inputs = make_inputs(CROSS.but(**changes), hopper_target.device)
    with mock.patch.object(launch, "allocate_workspace", wraps=launch.allocate_workspace) as spy:
        _, backward = check(inputs.case, hopper_target, inputs)
    sums_bytes = CROSS.heads * inputs.case.queries * (64 if changes["head_dim"] < 64 else 128) * 4
    assert "backward_short" in backward.kernel and spy.call_args.args[1] < sums_bytes


@pytest.mark.parametrize(
    "case",
    [
        WINDOWS.but(head_dim=32, bias_type="post_scale_bias"),
        WINDOWS.but(head_dim=24, bias_type="pre_scale_bias", mask_type="causal", queries=128),
        WINDOWS.but(head_dim=64, bias_type="post_scale_bias", dtype=torch.float16, queries=100),
        WINDOWS.but(head_dim=64, mask_type="causal_bottom_right", queries=70, keys=128),
        WINDOWS.but(head_dim=128, queries=128),
        WINDOWS.but(dropout=0.3),
    ],
    ids=repr,
)
def test_so_do_short_sequences(hopper_target, case):
    # Enough for a block to run on from one tile into the next.
    batch = case.batch * (30 if hopper_target.device == "cuda" else 1)
    _, backward = check(case.but(batch=batch), hopper_target)
    assert "backward_short" in backward.kernel


@pytest.mark.parametrize(
    "changes",
    [
        {"dropout": 0.3},
        {"dropout": 0.3, "dtype": torch.float16, "head_dim": 40, "lse": True},
        {"bias_type": "post_scale_bias", "head_dim": 32},
        {"bias_type": "pre_scale_bias", "dtype": torch.float16},
    ],
    ids=str,
)
def test_its_parts_add_up_with_each_feature(hopper_target, changes):
    _, backward = check(CROSS.but(**changes), hopper_target)
    assert "backward_short" in backward.kernel


@pytest.mark.parametrize(
    "changes",
    [
        {"mask_type": "causal_bottom_right", "queries": 300, "keys": 40},
        {"window": (10, 0), "queries": 300, "keys": 40, "head_dim": 80},
        {**PADDED, "padding": "right"},
        {**PADDED, "padding": "left", "dropout": 0.1},
        {**PADDED, "padding": "holes", "bias_type": "post_scale_bias", "head_dim": 32},
        {**PADDED, "padding": "cu_seqlens", "dropout": 0.1, "gradients": ("k", "v")},
        {**PADDED, **PACKED, "batch": 5, "mask_type": "padding_causal", "spare_rows": 300},
        {"mask_type": "arbitrary", "mask_shape": "bhqk", "mask_blocks": (128, 64), "queries": 400},
    ],
    ids=str,
)
def test_queries_that_it_skips_get_zeros(hopper_target, changes):
    _, backward = check(WINDOWS.but(**{"keys": 100, **changes}), hopper_target)
    assert "backward_short" in backward.kernel


@pytest.mark.parametrize(("kernel_set", "follows_row"), [("", False), ("kernel_set: 1", True)])
def test_a_row_from_before_the_kernel_does_not_keep_it_out(
    hopper_target, tmp_path, monkeypatch, kernel_set, follows_row
):
    def explain(keys):
        q, kv = (
            torch.empty(rows, 1, 2, 64, dtype=torch.bfloat16, device=hopper_target.device)
            for rows in (4096, keys)
        )
        module = te.DotProductAttention(2, 64, attn_mask_type="no_mask", attention_type="cross")
        return module.explain(q.requires_grad_(), kv, kv)

    (kind,) = {explain(keys).orders[1].kind for keys in (77, 200, 1000)}
    lines = ["version: 1", "device: sm_90", kernel_set, f"{kind} -> aotriton=1us ck-v3=2us", "end"]
    (tmp_path / "table.txt").write_text("\n".join(lines))
    monkeypatch.setenv("NVTE_BACKEND_TABLE", str(tmp_path / "table.txt"))
    assert explain(77).backward == "ck-v3"  # Its kernel is newer than either row.
    assert explain(200).backward == ("aotriton" if follows_row else "ck-v3")
    assert explain(1000).backward == "aotriton"  # No new kernel serves this one.


@pytest.mark.parametrize("options", [{}, {"attention_dropout": 0.1}, {"softcap": 9.0}], ids=str)
def test_nor_does_a_row_from_before_the_masked_kernels(
    hopper_target, tmp_path, monkeypatch, options
):
    q = torch.empty(83, 1, 2, 64, dtype=torch.bfloat16, device=hopper_target.device)
    mask = torch.zeros(1, 1, 83, 83, dtype=torch.bool, device=q.device)
    module = te.DotProductAttention(2, 64, attn_mask_type="arbitrary", **options)
    call = q.requires_grad_(), q, q, mask
    rows = [f"{order.kind} -> aotriton=1us ck-v3=2us" for order in module.explain(*call).orders]
    (tmp_path / "table.txt").write_text("\n".join(["version: 1", "device: sm_90", *rows, "end"]))
    monkeypatch.setenv("NVTE_BACKEND_TABLE", str(tmp_path / "table.txt"))
    explanation = module.explain(*call)
    assert (explanation.forward, explanation.backward) == ("ck-v3", "ck-v3")
