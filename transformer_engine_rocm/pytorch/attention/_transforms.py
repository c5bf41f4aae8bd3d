"""What `torch.func` needs of an operator: a Function of its own style, and a rule for `vmap`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._tracing import run_at_trace_time


def register(
    name: str, differentiate: Callable[..., Any], save: Callable[..., None] | None = None
) -> Callable[..., Any]:
    """Gives an operator its derivative. Returns what calls it, under a transform too."""
    operator = getattr(torch.ops.transformer_engine_rocm, name).default

    class Transformable(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda *arguments: operator(*arguments))
        setup_context = staticmethod(save or (lambda ctx, inputs, output: None))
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
        if not torch._C._are_functorch_transforms_active():
            return operator(*arguments)
        if torch.compiler.is_compiling():
            keep_from_dynamo()
        return call_transformed(*arguments)

    torch.library.register_autograd(operator, differentiate, setup_context=save)
    torch.library.register_vmap(operator, one_by_one)
    return call
