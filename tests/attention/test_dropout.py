"""The dropout state, its mask, and dropout on the unfused backend."""

import pytest
import torch
from judge import Case, assert_ran, assert_result, make_inputs, run

import transformer_engine_rocm.pytorch as te

SHAPE = (2, 3, 150, 200)


def weights_applied(target, **options):
    """[b, h, queries, keys] weights of a call whose probabilities are all 1 / 200."""
    batch, heads, queries, keys = SHAPE
    q = torch.zeros(batch, heads, queries, 8, device=target.device)
    k = torch.zeros(batch, heads, keys, 8, device=target.device)
    v = torch.eye(keys, device=target.device).expand(batch, heads, -1, -1)
    return te.attention(
        q, k, v, qkv_format="bhsd", attn_mask_type="no_mask", backend=target.backend, **options
    )


def test_recorded_state_gives_the_mask_that_was_applied(general_target):
    with te.record_attention() as calls:
        weights = weights_applied(general_target, attention_dropout=0.3)
    (call,) = calls
    keep = te.dropout_mask(call.rng_state, SHAPE, 0.3, backend=call.backend)
    assert call.backend == general_target.backend
    assert keep.dtype == torch.bool and torch.equal(weights != 0, keep)


@pytest.mark.parametrize("dropout", [0.001, 0.1, 0.5, 0.999])
def test_rescaling_matches_the_rate_applied(general_target, dropout):
    state = torch.tensor([5, 7], device=general_target.device)
    rescale = float(
        weights_applied(general_target, attention_dropout=dropout, rng_state=state).max()
    )
    rescale *= SHAPE[3]
    keep = te.dropout_mask(state, (4, 4, 512, 512), dropout)
    five_sigma = 5 * (dropout * (1 - dropout) / keep.numel()) ** 0.5
    assert float(keep.double().mean()) == pytest.approx(1 / rescale, abs=five_sigma)
    assert 1 / rescale == pytest.approx(1 - dropout, abs=2**-16)


def test_mask_does_not_repeat_along_any_axis(device):
    keep = te.dropout_mask(torch.tensor([1, 2], device=device), (4, 4, 256, 256), 0.5)
    pairs = [(axis, step) for axis in (0, 1) for step in (1, 2)]
    pairs += [(axis, 2**power) for axis in (2, 3) for power in range(8)]
    for axis, step in pairs:
        agreement = (keep == keep.roll(step, axis)).double().mean()
        assert abs(agreement - 0.5) < 0.005, (axis, step)


@pytest.mark.parametrize("other", [(2, 2), (1, 3), (1 + 2**32, 2), (1, 2 + 2**32)])
def test_every_part_of_the_state_matters(device, other):
    first, second = (
        te.dropout_mask(torch.tensor(state, device=device), SHAPE, 0.5) for state in ((1, 2), other)
    )
    assert abs((first == second).double().mean() - 0.5) < 0.01


@pytest.mark.gpu
def test_cpu_and_gpu_kernels_share_one_mask():
    state = te.dropout_state("cpu")
    on_gpu = te.dropout_mask(state.cuda(), SHAPE, 0.3)
    assert torch.equal(on_gpu.cpu(), te.dropout_mask(state, SHAPE, 0.3))


def test_calls_draw_from_pytorchs_generator(general_target):
    torch.manual_seed(3)
    first, second = (weights_applied(general_target, attention_dropout=0.5) for _ in range(2))
    torch.manual_seed(3)
    state = te.dropout_state(general_target.device)
    assert not torch.equal(first, second)
    assert torch.equal(
        first, weights_applied(general_target, attention_dropout=0.5, rng_state=state)
    )


def test_module_drops_only_in_training(device):
    x = torch.randn(16, 2, 2, 16, device=device)
    module = te.DotProductAttention(2, 16, attention_dropout=0.5)
    undropped = te.attention(x, x, x).flatten(2)
    assert not torch.equal(module(x, x, x), undropped)
    assert torch.equal(module.eval()(x, x, x), undropped)


def test_unfused_gradients_follow_its_own_mask(device):
    case = Case(torch.float32, "bhsd", queries=40, head_dim=40, dropout=0.25)
    inputs = make_inputs(case, device)
    inputs.rng_state = None
    one_hot = torch.eye(40, device=device).expand_as(inputs.tensors["v"])
    torch.manual_seed(0)
    keep = te.attention(**inputs.arguments() | {"v": one_hot}, backend="unfused") != 0
    torch.manual_seed(0)
    with te.record_attention() as calls:
        results = run(inputs, "unfused")
    assert_ran(calls, "unfused")
    assert abs(keep.double().mean() - 0.75) < 0.02
    assert_result(inputs, results, keep, rescale=1 / 0.75)


def test_unfused_refuses_a_state_that_it_would_not_follow():
    inputs = make_inputs(Case(dropout=0.1), "cpu")
    with pytest.raises(ValueError, match="unfused: it draws its own dropout mask"):
        run(inputs, "unfused")
