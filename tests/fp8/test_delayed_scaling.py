"""Scales that come from earlier steps: how they move, repeat and are saved."""

import copy
import io
import itertools
import pickle
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.utils.checkpoint import checkpoint

import transformer_engine_rocm.pytorch as te
from transformer_engine_rocm.common.recipe import DelayedScaling

RECIPE = DelayedScaling(amax_history_len=3)


def identity():
    return te.Linear(16, 16, bias=False, init_method=torch.nn.init.eye_, device="cpu")


def step(layer, size, recipe=RECIPE):
    """What an input and a gradient of that size become: less, if they saturate."""
    x = torch.full((16, 16), float(size), requires_grad=True)
    with te.autocast(recipe=recipe):
        out = layer(x)
    out.backward(x.detach())
    return out[0, 0].item(), x.grad[0, 0].item()


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({}, [8, 1, 2, 1, 2, 4]),
        ({"amax_history_len": 4}, [8, 1, 2, 1, 4, 4]),
        ({"amax_history_len": 1}, [8, 1, 1, 1, 1, 4]),
        ({"amax_compute_algo": "most_recent"}, [8, 1, 1, 1, 1, 4]),
        ({"amax_compute_algo": lambda history: 2 * history[0]}, [8, 1, 2, 1, 2, 8]),
        ({"margin": 1}, [8, 1, 2, 1, 4, 8]),
        ({"scaling_factor_compute_algo": lambda a, s, top, r: top / a / 4}, [8, 1, 2, 1, 4, 8]),
    ],
)
def test_a_step_saturates_at_what_the_history_says(options, wanted):
    layer, recipe = identity(), DelayedScaling(**{"amax_history_len": 3} | options)
    got = [step(layer, size, recipe) for size in (8, 1, 2, 1, 4, 8)]
    assert got == [pytest.approx((each, each)) for each in wanted]


def test_the_first_step_keeps_tiny_gradients():
    assert step(identity(), 1e-9) == pytest.approx((1e-9, 1e-9), abs=1e-12)


def test_scales_stand_still_inside_a_block_and_without_gradients():
    layer, x = identity(), torch.full((16, 16), 4.0)
    step(layer, 1)
    with torch.no_grad(), te.autocast(recipe=RECIPE):
        layer(100 * x)
    with te.autocast(recipe=RECIPE):
        with te.autocast(recipe=RECIPE):
            layer(x)
        assert layer(x / 2)[0, 0].item() == pytest.approx(1)
    assert step(layer, 8) == pytest.approx((4, 1))


class AnnouncedCheckpoint(torch.autograd.Function):
    """Recomputes outside its own backward, as Megatron's for discarded outputs does."""

    @classmethod
    def run(cls, function, x):
        recipe = te.fp8.FP8GlobalStateManager.get_fp8_recipe()
        announce, repeated = te.distributed.activation_recompute_forward, []

        def repeat(_):
            with torch.enable_grad(), te.autocast(recipe=recipe), announce(True, True):
                repeated.append(x.detach().requires_grad_())
                repeated.append(function(repeated[0]))

        with announce(True, False):
            out = cls.apply(function, repeated, x)
        if out.requires_grad:
            out.register_hook(repeat)
        return out

    @staticmethod
    def forward(ctx, function, repeated, x):
        ctx.repeated = repeated
        return function(x)

    @staticmethod
    def backward(ctx, gradient):
        x, out = ctx.repeated
        out.backward(gradient)
        return None, None, x.grad


CHECKPOINTS = [
    te.checkpoint,
    partial(checkpoint, use_reentrant=True),
    partial(checkpoint, use_reentrant=False),
]


def directly(function, x):
    return function(x)


def nested(outer, inner):
    return lambda function, x: outer(partial(inner, function), x)


def scales_of(module):
    return module.state_dict()["_extra_state"].fp8_scales


