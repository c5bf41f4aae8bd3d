"""Gives a kernel's two passes to autograd, and to the compiler as operators."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._base.internals import (
    are_transforms_active,
    dispatch_mode_count,
    exists_only_in_dispatcher,
    is_in_dual_level,
    tree_map_only,
)
from .._base.tracing import eager_apply, is_eager

_Function = Callable[..., Any]


def _unless_empty(run: _Function, shapes: _Function) -> _Function:
    """A graph whose sizes depend on data may bring no rows."""

    def guarded(*arguments: Any) -> Any:
        first = arguments[0] if isinstance(arguments[0], Tensor) else arguments[0][0]
        if first.numel():
            return run(*arguments)
        return tree_map_only(Tensor, Tensor.zero_, shapes(*arguments))

    return guarded


def _define(signature: str, run: _Function, shapes: _Function) -> tuple[str, _Function]:
    name = signature.partition("(")[0]
    qualified = f"transformer_engine_rocm::{name}"
    torch.library.define(qualified, signature[len(name) :], tags=(torch.Tag.pt2_compliant_tag,))
    torch.library.impl(qualified, "default", run)
    torch.library.register_fake(qualified, shapes)
    return qualified, getattr(torch.ops.transformer_engine_rocm, name).default


def forward_pass(
    signature: str,
    run: _Function,
    shapes: _Function,
    save: _Function,
    differentiate: _Function,
    eagerly: _Function | None = None,
) -> _Function:
    """Returns what calls it. Unlike an operator, `eagerly` may return views of its inputs."""
    qualified, operator = _define(signature, _unless_empty(run, shapes), shapes)
    torch.library.register_autograd(qualified, differentiate, setup_context=save)
    launch = eagerly or run

    def forward(ctx: Any, *inputs: Any) -> Any:
        output = launch(*inputs)
        save(ctx, inputs, output)
        return output

    methods = {"forward": staticmethod(forward), "backward": staticmethod(differentiate)}
    name = qualified.rpartition(":")[2].title().replace("_", "")
    apply = eager_apply(type(name, (torch.autograd.Function,), methods))
    return lambda *inputs: operator(*inputs) if torch.compiler.is_compiling() else apply(*inputs)


def backward_pass(
    signature: str, run: _Function, shapes: _Function
) -> Callable[..., _Function | None]:
    """Returns what chooses, for some tensors: `run`, its operator, or None for the formula."""
    run = _unless_empty(run, shapes)
    _, operator = _define(signature, run, shapes)

    def choose(*tensors: Tensor | None) -> _Function | None:
        if can_launch_backward(*tensors):
            return run
        is_traced = dispatch_mode_count() > 0 and not are_transforms_active()
        return operator if is_traced and _is_first_order(tensors) else None

    return choose


def can_launch_backward(*tensors: Tensor | None) -> bool:
    """False for a backward that is itself differentiated, batched or traced."""
    return is_eager(*tensors) and _is_first_order(tensors)


def _is_first_order(tensors: Sequence[Tensor | None]) -> bool:
    if torch.is_grad_enabled() or is_in_dual_level():
        return False
    return not any(map(exists_only_in_dispatcher, tensors))


def differentiate_formula(
    formula: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Tensor | None],
    cotangents: Sequence[Tensor],
) -> list[Any]:
    """The gradient for each input, from PyTorch's operators."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Through aliases, or an input that another was computed from would get that one's part too.
        aliases = [None if each is None else each.view_as(each) for each in inputs]
        given = [each.requires_grad_() for each in aliases if each is not None]
        outputs = formula(*aliases)
    gradients = iter(torch.autograd.grad(outputs, given, cotangents, create_graph=create_graph))
    return [None if each is None else next(gradients) for each in inputs]
