"""What is special to ck-v3 on Hopper. The accuracy suite holds it to the contract as well."""

import pytest
import torch
from judge import Case, Target, check, make_inputs, run

import transformer_engine_rocm.pytorch as te

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("hopper")]

FEATURES = {
    "plain": {},
    "alibi": {"bias_type": "alibi"},
    "softcap": {"softcap": 5.0},
    "dropout": {"dropout": 0.1},
    "alibi_dropout": {"bias_type": "alibi", "dropout": 0.1},
    "softcap_dropout": {"softcap": 5.0, "dropout": 0.1},
    "bias": {"bias_type": "post_scale_bias", "keys": 456},
    "bias_dropout": {"bias_type": "pre_scale_bias", "keys": 456, "dropout": 0.1},
}
# More tiles than multiprocessors, so that blocks run on from one tile into the next.
BUSY = Case(batch=6, heads=16, kv_heads=8, queries=450, mask_type="causal", sharpness=2)
PACKED = BUSY.but(format="thd", mask_type="padding_causal", gaps=True, spare_rows=150, keys=450)
BIASED = BUSY.but(**FEATURES["bias"])
HEADS = [(40, 40), (72, 80), (88, 96), (120, 104), (160, 128), (256, 200)]


def assert_repeats(case):
    inputs = make_inputs(case, "cuda")
    first, *others = (run(inputs, "ck-v3") for _ in range(20))
    assert all(torch.equal(other[name], first[name]) for other in others for name in first)


def check_on_hopper(case):
    assert all(kernel.startswith("hopper_") for kernel in check_on_default_selection(case))


def check_on_default_selection(case):
    return [call.kernel for call in check(case, Target(None, "cuda"))]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("qk", "v", "feature"),
    [(size, size, feature) for size in (64, 128) for feature in FEATURES]
    + [(32, 32, "bias"), (80, 80, "plain"), (96, 96, "plain"), (192, 128, "plain")]
    + [(256, 256, feature) for feature in ("plain", "softcap", "dropout")],
)
def test_each_pair_of_images(qk, v, feature, dtype):
    kernels = check_on_default_selection(
        BUSY.but(dtype=dtype, head_dim=qk, head_dim_v=v, **FEATURES[feature])
    )
    suffix = f"{feature}_{'bf16' if dtype == torch.bfloat16 else 'fp16'}_d{qk}"
    suffix += f"v{v}" if v != qk else ""
    assert kernels == [f"hopper_forward_{suffix}", f"hopper_backward_{suffix}"]


@pytest.mark.parametrize("deterministic", [False, True], ids=["any order", "deterministic"])
@pytest.mark.parametrize(("qk", "v"), HEADS)
@pytest.mark.parametrize(
    "case",
    [
        PACKED.but(lengths_q=(0, 450, 33, 1, 129, 0), lengths_kv=(50, 450, 0, 130, 128, 0)),
        PACKED.but(softmax_type="learnable", lse=True, max_logit=True),
        BUSY.but(mask_type="padding", window=(70, 9)),
        BUSY.but(mask_type="causal_bottom_right", keys=130),
        BUSY.but(window=(200, 0)),
        BUSY.but(sharpness=60),
    ],
    ids=["empty sequences", "sinks", "padded window", "keyless tiles", "window", "large scores"],
)
def test_awkward_tiles_amid_many(case, qk, v, deterministic):
    check_on_hopper(case.but(head_dim=qk, head_dim_v=v, deterministic=deterministic))


@pytest.mark.parametrize("head_dim", [32, 64, 128])
@pytest.mark.parametrize(
    "changes",
    [
        {"bias_shape": "bhqk", "bias_hides": True},
        {"bias_shape": "b1qk", "bias_hides": True, "dtype": torch.float16},
        {"bias_shape": "11qk", "mask_type": "padding", "bias_type": "pre_scale_bias"},
        {"format": "thd", "mask_type": "padding_causal", "lengths_kv": (456, 9, 0, 200, 77, 1)},
        {"gradients": ("bias",), "softmax_type": "learnable", "window": (100, 0)},
        {"gradients": ("q", "k", "v"), "deterministic": True},
        {"mask_type": "causal_bottom_right", "queries": 200, "window": (65, 0)},
        {"batch": 200, "queries": 49, "keys": None, "mask_type": "no_mask"},
    ],
    ids=["full", "for heads", "for all", "packed", "alone", "constant", "shifted", "windows"],
)
def test_bias(changes, head_dim):
    check_on_hopper(BIASED.but(head_dim=head_dim, **changes))


