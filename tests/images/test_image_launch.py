"""The launcher on a GPU: each image is reached and right, and damaged ones are refused by name."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from judge import Case, Target, check

pytest.importorskip("triton")

import transformer_engine_rocm
import transformer_engine_rocm.pytorch as te
from aotriton import manifest
from aotriton.compile import write_library
from aotriton.compiler import compile_image

pytestmark = pytest.mark.gpu

AOTRITON = Target("aotriton", "cuda")
DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
BIAS = {"bias_type": "post_scale_bias"}
# What makes a call need each variant.
CALLS = {
    "dense": {},
    "plain": {"format": "thd", "mask_type": "padding_causal", "gaps": True},
    "dropout": {"dropout": 0.1},
    "bias": BIAS,
    "bias_dropout": {**BIAS, "dropout": 0.1},
    "scored": {"softcap": 5.0, "bias_type": "alibi"},
    "dense_masked": {"mask_shape": "bhqk", "mask_blocks": (128, 128)},
    "masked": {"mask_shape": "b1qk", "format": "thd", "mask_type": "padding_causal"},
    "sliced": {"format": "thd", "mask_type": "padding_causal", "gaps": True, "lse": True},
    "sliced_masked": {"mask_shape": "bhqk", "mask_blocks": (128, 128)},
    "featured": {
        **BIAS,
        "dropout": 0.1,
        "softcap": 5.0,
        "mask_type": "padding_causal",
        "padding": "holes",
    },
    "general": {**BIAS, "dropout": 0.1, "layout": "unaligned"},
}


def architecture():
    properties = torch.cuda.get_device_properties()
    if torch.version.hip:
        return properties.gcnArchName.split(":")[0]
    return "sm_80" if properties.major == 8 else f"sm_{properties.major}{properties.minor}"


def kernels_of(calls):
    return [name for call in calls for name in call.kernel.split("+")]


@pytest.mark.parametrize(
    ("variant", "dtype", "head_dims"),
    [
        pytest.param(variant, dtype, head_dims, id=f"{variant.name}-{dtype}-{head_dims[0]}")
        for variant in manifest.VARIANTS
        for dtype in variant.dtypes
        for head_dims in variant.head_dims
        if not variant.name.startswith("tf32")
    ],
)
def test_each_image_serves_its_calls(variant, dtype, head_dims):
    if architecture() not in variant.architectures:
        pytest.skip(f"{architecture()} has no {variant.name} images")
    qk, v = head_dims
    case = Case(DTYPES[dtype], kv_heads=2, queries=520, head_dim=qk, head_dim_v=v, sharpness=2)
    calls = check(case.but(**{"mask_type": "causal", **CALLS[variant.name]}), AOTRITON)
    suffix = f"{variant.name}_{dtype}_d{qk}" + (f"v{v}" if v != qk else "")
    assert kernels_of(calls) == [f"{kernel}_{suffix}" for kernel in variant.kernels]


@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize(
    ("variant", "changes"),
    [("tf32", BIAS), ("tf32_plain", CALLS["plain"]), ("tf32_masked", CALLS["masked"])],
)
def test_the_tf32_switch_picks_the_tf32_images(variant, changes, head_dim, monkeypatch):
    if not any(image.variant == variant for image in manifest.images(architecture())):
        pytest.skip(f"{architecture()} has no {variant} images")
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    case = Case(torch.float32, queries=256, head_dim=head_dim, mask_type="causal").but(**changes)
    assert all(f"_{variant}_fp32" in name for name in kernels_of(check(case, AOTRITON)))


def test_natural_exp_images_are_as_accurate(tmp_path, monkeypatch):
    images = [
        compile_image(replace(image, natural_exp=True))
        for image in manifest.images(architecture())
        if image.name.endswith(("plain_bf16_d64", "aligned_bf16", "dsink_general_any"))
    ]
    write_library(images, tmp_path / architecture())
    monkeypatch.setenv("NVTE_AOTRITON_IMAGE_DIR", str(tmp_path))
    check(Case(queries=300, mask_type="causal", softmax_type="learnable"), AOTRITON)


def truncate(path):
    path.write_bytes(path.read_bytes()[:-100])


def flip_a_bit(path):
    contents = bytearray(path.read_bytes())
    contents[len(contents) // 2] ^= 1
    path.write_bytes(contents)


def claim_another_version(path):
    path.write_text(re.sub(r"version=\d+", "version=999", path.read_text()))


@pytest.mark.parametrize(
    ("pattern", "damage", "reason"),
    [
        ("attn_fwd_dropout_bf16_d64.*", Path.unlink, "is missing"),
        ("attn_fwd_dropout_bf16_d64.*", truncate, "bytes, expected"),
        ("attn_fwd_dropout_bf16_d64.*", flip_a_bit, "is damaged"),
        ("bwd_dq_dropout_bf16_d64.*", truncate, "bytes, expected"),
        ("index.txt", Path.unlink, "NVTE_GPU_ARCHS"),
        ("index.txt", truncate, "cut short"),
        ("index.txt", claim_another_version, "version 999"),
    ],
)
def test_a_damaged_file_is_a_refusal_that_names_it(pattern, damage, reason, tmp_path, monkeypatch):
    installed = Path(transformer_engine_rocm.__file__).with_name("lib") / "aotriton.images"
    folder = shutil.copytree(installed / architecture(), tmp_path / architecture())
    (file,) = folder.glob(pattern)
    damage(file)
    monkeypatch.setenv("NVTE_AOTRITON_IMAGE_DIR", str(tmp_path))
    x = torch.randn(32, 1, 2, 64, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    with pytest.raises(ValueError, match=f"{re.escape(str(file))}.*{reason}"):
        te.attention(x, x, x, attention_dropout=0.1, backend="aotriton")
