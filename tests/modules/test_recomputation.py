"""Every kind of checkpoint repeats a forward's draws, precision and settings."""

import contextlib
import itertools
import os
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from layer_harness import make_layer
from torch.distributed._composable import checkpoint as composable_checkpoint
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import transformer_engine_rocm.pytorch as te
from transformer_engine_rocm._base import precision
from transformer_engine_rocm.common.recipe import DelayedScaling, Format

pytestmark = pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")


class ForeignCheckpoint(torch.autograd.Function):
    """Another library's: it knows the default generators and autocast, and nothing of ours."""

    @staticmethod
    def forward(ctx, function, x):
        kind = x.device.type
        ctx.function, ctx.states = function, rng_states(x)
        ctx.autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        ctx.save_for_backward(x)
        return function(x)

    @staticmethod
    def backward(ctx, gradient):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.random.fork_rng([x.device] * x.is_cuda), torch.enable_grad():
            torch.set_rng_state(ctx.states[0])
            if x.is_cuda:
                torch.cuda.set_rng_state(ctx.states[1])
            with torch.autocast(*ctx.autocast):
                out = ctx.function(x)
        out.backward(gradient)
        return None, x.grad


def rng_states(x):
    return torch.get_rng_state(), torch.cuda.get_rng_state() if x.is_cuda else None


class ForeignTracker:
    """It hands out its live generators, as Megatron's does when it serves CUDA graphs."""

    def __init__(self, device):
        self.states = {"stream": torch.Generator(device).manual_seed(5)}
        self.default = torch.default_generator
        if torch.device(device).type == "cuda":
            self.default = torch.cuda.default_generators[torch.cuda.current_device()]

    def get_states(self):
        return self.states

    def set_states(self, states):
        self.states = states

    @contextlib.contextmanager
    def fork(self):
        outer = self.default.get_state()
        self.default.set_state(self.states["stream"].get_state())
        try:
            yield
        finally:
            self.states["stream"].set_state(self.default.get_state())
            self.default.set_state(outer)


def our_tracker(device=None):
    tracker = te.CudaRNGStatesTracker()
    tracker.add("model-parallel-rng", 5)
    return tracker


