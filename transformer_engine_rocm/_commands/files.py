"""How the commands write a file: whole, one at a time, and with nothing left beside it."""

import contextlib
import fcntl
import os
import signal
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_INTERRUPTS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Signals that end a process take effect after the block. A mask would cover one thread."""
    # No other thread may set a handler.
    numbers = _INTERRUPTS if threading.current_thread() is threading.main_thread() else ()
    arrived: list[int] = []
    handlers = [signal.signal(each, lambda number, _: arrived.append(number)) for each in numbers]
    try:
        yield
    finally:
        for number, handler in zip(numbers, handlers, strict=True):
            signal.signal(number, handler)
        for each in arrived:
            signal.raise_signal(each)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the path's place if the block succeeds. Other writers wait until then.

    The draft is also the lock, so no lock file stays, and a killed writer's draft gets used up.
    """
    path = path.resolve()
    draft = path.with_name(f".{path.name}.draft")
    with uninterrupted(), _locked(draft) as file:
        try:
            file.truncate()
            yield file
            file.flush()
            os.fsync(file.fileno())
            draft.replace(path)
        except BaseException:
            draft.unlink()
            raise


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[BinaryIO]:
    while True:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666), "wb") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if _is_at(file, path):  # Or whoever had the lock has moved it.
                yield file
                return


def _is_at(file: BinaryIO, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False