@pytest.mark.parametrize("padding", ["left", "right", "holes"])
@pytest.mark.parametrize("mask_type", ["padding_causal", "padding_causal_bottom_right"])
@pytest.mark.parametrize("keys", [None, 456], ids=["one mask", "two masks"])
def test_the_bias_gradient_follows_a_padded_diagonal(keys, mask_type, padding):
    check_on_hopper(BIASED.but(queries=456, keys=keys, mask_type=mask_type, padding=padding))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("sharpness", [0.1, 3, 10])
def test_peaks_that_rise_late(sharpness, dtype):
    check_on_hopper(Case(dtype=dtype, heads=8, queries=300, keys=3000, sharpness=sharpness))


@pytest.mark.parametrize("flag", ["NVTE_CK_USES_FWD_V3", "NVTE_CK_USES_BWD_V3"])
@pytest.mark.parametrize("feature", FEATURES)
def test_either_pass_pairs_with_aotriton(feature, flag, monkeypatch):
    monkeypatch.setenv(flag, "0")
    kernels = check_on_default_selection(BUSY.but(batch=2, **FEATURES[feature]))
    assert [kernel.startswith("hopper_") for kernel in kernels] == ["BWD" in flag, "FWD" in flag]


def test_deterministic_mode_leaves_a_padded_bias_gradient_to_aotriton():
    forward, backward = check_on_default_selection(
        BIASED.but(mask_type="padding", deterministic=True)
    )
    assert forward.startswith("hopper_") and backward.startswith("bwd_dkdv")


@pytest.mark.parametrize(("qk", "v"), HEADS)
@pytest.mark.parametrize(
    "case",
    [
        BUSY.but(queries=2000),
        BUSY.but(queries=2000, mask_type="no_mask", window=(700, 300)),
        PACKED.but(queries=2000, keys=2000, softmax_type="learnable"),
    ],
    ids=["causal", "window", "packed"],
)
def test_deterministic_backwards_are_identical(case, qk, v):
    assert_repeats(case.but(head_dim=qk, head_dim_v=v, deterministic=True))


@pytest.mark.parametrize("head_dim", [32, 64, 128])
@pytest.mark.parametrize("shape", ["1hqk", "b1qk", "11qk", "bhqk"])
def test_deterministic_bias_gradients_are_right_and_identical(shape, head_dim):
    case = BIASED.but(bias_shape=shape, head_dim=head_dim, deterministic=True)
    check_on_hopper(case)
    assert_repeats(case)


@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_a_thousand_forwards_are_identical(head_dim):
    inputs = make_inputs(PACKED.but(head_dim=head_dim, gradients=()), "cuda")
    first = run(inputs, "ck-v3")["out"]
    differences = torch.zeros((), dtype=torch.int64, device="cuda")
    for _ in range(1000):
        differences += (te.attention(**inputs.arguments(), backend="ck-v3") != first).sum()
    assert differences.item() == 0


def test_tiles_past_a_sequence_touch_nothing_outside_their_tensor(hopper):
    """The rows lie far apart, so that a stray access is likely to be at an unmapped address."""
    torch.cuda.empty_cache()
    x = torch.randn(400, 2**23, dtype=torch.bfloat16, device="cuda")[:, None, :64]
    cu = torch.tensor([0, 100], dtype=torch.int32, device="cuda")
    packed = {"qkv_format": "thd", "attn_mask_type": "padding", "cu_seqlens_q": cu}
    spread, compact = (
        te.attention(t, t, t, **packed, backend=hopper.backend) for t in (x, x.contiguous())
    )
    assert torch.equal(spread, compact)
