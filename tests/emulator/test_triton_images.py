"""Our Triton images for AMD GPUs: their machine code, and their results on the emulator."""

import re
import subprocess
import sys
from pathlib import Path

import emulation
import pytest
import torch
from judge import Case, Target, assert_accurate, check, formula, make_inputs, run

import transformer_engine_rocm.pytorch as te

pytestmark = pytest.mark.emulated

TARGET = Target("aotriton", "cpu")
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
# Long enough for two of the tallest tiles, and a whole number of none.
BASE = Case(batch=1, heads=2, kv_heads=1, queries=267, mask_type="causal", sharpness=2)
SHORT = BASE.but(queries=139)
EVERYTHING = SHORT.but(
    format="thd",
    batch=3,
    lengths_q=(139, 0, 21),
    keys=150,
    gaps=True,
    mask_type="padding_causal_bottom_right",
    window=(60, 0),
    mask_shape="b1qk",
    bias_type="pre_scale_bias",
    softcap=8,
    softmax_type="learnable",
    dropout=0.2,
    lse=True,
    max_logit=True,
)
# A call that only this variant and the more general ones can serve.
VARIANT_CASES = {
    "plain": BASE,
    "dropout": SHORT.but(dropout=0.2),
    "bias": SHORT.but(bias_type="post_scale_bias", keys=152),
    "bias_dropout": SHORT.but(bias_type="post_scale_bias", keys=152, dropout=0.2),
    "scored": SHORT.but(bias_type="alibi", softcap=5),
    "masked": SHORT.but(mask_shape="11qk"),
    "sliced": SHORT.but(softmax_type="learnable", lse=True),
    "sliced_masked": SHORT.but(mask_shape="11qk", heads=1),
    "featured": EVERYTHING,
    "tf32": SHORT.but(bias_type="post_scale_bias"),
    "general": EVERYTHING.but(layout="unaligned", queries=70, lengths_q=(70, 0, 21), keys=90),
}
FORWARD_IMAGE = re.compile(r"attn_fwd_(\w+)_(\w+)_d(\d+)(?:v(\d+))?")
# gfx90a reaches its scratch through the buffer in s[0:3].
SCRATCH_ACCESSES = ("\tscratch_", ", off, s[0:3]")
MAY_SPILL = ("_fp32_d512", "_fp32_d576", "_general_bf16_d576", "_general_fp16_d576")
# On gfx950 these can read a stale register while another wave runs a matrix instruction.
PACKED_FP32 = re.compile(r"v_pk_(add|mul|fma)_f32")


def forward_images(folder):
    """Those of training; tests/generation runs the others."""
    names = (path.stem for path in folder.glob("attn_fwd_*.hsaco"))
    return sorted(name for name in names if "paged" not in name)


def variant_of(forward_image):
    return FORWARD_IMAGE.fullmatch(forward_image)[1]


def check_image(forward_image):
    """Judges a call that this image and its backward images serve."""
    variant, dtype, qk, v = FORWARD_IMAGE.fullmatch(forward_image).groups()
    case = VARIANT_CASES[variant].but(
        dtype=DTYPES[dtype], head_dim=int(qk), head_dim_v=int(v or qk)
    )
    forward, backward = check(case, TARGET)
    assert forward.kernel == forward_image
    kernels = ["bwd_dkdv", "bwd_dq", *["bwd_dbias"] * case.bias_type.endswith("scale_bias")]
    assert backward.kernel == "+".join(forward_image.replace("attn_fwd", each) for each in kernels)


def listings(images):
    """Each image with its disassembly. One process makes many, because it is slow to start."""
    images = sorted(images)
    assert images
    for first in range(0, len(images), 32):
        batch = images[first : first + 32]
        output = subprocess.check_output(["llvm-objdump-22", "--disassemble", *batch], text=True)
        yield from zip(batch, output.split("\tfile format elf64-amdgpu\n")[1:], strict=True)


def loops_of(listing):
    """The text of each stretch of code that a branch leads back into."""
    for branch in re.finditer(r"\ts_c?branch.*// (\w+): \w{4}([89A-F]\w{3})", listing):
        target = int(branch[1], 16) + 4 + 4 * (int(branch[2], 16) - 0x10000)
        yield listing[listing.index(f"// {target:012X}:") : branch.start()]


def assert_suits_cdna(image, listing):
    if not image.stem.startswith("combine_splits"):
        assert any("v_mfma" in loop for loop in loops_of(listing)), image.name
    if not image.stem.endswith(MAY_SPILL):
        assert not any(each in listing for each in SCRATCH_ACCESSES), f"{image.name} spills"
    if image.parent.name == "gfx950":
        assert not PACKED_FP32.search(listing), image.name


