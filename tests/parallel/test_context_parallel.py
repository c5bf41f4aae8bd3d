"""Context-parallel attention against the float64 formula on the whole batch."""

import functools
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from groups import MODES, assert_fused, context_group, grid
from judge import Case, assert_digits_are_kept, assert_result, make_inputs, unwritten_is_nan
from ranks import on_devices

import transformer_engine_rocm.pytorch as te
from transformer_engine_rocm.pytorch.distributed import gather_sequence, shard_sequence

pytestmark = pytest.mark.xdist_group("ranks")

BASE = Case(heads=12, queries=96, head_dim=64, mask_type="causal")
PACKED = BASE.but(format="thd", mask_type="padding_causal", batch=5, lengths_q=(96, 7, 0, 48, 61))
FP32 = {"dtype": torch.float32, "head_dim": 16}
CASES = {
    "causal": BASE,
    "no mask, sbhd, fp16": BASE.but(mask_type="no_mask", format="sbhd", dtype=torch.float16),
    "grouped, softcap, sharp": BASE.but(heads=24, kv_heads=12, softcap=8.0, sharpness=4.0),
    "narrow window, sinks": BASE.but(window=(5, 0), softmax_type="learnable", format="sbhd"),
    "wide window": BASE.but(window=(50, 0), head_dim_v=24, **FP32),
    "two-sided window": BASE.but(mask_type="no_mask", window=(13, 31), max_logit=True),
    "padded": BASE.but(mask_type="padding_causal", lengths_q=(90, 11), softmax_type="off-by-one"),
    "packed": PACKED.but(softmax_type="learnable", spare_rows=24),
    "packed window": PACKED.but(window=(20, 0), softcap=5.0),
    "packed two-sided": PACKED.but(mask_type="padding", window=(3, 26), max_logit=True, **FP32),
    "cross": BASE.but(mask_type="no_mask", keys=48, gradients=("q",), **FP32),
    "packed cross": PACKED.but(mask_type="padding", lengths_kv=(3, 50, 24, 0, 72), **FP32),
}


def padded_inputs(case, device):
    """A packed sequence's slot is a multiple of 24 rows, which 2, 3 and 4 ranks can split."""
    if case.format != "thd":
        return make_inputs(case, device)
    return make_inputs(case.but(slot_multiple=24), device)


def attend(inputs, mode, group, *, checkpointed=False):
    """Runs this rank's share, and returns the whole batch's results."""
    case, arguments = inputs.case, inputs.length_arguments
    axis = 1 if case.format == "bshd" else 0
    q_side, kv_side = (
        {"dim": axis, "cu_seqlens_padded": arguments.get(f"cu_seqlens_{side}_padded")}
        for side in ("q", "kv")
    )
    sides = {"q": q_side, "k": kv_side, "v": kv_side}
    module = te.DotProductAttention(
        case.heads,
        (case.head_dim, case.head_dim_v or case.head_dim),
        case.kv_heads,
        case.dropout,
        case.format,
        case.mask_type,
        case.window,
        cp_group=group,
        cp_comm_type=mode,
        softmax_scale=case.scale,
        softmax_type=case.softmax_type,
        return_max_logit=case.max_logit,
        softcap=case.softcap,
    )
    if "sinks" in inputs.tensors:
        module.softmax_offset = torch.nn.Parameter(inputs.tensors["sinks"].detach())
    shares = {
        name: shard_sequence(inputs.tensors[name].detach(), group, **side).requires_grad_(
            name in case.gradients
        )
        for name, side in sides.items()
    }
    d_out = shard_sequence(inputs.d_out, group, **q_side)
    bias, mask = (
        shard_sequence(pairs, group, 2) if pairs is not None and pairs.shape[2] > 1 else pairs
        for pairs in (inputs.tensors.get("bias"), inputs.mask)
    )
    with te.record_attention() as calls, unwritten_is_nan():
        returned = module(
            *shares.values(),
            attention_mask=mask,
            core_attention_bias=bias,
            core_attention_bias_type=case.bias_type,
            alibi_slopes=inputs.slopes,
            checkpoint_core_attention=checkpointed,
            **arguments,
        )
        out, *maxima = returned if case.max_logit else (returned,)
        assert out.is_contiguous()
        out.backward(d_out.flatten(-2))

    results = {"out": gather_sequence(out.detach().view(d_out.shape), group, **q_side)}
    for name, share in shares.items():
        if share.requires_grad:
            results[f"d{name}"] = gather_sequence(share.grad, group, **sides[name])
    for name, leaf in (("dsinks", module.softmax_offset), ("dbias", inputs.tensors.get("bias"))):
        if leaf is not None:
            results[name] = leaf.grad
            dist.all_reduce(leaf.grad)
    return results | dict(zip(["max_logit"], maxima, strict=False)), calls


