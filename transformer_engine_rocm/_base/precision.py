"""What is to run in FP8 now. Attention's mode is d_out's format, "e4m3" or "e5m2", or None."""

import contextlib
import threading
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from . import replay


class Block(NamedTuple):
    """The arguments of an enabled `autocast`."""

    recipe: Any
    group: Any


class _State:
    def __init__(self) -> None:
        self.was_used = False  # By any thread. All that a program without FP8 ever looks at.


class _Thread(threading.local):
    def __init__(self) -> None:
        self.mode: str | None = None
        self.block: Block | None = None


state, _thread = _State(), _Thread()


def current() -> str | None:
    """This thread's mode. A forward that a checkpoint repeats gets the one that it first had."""
    if not torch.compiler.is_compiling():
        replay.open_tapes()  # Another library's checkpoint gets its tape here, with the mode.
    return _thread.mode


def current_block() -> Block | None:
    """As `current`."""
    if not state.was_used:
        return None
    current()
    return _thread.block


@contextlib.contextmanager
def using(mode: str | None, block: Block | None) -> Iterator[None]:
    before = current(), _thread.block
    if block is not None:
        state.was_used = True
    _thread.mode, _thread.block = mode, block
    try:
        yield
    finally:
        _thread.mode, _thread.block = before


replay.always_kept.append(lambda: partial(using, _thread.mode, _thread.block))
