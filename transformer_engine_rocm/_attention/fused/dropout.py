"""The fused kernels' dropout state, and the mask that it stands for."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..._base.checks import check_integer, check_number, check_option
from ..._base.extension import native
from ..._base.internals import has_memory_budget
from ..._base.tracing import is_eager
from ..arguments import check_rng_state
from ..problem import FUSED_BACKENDS, Problem
from .launch import call_context


def dropout_state(device: torch.device | str, generator: torch.Generator | None = None) -> Tensor:
    """Draws an int64 `[seed, offset]` from PyTorch's generator for the device, as a call does."""
    # An ordinary random operator is what graph replay, checkpointing and the compiler all follow.
    if generator is None:
        return torch.randint(1 << 62, (2,), dtype=torch.int64, device=device)
    return torch.randint(1 << 62, (2,), dtype=torch.int64, device=device, generator=generator)


def traced_dropout_state(like: Tensor) -> Tensor:
    """`dropout_state` for a traced graph.

    Under an activation memory budget the compiler may repeat a random operator in the backward.
    It replays the generator only for one that is checkpointed and that it does not rewrite.
    """
    if not (torch.compiler.is_compiling() and has_memory_budget()):
        return dropout_state(like.device)
    draw = torch.ops.transformer_engine_rocm.dropout_state
    state: Tensor = checkpoint(draw, like.new_empty(0), use_reentrant=False)
    return state


_DRAW = "transformer_engine_rocm::dropout_state"
torch.library.define(_DRAW, "(Tensor like) -> Tensor", tags=(torch.Tag.nondeterministic_seeded,))
torch.library.impl(_DRAW, "default", lambda like: dropout_state(like.device))
torch.library.register_fake(_DRAW, lambda like: like.new_empty(2, dtype=torch.int64))


def dropout_mask(
    rng_state: Tensor,
    shape: Sequence[int],
    attention_dropout: float,
    *,
    backend: str | None = None,
    kernel: str | None = None,
) -> Tensor:
    """The boolean mask, True where a probability is kept, that a fused call draws from the state.

    `shape` is (batch, heads, queries, keys). For a packed batch the last two are the longest
    lengths, and the mask is indexed by position in the sequence. It is made on the state's device.
    `backend` and `kernel` are the recorded call's; the kernel tells AMD's libaotriton from ours.
    """
    check_rng_state(rng_state, rng_state)
    if not (rng_state.is_cpu or rng_state.is_cuda):
        raise ValueError(f"rng_state is on {rng_state.device}; expected the CPU or a GPU")
    if not isinstance(shape, Sequence) or len(shape) != 4:
        raise ValueError(f"shape is {shape!r}; expected (batch, heads, queries, keys)")
    batch, heads, queries, keys = (check_integer("a size in shape", size, 0) for size in shape)
    if kernel is not None and not isinstance(kernel, str):
        raise TypeError(f"kernel is {kernel!r}; expected the name that record_attention gives")
    if not is_eager(rng_state):  # A subclass may have no memory of its own.
        rng_state = torch.empty(2, dtype=torch.int64, device=rng_state.device).copy_(rng_state)
    # Only the shapes of q, k and v matter.
    row = rng_state.new_empty(64, dtype=torch.bfloat16)
    key = row.expand(batch, heads, keys, 64)
    problem = Problem(
        row.expand(batch, heads, queries, 64),
        key,
        key,
        rng_state=rng_state,
        batch=batch,
        dropout=check_number("attention_dropout", attention_dropout, 0.0, 1.0),
        backend=None if backend is None else check_option("backend", backend, FUSED_BACKENDS),
    )
    keep = rng_state.new_empty((batch, heads, queries, keys), dtype=torch.bool)
    if keep.numel():
        context = call_context(row.dtype, rng_state.get_device())
        native.dropout_mask(problem, keep, context, kernel or "")
    return keep
