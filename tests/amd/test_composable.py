"""ck-v2 on emulated AMD GPUs: Composable Kernel, with at least the `test` list of instances."""

import re
import subprocess

import emulation
import pytest
import torch
from judge import assert_served_result, make_inputs, run
from torch.utils.checkpoint import checkpoint
from vendor_harness import (
    BOTTOM_RIGHT,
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
    with_low_scores,
)

import transformer_engine_rocm.pytorch as te
from transformer_engine_rocm import _native

HALF = PLAIN.but(dtype=torch.float16, head_dim=64)
BIAS = CAUSAL.but(head_dim=64, bias_type="post_scale_bias", bias_shape="bhqk")
ALIBI = CAUSAL.but(head_dim=64, bias_type="alibi", heads=3, lse=True)
DROPOUT = CAUSAL.but(dropout=0.1)


@pytest.mark.parametrize(
    "case",
    [
        *SHARED_CASES,
        CAUSAL.but(queries=1, keys=200),
        CAUSAL.but(keys=400),
        CAUSAL.but(head_dim=72, layout="sliced"),
        CAUSAL.but(head_dim=96, layout="sliced", d_out_layout="sliced"),
        CAUSAL.but(head_dim=112, layout="sliced"),
        CAUSAL.but(head_dim=8, head_dim_v=96),
        CROSS_PACKED.but(head_dim=256, heads=2, kv_heads=1, gaps=True, layout="sliced"),
        *(CAUSAL.but(window=(left, 0), queries=300) for left in (0, 1, 140)),
        CAUSAL.but(window=(7, 0), keys=41, queries=300),
        BOTTOM_RIGHT.but(window=(20, 0), keys=500),
        PLAIN.but(window=(30, 50), keys=41, queries=300),
        PADDED.but(format="sbhd", window=(9, 0)),
        CROSS_PACKED.but(mask_type="padding_causal", gaps=True),
        CROSS_PACKED.but(window=(5, 11)),
        HALF,
        HALF.but(head_dim=40, keys=77, sharpness=4.0, heads=4, kv_heads=2),
        CROSS_PACKED.but(dtype=torch.float16, head_dim=64, gaps=True),
    ],
    ids=repr,
)
def test_both_passes(emulated_gpu, case):
    forward, backward = served(case, "ck-v2")
    assert forward.startswith("ck_fwd") and backward.startswith("ck_bwd")


@pytest.mark.parametrize("emulated_gpu", ["gfx950"], indirect=True)
@pytest.mark.parametrize(
    "case",
    [
        *(each.but(head_dim=64) for each in SHARED_CASES),
        CAUSAL.but(head_dim=40, layout="sliced", d_out_layout="sliced"),
        CAUSAL.but(head_dim=64, head_dim_v=24, layout="sliced"),
        *(CAUSAL.but(head_dim=64, window=(left, 0), queries=300) for left in (0, 140)),
        PLAIN.but(head_dim=64, window=(30, 50), keys=41, queries=300),
    ],
    ids=repr,
)
def test_pipelines_with_transposing_loads(emulated_gpu, case):
    """At size 64. The tests above and below run them at 128, and with each feature."""
    assert served(case, "ck-v2") == ["ck_fwd_hd64_bf16_mask", "ck_bwd_hd64_bf16_mask"]


@pytest.mark.emulated
def test_gfx950_has_transposing_loads_wherever_composable_kernel_does():
    has_them = re.compile(r"ck_bwd_hd(64|128)_.*|ck_fwd_hd(64|128)_..16(_mask)?")
    images = list((IMAGES / "gfx950").glob("ck_*"))
    assert images
    for image in images:
        listing = subprocess.check_output(["llvm-objdump-22", "-d", image], text=True)
        assert ("ds_read_b64_tr_b16" in listing) == bool(has_them.fullmatch(image.stem)), image.name


