"""`DotProductAttention`'s interface, and the extra results of `te.attention`."""

import contextlib
import copy
import importlib
import inspect
import io
import pickle
import subprocess
import sys
import warnings
from unittest import mock

import numpy
import pytest
import torch
from judge import Case, assert_accurate, assert_ran, assert_result, formula, make_inputs, run

import transformer_engine_rocm
import transformer_engine_rocm.pytorch as te
from transformer_engine_rocm.pytorch.attention.dot_product_attention.utils import (
    check_set_window_size,
)

X = torch.randn(6, 2, 4, 8, generator=torch.Generator().manual_seed(0))


def positional_arguments(function):
    parameters = list(inspect.signature(function).parameters.values())[1:]
    positional = (p for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD)
    return ", ".join(str(p.replace(annotation=p.empty)) for p in positional)


def test_signatures_are_transformer_engines():
    assert positional_arguments(te.DotProductAttention.__init__) == (
        "num_attention_heads, kv_channels, num_gqa_groups=None, attention_dropout=0.0, "
        "qkv_format='sbhd', attn_mask_type='causal', window_size=None, sequence_parallel=False, "
        "tp_size=1, get_rng_state_tracker=None, tp_group=None, layer_number=None, "
        "attention_type='self', cp_group=None, cp_global_ranks=None, cp_stream=None, "
        "cp_comm_type='p2p', softmax_scale=None, softmax_type='vanilla', return_max_logit=False"
    )
    assert positional_arguments(te.DotProductAttention.forward) == (
        "query_layer, key_layer, value_layer, attention_mask=None, qkv_format=None, "
        "cu_seqlens_q=None, cu_seqlens_kv=None, cu_seqlens_q_padded=None, "
        "cu_seqlens_kv_padded=None, max_seqlen_q=None, max_seqlen_kv=None, attn_mask_type=None, "
        "window_size=None, checkpoint_core_attention=False, core_attention_bias_type='no_bias', "
        "core_attention_bias=None, alibi_slopes=None, fast_zero_fill=True, inference_params=None, "
        "pad_between_seqs=None, fp8_output=False, num_splits=1"
    )


def test_attention_is_both_a_function_and_a_package():
    import transformer_engine_rocm.pytorch.attention.dot_product_attention as module
    from transformer_engine_rocm.pytorch.attention import DotProductAttention

    assert inspect.isfunction(te.attention)
    assert module is te.attention.dot_product_attention
    assert DotProductAttention is module.DotProductAttention is te.attention.DotProductAttention
    assert DotProductAttention is transformer_engine_rocm.DotProductAttention
    assert importlib.import_module("transformer_engine_rocm.pytorch.attention.rope")
    assert pickle.loads(pickle.dumps(te.attention)) is te.attention


def test_import_without_the_compiled_module_says_how_to_build_it():
    hide_and_import = "sys.modules[f'{name}._native'] = None; __import__(f'{name}.pytorch')"
    script = f"import sys; name = 'transformer_engine_rocm'; {hide_and_import}"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "ImportError: The compiled part" in result.stderr and "pip install" in result.stderr


@pytest.mark.parametrize(
    "case",
    [
        Case(format="sbhd", mask_type="causal", kv_heads=2),
        Case(mask_type="padding", padding="left", keys=50, window=(9, 3), head_dim_v=32, scale=0.2),
        Case(format="thd", mask_type="padding_causal", gaps=True, softcap=3.0, max_logit=True),
        Case(bias_type="alibi", slopes="h", keys=120, bottom_right_diagonal=False),
        Case(mask_type="arbitrary", bias_type="pre_scale_bias", softmax_type="learnable"),
    ],
    ids=["causal", "padded", "packed", "alibi", "arbitrary"],
)
def test_module_is_accurate(target, case):
    inputs = make_inputs(case, target.device)
    module = te.DotProductAttention(
        case.heads,
        (case.head_dim, case.head_dim_v or case.head_dim),
        case.kv_heads,
        qkv_format=case.format,
        attn_mask_type=case.mask_type,
        window_size=case.window,
        softmax_scale=case.scale,
        softmax_type=case.softmax_type,
        return_max_logit=case.max_logit,
        softcap=case.softcap,
        backend=target.backend,
        bottom_right_diagonal=case.bottom_right_diagonal,
    )
    if "sinks" in inputs.tensors:
        module.softmax_offset = inputs.tensors["sinks"] = torch.nn.Parameter(
            inputs.tensors["sinks"]
        )

    def through_module(q, k, v, **arguments):
        per_call = ("attention_mask", "cu_seqlens", "max_seqlen", "core_attention", "alibi")
        result = module(q, k, v, **{n: a for n, a in arguments.items() if n.startswith(per_call)})
        out = result[0] if case.max_logit else result
        assert out.shape == (*q.shape[:-2], case.heads * v.shape[-1]) and out.is_contiguous()
        out = out.unflatten(-1, (case.heads, -1))
        return (out, result[1]) if case.max_logit else out

    with te.record_attention() as calls, target.skipping_refusals():
        results = run(inputs, target.backend, through_module)
    assert_ran(calls, target.backend)
    assert_result(inputs, results)


