"""Gradients that need what rounding took from the output and from the log-sum-exp."""

import pytest
import torch
from judge import Case, Target, assert_ran, assert_result, check, make_inputs, run

import transformer_engine_rocm.pytorch as te
from transformer_engine_rocm.pytorch.cpp_extensions import fused_attn_bwd, fused_attn_fwd

DRAWN = Case(
    dtype=torch.float16,
    format="thd",
    layout="transposed",
    heads=1,
    queries=6,
    mask_type="padding",
    window=(0, 1),
    gaps=True,
    spare_rows=1,
    gives_max_seqlen=False,
    dropout=0.5,
    lse=True,
    max_logit=True,
    sharpness=4,
    seed=447693190,
)
SHARP = Case(batch=1, heads=1, queries=6, window=(0, 1), sharpness=16)
DTYPES = [torch.float16, torch.bfloat16]
# Without the residual, several of these are over the bound in each dtype, some five times.
SEEDS = range(100)
# So many rows that the bound does not rest on a lucky few.
MANY = Case(batch=1, heads=33, queries=128, mask_type="causal")
HARD = {
    "shared part": MANY.but(sharpness=0.3, shared_part=16),
    "packed shared part": MANY.but(format="thd", mask_type="padding", shared_part=16, lse=True),
    "dominant key under dropout": MANY.but(first_key_lead=16, dropout=0.1),
    "saturated": MANY.but(first_key_lead=28),
}


def test_a_random_draw_that_was_over_the_bound(fused_target):
    check(DRAWN, fused_target)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_sharp_rows(fused_target, dtype):
    for seed in SEEDS:
        check(SHARP.but(dtype=dtype, seed=seed), fused_target)


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float32], ids=str)
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"dropout": 0.3, "bias_type": "post_scale_bias"},
        {"softmax_type": "learnable", "lse": True, "format": "thd", "mask_type": "padding"},
        {"softcap": 60.0, "gradients": ("k",)},
    ],
    ids=["plain", "bias", "sinks", "softcap"],
)
def test_the_cpu_keeps_to_the_rule_when_every_row_is_saturated(changes, dtype):
    cases = [SHARP.but(seed=seed) for seed in range(12)]
    cases += [Case(queries=150, first_key_lead=lead) for lead in (12, 18, 24)]
    for case in cases:
        check(case.but(dtype=dtype, **changes), Target(None, "cpu"))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", HARD)
def test_many_rows(fused_target, name, dtype):
    check(HARD[name].but(dtype=dtype), fused_target)


@pytest.mark.parametrize("sharpness", [2, 4, 8])
@pytest.mark.parametrize(("queries", "heads"), [(171, 3), (9, 57)], ids=["prompt", "step"])
def test_the_fewest_rows_whose_peak_may_lag(hopper_target, queries, heads, sharpness):
    case = Case(batch=1, heads=heads, kv_heads=1, queries=queries, keys=400, shared_part=16)
    for seed in range(3):
        check(case.but(sharpness=sharpness, seed=seed), hopper_target)


@pytest.mark.parametrize("mask_type", ["causal", "padding"])
def test_a_shared_part_on_pytorchs_kernels(device, mask_type):
    case = HARD["shared part"].but(batch=3, heads=4, kv_heads=2, mask_type=mask_type)
    check(case, Target("flash", device))


@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize("name", HARD)
def test_on_every_gpu(gpu_target, name, head_dim):
    dtype = DTYPES[head_dim == 64]
    check(HARD[name].but(heads=2, head_dim=head_dim, dtype=dtype), gpu_target)


