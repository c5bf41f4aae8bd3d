"""Views of one projection are read in place and get one gradient buffer."""

import pytest
import torch
from judge import Case, make_inputs, run

import transformer_engine_rocm.pytorch as te
from transformer_engine_rocm._base.views import split_packed, tiled_size


def storages(*tensors):
    return {tensor.untyped_storage().data_ptr() for tensor in tensors}


@pytest.mark.parametrize("tensor_format", ["sbhd", "bshd", "thd"])
@pytest.mark.parametrize(
    "layout, members",
    [("3hd", "qkv"), ("h3d", "qkv"), ("joined_heads", "qkv"), ("2hd", "kv"), ("h2d", "kv")],
)
def test_gradients_are_the_same_views_of_one_buffer(device, tensor_format, layout, members):
    case = Case(format=tensor_format, layout=layout, mask_type="padding", queries=9)
    inputs = make_inputs(case, device)
    results = run(inputs, None)
    assert len(storages(*(results[f"d{name}"] for name in members))) == 1
    for name in members:
        gradient, view = results[f"d{name}"], inputs.tensors[name]
        assert gradient.stride() == view.stride()
        assert gradient.storage_offset() == view.storage_offset()


def test_only_exact_tilings_count():
    buffer = torch.empty(5, 2, 8, 4)
    assert tiled_size(buffer.split([4, 2, 2], 2)) == buffer.numel()
    assert tiled_size(buffer.split([4, 2, 2], 2)[::-1]) == buffer.numel()
    assert tiled_size(buffer.split([2, 3], 0)) == buffer.numel()
    assert tiled_size(buffer.split([4, 2, 2], 2)[1:]) is None
    assert tiled_size([buffer, buffer]) is None
    assert tiled_size([buffer[:, :, :5], buffer[:, :, 4:]]) is None
    assert tiled_size([buffer[:4, :, :4], buffer[:, :, 4:]]) is None
    assert tiled_size([buffer, buffer.clone()]) is None


SPLITS = pytest.mark.parametrize(
    "shape, sizes, dim", [((7, 2, 8, 16), (4, 2, 2), -2), ((7, 1, 4, 48), (16, 16, 16), -1)]
)


def projection_gradients(split, projection, sizes, dim, change_q=lambda q: q):
    """The projection's gradient and v's, as autograd hands them on."""
    q, k, v = split(projection, sizes, dim)
    return torch.autograd.grad(te.attention(change_q(q), k, v).square().sum(), (projection, v))


@SPLITS
def test_split_hands_the_buffer_back_without_a_copy(device, shape, sizes, dim):
    projection = torch.randn(shape, device=device, requires_grad=True)
    whole, part = projection_gradients(split_packed, projection, sizes, dim)
    assert len(storages(whole, part)) == 1
    assert torch.equal(whole, projection_gradients(torch.split, projection, sizes, dim)[0])


@SPLITS
def test_split_concatenates_other_gradients(shape, sizes, dim):
    projection = torch.randn(shape, requires_grad=True)
    ours, plain = (
        projection_gradients(split, projection, sizes, dim, torch.sin)[0]
        for split in (split_packed, torch.split)
    )
    assert torch.equal(ours, plain)


def test_split_with_swapped_and_unused_parts():
    projection = torch.randn(7, 2, 6, 16, requires_grad=True)
    for order in ((2, 0, 1), (0, 1, 1)):
        ours, plain = (
            torch.autograd.grad(te.attention(*(parts[n] for n in order)).sum(), projection)[0]
            for parts in (split_packed(projection, (2, 2, 2), 2), projection.split(2, 2))
        )
        assert torch.equal(ours, plain)


@pytest.mark.parametrize("layout", ["3hd", "h3d", "h2d", "joined_heads", "transposed", "unaligned"])
def test_views_are_not_copied(layout):
    inputs = make_inputs(Case(layout=layout), "cpu")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        out = te.attention(**inputs.arguments())
        torch.autograd.grad(out, list(inputs.leaves().values()), inputs.d_out)
    operators = {event.name for event in profile.events()}
    assert "FusedAttentionBackward" in operators and "aten::copy_" not in operators