def judge(cases, mode, device):
    """Each rank judges some of the cases, all of which every rank has the results of."""
    every_call = []
    for number, case in enumerate(cases):
        inputs = padded_inputs(case, device)
        results, calls = attend(inputs, mode, context_group(mode))
        every_call += calls
        if number % dist.get_world_size() == dist.get_rank():
            assert_result(inputs, results, context=mode)
    assert_fused(every_call, device)
    return {(call.direction, call.backend) for call in every_call}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("size", "device"), on_devices((2,), (3,), (4,)))
def test_matches_one_device(ranks, size, mode, device):
    for ran in ranks(size).run(judge, list(CASES.values()), mode, device):
        if device == "cuda" and torch.cuda.get_device_capability() == (9, 0):
            assert {backend for _, backend in ran} == {"ck-v3", "aotriton"}


def drawn_case(rng):
    tensor_format = rng.choice(["bshd", "sbhd", "thd"])
    is_padded = tensor_format == "thd" or rng.random() < 0.4
    is_causal = rng.random() < 0.5
    window = (rng.choice([0, 1, 6, 12, 25, 200]), 0 if is_causal else rng.choice([0, 2, 6, 13, 99]))
    names = ["padding"] * is_padded + ["causal"] * is_causal
    return Case(
        dtype=torch.float32,
        format=tensor_format,
        batch=rng.randint(1, 4),
        heads=2,
        queries=rng.choice([24, 48]),
        head_dim=4,
        mask_type="_".join(names) or "no_mask",
        window=window if rng.random() < 0.85 else None,
        softmax_type=rng.choice(["vanilla", "learnable"]),
        seed=rng.getrandbits(30),
    )


@pytest.mark.parametrize(
    ("size", "mode"), [(3, "p2p"), (4, "p2p"), (3, "all_gather"), (4, "a2a+p2p")]
)
def test_drawn_windows_and_lengths(ranks, size, mode):
    rng = random.Random(f"{size}{mode}")
    ranks(size).run(judge, [drawn_case(rng) for _ in range(24)], mode, "cpu")


@pytest.mark.parametrize(
    ("mode", "case"),
    [
        ("p2p", BASE.but(heads=6, kv_heads=1)),
        ("all_gather", BASE.but(heads=6, kv_heads=1, mask_type="causal_bottom_right")),
        ("a2a", BASE.but(bias_type="alibi")),
        ("a2a", PACKED.but(bias_type="alibi", slopes="bh")),
        ("a2a", BASE.but(mask_type="causal_bottom_right", keys=120, window=(30, 0))),
        ("p2p", BASE.but(queries=0)),
        ("p2p", BASE.but(bias_type="post_scale_bias", bias_hides=True, window=(40, 0))),
        ("p2p", BASE.but(bias_type="pre_scale_bias", bias_shape="b11k", mask_shape="b1qk")),
        ("all_gather", BASE.but(bias_type="post_scale_bias", mask_type="padding_causal")),
        ("all_gather", BASE.but(mask_type="arbitrary", mask_shape="1h1k", keys=48)),
    ],
    ids=str,
)
def test_what_only_some_modes_take(ranks, mode, case, device):
    ranks(4).run(judge, [BASE.but(heads=4), case], mode, device)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_few_sharp_rows_get_the_outputs_residual(ranks, dtype):
    sharp = Case(dtype, batch=1, heads=1, queries=8, window=(0, 1), sharpness=16)
    ranks(2).run(judge, [sharp.but(seed=seed) for seed in range(40)], "p2p", "cpu")


