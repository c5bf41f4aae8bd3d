"""Flags, `backend=`, `explain`, warnings and logs."""

import threading
import warnings

import pytest
import torch
from judge import Case, Target, assert_ran, assert_result, check, make_inputs, run

import transformer_engine_rocm.pytorch as te
from transformer_engine_rocm._base import tracing

BACKENDS = ["ck-v3", "ck-v2", "aotriton", "flash", "unfused"]


@pytest.fixture(autouse=True)
def forget_warnings(monkeypatch):
    monkeypatch.setattr(tracing, "_warned", set())


def tensor(device="cpu", head_dim=16):
    dtype = torch.float32 if device == "cpu" else torch.float16  # One that flash takes.
    return torch.randn(8, 2, 2, head_dim, dtype=dtype, device=device, requires_grad=True)


@pytest.fixture
def without_v3(monkeypatch):
    for direction in ("FWD", "BWD"):
        monkeypatch.setenv(f"NVTE_CK_USES_{direction}_V3", "0")


def both_passes(module, x):
    with te.record_attention() as calls:
        module(x, x, x).sum().backward()
    return calls


@pytest.mark.filterwarnings("error:Attention falls back")
def test_flags_are_read_at_every_call(general_target, monkeypatch, without_v3):
    module, x = te.DotProductAttention(2, 16), tensor(general_target.device)
    for flag, expected in [
        ("NVTE_UNUSED", general_target.backend),
        ("NVTE_FUSED_ATTN", "flash"),
        ("NVTE_FLASH_ATTN", "unfused"),
    ]:
        monkeypatch.setenv(flag, "0")
        assert_ran(both_passes(module, x), expected)
        explanation = module.explain(x, x, x)
        assert (explanation.forward, explanation.backward) == (expected, expected)


def test_the_other_devices_flag_leaves_no_fused_backend(device, monkeypatch, without_v3):
    flag = "NVTE_FUSED_ATTN_CK" if device == "cpu" else "NVTE_FUSED_ATTN_AOTRITON"
    monkeypatch.setenv(flag, "0")
    module, x = te.DotProductAttention(2, 16), tensor(device)
    assert_ran(both_passes(module, x), "flash")
    assert flag in str(module.explain(x, x, x))


@pytest.mark.parametrize(
    "value, expected",
    [(on, "ck-v2") for on in ("1", "TRUE", "On", "")]
    + [(off, "flash") for off in ("0", "False", "OFF")],
)
def test_flag_spellings(monkeypatch, value, expected):
    monkeypatch.setenv("NVTE_FUSED_ATTN", value)
    assert_ran(both_passes(te.DotProductAttention(2, 16), tensor()), expected)


@pytest.mark.parametrize(
    "flag", ["FUSED_ATTN", "FUSED_ATTN_CK", "FLASH_ATTN", "UNFUSED_ATTN", "DEBUG", "DEBUG_LEVEL"]
)
def test_unreadable_flag_is_named(monkeypatch, flag):
    monkeypatch.setenv(f"NVTE_{flag}", "maybe")
    with pytest.raises(ValueError, match=f"NVTE_{flag} is 'maybe'"):
        te.attention(tensor(), tensor(), tensor())


@pytest.mark.filterwarnings("error:Attention falls back")
def test_backend_argument_overrides_the_flags(target, monkeypatch):
    for flag in (
        "FUSED_ATTN",
        "FUSED_ATTN_CK",
        "FUSED_ATTN_AOTRITON",
        "FLASH_ATTN",
        "UNFUSED_ATTN",
    ):
        monkeypatch.setenv(f"NVTE_{flag}", "0")
    check(Case(), target)


def test_ck_names_both_of_its_versions():
    assert_ran(both_passes(te.DotProductAttention(2, 16, backend="ck"), tensor()), "ck-v2")


@pytest.mark.parametrize(
    "backend, reason", [("aotriton", "runs only on GPUs"), ("flash", ".*softcap")]
)
def test_backend_argument_never_falls_back(backend, reason):
    with pytest.raises(ValueError, match=f"{backend}: {reason}"):
        te.attention(tensor(), tensor(), tensor(), softcap=5.0, backend=backend)


@pytest.mark.parametrize(
    "case",
    [
        Case(),
        Case(mask_type="causal", keys=130, kv_heads=2, layout="unaligned"),
        Case(mask_type="causal_bottom_right", dtype=torch.float16),
        Case(mask_type="padding", padding="holes", lengths_q=(50, 9), lengths_kv=(0, 30)),
        Case(mask_type="padding_causal", lengths_q=(50, 0)),
    ],
    ids=repr,
)
def test_flash_serves_what_needs_no_pair_mask(device, case):
    inputs = make_inputs(case, device)
    with te.record_attention() as calls:
        results = run(inputs, "flash")
    assert_ran(calls, "flash")
    assert_result(inputs, results)