@pytest.mark.filterwarnings("error")
def test_call_arguments_override_the_constructors():
    module = te.DotProductAttention(4, 8)
    for options in (
        {"attn_mask_type": "no_mask"},
        {"qkv_format": "bshd", "window_size": (0, 0)},
        {"attn_mask_type": "no_mask", "window_size": (1, 1), "bottom_right_diagonal": False},
    ):
        q = X if "qkv_format" in options else X[:4]
        assert torch.equal(module(q, X, X, **options), te.attention(q, X, X, **options).flatten(2))


@pytest.mark.parametrize(
    ("hidden", "length", "tokens"),
    [
        ([], 4, [0, 1, 2, 3]),
        ([1], 4, [0, 2, 3]),
        ([4, 5], 6, [0, 1, 2, 3]),
        ([0, 1], 4, [2, 3, 4, 5]),
    ],
    ids=["lengths alone", "both", "mask alone", "lengths that count the mask's tokens"],
)
def test_a_padding_mask_and_lengths_both_apply(hidden, length, tokens):
    mask = torch.zeros(2, 1, 1, 6, dtype=torch.bool)
    mask[..., hidden] = True
    lengths = torch.tensor([0, length, 2 * length], dtype=torch.int32)
    out = te.attention(X, X, X, mask, attn_mask_type="causal,padding", cu_seqlens_q=lengths)
    expected = torch.zeros_like(out)
    expected[tokens] = te.attention(X[tokens], X[tokens], X[tokens])
    torch.testing.assert_close(out, expected)
    with pytest.raises(ValueError, match="cu_seqlens_q must rise"):
        te.attention(X, X, X, mask, attn_mask_type="padding", cu_seqlens_q=-lengths)


def test_numpy_numbers_compile():
    torch.compiler.reset()
    numbers = {"attention_dropout": 0.1, "softcap": 2.0, "softmax_scale": 0.5}
    module = te.DotProductAttention(4, 8, **{n: numpy.float64(v) for n, v in numbers.items()})
    out = torch.compile(module.eval(), fullgraph=True, backend="eager")(X, X, X)
    assert torch.equal(out, te.DotProductAttention(4, 8, **numbers).eval()(X, X, X))


def test_cross_attention_never_shares_one_padding_mask():
    module = te.DotProductAttention(4, 8, attn_mask_type="padding", attention_type="cross")
    mask = torch.arange(6).expand(2, 1, 1, 6) >= 4
    with pytest.raises(ValueError, match="pair of padding masks"):
        module(X, X, X, mask)
    expected = te.attention(X, X[:4], X[:4], attn_mask_type="no_mask").flatten(2)
    torch.testing.assert_close(module(X, X, X, (None, mask)), expected)


def test_a_switched_off_backend_has_that_one_reason(monkeypatch):
    monkeypatch.setenv("NVTE_FUSED_ATTN_CK", "0")
    x = torch.randn(8, 2, 2, 16, requires_grad=True)
    verdicts = te.DotProductAttention(2, 16).explain(x, x, x).verdicts
    reasons = {verdict.reasons for verdict in verdicts if verdict.backend == "ck-v2"}
    assert reasons == {("NVTE_FUSED_ATTN_CK=0 turns it off",)}


@pytest.mark.parametrize(
    "mask_type, given, used, warns",
    [
        ("causal", None, (-1, 0), False),
        ("causal", (4, 0), (4, 0), False),
        ("causal", (-1, -1), (-1, 0), True),
        ("padding_causal", (4, 2), (4, 0), True),
        ("causal_bottom_right", (4, -1), (4, 0), True),
        ("no_mask", None, (-1, -1), False),
        ("padding", (4, 2), (4, 2), False),
        ("arbitrary", (-1, 0), (-1, -1), True),
    ],
)
def test_window_corrections(mask_type, given, used, warns):
    for _ in range(2):
        with warnings.catch_warnings(record=True, action="always") as caught:
            assert check_set_window_size(mask_type, given) == used
        assert len(caught) == warns


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"num_gqa_groups": 3}, ValueError, "num_gqa_groups is 3"),
        ({"kv_channels": 0}, ValueError, "kv_channels is 0"),
        ({"kv_channels": 8.0}, TypeError, "kv_channels is 8.0"),
        ({"qkv_format": "bhsd"}, ValueError, "qkv_format is 'bhsd'"),
        ({"attention_dropout": -0.1}, ValueError, "attention_dropout is -0.1"),
        ({"softmax_type": "sink"}, ValueError, "softmax_type is 'sink'"),
        ({"backend": "fast"}, ValueError, "backend is 'fast'"),
        ({"tp_size": 3}, ValueError, "num_attention_heads is 4"),
        ({"cp_group": object()}, TypeError, "cp_group"),
    ],
)
def test_bad_constructor_argument(options, error, message):
    with pytest.raises(error, match=message):
        te.DotProductAttention(**{"num_attention_heads": 4, "kv_channels": 8} | options)