def test_a_dominant_key_with_the_others_on_another_rank(ranks):
    case = Case(torch.float32, batch=1, heads=1, queries=16, first_key_lead=9)
    ranks(2).run(judge, [case], "p2p", "cpu")


def judge_saturated(cases, mode, device):
    for number, case in enumerate(cases):
        inputs = padded_inputs(case, device)
        if not case.first_key_lead:  # Each query picks out another key.
            q, k = (inputs.tensors[name].detach() for name in ("q", "k"))
            k *= 8 / k.norm(dim=-1, keepdim=True)
            q.copy_(2.5 * k[:, torch.arange(case.queries) * 7 % case.queries])
        results, calls = attend(inputs, mode, context_group(mode))
        assert_fused(calls, device)
        if number % dist.get_world_size() == dist.get_rank():
            assert_result(inputs, results, context=mode)
            assert_digits_are_kept(inputs, results)


@pytest.mark.parametrize("mode", ["p2p", "all_gather", "a2a+p2p"])
def test_saturated_rows_keep_their_digits(ranks, mode, device):
    led = BASE.but(heads=2, queries=48, first_key_lead=24, sharpness=2)
    scattered = Case(batch=1, heads=2, queries=48)
    kinds = [led, led.but(softmax_type="learnable", format="sbhd"), scattered]
    kinds += [led.but(format="thd", mask_type="padding", softmax_type="off-by-one", batch=3)]
    kinds += [led.but(bias_type="post_scale_bias")] * (mode != "a2a+p2p")
    dtypes = (torch.float16, torch.bfloat16, torch.float32)
    cases = [kind.but(dtype=dtype, seed=n) for kind in kinds for n, dtype in enumerate(dtypes * 2)]
    ranks(4).run(judge_saturated, cases, mode, device)


def weigh_huge_scores(device):
    inputs = make_inputs(BASE.but(heads=2, **FP32), device)
    with torch.no_grad():
        inputs.tensors["q"].zero_()[..., 0] = -(2.0**16)
        inputs.tensors["k"][..., 0] = 2.0**16
    results, _ = attend(inputs, "p2p", dist.group.WORLD)
    assert_result(inputs, {name: results[name] for name in ("out", "dv")})


def test_equal_huge_scores_weigh_equally_across_ranks(ranks, device):
    ranks(4).run(weigh_huge_scores, device)


def judge_dropout(case, mode, device):
    """V is the identity in a first pass, whose output then shows which weights were kept."""
    group, length = context_group(mode), case.queries
    probe, inputs = (padded_inputs(case, device) for _ in range(2))
    with torch.no_grad():
        probe.tensors["q"].zero_()
        probe.tensors["v"].view(case.batch, length, -1, length)[:] = torch.eye(length)[:, None]

    def kept(results):
        return results["out"].view(case.batch, length, -1, length).transpose(1, 2) != 0

    torch.manual_seed(5)
    keep = kept(attend(probe, mode, group)[0])
    assert not torch.equal(keep, kept(attend(probe, mode, group)[0]))
    for checkpointed in (False, True):
        torch.manual_seed(5)
        results, calls = attend(inputs, mode, group, checkpointed=checkpointed)
        assert_fused(calls, device)
        if dist.get_rank() == checkpointed:
            assert_result(inputs, results, keep, context=mode)

    if case.mask_type == "no_mask":
        assert keep.float().mean().item() == pytest.approx(1 - case.dropout, abs=0.01)
        chunk = length // (2 * dist.get_world_size())
        tiles = keep.unfold(2, chunk, chunk).unfold(3, chunk, chunk).reshape(-1, chunk * chunk)
        assert len(tiles.unique(dim=0)) == len(tiles)
    return torch.rand(1).item()


