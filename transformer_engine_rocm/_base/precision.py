"""Whether attention is to run in FP8 now. A mode is d_out's format, "e4m3" or "e5m2", or None."""

import contextlib
import threading
from collections.abc import Iterator
from functools import partial

import torch

from . import replay


class _State:
    def __init__(self) -> None:
        self.was_used = False  # By any thread. All that a program without FP8 ever looks at.


class _Thread(threading.local):
    def __init__(self) -> None:
        self.mode: str | None = None


state, _thread = _State(), _Thread()


def current() -> str | None:
    """This thread's mode. A forward that a checkpoint repeats gets the one that it first had."""
    if not torch.compiler.is_compiling():
        replay.open_tapes()  # Another library's checkpoint gets its tape here, with the mode.
    return _thread.mode


@contextlib.contextmanager
def using(mode: str | None) -> Iterator[None]:
    before = current()
    if mode is not None:
        state.was_used = True
    _thread.mode = mode
    try:
        yield
    finally:
        _thread.mode = before


replay.always_kept.append(lambda: partial(using, _thread.mode))
