"""Inputs from bug reports against other attention libraries, shrunk where the fault survives."""

import pytest
import torch
from judge import Case, assert_ran, assert_result, check, make_inputs, run

import transformer_engine_rocm.pytorch as te

HALF, FLOAT = torch.float16, torch.float32
PACKED = Case(format="thd", mask_type="padding")


def test_views_of_one_multi_query_projection(target):
    case = Case(HALF, "sbhd", "joined_heads", batch=1, heads=16, kv_heads=1, queries=256)
    check(case.but(mask_type="causal"), target)


@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_only_one_input_is_transposed(target, name):
    inputs = make_inputs(Case(format="bhsd", batch=1, heads=16, queries=62), target.device)
    stored = inputs.tensors[name].detach().transpose(1, 2).contiguous()
    inputs.tensors[name] = stored.transpose(1, 2).requires_grad_()
    check(inputs.case, target, inputs)


def test_keys_and_values_broadcast_over_the_batch(target):
    inputs = make_inputs(Case(batch=3), target.device)
    for name in "kv":
        inputs.tensors[name] = inputs.tensors[name].detach()[:1].expand(3, -1, -1, -1)
        inputs.tensors[name].requires_grad_()
    check(inputs.case, target, inputs)


@pytest.mark.parametrize("layout", ["transposed", "sliced", "unaligned", "strided_channels"])
def test_strided_incoming_gradient(target, layout):
    check(Case(HALF, queries=32, kv_heads=1, head_dim=128, d_out_layout=layout), target)


def test_incoming_gradient_of_a_plain_sum(target):
    case = Case(batch=1, queries=5, heads=2, head_dim=8, mask_type="causal")
    inputs = make_inputs(case, target.device)
    inputs.d_out = inputs.d_out.new_ones(()).expand_as(inputs.d_out)
    check(case, target, inputs)


@pytest.mark.parametrize("case", [Case(), PACKED], ids=["dense", "packed"])
def test_strided_last_axis_in_both_passes(target, case):
    check(case.but(queries=64, head_dim=32, layout="strided_channels"), target)


@pytest.mark.parametrize("mirrored", [False, True])
def test_sequences_with_keys_but_no_queries(target, mirrored):
    few, many = (0, 151, 105, 0), (317, 218, 105, 384)
    case = PACKED.but(batch=4, kv_heads=1, head_dim=256)
    lengths_q, lengths_kv = (many, few) if mirrored else (few, many)
    check(case.but(lengths_q=lengths_q, lengths_kv=lengths_kv), target)


def test_buffer_longer_than_the_last_sequence(target):
    check(PACKED.but(batch=3, heads=2, lengths_q=(144, 288, 512), spare_rows=2), target)


def test_nan_in_unused_cache_slots(target):
    case = Case(batch=4, heads=8, queries=1, keys=128, mask_type="padding")
    check(case.but(lengths_q=(1, 1, 1, 1), lengths_kv=(32, 64, 96, 48)), target)


@pytest.mark.parametrize("mask_type", ["causal", "padding_causal"])
def test_several_documents_in_one_dense_row_are_an_error(target, mask_type):
    x = torch.zeros(2048, 1, 16, 64, dtype=HALF, device=target.device)
    cu = torch.tensor([0, 300, 1100, 2048], dtype=torch.int32, device=target.device)
    with pytest.raises(ValueError, match=r"cu_seqlens_q has shape \[4\]; expected \[2\]"):
        te.attention(x, x, x, attn_mask_type=mask_type, cu_seqlens_q=cu, backend=target.backend)


def test_rows_hidden_whole_by_a_mask(target):
    case = Case(batch=1, heads=1, queries=8, head_dim=8, mask_type="arbitrary", lse=True)
    inputs = make_inputs(case, target.device)
    inputs.mask[:, :, :4], inputs.mask[:, :, 4:] = False, True
    check(case, target, inputs)


def test_rows_hidden_whole_by_the_lowest_bias(target):
    case = Case(FLOAT, queries=8, bias_type="post_scale_bias", bias_shape="b1qk", lse=True)
    inputs = make_inputs(case, target.device)
    inputs.tensors["bias"].detach()[0, :, :3] = torch.finfo(FLOAT).min
    check(case, target, inputs)


@pytest.mark.parametrize("mask_type", ["padding_causal", "padding_causal_bottom_right"])
def test_causal_with_more_queries_than_keys(target, mask_type):
    case = PACKED.but(dtype=HALF, batch=3, heads=1, head_dim=32, mask_type=mask_type, sharpness=3)
    check(case.but(lengths_q=(76, 34, 146), lengths_kv=(1, 1, 1)), target)


def test_hidden_keys_weigh_nothing_beside_very_low_scores(target):
    inputs = make_inputs(Case(FLOAT, mask_type="causal"), target.device)
    inputs.tensors["q"].detach()[..., 0] = 400
    inputs.tensors["k"].detach()[..., 0] = -400
    check(inputs.case, target, inputs)


@pytest.mark.parametrize("keys", [1, 200])
def test_huge_finite_scores(target, keys):
    case = Case(queries=3, keys=keys, head_dim=16, scale=0.25)
    # PyTorch's kernels keep a rounded log-sum-exp, which their backward cannot recover from.
    case = case.but(gradients=() if target.backend == "flash" else ("v",))
    inputs = make_inputs(case, target.device)
    for name in "qk":
        inputs.tensors[name].detach().fill_(133120)
    check(case, target, inputs)


