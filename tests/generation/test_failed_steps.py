"""A step that fails or repeats never leaves a sequence with values that are not its own."""

import contextlib
from unittest import mock

import pytest
import torch

import transformer_engine_rocm.pytorch as te
from transformer_engine_rocm import _attention
from transformer_engine_rocm.pytorch.attention import inference

LAYERS = [te.DotProductAttention(1, 8, qkv_format="bshd", layer_number=n) for n in (1, 2)]


@pytest.fixture(params=[False, True], ids=["contiguous", "paged"])
def cache(request):
    options = {"is_paged": request.param, "page_size": 2, "total_num_pages": 8}
    return te.InferenceParams(2, 16, 1, 8, torch.float32, device="cpu", **options)


def tokens(value, rows=1, batch=1):
    return torch.full((batch, rows, 1, 8), float(value))


def attend(cache, v, layers=LAYERS):
    """All scores are equal, so each sequence's last row is the mean of the values that it has."""
    zeros = torch.zeros_like(v)
    return torch.stack([layer(zeros, zeros, v, inference_params=cache) for layer in layers])


def assert_means(out, *means):
    expected = torch.tensor(means, dtype=out.dtype).expand(len(out), -1)
    torch.testing.assert_close(out[:, :, -1, 0], expected)


def run(cache, step, value, layers=LAYERS):
    cache.pre_step(step)
    return attend(cache, tokens(value, max(step.values()), len(step)), layers)


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True)


@contextlib.contextmanager
def capturing():
    """The stores run, as in a replay, but the host sees them as it does a capture's."""
    with mock.patch.object(inference, "is_captured", return_value=True):
        yield


@pytest.mark.parametrize("layers_run", [0, 1])
def test_a_step_that_stops_early_is_taken_back(cache, layers_run):
    run(cache, {"gone": 6, "old": 2}, 1000)
    run(cache, {"gone": 0, "old": 2}, 2000)
    for _ in range(3):
        cache.pre_step({"old": 6, "new": 6})
        for layer in LAYERS[:layers_run]:
            attend(cache, tokens(-77, 6, 2), [layer])
    assert_means(run(cache, {"new": 2, "old": 2}, 3), 3, 1001)
    assert cache.sequences == {"new": 2, "old": 6}


@pytest.mark.parametrize("failing", ["arguments", "values", "kernel"])
def test_a_first_step_that_fails_in_attention_is_taken_back(cache, failing):
    x = tokens(1000, 3)
    run(cache, {0: 3}, 1000, LAYERS[:1])
    q, v = x.half() if failing == "arguments" else x, x.half() if failing == "values" else x
    with (
        mock.patch.object(_attention, "attend", side_effect=torch.OutOfMemoryError),
        pytest.raises((TypeError, torch.OutOfMemoryError)),
    ):
        LAYERS[1](q, x, v, inference_params=cache)
    assert_means(run(cache, {0: 3}, 1), 1)


def test_a_step_runs_again_without_an_announcement(cache):
    run(cache, {0: 1, 1: 1}, 2)
    cache.pre_step({0: 2, 1: 1})
    v = tokens(5, 2, 2)
    for layers in (LAYERS[:1], LAYERS, LAYERS):
        v[1, 1] = torch.randn(())  # Padding.
        assert_means(attend(cache, v, layers)[:, :1], 4)
    assert_means(run(cache, {0: 1, 1: 1}, 8), 5, 5)


def test_a_sequence_that_a_failed_step_ended_does_not_restart_silently(cache):
    run(cache, {"a": 2}, 1000)
    cache.pre_step({"b": 2})
    with pytest.raises(ValueError, match="sequence 'a', which ended"):
        cache.pre_step({"a": 1})
    cache.pre_step({})
    assert_means(run(cache, {"a": 1}, 1), 1)


def test_a_layer_cannot_read_tokens_that_it_missed(cache):
    run(cache, {0: 2}, 1000)
    cache.reset()
    run(cache, {0: 2}, 1, LAYERS[:1])
    with pytest.raises(ValueError, match="layer_number 2 never stored"):
        run(cache, {0: 1}, 1)


def test_steps_that_keep_skipping_a_layer_are_not_retries(cache):
    run(cache, {0: 2}, 1)
    run(cache, {0: 1}, 2, LAYERS[:1])
    run(cache, {0: 1}, 3, LAYERS[:1])
    with pytest.raises(ValueError, match="left out layer_number 2"):
        cache.pre_step({0: 1})


def test_rows_that_were_half_moved_are_not_read():
    cache = te.InferenceParams(2, 16, 1, 8, torch.float32, device="cpu")
    run(cache, {0: 1, 1: 1}, 1)
    first_layer_only = [cache._cache(1), KeyboardInterrupt]
    with (
        mock.patch.object(cache, "_cache", side_effect=first_layer_only),
        pytest.raises(KeyboardInterrupt),
    ):
        cache.pre_step({1: 1, 0: 1})
    with pytest.raises(ValueError, match="never stored"):
        run(cache, {1: 1, 0: 1}, 1)


@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
def test_one_module_cannot_serve_as_two_layers(cache, wrap):
    def looped(v):
        return attend(cache, attend(cache, v, LAYERS[:1])[0, :, :, None] + 1e-6, LAYERS[:1])

    cache.allocate_memory(1)
    cache.pre_step({0: 1})
    with pytest.raises(ValueError, match="layer_number 1 ran twice in one step"):
        wrap(looped)(tokens(1))


def test_a_compiled_step_is_checked_and_noted_every_time(cache):
    step = compiled(attend)
    run(cache, {0: 1}, 2)
    assert_means(step(cache, tokens(2 + 1e-6)), 2)  # A repeat, by kernels that round otherwise.
    for too_large, message in (({0: 2}, "has 1 rows"), ({0: 1, 1: 1}, "has 1 sequences")):
        cache.pre_step(too_large)
        with pytest.raises(ValueError, match=message):
            step(cache, tokens(1000))
    for value, mean in ((4, 3), (6, 4)):
        cache.pre_step({0: 1})
        assert_means(step(cache, tokens(value)), mean)


def test_a_replay_counts_as_a_step_only_if_it_ran(cache):
    run(cache, {0: 1}, 2)
    with capturing():
        attend(cache, tokens(2))
        assert_means(run(cache, {0: 1}, 4), 3)
    cache.pre_step({0: 5})  # No graph holds it, so it has failed.
    assert_means(run(cache, {0: 1}, 6), 4)
    cache.pre_step({0: 1})
    with pytest.raises(RuntimeError, match="whose last step never ran"):
        cache.pre_step({0: 1})


def test_a_capture_without_a_warm_up_refuses_a_repeated_layer(cache):
    with capturing(), pytest.raises(ValueError, match="captured twice"):
        run(cache, {0: 1}, 1, LAYERS * 2)


@pytest.mark.gpu
def test_a_compiled_step_goes_into_a_cuda_graph():
    cache = te.InferenceParams(1, 16, 1, 8, torch.float32, device="cuda")
    step, v, graph = compiled(attend), tokens(2).cuda(), torch.cuda.CUDAGraph()
    cache.pre_step({0: 1})
    attend(cache, v)
    step(cache, v)
    with torch.cuda.graph(graph):
        out = step(cache, v)
    for value, mean in ((4, 3), (6, 4), (8, 5)):
        cache.pre_step({0: 1})
        v.fill_(value)
        graph.replay()
        assert_means(out.cpu(), mean)
