"""The RNG tracker and `checkpoint`."""

import contextlib
import io
from functools import partial

import pytest
import torch
from layer_harness import make_layer

import transformer_engine_rocm.pytorch as te
from transformer_engine_rocm.pytorch.distributed import CudaRNGStatesTracker, checkpoint


def make_tracker():
    tracker = CudaRNGStatesTracker()
    tracker.add("model-parallel-rng", 11)
    tracker.add("other", 12)
    return tracker


def test_a_stream_continues_from_its_seed_and_leaves_the_default_one_alone(device):
    def draw():
        return torch.rand(8, device=device).tolist()

    expected = {}
    for seed in (11, 12, 0):
        torch.manual_seed(seed)
        expected[seed] = [draw() for _ in range(4)]
    torch.manual_seed(0)
    tracker = make_tracker()
    with tracker.fork():
        assert draw() == expected[11][0]
        with tracker.fork("other"):
            assert draw() == expected[12][0]
            with tracker.fork(), tracker.fork():
                assert draw() == expected[11][1]
        assert draw() == expected[11][2]
    assert draw() == expected[0][0]
    with pytest.raises(ZeroDivisionError), tracker.fork():
        assert draw() == expected[11][3]
        raise ZeroDivisionError
    assert draw() == expected[0][1]


def test_saved_states_resume(device):
    tracker, resumed, file = make_tracker(), CudaRNGStatesTracker(), io.BytesIO()
    with tracker.fork():
        torch.rand(3, device=device)
    torch.save(tracker.get_states(), file)
    file.seek(0)
    resumed.set_states(torch.load(file, weights_only=True, map_location=device))
    with tracker.fork():
        expected = torch.rand(3, device=device)
    with resumed.fork():
        assert torch.equal(torch.rand(3, device=device), expected)


def test_tracker_mistakes_are_named():
    tracker = make_tracker()
    with pytest.raises(RuntimeError, match="seed 11 already exists"):
        tracker.add("new", 11)
    with pytest.raises(RuntimeError, match="'other' already exists"):
        tracker.add("other", 13)
    with pytest.raises(ValueError, match=r"states\['a'\]"):
        tracker.set_states({"a": torch.zeros(16, dtype=torch.uint8)})
    tracker.reset()
    with pytest.raises(KeyError, match="'other' has not been added"), tracker.fork("other"):
        pass


def two_steps(device, call):
    """Outputs and gradients of a decoder that draws from the tracker and the default stream."""
    tracker = make_tracker()
    options = {"attention_dropout": 0.3, "hidden_dropout": 0.2, "layer_type": "decoder"}
    layer = make_layer(get_rng_state_tracker=lambda: tracker, **options).to(device)
    x, memory = torch.randn(2, 9, 2, 64, device=device, requires_grad=True)
    results = []
    for _ in range(2):
        leaves = [x.detach().requires_grad_(), memory.detach().requires_grad_()]
        out = call(layer, lambda: tracker, leaves[0], encoder_output=leaves[1].sin())
        out.square().sum().backward()
        results += [out, *(leaf.grad for leaf in leaves)]
    return results + [parameter.grad for parameter in layer.parameters()]


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_checkpoint_repeats_dropout(device, use_reentrant):
    entered = []

    @contextlib.contextmanager
    def noting(name):
        entered.append(name)
        yield

    def checkpointed(layer, get_tracker, *args, **kwargs):
        return checkpoint(
            layer,
            *args,
            get_rng_state_tracker=get_tracker,
            use_reentrant=use_reentrant,
            context_fn=lambda: (noting("first"), noting("again")),
            **kwargs,
        )

    expected = two_steps(device, lambda layer, _, *args, **kwargs: layer(*args, **kwargs))
    with te.record_attention() as calls:
        torch.testing.assert_close(two_steps(device, checkpointed), expected)
    assert [call.direction for call in calls] == 2 * (4 * ["forward"] + 2 * ["backward"])
    assert entered == 2 * ["first", "again"]


def test_a_recomputation_that_cannot_be_followed_raises():
    tracker, x = make_tracker(), torch.ones(3, requires_grad=True)

    def recompute(_):
        with torch.enable_grad(), tracker.fork():
            return x.detach()

    with torch.autograd.graph.saved_tensors_hooks(lambda _: None, recompute):
        y = x.sin()
    with pytest.raises(RuntimeError, match="has not rewound the RNG tracker"):
        y.sum().backward()


def split_then_whole(device):
    module = te.DotProductAttention(2, 16, attention_dropout=0.2, qkv_format="bshd")
    x = torch.randn(1, 8, 2, 16, device=device, requires_grad=True)

    def gradient(call):
        torch.manual_seed(0)
        module.set_context_parallel_group(torch.distributed.group.WORLD)
        out = call(x, x, x)
        module.set_context_parallel_group(None)
        x.grad = None
        out.square().sum().backward()
        return x.grad

    expected = gradient(module)
    for call in (partial(module, checkpoint_core_attention=True), partial(checkpoint, module)):
        torch.testing.assert_close(gradient(call), expected)


def test_recomputation_keeps_the_context_group_of_its_forward(ranks):
    ranks(2).run(split_then_whole, "cpu")
