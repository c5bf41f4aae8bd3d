"""Autocast, checkpointing, determinism, threads, higher derivatives and memory."""

import concurrent.futures
import functools
import subprocess
import sys
import threading
import time

import pytest
import torch
from judge import Case, assert_ran, assert_result, deterministic_mode, make_inputs, run
from torch.utils.checkpoint import checkpoint

import transformer_engine_rocm.pytorch as te
from transformer_engine_rocm import _native


def assert_identical(first, second):
    assert first.keys() == second.keys()
    assert [name for name in first if not torch.equal(first[name], second[name])] == []


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(target, dtype):
    bias_type = "no_bias" if target.backend == "flash" else "post_scale_bias"
    inputs = make_inputs(Case(dtype, bias_type=bias_type), target.device)

    def from_fp32(**arguments):
        for name in ("q", "v", "core_attention_bias"):
            arguments[name] = None if arguments[name] is None else arguments[name].float()
        with torch.autocast(target.device, dtype):
            return te.attention(**arguments)

    with te.record_attention() as calls, target.skipping_refusals():
        results = run(inputs, target.backend, from_fp32)
    assert_ran(calls, target.backend)
    assert_result(inputs, results)


def dropout_gradient(device, wrap, backend=None, **options):
    torch.manual_seed(0)
    x = torch.randn(40, 2, 2, 16, device=device, requires_grad=True)
    module = te.DotProductAttention(2, 16, attention_dropout=0.3, backend=backend)
    with te.record_attention() as calls:
        wrap(lambda x: module(x, x, x, **options).square())(x).sum().backward()
    return x.grad, calls


@pytest.mark.parametrize("backend", [None, "unfused"])
@pytest.mark.parametrize("how", ["reentrant", "non-reentrant", "checkpoint_core_attention"])
def test_checkpointing_repeats_the_dropout_mask(device, backend, how):
    expected, _ = dropout_gradient(device, lambda function: function, backend)
    if how == "checkpoint_core_attention":
        actual, calls = dropout_gradient(device, lambda function: function, backend, **{how: True})
    else:
        recompute = functools.partial(checkpoint, use_reentrant=how == "reentrant")
        actual, calls = dropout_gradient(device, lambda f: functools.partial(recompute, f), backend)
    torch.testing.assert_close(actual, expected)
    if backend is None:
        assert_ran(calls, None, ["forward", "forward", "backward"])


def test_checkpoint_core_attention_keeps_no_scores():
    x = torch.randn(64, 1, 1, 4, requires_grad=True)
    module, sizes = te.DotProductAttention(1, 4, backend="unfused"), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), lambda t: t):
        module(x, x, x, checkpoint_core_attention=True)
    assert max(sizes, default=0) <= x.numel()


