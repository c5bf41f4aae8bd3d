"""Markdown that is fit to publish: outside text stays text, and names no file, host or user."""

import contextlib
import getpass
import re
import socket
from collections.abc import Sequence
from pathlib import Path

from .._base.extension import native
from . import flags
from .options import printable

_FLAGS_OF_FILES = ("_DIR", "_PLUGIN", "_TABLE")
_PATH = re.compile(r"(?<![\w/])/[^\s;,()']+")


def anonymous(text: str) -> str:
    named = [flags.value_of(name) for name in flags.RUN_TIME if name.endswith(_FLAGS_OF_FILES)]
    folders = [str(Path(native.__file__).parent), *({*named} - {"", "0", "1", "shipped"})]
    names = [socket.gethostname(), socket.gethostname().partition(".")[0]]
    with contextlib.suppress(KeyError, OSError, RuntimeError):  # A container's user may have none.
        folders += [str(Path.cwd()), str(Path.home())]
        names.append(getpass.getuser())
    # These may be relative, or hold spaces.
    for folder in sorted({*folders} - {"/"}, key=len, reverse=True):
        text = re.sub(rf"(?<!\w){re.escape(folder)}(?!\w)", "/_", text)
    text = _PATH.sub("<path>", text)
    for name in filter(None, names):
        text = re.sub(rf"(?<![\w-]){re.escape(name)}(?![\w-])", "<name>", text)
    return text


def code(text: str) -> str:
    """For a line or a table's cell."""
    shown = printable(anonymous(text)).replace("`", "'").replace("|", r"\|")
    return f"`{shown}`" if shown else ""


def table(rows: Sequence[Sequence[str]]) -> str:
    header, *body = rows
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *body))