@pytest.mark.parametrize(
    ("case", "feature"),
    [
        (BIAS, "bias"),
        (BIAS.but(mask_type="no_mask", keys=67, bias_hides=True, lse=True), "bias"),
        (BIAS.but(mask_type="padding_causal", lengths_q=(150, 31), heads=4, kv_heads=2), "bias"),
        (BIAS.but(format="thd", mask_type="padding", lengths_q=(9, 140), gaps=True), "bias"),
        *((BIAS.but(bias_shape=each, gradients=()), "bias") for each in ("1hqk", "b11k", "11qk")),
        (ALIBI, "alibi"),
        (ALIBI.but(slopes="bh", mask_type="no_mask", keys=211), "alibi"),
        (ALIBI.but(slopes="h", mask_type="causal_bottom_right", keys=60), "alibi"),
        (ALIBI.but(keys=60), "alibi"),
        (CROSS_PACKED.but(head_dim=64, bias_type="alibi", window=(30, 4)), "alibi"),
        (DROPOUT, "dropout"),
        (PADDED.but(dropout=0.1, padding="left", softmax_type="learnable"), "dropout"),
        (DROPOUT.but(dropout=0.5, mask_type="no_mask", keys=300, lse=True), "dropout"),
        (DROPOUT.but(heads=4, kv_heads=2, window=(33, 0), queries=300), "dropout"),
        (DROPOUT.but(d_out_layout="unaligned", deterministic=True), "dropout"),
        (PACKED.but(dropout=0.25, gaps=True, lengths_q=(70, 0, 261, 30)), "dropout"),
    ],
    ids=repr,
)
def test_score_changes(emulated_gpu, case, feature):
    assert all(feature in kernel for kernel in served(case, "ck-v2"))


def case_for(facts):
    """A call that only an instance with those index fields, or a more general one, takes."""
    case = (BOTTOM_RIGHT if facts["masked"] == "1" else PLAIN).but(
        dtype={"bf16": torch.bfloat16, "fp16": torch.float16}[facts["dtype"]],
        head_dim=int(facts["head_dim"]),
        dropout=0.25 * int(facts["dropout"]),
        keys=290,
        kv_heads=1,
        lse=True,
    )
    if facts["bias"] in ("none", "alibi"):
        return case.but(bias_type=facts["bias"].replace("none", "no_bias"))
    gradients = ("q", "k", "v", "bias")[: 3 + (facts["bias"] == "dbias")]
    return case.but(bias_type="post_scale_bias", bias_shape="bhqk", gradients=gradients)


def test_every_instance_that_was_built(emulated_gpu):
    lines = (IMAGES / emulated_gpu / "index.txt").read_text().splitlines()
    records = [dict(field.split("=") for field in line.split()[1:]) for line in lines[1:]]
    ran = set()
    for facts in (each for each in records if each["symbol"] == "ck_bwd"):
        case = case_for(facts)
        ran |= set(served(case, "ck-v2"))
        served(case, "ck-v2", with_low_scores(case))
    for facts in (each for each in records if each.get("head_dim") == "192"):
        case = case_for(facts).but(head_dim_v=128, gradients=())
        ran |= set(served(case, "ck-v2", with_low_scores(case)))
    assert ran and ran == {path.stem for path in (IMAGES / emulated_gpu).glob("ck_*")}


def test_dropout_rescales_by_the_rate_that_it_applies(emulated_gpu):
    keep = te.dropout_mask(torch.tensor([5, 7]), (2, 2, 512, 512), 0.1, backend="ck-v2")
    assert keep.float().mean() == pytest.approx(230 / 256, abs=1e-3)
    assert len({tuple(head.flatten().tolist()) for head in keep.flatten(0, 1)}) == 4


def test_only_ck_v2_follows_its_dropout(emulated_gpu, monkeypatch):
    inputs = make_inputs(DROPOUT, "cpu")
    explanation = explain(inputs)
    assert explanation.forward == explanation.backward == "ck-v2"
    assert "dropout mask" in reasons(explanation, "aotriton", "backward")
    out = te.attention(**inputs.arguments())
    monkeypatch.setenv("NVTE_FUSED_ATTN_CK", "0")
    with pytest.raises(ValueError, match="cannot reproduce the forward's dropout mask"):
        out.backward(inputs.d_out)


def test_ck_v2_does_not_follow_another_dropout(emulated_gpu, monkeypatch):
    monkeypatch.setenv("NVTE_FUSED_ATTN_CK", "0")

    def forward_then_allow_ck(**arguments):
        out = te.attention(**arguments)
        monkeypatch.setenv("NVTE_FUSED_ATTN_CK", "1")
        return out

    inputs = make_inputs(DROPOUT, "cpu")
    with te.record_attention() as calls:
        results = run(inputs, None, forward_then_allow_ck)
    assert [call.backend for call in calls] == ["aotriton", "aotriton"]
    assert_served_result(inputs, results, calls)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_dropout_under_checkpointing(emulated_gpu, is_reentrant):
    x = make_inputs(DROPOUT, "cpu").tensors["q"]

    def attend(x):
        return te.attention(x, x, x, qkv_format="bshd", attention_dropout=0.25, backend="ck")

    def gradient(function):
        torch.manual_seed(0)
        x.grad = None
        function(x).sum().backward()
        return x.grad

    repeated = gradient(lambda x: checkpoint(attend, x, use_reentrant=is_reentrant))
    assert torch.equal(repeated, gradient(attend))


