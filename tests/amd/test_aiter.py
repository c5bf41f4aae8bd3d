"""ck-v3 on emulated AMD GPUs: AITER's assembly kernels."""

import itertools

import pytest
import torch
from judge import deterministic_mode, make_inputs
from vendor_harness import (
    CAUSAL,
    CROSS_PACKED,
    IMAGES,
    PACKED,
    PADDED,
    PLAIN,
    SHARED_CASES,
    explain,
    reasons,
    served,
    spread_out,
)

# The statistics of these end short of a cache line, before NaN.
WINDOW = CAUSAL.but(window=(40, 0), batch=1, heads=3, queries=144)
# For dQ the backward would be given a centred copy.
READS_K_IN_PLACE = CAUSAL.but(queries=40, gradients=("k", "v"))


@pytest.mark.parametrize("case", SHARED_CASES, ids=repr)
def test_both_passes(emulated_gpu, case):
    forward, backward = served(case)
    may_lack_keys = "bottom_right" in case.mask_type and (case.keys or 0) < case.queries
    assert forward.startswith("ck_" if may_lack_keys and emulated_gpu == "gfx942" else "aiter_fwd")
    assert backward.startswith("aiter_bwd")


@pytest.mark.parametrize(
    "case",
    [
        CAUSAL.but(keys=400),
        CAUSAL.but(keys=41),
        CAUSAL.but(head_dim=72, heads=4, kv_heads=2),
        CAUSAL.but(head_dim=80, layout="sliced", d_out_layout="sliced"),
        PADDED.but(head_dim=80, d_out_layout="sliced"),
        PACKED.but(head_dim=120, layout="sliced", gaps=True),
        CAUSAL.but(head_dim=136, layout="sliced"),
        CAUSAL.but(head_dim=160, head_dim_v=64, heads=4, kv_heads=2, layout="sliced"),
        PADDED.but(head_dim=192, head_dim_v=128, mask_type="padding_causal_bottom_right"),
        CROSS_PACKED.but(mask_type="padding_causal", gaps=True),
        WINDOW.but(window=(1, 0), queries=400),
        WINDOW.but(keys=41, window=(7, 0)),
        WINDOW.but(keys=500),
        WINDOW.but(mask_type="causal_bottom_right", window=(20, 0), keys=500),
        WINDOW.but(mask_type="causal_bottom_right", window=(20, 0), keys=41),
        WINDOW.but(mask_type="no_mask", window=(0, 3), head_dim=96),
        WINDOW.but(mask_type="no_mask", window=(30, 50), keys=260),
        WINDOW.but(mask_type="no_mask", window=(3000, 5), keys=260),
    ],
    ids=repr,
)
def test_backward_after_another_backends_forward(emulated_gpu, case):
    forward, backward = served(case)
    assert not forward.startswith("aiter") and backward.startswith("aiter_bwd")


def image_cases(dtype, head_dims):
    """With every setting of the flags, these reach every image for that dtype and head size."""
    tiled = PLAIN.but(batch=1, queries=448)
    ragged = PLAIN.but(queries=270, keys=410, batch=1)
    packed = CROSS_PACKED.but(lengths_kv=(400, 33, 280, 0), gaps=True)
    cases = [
        tiled.but(batch=2, queries=256, kv_heads=1),
        tiled.but(mask_type="causal", format="bhsd"),
        *(ragged.but(mask_type=each) for each in ("no_mask", "causal", "causal_bottom_right")),
        ragged.but(window=(70, 9), queries=272),
        packed,
        PACKED,
        *(packed.but(mask_type=f"padding_causal{each}") for each in ("", "_bottom_right")),
    ]
    return [case.but(dtype=dtype, head_dim=head_dims[0], head_dim_v=head_dims[1]) for case in cases]


def test_every_image_that_can_be_chosen(emulated_gpu, monkeypatch):
    ran = set()
    sizes = [(64, 64), (128, 128), (96, 96), (192, 192), (192, 128)]
    for dtype, head_dims in itertools.product((torch.bfloat16, torch.float16), sizes):
        for case in image_cases(dtype, head_dims):
            inputs = make_inputs(case, "cpu")
            for fp32_atomics, rounding in itertools.product("10", "012"):
                monkeypatch.setenv("NVTE_CK_IS_V3_ATOMIC_FP32", fp32_atomics)
                monkeypatch.setenv("NVTE_CK_HOW_V3_BF16_CVT", rounding)
                verdicts = explain(inputs).verdicts
                chosen = {
                    each.kernel for each in verdicts if each.chosen and each.backend == "ck-v3"
                }
                if not chosen <= ran:
                    assert chosen <= set(served(case, inputs=inputs))
                    ran |= chosen
    shipped = {path.stem for path in (IMAGES / emulated_gpu).glob("aiter_*")}
    assert {name for name in shipped - ran if not name.endswith(("_mi308", "_shuffle"))} == set()


