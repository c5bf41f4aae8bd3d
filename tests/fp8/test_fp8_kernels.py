"""The FP8 kernels' results, on emulated GPUs and on a real one."""

import pytest
import torch
from fp8_judge import (
    OUT_BOUND,
    PREFIXES,
    assert_within_bounds,
    check,
    errors_of,
    in_fp8,
    relative_error,
)
from judge import Case, Target, formula, make_inputs, run

import transformer_engine_rocm.pytorch as te
from transformer_engine_rocm.common.recipe import Format

pytestmark = pytest.mark.filterwarnings("error:FP8 attention runs in 16 bits")

BASE = Case(batch=1, heads=2, kv_heads=1, queries=139, mask_type="causal")
# NaN fills the gaps and the spare rows.
PACKED = BASE.but(
    format="thd",
    batch=4,
    lengths_q=(70, 0, 21, 5),
    lengths_kv=(90, 7, 21, 0),
    gaps=True,
    spare_rows=3,
    mask_type="padding_causal_bottom_right",
)
FEATURES = {
    "packed": PACKED,
    "packed-dropout-window": PACKED.but(dropout=0.2, window=(40, 0), dtype=torch.float16),
    "padded": BASE.but(mask_type="padding", batch=2, format="sbhd", layout="2hd", queries=70),
    "window": BASE.but(mask_type="no_mask", window=(20, 45), format="bhsd", scale=-0.1),
    "groups": BASE.but(heads=4, kv_heads=2, queries=40, keys=70, mask_type="no_mask"),
    "blind-rows": BASE.but(mask_type="causal_bottom_right", keys=45, lse=True, max_logit=True),
    "sinks": BASE.but(softmax_type="learnable", heads=8, queries=40),
    "narrow": BASE.but(head_dim=32, head_dim_v=80, queries=70),
    "unaligned": BASE.but(layout="unaligned", d_out_layout="strided_channels", queries=70),
    "only-dv": BASE.but(gradients=("v",), queries=70),
}


@pytest.mark.parametrize("fp8_format", [Format.HYBRID, Format.E4M3], ids=["hybrid", "e4m3"])
@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_every_triton_image(fp8_device, head_dim, fp8_format):
    case = BASE.but(head_dim=head_dim, dropout=0.1 * (fp8_format is Format.E4M3))
    _, kernels = check(case, Target("aotriton", fp8_device), fp8_format)
    suffix = f"plain_{'e5m2' if fp8_format is Format.HYBRID else 'e4m3'}_d{head_dim}"
    assert kernels == [f"fp8_fwd_plain_e4m3_d{head_dim}", f"fp8_dkdv_{suffix}+fp8_dq_{suffix}"]


@pytest.mark.parametrize("name", FEATURES)
def test_features(fp8_target, name):
    check(FEATURES[name], fp8_target)


def test_one_query_has_no_cliff_at_128_keys(fp8_target):
    case = Case(batch=2, heads=6, kv_heads=1, queries=1, head_dim=128, gradients=())
    errors = [check(case.but(keys=keys), fp8_target)[0]["out"] for keys in (127, 128, 129)]
    assert max(errors) < 1.5 * min(errors)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "fp8_target", [("aotriton", "cuda"), ("ck-v3", "cuda")], ids="-".join, indirect=True
)
@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize("keys", [128, 1024, 8192, 32768])
def test_the_error_does_not_grow_with_the_keys(fp8_target, keys, head_dim):
    case = Case(batch=1, kv_heads=2, queries=min(keys, 1024), keys=keys, head_dim=head_dim)
    check(case, fp8_target)


def test_many_faint_keys_are_not_lost_beside_a_strong_one(fp8_target):
    """Together they have half of the weight; a long FP8 accumulation or one scale drops them."""
    keys = 32768 if fp8_target.device == "cuda" else 2048
    q, k, v = (torch.zeros(rows, 1, 1, 64, device=fp8_target.device) for rows in (1, keys, keys))
    q[..., 0], k[0, ..., 0], v[0], v[1:] = 1, 1, 1, 3
    scale = torch.tensor(keys - 1.0).log().item()
    with in_fp8():
        half = (tensor.bfloat16() for tensor in (q, k, v))
        out = te.attention(
            *half, attn_mask_type="no_mask", softmax_scale=scale, backend=fp8_target.backend
        )
    assert relative_error(out, torch.full_like(out, 2).double()) < 0.01


