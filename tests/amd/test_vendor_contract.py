"""What holds for both backends over AMD's kernels, and between them and aotriton."""

import itertools
import shutil

import emulation
import pytest
import torch
from judge import FUSED, make_inputs, run
from vendor_harness import (
    BOTTOM_RIGHT,
    CAUSAL,
    CROSS_PACKED,
    IMAGES,
    PACKED,
    PADDED,
    PLAIN,
    explain,
    reasons,
    served,
    served_by_pair,
    with_low_scores,
)

import transformer_engine_rocm.pytorch as te

VENDORS = ("ck-v3", "ck-v2")


@pytest.mark.parametrize(("first", "second"), list(itertools.permutations(FUSED, 2)))
@pytest.mark.parametrize(
    "case", [BOTTOM_RIGHT.but(keys=190, lse=True), PACKED.but(gaps=True)], ids=repr
)
def test_any_backward_follows_any_forward(emulated_gpu, case, first, second):
    served_by_pair(make_inputs(case, "cpu"), first, second)


@pytest.mark.parametrize("backend", VENDORS)
@pytest.mark.parametrize("case", [PACKED, PADDED.but(batch=4, lengths_q=None)], ids=repr)
@pytest.mark.parametrize(
    "offsets",
    [(0, 300, 20, 340, 1), (-5, 70, 9000, 9001, 2**31 - 1), (2**31 - 1, -(2**31), 0, 700, 0)],
)
def test_bad_offsets_stay_inside_the_tensors(emulated_gpu, backend, case, offsets):
    """The emulator stops at an access outside them."""
    inputs = make_inputs(case, "cpu")
    for tensor in (*inputs.tensors.values(), inputs.d_out):
        tensor.detach().nan_to_num_()
    inputs.length_arguments["cu_seqlens_q"].copy_(torch.tensor(offsets))
    with emulation.running_past_traps():
        assert all(result.isfinite().all() for result in run(inputs, backend).values())


GAPS = CROSS_PACKED.but(slot_multiple=64)
MANY = PACKED.but(batch=70, lengths_q=(2,) * 69 + (20,), heads=1)


@pytest.mark.emulated
@pytest.mark.parametrize("backend", VENDORS)
@pytest.mark.parametrize(
    ("case", "name", "entry", "value"),
    [
        (PACKED, "q", 0, -1),
        (PACKED, "q", 2, 69),
        (PACKED, "q", 4, 323),
        (PACKED, "q", 3, 322),
        (PADDED, "q", 0, -1),
        (PADDED, "q", 2, 149),
        (PADDED, "q", 1, 151),
        (PADDED, "q", 3, 301),
        (PADDED, "q", 3, -(2**31)),
        (MANY, "q", 68, 133),
        (GAPS, "kv", 4, 400),
        (GAPS, "kv_padded", 0, -1),
        (GAPS, "kv_padded", 2, 288),
        (GAPS, "kv_padded", 3, 319),
        (GAPS, "q_padded", 4, 449),
    ],
    ids=repr,
)
def test_offsets_that_the_cpu_refuses_fail_an_assertion(backend, case, name, entry, value):
    inputs = make_inputs(case, "cpu")
    inputs.length_arguments[f"cu_seqlens_{name}"][entry] = value
    with pytest.raises(ValueError, match="cu_seqlens"):
        run(inputs, "ck-v2")
    with emulation.emulated("gfx942"), pytest.raises(RuntimeError, match="assertion failed"):
        run(inputs, backend)


def test_the_backward_checks_the_offsets_too(emulated_gpu):
    inputs = make_inputs(PACKED, "cpu")
    out = te.attention(**inputs.arguments())
    inputs.length_arguments["cu_seqlens_q"].data[2] = 69
    with pytest.raises(RuntimeError, match="assertion failed"):
        out.backward(inputs.d_out)


@pytest.mark.parametrize("backend", VENDORS)
@pytest.mark.parametrize("case", [PLAIN, CAUSAL, PACKED.but(mask_type="padding")], ids=repr)
def test_keys_past_the_end_weigh_nothing(emulated_gpu, backend, case):
    served(case, backend, with_low_scores(case))


@pytest.mark.parametrize("backend", VENDORS)
def test_large_scores(emulated_gpu, backend):
    served(CAUSAL.but(sharpness=1e4, batch=1), backend)


@pytest.mark.parametrize("backend", VENDORS)
def test_gradient_with_zero_strides(emulated_gpu, backend):
    inputs = make_inputs(CAUSAL, "cpu")
    inputs.d_out = inputs.d_out[:1, :1].expand_as(inputs.d_out)
    served(CAUSAL, backend, inputs)


