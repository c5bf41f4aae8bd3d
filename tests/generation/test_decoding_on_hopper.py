"""What is particular to the decoding kernels of `ck-v3`, on the emulated Hopper and a real one."""

import random
from unittest import mock

import emulation
import pytest
import torch
from decoding_cases import (
    FEATURES,
    SMALL,
    STEP,
    WHOLE,
    every_store,
    paging,
)
from judge import Target, check, make_inputs, paged, run

import transformer_engine_rocm.pytorch as te
from transformer_engine_rocm._attention.fused import launch

PROMPT = SMALL.but(queries=140, keys=410, lengths_q=(140, 9), lengths_kv=(410, 9))
WIDE = SMALL.but(heads=10, queries=8, lengths_q=(8, 5))


def check_decoding(case, target):
    forward, *_ = check(case, target)
    assert forward.kernel.startswith("hopper_decode_sweep")
    return forward.kernel


def crowd(batch, keys, seed=0):
    """Sequences of all lengths, many of them without queries or without keys."""
    draw = random.Random(seed)
    return STEP.but(
        batch=batch,
        heads=2,
        kv_heads=1,
        keys=keys,
        lengths_q=tuple(draw.randint(0, 3) for _ in range(batch)),
        lengths_kv=(keys, *(draw.choice([0, 9, draw.randint(1, keys)]) for _ in range(batch - 1))),
    )


@pytest.mark.parametrize("case", [SMALL, WIDE], ids=["alternate keys", "divide rows"])
@pytest.mark.parametrize(
    ("qk", "v", "sizes"),
    [(64, 64, "d64"), (104, 128, "d128"), (192, 128, "d192v128"), (256, 248, "d256")],
)
@pytest.mark.parametrize(("dtype", "name"), [(torch.bfloat16, "bf16"), (torch.float16, "fp16")])
def test_each_image(hopper_target, dtype, name, qk, v, sizes, case):
    kernel = check_decoding(case.but(dtype=dtype, head_dim=qk, head_dim_v=v), hopper_target)
    assert kernel == f"hopper_decode_sweep_any_{name}_{sizes}"


@every_store
@pytest.mark.parametrize("name", FEATURES)
def test_features(hopper_target, name, page_size):
    with paging(page_size):
        check_decoding(FEATURES[name], hopper_target)


@pytest.mark.parametrize("page_size", [16, 96, 1000])
@pytest.mark.parametrize("head_dim", [128, 256])
def test_pages_of_any_multiple_of_eight(hopper_target, head_dim, page_size):
    with paged(page_size):
        check_decoding(WIDE.but(head_dim=head_dim, window=(200, 0)), hopper_target)


@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_many_rows_on_short_and_long_stretches(hopper_target, head_dim):
    case = WIDE.but(batch=5, keys=700, lengths_q=(8, 5, 0, 8, 1), lengths_kv=(700, 9, 70, 0, 129))
    check_decoding(case.but(head_dim=head_dim, sharpness=3, bias_type="alibi"), hopper_target)


@pytest.mark.parametrize("tensor_format", ["bshd", "thd"])
def test_teams_run_on_through_more_sequences_than_a_warp_has_lanes(hopper_target, tensor_format):
    case = crowd(70, 260).but(format=tensor_format, softmax_type="learnable")
    check_decoding(
        case.but(gaps=True, spare_rows=40) if tensor_format == "thd" else case, hopper_target
    )


def test_a_batch_without_any_key(hopper_target):
    check_decoding(STEP.but(lengths_kv=(0, 0, 0)), hopper_target)


@pytest.mark.parametrize(
    "case", [WHOLE.but(heads=2, kv_heads=1, keys=2400), WIDE.but(keys=2400, lengths_kv=(2400, 700))]
)
def test_a_backward_follows_keys_that_lap_the_buffers(hopper_target, case):
    check_decoding(case.but(head_dim=256, gradients=("q", "k", "v")), hopper_target)