@pytest.mark.parametrize("fp8_format", [Format.HYBRID, Format.E4M3], ids=["hybrid", "e4m3"])
def test_tiny_gradients_keep_their_accuracy(fp8_target, fp8_format):
    inputs = make_inputs(BASE.but(queries=70), fp8_target.device)
    inputs.d_out *= 1e-6
    assert_within_bounds(errors_of(inputs, fp8_target.backend, fp8_format)[0])


def test_each_sequence_and_head_has_its_own_scale(fp8_target):
    inputs = make_inputs(BASE.but(batch=2, kv_heads=2, queries=70), fp8_target.device)
    sizes = torch.tensor([[1e-9, 1e4], [1e9, 1]], device=fp8_target.device)[:, None, :, None]
    with torch.no_grad():
        inputs.tensors["q"] *= sizes
        inputs.tensors["k"] /= sizes
        inputs.tensors["v"] *= sizes
        inputs.d_out *= sizes.flip(0)
    with in_fp8():
        results = run(inputs, fp8_target.backend)
    true = formula.evaluate(inputs, torch.float64)
    for batch, head in ((0, 0), (0, 1), (1, 0), (1, 1)):
        part = (batch, slice(None), head)
        assert_within_bounds(
            {
                name: relative_error(each.detach()[part], true[name][part])
                for name, each in results.items()
            }
        )


@pytest.mark.parametrize("name", ["q", "k", "v", "d_out"])
def test_a_tensor_of_zeros(fp8_target, name):
    inputs = make_inputs(BASE.but(queries=40), fp8_target.device)
    inputs.tensors.get(name, inputs.d_out).detach().zero_()
    with in_fp8():
        results = run(inputs, fp8_target.backend)
    true = formula.evaluate(inputs, torch.float64)
    nonzero = {each for each in results if true[each].any()}
    assert not any(results[each].any() for each in results.keys() - nonzero)
    assert_within_bounds(
        {each: relative_error(results[each].detach(), true[each]) for each in nonzero}
    )


@pytest.mark.parametrize("name", ["q", "k", "v", "d_out"])
def test_one_huge_outlier(fp8_target, name):
    inputs = make_inputs(BASE.but(queries=70), fp8_target.device)
    inputs.tensors.get(name, inputs.d_out).detach()[0, 33, 0, 5] = 3000
    with in_fp8():
        results = run(inputs, fp8_target.backend)
    assert all(tensor.isfinite().all() for tensor in results.values())
    true = formula.evaluate(inputs, torch.float64)
    assert_within_bounds(
        {each: relative_error(results[each].detach(), true[each]) for each in ("out", "dv")}
    )


def test_an_overflowed_gradient_stays_visible_to_a_loss_scaler(fp8_target):
    inputs = make_inputs(BASE.but(queries=40, dtype=torch.float16), fp8_target.device)
    inputs.d_out[0, 20, 0, 0] = torch.inf
    with in_fp8():
        results = run(inputs, fp8_target.backend)
    assert not any(results[name].isfinite().all() for name in ("dq", "dk", "dv"))


def test_a_16_bit_backward(fp8_target, monkeypatch):
    inputs = make_inputs(PACKED.but(dropout=0.2), fp8_target.device)
    in_8_bits, _ = errors_of(inputs, fp8_target.backend)
    monkeypatch.setenv("NVTE_FP8_DPA_BWD", "0")
    errors, (forward, backward) = errors_of(inputs, fp8_target.backend)
    assert forward.startswith(PREFIXES[fp8_target.backend])
    assert "fp8" not in backward
    assert all(errors[name] < in_8_bits[name] for name in ("dq", "dk", "dv"))


@pytest.mark.parametrize("name", ["packed-dropout-window", "padded", "blind-rows", "sinks"])
def test_small_heads_get_the_16_bit_backward_by_default(fp8_target, monkeypatch, name):
    monkeypatch.delenv("NVTE_FP8_DPA_BWD")
    inputs = make_inputs(FEATURES[name], fp8_target.device)
    errors, (forward, backward) = errors_of(inputs, fp8_target.backend)
    assert forward.startswith(PREFIXES[fp8_target.backend])
    assert "fp8" not in backward
    assert_within_bounds(errors)


