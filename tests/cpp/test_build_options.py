"""The architecture list and the options that setup.py reads, with made-up GPUs."""

import os
import runpy
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest

import transformer_engine_rocm

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.skipif(shutil.which("cmake") is None, reason="needs CMake")


@pytest.fixture
def resolve(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    for name in ("NVTE_ROCM_ARCH", "PYTORCH_ROCM_ARCH"):
        monkeypatch.delenv(name, raising=False)

    def resolve(requested, nvidia=(), amd=()):
        tool = tmp_path / "nvidia-smi"
        tool.write_text("#!/bin/sh\n" + "".join(f"echo {version}\n" for version in nvidia))
        tool.chmod(0o755)
        for index, version in enumerate([0, *amd]):
            node = tmp_path / "nodes" / str(index)
            node.mkdir(parents=True)
            (node / "properties").write_text(f"simd_count 4\ngfx_target_version {version}\n")
        variables = [f"-DNVTE_GPU_ARCHS={requested}", f"-DNVTE_KFD_TOPOLOGY={tmp_path}"]
        script = ROOT / "build_tools" / "gpu_archs.cmake"
        return subprocess.run(["cmake", *variables, "-P", script], capture_output=True, text=True)

    return resolve


@pytest.mark.parametrize(
    ("requested", "present", "expected"),
    [
        ("native", {}, ""),
        ("native", {"nvidia": ["9.0", "9.0", "8.9"]}, "sm_90;sm_80"),
        ("native", {"amd": [90010, 90402, 90500, 120001]}, "gfx90a;gfx942;gfx950;gfx1201"),
        ("none", {"nvidia": ["9.0"]}, ""),
        ("sm_86,gfx942 sm_80;sm_90a", {"amd": [90500]}, "sm_80;gfx942;sm_90"),
        (" GFX942,\u00a0gfx950\r\n", {}, "gfx942;gfx950"),
        ("native,gfx950", {"amd": [110000]}, "gfx950;gfx1100"),
    ],
)
def test_architecture_list(resolve, requested, present, expected):
    result = resolve(requested, **present)
    assert (result.returncode, result.stdout.strip(), result.stderr) == (0, expected, "")


@pytest.mark.parametrize(
    ("variable", "value", "requested", "amd", "expected"),
    [
        ("NVTE_ROCM_ARCH", "gfx942,gfx950", "native", [], "gfx942;gfx950"),
        ("NVTE_ROCM_ARCH", "gfx950", "native", [90402], "gfx942;gfx950"),
        ("NVTE_ROCM_ARCH", "gfx950", "none", [], ""),
        ("PYTORCH_ROCM_ARCH", "gfx908;gfx90a:xnack-;gfx942\r", "native", [], "gfx90a;gfx942"),
        ("PYTORCH_ROCM_ARCH", "gfx90a;gfx942", "native", [90500], "gfx950"),
    ],
)
def test_variables_of_rocm_images(resolve, monkeypatch, variable, value, requested, amd, expected):
    monkeypatch.setenv(variable, value)
    result = resolve(requested, amd=amd)
    assert (result.returncode, result.stdout.strip()) == (0, expected)
    assert ("gfx908" in result.stderr) == ("gfx908" in value)


def test_unsupported_gpu_that_is_only_present_warns(resolve):
    result = resolve("native", nvidia=["7.5", "9.0"])
    assert (result.returncode, result.stdout.strip()) == (0, "sm_90")
    assert "sm_75" in result.stderr


def test_misspelt_architecture_fails(resolve):
    result = resolve("gfx942,sm90")
    assert result.returncode != 0
    assert "NVTE_GPU_ARCHS names 'sm90'" in result.stderr


@pytest.fixture
def run_setup(monkeypatch):
    """Gives the CMake options and the extra build requirements for an environment."""
    for name in list(os.environ):
        if name.startswith(("NVTE_", "USE_FUSED_ATTN")):
            monkeypatch.delenv(name)

    def run_setup(**environment):
        for name, value in ({"NVTE_GPU_ARCHS": "none"} | environment).items():
            monkeypatch.setenv(name, value)
        arguments = {}
        monkeypatch.setattr("setuptools.setup", arguments.update)
        return runpy.run_path(str(ROOT / "setup.py"))["OPTIONS"], arguments["setup_requires"]

    return run_setup


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, []),
        ({"NVTE_GPU_ARCHS": "gfx942"}, ["triton==3.6.0", "pip"]),
        ({"NVTE_GPU_ARCHS": "gfx942", "USE_FUSED_ATTN_CK": "OFF"}, ["triton==3.6.0"]),
        ({"NVTE_GPU_ARCHS": "sm_90", "USE_FUSED_ATTN_AOTRITON": "OFF"}, []),
    ],
)
def test_triton_is_required_only_for_images(run_setup, environment, expected):
    assert run_setup(**environment)[1] == expected


def test_upstream_flag_omits_a_backend_unless_our_option_is_set(run_setup):
    assert not run_setup(NVTE_FUSED_ATTN_CK="0")[0]["USE_FUSED_ATTN_CK"]
    assert run_setup(NVTE_FUSED_ATTN_CK="0", USE_FUSED_ATTN_CK="on")[0]["USE_FUSED_ATTN_CK"]
    with pytest.raises(SystemExit, match="USE_FUSED_ATTN_CK is 'maybe'"):
        run_setup(USE_FUSED_ATTN_CK="maybe")


def test_options_from_a_windows_file(run_setup):
    values = {"NVTE_GPU_ARCHS": "sm_90", "NVTE_CK_INSTANCES": "wide", "AOTRITON_PATH": "/my dir"}
    typed = values | {"USE_FUSED_ATTN_CK": "0", "USE_FUSED_ATTN_AOTRITON": "", "NVTE_SANITIZE": ""}
    options = run_setup(**{name: f" {value}\r" for name, value in typed.items()})[0]
    others = {"USE_FUSED_ATTN_CK": False, "USE_FUSED_ATTN_AOTRITON": True, "NVTE_SANITIZE": ""}
    assert options.items() >= (values | others).items()


def test_cmake_trims_its_options_and_checks_its_switches(tmp_path):
    script = tmp_path / "show.cmake"
    script.write_text(
        f'cmake_minimum_required(VERSION 3.24)\ninclude("{ROOT}/build_tools/options.cmake")\n'
        'message("[${USE_FUSED_ATTN_CK}][${NVTE_AITER_PATH}]")'
    )

    def show(switch):
        variables = [f"-DUSE_FUSED_ATTN_CK={switch}", "-DNVTE_AITER_PATH= /my dir\u00a0\r"]
        return subprocess.run(["cmake", *variables, "-P", script], capture_output=True, text=True)

    assert show(" OFF\r").stderr == "[OFF][/my dir]\n"
    assert show("of").returncode != 0 and "USE_FUSED_ATTN_CK is 'of'" in show("of").stderr


def test_version_matches_pyproject():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert transformer_engine_rocm.__version__ == project["version"]
