"""What is particular to the FP8 kernels of `ck-v3`, on the emulated Hopper and on a real one."""

import contextlib
import random

import emulation
import pytest
import torch
from fp8_judge import assert_within_bounds, check, errors_of, in_fp8, relative_error
from judge import Case, formula, make_inputs, run

import transformer_engine_rocm.pytorch as te
from transformer_engine_rocm.common.recipe import Format

pytestmark = [
    pytest.mark.filterwarnings("error:FP8 attention runs in 16 bits"),
    pytest.mark.parametrize(
        "fp8_target",
        [
            pytest.param(("ck-v3", "sm_90"), id="sm_90", marks=pytest.mark.emulated_hopper),
            pytest.param(("ck-v3", "cuda"), id="cuda", marks=pytest.mark.gpu),
        ],
        indirect=True,
    ),
]

BASE = Case(batch=1, heads=2, kv_heads=1, queries=139, mask_type="causal")


@pytest.mark.parametrize("dropout", [0, 0.1])
@pytest.mark.parametrize("d_out", ["e5m2", "e4m3"])
@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_every_image(fp8_target, head_dim, d_out, dropout):
    fp8_format = Format.HYBRID if d_out == "e5m2" else Format.E4M3
    _, kernels = check(BASE.but(head_dim=head_dim, dropout=dropout), fp8_target, fp8_format)
    features = "dropout" if dropout else "plain"
    assert kernels == [
        f"hopper_fp8_forward_{features}_e4m3_d{head_dim}",
        f"hopper_fp8_keys_{features}_{d_out}_d{head_dim}",
    ]


@pytest.mark.parametrize("gradient", ["q", "k", "v"])
@pytest.mark.parametrize("head_dim", [128, 256])
def test_one_gradient_alone(fp8_target, head_dim, gradient):
    check(BASE.but(head_dim=head_dim, queries=70, gradients=(gradient,)), fp8_target)


