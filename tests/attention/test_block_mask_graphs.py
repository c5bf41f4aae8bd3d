"""A `BlockMask` in compiled graphs and in CUDA graphs."""

import subprocess
import sys

import pytest
import torch
from block_masks import (
    LENGTH,
    OPTIONS,
    assert_same,
    block_mask,
    counted,
    dense,
    documents,
    gradient,
    qkv,
    two_layers,
)
from torch.utils.checkpoint import checkpoint

import transformer_engine_rocm.pytorch as te


def operators_of(run):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run()
    return [event.name for event in profile.events()]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_graph_prepares_a_mask_once(mode, dynamic):
    torch.compiler.reset()
    compiled = torch.compile(two_layers, fullgraph=True, backend="aot_eager", dynamic=dynamic)
    with mode():
        _, rule = documents([70, LENGTH], "cpu")
        mask, q = block_mask(rule, "cpu"), qkv("cpu")[0].clone()
        run = gradient if q.requires_grad else lambda q, mask, function: function(q, mask)
        torch.testing.assert_close(run(q, mask, compiled), run(q, mask, two_layers))
        names = operators_of(lambda: run(q, mask, compiled))
    assert names.count("transformer_engine_rocm::find_tiles") == 1
    assert names.count("aten::bitwise_and") == 2  # One is the rule's, and one in find_tiles.


@torch.inference_mode()
def test_a_compiled_graph_shares_tiles_only_among_equal_masks(device):
    """The masks have the same blocks, and differ in a number, a tensor, or a write between them."""

    def layers(q, groups, other_groups):
        lists = block_mask(lambda b, h, i, j: j % 2 == 0, device)
        outs = []
        for held, first in ((groups, 0), (groups, 9), (other_groups, 0), (groups, 0), (groups, 0)):
            lists.mask_mod = lambda b, h, i, j: (held[i] == held[j]) & (j >= first)  # noqa: B023
            outs.append(te.attention(q, q, q, lists, **OPTIONS))
            if len(outs) == 4:
                groups[:50] = 7
        return outs

    def inputs():
        return q, torch.arange(LENGTH, device=device) % 2, torch.arange(LENGTH, device=device) % 3

    torch.compiler.reset()
    q, compiled = qkv(device)[0], torch.compile(layers, fullgraph=True)
    torch.testing.assert_close(compiled(*inputs()), layers(*inputs()))
    names = operators_of(lambda: compiled(*inputs()))
    assert names.count("transformer_engine_rocm::find_tiles") == 4


@pytest.mark.parametrize("fullgraph", [True, False])
def test_it_compiles_once_for_masks_of_any_structure(device, fullgraph):
    torch.compiler.reset()
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("inductor" if fullgraph else "aot_eager")(graph, inputs)

    attend = torch.compile(te.attention, fullgraph=fullgraph, backend=backend)
    for ends in ([LENGTH], [70, 200, LENGTH], [128, 256, LENGTH]):
        _, rule = documents(ends, device)
        assert_same(qkv(device), block_mask(rule, device), dense(rule, device), attend)
    assert len(graphs) == 1


def test_it_compiles_in_a_checkpoint():
    torch.compiler.reset()

    def attend(*inputs, **options):
        return checkpoint(lambda *xs: te.attention(*xs, **options), *inputs, use_reentrant=False)

    _, rule = documents([70, LENGTH], "cpu")
    attend = torch.compile(attend, fullgraph=True, backend="aot_eager")
    assert_same(qkv("cpu"), block_mask(rule, "cpu"), dense(rule, "cpu"), attend)


@pytest.mark.gpu
@pytest.mark.parametrize("form", [block_mask, dense])
def test_a_graph_follows_the_mask_and_nothing_waits(form):
    document, rule = documents([LENGTH], "cuda")
    mask, tensors = form(rule, "cuda"), [each.detach() for each in qkv("cuda")]
    te.attention(*tensors, mask, **OPTIONS)
    torch.cuda.set_sync_debug_mode("error")
    try:
        te.attention(*tensors, mask, **OPTIONS)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = te.attention(*tensors, mask, **OPTIONS)

    document[170:] = 1
    new = form(rule, "cuda")
    if form is dense:
        mask.copy_(new)
    for name in ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices"):
        if form is block_mask:
            getattr(mask, name).copy_(getattr(new, name))
    graph.replay()
    torch.testing.assert_close(out, te.attention(*tensors, dense(rule, "cuda"), **OPTIONS))


@pytest.mark.gpu
@pytest.mark.parametrize("inference", [False, True])
def test_each_graph_runs_the_rule_once(inference):
    with torch.inference_mode(inference):
        document, rule = documents([70, LENGTH], "cuda")
        unused = torch.full([LENGTH], torch.nan, device="cuda")
        calls, counting = counted(lambda b, h, i, j: rule(b, h, i, j) | (unused[j] > 0))
        mask, q = block_mask(counting, "cuda"), qkv("cuda")[0].detach()
        two_layers(q, mask)
        for end in (80, 90):
            calls.clear()
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                loss = two_layers(q, mask)
            assert len(calls) == 2
            document[:end] = 0
            graph.replay()
            torch.testing.assert_close(loss, two_layers(q, dense(rule, "cuda")))
            # Once an eager call has met a write to an inference tensor, captures share no tiles.
            if not inference or end == 90:
                torch.testing.assert_close(loss, two_layers(q, mask))


def capture_steps_that_move_their_mask(warms_up):
    step, q = torch.tensor(2, device="cuda"), qkv("cuda")[0].detach()
    mask = block_mask(lambda b, h, i, j: j % step == 0, "cuda")

    def steps():
        step.fill_(2)
        first = two_layers(q, mask)
        step.fill_(3)
        return first, two_layers(q, mask)

    expected = steps() if warms_up else two_layers(q, mask)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        losses = steps()
    graph.replay()
    torch.cuda.synchronize()
    return losses, expected


@pytest.mark.gpu
@pytest.mark.parametrize("inference", [False, True])
def test_a_graph_may_change_its_mask_between_calls(inference):
    with torch.inference_mode(inference):
        torch.testing.assert_close(*capture_steps_that_move_their_mask(warms_up=True))


@pytest.mark.gpu
def test_a_replay_stops_at_a_change_that_its_capture_could_not_see():
    done = subprocess.run([sys.executable, __file__], capture_output=True, text=True)
    assert done.returncode != 0 and "outside inference mode" in done.stdout + done.stderr


if __name__ == "__main__":
    with torch.inference_mode():
        capture_steps_that_move_their_mask(warms_up=False)