@pytest.mark.parametrize("name", ["fp8_output"])
def test_unimplemented_call_argument(name):
    with pytest.raises(NotImplementedError, match=name):
        te.DotProductAttention(4, 8)(X, X, X, **{name: True})


def test_inputs_must_have_the_modules_heads():
    with pytest.raises(ValueError, match=r"\(4, 4, 8, 8\); expected \(4, 2, 8, 8\)"):
        te.DotProductAttention(4, 8, 2)(X, X, X)


def test_dropout_draws_inside_the_rng_tracker():
    @contextlib.contextmanager
    def fork():
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(7)
            yield

    tracker = mock.Mock(fork=fork)
    module = te.DotProductAttention(4, 8, None, 0.5, get_rng_state_tracker=lambda: tracker)
    assert torch.equal(module(X, X, X), module(X, X, X))
    module.sequence_parallel = True
    assert not torch.equal(module(X, X, X), module(X, X, X))


def sink_module():
    return te.DotProductAttention(4, 8, softmax_type="learnable", softcap=3.0, device="cpu")


def test_sinks_start_at_zero_on_the_default_device():
    sinks = te.DotProductAttention(4, 8, softmax_type="learnable").softmax_offset
    assert sinks.is_cuda == torch.cuda.is_available() and sinks.tolist() == [0.0] * 4


def through_a_checkpoint(module):
    file = io.BytesIO()
    torch.save(module.state_dict(), file)
    restored = sink_module()
    restored.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    return restored


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), through_a_checkpoint]
)
def test_copies_compute_the_same(duplicate):
    module = sink_module()
    torch.nn.init.normal_(module.softmax_offset)
    assert torch.equal(module(X, X, X), duplicate(module)(X, X, X))


@pytest.mark.parametrize("key", [None, "_extra_state", "fused_attention._extra_state"])
def test_upstream_extra_state_loads_and_is_never_unpickled(key):
    module = sink_module()
    assert list(module.state_dict()) == ["softmax_offset", "_extra_state"]
    not_a_pickle = torch.tensor([1, 2, 3], dtype=torch.uint8)
    module.load_state_dict({"softmax_offset": torch.ones(4)} | ({key: not_a_pickle} if key else {}))
    assert module.softmax_offset.tolist() == [1.0] * 4


def test_meta_tensors_give_shapes():
    x = X.to("meta")
    assert te.DotProductAttention(4, 8, backend="unfused")(x, x, x).shape == (6, 2, 32)


def test_empty_batch(general_target):
    x = X[:, :0].to(general_target.device).requires_grad_()
    sinks = torch.ones(4, device=x.device, requires_grad=True)
    with te.record_attention() as calls:
        te.attention(x, x, x, softmax_type="learnable", softmax_offset=sinks).sum().backward()
    assert_ran(calls, general_target.backend)
    assert x.grad.shape == x.shape and not sinks.grad.any()


@pytest.mark.parametrize("tensor_format", ["sbhd", "thd"])
def test_probabilities_for_inspection(device, tensor_format):
    case = Case(format=tensor_format, mask_type="padding_causal", softmax_type="off-by-one")
    inputs = make_inputs(case.but(lengths_q=(83, 20), gives_max_seqlen=False), device)
    with te.record_attention() as calls:
        _, probs = te.attention(**inputs.arguments(), return_probs=True)
    assert_ran(calls, None, ["forward"])
    assert probs.shape == (2, 4, 83, 83) and not probs.requires_grad
    assert not probs[1, :, 20:].any() and not probs[1, :, :, 20:].any()
    actual = {"long": probs[0], "short": probs[1, :, :20, :20]}
    true, plain = (
        dict(zip(actual, formula.evaluate(inputs, dtype)["probs"], strict=True))
        for dtype in (torch.float64, case.dtype)
    )
    assert_accurate(actual, true, plain, case.dtype)
