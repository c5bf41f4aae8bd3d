"""Reports each pass to `record_attention` and to the debug log."""

import contextlib
import dataclasses
import sys
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from .._base.extension import native
from .._base.internals import are_transforms_active
from .._base.tracing import is_eager, is_transformed


@dataclasses.dataclass(frozen=True)
class AttentionCall:
    """One pass. `rng_state` is the dropout state of a fused pass that had dropout."""

    direction: str
    backend: str
    kernel: str
    rng_state: Tensor | None = dataclasses.field(default=None, repr=False, compare=False)


# Replaced whole under the lock, so that passes can read it without one.
_recordings: tuple[list[AttentionCall], ...] = ()
_recordings_lock = threading.Lock()


@contextlib.contextmanager
def record_attention() -> Iterator[list[AttentionCall]]:
    """Yields a list that gains an entry for every attention pass, from any thread, in the block."""
    global _recordings
    calls: list[AttentionCall] = []
    with _recordings_lock:
        _recordings = (*_recordings, calls)
    try:
        yield calls
    finally:
        with _recordings_lock:
            _recordings = tuple(other for other in _recordings if other is not calls)


def log(message: str) -> None:
    print(f"[transformer_engine_rocm] {message}", file=sys.stderr)


def report(
    direction: str,
    backend: str,
    kernel: str,
    rng_state: Tensor | None = None,
    flags: Mapping[str, int] | None = None,
) -> None:
    for calls in _recordings:
        # A compiled graph may reuse the state's memory.
        kept_state = None if rng_state is None else rng_state.clone()
        calls.append(AttentionCall(direction, backend, kernel, kept_state))
    flags = flags or native.flags()
    if flags["NVTE_DEBUG"] and flags["NVTE_DEBUG_LEVEL"] > 0:
        log(f"{direction}: {backend} ({kernel})")


def report_through(out: Tensor, backend: str, kernel: str) -> Tensor:
    """Reports both passes of a backend made of PyTorch's operators, and makes `out` contiguous."""
    if torch.compiler.is_compiling() and are_transforms_active():
        return out.contiguous()  # Neither a hook nor the operator can run there.
    if not (is_eager(out) or is_transformed()):
        copy: Tensor = torch.ops.transformer_engine_rocm.report(out, "forward", backend, kernel)
        return copy
    report("forward", backend, kernel)
    if out.requires_grad:
        out.register_hook(lambda _: report("backward", backend, kernel))  # type: ignore[no-untyped-call]
    return out.contiguous()


def _copy(tensor: Tensor, *labels: str) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _report_and_copy(tensor: Tensor, direction: str, backend: str, kernel: str) -> Tensor:
    report(direction, backend, kernel)
    return _copy(tensor)


def _keep_labels(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.labels = inputs[2:]


def _report_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    gradient = torch.ops.transformer_engine_rocm.report(gradient, "backward", *ctx.labels)
    return gradient, None, None, None


# An operator, because a hook would not run inside a compiled graph.
_REPORT = "transformer_engine_rocm::report"
torch.library.define(_REPORT, "(Tensor tensor, str direction, str backend, str kernel) -> Tensor")
torch.library.impl(_REPORT, "default", _report_and_copy)
torch.library.register_fake(_REPORT, _copy)
torch.library.register_autograd(_REPORT, _report_backward, setup_context=_keep_labels)
