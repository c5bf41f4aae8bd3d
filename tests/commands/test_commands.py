"""`info`, `explain` and `bench`, and what all commands do with bad input."""

import json
import re
import sys

import pytest
import torch
from command_line import TINY, command, inputs_of, table_text
from judge import Target

from transformer_engine_rocm._commands.check import _share_of_bound
from transformer_engine_rocm._commands.workload import Workload

EVERYTHING = (
    "--packed 9,30 --heads 4 --kv-heads 2 --head-dim 24 --v-head-dim 16 --dtype fp16 --non-causal "
    "--window 5 --arbitrary-mask --bias learnable --softcap 20.0 --sinks --dropout 0.1 "
    "--deterministic"
)


def test_info_lists_backends_flags_and_tables(device, tmp_path, monkeypatch, capsys):
    path = tmp_path / "table.txt"
    path.write_text(table_text("measured_on: An abacus"))
    monkeypatch.setenv("NVTE_BACKEND_TABLE", str(path))
    monkeypatch.setenv("NVTE_CK_USES_FWD_V3", "0")
    status, out, _ = command(capsys, "info")
    assert status == 0
    assert f"{Target.general(device).backend}: ready" in out
    assert "\n  NVTE_CK_USES_FWD_V3=0\n" in out and "ck-v3: NVTE_CK_USES_FWD_V3=0 turns" in out
    assert f"your table: {path} (rows: 0, measured on An abacus)" in out


def test_info_on_an_amd_gpu(emulated_gpu, capsys):
    out = command(capsys, "info").out
    assert "aotriton: ready" in out
    assert re.search(rf"aotriton for {emulated_gpu}: [1-9]", out)


@pytest.mark.parametrize(
    "name, remark",
    [
        ("NVTE_FUSED_ATN", "is not a flag; did you mean NVTE_FUSED_ATTN?"),
        ("NVTE_FUSED_ATTN_AOTTRITON", "is not a flag; did you mean NVTE_FUSED_ATTN_AOTRITON?"),
        ("nvte_debug", "is not a flag; did you mean NVTE_DEBUG?"),
        ("NVET_FLASH_ATTN", "is not a flag; did you mean NVTE_FLASH_ATTN?"),
        ("NVTE_FRAMEWORK", "is not a flag of this package"),
        ("NVTE_GPU_ARCHS", "is read only when building"),
        ("NVTE_FUSED_ATTN_BACKEND", "is Transformer Engine's"),
    ],
)
def test_info_points_out_names_without_effect(monkeypatch, capsys, name, remark):
    monkeypatch.setenv(name, "1")
    assert f"  {name} {remark}" in command(capsys, "info").out


@pytest.mark.parametrize("name", ["NVTE_FUSED_ATTN_CK", "NVTE_FLASH_ATTN", "NVTE_CPU_ISA"])
def test_an_unreadable_flag_is_named(monkeypatch, capsys, name):
    monkeypatch.setenv(name, "maybe")
    status, out, _ = command(capsys, "info")
    assert status == 1 and f"{name} is 'maybe'" in out
    status, _, err = command(capsys, "explain --device cpu")
    assert status == 2 and f"{name} is 'maybe'" in err


def test_explain_gives_the_choice_and_the_reasons(device, capsys):
    status, out, _ = command(capsys, f"explain --device {device} {EVERYTHING}")
    assert status == 0
    assert f"call: --device {device} {EVERYTHING}\n" in out
    general = Target.general(device).backend
    assert re.findall(r"(\w+) +(\S+) +chosen", out) == [("forward", general), ("backward", general)]
    assert re.search(r"flash +refused +\w", out)


@pytest.mark.parametrize(
    "call",
    [
        "--batch 64 --seq-len 1048576 --heads 64 --bias learnable --arbitrary-mask --sinks",
        "--packed 200000000,200000000 --heads 64 --bias alibi --dropout 0.1",
    ],
)
def test_explain_describes_calls_larger_than_any_memory(device, capsys, call):
    status, out, _ = command(capsys, f"explain --device {device} {call}")
    assert status == 0 and "kind: pass=backward" in out and "length=long" in out


@pytest.mark.parametrize("call", [TINY, EVERYTHING, f"{TINY} --kv-len 300 --layout sbhd"])
def test_explain_needs_no_real_tensors(device, call):
    assert inputs_of(call, device).explain() == inputs_of(call, device, filled=True).explain()


def test_check_sees_an_error_in_a_small_tensor():
    true = {"dq": torch.full((3,), 1e-4), "dk": torch.zeros(3)}
    actual = {"dq": 2 * true["dq"], "dk": torch.full((3,), 1e-5)}
    assert _share_of_bound(actual, true, true, eps=1e-7) == pytest.approx({"dq": 5e4, "dk": 0.5})


