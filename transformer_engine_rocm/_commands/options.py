"""What the commands share: options, errors and progress."""

import argparse
import contextlib
import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn, TypeVar

import torch

FUSED = ("ck-v3", "ck-v2", "aotriton")
BACKENDS = (*FUSED, "flash", "unfused")
INSTALL_EXTRA = "pip install 'transformer_engine_rocm[cli]'"

_Item = TypeVar("_Item")


def printable(text: object, most: int = 500) -> str:
    """For text from outside: without the middle of a long one, and with what is unseen escaped."""
    shown = str(text)
    if len(shown) > most:
        shown = f"{shown[: most // 2]}...{shown[-most // 2 :]}"
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in shown)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {printable(message)}\n")


def whole_number(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.strip().isdecimal() and least <= int(text) < 2**31):
            raise argparse.ArgumentTypeError(
                f"{text!r} is not a whole number from {least} to 2^31 - 1"
            )
        return int(text)

    return parse


def number_up_to(most: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        value = math.nan
        with contextlib.suppress(ValueError):
            value = float(text)
        if not 0 <= value <= most:
            raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to {most:g}")
        return value

    return parse


def _device(name: str) -> torch.device:
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise argparse.ArgumentTypeError(f"{name!r} names no device") from error
    if device.type != "cpu" and (
        device.type != "cuda" or (device.index or 0) >= torch.cuda.device_count()
    ):
        raise argparse.ArgumentTypeError(f"{name!r} is neither cpu nor a GPU that PyTorch sees")
    return device


def add_device(parser: argparse.ArgumentParser) -> None:
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument(
        "--device", type=_device, default=default, help=f"cpu, cuda or cuda:N (default: {default})"
    )


@contextlib.contextmanager
def flag_set(name: str, value: str | None) -> Iterator[None]:
    """None leaves the flag as it is."""
    before = os.environ.get(name)
    if value is not None:
        os.environ[name] = value
    try:
        yield
    finally:
        os.environ.pop(name, None)
        if before is not None:
            os.environ[name] = before


def determinism(enabled: bool) -> contextlib.AbstractContextManager[None]:
    return flag_set("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "0" if enabled else None)


def with_progress(items: Sequence[_Item], label: str) -> Iterator[_Item]:
    """On standard error: a bar on a terminal that has tqdm, and otherwise a line for each tenth."""
    if sys.stderr.isatty():
        try:
            from tqdm import tqdm
        except ImportError:
            print(f"For a progress bar: {INSTALL_EXTRA}", file=sys.stderr)
        else:
            yield from tqdm(items, desc=label, leave=False)
            return
    for done, item in enumerate(items):
        if done % math.ceil(len(items) / 10) == 0:
            print(f"{label}: {done} of {len(items)} done", file=sys.stderr, flush=True)
        yield item


def columns(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