@pytest.mark.parametrize("left", [0, 1, 2, 128])
def test_window_includes_both_ends(target, left):
    zeros = torch.zeros(256, 1, 1, 256, dtype=torch.bfloat16, device=target.device)
    one_hot = torch.eye(256).to(zeros).view_as(zeros)
    with te.record_attention() as calls, target.skipping_refusals():
        weights = te.attention(zeros, zeros, one_hot, window_size=(left, 0), backend=target.backend)
    assert_ran(calls, target.backend, ["forward"])
    band = torch.ones(256, 256, dtype=torch.bool, device=target.device).tril().triu(-left)
    assert torch.equal(weights[:, 0, 0] != 0, band)
    check(Case(mask_type="causal", window=(left, 0), queries=256, heads=2), target)


@pytest.mark.parametrize(
    "kv_heads, keys, head_dim", [(2, 4096, 16), (4, 1024, 128), (12, 1024, 128)]
)
def test_one_token_with_groups_of_any_size(target, kv_heads, keys, head_dim):
    case = Case(batch=1, heads=12, kv_heads=kv_heads, queries=1, keys=keys, head_dim=head_dim)
    check(case, target)


@pytest.mark.parametrize("head_dim", [6, 576])
def test_unusual_head_sizes(target, head_dim):
    check(Case(batch=1, heads=16, queries=40, head_dim=head_dim), target)


@pytest.mark.parametrize("far_axis", [0, 1, 2], ids=["rows", "batch", "heads"])
def test_offsets_past_32_bits(fused_target, far_axis):
    """Inputs and gradients are small views whose last entry on one axis is 2**31 elements in."""
    case = Case(format="sbhd", batch=3, heads=3, queries=129)
    inputs = make_inputs(case, fused_target.device)
    shape = inputs.d_out.shape
    size, strides = inputs.d_out.numel(), list(inputs.d_out.stride())
    strides[far_axis] = 2**31 // (shape[far_axis] - 1)
    storage = inputs.d_out.new_empty(2**31 + 7 * size)
    q, k, v, d_out, dq, dk, dv = (storage.as_strided(shape, strides, n * size) for n in range(7))
    for view, values in zip(
        (q, k, v, d_out), (*inputs.tensors.values(), inputs.d_out), strict=True
    ):
        view.copy_(values.detach())

    common = (129, 129, None, None, q, k, v)
    options = {"qkv_layout": "sbhd_sbhd_sbhd", "attn_mask_type": "no_mask"}
    low_level = te.cpp_extensions.fused_attn
    with te.record_attention() as calls, fused_target.chosen_by_flags():
        out, aux = low_level.fused_attn_fwd(True, *common, q.dtype, None, **options)
        low_level.fused_attn_bwd(
            *common, out, d_out, q.dtype, None, aux, None, dq=dq, dk=dk, dv=dv, **options
        )
    assert_ran(calls, fused_target.backend)
    assert_result(inputs, {"out": out, "dq": dq, "dk": dk, "dv": dv})


def test_more_heads_than_a_grid_axis_holds(general_target):
    check(Case(FLOAT, batch=1, heads=65536, queries=10, head_dim=4), general_target)


@pytest.mark.parametrize("tensor_format", ["bshd", "thd"])
def test_more_sequences_than_a_grid_axis_holds(general_target, tensor_format):
    """The judge sees one sequence with 80,000 heads; the kernels see 80,000 sequences."""
    count, length = 80_000, 4
    case = Case(format="bhsd", batch=1, heads=count, queries=length, head_dim=8, mask_type="causal")
    inputs = make_inputs(case, general_target.device)
    cu = torch.arange(count + 1, dtype=torch.int32, device=general_target.device) * length
    shape = (count * length, 1, 8) if tensor_format == "thd" else (count, length, 1, 8)

    def heads_as_sequences(q, k, v, backend, **unused):
        out = te.attention(
            *(tensor.view(shape) for tensor in (q, k, v)),
            qkv_format=tensor_format,
            attn_mask_type="padding_causal",
            cu_seqlens_q=cu,
            backend=backend,
        )
        return out.view_as(q)

    with te.record_attention() as calls:
        results = run(inputs, general_target.backend, heads_as_sequences)
    assert_ran(calls, general_target.backend)
    assert_result(inputs, results)


@pytest.mark.filterwarnings("error:Attention falls back")
def test_widest_heads_in_a_packed_batch_stay_fused(general_target):
    case = PACKED.but(mask_type="padding_causal", batch=4, heads=2, kv_heads=1, head_dim=512)
    check(case.but(lengths_q=(574, 3, 130, 64)), general_target._replace(backend=None))


def test_rounding_has_no_bias(fused_target):
    case = Case(batch=4, queries=256, gradients=())
    inputs = make_inputs(case, fused_target.device)
    inputs.tensors["v"].abs_().add_(1)
    q, k, v = (tensor.double().transpose(1, 2) for tensor in inputs.tensors.values())
    true = ((q @ k.mT / 8).softmax(3) @ v).transpose(1, 2)
    with te.record_attention() as calls:
        out = run(inputs, fused_target.backend)["out"]
    assert_ran(calls, fused_target.backend, ["forward"])
    # Truncating the output or the probabilities would lose about a third of eps.
    assert ((out - true) / true).mean().abs() < 0.02 * torch.finfo(case.dtype).eps


@pytest.mark.parametrize("bias_type", ["pre_scale_bias", "post_scale_bias"])
def test_rows_under_a_huge_finite_bias_weigh_their_keys_evenly(target, bias_type):
    case = Case(queries=128, head_dim=96, bias_type=bias_type)
    inputs = make_inputs(case, target.device)
    inputs.tensors["bias"].detach()[:, :, 100:] = -1e30
    check(case, target, inputs)