def test_explain_fails_when_no_backend_is_left(capsys):
    status, out, _ = command(capsys, "explain --device cpu --backend aotriton")
    assert status == 1 and "runs only on GPUs" in out and "No backend can run" in out


@pytest.mark.parametrize("call", [TINY, EVERYTHING, f"{TINY} --kv-len 300 --layout sbhd"])
def test_bench_times_every_able_backend(device, capsys, call):
    status, out, err = command(capsys, f"bench --device {device} --seconds 0 --json {call}")
    assert status == 0 and "bench: 1 of 2 done" in err
    results = {(each["direction"], each["backend"]): each for each in json.loads(out)["results"]}
    verdicts = inputs_of(call, device).explain().verdicts
    assert len(results) == len(verdicts) == 10
    for verdict in verdicts:
        result = results[verdict.direction, verdict.backend]
        assert result["chosen"] == verdict.chosen
        assert bool(result["microseconds"]) == (not verdict.reasons) == (not result["reasons"])
        assert bool(result["kernel"]) == bool(verdict.kernel)


def test_bench_prints_a_table_and_draws_a_chart(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    chart = tmp_path / "chart.svg"
    line = f"bench --device cpu --seconds 0 {TINY} --dtype fp32 --forward-only --chart {chart}"
    status, out, _ = command(capsys, line)
    assert status == 0 and "backward" not in out
    assert re.search(r"forward +ck-v2 \* +[\d.]+ +\S+ +#+ +cpu_fwd", out)
    assert re.search(r"forward +aotriton +- +- +runs only on GPUs", out)
    assert "ck-v2" in chart.read_text() and "aotriton" not in chart.read_text()


def test_bench_fails_when_nothing_ran(capsys):
    assert command(capsys, f"bench --device cpu --backend aotriton {TINY}").status == 1


def test_a_chart_without_matplotlib_says_what_to_install(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    status, _, err = command(capsys, "bench --chart chart.png")
    assert status == 2 and "transformer_engine_rocm[cli]" in err


@pytest.mark.parametrize("queries, keys", [(7, 7), (3, 9), (9, 3)])
@pytest.mark.parametrize("window", [None, 0, 2])
def test_flops_count_the_visible_pairs(queries, keys, window):
    visible = torch.ones(queries, keys).tril(keys - queries)
    if window is not None:
        visible = visible.triu(keys - queries - window)
    call = Workload(batch=3, seq_len=queries, kv_len=keys, heads=2, head_dim=8, window=window)
    assert call.flops("forward") == 4 * 3 * 2 * 8 * visible.sum()
    assert call.flops("backward") == 2.5 * call.flops("forward")


@pytest.mark.parametrize(
    "line, status, words",
    [
        ("bench --batch 0", 2, "--batch: '0' is not a whole number from 1"),
        ("bench --seq-len 4k", 2, "--seq-len: '4k'"),
        ("explain --packed 3,,4", 2, "--packed: ''"),
        ("explain --packed 3,4 --batch 2", 2, "--packed cannot go with --batch"),
        ("explain --heads 6 --kv-heads 4", 2, "expected a divisor of --heads 6"),
        ("explain --dropout nan", 2, "--dropout: 'nan' is not a number from 0 to 1"),
        ("explain --packed 2000000000,2000000000", 2, "expected fewer than 2^31"),
        ("explain '--sinks\r'", 2, r"unrecognized arguments: --sinks\r"),
        pytest.param(f"explain --batch {'x' * 10**5}", 2, "is not a whole number", id="long"),
        ("explain --dtype fp8", 2, "--dtype: invalid choice"),
        ("explain --device cpu --batch 2000000000 --seq-len 2000000000", 1, "explain: failed"),
        ("bench --chart chart.bmp", 2, "expected a name that ends in .png"),
        ("bench --chart no/such/chart.png", 2, "no/such is not a folder"),
        ("explain --padding-mask --kv-len 9", 2, "--padding-mask cannot go with --kv-len"),
        ("report --output .", 2, "is not a regular file"),
        ("report --output no/such/report.md", 2, "no/such is not a folder"),
        ("tune", 2, "NVTE_BACKEND_TABLE=shipped allows no table of your own"),
        ("tune --for-release", 2, "--for-release needs --output"),
        ("tune --output . --replace", 2, "is not a regular file"),
        ("benchmark", 2, "invalid choice: 'benchmark'"),
    ],
)
def test_bad_input_gets_one_line(capsys, line, status, words):
    outcome = command(capsys, line)
    (message,) = outcome.err.splitlines()
    assert (outcome.status, outcome.out) == (status, "") and words in message
    assert len(message) < 600


@pytest.mark.parametrize("name", ["explain", "bench", "tune"])
def test_help_describes_the_call(capsys, name):
    status, out, _ = command(capsys, f"{name} --help")
    assert status == 0 and "--kv-heads N" in out and "(default: 2048)" in out
