"""Finds what a `mask_mod` depends on, so that a change is noticed without running it."""

import functools
import numbers
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple, TypeAlias, cast

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._base.internals import (
    is_wrapped,
    pytree,
    transform_depth,
    transform_layers,
    version_of,
    wrapper_depth,
)
from .._base.tracing import is_captured
from .._base.value_checks import assert_on_device

# A variable's value or id, under its owner's id and its name. It keeps no object alive, because a
# rule's module often holds the mask.
Variables: TypeAlias = dict[tuple[int, object], object]

_VALUES = (int, float, str, type(None), CodeType, numbers.Number)
_WRITTEN = (
    "a CUDA graph changed an inference tensor of a BlockMask between two attention calls; "
    "make that tensor outside inference mode"
)
_LIBRARIES = {"torch", "numpy", *sys.stdlib_module_names}
_PARTS: dict[type, tuple[str, ...]] = {
    FunctionType: ("__code__", "__defaults__", "__kwdefaults__"),
    MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}


class TensorsRead(TorchFunctionMode):
    """Collects the tensors that were not made under it, nor by a `vmap` within it."""

    def __init__(self) -> None:
        self.given: list[Tensor] = []
        self._known: dict[int, object] = {}
        self._depth = transform_depth()

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        for each in pytree.tree_leaves((args, kwargs)):
            if isinstance(each, Tensor) and id(each) not in self._known:
                self._known[id(each)] = each
                self.given += [each] * (wrapper_depth(each) <= self._depth)
        result = function(*args, **(kwargs or {}))
        self._known |= {id(each): each for each in pytree.tree_leaves(result)}
        return result


class Stamp(NamedTuple):
    tensor: Tensor
    then: int | Tensor  # Its version, or a copy of an inference tensor, which has none

    @property
    def is_copy_on_gpu(self) -> bool:
        return isinstance(self.then, Tensor) and self.tensor.is_cuda

    def holds(self) -> bool:
        """A capture cannot wait for the GPU, and must `check_in_replays` instead."""
        if not isinstance(self.then, Tensor):
            return version_of(self.tensor) == self.then
        is_unreadable = self.tensor.is_meta or is_captured(self.tensor)
        return is_unreadable or bool(self._equals_copy())

    def check_in_replays(self) -> None:
        if self.is_copy_on_gpu:
            assert_on_device(self._equals_copy(), _WRITTEN)

    def _equals_copy(self) -> Tensor:
        now, copy = _unexpanded(self.tensor), cast(Tensor, self.then)
        if now.shape != copy.shape:
            return now.new_zeros((), dtype=torch.bool)
        is_equal = now == copy
        if now.is_floating_point():
            is_equal |= now.isnan() & copy.isnan()
        return is_equal.all()


def stamps_of(tensors: Iterable[Tensor]) -> list[Stamp]:
    layers = [layer for tensor in tensors for layer in transform_layers(tensor)]
    # An inference tensor's wrappers have no version either, and one copy serves for all of them.
    return [
        Stamp(each, _copy_of(each) if each.is_inference() else version_of(each))
        for each in layers
        if not (each.is_inference() and is_wrapped(each))
    ]


def _copy_of(tensor: Tensor) -> Tensor:
    return transform_layers(_unexpanded(tensor).clone())[-1]


def _unexpanded(tensor: Tensor) -> Tensor:
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]


def variables_of(rule: object, names: set[str]) -> Variables:
    """All that the rule can reach by name. `names` gains those that its code mentions."""
    known = len(names)
    found: Variables = {(0, "rule"): id(rule)}
    owners, seen = [rule], {id(rule)}
    for owner in owners:
        for name, value in _members(owner, names):
            if isinstance(value, _VALUES):
                found[id(owner), name] = value
                continue
            found[id(owner), name] = (id(value),)
            if id(value) not in seen and not isinstance(value, Tensor):
                seen.add(id(value))
                owners.append(value)
    return found if len(names) == known else variables_of(rule, names)


def _members(owner: Any, names: set[str]) -> Iterator[tuple[object, object]]:
    if isinstance(owner, tuple | list | dict):
        yield len, len(owner)
        for key, value in owner.items() if isinstance(owner, dict) else enumerate(owner):
            yield (key,), value
    if type(owner) in _PARTS:
        for name in _PARTS[type(owner)]:
            yield name, getattr(owner, name)
        if isinstance(owner, FunctionType):
            yield from _outer_variables(owner, names)
    elif not (isinstance(owner, ModuleType) and _is_library(owner.__name__)):
        yield from _attributes(owner, names)


def _outer_variables(function: FunctionType, names: set[str]) -> Iterator[tuple[object, object]]:
    for number, cell in enumerate(function.__closure__ or ()):
        with suppress(ValueError):  # The variable has no value yet.
            yield number, cell.cell_contents
    if not _is_library(function.__module__):
        for name in _names_in(function.__code__):
            names.add(name)
            if name in function.__globals__:
                yield name, function.__globals__[name]


def _attributes(owner: Any, names: set[str]) -> Iterator[tuple[object, object]]:
    """Runs none of the owner's code."""
    kinds = [each for each in type(owner).__mro__ if not _is_library(each.__module__)]
    own = getattr(owner, "__dict__", {})
    scopes = [*map(vars, reversed(kinds)), own]
    if isinstance(owner, torch.nn.Module):
        scopes += [own["_parameters"], own["_buffers"], own["_modules"]]
    for scope in scopes:
        for name in names & scope.keys():
            value = scope[name]
            is_slot = isinstance(value, MemberDescriptorType)
            yield name, getattr(owner, name, None) if is_slot else value


@functools.lru_cache(256)
def _names_in(code: CodeType) -> tuple[str, ...]:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return *code.co_names, *(name for each in inner for name in _names_in(each))


def _is_library(module: str | None) -> bool:
    return module is not None and module.partition(".")[0] in _LIBRARIES
