"""Activation checkpointing with Transformer Engine's arguments."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.utils.checkpoint
from torch import Tensor

from ..._base.internals import disable_dynamo, pytree
from ._collectives import Group, all_gather, own_part
from ._groups import resolve_group
from ._rng import keep_tracker


@disable_dynamo
def checkpoint(
    function: Callable[..., Any],
    *args: Any,
    distribute_saved_activations: bool = False,
    get_rng_state_tracker: Callable[[], Any] | None = None,
    tp_group: Any = None,
    use_reentrant: bool = True,
    context_fn: Callable[[], tuple[Any, Any]] = torch.utils.checkpoint.noop_context_fn,
    determinism_check: str = "default",
    debug: bool = False,
    **kwargs: Any,
) -> Any:
    """`function(*args, **kwargs)`, whose activations are computed again in the backward.

    Args:
        distribute_saved_activations: Each rank of `tp_group` (by default all ranks) keeps only its
            share of the first argument, which must be the same on all of them.
        get_rng_state_tracker: Returns another library's tracker, if `function` itself forks one.

    The other arguments are those of `torch.utils.checkpoint.checkpoint`.
    """
    # PyTorch's reentrant form takes no contexts, so there the function enters them itself.
    first_context, later_context = (
        context_fn() if use_reentrant else torch.utils.checkpoint.noop_context_fn()  # type: ignore[no-untyped-call]
    )
    # Keyword arguments travel as positional ones, or the reentrant form would not see tensors.
    inputs, positional, names = (*args, *kwargs.values()), len(args), tuple(kwargs)
    is_reentrant = use_reentrant and _suits_reentrant_form(inputs)
    has_run, structure = False, None

    def run(*values: Any) -> Any:
        nonlocal has_run, structure
        is_first, has_run = not has_run, True
        if get_rng_state_tracker is not None:
            keep_tracker(get_rng_state_tracker())
        with first_context if is_first else later_context:
            result = function(
                *values[:positional], **dict(zip(names, values[positional:], strict=True))
            )
        if not is_reentrant:
            return result
        # That form differentiates only a flat tuple, and would take over a returned parameter.
        outputs, structure = pytree.tree_flatten(result, _has_no_tensor)
        return tuple(
            each.detach() if is_first and _needs_gradient(each) else each for each in outputs
        )

    options: dict[str, Any] = {"use_reentrant": is_reentrant}
    if not use_reentrant:
        options |= {
            "context_fn": context_fn,
            "determinism_check": determinism_check,
            "debug": debug,
        }
    saving: Any = contextlib.nullcontext()
    if distribute_saved_activations:
        group = resolve_group("tp_group", dist.group.WORLD if tp_group is None else tp_group)
        saving = _saving_a_share(args[0] if args else None, group)
    with saving:
        result = torch.utils.checkpoint.checkpoint(run, *inputs, **options)
    return result if structure is None else pytree.tree_unflatten(result, structure)


class _Announcement(threading.local):
    is_first = is_repeat = False


announced = _Announcement()


@contextlib.contextmanager
def activation_recompute_forward(
    activation_recompute: bool = False, recompute_phase: bool = False
) -> Iterator[None]:
    """Trainers' own checkpoints run both forwards in this, so that FP8 scales move only once.

    Each layer's repeats get the scales of its first runs, in the order of those.
    """
    before = announced.is_first, announced.is_repeat
    announced.is_first = activation_recompute and not recompute_phase
    announced.is_repeat = activation_recompute and recompute_phase
    try:
        yield
    finally:
        announced.is_first, announced.is_repeat = before


def _suits_reentrant_form(inputs: tuple[Any, ...]) -> bool:
    """It gives no gradient at all unless an input needs one, and sees none in a container."""
    nested = pytree.tree_leaves([each for each in inputs if not isinstance(each, Tensor)])
    return any(map(_needs_gradient, inputs)) and not any(map(_needs_gradient, nested))


def _needs_gradient(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _has_no_tensor(value: object) -> bool:
    return not pytree.tree_any(lambda leaf: isinstance(leaf, Tensor), value)


def _saving_a_share(first: object, group: Group) -> torch.autograd.graph.saved_tensors_hooks:
    if not isinstance(first, Tensor) or first.numel() % group.size():
        found = f"has {first.numel()} elements" if isinstance(first, Tensor) else f"is {first!r}"
        raise ValueError(
            f"the first argument {found}; distribute_saved_activations expects a tensor that "
            f"divides between {group.size()} ranks"
        )
    # The hooks live as long as the graph, so they must not hold the tensor.
    identity, shape = id(first), first.shape

    def pack(tensor: Tensor) -> tuple[Tensor, bool]:
        if id(tensor) != identity:
            return tensor.detach(), False
        return own_part(tensor.detach().flatten(), group, 0).clone(), True

    def unpack(packed: tuple[Tensor, bool]) -> Tensor:
        tensor, is_share = packed
        return all_gather(tensor, group).view(shape) if is_share else tensor

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)
