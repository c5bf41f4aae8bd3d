"""Takes Q, K and V out of a packed projection, with each head's norm and rotation."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import kernels, steps
from .kernels import DTYPE_CODES, VECTOR, aligned, ceil_div, new_partials, sum_partials
from .norm import Norm
from .rotation import Rotation

_SIZES, _GENERAL_SIZES = (64, 128, 256), (128, 1024)  # of the images
_RUN = 16  # Heads for each program, which loads their tokens' angles once
_NORM_FIRST, _NORM_LAST = 1, 2
_TENSORS, _SETTINGS = 4, 6  # of a part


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


def unpack_heads(packed: Tensor, parts: Sequence[Part]) -> tuple[Tensor, ...]:
    """From `[..., groups, all parts' members, size]`, each part as `[..., heads, size]`."""
    members, settings, tensors = _flatten(parts)
    is_served = packed.ndim in (4, 5) and is_fused(packed.shape[-1], packed, *tensors)
    for part in parts:
        is_served = is_served and _takes(part.rotation, packed)
    if not is_served:
        return _formula(packed, parts)
    results: tuple[Tensor, ...] = _unpack(packed, members, settings, *tensors)
    return results[: len(parts)]


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    """Of `[..., heads, size]`."""
    if not is_fused(x.shape[-1], x):
        return rotation.formula(x)
    return unpack_heads(x.unsqueeze(-3), [Part(x.shape[-2], None, rotation)])[0]


def is_fused(size: int, like: Tensor, *others: Tensor | None) -> bool:
    """Whether the kernels take heads of this size, of a tensor like this."""
    return kernels.serve(like, *others) and size <= _GENERAL_SIZES[-1]


def _takes(rotation: Rotation | None, packed: Tensor) -> bool:
    if rotation is None:
        return True
    table, sin, _ = rotation
    if table.requires_grad or table.dtype != torch.float32 or table.ndim != packed.ndim - 1:
        return False
    if sin is not None and (sin.requires_grad or not kernels.are_alike(table, sin)):
        return False
    *tokens, heads, width = table.shape
    for axis, count in enumerate(tokens):
        if count != 1 and count != packed.shape[axis]:
            return False
    return heads == 1 and 0 < width <= packed.shape[-1] and width % 2 == 0


def _formula(packed: Tensor, parts: Sequence[Part]) -> tuple[Tensor, ...]:
    pieces = packed.split_with_sizes([part.members for part in parts], -2)
    pairs = zip(parts, pieces, strict=True)
    return tuple(part.formula(piece.flatten(-3, -2)) for part, piece in pairs)


# An operator takes up to three parts, as numbers and tensors. Nothing is done to the third.


def _flatten(parts: Sequence[Part]) -> tuple[list[int], list[float], list[Tensor | None]]:
    settings: list[float] = []
    tensors: list[Tensor | None] = []
    for _, norm, rotation, norm_first in parts[:2]:
        weight, bias, eps, is_centred, zero_centered_gamma = norm or (None, None, 0.0, False, False)
        table, sin, interleaved = rotation or (None, None, False)
        flags = norm is not None, norm_first, is_centred, zero_centered_gamma, interleaved
        settings += [eps, *(1.0 if each else 0.0 for each in flags)]
        tensors += [weight, bias, table, sin]
    tensors += [None] * (2 * _TENSORS - len(tensors))
    return [part.members for part in parts], settings, tensors


def _unflatten(
    members: Sequence[int], settings: Sequence[float], tensors: Sequence[Any]
) -> list[Part]:
    parts = []
    for n, count in enumerate(members[:2]):
        eps, *flags = settings[n * _SETTINGS : (n + 1) * _SETTINGS]
        has_norm, norm_first, is_centred, zero_centered_gamma, interleaved = map(bool, flags)
        weight, bias, table, sin = tensors[n * _TENSORS : (n + 1) * _TENSORS]
        norm = Norm(weight, bias, eps, is_centred, zero_centered_gamma) if has_norm else None
        rotation = None if table is None else Rotation(table, sin, interleaved)
        parts.append(Part(count, norm, rotation, norm_first))
    return [*parts, *map(Part, members[2:])]


# The kernels' arguments, as the named tuples of common/layers/images/heads.py


def _view(packed: Tensor | None, first_member: int) -> tuple[object, ...]:
    if packed is None:
        return None, 0, 0, 0, 0, 0
    *_, outer, inner, group, member, _ = 0, *packed.stride()
    return packed, first_member * member, outer, inner, group, member


def _view_of_heads(heads: Tensor, members: int) -> tuple[object, ...]:
    """Of `[..., heads, size]`."""
    *_, outer, inner, head, _ = 0, *heads.stride()
    return heads, 0, outer, inner, members * head, head


def _plan(name: str, packed: Tensor, part: Part) -> tuple[kernels.Kernel, int, tuple[object, ...]]:
    """The kernel, its programs, and its arguments from `Shape` on."""
    *_, outer, inner, groups, _, size = 1, *packed.shape
    turning = 0 if part.rotation is None else part.rotation.table.shape[-1]
    general, vectors = f"{name}_{_GENERAL_SIZES[bisect_left(_GENERAL_SIZES, size)]}", None
    if size <= _SIZES[-1] and (size | turning) % (2 * VECTOR) == 0:
        vectors = f"{name}_{_SIZES[bisect_left(_SIZES, size)]}"
    kernel = kernels.choose(packed, general, vectors)
    tokens, heads = outer * inner, groups * part.members
    shape = tokens, inner, heads, part.members, _RUN, size - size // 2, size // 2
    work = DTYPE_CODES[packed.dtype], *_rotation(part.rotation, packed), *_norm(part, packed)
    return kernel, ceil_div(tokens, kernel.rows) * ceil_div(heads, _RUN), (*shape, *work)


def _rotation(rotation: Rotation | None, like: Tensor) -> tuple[object, ...]:
    if rotation is None:
        return None, None, 0, 0, 0, False
    table, sin, interleaved = rotation
    if sin is not None:  # They share their strides.
        table, sin = table.contiguous(), aligned(sin.contiguous(), like, torch.float32)
    table = aligned(table, like, torch.float32)
    *_, outer, inner, _, width = 1, *table.shape
    *_, outer_stride, inner_stride, _, _ = 0, *table.stride()
    strides = outer_stride * (outer > 1), inner_stride * (inner > 1)
    return table, sin, *strides, width // 2, interleaved


def _norm(part: Part, like: Tensor) -> tuple[object, ...]:
    if part.norm is None:
        return 0, None, None, 0, 0.0, False, 0.0, 0.0
    weight, bias, eps, is_centred, zero_centered_gamma = part.norm
    offset, share = (1.0, 1.0) if weight is None else (zero_centered_gamma, 1 / like.shape[-1])
    order = _NORM_FIRST if part.norm_first else _NORM_LAST
    return order, *kernels.weight_and_bias_of(weight, bias, like), offset, is_centred, eps, share


def _new_heads(packed: Tensor, members: int) -> Tensor:
    *tokens, groups, _, size = packed.shape
    return packed.new_empty(*tokens, groups * members, size)


def _forward(
    packed: Tensor,
    members: Sequence[int],
    settings: Sequence[float],
    *tensors: Any,
    may_alias: bool = False,
) -> tuple[Tensor | None, ...]:
    # A view would keep all of the projection until the backward, where only a norm needs it.
    may_alias = may_alias and (_has_norm(settings) or not packed.requires_grad)
    packed, first = aligned(packed, packed), 0
    results: list[Tensor | None] = [None] * 3
    for n, part in enumerate(_unflatten(members, settings, tensors)):
        is_untouched = part.norm is None and part.rotation is None
        if may_alias and is_untouched and 1 in (packed.shape[-3], part.members):
            results[n] = packed.narrow(-2, first, part.members).flatten(-3, -2)
        else:
            results[n] = out = _new_heads(packed, part.members)
            kernel, programs, work = _plan("heads_forward", packed, part)
            kernel.launch(
                programs, *_view_of_heads(out, part.members), *_view(packed, first), *work
            )
        first += part.members
    return tuple(results)


def _packed_shape(first_part: Tensor, members: Sequence[int]) -> tuple[int, ...]:
    *tokens, heads, size = first_part.shape
    return *tokens, heads // members[0], sum(members), size


def _backward(
    d_outs: Sequence[Tensor],
    packed: Tensor | None,
    wanted: Sequence[bool],
    members: Sequence[int],
    settings: Sequence[float],
    *tensors: Any,
) -> tuple[Tensor | None, ...]:
    """The gradients of `packed`, and of the first two parts' weights and biases."""
    d_packed, first = d_outs[0].new_empty(_packed_shape(d_outs[0], members)), 0
    packed = None if packed is None else aligned(packed, d_packed)
    d_parameters: list[Tensor | None] = [None] * 4
    for n, part in enumerate(_unflatten(members, settings, tensors)):
        kernel, programs, work = _plan("heads_backward", d_packed, part)
        weight, bias = (part.norm or (None, None))[:2]
        weight_sums = new_partials(weight, programs, n < 2 and wanted[2 * n])
        bias_sums = new_partials(bias, programs, n < 2 and wanted[2 * n + 1])
        kernel.launch(
            programs,
            *(*_view(d_packed, first), weight_sums, bias_sums),
            *_view_of_heads(aligned(d_outs[n], d_packed), part.members),
            *(*_view(packed, first), *work),
        )
        if weight is not None:
            d_parameters[2 * n] = sum_partials(weight_sums, weight)
            d_parameters[2 * n + 1] = sum_partials(bias_sums, bias)
        first += part.members
    return d_packed, *d_parameters