@pytest.mark.parametrize(
    ("backend", "dtype", "head_dim"),
    [("ck-v3", torch.bfloat16, 128), ("ck-v2", torch.bfloat16, 128), ("ck-v2", torch.float16, 64)],
)
def test_rounding_has_no_bias(emulated_gpu, backend, dtype, head_dim):
    q, k, v = torch.randn(3, 2, 4, 256, head_dim, generator=torch.manual_seed(0)).to(dtype)
    out = te.attention(q, k, v.abs(), qkv_format="bhsd", attn_mask_type="no_mask", backend=backend)
    true = torch.softmax(q.double() @ k.double().mT / head_dim**0.5, -1) @ v.abs().double()
    assert abs((out / true).mean() - 1) < 0.05 * torch.finfo(dtype).eps


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (CAUSAL.but(dtype=torch.float32), "not fp32"),
        (PLAIN.but(keys=0), "no empty tensors"),
        (CAUSAL.but(head_dim=100), "multiples of 8"),
        (CAUSAL.but(layout="unaligned"), "aligned to 16 bytes"),
        (PADDED.but(padding="right", bias_type="post_scale_bias"), "bias"),
        (PLAIN.but(mask_type="arbitrary"), "no arbitrary mask"),
        (CAUSAL.but(bias_type="pre_scale_bias"), "no pre-scale bias"),
        (CAUSAL.but(softcap=5.0), "no softcap"),
        (CAUSAL.but(scale=-1.0), "positive scale"),
    ],
    ids=repr,
)
def test_what_both_refuse_goes_to_aotriton(emulated_gpu, case, reason):
    explanation = explain(make_inputs(case, "cpu"))
    for backend, direction in itertools.product(VENDORS, ("forward", "backward")):
        assert reason in reasons(explanation, backend, direction)
    assert explanation.forward == explanation.backward == "aotriton"


def test_a_decoding_step_goes_to_aotriton_unless_that_is_ruled_out(emulated_gpu):
    case = PLAIN.but(queries=1, keys=300, gradients=())
    assert served(case)[0].startswith("attn_decode")
    assert served(case, "ck")[0].startswith("aiter_fwd")


@pytest.mark.parametrize("backend", VENDORS)
@pytest.mark.parametrize(
    "case",
    [
        CAUSAL.but(softmax_type="off-by-one", lse=True),
        PACKED.but(softmax_type="learnable", heads=4, kv_heads=2, gaps=True),
        PADDED.but(softmax_type="learnable", padding="left", shared_part=8),
        PADDED.but(padding="right", lse=True),
        PADDED.but(mask_type="padding", padding="left", keys=90, lengths_kv=(3, 90, 0)),
    ],
    ids=repr,
)
def test_sinks_and_padding_masks(emulated_gpu, backend, case):
    served(case, backend)


@pytest.mark.parametrize("backend", VENDORS)
def test_max_logit_is_refused(emulated_gpu, backend):
    with pytest.raises(ValueError, match="does not return the max logit"):
        served(CAUSAL.but(max_logit=True), backend)


@pytest.mark.parametrize("emulated_gpu", ["gfx90a"], indirect=True)
def test_other_architectures_are_refused(emulated_gpu):
    explanation = explain(make_inputs(CAUSAL, "cpu"))
    assert all("no kernels for gfx90a" in reasons(explanation, each, "forward") for each in VENDORS)


def test_damaged_and_missing_images_are_named(emulated_gpu, monkeypatch, tmp_path):
    folder = shutil.copytree(IMAGES / emulated_gpu, tmp_path / emulated_gpu)
    for image in folder.glob("aiter_fwd*"):
        image.write_bytes(image.read_bytes()[::-1])
    for image in folder.glob("ck_fwd*"):
        image.unlink()
    monkeypatch.setenv("NVTE_CK_IMAGE_DIR", str(tmp_path))
    explanation = explain(make_inputs(CAUSAL, "cpu"))
    assert "is damaged" in reasons(explanation, "ck-v3", "forward")
    assert "is missing" in reasons(explanation, "ck-v2", "forward")
    assert (explanation.forward, explanation.backward) == ("aotriton", "ck-v3")

    monkeypatch.setenv("NVTE_CK_IMAGE_DIR", str(tmp_path / "nothing"))
    explanation = explain(make_inputs(CAUSAL, "cpu"))
    assert f"NVTE_GPU_ARCHS={emulated_gpu}" in reasons(explanation, "ck-v3", "forward")
