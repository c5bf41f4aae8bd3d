"""`python -m transformer_engine_rocm run`, on scripts that were written for other packages."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from transformer_engine_rocm import _aliases
from transformer_engine_rocm.__main__ import main

SCRIPT = """
import importlib.metadata, importlib.util, json, pickle, sys
import torch
import transformer_engine.pytorch.attention.rope
import transformer_engine as engine
import transformer_engine.pytorch as te
from transformer_engine.pytorch.attention import DotProductAttention
from transformer_engine.pytorch.attention.dot_product_attention.utils import AttentionParams
import flash_attn
from flash_attn.bert_padding import unpad_input
from flash_attn.flash_attn_interface import flash_attn_func

import transformer_engine_rocm as ours
assert te is engine.pytorch is ours.pytorch and te.__spec__.name == te.__name__
assert DotProductAttention is ours.DotProductAttention
assert unpad_input is ours.flash_attn.bert_padding.unpad_input
assert flash_attn.flash_attn_func is flash_attn_func
assert importlib.util.find_spec("transformer_engine.jax") is None
try:
    import transformer_engine.pytorch.graph
except ModuleNotFoundError as error:
    assert "docs/migration.md" in str(error) and error.name == "transformer_engine.pytorch.graph"
import flash_attn_3, flash_attn_interface, flash_attn.layers.rotary
assert flash_attn_interface is flash_attn_3.flash_attn_interface
for module in (engine, flash_attn, flash_attn_3):
    assert importlib.metadata.version(module.__name__) == module.__version__

x = torch.randn(8, 2, 2, 16)
with te.record_attention() as calls:
    pickle.loads(pickle.dumps(te.TransformerLayer(32, 32, 2, device="cpu")))(x.flatten(2))
    te.attention(x, x, x)
    flash_attn_func(x, x, x)
print(json.dumps([__name__, sys.argv[1:], [call.backend for call in calls]]))
sys.exit(7)
"""


def run(folder, *words, python=(), **variables):
    path = os.pathsep.join([str(folder / "installed"), *sys.path])
    return subprocess.run(
        [sys.executable, *python, "-m", "transformer_engine_rocm", "run", *words],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": path} | variables,
        capture_output=True,
        text=True,
    )


def test_an_unchanged_script_gets_our_kernels(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    for name in ("transformer_engine", "flash_attn"):
        (tmp_path / "installed" / name).mkdir(parents=True)
        (tmp_path / "installed" / name / "__init__.py").write_text("raise SystemExit('not ours')")
    arguments = ["--help", "-m", "--", "two words", ""]
    result = run(tmp_path, "train.py", *arguments)
    assert result.returncode == 7, result.stderr
    assert json.loads(result.stdout) == ["__main__", arguments, ["ck-v2"] * 3]


def test_a_module_keeps_the_options_of_python_and_its_signals(tmp_path):
    (tmp_path / "job.py").write_text(
        "import os, signal, sys\n"
        "print(sys.flags.optimize, sys.argv[1:])\n"
        "os.kill(os.getpid(), signal.SIGTERM)\n"
    )
    result = run(tmp_path, "-m", "job", "-c", python=("-u", "-O"))
    assert (result.stdout, result.returncode) == ("1 ['-c']\n", -signal.SIGTERM), result.stderr


def test_the_children_of_a_launcher_follow(tmp_path):
    launcher = tmp_path / "bin" / "launch"
    launcher.parent.mkdir()
    launcher.write_text(f'#!/bin/sh\ncd /; "{sys.executable}" -c "$1"\n')
    launcher.chmod(0o755)
    code = "from flash_attn import flash_attn_func as f; print(f.__module__)"
    result = run(tmp_path, "launch", code, PATH=f"{launcher.parent}:{os.environ['PATH']}")
    assert result.stdout.startswith("transformer_engine_rocm.flash_attn."), result.stderr


def test_nothing_is_shadowed_otherwise():
    assert _aliases.PATH not in map(Path, sys.path)
    assert not [each for each in sys.meta_path if type(each).__module__ == _aliases.__name__]


@pytest.mark.parametrize(
    ("words", "message"),
    [([], "expected a script"), (["absent.py"], "absent.py is neither"), (["-I", "x"], "ignore")],
)
def test_bad_usage(words, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["run", *words])
    assert message in capsys.readouterr().err


def test_help(capsys):
    assert main(["run", "--help"]) == 0
    assert "script.py | -m module" in capsys.readouterr().out