def _has_norm(settings: Sequence[float]) -> bool:
    return any(settings[1::_SETTINGS])


def _parameters(of_tensors: Sequence[Any]) -> list[Any]:
    return [*of_tensors[:2], *of_tensors[_TENSORS : _TENSORS + 2]]


_PARTS = "SymInt[] members, float[] settings, " + ", ".join(
    f"Tensor? {part}_{name}" for part in "qk" for name in ("weight", "bias", "table", "sin")
)
_gradients = steps.backward_pass(
    f"heads_backward(Tensor[] d_outs, Tensor? packed, bool[] wanted, {_PARTS})"
    " -> (Tensor, Tensor?, Tensor?, Tensor?, Tensor?)",
    _backward,
    lambda d_outs, packed, wanted, members, settings, *tensors: (
        d_outs[0].new_empty(_packed_shape(d_outs[0], members)),
        *map(kernels.new_gradient, _parameters(tensors), wanted),
    ),
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    packed, ctx.members, ctx.settings, *tensors = inputs
    ctx.save_for_backward(packed if _has_norm(ctx.settings) else None, *tensors)


def _differentiate(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
    (packed, *tensors), members, settings = ctx.saved_tensors, ctx.members, ctx.settings
    d_outs = cotangents[: len(members)]
    if run := _gradients(*d_outs, packed, *tensors):
        wanted = _parameters(ctx.needs_input_grad[3:])
        d_packed, *d_parameters = run(d_outs, packed, wanted, members, settings, *tensors)
        d_tensors = [*d_parameters[:2], None, None, *d_parameters[2:], None, None]
    else:
        if packed is None:  # A rotation is linear, so its gradient is the same anywhere.
            shape = _packed_shape(d_outs[0], members)
            packed = torch.zeros(shape, dtype=d_outs[0].dtype, device=d_outs[0].device)
        d_packed, *d_tensors = steps.differentiate_formula(
            lambda packed, *tensors: _formula(packed, _unflatten(members, settings, tensors)),
            (packed, *tensors),
            d_outs,
        )
    return d_packed, None, None, *d_tensors


_unpack = steps.forward_pass(
    f"heads(Tensor packed, {_PARTS}) -> (Tensor, Tensor?, Tensor?)",
    _forward,
    lambda packed, members, *others: tuple(
        _new_heads(packed, members[n]) if n < len(members) else None for n in range(3)
    ),
    _save,
    _differentiate,
    eagerly=partial(_forward, may_alias=True),
)
