"""Each of the layers' operators, against its formula."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from kernel_judge import (
    BF16,
    FP16,
    FP32,
    check,
    elements_of,
    evaluate,
    launches,
    norm_formula,
    random,
)
from kernel_judge import on as on

from transformer_engine_rocm._ops import kernels
from transformer_engine_rocm._ops.activation import Activation, is_gated
from transformer_engine_rocm._ops.dropout import bias_dropout_add
from transformer_engine_rocm._ops.heads import Part, unpack_heads
from transformer_engine_rocm._ops.norm import Norm, add_and_normalize, normalize
from transformer_engine_rocm._ops.rotation import Rotation

NORM, HEADS = ("norm_forward", "norm_backward"), ("heads_forward", "heads_backward")
ACTIVATION = ("activation_forward", "activation_backward")


@pytest.mark.parametrize(
    ("rows", "width", "dtype", "parameters", "is_centred", "has_branch", "margin", "offset"),
    [
        (37, 40, BF16, BF16, True, True, 0, 0),
        (9, 256, FP16, FP32, False, False, 16, 8),
        (7, 776, BF16, FP32, True, False, 5, 3),
        (5, 1024, FP16, FP16, False, True, 8, 0),
        (3, 2048, BF16, BF16, False, True, 0, 0),
        (3, 1032, FP16, FP16, True, True, 0, 0),
        (3, 4096, BF16, BF16, False, False, 0, 0),
        (2, 3000, FP16, FP32, True, True, 0, 0),
        (2, 5120, BF16, BF16, True, True, 0, 0),
        (2, 8192, FP16, FP16, False, False, 0, 0),
        (11, 13, BF16, BF16, True, True, 2, 1),
        (1, 8200, FP16, FP32, False, True, 0, 0),
        (3, 520, FP32, FP32, True, False, 8, 4),
    ],
)
def test_norm(on, rows, width, dtype, parameters, is_centred, has_branch, margin, offset):
    matrix = partial(random, rows, 1, width, dtype=dtype, device=on, margin=margin, offset=offset)
    vector = partial(random, width, dtype=parameters, device=on, margin=margin, offset=offset)
    inputs = {
        "x": matrix().add_(30 * is_centred),  # A variance from the sum of squares would be lost.
        "branch": matrix() if has_branch else None,
        "weight": vector(),
        "bias": vector() if is_centred else None,
    }
    settings = 1e-2, is_centred, parameters == FP32

    def ours(x, branch, weight, bias):
        return add_and_normalize(x, branch, Norm(weight, bias, *settings), x.dtype)

    def formula(x, branch, weight, bias):
        total = x.clone() if branch is None else x + branch
        return total, norm_formula(total, weight, bias, *settings)

    check(ours, formula, inputs, NORM, "any" if width > 8192 else elements_of(dtype, width))


def test_norm_of_more_rows_than_the_gpu_has_programs(on, monkeypatch):
    find = kernels.find
    monkeypatch.setattr(kernels, "find", lambda *wanted: find(*wanted)._replace(compute_units=1))
    inputs = {
        "x": random(163, 2, 12, dtype=BF16, device=on),
        "weight": random(2, 12, dtype=BF16, device=on),
        "bias": random(2, 12, dtype=BF16, device=on),
    }
    check(
        lambda x, weight, bias: normalize(x, Norm(weight, bias, 1e-5, True), BF16),
        lambda x, weight, bias: F.layer_norm(x, (2, 12), weight, bias),
        inputs,
        NORM,
        "16bit",
    )


def test_a_gradient_sums_more_programs_than_one_tile_holds(on):
    partials = torch.randint(9, (1030, 21)).float()
    total = kernels.sum_partials(partials.to(on), torch.ones(21, device=on))
    assert torch.equal(total.cpu(), partials.sum(0))


def test_a_norm_of_fp32_into_16_bits(on):
    inputs = {"x": random(3, 64, dtype=FP32, device=on)}
    inputs["weight"] = random(64, dtype=FP32, device=on)
    with launches() as names:
        ours, cotangents = evaluate(
            lambda x, weight: normalize(x, Norm(weight, None, 1e-5), BF16), inputs
        )
    assert names[:2] == [*NORM]
    true, _ = evaluate(lambda x, weight: F.rms_norm(x, [64], weight, 1e-5), inputs, cotangents)
    torch.testing.assert_close(ours, true | {"out 0": true["out 0"].to(BF16)})


CURVES = {
    "gelu": lambda x: x / 2 * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (x + 0.044715 * x**3))),
    "qgelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": torch.relu,
    "srelu": lambda x: torch.relu(x) ** 2,
    "silu": lambda x: x * torch.sigmoid(x),
}
GATES = dict(zip(("geglu", "qgeglu", "reglu", "sreglu", "swiglu"), CURVES.values(), strict=True))
CLAMP = {"limit": 1.53, "alpha": 0.9}  # No sum of two 16-bit numbers near 1 meets this limit.


def activation_formula(name, x, bias):
    x = x if bias is None else x + bias
    if name in CURVES:
        return CURVES[name](x)
    gate, other = x.chunk(2, -1)
    if name in GATES:
        return GATES[name](gate) * other
    gate, other = gate.clamp(max=CLAMP["limit"]), other.clamp(-CLAMP["limit"], CLAMP["limit"])
    return gate * torch.sigmoid(CLAMP["alpha"] * gate) * (other + 1)


@pytest.mark.parametrize(
    ("n", "name"), list(enumerate([*CURVES, *GATES, "clamped_swiglu", "gelu", "swiglu", "geglu"]))
)
def test_activation(on, n, name):
    rows, width = (67, 8) if n % 4 == 1 else (5, 264 if n < 11 else 131)
    dtype, features = FP32 if n == 13 else (BF16, FP16)[n % 2], width * (1 + is_gated(name))
    inputs = {
        "x": random(rows, features, dtype=dtype, device=on, margin=n % 3 * 4).mul_(2),
        "bias": None if n % 4 == 3 else random(features, dtype=(dtype, FP32)[n > 7], device=on),
    }
    formula = partial(activation_formula, name)
    check(Activation(name, **CLAMP).apply, formula, inputs, ACTIVATION, elements_of(dtype, width))


@pytest.mark.parametrize("name", ["gelu", "relu", "sreglu", "swiglu", "clamped_swiglu"])
def test_activation_of_extremes_and_nan(on, name):
    extremes = torch.tensor([-1e4, -90, -0.0, 0, 90, 1e4, torch.nan, 1], dtype=BF16)
    x = torch.cat([extremes, extremes.flip(0)])[None]
    with launches() as names:
        ours, cotangents = evaluate(Activation(name, **CLAMP).apply, {"x": x.to(on), "bias": None})
    assert names == [*ACTIVATION]
    true, _ = evaluate(
        partial(activation_formula, name), {"x": x.double(), "bias": None}, cotangents
    )
    torch.testing.assert_close(ours["out 0"], true["out 0"].to(BF16), equal_nan=True)
    is_number = ~true["out 0"].isnan().repeat(1, 1 + is_gated(name))
    torch.testing.assert_close(ours["d x"][is_number], true["d x"][is_number].to(BF16))


def rotation_formula(x, angles, interleaved):
    width = angles.shape[-1]
    channels = torch.arange(width)
    is_first = channels % 2 == 0 if interleaved else channels < width // 2
    partners = channels ^ 1 if interleaved else (channels + width // 2) % width
    cos, sin = angles.cos().to(x.dtype), torch.where(is_first, -angles.sin(), angles.sin())
    turned = x[..., :width] * cos + x[..., partners] * sin.to(x.dtype)
    return torch.cat([turned, x[..., width:]], -1)


@pytest.mark.parametrize(
    ("tokens", "angles", "groups", "members", "size", "turning", "interleaved", "kind", "first"),
    [
        ((2, 9), (1, 9), 2, (2, 1, 1), 128, 128, False, "RMSNorm", True),
        ((5, 2), (5, 1), 1, (18, 2, 2), 64, 64, False, None, False),
        ((3, 2), (3, 2), 2, (1, 1, 1), 80, 32, False, "LayerNorm", False),
        ((11,), (11,), 3, (2, 1, 1), 48, 16, True, "LayerNorm", True),
        ((3,), (3,), 1, (2, 1, 1), 256, 256, True, "L2", False),
        ((1, 4), None, 2, (2, 1, 1), 144, 0, False, "RMSNorm", False),
        ((3, 3), (3, 1), 2, (2, 1, 1), 13, 6, True, "LayerNorm", False),
        ((9,), (9,), 1, (2, 1, 1), 32, 32, False, "RMSNorm", True),
        ((1, 2), (1, 2), 1, (1, 1, 1), 576, 64, False, None, False),
    ],
)
def test_heads(on, tokens, angles, groups, members, size, turning, interleaved, kind, first):
    dtype = FP16 if size in (48, 80, 144) else FP32 if size == 32 else BF16
    vector = partial(random, size, dtype=FP32 if size == 80 else dtype, device=on)
    inputs = {
        "packed": random(*tokens, groups, sum(members), size, dtype=dtype, device=on, margin=8)
    }
    for name in "qk":
        inputs[f"{name}_weight"] = vector() if kind in ("RMSNorm", "LayerNorm") else None
        inputs[f"{name}_bias"] = vector() if kind == "LayerNorm" else None
    angles = angles and torch.randn(*angles, 1, turning) * torch.logspace(0, 8, turning)
    rotation = None if angles is None else Rotation(angles.to(on), None, interleaved)
    if size in (80, 256):
        rotation = Rotation.of_angles(rotation.table, interleaved)
    settings = 1e-2, kind == "LayerNorm", size == 48

    def ours(packed, q_weight, q_bias, k_weight, k_bias):
        norms = [
            kind and Norm(*each, *settings) for each in ((q_weight, q_bias), (k_weight, k_bias))
        ]
        q, k = (Part(members[n], norms[n], rotation, first) for n in range(2))
        return unpack_heads(packed, [q, k, Part(members[2])])

    def formula(packed, q_weight, q_bias, k_weight, k_bias):
        def treat(x, *parameters):
            x = norm_formula(x, *parameters, *settings) if kind and first else x
            x = x if angles is None else rotation_formula(x, angles, interleaved)
            return norm_formula(x, *parameters, *settings) if kind and not first else x

        q, k, v = (each.flatten(-3, -2) for each in packed.split(members, -2))
        return treat(q, q_weight, q_bias), treat(k, k_weight, k_bias), v

    elements = "any" if size > 256 else elements_of(dtype, size, turning, multiple=16)
    check(ours, formula, inputs, HEADS, elements)


def kept_by(seed, shape, rate, dtype, device):
    torch.manual_seed(seed)
    zeros = torch.zeros(shape, dtype=dtype, device=device)
    return bias_dropout_add(zeros + 1, None, zeros, rate).cpu() != 0


@pytest.mark.parametrize(
    ("shape", "dtype", "bias", "rate"),
    [
        ((67, 8), BF16, BF16, 0.25),
        ((3, 2, 264), FP16, None, 0.5),
        ((5, 16), BF16, FP32, 0.0),
        ((3, 131), FP32, FP32, 0.5),
    ],
)
def test_bias_dropout_add(on, shape, dtype, bias, rate):
    inputs = {
        "x": random(*shape, dtype=dtype, device=on, margin=8),
        "bias": bias and random(shape[-1], dtype=bias, device=on),
        "residual": random(*shape, dtype=dtype, device=on, margin=16),
    }
    kept = kept_by(5, shape, rate, dtype, on)

    def ours(**inputs):
        torch.manual_seed(5)
        return bias_dropout_add(**inputs, rate=rate)

    def formula(x, bias, residual):
        return residual + (x if bias is None else x + bias) * kept / (1 - rate)

    check(ours, formula, inputs, ["dropout_add"], elements_of(dtype, shape[-1]))


def test_dropout_draws_independently_at_its_rate(on):
    with launches() as names:
        first, second = (kept_by(seed, (72, 264), 0.3, BF16, on).double() for seed in (1, 2))
        assert not kept_by(1, (2, 8), 1.0, BF16, on).any()
    assert names == ["dropout_add"] * 3
    noise = 4.5 / first.numel() ** 0.5
    assert abs(first.mean() - 0.7) < noise * 0.21**0.5
    shifted = [first.roll(step, 1) for step in (1, 2, 4, 8, 256)]
    for other in (second, *shifted, *(first.roll(step, 0) for step in (1, 4, 64))):
        assert abs(((first - 0.7) * (other - 0.7)).mean()) < noise * 0.21
