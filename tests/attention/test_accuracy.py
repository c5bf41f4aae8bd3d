"""Each feature on each backend, against the float64 judge."""

import itertools

import pytest
import torch
from judge import Case, check, make_inputs, run

DTYPES = [torch.float16, torch.bfloat16, torch.float32]
PACKINGS = ["3hd", "h3d", "2hd", "h2d", "separate"]
PADDING_TYPES = ["padding", "padding_causal", "padding_causal_bottom_right"]
MASK_TYPES = ["no_mask", "causal", "causal_bottom_right", *PADDING_TYPES]
PAIR_SHAPES = ["".join(axes) for axes in itertools.product("b1", "h1", "q1", "k1")]
PACKED = Case(format="thd", mask_type="padding_causal", batch=4)


@pytest.mark.parametrize("sharpness", [1, 4])
@pytest.mark.parametrize("mask_type", ["no_mask", "causal"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dtypes(target, dtype, mask_type, sharpness):
    check(Case(dtype=dtype, mask_type=mask_type, sharpness=sharpness, queries=200), target)


@pytest.mark.parametrize("mask_type", ["no_mask", "causal"])
@pytest.mark.parametrize("head_dims", [(64, 64), (128, 128), (192, 128), (256, 256)], ids=str)
@pytest.mark.parametrize("dtype, length", [(torch.bfloat16, 512), (torch.float16, 421)], ids=str)
def test_common_training_shapes(fused_target, dtype, length, head_dims, mask_type):
    case = Case(dtype=dtype, mask_type=mask_type, batch=1, heads=2, kv_heads=1, queries=length)
    check(case.but(head_dim=head_dims[0], head_dim_v=head_dims[1], sharpness=2), fused_target)


@pytest.mark.parametrize("layout", PACKINGS)
@pytest.mark.parametrize("tensor_format", ["sbhd", "bshd"])
def test_dense_layouts(target, tensor_format, layout):
    check(Case(format=tensor_format, layout=layout, mask_type="causal"), target)


@pytest.mark.parametrize(
    "layout", ["joined_heads", "transposed", "sliced", "unaligned", "strided_channels", "mixed"]
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_other_strides(target, dtype, layout):
    check(Case(dtype=dtype, layout=layout, kv_heads=2), target)


def test_heads_before_rows(target):
    check(Case(format="bhsd", kv_heads=2, keys=130), target)


@pytest.mark.parametrize("gaps", [False, True], ids=["tight", "gaps"])
@pytest.mark.parametrize("layout", PACKINGS)
def test_packed_layouts(target, layout, gaps):
    check(PACKED.but(layout=layout, lengths_q=(130, 0, 1, 67), gaps=gaps, spare_rows=3), target)


@pytest.mark.parametrize("gives_max_seqlen", [True, False])
@pytest.mark.parametrize("mask_type", PADDING_TYPES)
def test_packed_cross_attention(target, mask_type, gives_max_seqlen):
    case = PACKED.but(lengths_q=(70, 0, 9, 140), lengths_kv=(150, 20, 0, 33), kv_heads=1)
    check(case.but(mask_type=mask_type, gaps=True, gives_max_seqlen=gives_max_seqlen), target)


@pytest.mark.parametrize("queries, keys", [(150, None), (45, 190), (190, 45), (1, 300)])
@pytest.mark.parametrize("mask_type", MASK_TYPES)
def test_mask_types(target, mask_type, queries, keys):
    check(Case(mask_type=mask_type, queries=queries, keys=keys, batch=3, heads=2), target)


@pytest.mark.parametrize("keys", [None, 170])
@pytest.mark.parametrize("padding", ["right", "left", "holes"])
@pytest.mark.parametrize("mask_type", PADDING_TYPES)
def test_padding_masks(target, mask_type, padding, keys):
    case = Case(mask_type=mask_type, padding=padding, batch=4, heads=2, queries=140, keys=keys)
    check(case.but(lengths_q=(140, 0, 71, 3), lengths_kv=keys and (9, 50, 0, 170)), target)


@pytest.mark.parametrize("padding", ["left", "holes"])
def test_distances_count_holes_from_the_first_token(target, padding):
    case = Case(mask_type="padding", padding=padding, keys=120, window=(9, 4), bias_type="alibi")
    check(case, target)


@pytest.mark.parametrize("queries, keys", [(260, None), (100, 230), (230, 100)])
@pytest.mark.parametrize("mask_type", MASK_TYPES)
def test_windows(target, mask_type, queries, keys):
    window = (70, 0) if "causal" in mask_type else (20, 45)
    check(Case(mask_type=mask_type, window=window, queries=queries, keys=keys, heads=2), target)


@pytest.mark.parametrize("bottom_right", [True, False])
def test_chosen_diagonal(target, bottom_right):
    case = Case(window=(5, 9), keys=150, bias_type="alibi", bottom_right_diagonal=bottom_right)
    check(case, target)


def test_window_wider_than_any_sequence(target):
    check(Case(window=(2**62, 2**62), keys=40), target)


@pytest.mark.parametrize("heads, kv_heads", [(4, 1), (6, 2), (7, 7), (16, 2)])
def test_grouped_heads(target, heads, kv_heads):
    check(Case(heads=heads, kv_heads=kv_heads, mask_type="causal"), target)


@pytest.mark.parametrize(
    "head_dims",
    [(1, 1), (7, 3), (16, 16), (40, 72), (96, 96), (128, 64), (160, 160), (257, 8), (512, 512)],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_head_sizes(target, dtype, head_dims):
    case = Case(dtype=dtype, heads=2, mask_type="causal")
    check(case.but(head_dim=head_dims[0], head_dim_v=head_dims[1]), target)


@pytest.mark.parametrize("queries, keys", [(0, 5), (5, 0), (0, 0), (1, 1)])
@pytest.mark.parametrize("tensor_format", ["sbhd", "thd"])
def test_shortest_lengths(target, tensor_format, queries, keys):
    case = Case(format=tensor_format, queries=queries, keys=keys, mask_type="padding")
    case = case.but(bias_type="post_scale_bias", bias_shape="1h11", softmax_type="learnable")
    check(case.but(lse=True, max_logit=True), target)


@pytest.mark.parametrize("bias_shape", PAIR_SHAPES)
def test_bias_shapes(target, bias_shape):
    check(Case(bias_type="post_scale_bias", bias_shape=bias_shape, keys=140, kv_heads=2), target)


@pytest.mark.parametrize("bias_shape", ["11qk", "1hqk", "b1qk", "bhqk"])
@pytest.mark.parametrize("bias_type", ["pre_scale_bias", "post_scale_bias"])
@pytest.mark.parametrize(
    "case",
    [Case(mask_type="padding_causal", padding="left", batch=3), PACKED.but(keys=70, gaps=True)],
    ids=["padded", "packed"],
)
def test_bias_with_ragged_lengths(target, case, bias_type, bias_shape):
    check(case.but(bias_type=bias_type, bias_shape=bias_shape), target)


@pytest.mark.parametrize("bias_type", ["pre_scale_bias", "post_scale_bias"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_lowest_bias_hides_its_key(target, dtype, bias_type):
    check(Case(dtype=dtype, bias_type=bias_type, bias_hides=True, softcap=5, lse=True), target)


@pytest.mark.parametrize("mask_shape", ["bhqk", "b1qk", "11qk", "b11k", "1hq1"])
@pytest.mark.parametrize("tensor_format", ["bshd", "thd"])
def test_arbitrary_masks(target, tensor_format, mask_shape):
    check(
        Case(format=tensor_format, mask_type="arbitrary", mask_shape=mask_shape, keys=140), target
    )


@pytest.mark.parametrize("mask_type", ["no_mask", "causal"])
def test_mask_applies_on_top_of_any_mask_type(target, mask_type):
    check(Case(mask_type=mask_type, mask_shape="b1qk"), target)


def test_lengths_apply_on_top_of_any_mask_type(target):
    check(Case(mask_type="causal", padding="cu_seqlens", lengths_q=(83, 20)), target)


def test_key_major_bias_and_mask(target):
    case = Case(mask_type="arbitrary", bias_type="post_scale_bias", keys=50, transposed_pairs=True)
    check(case, target)


@pytest.mark.parametrize("slopes", [None, "h", "bh"])
@pytest.mark.parametrize("mask_type", ["no_mask", "causal", "padding_causal_bottom_right"])
def test_alibi(target, mask_type, slopes):
    case = Case(bias_type="alibi", slopes=slopes, mask_type=mask_type, heads=6, keys=150)
    check(case.but(dtype=torch.float32), target)
    check(case, target)


@pytest.mark.parametrize("scale", [1.0, 0.01, 0.0, -0.2])
def test_scales(target, scale):
    check(Case(scale=scale, mask_type="causal", head_dim=32), target)


@pytest.mark.parametrize("softcap", [1.0, 50.0, 1e6])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_softcap(target, dtype, softcap):
    check(Case(dtype=dtype, softcap=softcap, sharpness=4, mask_type="causal"), target)


@pytest.mark.parametrize("softmax_type", ["vanilla", "off-by-one", "learnable"])
@pytest.mark.parametrize(
    "case",
    [
        Case(mask_type="causal", window=(16, 0)),
        Case(mask_type="padding_causal_bottom_right", padding="holes", keys=30, format="sbhd"),
        PACKED.but(lengths_q=(70, 5, 0, 9), lengths_kv=(70, 0, 4, 2), gaps=True, spare_rows=2),
    ],
    ids=["window", "padded", "packed"],
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_sinks_log_sum_exp_and_max_logit(target, dtype, case, softmax_type):
    check(case.but(dtype=dtype, softmax_type=softmax_type, lse=True, max_logit=True), target)


@pytest.mark.parametrize(
    "case",
    [
        Case(mask_type="causal", queries=150, dropout=0.1),
        Case(mask_type="causal", queries=300, heads=2, kv_heads=1, head_dim=128, dropout=0.25),
        Case(mask_type="padding", padding="left", keys=170, dropout=0.5, dtype=torch.float32),
        PACKED.but(gaps=True, keys=140, dropout=0.3, dtype=torch.float16),
        PACKED.but(gives_max_seqlen=False, dropout=0.3),
        Case(dropout=0.3, bias_type="post_scale_bias", softmax_type="learnable", lse=True),
        Case(dropout=1.0),
    ],
    ids=["causal", "grouped", "padded", "packed", "packed-no-max", "bias-sinks", "everything"],
)
def test_dropout_follows_its_mask(fused_target, case):
    check(case, fused_target)


@pytest.mark.parametrize("case", [Case(keys=1), Case(window=(0, 0), lse=True)], ids=repr)
def test_dropout_on_rows_with_a_single_key(fused_target, case):
    check(case.but(dropout=0.1, sharpness=4), fused_target)


def test_bias_that_softmax_cancels_has_a_zero_gradient(fused_target):
    case = Case(queries=300, bias_type="post_scale_bias", bias_shape="b111", dropout=0.5)
    inputs = make_inputs(case, fused_target.device)
    check(case, fused_target, inputs)
    assert not run(inputs, fused_target.backend)["dbias"].any()


@pytest.mark.parametrize(
    "gradients",
    [
        names
        for count in range(6)
        for names in itertools.combinations(("q", "k", "v", "bias", "sinks"), count)
    ],
    ids="+".join,
)
def test_gradient_subsets(fused_target, gradients):
    case = Case(layout="3hd", queries=40, bias_type="post_scale_bias", softmax_type="learnable")
    check(case.but(gradients=gradients), fused_target)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_all_features_together(fused_target, dtype, deterministic):
    case = PACKED.but(dtype=dtype, heads=6, kv_heads=2, keys=150, head_dim=48, head_dim_v=80)
    case = case.but(mask_type="padding_causal_bottom_right", window=(60, 0), mask_shape="b1qk")
    case = case.but(bias_type="pre_scale_bias", softcap=8, softmax_type="learnable", dropout=0.2)
    check(case.but(gaps=True, lse=True, max_logit=True, deterministic=deterministic), fused_target)
