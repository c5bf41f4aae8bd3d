"""Seeded random calls: a fused backend serves each one, within the accuracy rule.

`--draws` and `--draw-seed` choose the calls. A failure prints its `Case`, ready to paste.
"""

import random

import torch
from judge import Case, Target, check

TRAINING_HEAD_DIMS = [(64, 64), (128, 128), (192, 128), (256, 256)]


def pytest_generate_tests(metafunc):
    if "draw" in metafunc.fixturenames:
        seed, count = metafunc.config.getoption("draw_seed"), metafunc.config.getoption("draws")
        metafunc.parametrize("draw", [f"{seed}.{number}" for number in range(count)])


def test_random_call(device, draw):
    case = draw_case(draw)
    general = Target.general(device)
    calls = check(case, Target(None, device))
    if any(call.backend != general.backend for call in calls):
        check(case, general)


def test_random_blocks(device, draw):
    case = draw_masked_case(draw)
    general = Target.general(device)
    calls = check(case, Target(None, device))
    if any(call.backend != general.backend for call in calls):
        check(case, general)


def test_unfused_takes_the_same_calls(device, request):
    seed = request.config.getoption("draw_seed")
    for number in range(40):
        draw = draw_masked_case if number % 3 == 0 else draw_case
        check(draw(f"{seed}.{number}").but(dropout=0.0), Target("unfused", device))


def draw_case(name):
    """Half are aligned calls with few features, as the fastest kernels want; half are anything.

    A tenth of each have a few queries on many keys, and a tenth the reverse.
    """
    rng = random.Random(name)
    is_tidy = rng.random() < 0.5
    case = _draw_tidy_shapes(rng) if is_tidy else _draw_any_shapes(rng)
    kind = random.Random(f"{name} decodes").random()
    if kind < 0.1:
        case = case.but(**_decoding_shapes(rng, case))
    elif kind < 0.2:
        case = case.but(**_cross_shapes(rng))
    case = case.but(seed=rng.getrandbits(32), sharpness=rng.choice([1, 1, 2, 4]))
    case = _draw_visibility(rng, case, is_tidy)
    for feature in FEATURES:
        if rng.random() < (0.07 if is_tidy else 0.3):
            case = case.but(**feature(rng, case))
    return case.but(layout=_draw_layout(rng, case, is_tidy))


def draw_masked_case(name):
    """Any of those calls, under a mask of random blocks in either form."""
    case, rng = draw_case(f"{name} masked"), random.Random(f"{name} blocks")
    sizes = [128, 128, 128, 256, 64, rng.randint(1, 200)]
    blocks = {"mask_blocks": (rng.choice(sizes), rng.choice(sizes))}
    return case.but(**_mask(rng, case), **blocks, as_block_mask=rng.random() < 0.5)


def _draw_tidy_shapes(rng):
    def length():
        return rng.choice([128 * rng.randint(1, 5), rng.randint(100, 640)])

    head_dim, head_dim_v = rng.choice(TRAINING_HEAD_DIMS)
    kv_heads = rng.randint(1, 2)
    return Case(
        dtype=rng.choice([torch.bfloat16, torch.bfloat16, torch.float16]),
        batch=rng.randint(1, 2),
        heads=kv_heads * rng.randint(1, 2),
        kv_heads=kv_heads,
        queries=length(),
        keys=length() if rng.random() < 0.3 else None,
        head_dim=head_dim,
        head_dim_v=head_dim_v,
    )


def _draw_any_shapes(rng):
    def length():
        near_tile = 16 * 2 ** rng.randint(0, 4) + rng.randint(-1, 1)
        return rng.choice([rng.randint(0, 8), near_tile, rng.randint(1, 100), rng.randint(1, 300)])

    def head_size():
        return rng.choice([rng.randint(1, 40), 8 * rng.randint(1, 32), rng.randint(1, 576), 64])

    head_dim, kv_heads = head_size(), rng.randint(1, 3)
    return Case(
        dtype=rng.choice([torch.bfloat16, torch.float16, torch.float32]),
        batch=rng.randint(1, 4),
        heads=kv_heads * rng.choice([1, 1, 2, 3]),
        kv_heads=kv_heads,
        queries=length(),
        keys=length() if rng.random() < 0.5 else None,
        head_dim=head_dim,
        head_dim_v=head_size() if rng.random() < 0.3 else head_dim,
        d_out_layout=rng.choice(["separate", "transposed", "unaligned", "strided_channels"]),
        transposed_pairs=rng.random() < 0.2,
    )


