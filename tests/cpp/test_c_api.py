"""Builds C and C++ programs against the installed CMake package, and runs them."""

import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

import transformer_engine_rocm

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
PREFIX = Path(transformer_engine_rocm.__file__).parent
SKIPPED = 77

pytestmark = [
    pytest.mark.skipif(shutil.which("cmake") is None, reason="needs CMake"),
    pytest.mark.xdist_group("c_api"),
]


def run(*command):
    # A sanitized program links its own runtime and, unlike Python, can be checked for leaks.
    inherited = {k: v for k, v in os.environ.items() if k not in ("LD_PRELOAD", "ASAN_OPTIONS")}
    inherited.setdefault("CCACHE_BASEDIR", str(ROOT))
    return subprocess.run(
        command, env=inherited, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def output_of(*command):
    result = run(*command)
    assert result.returncode == 0, result.stdout
    return result.stdout


def build(source, directory):
    output_of("cmake", "-S", source, "-B", directory, f"-DCMAKE_PREFIX_PATH={PREFIX}")
    output_of("cmake", "--build", directory, "--parallel", str(min(os.cpu_count(), 8)))
    return directory


@pytest.fixture(scope="module")
def program():
    # Inside the checkout, the paths that ccache hashes are the same in every checkout.
    (ROOT / "build").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=ROOT / "build") as directory:
        yield build(HERE, Path(directory)) / "test_c_api"


@pytest.mark.parametrize("where", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_entry_points(program, where):
    result = run(program, where)
    if result.returncode == SKIPPED:
        pytest.skip("needs a GPU")
    assert result.returncode == 0, result.stdout
    assert f"{where} every_layout_with_padding_and_a_window: ok" in result.stdout


@pytest.mark.emulated
@pytest.mark.parametrize("model", ["gfx942", "gfx950"])
def test_entry_points_on_an_emulated_gpu(program, model):
    output = output_of(HERE.parent / "emulator" / "run", model, program, "gpu")
    assert "gpu every_layout_with_padding_and_a_window: ok" in output


def test_documented_examples(tmp_path):
    page = (ROOT / "docs" / "c-api.md").read_text()
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL))
    files = {"cmake": "CMakeLists.txt", "c": "with_problem.c", "cpp": "with_handles.cpp"}
    for language, name in files.items():
        (tmp_path / name).write_text(blocks[language])
    directory = build(tmp_path, tmp_path / "build")
    assert output_of(directory / "with_problem") == "2 3 5\n"
    assert output_of(directory / "with_handles") == "2 3 5\n"


def test_library_links_no_framework_or_gpu_runtime():
    dynamic = output_of("readelf", "--dynamic", PREFIX / "lib" / "libtransformer_engine_rocm.so")
    needed = re.findall(r"\(NEEDED\).*\[(.*)\]", dynamic)
    assert "libc.so.6" in needed
    assert not [name for name in needed if re.search("torch|c10|python|cuda|hip", name)]
