"""Gradients after AMD's forwards, on inputs where the rounding of the output matters."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from judge import FUSED, assert_result, make_inputs, run
from vendor_harness import (
    BOTTOM_RIGHT,
    CAUSAL,
    CROSS_PACKED,
    PADDED,
    PLAIN,
    assert_dq_is_as_accurate_as_plain,
    served,
    served_by_pair,
    with_a_sink,
    with_shared_parts,
)

import transformer_engine_rocm.pytorch as te
from transformer_engine_rocm._attention import (
    BACKWARD,
    FORWARD,
    Problem,
    allocate_outputs,
    run_pass,
)
from transformer_engine_rocm.pytorch._context_parallel.merge import RunningSoftmax
from transformer_engine_rocm.pytorch.cpp_extensions.fused_attn import fused_attn_bwd, fused_attn_fwd

LONG = PLAIN.but(batch=1, queries=400)
PACKED = CROSS_PACKED.but(heads=4, kv_heads=2, gaps=True, spare_rows=3)
on_gfx942 = pytest.mark.parametrize("emulated_gpu", ["gfx942"], indirect=True)


def assert_precise(inputs, first, second):
    assert_dq_is_as_accurate_as_plain(inputs, served_by_pair(inputs, first, second))


@pytest.mark.parametrize(("first", "second"), list(itertools.product(FUSED, repeat=2)))
def test_shared_parts_under_any_pairing(emulated_gpu, first, second):
    assert_precise(with_shared_parts(LONG.but(queries=100, keys=400)), first, second)


@on_gfx942
@pytest.mark.parametrize("backend", ["ck-v3", "ck-v2"])
@pytest.mark.parametrize(
    "case",
    [
        LONG.but(mask_type="causal", format="bhsd"),
        LONG.but(layout="3hd", lse=True),
        BOTTOM_RIGHT.but(batch=1, queries=40, keys=1600, heads=4, kv_heads=2),
        PADDED.but(mask_type="padding"),
        PACKED,
    ],
    ids=repr,
)
def test_shared_parts_of_each_sequence(emulated_gpu, backend, case):
    assert_precise(with_shared_parts(case), backend, backend)


@pytest.mark.parametrize(
    "case",
    [
        LONG.but(dtype=torch.float16, head_dim=40),
        LONG.but(window=(200, 100), head_dim=72),
        LONG.but(head_dim=64, bias_type="post_scale_bias", bias_shape="bhqk"),
        LONG.but(head_dim=64, bias_type="alibi"),
    ],
    ids=repr,
)
def test_composable_kernel_writes_the_residual(emulated_gpu, case):
    assert_precise(with_shared_parts(case), "ck-v2", "ck-v2")


@pytest.mark.parametrize(("keys", "shared_part"), [(8192, 10), (32768, 10), (32768, 2)])
@on_gfx942
def test_values_alone_that_share_a_part(emulated_gpu, keys, shared_part):
    inputs = make_inputs(PLAIN.but(batch=1, heads=1, queries=32, keys=keys), "cpu")
    inputs.tensors["v"].detach().add_(shared_part * torch.randn(128))
    assert_precise(inputs, "ck-v3", "ck-v3")


def with_short_tokens(case, names):
    """Shared parts, except in two tokens, as in a sink and a delimiter."""
    inputs = with_shared_parts(case)
    for name in names:
        inputs.tensors[name].detach()[:, [0, 3000]] *= 0.1
    return inputs


@pytest.mark.parametrize("names", ["", "v", "kv"])
def test_shared_parts_of_a_long_sequence(emulated_gpu, names):
    case = LONG.but(queries=32, keys=8192, heads=2, kv_heads=1)
    assert_precise(with_short_tokens(case, names), "ck-v3", "ck-v3")


@pytest.mark.parametrize("names", ["", "kv"])
def test_shared_parts_in_blocks_of_keys(emulated_gpu, names):
    """As under context parallelism, where the keys cannot be centred."""
    inputs = with_short_tokens(LONG.but(heads=1, queries=64, keys=4096), names)
    q, k, v = (tensor.detach() for tensor in inputs.tensors.values())
    whole = Problem(
        q, k, v, q_format="bshd", kv_format="bshd", scale=128**-0.5, needs_backward=True
    )
    blocks = [whole._replace(k=k[:, n : n + 2048], v=v[:, n : n + 2048]) for n in (0, 2048)]
    softmax, d_qs = RunningSoftmax(whole), [torch.empty_like(q) for _ in blocks]
    with te.record_attention() as calls:
        for block in blocks:
            run_pass(block, FORWARD, results := allocate_outputs(block))
            softmax.add(SimpleNamespace(first=0, size=64), *results)
        merged = softmax.finish()
        for block, d_q in zip(blocks, d_qs, strict=True):
            run_pass(block, BACKWARD, (*merged, inputs.d_out, None, d_q, *[None] * 4))
    assert all(call.kernel.startswith("aiter_") for call in calls)
    results = {"out": merged[0], "dq": sum(d_qs)}
    assert_result(inputs, results)
    assert_dq_is_as_accurate_as_plain(inputs, results)


@on_gfx942
def test_centred_values_leave_a_row_that_sees_only_the_first_key_exact(emulated_gpu):
    inputs = make_inputs(CAUSAL.but(shared_part=2, gradients=()), "cpu")
    assert torch.equal(run(inputs, "ck-v3")["out"][:, 0], inputs.tensors["v"][:, 0])


@on_gfx942
def test_values_are_not_centred_beside_a_short_one(emulated_gpu):
    """A sink's value often is, and the output then too."""
    inputs = with_a_sink(with_shared_parts(PLAIN), 10)
    inputs.tensors["v"].detach()[:, 0] *= 1e-3
    served(PLAIN, "ck-v3", inputs)