def draw_case(draw):
    longest = draw.choice([40, 150, 300])
    case = Case(
        dtype=draw.choice([torch.bfloat16, torch.float16]),
        format=draw.choice(["bshd", "sbhd", "bhsd", "thd"]),
        batch=draw.randint(1, 3),
        heads=2,
        kv_heads=draw.choice([1, 2]),
        queries=draw.randint(30, longest),
        keys=draw.randint(30, longest),
        head_dim=16 * draw.randint(2, 16),
        head_dim_v=draw.choice([None, 16 * draw.randint(2, 16)]),
        mask_type=draw.choice(["no_mask", "causal", "causal_bottom_right"]),
        softmax_type=draw.choice(["vanilla", "off-by-one"]),
        dropout=draw.choice([0, 0, 0.2]),
        lse=draw.random() < 0.3,
        max_logit=draw.random() < 0.3,
        seed=draw.randrange(1000),
    )
    if draw.random() < 0.4:
        right = draw.randint(8, 100) if case.mask_type == "no_mask" else 0
        case = case.but(window=(draw.randint(8, 200), right))
    if case.format == "thd" or draw.random() < 0.3:
        case = case.but(mask_type=f"padding_{case.mask_type}".removesuffix("_no_mask"))
        # One whole sequence, because the bounds are for sums over many elements.
        others = range(case.batch - 1)
        case = case.but(
            lengths_q=(
                *(draw.choice([0, 1, 64, case.queries // 2]) % case.queries for _ in others),
                case.queries,
            ),
            lengths_kv=(
                *(draw.choice([0, 1, 128, case.keys // 2]) % case.keys for _ in others),
                case.keys,
            ),
        )
    if case.format == "thd":
        case = case.but(gaps=draw.random() < 0.5, spare_rows=draw.choice([0, 3, 200]))
    return case


def test_random_calls(fp8_target, request):
    draw = random.Random(request.config.getoption("--draw-seed"))
    for _ in range(request.config.getoption("--draws") // 10):
        case = draw_case(draw)
        print(case)
        check(case, fp8_target)


def multiprocessors(target):
    if target.device == "cuda":
        return torch.cuda.get_device_properties().multi_processor_count
    return 3


@pytest.mark.parametrize("is_packed", [False, True], ids=["dense", "packed"])
@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_a_block_takes_more_tiles_than_its_queue_holds(fp8_target, head_dim, is_packed):
    heads = 3 * multiprocessors(fp8_target)
    case = BASE.but(batch=3, heads=heads, kv_heads=heads, queries=40, head_dim=head_dim)
    if is_packed:
        lengths = {"lengths_q": (40, 9, 25), "lengths_kv": (40, 9, 25)}
        case = case.but(format="thd", mask_type="padding_causal", **lengths)
    check(case, fp8_target)


def test_any_order_of_warps_gives_the_same_bits(fp8_target):
    """Each block has several tiles, and each ring of buffers goes round."""
    heads = multiprocessors(fp8_target) // 3
    case = BASE.but(head_dim=128, queries=400, keys=800, mask_type="causal_bottom_right")
    case = case.but(heads=heads, kv_heads=heads)
    inputs = make_inputs(case, fp8_target.device)
    orders = [contextlib.nullcontext()] * 3
    if fp8_target.device == "cpu":
        orders[1] = emulation.schedule(turn=emulation.UNTIL_BARRIER, reverse=True)
        orders[2] = emulation.schedule(turn=emulation.UNTIL_BARRIER, eager_lds_loads=True)
    results = []
    for order in orders:
        with order, in_fp8():
            results.append(run(inputs, "ck-v3"))
    torch.testing.assert_close(results, [results[0]] * 3, rtol=0, atol=0)


@pytest.mark.parametrize("scale", [1e-30, 0, 40.0, 1e9, -1e9])
def test_any_scale_on_operands_that_are_exact(fp8_target, scale):
    """Small integers survive the cast, so that even one-hot rows can be compared."""
    inputs = make_inputs(BASE.but(scale=scale, lse=True, gradients=("v",)), fp8_target.device)
    for name in "qk":
        inputs.tensors[name].detach().mul_(2).round_()
    assert_within_bounds(errors_of(inputs, "ck-v3")[0])


def test_scores_that_keep_rising(fp8_target):
    """The reference moves at some tiles and lags at others."""
    case = BASE.but(heads=1, queries=8, keys=1500, mask_type="no_mask", gradients=(), scale=1.0)
    inputs = make_inputs(case, fp8_target.device)
    q, k = inputs.tensors["q"], inputs.tensors["k"]
    q.zero_(), k.zero_()
    q[..., 0] = torch.tensor([0.25, 0.5, 1, 2, 4, 8, 16, -1])[:, None]
    k[0, :, 0, 0] = torch.arange(1500) // 128
    with in_fp8():
        out = run(inputs, "ck-v3")["out"]
    true = formula.evaluate(inputs, torch.float64)["out"]
    assert max(relative_error(out[:, row], true[:, row]) for row in range(8)) < 0.07


@pytest.mark.parametrize("level", [-3, -60, 200])
def test_rows_whose_scores_are_all_negative_or_all_large(fp8_target, level):
    """The quick search for a row's top score gives up on these, here in every other row."""
    case = BASE.but(heads=1, queries=40, keys=300, mask_type="no_mask", gradients=("v",), lse=True)
    inputs = make_inputs(case.but(scale=1 / 16), fp8_target.device)
    q, k = (inputs.tensors[name].detach().mul_(2).round_() for name in "qk")
    q[..., 0], k[..., 0] = 0, 64
    q[:, ::2, :, 0] = torch.tensor(level).to(torch.float8_e4m3fn).float()
    assert_within_bounds(errors_of(inputs, "ck-v3")[0])


@pytest.mark.parametrize("queries", [20, 1], ids=["training", "decoding"])
def test_they_are_the_default_whatever_the_table_says_of_16_bits(fp8_target, queries):
    x = torch.ones(300, 1, 1, 64, dtype=torch.bfloat16, device=fp8_target.device).requires_grad_()
    with te.record_attention() as calls, in_fp8():
        te.attention(x[:queries], x, x, attn_mask_type="no_mask").sum().backward()
    assert [call.kernel for call in calls] == [
        "hopper_fp8_forward_plain_e4m3_d64",
        "hopper_fp8_keys_plain_e5m2_d64",
    ]
