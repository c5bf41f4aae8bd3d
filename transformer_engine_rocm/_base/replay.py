"""Makes an activation checkpoint repeat its forward with our state as it was.

A checkpoint restores the default generators and autocast, and PyTorch has no way to add to those.
So each one gets a `Tape`: its forward notes there the state that it reads, and its recomputation
runs with that state put back, on whichever thread.
"""

import contextlib
import inspect
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
import torch.utils.checkpoint

from .extension import native
from .internals import (
    checkpoint_hooks,
    disable_dynamo,
    is_forward_mode_enabled,
    replace_checkpoint_hooks,
)

Rewind = Callable[[], AbstractContextManager[None]]  # Puts some state back for a block.
_SETTING_TYPES = (int, float, str, tuple, type(None))

# Snapshots that every tape starts with. Compiled code reads their state without running Python.
always_kept: list[Callable[[], Rewind]] = []


class Tape:
    """The state that one checkpoint's forward has read, as that forward first found it."""

    def __init__(self) -> None:
        self._rewinds = {id(snapshot): snapshot() for snapshot in always_kept}

    def keep(self, owner: Any, snapshot: Callable[[Any], Rewind]) -> None:
        if id(owner) not in self._rewinds:
            self._rewinds[id(owner)] = snapshot(owner)

    @disable_dynamo
    def replay(self, function: Callable[..., Any], *args: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for rewind in self._rewinds.values():
                stack.enter_context(rewind())
            return function(*args)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.tapes: list[Tape] = []  # Of PyTorch's checkpoints whose forward is running


_thread = _Thread()


def open_tapes() -> list[Tape]:
    """The tapes of all checkpoints whose forward is running, those of other libraries included."""
    tapes = list(_thread.tapes)
    # Another library's checkpoint is an autograd.Function, whose forward turns this off.
    if not (is_forward_mode_enabled() or torch.is_inference_mode_enabled()):
        tapes += map(_tape_of, _running_functions())
    return tapes


def keep_settings(module: torch.nn.Module) -> None:
    """A recomputation will see the module's plain attributes, `training` among them, as now."""
    if not torch.compiler.is_compiling():
        for tape in _thread.tapes:
            tape.keep(module, _snapshot_settings)


def _snapshot_settings(module: torch.nn.Module) -> Rewind:
    attributes = vars(module).items()
    settings = {name: value for name, value in attributes if isinstance(value, _SETTING_TYPES)}
    return partial(_with_settings, module, settings)


@contextlib.contextmanager
def _with_settings(module: torch.nn.Module, settings: dict[str, Any]) -> Iterator[None]:
    attributes = vars(module)
    changed = {
        name: attributes[name]
        for name, value in settings.items()
        if attributes.get(name, value) is not value
    }
    attributes.update({name: settings[name] for name in changed})
    try:
        yield
    finally:
        attributes.update(changed)


@contextlib.contextmanager
def _with_flags(flags: bytes) -> Iterator[None]:
    """Flags choose the backend, and another backend may draw another dropout mask."""
    present = native.environment()
    _change_flags(present, flags)
    try:
        yield
    finally:
        _change_flags(flags, present)


def _change_flags(old: bytes, new: bytes) -> None:
    if old == new:
        return
    before, after = _split_flags(old), _split_flags(new)
    for name in before.keys() - after.keys():
        os.environ.pop(name, None)
    os.environ.update(after)


def _split_flags(flags: bytes) -> Mapping[str, str]:
    entries = os.fsdecode(flags).split("\0")
    return dict(entry.partition("=")[::2] for entry in entries if entry.startswith("NVTE_"))


always_kept.append(lambda: partial(_with_flags, native.environment()))


def _running_functions() -> Iterator[Any]:
    """The contexts of other libraries' autograd.Functions whose forward is on the stack."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        code = frame.f_code
        if code.co_name == "forward" and code.co_argcount and code.co_varnames[0] != "self":
            ctx = frame.f_locals.get(code.co_varnames[0])
            is_context = isinstance(ctx, torch.autograd.function.BackwardCFunction)
            if is_context and code is not _reentrant_forward.__code__:
                yield ctx


def _tape_of(ctx: Any) -> Tape:
    """At the first call, puts the Function's backward on a new tape."""
    tape: Tape | None = getattr(ctx, "_te_tape", None)
    if tape is None:
        ctx._te_tape = tape = Tape()
        backward, node = type(ctx).apply, weakref.ref(ctx)
        ctx.apply = lambda *gradients: tape.replay(backward, node(), *gradients)
    return tape


# PyTorch's own two forms get their tapes as they start. The functions that users import stay as
# they are, since the compiler knows them by identity.
_reentrant_forward: Callable[..., Any] = torch.utils.checkpoint.CheckpointFunction.forward


def _taped_reentrant(ctx: Any, function: Callable[..., Any], *args: Any) -> Any:
    tape = Tape()
    _thread.tapes.append(tape)
    try:
        outputs = _reentrant_forward(ctx, function, *args)
    finally:
        _thread.tapes.remove(tape)
    ctx.run_function = partial(tape.replay, function)
    return outputs


class _TapedHooks(checkpoint_hooks):
    """The non-reentrant form holds these hooks open during its forward."""

    @disable_dynamo
    def __init__(self, frame: Any) -> None:
        super().__init__(frame)
        self.tape = Tape()
        frame.recompute_fn = partial(self.tape.replay, frame.recompute_fn)

    @disable_dynamo
    def __enter__(self) -> None:
        super().__enter__()
        self.tapes = _thread.tapes
        self.tapes.append(self.tape)

    @disable_dynamo
    def __exit__(self, *args: object) -> None:
        self.tapes.remove(self.tape)
        super().__exit__(*args)


torch.utils.checkpoint.CheckpointFunction.forward = staticmethod(_taped_reentrant)  # type: ignore[method-assign]
replace_checkpoint_hooks(_TapedHooks)
