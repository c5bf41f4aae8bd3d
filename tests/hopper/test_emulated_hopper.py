"""A sample of the sm_90 kernels on the emulated Hopper, which `make hopper` runs."""

import emulation
import pytest
import torch
from judge import Case, Target, check, formula, make_inputs, run

import transformer_engine_rocm.pytorch as te
from transformer_engine_rocm.common.recipe import DelayedScaling

pytestmark = pytest.mark.emulated_hopper

HOPPER = Target("ck-v3", "cpu")
# More tiles than the three multiprocessors, so that blocks run on from one tile into the next.
BUSY = Case(batch=1, heads=2, kv_heads=2, queries=300, mask_type="causal", sharpness=2)
SMALL = BUSY.but(kv_heads=1, queries=150)
PACKED = SMALL.but(
    format="thd",
    mask_type="padding_causal",
    batch=4,
    lengths_q=(0, 150, 33, 1),
    lengths_kv=(50, 140, 0, 130),
    gaps=True,
    spare_rows=20,
)
BIASED = SMALL.but(bias_type="post_scale_bias", keys=152, bias_hides=True)
CASES = {
    "plain_bf16_d64": BUSY.but(queries=400, window=(150, 0)),
    "plain_fp16_d96": PACKED.but(dtype=torch.float16, head_dim=88, softmax_type="learnable"),
    "plain_bf16_d128": BUSY.but(head_dim=128, lse=True, max_logit=True),
    "plain_bf16_d192v128": SMALL.but(head_dim=192, head_dim_v=128, batch=2, mask_type="padding"),
    "softcap_fp16_d256": SMALL.but(dtype=torch.float16, head_dim=256, softcap=5.0),
    "dropout_bf16_d256": SMALL.but(head_dim=256, dropout=0.1, lse=True),
    "alibi_dropout_bf16_d128": SMALL.but(head_dim=128, bias_type="alibi", dropout=0.1),
    "softcap_dropout_bf16_d64": SMALL.but(softcap=2.0, dropout=0.1, lse=True),
    "bias_bf16_d64": BIASED.but(mask_type="causal_bottom_right", keys=328, window=(30, 0)),
    "mask_bias_bf16_d64": BIASED.but(
        queries=264, keys=None, batch=2, mask_type="padding_causal", padding="left"
    ),
    "bias_fp16_d64": BIASED.but(dtype=torch.float16, bias_shape="11qk", deterministic=True),
}


@pytest.mark.parametrize("name", CASES)
def test_both_passes(name):
    kernels = [call.kernel for call in check(CASES[name], HOPPER)]
    assert kernels == [f"hopper_forward_{name}", f"hopper_backward_{name}"]


@pytest.mark.parametrize("head_dim", [64, 128])
def test_deterministic_mode_gives_the_same_bits_in_any_order(head_dim):
    inputs = make_inputs(BUSY.but(head_dim=head_dim, deterministic=True), "cpu")
    assert all(call.kernel.startswith("hopper_") for call in check(inputs.case, HOPPER, inputs))
    expected = run(inputs, HOPPER.backend)
    for order, schedule in emulation.HARSH_SCHEDULES.items():
        with emulation.schedule(**schedule):
            results = run(inputs, HOPPER.backend)
        assert all(torch.equal(results[name], expected[name]) for name in expected), order


def test_tritons_fp8_images_calibrate_the_emulator():
    """They are right on hardware, and their layouts come from Triton and not from us."""
    inputs = make_inputs(SMALL.but(head_dim=128, sharpness=1), "cpu")
    with te.record_attention() as calls, te.fp8_autocast(fp8_recipe=DelayedScaling(fp8_dpa=True)):
        results = run(inputs, "aotriton")
    assert [call.kernel for call in calls] == [
        "fp8_fwd_plain_e4m3_d128",
        "fp8_dkdv_plain_e5m2_d128+fp8_dq_plain_e5m2_d128",
    ]
    true = formula.evaluate(inputs, torch.float64)
    for name, bound in {"out": 0.07, "dq": 0.13, "dk": 0.13, "dv": 0.13}.items():
        assert (results[name] - true[name]).norm() < bound * true[name].norm(), name