def test_a_step_without_any_query_or_window(hopper_target):
    case = SMALL.but(format="thd", lengths_q=(0, 0), spare_rows=4, window=(0, 0))
    check_decoding(case, hopper_target)


def test_the_workspace_follows_the_query_rows_and_not_the_longest_step(hopper_target):
    case = STEP.but(
        format="thd",
        batch=200,
        queries=16,
        lengths_q=(16, *[1] * 199),
        lengths_kv=(410, *[1] * 199),
    )
    inputs = make_inputs(case, hopper_target.device)
    with mock.patch.object(
        launch, "allocate_workspace", wraps=launch.allocate_workspace
    ) as allocate:
        (call,) = check(case, hopper_target, inputs)
    (_, size), _ = allocate.call_args
    padded_sums = case.batch * case.queries * case.heads * case.head_dim * 4
    assert call.kernel.startswith("hopper_decode_sweep") and size < padded_sums


@pytest.mark.parametrize(
    ("case", "page_size", "name"),
    [
        (PROMPT, 16, "paged_bf16_d64"),
        (
            PROMPT.but(head_dim=128, window=(100, 0), softmax_type="learnable"),
            24,
            "paged_bf16_d128",
        ),
        (PROMPT.but(head_dim=256, softcap=5, dtype=torch.float16), 256, "paged_softcap_fp16_d256"),
    ],
)
def test_prompts_read_pages(hopper_target, case, page_size, name):
    with paged(page_size):
        assert check(case, hopper_target)[0].kernel == f"hopper_forward_{name}"


@pytest.mark.parametrize("case", [STEP, PROMPT], ids=["step", "prompt"])
def test_other_page_sizes_are_refused(hopper_target, case):
    inputs = make_inputs(case, hopper_target.device)
    with paged(20), pytest.raises(ValueError, match="in pages of a multiple of 8"):
        run(inputs, hopper_target.backend)


@pytest.mark.emulated_hopper
@pytest.mark.parametrize("case", [crowd(6, 1000), WIDE], ids=["alternate keys", "divide rows"])
@pytest.mark.parametrize("name", emulation.HARSH_SCHEDULES)
def test_any_order_of_warps_gives_the_same_bits(name, case):
    inputs = make_inputs(case.but(head_dim=256), "cpu")
    with paged(32):
        expected = run(inputs, "ck-v3")["out"]
        with emulation.schedule(**emulation.HARSH_SCHEDULES[name]):
            assert torch.equal(run(inputs, "ck-v3")["out"], expected)


@pytest.mark.gpu
@pytest.mark.parametrize("head_dim", [64, 128, 192, 256])
@pytest.mark.parametrize(
    "case",
    [
        WHOLE.but(queries=1, heads=8, kv_heads=1, keys=100_000),
        WHOLE.but(queries=16, heads=64, kv_heads=8, keys=9000, bias_type="alibi"),
        WHOLE.but(queries=2, heads=72, kv_heads=72, keys=3000),
        WHOLE.but(queries=16, heads=160, kv_heads=1, keys=3000),
        crowd(300, 2000).but(heads=16, kv_heads=4),
    ],
    ids=["a team a block", "wide", "teams in rounds", "many row tiles", "crowd"],
)
def test_a_full_gpu_is_right_and_repeats_a_thousand_times(case, head_dim):
    target = Target("ck-v3", "cuda").or_skip()
    if torch.version.hip:
        pytest.skip("needs a Hopper GPU")
    inputs = make_inputs(
        case.but(head_dim=head_dim, head_dim_v=128 if head_dim == 192 else None, lse=False), "cuda"
    )
    assert check(inputs.case, target, inputs)[0].kernel.startswith("hopper_decode_sweep")
    first = run(inputs, target.backend)["out"]
    differences = torch.zeros((), dtype=torch.int64, device="cuda")
    for _ in range(1000):
        differences += (te.attention(**inputs.arguments(), backend=target.backend) != first).sum()
    assert differences.item() == 0