@pytest.mark.parametrize("mode", MODES)
def test_dropout_differs_everywhere_and_repeats_in_the_backward(ranks, mode, device):
    case = Case(heads=4, queries=64, head_dim=64, dropout=0.25)
    window = case.but(format="thd", mask_type="padding_causal", window=(20, 0), lengths_q=(72, 72))
    for each in (case, window.but(queries=72, head_dim=72)):
        next_draws = ranks(4).run(judge_dropout, each, mode, device)
        assert len(set(next_draws)) == 1, "the ranks' default generators must stay in step"


def explain_with_a_bias():
    x, bias = torch.ones(4, 1, 2, 8), torch.ones(1, 2, 4, 8)
    module = te.DotProductAttention(2, 8, cp_group=dist.group.WORLD)
    options = {"core_attention_bias_type": "post_scale_bias", "core_attention_bias": bias}
    return module.explain(x, x, x, **options).forward


def test_explain_takes_a_ranks_arguments(ranks):
    assert ranks(2).run(explain_with_a_bias) == ["ck-v2"] * 2


def use_meshes():
    inputs, mesh = make_inputs(BASE.but(heads=2, **FP32), "cpu"), grid(2)
    assert_result(inputs, attend(inputs, "a2a+p2p", mesh)[0])
    for mode in ("p2p", "all_gather", "a2a"):  # Ranks 0 and 2 beside ranks 1 and 3
        assert_result(inputs, attend(inputs, mode, mesh["outer"])[0])
    return shard_sequence(torch.arange(16), mesh).tolist()


def test_meshes_and_subgroups(ranks):
    shares = [[0, 1, 14, 15], [2, 3, 12, 13], [4, 5, 10, 11], [6, 7, 8, 9]]
    assert ranks(4).run(use_meshes) == shares


def split_and_join():
    offsets = torch.tensor([0, 4, 4, 12], dtype=torch.int32)
    whole = torch.arange(14.0, requires_grad=True)
    share = shard_sequence(whole, dist.group.WORLD, -1, cu_seqlens_padded=offsets)
    joined = gather_sequence(share, dist.group.WORLD, cu_seqlens_padded=offsets)
    assert torch.equal(joined, whole)
    joined.sum().backward()
    assert whole.grad.nonzero().flatten().tolist() == share.tolist()
    return share.tolist()


def test_a_packed_batch_is_split_sequence_by_sequence(ranks):
    assert ranks(2).run(split_and_join) == [[0, 3, 4, 5, 10, 11, 13], [1, 2, 6, 7, 8, 9, 12]]


def trace_ring(window):
    """The order in which this rank starts transfers, runs kernels and waits, in a forward."""
    events, start = [], dist.batch_isend_irecv

    def noting_start(operations):
        events.append(("start", len(calls), operations[0].peer))
        works = start(operations)
        return [mock.Mock(wait=functools.partial(noting_wait, works))]

    def noting_wait(works):
        events.append(("wait", len(calls)))
        for work in works:
            work.wait()

    x = torch.randn(16, 1, 2, 8)
    module = te.DotProductAttention(2, 8, window_size=window, cp_group=dist.group.WORLD)
    with te.record_attention() as calls, mock.patch.object(dist, "batch_isend_irecv", noting_start):
        module(x, x, x)
    return events


def test_the_ring_computes_during_transfers_to_its_neighbour(ranks):
    for rank, events in enumerate(ranks(4).run(trace_ring, None)):
        steps = [[("start", n, (rank + 1) % 4), ("wait", n + 1)] for n in range(3)]
        assert events == [event for step in steps for event in step]


@pytest.mark.parametrize(("window", "hops"), [(0, []), (8, [1, 2]), (9, [1, 1, 1])])
def test_the_ring_skips_ranks_outside_the_window(ranks, window, hops):
    events = ranks(4).run(trace_ring, (window, 0))[0]
    assert [event[2] for event in events if event[0] == "start"] == hops