@pytest.mark.parametrize("switch", ["torch", "flag"])
@pytest.mark.parametrize(
    "case",
    [
        Case(batch=1, kv_heads=1, queries=700, mask_type="causal"),
        Case(format="thd", mask_type="padding", batch=3, queries=300, dropout=0.1),
        Case(queries=200, bias_type="post_scale_bias", bias_shape="111k", softmax_type="learnable"),
    ],
    ids=["multi-query", "packed", "bias-sinks"],
)
def test_deterministic_mode_repeats_bit_for_bit(fused_target, monkeypatch, case, switch):
    if switch == "flag":
        monkeypatch.setenv("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "0")
    inputs = make_inputs(case.but(deterministic=switch == "torch"), fused_target.device)
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        with (
            deterministic_mode(switch == "torch"),
            te.record_attention() as calls,
            fused_target.skipping_refusals(),
        ):
            first, *repeats = (run(inputs, fused_target.backend) for _ in range(4))
    finally:
        torch.set_num_threads(threads)
    assert_ran(calls, fused_target.backend, 4 * ["forward", "backward"])
    assert_result(inputs, first)
    for repeat in repeats:
        assert_identical(first, repeat)


def test_pytorchs_settings_are_read_at_every_pass(monkeypatch):
    contexts, run_pass = [], _native.run
    monkeypatch.setattr(_native, "run", lambda *a: contexts.append(a[3]) or run_pass(*a))
    for deterministic in (False, True):
        run(make_inputs(Case(deterministic=deterministic), "cpu"), None)
    threads = torch.get_num_threads()
    assert [context[3:5] for context in contexts] == 2 * [(threads, False)] + 2 * [(threads, True)]


def test_backward_keeps_the_family_of_its_forward(general_target, monkeypatch):
    x = torch.randn(8, 2, 2, 16, device=general_target.device, requires_grad=True)
    with te.record_attention() as calls:
        out = te.attention(x, x, x, attention_dropout=0.1)
        monkeypatch.setenv("NVTE_FUSED_ATTN", "0")
        out.sum().backward()
    assert_ran(calls, general_target.backend)


def test_calls_from_several_threads(general_target):
    all_inputs = [
        make_inputs(Case(seed=n, queries=60 + 30 * n, dropout=0.1), general_target.device)
        for n in range(4)
    ]

    def work(inputs):
        for _ in range(5):
            out = te.attention(**inputs.arguments(), backend=general_target.backend)
            dq, dk, dv = torch.autograd.grad(out, list(inputs.leaves().values()), inputs.d_out)
        return {"out": out.detach(), "dq": dq, "dk": dk, "dv": dv}

    with te.record_attention() as calls, concurrent.futures.ThreadPoolExecutor(4) as pool:
        all_results = list(pool.map(work, all_inputs))
    assert [call.backend for call in calls] == 40 * [general_target.backend]
    for inputs, results in zip(all_inputs, all_results, strict=True):
        assert_result(inputs, results)


def test_cpu_kernels_let_other_python_threads_run():
    x = torch.randn(4096, 1, 4, 64)
    worker = threading.Thread(target=te.attention, args=(x, x, x), kwargs={"backend": "ck-v2"})
    ticks = [time.perf_counter()]
    worker.start()
    while worker.is_alive():
        time.sleep(0.001)
        ticks.append(time.perf_counter())
    ticks = torch.tensor([*ticks, time.perf_counter()], dtype=torch.float64)
    assert ticks.diff().max() < 0.8 * (ticks[-1] - ticks[0])


def test_gradient_through_the_log_sum_exp_alone(general_target):
    inputs = make_inputs(Case(lse=True, mask_type="causal"), general_target.device)
    inputs.d_out.zero_()
    _, lse = te.attention(**inputs.arguments(), backend=general_target.backend)
    dq, dk, dv = torch.autograd.grad(lse, list(inputs.leaves().values()), inputs.d_lse)
    assert_result(inputs, {"dq": dq, "dk": dk, "dv": dv})


@pytest.mark.parametrize("loss", [torch.sum, torch.linalg.vector_norm])
def test_second_derivative_raises_clearly(device, loss):
    x = torch.randn(8, 1, 2, 16, device=device, requires_grad=True)
    (gradient,) = torch.autograd.grad(loss(te.attention(x, x, x)), x, create_graph=True)
    torch.testing.assert_close(gradient, torch.autograd.grad(loss(te.attention(x, x, x)), x)[0])
    with pytest.raises(RuntimeError, match=r"no second derivative.*backend='unfused'"):
        (gradient.square().sum() + x.sum()).backward()


def test_unfused_has_a_second_derivative():
    x = torch.randn(8, 1, 2, 16, requires_grad=True)

    def penalty_gradient(attention):
        (gradient,) = torch.autograd.grad(attention(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), x)[0]

    options = {"qkv_format": "bhsd", "attn_mask_type": "no_mask", "backend": "unfused"}
    ours = penalty_gradient(lambda x: te.attention(x, x, x, **options))
    plain = penalty_gradient(lambda x: (x @ x.mT / 4).softmax(3) @ x)
    torch.testing.assert_close(ours, plain, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["q", "k", "v", "bias", "sinks"])
def test_a_saved_tensor_that_was_converted_is_refused(name):
    case = Case(torch.float32, queries=8, bias_type="post_scale_bias", softmax_type="learnable")
    inputs = make_inputs(case, "cpu")
    out = te.attention(**inputs.arguments())
    inputs.tensors[name].data = inputs.tensors[name].data.bfloat16()  # As Module.to does.
    with pytest.raises(RuntimeError, match="bfloat16 on cpu; expected the forward's"):
        out.sum().backward()


# Prints the peak memory so far, after a deterministic packed call of each length.
MEMORY_SCRIPT = """
import resource, sys, torch, transformer_engine_rocm.pytorch as te

device = sys.argv[1]
torch._C._set_deterministic_algorithms(True)
for length in (64, 4_000, 40_000):
    x = torch.randn(length, 2, 32, device=device, requires_grad=True)
    bias = torch.zeros(1, 2, 1, length, device=device, requires_grad=True)
    cu = torch.tensor([0, length], dtype=torch.int32, device=device)
    with te.record_attention() as calls:
        te.attention(
            x, x[:, :1], x[:, 1:], qkv_format="thd", attn_mask_type="padding_causal",
            window_size=(256, 0), cu_seqlens_q=cu, attention_dropout=0.1,
            core_attention_bias_type="post_scale_bias", core_attention_bias=bias,
        ).sum().backward()
    assert [call.backend for call in calls] == 2 * [sys.argv[2]]
    if device == "cuda":
        print(torch.cuda.max_memory_allocated())
    else:
        print(1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


def test_memory_grows_linearly_with_length(general_target):
    command = [sys.executable, "-c", MEMORY_SCRIPT, general_target.device, general_target.backend]
    start, *peaks = map(int, subprocess.check_output(command, text=True).split())
    token_bytes = 2 * 32 * 4
    # A bit for each pair of one head would be 20 times the input at 40,000 tokens.
    for length, peak in zip((4_000, 40_000), peaks, strict=True):
        assert peak - start < 16 * length * token_bytes


@pytest.mark.parametrize("name", ["q", "k", "v", "d_out"])
def test_a_negated_view_is_read_with_its_sign(device, name):
    names = ("q", "k", "v", "d_out")
    tensors = {each: torch.randn(20, 2, 1, 64, device=device).requires_grad_() for each in names}
    results = []
    for negate in (torch.neg, torch._neg_view):
        q, k, v, d_out = (negate(x) if each == name else x for each, x in tensors.items())
        with te.record_attention() as calls:
            out = te.attention(q, k, v)
            results.append((out, *torch.autograd.grad(out, (q, k, v), d_out.detach())))
        assert_ran(calls, None)
    torch.testing.assert_close(*results)


def test_a_negated_view_as_a_bias(device):
    x, bias = torch.randn(20, 2, 1, 64, device=device), torch.randn(1, 1, 20, 20, device=device)
    results = [
        te.attention(x, x, x, core_attention_bias_type="post_scale_bias", core_attention_bias=each)
        for each in (-bias, torch._neg_view(bias))
    ]
    assert torch.equal(*results)


def test_a_gradient_that_autograd_knows_to_be_zero(device):
    x = torch.randn(20, 2, 1, 64, device=device, requires_grad=True)
    with te.record_attention() as calls:
        te.attention(x, x, x).sgn().sum().backward()
    assert_ran(calls, None)
    assert not x.grad.any()