@pytest.mark.parametrize("emulated_gpu", ["gfx942-mi308"], indirect=True)
@pytest.mark.parametrize("rounding", range(3))
@pytest.mark.parametrize("case", [PLAIN, CAUSAL.but(queries=530), PACKED, CROSS_PACKED], ids=repr)
def test_mi308_has_its_own_forward(emulated_gpu, monkeypatch, rounding, case):
    monkeypatch.setenv("NVTE_CK_HOW_V3_BF16_CVT", str(rounding))
    (forward,) = served(case.but(gradients=()), "ck-v3")
    assert forward.endswith("_mi308") and ("_rtne", "_rtna", "_rtz")[rounding] in forward


@pytest.mark.parametrize(
    ("case", "atomics"),
    [
        (CAUSAL.but(queries=256, heads=4, kv_heads=2), "_a16"),
        (CAUSAL.but(queries=256, gradients=("k", "v")), "_a16"),
        (PACKED.but(lengths_q=(200, 90, 251, 30)), "_a32"),
    ],
    ids=repr,
)
def test_16_bit_atomics_only_move_rounding_error(emulated_gpu, monkeypatch, case, atomics):
    monkeypatch.setenv("NVTE_CK_IS_V3_ATOMIC_FP32", "0")
    assert atomics in served(case, "ck-v3")[1]


def test_unreadable_rounding_flag(emulated_gpu, monkeypatch):
    monkeypatch.setenv("NVTE_CK_HOW_V3_BF16_CVT", "3")
    with pytest.raises(ValueError, match="NVTE_CK_HOW_V3_BF16_CVT is '3'"):
        served(CAUSAL)


@pytest.mark.parametrize(
    ("case", "direction", "reason"),
    [
        (CAUSAL.but(dtype=torch.float16), "forward", "only bf16"),
        (CAUSAL.but(head_dim=64), "forward", "head size 128"),
        (PLAIN.but(head_dim=192, head_dim_v=128), "forward", "head size 128"),
        (CAUSAL.but(keys=90), "forward", "top-left"),
        (WINDOW, "forward", "no sliding window"),
        (CAUSAL.but(dropout=0.1), "forward", "no dropout"),
        (CAUSAL.but(bias_type="alibi"), "forward", "no ALiBi"),
        (CAUSAL.but(bias_type="post_scale_bias"), "backward", "no bias"),
        (PADDED.but(format="sbhd"), "forward", "as in bshd"),
        (CAUSAL.but(head_dim=32), "backward", "from 64 to 192"),
        (CAUSAL.but(head_dim_v=64), "backward", "one head size"),
        (CAUSAL.but(queries=16), "backward", "at least 17"),
        (CAUSAL.but(deterministic=True), "backward", "not deterministic"),
        (WINDOW.but(window=(0, 0)), "backward", "wider than one key"),
        (WINDOW.but(queries=150), "backward", "multiple of 16 queries"),
        (PACKED.but(window=(9, 0)), "backward", "without cu_seqlens"),
    ],
    ids=repr,
)
def test_refusals_give_their_reason(emulated_gpu, case, direction, reason):
    with deterministic_mode(case.deterministic):
        explanation = explain(make_inputs(case, "cpu"))
    assert reason in reasons(explanation, "ck-v3", direction)
    assert getattr(explanation, direction) in ("ck-v2", "aotriton")


@pytest.mark.parametrize("name", ["q", "k", "v"])
@pytest.mark.parametrize(
    ("axis", "stride"), [(0, (1 << 30) - (1 << 14)), (0, 1 << 30), (1, 1 << 22), (2, 1 << 31)]
)
def test_no_offset_wraps(emulated_gpu, name, axis, stride):
    inputs = make_inputs(READS_K_IN_PLACE, "cpu")
    spread_out(inputs, name, axis, stride)
    assert all(kernel.startswith("aiter_") for kernel in served(inputs.case, inputs=inputs))


def test_ck_v2_refuses_rows_too_far_apart(emulated_gpu):
    inputs = make_inputs(READS_K_IN_PLACE.but(batch=1), "cpu")
    spread_out(inputs, "k", 1, 1 << 22)
    assert "32-bit offset" in reasons(explain(inputs), "ck-v2", "forward")


def test_heads_that_overlap_the_next_rows_go_to_ck_v2(emulated_gpu):
    inputs = make_inputs(CAUSAL.but(batch=1, heads=3), "cpu")
    q = inputs.tensors["q"].detach()
    inputs.tensors["q"] = q.as_strided(q.shape, (0, 256, 128, 1)).requires_grad_()
    assert "interleave" in reasons(explain(inputs), "ck-v3", "backward")
    assert all(kernel.startswith("ck_") for kernel in served(inputs.case, inputs=inputs))