def test_flash_refuses_what_pytorch_would_run_unfused():
    only_math = torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)
    with only_math, pytest.raises(ValueError, match="flash: PyTorch has no fused kernel"):
        te.attention(tensor(), tensor(), tensor(), backend="flash")


def test_error_lists_every_refusal_and_its_remedy(monkeypatch):
    for flag in ("NVTE_FUSED_ATTN_CK", "NVTE_FLASH_ATTN", "NVTE_UNFUSED_ATTN"):
        monkeypatch.setenv(flag, "0")
    with pytest.raises(ValueError) as raised:
        te.attention(tensor(), tensor(), tensor())
    reasons = dict(line.strip().split(": ", 1) for line in str(raised.value).splitlines()[1:])
    assert list(reasons) == BACKENDS
    assert "NVTE_FUSED_ATTN_CK" in reasons["ck-v2"]
    assert "NVTE_FLASH_ATTN=1" in reasons["flash"] and "NVTE_UNFUSED_ATTN=1" in reasons["unfused"]


def test_falling_to_unfused_warns_once_with_reasons_and_bytes():
    module = te.DotProductAttention(2, 584, softcap=5.0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_ran(both_passes(module, tensor(head_dim=584)), "unfused")
    (warning,) = caught
    for part in ("3,072 bytes", "576", "softcap"):
        assert part in str(warning.message)


@pytest.mark.parametrize("backward_flag, expected", [("1", "ck-v3"), ("0", "ck-v2")])
def test_backward_is_chosen_when_it_runs(monkeypatch, backward_flag, expected):
    Target("ck-v3", "cpu").or_skip()
    inputs = make_inputs(Case(dropout=0.2), "cpu")

    def change_flag_between_passes(**arguments):
        out = te.attention(**arguments)
        monkeypatch.setenv("NVTE_CK_USES_BWD_V3", backward_flag)
        return out

    with te.record_attention() as calls:
        results = run(inputs, None, change_flag_between_passes)
    assert [call.backend for call in calls] == ["ck-v3", expected]
    assert_result(inputs, results)


def test_backward_with_its_backends_switched_off_says_so(monkeypatch):
    out = te.attention(tensor(), tensor(), tensor())
    monkeypatch.setenv("NVTE_FUSED_ATTN_CK", "0")
    with pytest.raises(ValueError, match=r"(?s)backward.*NVTE_FUSED_ATTN_CK"):
        out.sum().backward()


def test_explain_names_what_then_runs_and_runs_nothing(general_target, without_v3):
    module, x = te.DotProductAttention(2, 16, attention_dropout=0.1), tensor(general_target.device)
    generator_state = torch.get_rng_state()
    with te.record_attention() as calls:
        explanation = module.explain(x, x, x, attn_mask_type="causal")
    assert not calls and torch.equal(generator_state, torch.get_rng_state())

    chosen = [(v.direction, v.backend, v.kernel) for v in explanation.verdicts if v.chosen]
    assert chosen == [(c.direction, c.backend, c.kernel) for c in both_passes(module, x)]
    assert [verdict.backend for verdict in explanation.verdicts] == 2 * BACKENDS
    rows = [line.split() for line in str(explanation).splitlines()]
    assert ["backward", general_target.backend, "chosen"] in [row[:3] for row in rows]
    assert any(row[1:3] == ["flash", "refused"] and "dropout," in row for row in rows)


def test_explain_has_no_backward_without_gradients():
    x = tensor().detach()
    explanation = te.DotProductAttention(2, 16).explain(x, x, x)
    assert (explanation.forward, explanation.backward) == ("ck-v2", None)


@pytest.mark.parametrize("debug, level", [("0", "2"), ("1", "0"), ("1", "1"), ("1", "2")])
def test_debug_log(monkeypatch, capsys, debug, level):
    monkeypatch.setenv("NVTE_DEBUG", debug)
    monkeypatch.setenv("NVTE_DEBUG_LEVEL", level)
    both_passes(te.DotProductAttention(2, 16), tensor())
    log = capsys.readouterr().err
    detail = int(debug) * int(level)
    assert ("forward: ck-v2" in log and "backward: ck-v2" in log) == (detail >= 1)
    assert ("runs only on GPUs" in log) == (detail >= 2)


def test_recordings_nest_see_other_threads_and_end():
    x = tensor()
    with te.record_attention() as outer:
        with te.record_attention() as inner:
            thread = threading.Thread(target=te.attention, args=(x, x, x))
            thread.start()
            thread.join()
        out = te.attention(x, x, x)
    out.sum().backward()
    assert_ran(inner, "ck-v2", ["forward"])
    assert_ran(outer, "ck-v2", ["forward", "forward"])
