"""The manifest, the tuning tables and the compiler. None of this needs a GPU."""

import itertools
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

pytest.importorskip("triton")

from aotriton import compiler, header, manifest
from aotriton.image import Feature, Tiling
from aotriton.signature import FIELDS, PARAMS_BYTES
from aotriton.tuning import Rule, TuningTable
from aotriton.tuning.candidates import candidates

ROOT = Path(__file__).parents[2]
TABLES = sorted((ROOT / "aotriton" / "tuning").glob("*.json"))


def image_named(architecture, name):
    return next(image for image in manifest.images(architecture) if image.name == name)


def test_the_launcher_and_the_kernels_agree_on_the_parameter_struct():
    assert header.PATH.read_text() == header.header(), "run `python -m aotriton.header`"
    claims = [f"sizeof(Params) == {PARAMS_BYTES}"]
    for field in FIELDS:
        member = f"decltype(Params{{}}.{field.name})"
        kind = "is_pointer_v" if "*" in field.triton_type else "is_integral_v"
        kind = "is_floating_point_v" if field.triton_type == "fp32" else kind
        size = 4 if field.triton_type in ("i32", "fp32") else 8
        claims += [f"offsetof(Params, {field.name}) == {field.offset}"]
        claims += [f"std::{kind}<{member}> && sizeof({member}) == {size}"]
    source = '#include <cstddef>\n#include "params.h"\nusing namespace te_rocm::triton;\n'
    source += "".join(f"static_assert({claim});\n" for claim in claims)
    includes = [f"-I{ROOT / path}" for path in ("aotriton/launcher", "common", "common/include")]
    command = [os.environ.get("CXX", "c++"), "-std=c++20", "-fsyntax-only", *includes, "-xc++", "-"]
    result = subprocess.run(command, input=source, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("architecture", manifest.ARCHITECTURES)
def test_some_image_takes_every_feature_at_the_largest_head(architecture):
    images = manifest.images(architecture)
    assert len({image.name for image in images}) == len(images)
    general = {
        (image.kernel, image.dtype)
        for image in images
        if image.optional | Feature.PAGES == ~Feature.NONE and image.head_dim_qk in (0, 576)
    }
    kernels = (*manifest.ATTENTION_KERNELS, "bwd_dbias", "bwd_preprocess")
    assert general >= set(itertools.product(kernels, ("fp16", "bf16", "fp32")))


@pytest.mark.parametrize("architecture", manifest.ARCHITECTURES)
def test_tiles_suit_the_dropout_blocks_and_the_32_bit_offsets(architecture):
    table = TuningTable.for_architecture(architecture)
    for image in manifest.attention_images(architecture, table):
        for tiling in (image.tiling, *candidates(image)):
            assert {tiling.own_rows, tiling.streamed_rows} <= {16, 32, 64, 128, 256}, image


@pytest.mark.parametrize("path", TABLES, ids=lambda path: path.stem)
def test_a_table_is_sorted_and_saves_as_it_was(path, tmp_path):
    table = replace(TuningTable.load(path), path=tmp_path / path.name)
    table.with_rules([]).save()
    assert table.path.read_text() == path.read_text()


@pytest.mark.parametrize("architecture", ["gfx942", "gfx950"])
def test_an_amd_gpu_has_its_own_tiles_and_options(architecture):
    image = image_named(architecture, "attn_fwd_plain_bf16_d128")
    assert image.tiling != image_named("gfx90a", image.name).tiling
    compiled = compiler.compile_image(image)
    assert compiled.facts.registers <= 512 // image.tiling.waves_per_simd
    assert compiled.facts.spilled_bytes == 0


def test_a_measured_rule_wins_for_its_variant_alone():
    table = TuningTable.for_architecture("sm_80")
    measured = Tiling(16, 16, 1, 1)
    tuned = table.with_rules([Rule("attn_fwd", "plain", 16, 128, measured)])
    assert tuned.tiling("attn_fwd", "plain", "fp16", 128) == measured
    for other in (("dropout", "fp16", 128), ("plain", "fp16", 256), ("plain", "fp32", 128)):
        assert tuned.tiling("attn_fwd", *other) == table.tiling("attn_fwd", *other) != measured


@pytest.mark.parametrize(
    ("architecture", "form", "instruction"),
    [
        ("sm_90", "ptx", "wgmma.mma_async"),
        ("sm_80", "ptx", "mma.sync"),
        ("gfx942", "amdgcn", "v_mfma"),
        ("gfx950", "amdgcn", "v_mfma"),
    ],
)
def test_images_use_matrix_instructions_and_take_the_arguments_that_are_passed(
    architecture, form, instruction
):
    compiled = compiler.compile_with_triton(image_named(architecture, "attn_fwd_plain_bf16_d64"))
    assert instruction in compiled.asm[form]
    signature = re.search(r"^define .*@attn_fwd\(.*$", compiled.asm["llir"], re.MULTILINE)[0]
    assert len(re.findall(r"%\w+", signature)) == len(FIELDS) + 2  # Triton's scratch pointers


def test_the_natural_exp_switch_leaves_no_exp2():
    image = image_named("sm_80", "attn_fwd_plain_bf16_d64")
    assert "math.exp2" in compiler.compile_with_triton(image).asm["ttir"]
    natural = compiler.compile_with_triton(replace(image, natural_exp=True))
    assert "math.exp2" not in natural.asm["ttir"]


def test_the_cache_returns_only_the_same_image(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    image = image_named("sm_80", "bwd_dsink_general_any")
    assert compiler.cached(image) is None
    assert compiler.compile_image(image) == compiler.cached(image)
    assert compiler.cached(replace(image, natural_exp=True)) is None


def test_an_image_depends_on_the_code_that_it_imports_and_on_no_comment(tmp_path):
    for folder in ("aotriton", "build_tools"):
        shutil.copytree(ROOT / folder, tmp_path / folder)

    def key_after(name, addition):
        with (tmp_path / "aotriton/kernels" / name).open("a") as file:
            file.write(addition)
        asking = "print(source_key('aotriton.compiler', 'aotriton.kernels.forward'))"
        command = [sys.executable, "-Ec", f"from build_tools.triton_images import *; {asking}"]
        return subprocess.run(command, cwd=tmp_path, check=True, capture_output=True).stdout

    first = key_after("forward.py", "")
    assert key_after("softmax.py", "# A remark.\n") == first
    assert key_after("backward.py", "MORE = 1\n") == first
    assert key_after("softmax.py", "MORE = 1\n") != first