def build_sample(architecture, output):
    command = ["-m", "aotriton.compile", "--arch", architecture, "--subset", "sample"]
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, *command, "--output", output], cwd=root, check=True)
    return output / architecture


def test_every_variant_has_a_case():
    images = forward_images(emulation.image_folder("gfx942"))
    assert {variant_of(image) for image in images} == set(VARIANT_CASES)


@pytest.mark.parametrize("variant", [name for name in VARIANT_CASES if name != "tf32"])
def test_every_image_of_a_variant(emulated_gpu, variant):
    folder = emulation.image_folder(emulated_gpu)
    images = [each for each in forward_images(folder) if variant_of(each) == variant]
    assert images
    for image in images:
        check_image(image)


@pytest.fixture
def tf32():
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    yield
    matmul.fp32_precision = before


@pytest.mark.parametrize("emulated_gpu", ["gfx942"], indirect=True)
@pytest.mark.parametrize("head_dim", [64, 128])
def test_tf32_is_as_accurate_as_fp16(emulated_gpu, tf32, head_dim):
    """Both have ten bits of fraction, and the CPU has no TF32 of its own to compare with."""
    inputs = make_inputs(VARIANT_CASES["tf32"].but(dtype=torch.float32, head_dim=head_dim), "cpu")
    with te.record_attention() as calls:
        results = run(inputs, TARGET.backend)
    assert calls[0].kernel == f"attn_fwd_tf32_fp32_d{head_dim}"
    true, plain = (formula.evaluate(inputs, each, None, 1) for each in (torch.float64, torch.half))
    assert_accurate(results, true, plain, torch.half)


@pytest.mark.parametrize(
    "case",
    [
        SHORT.but(mask_type="padding_causal", padding="holes", batch=3, bias_type="alibi"),
        SHORT.but(mask_type="padding", padding="left", batch=2, format="sbhd", layout="2hd"),
        SHORT.but(mask_type="causal_bottom_right", keys=45, softmax_type="off-by-one", lse=True),
        SHORT.but(mask_type="no_mask", window=(20, 45), head_dim=40, head_dim_v=72, scale=-0.2),
        SHORT.but(mask_type="arbitrary", bias_type="post_scale_bias", transposed_pairs=True),
        SHORT.but(bias_type="post_scale_bias", bias_shape="b11k", bias_hides=True, batch=2),
        SHORT.but(layout="strided_channels", head_dim=7, head_dim_v=3),
        SHORT.but(format="thd", mask_type="padding", keys=0, softmax_type="learnable"),
    ],
    ids=["holes", "left", "blind-rows", "window", "key-major", "broadcast", "narrow", "no-keys"],
)
def test_features(emulated_gpu, case):
    check(case, TARGET)


@pytest.mark.parametrize("case", [BASE.but(head_dim=128), EVERYTHING], ids=["plain", "everything"])
def test_results_do_not_depend_on_the_order_of_waves(emulated_gpu, case):
    inputs = make_inputs(case, "cpu")
    expected = run(inputs, TARGET.backend)
    for reverse in (False, True):
        with emulation.schedule(turn=emulation.UNTIL_BARRIER, reverse=reverse):
            torch.testing.assert_close(run(inputs, TARGET.backend), expected, rtol=0, atol=0)


@pytest.mark.parametrize("architecture", ["gfx942", "gfx950"])
def test_matrix_instructions_and_spills(architecture):
    images = sorted(emulation.image_folder(architecture).glob("*_d[0-9]*.hsaco"))
    assert len(images) > 100
    for image, listing in listings(images):
        assert_suits_cdna(image, listing)


def test_sample_runs_on_gfx90a(tmp_path, monkeypatch):
    folder = build_sample("gfx90a", tmp_path)
    for image, listing in listings(folder.glob("*_d[0-9]*.hsaco")):
        assert_suits_cdna(image, listing)
    monkeypatch.setenv("NVTE_AOTRITON_IMAGE_DIR", str(tmp_path))
    assert len(forward_images(folder)) == 3
    with emulation.emulated("gfx90a"):
        for image in forward_images(folder):
            check_image(image)


@pytest.mark.parametrize("architecture", ["gfx1100", "gfx1201"])
def test_sample_builds_for_rdna(tmp_path, architecture):
    for image, listing in listings(build_sample(architecture, tmp_path).glob("*16_d[0-9]*.hsaco")):
        assert any("v_wmma" in loop for loop in loops_of(listing)), image.name
