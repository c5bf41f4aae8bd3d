"""What is special to ck-v3 on Hopper. The accuracy suite holds it to the contract as well."""

import pytest
import torch
from judge import Case, Target, check, make_inputs, run, unwritten_is_nan

import transformer_engine_rocm.pytorch as te

pytestmark = pytest.mark.gpu

FEATURES = {
    "plain": {},
    "alibi": {"bias_type": "alibi"},
    "softcap": {"softcap": 5.0},
    "dropout": {"dropout": 0.1},
}
# More tiles than multiprocessors, so that blocks run on from one tile into the next.
BUSY = Case(batch=6, heads=16, kv_heads=8, queries=450, mask_type="causal", sharpness=2)
PACKED = BUSY.but(format="thd", mask_type="padding_causal", gaps=True, spare_rows=150, keys=450)


@pytest.fixture(autouse=True)
def hopper():
    if torch.version.hip or torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    return Target("ck-v3", "cuda").or_skip()


def check_on_default_selection(case):
    return [call.kernel for call in check(case, Target(None, "cuda"))]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize("feature", FEATURES)
def test_each_pair_of_images(feature, head_dim, dtype):
    kernels = check_on_default_selection(
        BUSY.but(dtype=dtype, head_dim=head_dim, **FEATURES[feature])
    )
    suffix = f"{feature}_{'bf16' if dtype == torch.bfloat16 else 'fp16'}_d{head_dim}"
    assert kernels == [
        f"hopper_forward_{suffix}",
        f"hopper_backward_{suffix}",
    ]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("qk", "v", "feature"), [(192, 128, "plain"), (256, 256, "plain"), (256, 256, "softcap")]
)
def test_wide_heads_leave_the_backward_to_aotriton(qk, v, feature, dtype):
    forward, backward = check_on_default_selection(
        BUSY.but(dtype=dtype, head_dim=qk, head_dim_v=v, **FEATURES[feature])
    )
    assert forward.startswith(f"hopper_forward_{feature}") and backward.startswith("bwd_dkdv")


@pytest.mark.parametrize("head_dim", [40, 96])
@pytest.mark.parametrize(
    "case",
    [
        PACKED.but(lengths_q=(0, 450, 33, 1, 129, 0), lengths_kv=(50, 450, 0, 130, 128, 0)),
        PACKED.but(softmax_type="learnable", lse=True, max_logit=True),
        BUSY.but(mask_type="padding", window=(70, 9)),
        BUSY.but(mask_type="causal_bottom_right", keys=130),
        BUSY.but(sharpness=60),
    ],
    ids=["empty sequences", "sinks", "padded window", "keyless tiles", "large scores"],
)
def test_awkward_tiles_amid_many(case, head_dim):
    kernels = check_on_default_selection(case.but(head_dim=head_dim))
    assert all(kernel.startswith("hopper_") for kernel in kernels)


@pytest.mark.parametrize("flag", ["NVTE_CK_USES_FWD_V3", "NVTE_CK_USES_BWD_V3"])
@pytest.mark.parametrize("feature", FEATURES)
def test_either_pass_pairs_with_aotriton(feature, flag, monkeypatch):
    monkeypatch.setenv(flag, "0")
    kernels = check_on_default_selection(BUSY.but(batch=2, **FEATURES[feature]))
    assert [kernel.startswith("hopper_") for kernel in kernels] == ["BWD" in flag, "FWD" in flag]


def test_deterministic_mode_leaves_the_backward_to_aotriton():
    forward, backward = check_on_default_selection(BUSY.but(deterministic=True))
    assert forward.startswith("hopper_") and backward.startswith("bwd_dkdv")


@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_a_thousand_forwards_are_identical(head_dim):
    inputs = make_inputs(PACKED.but(head_dim=head_dim, gradients=()), "cuda")
    first = run(inputs, "ck-v3")["out"]
    differences = torch.zeros((), dtype=torch.int64, device="cuda")
    for _ in range(1000):
        differences += (te.attention(**inputs.arguments(), backend="ck-v3") != first).sum()
    assert differences.item() == 0


@pytest.mark.parametrize("offsets", [[0, 900, 5], [-7, 3, 6], [4, 2, 2**31 - 1], [6, 0, 6]])
def test_unchecked_bad_lengths_stay_inside_their_tensors(offsets):
    around = torch.full((2000, 2, 64), 1e6, dtype=torch.bfloat16, device="cuda")
    x = around[1000:1006].zero_().requires_grad_()
    cu = torch.tensor(offsets, dtype=torch.int32, device="cuda")
    with unwritten_is_nan():
        out = te.attention(
            x,
            x,
            x,
            qkv_format="thd",
            attn_mask_type="padding",
            cu_seqlens_q=cu,
            cu_seqlens_kv=cu,
            backend="ck-v3",
        )
        torch.autograd.grad(out, x, torch.ones_like(out))
    assert not out.nan_to_num().any()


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