@pytest.mark.parametrize("case", [BASE, PACKED], ids=["dense", "packed"])
def test_fp8_inputs_give_what_autocast_gives(fp8_target, case):
    inputs = make_inputs(case.but(gradients=()), fp8_target.device)
    arguments = inputs.arguments() | {"backend": fp8_target.backend}
    with in_fp8():
        expected = te.attention(**arguments)
    for name, side in (("q", "q"), ("k", "kv"), ("v", "kv")):
        arguments[name], arguments[f"{name}_descale"] = te.cast_to_fp8(
            arguments[name],
            qkv_format=case.format,
            cu_seqlens=arguments.get(f"cu_seqlens_{side}"),
            cu_seqlens_padded=arguments.get(f"cu_seqlens_{side}_padded"),
        )
    with te.record_attention() as calls:
        assert torch.equal(te.attention(**arguments), expected)
    assert calls[0].kernel.startswith(PREFIXES[fp8_target.backend])


def test_descales_may_be_any_numbers_and_broadcast(fp8_target):
    x8, _ = te.cast_to_fp8(torch.randn(3, 70, 2, 64, device=fp8_target.device), qkv_format="bshd")
    q, k, v = x8[:1], x8[1:2], x8[2:]
    sizes = {"q": [0.011, 0.007], "k": -0.013, "v": [[0.3, 5.0]]}
    descales = {
        f"{n}_descale": torch.tensor(size, device=fp8_target.device) for n, size in sizes.items()
    }
    out = te.attention(q, k, v, qkv_format="bshd", backend=fp8_target.backend, **descales)
    plain = (
        x.float() * d.reshape(-1, 1) for x, d in zip((q, k, v), descales.values(), strict=True)
    )
    true = te.attention(*plain, qkv_format="bshd", backend="unfused")
    assert relative_error(out, true.double()) < OUT_BOUND / 2


@pytest.mark.parametrize("shared", [(20, 1, 2, 64), (20, 2, 1, 64)], ids=["batch", "heads"])
def test_fp8_inputs_may_be_broadcast(fp8_target, shared):
    q, _ = te.cast_to_fp8(torch.randn(20, 2, 2, 64, device=fp8_target.device).bfloat16())
    kv = torch.randn(shared, device=fp8_target.device).to(q.dtype).expand_as(q)
    one = torch.ones(1, 1, device=fp8_target.device)
    options = {"q_descale": one / 64, "k_descale": one, "v_descale": one}
    with te.record_attention() as calls:
        outs = [
            te.attention(q, each, each, backend=fp8_target.backend, **options)
            for each in (kv, kv.contiguous())
        ]
    assert [call.kernel.startswith(PREFIXES[fp8_target.backend]) for call in calls] == [True] * 2
    assert torch.equal(*outs)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "fp8_target", [("aotriton", "cuda"), ("ck-v3", "cuda")], ids="-".join, indirect=True
)
def test_a_cuda_graph_replays_both_passes_on_new_values(fp8_target):
    inputs = make_inputs(BASE.but(batch=8, heads=16, kv_heads=16, queries=400), "cuda")
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with in_fp8():
        with torch.cuda.stream(stream):
            run(inputs, fp8_target.backend)
        with te.record_attention() as calls, torch.cuda.graph(graph, stream=stream):
            results = run(inputs, fp8_target.backend)
        assert [call.kernel.startswith(PREFIXES[fp8_target.backend]) for call in calls] == [
            True
        ] * 2
        for _ in range(2):
            inputs.tensors["v"].detach().mul_(-3)
            graph.replay()
            torch.testing.assert_close(results, run(inputs, fp8_target.backend), rtol=0, atol=0)


def test_the_other_family_is_an_error_that_names_the_right_one(fp8_device):
    x = torch.randn(8, 1, 1, 64, device=fp8_device, dtype=torch.bfloat16)
    x8, descale = te.cast_to_fp8(x)
    (other,) = {torch.float8_e4m3fn, torch.float8_e4m3fnuz} - {x8.dtype}
    message = rf"expected \w+ \({str(x8.dtype).removeprefix('torch.')} and"
    with pytest.raises(ValueError, match=message):
        te.cast_to_fp8(x, other)
    wrong = x8.view(other)
    with pytest.raises(ValueError, match=message):
        te.attention(wrong, wrong, wrong, q_descale=descale, k_descale=descale, v_descale=descale)


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 5, 5), (1, 0, 5), (1, 5, 0)])
def test_empty_calls(fp8_device, batch, queries, keys):
    q, k = (torch.ones(n, batch, 2, 64, device=fp8_device).bfloat16() for n in (queries, keys))
    with in_fp8():
        out = te.attention(q.requires_grad_(), k.requires_grad_(), k)
    assert out.shape == q.shape
    assert not any(each.any() for each in (out, *torch.autograd.grad(out.sum(), (q, k))))