def traced():
    torch.compiler.reset()
    return torch.compile(te.attention, backend="eager", fullgraph=True)


def backends_of(case, attention):
    with te.record_attention() as calls:
        served(case.but(batch=1, heads=1), attention=attention)
    return [call.backend for call in calls]


@pytest.mark.parametrize(
    ("case", "backend"),
    [(DROPOUT.but(layout="unaligned"), "ck-v2"), (DROPOUT.but(dropout=0.01), "aotriton")],
    ids=["rows that need a copy", "a rate that it refuses"],
)
def test_traced_dropout_is_its_own_where_it_takes_the_call(emulated_gpu, case, backend):
    assert backends_of(case, traced()) == [backend] * 2


@pytest.mark.parametrize(("flag", "backend"), [(0, "aotriton"), (1, "ck-v2")])
def test_traced_dropout_keeps_the_mask_of_its_trace(emulated_gpu, monkeypatch, flag, backend):
    attention = traced()
    for value in (flag, 1 - flag):
        monkeypatch.setenv("NVTE_FUSED_ATTN_CK", str(value))
        assert backends_of(DROPOUT, attention) == [backend] * 2


@pytest.mark.parametrize("large", [(1 << 16, 4), (2, 1 << 18)])
def test_dropout_is_traced_again_at_sizes_that_it_could_refuse(emulated_gpu, large):
    torch.compiler.reset()
    graphs = []

    def keep(graph, inputs):
        graphs.append(graph.code)
        return lambda *inputs: [None]

    @torch.compile(backend=keep, fullgraph=True, dynamic=True)
    def attend(x):
        return te.attention(x, x, x, qkv_format="bshd", attention_dropout=0.25)

    for batch, rows in ((2, 100), (3, 200), large):
        attend(torch.empty(batch, rows, 5, 128, dtype=torch.bfloat16))
    assert ["ck-v2" in code for code in graphs] == [True, False]


def test_deterministic_backward_does_not_depend_on_the_order_of_blocks(emulated_gpu):
    def d_q(case, reverse):
        with emulation.schedule(reverse=reverse):
            return run(make_inputs(case, "cpu"), "ck-v2")["dq"]

    case = HALF.but(batch=1, heads=1, queries=200, keys=1300, deterministic=True)
    served(case, "ck-v2")
    assert torch.equal(d_q(case, False), d_q(case, True))
    unordered = case.but(deterministic=False)
    assert not torch.equal(d_q(unordered, False), d_q(unordered, True))


def test_deterministic_workspace_is_linear(emulated_gpu, monkeypatch):
    class MeasuredError(Exception):
        pass

    def measure(like, size):
        raise MeasuredError(size)

    def workspace(rows):
        case = CAUSAL.but(batch=1, heads=1, queries=rows, deterministic=True)
        with pytest.raises(MeasuredError) as raised:
            run(make_inputs(case, "cpu"), "ck-v2")
        return raised.value.args[0]

    run_pass = _native.run
    monkeypatch.setattr(
        _native, "run", lambda *call: run_pass(*call[:4], measure) if call[1] else ("", "", 0, {})
    )
    assert workspace(16384) == 4 * workspace(4096)


@pytest.mark.parametrize(
    ("case", "direction", "reason"),
    [
        (CAUSAL.but(head_dim=512), "forward", "no forward instance for bf16, head sizes 512"),
        (BIAS.but(dtype=torch.float16), "forward", "only in bf16"),
        (BIAS.but(transposed_pairs=True), "forward", "adjacent entries"),
        (BIAS.but(bias_shape="1hqk"), "backward", "broadcast bias"),
        (DROPOUT.but(dropout=0.01), "forward", "steps of 1/256"),
        (DROPOUT.but(dropout=1.0), "forward", "steps of 1/256"),
        (DROPOUT.but(window=(0, 0)), "forward", "sees one key"),
    ],
    ids=repr,
)
def test_refusals_give_their_reason(emulated_gpu, case, direction, reason):
    explanation = explain(make_inputs(case, "cpu"))
    assert reason in reasons(explanation, "ck-v2", direction)
    assert getattr(explanation, direction) == "aotriton"