def assert_a_merged_output_may_be_zero(target, dtype):
    """Ring attention gives the backward the output of all blocks, beside one block's residual."""
    q, k, v, d_out = torch.randn(4, 64, 1, 2, 64, dtype=dtype, device=target.device)
    inputs = (64, 64, None, None, q, k, v)
    options = {"qkv_layout": "sbhd_sbhd_sbhd", "attn_mask_type": "no_mask"}
    with target.chosen_by_flags(), te.record_attention() as calls:
        out, aux = fused_attn_fwd(True, *inputs, dtype, None, **options)
        out[..., 0] = 0
        gradients = fused_attn_bwd(*inputs, out, d_out, dtype, None, aux, None, **options)
    assert_ran(calls, target.backend)
    assert all(gradient.isfinite().all() for gradient in gradients[:3])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_merged_output_may_be_zero_on_the_cpu(dtype):
    assert_a_merged_output_may_be_zero(Target("ck-v2", "cpu"), dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_merged_output_may_be_zero(gpu_target, dtype):
    assert_a_merged_output_may_be_zero(gpu_target, dtype)


def test_a_lone_key_near_the_softcap_with_a_gradient_of_the_log_sum_exp(gpu_target):
    check(MANY.but(heads=2, window=(0, 0), softcap=2, sharpness=2, lse=True), gpu_target)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("dropout", [0.0, 0.1])
@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_a_key_with_all_the_weight_gathers_no_rounding(hopper_target, head_dim, dropout, dtype):
    """The second head spreads its weight, so that the call does not count as saturated."""
    q, k, v, d_out = torch.randn(4, 300, 1, 2, head_dim, dtype=dtype, device=hopper_target.device)
    q[:, :, 0, 0], k[0, :, 0, 0] = 16, 5 * head_dim**0.5
    k[1:, :, 0, 0] = 0
    with te.record_attention() as calls:
        out = te.attention(q, k.requires_grad_(), v, attention_dropout=dropout, backend="ck-v3")
        (d_k,) = torch.autograd.grad(out, k, d_out)
    assert_ran(calls, hopper_target.backend)
    assert d_k[0, :, 0].float().norm() < 1e-20 < d_k[0, :, 1].float().norm()


def test_the_output_is_the_same_whether_or_not_a_backward_follows(fused_target):
    for case in (MANY, MANY.but(heads=2)):
        inputs = make_inputs(
            case.but(sharpness=2, keys=600, mask_type="no_mask"), fused_target.device
        )
        with torch.no_grad():
            alone = te.attention(**inputs.arguments(), backend=fused_target.backend)
        assert torch.equal(alone, run(inputs, fused_target.backend)["out"])


def test_on_an_amd_gpu(emulated_gpu):
    for case in (DRAWN, *(SHARP.but(dtype=torch.float16, seed=seed) for seed in SEEDS[17:27])):
        check(case, Target("aotriton", "cpu"))


@pytest.mark.parametrize("offloads", [False, True])
@pytest.mark.parametrize("return_max_logit", [False, True])
def test_single_passes(device, offloads, return_max_logit):
    inputs = make_inputs(HARD["shared part"].but(bias_type="post_scale_bias", heads=3), device)
    q, k, v, bias = inputs.tensors.values()
    leading = (128, 128, None, None, q, k, v)
    options = {"qkv_layout": "bshd_bshd_bshd", "attn_mask_type": "causal"}
    options["attn_bias_type"] = "post_scale_bias"
    out, aux, *_ = fused_attn_fwd(
        True, *leading, q.dtype, None, bias, return_max_logit=return_max_logit, **options
    )
    if offloads:
        aux = [tensor.detach().to("cpu", copy=True).to(device) for tensor in aux]
    gradients = fused_attn_bwd(*leading, out, inputs.d_out, q.dtype, None, aux, None, **options)
    assert_result(inputs, dict(zip(("dq", "dk", "dv", "dbias"), gradients, strict=False)))


def test_a_compiled_graph_saves_half_an_output_for_any_length():
    torch.compiler.reset()
    compiled = torch.compile(te.attention, backend="aot_eager", fullgraph=True, dynamic=True)
    case = Case(torch.float16, batch=3, heads=5, head_dim=16, shared_part=16, lse=True)
    for queries, stance in ((7, "default"), (300, "fail_on_recompile")):
        inputs, saved = make_inputs(case.but(queries=queries), "cpu"), []
        with (
            te.record_attention() as calls,
            torch.compiler.set_stance(stance),
            torch.autograd.graph.saved_tensors_hooks(
                lambda tensor, saved=saved: saved.append(tensor.nbytes) or tensor.clone(),
                lambda x: x,
            ),
        ):
            results = run(inputs, None, compiled)
        assert_ran(calls, None)
        assert_result(inputs, results)
        assert sum(saved) == 4.5 * results["out"].nbytes + 2 * results["lse"].nbytes


@pytest.mark.parametrize("result", [0, 1], ids=["out", "lse"])
def test_batched_cotangents(general_target, result):
    inputs = make_inputs(Case(queries=9, head_dim=16, lse=True), general_target.device)
    leaves = list(inputs.leaves().values())
    output = te.attention(**inputs.arguments(), backend=general_target.backend)[result]
    cotangents = torch.randn(3, *output.shape, dtype=output.dtype, device=output.device)
    together = torch.autograd.grad(
        output, leaves, cotangents, is_grads_batched=True, retain_graph=True
    )
    for n, cotangent in enumerate(cotangents):
        alone = torch.autograd.grad(output, leaves, cotangent, retain_graph=True)
        assert all(torch.equal(one, many[n]) for one, many in zip(alone, together, strict=True))
