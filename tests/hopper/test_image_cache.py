"""The cache of compiled Hopper images, with a script in nvcc's place."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
COMPILER = """#!/bin/sh
[ "$1" = --version ] && exec echo "release $RELEASE"
for cubin; do :; done
echo "$STAMP" | tee "${cubin#-o=}" > "${cubin#-o=}.ptx"
echo "$REPORT"
"""


@pytest.fixture
def checkout(tmp_path):
    for folder in ("build_tools", "ck_backend/hopper", "common/include", "common/runtime"):
        shutil.copytree(ROOT / folder, tmp_path / "checkout" / folder)
    (tmp_path / "nvcc").write_text(COMPILER)
    (tmp_path / "nvcc").chmod(0o755)
    return tmp_path / "checkout"


def build(checkout, stamp, *flags, **variables):
    """The stamp of the compilation that made the image."""
    hopper, cubin = checkout / "ck_backend/hopper", checkout / "image.cubin"
    compiler = [checkout.parent / "nvcc", hopper / "kernels/forward.cu", *flags]
    variables = {"XDG_CACHE_HOME": str(checkout.parent / "cache"), "STAMP": stamp, **variables}
    subprocess.run(
        [sys.executable, "-Em", "build_tools.hopper_image", cubin, *compiler],
        cwd=checkout,
        env=os.environ | variables,
        check=True,
    )
    assert cubin.read_text() == cubin.with_suffix(".cubin.ptx").read_text()
    return cubin.read_text().strip()


def test_another_checkout_gets_the_same_image(checkout):
    assert build(checkout, "first") == "first"
    assert build(checkout.rename(checkout.with_name("moved")), "second") == "first"


def test_flags_and_the_compiler_count(checkout):
    build(checkout, "first")
    assert build(checkout, "flag", "-DIMAGE_IS_BF16=1") == "flag"
    assert build(checkout, "release", RELEASE="14.0") == "release"
    assert build(checkout, "variable", NVCC_APPEND_FLAGS="-lineinfo") == "variable"


def test_every_included_file_counts(checkout):
    hopper = checkout / "ck_backend/hopper"
    files = [hopper / "kernels/forward.cu"]
    for file in files:
        for name in re.findall(r'#include ["<](.+)[">]', file.read_text()):
            folders = (file.parent, hopper, checkout / "common", checkout / "common/include")
            found = [(folder / name).resolve() for folder in folders if (folder / name).is_file()]
            files += [each for each in found if each not in files]
    assert checkout / "common/runtime/tensor_map.h" in files
    build(checkout, "first")
    for file in files:
        file.write_text(file.read_text() + "int more;\n")
        assert build(checkout, str(file)) == str(file)


def test_nothing_else_counts(checkout):
    build(checkout, "first")
    for name, addition in {
        "ck_backend/hopper/parts/softmax.cuh": '// A "remark".\n',
        "ck_backend/hopper/kernels/backward.cu": "int more;\n",
        "common/include/transformer_engine/attention.h": "int more;\n",
    }.items():
        (checkout / name).write_text((checkout / name).read_text() + addition)
        assert build(checkout, name) == "first"


def test_an_image_that_lost_its_schedule_is_not_kept(checkout):
    with pytest.raises(subprocess.CalledProcessError):
        build(checkout, "slow", REPORT="Potential Performance Loss")
    assert build(checkout, "fast") == "fast"


def test_a_cache_that_cannot_be_written_does_not_stop_the_build(checkout):
    (checkout.parent / "cache").touch()
    assert [build(checkout, stamp) for stamp in ("first", "second")] == ["first", "second"]