def train(call, is_block_inside=False):
    """Pipelined: each backward comes after later forwards have moved the scales."""
    torch.manual_seed(0)
    layer, gradients = te.LayerNormMLP(16, 32, device="cpu"), []

    def in_block(function, x):
        with te.autocast(recipe=RECIPE):
            return function(x)

    def twice(x):
        return call(layer, 3 * call(layer, x))

    for _ in range(2):
        inputs = torch.randn(1 if is_block_inside else 2, 16, 16).requires_grad_()
        if is_block_inside:
            outs = [call(partial(in_block, layer), x) for x in inputs]
        else:
            outs = [in_block(twice, x) for x in inputs]
        for out in outs:
            out.square().sum().backward()
        gradients += [inputs.grad, layer.fc1_weight.grad.clone(), layer.fc2_weight.grad.clone()]
    return gradients, scales_of(layer)


def test_recomputation_repeats_the_scales_and_moves_none():
    wanted = train(directly)
    for call in [
        *CHECKPOINTS,
        *itertools.starmap(nested, itertools.product(CHECKPOINTS, repeat=2)),
    ]:
        torch.testing.assert_close(train(call), wanted, rtol=1e-5, atol=1e-9)


@pytest.mark.parametrize("call", CHECKPOINTS)
def test_a_block_inside_a_checkpoint_moves_its_scales_once(call):
    torch.testing.assert_close(train(call, True), train(directly, True), rtol=0, atol=0)


def test_a_trainers_announced_recomputation():
    def gradients(call):
        layer, inputs = identity(), torch.randn(3, 16, 16, generator=torch.manual_seed(0))
        outs = []
        for size, x in enumerate(inputs.requires_grad_()):
            with te.autocast(recipe=RECIPE):
                outs.append(call(lambda x: layer(x).sin(), x * 2**size))
        for out in outs:
            out.sum().backward()
        return inputs.grad, layer.weight.grad

    torch.testing.assert_close(gradients(AnnouncedCheckpoint.run), gradients(directly))


def test_an_announced_forward_that_is_never_repeated_is_forgotten():
    def gradient(call):
        layer, x = identity(), torch.full((16, 16), 1e-3, requires_grad=True)
        for size, is_scoring in [(1, False), (1, True), (1e3, False), (1e3, False)]:
            with torch.set_grad_enabled(not is_scoring), te.autocast(recipe=RECIPE):
                out = call(lambda x: layer(x).sin(), x * size)
            if not is_scoring:
                x.grad = None
                out.sum().backward()
        return x.grad

    torch.testing.assert_close(gradient(AnnouncedCheckpoint.run), gradient(directly))


def through_a_file(layer, _):
    file, fresh = io.BytesIO(), identity()
    torch.save(layer.state_dict(), file)
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert state["_extra_state"].numel() == 0  # Upstream would unpickle elements.
    fresh.load_state_dict(state)
    return fresh


def through_a_folder(layer, folder):
    dcp.save(layer.state_dict(), checkpoint_id=folder, no_dist=True)
    fresh = identity()
    dcp.load(state := fresh.state_dict(), checkpoint_id=folder, no_dist=True)
    fresh.load_state_dict(state)
    return fresh


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(
    "restore",
    [
        through_a_file,
        through_a_folder,
        lambda layer, _: copy.deepcopy(layer),
        lambda layer, _: pickle.loads(pickle.dumps(layer)),
    ],
)
def test_scales_and_histories_are_saved(restore, tmp_path):
    layer = identity()
    for size in (1, 2, 1):
        step(layer, size)
    restored = restore(layer, tmp_path)
    torch.testing.assert_close(scales_of(restored), scales_of(layer), rtol=0, atol=0)
    assert step(restored, 8) == pytest.approx((2, 2))
    assert step(layer, 8) == pytest.approx((2, 2))


def test_a_history_follows_a_new_length_and_goes_with_its_weights():
    layer = identity()
    for size in (4, 1):
        step(layer, size)
    longer = DelayedScaling(amax_history_len=8)
    assert [step(layer, size, longer)[0] for size in (1, 1, 8)] == pytest.approx([1, 1, 4])
    layer.load_state_dict(identity().state_dict())
    assert step(layer, 64) == pytest.approx((64, 64))


def test_mistakes_are_named():
    for name, value in {"margin": "1", "amax_history_len": 0, "amax_compute_algo": "mean"}.items():
        with pytest.raises(ValueError, match=f"^{name} is"):
            DelayedScaling(**{name: value})
    with pytest.raises(TypeError, match="amax reduction group is 'world'"):
        te.fp8_autocast(fp8_group="world")
