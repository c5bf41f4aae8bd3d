"""Takes Q, K and V out of a packed projection, with each head's norm and rotation."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import kernels
from .kernels import VECTOR, aligned, ceil_div, new_partials, sum_partials
from .norm import Norm
from .rotation import Rotation

_SIZES = (64, 128, 256)  # of the images
_RUN = 16  # Heads for each program, which loads their tokens' angles once
_NORM_FIRST, _NORM_LAST = 1, 2
_TENSORS = 4  # of a part


class Part(NamedTuple):
    """Q, K or V: its heads in each group of the projection, and what is done to them."""

    members: int
    norm: Norm | None = None
    rotation: Rotation | None = None
    norm_first: bool = False

    def formula(self, x: Tensor) -> Tensor:
        if self.norm is not None and self.norm_first:
            x = self.norm.formula(x, x.dtype)
        if self.rotation is not None:
            x = self.rotation.formula(x)
        if self.norm is not None and not self.norm_first:
            x = self.norm.formula(x, x.dtype)
        return x

    def tensors(self) -> tuple[Any, ...]:
        return *(self.norm or (None, None))[:2], *(self.rotation or (None, None))[:2]

    def with_tensors(self, weight: Any, bias: Any, cos: Any, signed_sin: Any) -> "Part":
        norm = self.norm and Norm(weight, bias, *self.norm[2:])
        rotation = self.rotation and Rotation(cos, signed_sin, self.rotation.interleaved)
        return Part(self.members, norm, rotation, self.norm_first)


def unpack_heads(packed: Tensor, parts: Sequence[Part]) -> tuple[Tensor, ...]:
    """From `[..., groups, all parts' members, size]`, each part as `[..., heads, size]`."""
    tensors = [tensor for part in parts for tensor in part.tensors()]
    if not _takes(packed, parts, tensors):
        return _formula(packed, parts)
    results: tuple[Tensor, ...] = _apply(parts, packed, *tensors)
    return results


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    """Of `[..., heads, size]`."""
    if not is_fused(x.shape[-1], x):
        return rotation.formula(x)
    return unpack_heads(x.unsqueeze(-3), [Part(x.shape[-2], None, rotation)])[0]


def is_fused(size: int, like: Tensor, *others: Tensor | None) -> bool:
    """Whether the kernels take heads of this size, of a tensor like this."""
    if not kernels.can_read(like, *others) or size % (2 * VECTOR) or size > _SIZES[-1]:
        return False
    return kernels.find(_image("backward", size), like) is not None


def _takes(packed: Tensor, parts: Sequence[Part], tensors: Sequence[Tensor | None]) -> bool:
    if packed.ndim not in (4, 5) or not is_fused(packed.shape[-1], packed, *tensors):
        return False
    return all(_takes_rotation(part.rotation, packed) for part in parts if part.rotation)


def _takes_rotation(rotation: Rotation, packed: Tensor) -> bool:
    cos, sin, _ = rotation
    if cos.requires_grad or sin.requires_grad or not cos.dtype == sin.dtype == torch.float32:
        return False
    if cos.shape != sin.shape or cos.ndim != packed.ndim - 1:
        return False
    *tokens, heads, width = cos.shape
    is_by_token = all(own in (1, all_) for own, all_ in zip(tokens, packed.shape, strict=False))
    return (
        is_by_token and heads == 1 and 0 < width <= packed.shape[-1] and width % (2 * VECTOR) == 0
    )


def _image(direction: str, size: int) -> str:
    return f"heads_{direction}_{next(each for each in _SIZES if each >= size)}"


def _pieces(packed: Tensor, parts: Sequence[Part]) -> Sequence[Tensor]:
    return packed.split_with_sizes([part.members for part in parts], -2)


def _formula(packed: Tensor, parts: Sequence[Part]) -> tuple[Tensor, ...]:
    pairs = zip(parts, _pieces(packed, parts), strict=True)
    return tuple(part.formula(piece.flatten(-3, -2)) for part, piece in pairs)


def _with_tensors(parts: Sequence[Part], tensors: Sequence[Tensor | None]) -> list[Part]:
    return [part.with_tensors(*tensors[n * _TENSORS :][:_TENSORS]) for n, part in enumerate(parts)]


# The kernels' arguments, as the named tuples of common/layers/images/heads.py


def _view(piece: Tensor | None) -> tuple[object, ...]:
    if piece is None:
        return None, 0, 0, 0, 0
    return piece, *(0, *piece.stride())[-5:-1]


def _view_of_heads(heads: Tensor, members: int) -> tuple[object, ...]:
    """Of `[..., heads, size]`."""
    *_, outer, inner, head, _ = 0, *heads.stride()
    return heads, outer, inner, members * head, head


def _work(piece: Tensor, part: Part) -> tuple[object, ...]:
    """The shape, the rotation and the norm."""
    *_, outer, inner, groups, members, size = 1, *piece.shape
    shape = outer * inner, inner, groups * members, members, _RUN, size // 2
    return *shape, *_rotation(part.rotation, piece), *_norm(part, piece)


def _rotation(rotation: Rotation | None, like: Tensor) -> tuple[object, ...]:
    if rotation is None:
        return None, None, 0, 0, 0, False
    cos, sin = (aligned(each.contiguous(), like, torch.float32) for each in rotation[:2])
    *_, outer, inner, _, width = 1, *cos.shape
    strides = inner * width * (outer > 1), width * (inner > 1)
    return cos, sin, *strides, width // 2, rotation.interleaved


def _norm(part: Part, like: Tensor) -> tuple[object, ...]:
    if part.norm is None:
        return 0, None, None, False, 0.0, False, 0.0, 0.0
    weight, bias, eps, is_centred, zero_centered_gamma = part.norm
    offset, share = (1.0, 1.0) if weight is None else (zero_centered_gamma, 1 / like.shape[-1])
    order = _NORM_FIRST if part.norm_first else _NORM_LAST
    return order, *kernels.parameters_of(like, weight, bias), offset, is_centred, eps, share


def _programs(piece: Tensor, kernel: kernels.Kernel) -> int:
    *_, groups, members, size = piece.shape
    tokens = piece.numel() // (groups * members * size)
    return ceil_div(tokens, kernel.rows) * ceil_div(groups * members, _RUN)


class _Unpack(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, parts: Sequence[Part], packed: Tensor, *tensors: Tensor | None
    ) -> tuple[Tensor, ...]:
        has_norm = any(part.norm for part in parts)
        ctx.save_for_backward(packed if has_norm else None, *tensors)
        ctx.parts, ctx.shape = _with_tensors(parts, [None] * len(tensors)), packed.shape
        kernel = kernels.require(_image("forward", packed.shape[-1]), packed)
        # A view would keep all of the projection until the backward, where only a norm needs it.
        may_view = has_norm or not any(ctx.needs_input_grad)
        results = []
        for part, piece in zip(parts, _pieces(aligned(packed, packed), parts), strict=True):
            *tokens, groups, members, size = piece.shape
            if may_view and part.norm is None and part.rotation is None and 1 in (groups, members):
                results.append(piece.flatten(-3, -2))
                continue
            results.append(piece.new_empty(*tokens, groups * members, size))
            views = *_view_of_heads(results[-1], members), *_view(piece)
            kernel.launch(_programs(piece, kernel), *views, *_work(piece, part))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *d_outs: Tensor) -> tuple[Tensor | None, ...]:
        packed, *tensors = ctx.saved_tensors
        parts = _with_tensors(ctx.parts, tensors)
        if not kernels.can_run_backward(*d_outs, packed, *tensors):
            if packed is None:  # A rotation is linear, so its gradient is the same anywhere.
                packed = torch.zeros(ctx.shape, dtype=d_outs[0].dtype, device=d_outs[0].device)
            gradients = kernels.differentiate_formula(
                lambda packed, *tensors: _formula(packed, _with_tensors(parts, tensors)),
                (packed, *tensors),
                d_outs,
            )
            return None, *gradients

        d_packed = d_outs[0].new_empty(ctx.shape)
        kernel = kernels.require(_image("backward", ctx.shape[-1]), d_packed)
        pieces = None if packed is None else _pieces(aligned(packed, d_packed), parts)
        gradients = [d_packed]
        for n, (part, d_piece) in enumerate(zip(parts, _pieces(d_packed, parts), strict=True)):
            programs, (weight, bias, *_) = _programs(d_piece, kernel), part.tensors()
            wants_weight, wants_bias, *_ = ctx.needs_input_grad[2 + n * _TENSORS :]
            weight_sums = new_partials(weight, programs, wants_weight)
            bias_sums = new_partials(bias, programs, wants_bias)
            kernel.launch(
                programs,
                *(*_view(d_piece), weight_sums, bias_sums),
                *_view_of_heads(aligned(d_outs[n], d_packed), part.members),
                *_view(None if pieces is None else pieces[n]),
                *_work(d_piece, part),
            )
            d_weight = sum_partials(weight_sums, weight, d_packed)
            gradients += [d_weight, sum_partials(bias_sums, bias, d_packed), None, None]
        return None, *gradients


_apply = kernels.eager_apply(_Unpack)