class Call(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def directly(function, x):
    return function(x)


CHECKPOINTS = {
    "torch": partial(checkpoint, use_reentrant=True),
    "torch-not-reentrant": partial(checkpoint, use_reentrant=False),
    "te": te.checkpoint,
    "te-not-reentrant": partial(te.checkpoint, use_reentrant=False),
    "composable": lambda function, x: composable_checkpoint(Call(function))(x),
    "foreign": ForeignCheckpoint.apply,
}
NESTINGS = list(itertools.product(CHECKPOINTS.values(), repeat=2))
each_checkpoint = pytest.mark.parametrize("call", CHECKPOINTS.values(), ids=CHECKPOINTS)
PYTORCHS_OWN = [name for name in CHECKPOINTS if name != "foreign"]


def in_fp8(fp8_format=Format.HYBRID):
    return te.autocast(recipe=DelayedScaling(fp8_format=fp8_format, fp8_dpa=True))


def on_another_thread(function, *args):
    """As a GPU's backward runs."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def by_mode(x):
    """Stands for attention, whose FP8 kernels need a GPU or an emulator."""
    return (x * {None: 1, "e4m3": 2, "e5m2": 3}[precision.current()]).sin()


@pytest.mark.parametrize("make_tracker", [our_tracker, ForeignTracker])
def test_nested_checkpoints_repeat_a_trackers_draws(device, make_tracker):
    layer = make_layer(attention_dropout=0.3, hidden_dropout=0.2).to(device)
    inputs = torch.randn(2, 5, 1, 64, device=device)

    def two_microbatches(outer, inner):
        tracker, x = make_tracker(device), inputs.clone().requires_grad_()
        layer.self_attention.core_attention.get_rng_state_tracker = lambda: tracker
        layer.zero_grad()
        torch.manual_seed(0)

        def block(x):
            return layer(inner(layer, layer(x)), checkpoint_core_attention=True)

        for out in [outer(block, each) for each in x]:
            on_another_thread(out.square().mean().backward)
        with tracker.fork():
            next_draw = torch.rand(3, device=device)
        return next_draw, x.grad, *(parameter.grad for parameter in layer.parameters())

    expected = two_microbatches(directly, directly)
    for outer, inner in NESTINGS:
        assert_close(two_microbatches(outer, inner), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", [name for name in CHECKPOINTS if name != "composable"])
@pytest.mark.parametrize("is_forked", [False, True])
def test_a_functions_own_forks_repeat_in_every_backward(name, is_forked):
    def gradient(call):
        torch.manual_seed(0)
        tracker, x = our_tracker(), torch.ones(64, requires_grad=True)

        def drop(x):
            with tracker.fork():
                x = F.dropout(x)
            return F.dropout(x.exp())

        with tracker.fork() if is_forked else contextlib.nullcontext():
            loss = call(drop, x).sum()
        loss.backward(retain_graph=True)
        loss.backward()
        return x.grad

    assert torch.equal(gradient(CHECKPOINTS[name]), gradient(directly))


def test_nested_checkpoints_repeat_each_fp8_mode(device):
    def gradient(outer, inner):
        x = torch.linspace(0, 1, 4, device=device, requires_grad=True)

        def block(x):
            x = inner(by_mode, by_mode(x))
            with in_fp8(Format.E4M3):
                x = inner(by_mode, x)
            return by_mode(x)

        def backward(out):
            with in_fp8(Format.E4M3):
                out.sum().backward()

        with in_fp8():
            y = outer(block, x)
        on_another_thread(backward, outer(block, y))
        return x.grad

    expected = gradient(directly, directly)
    for outer, inner in NESTINGS:
        assert_close(gradient(outer, inner), expected)


@pytest.mark.parametrize("name", PYTORCHS_OWN)
def test_compiled_code_in_a_checkpoint_keeps_its_fp8_mode(name):
    torch.compiler.reset()
    compiled = torch.compile(by_mode, backend="eager", fullgraph=True)
    x, call = torch.zeros(1, requires_grad=True), CHECKPOINTS[name]
    with in_fp8():
        y = call(compiled, x)
    on_another_thread(call(compiled, y).backward)
    assert x.grad == 3


@pytest.mark.parametrize("is_compiled", [False, True])
def test_the_fp8_mode_belongs_to_its_thread(is_compiled):
    torch.compiler.reset()
    x = torch.ones(1)

    def with_own_block(x):
        with in_fp8(Format.E4M3):
            y = by_mode(x)
        return y, by_mode(x)

    function = torch.compile(
        with_own_block, backend="eager", fullgraph=True, disable=not is_compiled
    )
    with in_fp8():
        for _ in range(2):
            assert_close(function(x), ((2 * x).sin(), (3 * x).sin()))
            assert_close(on_another_thread(function, x), ((2 * x).sin(), x.sin()))
    assert precision.current() is None


@pytest.mark.parametrize("name", [*PYTORCHS_OWN, "core"])
def test_settings_and_flags_are_those_of_the_forward(monkeypatch, name):
    def gradient(call):
        module = te.DotProductAttention(2, 16, attention_dropout=0.3)
        torch.manual_seed(0)
        x = torch.randn(9, 1, 2, 16, requires_grad=True)
        with monkeypatch.context() as patch, torch.autocast("cpu", torch.bfloat16):
            patch.setenv("NVTE_FUSED_ATTN", "0")
            patch.setenv("NVTE_FLASH_ATTN", "0")
            out = call(lambda x, **options: module(x, x, x, **options), x)
        module.eval().softmax_scale = 3.0
        flags = dict(os.environ)
        out.square().sum().backward()
        assert (module.training, module.softmax_scale, dict(os.environ)) == (False, 3.0, flags)
        return x.grad

    call = CHECKPOINTS.get(name, lambda function, x: function(x, checkpoint_core_attention=True))
    assert torch.equal(gradient(call), gradient(directly))


@pytest.mark.parametrize("name", PYTORCHS_OWN)
def test_a_layer_may_change_before_its_backward(name):
    def gradient(call):
        layer = make_layer(hidden_dropout=0.3, drop_path_rate=0.3)
        x = torch.randn(5, 4, 64, requires_grad=True)
        out = call(layer, x)
        layer.eval().window_size = (1, 0)
        out.square().sum().backward()
        return x.grad

    assert torch.equal(gradient(CHECKPOINTS[name]), gradient(directly))


@each_checkpoint
def test_a_failed_recomputation_leaves_nothing_rewound(call):
    tracker, x = our_tracker(), torch.ones(8, requires_grad=True)
    divisors = [0, 1]

    def drop(x):
        with tracker.fork():
            return F.dropout(x, 0.5 / divisors.pop())

    with in_fp8():
        y = call(drop, x)
    states = tracker.get_states()
    with pytest.raises(ZeroDivisionError):
        y.sum().backward()
    assert precision.current() is None
    assert_close(tracker.get_states(), states)


@pytest.mark.parametrize("name", ["torch", "torch-not-reentrant", "foreign"])
def test_a_finished_checkpoint_holds_nothing(name):
    trackers = [our_tracker()]

    def drop(x):
        with trackers[0].fork():
            return F.dropout(x)

    CHECKPOINTS[name](drop, torch.ones(8, requires_grad=True)).sum().backward()
    alive = weakref.ref(trackers.pop())
    assert alive() is None


@pytest.mark.parametrize("is_frozen", [False, True])
def test_te_checkpoint_gives_every_gradient(is_frozen):
    layer, frozen = make_layer(), make_layer().requires_grad_(False)
    x, scale = torch.randn(5, 1, 64, requires_grad=not is_frozen), torch.ones(1, requires_grad=True)
    bias = torch.nn.Parameter(torch.zeros(64))
    leaves = [scale, bias, *layer.parameters(), *[x] * (not is_frozen)]

    def gradients(call):
        results = call(
            lambda x: {"out": [layer(x)], "bias": bias, "sizes": x.shape}, call(frozen, x)
        )
        assert results["sizes"] == x.shape and bias.is_leaf
        factor = scale.exp()
        out = call(lambda x, factors: x * factors[0], results["out"][0], factors=[factor])
        ((out + results["bias"]) * factor).square().mean().backward()
        return [take_gradient(leaf) for leaf in leaves]

    expected = gradients(lambda function, *args, **kwargs: function(*args, **kwargs))
    assert_close(gradients(te.checkpoint), expected)


@each_checkpoint
def test_a_layer_may_run_again_under_the_same_autocast(call):
    layer, x = make_layer(), torch.randn(5, 1, 64, requires_grad=True)

    def gradients(call):
        with torch.autocast("cpu", torch.bfloat16):
            out = layer(call(layer, x))
        out.float().square().mean().backward()
        return torch.cat([take_gradient(each).flatten() for each in layer.parameters()])

    expected = gradients(directly)
    assert (gradients(call) - expected).norm() < 2**-7 * expected.norm()


def take_gradient(leaf):
    gradient, leaf.grad = leaf.grad, None
    return gradient