@on_gfx942
@pytest.mark.parametrize("feature", [{"softcap": 3}, {"softmax_type": "learnable"}], ids=str)
def test_keys_stay_where_they_are_if_moving_them_would_show(emulated_gpu, feature):
    served(PLAIN.but(shared_part=2, sharpness=0.3, **feature), "aotriton")


@pytest.mark.parametrize("logit", [None, 8, 16])
def test_dropout_with_shared_parts_or_a_dominant_key(emulated_gpu, logit):
    case = PLAIN.but(dropout=0.1)
    inputs = with_a_sink(make_inputs(case, "cpu"), logit) if logit else with_shared_parts(case)
    assert all("dropout" in kernel for kernel in served(case, "ck-v2", inputs))


@on_gfx942
@pytest.mark.parametrize("softmax_type", ["vanilla", "learnable"])
@pytest.mark.parametrize("backend", ["ck-v3", "ck-v2"])
def test_out_is_the_same_without_a_backward(emulated_gpu, backend, softmax_type):
    case = CAUSAL.but(dropout=0.1 * (backend == "ck-v2"), softmax_type=softmax_type)
    inputs = with_shared_parts(case)
    with torch.no_grad():
        alone = te.attention(**inputs.arguments(), backend=backend)
    assert torch.equal(run(inputs, backend)["out"], alone)


@on_gfx942
def test_other_sequences_do_not_disturb_a_row(emulated_gpu):
    inputs = with_shared_parts(PACKED.but(deterministic=True))
    before = served_by_pair(inputs, "ck-v3", "ck-v2")
    inputs.tensors["k"].detach()[200:] *= 3
    after = served_by_pair(inputs, "ck-v3", "ck-v2")
    assert torch.equal(before["dq"][:70], after["dq"][:70])


@on_gfx942
def test_keys_that_no_query_sees_do_not_disturb_a_row(emulated_gpu):
    inputs = with_shared_parts(CAUSAL.but(keys=300, deterministic=True))
    before = run(inputs, "ck-v2")
    inputs.tensors["k"].detach()[:, 150:] = 0
    assert torch.equal(before["dq"], run(inputs, "ck-v2")["dq"])


@on_gfx942
@pytest.mark.parametrize("later_keys", [0.0, -1.0, 1e4])
def test_later_keys_cannot_spoil_a_row(emulated_gpu, later_keys):
    """They may cost it the benefit of the centre, and no more."""
    inputs = with_shared_parts(CAUSAL)
    inputs.d_out[:, 40:] = 0
    inputs.tensors["k"].detach()[:, 40:] *= later_keys
    served(CAUSAL, "ck-v3", inputs)


@on_gfx942
@pytest.mark.parametrize("sharpness", [10, 100, 1000])
def test_centring_does_not_move_large_scores(emulated_gpu, sharpness):
    inputs = make_inputs(PLAIN.but(sharpness=sharpness), "cpu")
    inputs.tensors["k"].detach().add_(torch.randn(128))
    served(inputs.case, "ck-v3", inputs)


@on_gfx942
@pytest.mark.parametrize("logit", [8, 16])
def test_centring_does_not_move_a_dominant_key(emulated_gpu, logit):
    served(PLAIN, "ck-v3", with_a_sink(with_shared_parts(PLAIN), logit))


@on_gfx942
@pytest.mark.parametrize("statistics", ["merged", "of one forward"])
def test_a_backward_on_some_of_the_keys_is_not_centred(emulated_gpu, statistics):
    """As in ring attention. A row's score gradients then no longer add up to zero."""
    inputs = make_inputs(PLAIN.but(batch=1, queries=40, keys=80), "cpu")
    q, k, v = (tensor.detach() for tensor in inputs.tensors.values())
    k += torch.randn(128)
    k[:, 40:] *= 1.5
    options = {"qkv_layout": "bshd_bshd_bshd", "attn_mask_type": "no_mask"}

    def operands(keys):
        return 40, k[:, keys].shape[1], None, None, q, k[:, keys], v[:, keys]

    def forward(keys):
        return fused_attn_fwd(True, *operands(keys), q.dtype, None, **options)

    out, whole = forward(slice(None))
    d_q = 0
    for keys in (slice(0, 40), slice(40, 80)):
        aux = whole
        if statistics == "merged":
            _, aux = forward(keys)
            aux[0].copy_(whole[0])
        with te.record_attention() as calls:
            arguments = *operands(keys), out, inputs.d_out, q.dtype, None, aux, None
            d_q += fused_attn_bwd(*arguments, **options)[0].float()
        assert calls[-1].kernel.startswith("aiter_bwd")
    assert_result(inputs, {"dq": d_q.to(q.dtype)})
