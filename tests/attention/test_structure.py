"""The rules of docs/architecture.md about who may know what."""

import ast
import importlib.util
import inspect
import re
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from judge import Case, Target, check

import transformer_engine_rocm
from transformer_engine_rocm import _attention
from transformer_engine_rocm._attention import needs

PACKAGE = Path(transformer_engine_rocm.__file__).parent
# A module may import from its own entry and from lower levels.
LEVELS = [
    ["_native"],
    ["_base", "common"],
    ["_ops"],
    ["_attention", "pytorch.distributed"],
    ["pytorch.module", "pytorch._context_parallel"],
    ["pytorch.attention"],
    ["pytorch.cpp_extensions"],
    ["pytorch"],
    ["flash_attn", "huggingface"],
    ["_aliases"],
    ["_commands"],
    [""],
]
LEVEL_OF = {entry: level for level, entries in enumerate(LEVELS) for entry in entries}
SOURCES = sorted(PACKAGE.rglob("*.py"))


def name_of(path):
    return ".".join(path.relative_to(PACKAGE).with_suffix("").parts)


def entry_of(module):
    return max(
        (each for each in LEVEL_OF if f"{module}.".startswith(f"{each}.")), key=len, default=""
    )


def imports_of(path):
    """What it imports of the package, each name within a module too."""
    package = ".".join([PACKAGE.name, *path.relative_to(PACKAGE).parent.parts])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{base}.{alias.name}" for alias in node.names]
        else:
            continue
        prefix = f"{PACKAGE.name}."
        yield from (name.removeprefix(prefix) for name in names if name.startswith(prefix))


def test_imports_go_one_way():
    upwards = [
        f"{name_of(path)} imports {name}"
        for path in SOURCES
        for name in imports_of(path)
        if (own := entry_of(name_of(path))) != (other := entry_of(name))
        and LEVEL_OF[other] >= LEVEL_OF[own]
        and name != "__version__"
    ]
    assert upwards == []


def test_the_engine_has_one_entrance():
    names = [name for name, value in vars(_attention).items() if not inspect.ismodule(value)]
    allowed = {"_attention", *(f"_attention.{name}" for name in names)}
    past_it = [
        f"{name_of(path)} imports {name}"
        for path in SOURCES
        for name in imports_of(path)
        if entry_of(name) == "_attention" != entry_of(name_of(path)) and name not in allowed
    ]
    assert past_it == []


def test_private_names_of_pytorch_stand_in_one_file():
    private = re.compile(r"\btorch(\.\w+)*\._[a-zA-Z]|from torch[\w.]* import (.*, )?_[a-zA-Z]")
    users = [name_of(path) for path in SOURCES if private.search(path.read_text())]
    assert users == ["_base.internals"]


def test_the_binding_hands_on_every_field():
    reader = (PACKAGE.parent / "common/bindings/problem_reader.h").read_text()
    # These reach it in the context of the call, or as the shape of a buffer.
    elsewhere = {"deterministic", "merge_heads", *needs.FEATURES["FP8"]}
    assert {*_attention.Problem._fields} - {*re.findall(r'field<"(\w+)">', reader)} == elsewhere


@pytest.mark.parametrize("backend", ["flash", "unfused"])
def test_a_new_field_is_refused_until_a_backend_takes_it(backend, monkeypatch):
    old = _attention.Problem
    Extended = NamedTuple("Extended", [(name, object) for name in (*old._fields, "novelty")])
    Extended._field_defaults = old._field_defaults | {"novelty": None}
    monkeypatch.setattr(needs, "Problem", Extended)
    monkeypatch.setattr(getattr(_attention.plain, backend), "_TAKES", needs.Takes(*needs.FEATURES))

    x = torch.randn(1, 2, 8, 16)
    usual = old(x, x, x, backend=backend)
    assert _attention.attend(Extended(*usual, None))[0].shape == x.shape
    with pytest.raises(ValueError, match=f"{backend}: .*novelty"):
        _attention.attend(Extended(*usual, x))


def test_refusing_what_a_backend_must_take_fails_a_test(monkeypatch):
    monkeypatch.setattr(_attention.plain.flash, "refusals", lambda problem: ["it is broken"])
    with pytest.raises(ValueError, match="it is broken"):
        check(Case(), Target("flash", "cpu"))
    with pytest.raises(pytest.skip.Exception):
        check(Case(softcap=5.0), Target("flash", "cpu"))
