"""Defines an operator over a `Problem`, with what autograd and `torch.func` need of it."""

import typing
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._base.internals import are_transforms_active, run_at_trace_time
from ..problem import Problem

_Function = Callable[..., Any]


def problem_schema(tensor: str = "Tensor") -> str:
    """The fields of a `Problem`, as an operator's arguments."""
    types = {
        Tensor: tensor,
        Tensor | None: f"{tensor}?",
        str: "str",
        str | None: "str?",
        int: "SymInt",
        int | None: "SymInt?",
        float: "float",
        bool: "bool",
    }
    hints = typing.get_type_hints(Problem)
    return ", ".join(f"{types[annotation]} {name}" for name, annotation in hints.items())


def define(
    name: str,
    schema: str,
    run: _Function,
    shapes: _Function,
    differentiate: _Function,
    save: _Function = lambda ctx, inputs, output: None,
) -> _Function:
    """Returns what calls the operator, under a transform too."""
    qualified = f"transformer_engine_rocm::{name}"
    torch.library.define(qualified, schema, tags=(torch.Tag.pt2_compliant_tag,))
    operator = getattr(torch.ops.transformer_engine_rocm, name).default

    class Transformable(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda *arguments: operator(*arguments))
        setup_context = staticmethod(save)
        backward = staticmethod(differentiate)

    def one_by_one(info: Any, axes: tuple[Any, ...], *arguments: Any) -> Any:
        def entry(n: int) -> list[Any]:
            pairs = zip(arguments, axes, strict=True)
            return [each.select(axis, n) if type(axis) is int else each for each, axis in pairs]

        results: list[tuple[Tensor, ...]] = [operator(*entry(n)) for n in range(info.batch_size)]
        return tuple(map(torch.stack, zip(*results, strict=True))), 0

    def call_transformed(*arguments: Any) -> Any:
        return Transformable.apply(*arguments)  # type: ignore[no-untyped-call]

    @run_at_trace_time
    def keep_from_dynamo() -> bool:
        """It cannot trace such a Function, and importing it any sooner would take seconds."""
        torch.compiler.allow_in_graph(call_transformed)  # type: ignore[no-untyped-call]
        return True

    def call(*arguments: Any) -> Any:
        if not are_transforms_active():
            return operator(*arguments)
        if torch.compiler.is_compiling():
            keep_from_dynamo()
        return call_transformed(*arguments)

    torch.library.impl(qualified, "default", run)
    torch.library.register_fake(qualified, shapes)
    torch.library.register_autograd(qualified, differentiate, setup_context=save)
    torch.library.register_vmap(qualified, one_by_one)
    return call
