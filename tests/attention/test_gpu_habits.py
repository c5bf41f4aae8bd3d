"""Streams, graphs, synchronisation, TF32 and host cost on a GPU."""

import contextlib
import time

import pytest
import torch
import torch.nn.functional as F
from judge import Case, Target, assert_ran, assert_result, check, make_inputs, run

import transformer_engine_rocm.pytorch as te

pytestmark = pytest.mark.gpu

PACKED = Case(format="thd", mask_type="padding_causal", batch=3, kv_heads=2, gaps=True)


@pytest.mark.parametrize("case", [Case(mask_type="causal"), PACKED], ids=["dense", "packed"])
def test_each_graph_replay_draws_one_new_mask_for_both_passes(case):
    inputs = make_inputs(case.but(dropout=0.1), "cuda")
    inputs.rng_state = None
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run(inputs, None)
    with te.record_attention() as calls, torch.cuda.graph(graph, stream=stream):
        results = run(inputs, None)
    assert_ran(calls, None)

    inputs.rng_state, states = calls[0].rng_state, set()
    for _ in range(3):
        inputs.tensors["v"].detach().neg_()
        graph.replay()
        states.add(tuple(inputs.rng_state.tolist()))
        assert_result(inputs, results)
    assert len(states) == 3


def test_both_passes_wait_their_turn_on_a_side_stream():
    inputs = make_inputs(Case(mask_type="causal"), "cuda")
    run(inputs, None)
    q = inputs.tensors["q"].detach()
    values = q.clone()
    q.fill_(torch.nan)
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with te.record_attention() as calls, torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)
        q.copy_(values)
        results = run(inputs, None)
    stream.synchronize()
    assert_ran(calls, None)
    assert_result(inputs, results)


def test_runs_on_the_tensors_device_not_the_current_one():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    check(Case(dropout=0.1), Target(None, "cuda:1"))
    assert torch.cuda.current_device() == 0


@contextlib.contextmanager
def no_synchronisation():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


UNSYNCHRONISED = {
    "packed": PACKED.but(spare_rows=5, softmax_type="learnable", lse=True, max_logit=True),
    "lengths": Case(mask_type="padding_causal_bottom_right", keys=50, bias_type="alibi"),
    "holes": Case(mask_type="padding", padding="holes", bias_type="post_scale_bias", kv_heads=1),
}


@pytest.mark.parametrize("backend", ["ck-v3", "aotriton", "unfused"])
@pytest.mark.parametrize("name", UNSYNCHRONISED)
def test_pytorch_sees_no_synchronisation(backend, name):
    inputs = make_inputs(UNSYNCHRONISED[name], "cuda")
    with (
        te.record_attention() as calls,
        Target(backend, "cuda").skipping_refusals(),
        no_synchronisation(),
    ):
        results = run(inputs, backend)
    assert_ran(calls, backend)
    assert_result(inputs, results)


def test_fused_passes_return_while_the_gpu_is_busy():
    """PyTorch's debug mode would not notice a wait inside the C++ library."""
    inputs = make_inputs(PACKED.but(dropout=0.1, gives_max_seqlen=False), "cuda")
    run(inputs, "aotriton")
    torch.cuda._sleep(1_000_000_000)
    still_asleep = torch.cuda.Event()
    still_asleep.record()
    run(inputs, "aotriton")
    assert not still_asleep.query()


@pytest.mark.parametrize("switch", ["allow_tf32", "fp32_precision"])
def test_fp32_follows_the_tf32_switch(switch):
    if torch.version.hip:
        pytest.skip("TF32 is NVIDIA's")
    inputs = make_inputs(Case(torch.float32, gradients=()), "cuda")
    exact = run(inputs, "aotriton")["out"]
    matmul = torch.backends.cuda.matmul
    setattr(matmul, switch, True if switch == "allow_tf32" else "tf32")
    try:
        rounded = run(inputs, "aotriton")["out"]
    finally:
        matmul.allow_tf32 = False
    assert 2e-5 < (rounded - exact).abs().max() < 2e-2
    assert torch.equal(run(inputs, "aotriton")["out"], exact)


def least_host_seconds(*functions):
    """Each function's best time for a call, from short alternating runs that never fill a queue."""
    best = [float("inf")] * len(functions)
    for _ in range(100):
        for n, function in enumerate(functions):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(20):
                function()
            best[n] = min(best[n], (time.perf_counter() - start) / 20)
    return best


@pytest.mark.parametrize(("requires_grad", "most"), [(False, 1.25), (True, 1.5)])
def test_host_cost_is_near_pytorchs(requires_grad, most):
    inputs = make_inputs(Case(batch=1, queries=16), "cuda")
    q, k, v = (tensor.requires_grad_(requires_grad) for tensor in inputs.tensors.values())
    heads_first = [tensor.transpose(1, 2) for tensor in (q, k, v)]
    module = te.DotProductAttention(4, 64, qkv_format="bshd")
    assert module.explain(q, k, v).forward in ("ck-v3", "aotriton")
    ours, pytorchs = least_host_seconds(
        lambda: module(q, k, v),
        lambda: F.scaled_dot_product_attention(*heads_first, is_causal=True),
    )
    print(f"host time: ours {ours * 1e6:.1f} us, PyTorch's {pytorchs * 1e6:.1f} us")
    assert ours <= most * pytorchs