def _decoding_shapes(rng, case):
    return {
        "heads": case.kv_heads * rng.choice([1, 3, 4, 8, 11]),
        "queries": rng.choice([1, 16, rng.randint(1, 16)]),
        "keys": rng.randint(256, 1500),
    }


def _cross_shapes(rng):
    return {
        "batch": rng.randint(1, 2),
        "queries": rng.randint(1200, 2600),
        "keys": rng.choice([77, 128, rng.randint(1, 260)]),
        "head_dim": rng.choice([32, 64, 64, 80, 128]),
        "head_dim_v": None,
    }


def _draw_visibility(rng, case, is_tidy):
    tensor_format = rng.choice(["sbhd", "bshd", "bhsd", "thd"])
    mask_type = rng.choice(["no_mask", "causal", "causal", "causal_bottom_right"])
    case = case.but(format=tensor_format, mask_type=mask_type)
    if tensor_format != "thd" and rng.random() > (0.15 if is_tidy else 0.5):
        return case
    case = case.but(mask_type="padding" if mask_type == "no_mask" else f"padding_{mask_type}")
    if tensor_format != "thd":
        return case.but(padding=rng.choice(["cu_seqlens", "right", "left", "holes"]))
    return case.but(
        batch=case.batch + rng.randint(0, 2),
        gaps=rng.random() < 0.4,
        spare_rows=rng.choice([0, 0, 1, 150]),
        gives_max_seqlen=rng.random() < 0.8,
    )


def _draw_layout(rng, case, is_tidy):
    layouts = ["separate", "separate", "transposed", "sliced", "mixed"]
    if not is_tidy:
        layouts += ["unaligned", "strided_channels"]
    if case.head_dim == case.head_dim_v:
        layouts += ["2hd", "h2d"]
        if case.keys is None and case.format != "bhsd":
            layouts += ["joined_heads"]
        if case.keys is None and case.heads == case.kv_heads:
            layouts += ["3hd", "h3d"]
    return rng.choice(layouts)


def _pair_shape(rng):
    odds = {"b": 0.5, "h": 0.5, "q": 0.85, "k": 0.85}
    return "".join(axis if rng.random() < chance else "1" for axis, chance in odds.items())


def _window(rng, case):
    left, right = (rng.choice([0, 1, rng.randint(2, 64), rng.randint(64, 400)]) for _ in range(2))
    if "causal" in case.mask_type:
        return {"window": (left, 0)}
    return {"window": (left, right), "bottom_right_diagonal": rng.choice([None, True, False])}


def _bias(rng, case):
    return {
        "bias_type": rng.choice(["post_scale_bias", "post_scale_bias", "pre_scale_bias"]),
        "bias_shape": _pair_shape(rng),
        "bias_hides": rng.random() < 0.3,
    }


def _alibi(rng, case):
    if case.bias_type != "no_bias":
        return {}
    return {"bias_type": "alibi", "slopes": rng.choice([None, "h", "bh"])}


def _mask(rng, case):
    mask_type = "arbitrary" if case.mask_type in ("no_mask", "padding") else case.mask_type
    if case.padding is None:
        return {"mask_shape": _pair_shape(rng), "mask_type": mask_type}
    # The one attention_mask is then the arbitrary one, so padding must come as lengths.
    mask_type = mask_type.removeprefix("padding_")
    return {"mask_shape": _pair_shape(rng), "mask_type": mask_type, "padding": "cu_seqlens"}


def _gradient_subset(rng, case):
    return {"gradients": tuple(name for name in case.gradients if rng.random() < 0.5)}


FEATURES = [
    _window,
    _window,
    _bias,
    _alibi,
    _mask,
    _gradient_subset,
    lambda rng, case: {"scale": rng.choice([2, 0.3, 0, -1]) / case.head_dim**0.5},
    lambda rng, case: {"softcap": rng.choice([2.0, 30.0])},
    lambda rng, case: {"softmax_type": rng.choice(["off-by-one", "learnable", "learnable"])},
    lambda rng, case: {"dropout": rng.choice([0.1, 0.17, 0.5])},
    lambda rng, case: {"lse": True},
    lambda rng, case: {"max_logit": True},
    lambda rng, case: {"deterministic": True},
]
