"""`python -m transformer_engine_rocm tune`."""

import os
import time

import pytest
from command_line import CPU, TINY, TINY_KIND, command, inputs_of, table_text
from judge import Target

from transformer_engine_rocm import _native
from transformer_engine_rocm._commands import tune
from transformer_engine_rocm._commands.spread import standard_spread
from transformer_engine_rocm._commands.tables import find_tables
from transformer_engine_rocm._commands.timing import Contest, Timing
from transformer_engine_rocm._commands.workload import Inputs, Workload

TUNE = "tune --device cpu --seconds 0"


@pytest.fixture
def table(tmp_path, monkeypatch):
    path = tmp_path / "new" / "table.txt"
    monkeypatch.setenv("NVTE_BACKEND_TABLE", str(path))
    return path


@pytest.fixture
def slow_v3_forward(monkeypatch):
    """Has ck-v3 lose every forward and win every backward, by far more than any noise."""
    Target("ck-v3", "cpu").or_skip()
    run_pass = _native.run

    def delayed(problem, direction, *rest):
        answer = run_pass(problem, direction, *rest)
        if answer[0] == ("ck-v2" if direction else "ck-v3"):
            time.sleep(0.1)
        return answer

    monkeypatch.setattr(_native, "run", delayed)


def saved():
    own = find_tables(CPU).tables[0]
    assert not own.complaint
    return own


def backends(times):
    return [word.partition("=")[0] for word in times.split()]


def test_the_selector_follows_what_was_measured(slow_v3_forward, table, capfd):
    outcome = command(capfd, f"{TUNE} {TINY}")
    assert outcome.status == 0 and f"Saved {table}. Processes" in outcome.out
    assert "warning" not in outcome.err
    assert {kind: backends(times) for kind, times in saved().rows.items()} == {
        f"pass=forward {TINY_KIND}": ["ck-v2", "ck-v3"],
        f"pass=backward {TINY_KIND}": ["ck-v3", "ck-v2"],
    }
    explanation = inputs_of(f"{TINY} --seq-len 100 --head-dim 32").explain()
    assert (explanation.forward, explanation.backward) == ("ck-v2", "ck-v3")
    assert f"forward's order is from {table}" in command(capfd, f"explain --device cpu {TINY}").out
    assert os.listdir(table.parent) == [table.name]


def test_only_the_rows_that_it_measures_get_todays_kernel_set(table, capfd):
    Target("ck-v3", "cpu").or_skip()
    forward, backward = (f"pass={each} {TINY_KIND}" for each in ("forward", "backward"))
    table.parent.mkdir()
    table.write_text(table_text(*(f"{kind} -> ck-v2=1us" for kind in (forward, backward))))
    assert command(capfd, f"{TUNE} {TINY} --forward-only").status == 0
    assert saved().kernel_sets == {forward: _native.KERNEL_SET, backward: 0}


def test_a_spell_of_noise_changes_no_order(table, monkeypatch, capfd):
    Target("ck-v3", "cpu").or_skip()
    medians = iter([(90.0, 20.0), (10.0, 20.0)])

    def time_with_noise(contest, seconds):
        return map(Timing, ["forward"] * 2, contest.entrants, next(medians))

    monkeypatch.setattr(Contest, "time", time_with_noise)
    assert command(capfd, f"{TUNE} {TINY} --forward-only").status == 0
    assert list(saved().rows.values()) == ["ck-v3=10.0us ck-v2=20.0us"]


def test_rows_add_up_until_replaced(tmp_path, monkeypatch, capfd):
    Target("ck-v3", "cpu").or_skip()
    monkeypatch.delenv("NVTE_BACKEND_TABLE")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    for options, rows in (("", 2), ("--non-causal", 4), ("", 4), ("--replace --packed 9,4", 2)):
        shape = "" if "packed" in options else TINY
        assert command(capfd, f"{TUNE} {shape} {options}").status == 0
        assert len(saved().rows) == rows
    before = saved()
    assert before.path.is_relative_to(tmp_path)
    assert before.values_of("device") == [find_tables(CPU).model]

    before.path.unlink()
    (remake,) = before.values_of("command")
    assert command(capfd, remake.removeprefix("python -m transformer_engine_rocm")).status == 0
    assert saved().rows.keys() == before.rows.keys()


def test_a_table_to_ship_keeps_only_changes(slow_v3_forward, table, monkeypatch, capfd):
    tiny = Workload(batch=1, seq_len=24, heads=2, head_dim=64)
    monkeypatch.setattr(tune, "standard_spread", lambda is_gpu: [tiny, tiny])
    assert command(capfd, f"{TUNE} --for-release --output {table}").status == 0
    assert list(saved().rows) == [f"pass=forward {TINY_KIND}"]
    assert saved().values_of("device") == ["cpu"]


def test_on_an_amd_gpu(table, emulated_gpu, capfd):
    """gfx942 has AITER's backward for fp16, but not its forward."""
    call = "--batch 1 --seq-len 64 --heads 1 --head-dim 64 --dtype fp16 --non-causal"
    assert command(capfd, f"{TUNE} {call}").status == 0
    assert saved().values_of("device")[0].startswith(f"{emulated_gpu}-")
    explanation = inputs_of(call).explain()
    for order in explanation.orders:
        measured = backends(saved().rows[order.kind])
        verdicts = [each for each in explanation.verdicts if each.direction == order.direction]
        assert measured == [each.backend for each in verdicts[:3] if not each.reasons]
    assert len(measured) == 3


@pytest.mark.gpu
def test_on_a_gpu(tmp_path, monkeypatch, capfd):
    Target("ck-v3", "cuda").or_skip()
    monkeypatch.setenv("NVTE_BACKEND_TABLE", str(tmp_path / "table.txt"))
    assert command(capfd, "tune --device cuda --seq-len 1024").status == 0
    rows = find_tables(inputs_of(TINY, "cuda").device).tables[0].rows
    explanation = inputs_of("--seq-len 1024", "cuda").explain()
    first = [backends(rows[order.kind])[0] for order in explanation.orders]
    assert first == [explanation.forward, explanation.backward]


@pytest.mark.parametrize(
    "times, order",
    [
        ({"aotriton": 96, "ck-v3": 100}, ["ck-v3", "aotriton"]),
        ({"aotriton": 94, "ck-v3": 100}, ["aotriton", "ck-v3"]),
        ({"ck-v3": 100, "ck-v2": 50, "aotriton": 49}, ["ck-v2", "aotriton", "ck-v3"]),
    ],
)
def test_overtaking_takes_a_margin(times, order):
    assert tune.ranked(times, 0.05) == order


@pytest.mark.parametrize("is_gpu", [False, True])
def test_each_standard_call_stands_for_a_kind_of_its_own(is_gpu):
    calls = standard_spread(is_gpu)
    kinds = {Inputs(call, CPU, filled=False).explain().orders[-1].kind for call in calls}
    assert len(kinds) == len(calls)
    assert not [kind for kind in kinds if "tiny" in kind]


def test_without_a_choice_nothing_is_saved(table, capfd):
    outcome = command(capfd, f"{TUNE} {TINY} --dtype fp32")
    assert outcome.status == 1 and "Nothing is saved" in outcome.out
    assert not table.exists()


@pytest.mark.parametrize("text", ["my notes", table_text(device="sm_90"), "version: 2\n"])
def test_a_file_that_it_cannot_add_to_is_left_alone(tmp_path, capfd, text):
    path = tmp_path / "precious.txt"
    path.write_text(text)
    outcome = command(capfd, f"{TUNE} {TINY} --output {path}")
    assert outcome.status == 2 and str(path) in outcome.err and "--replace" in outcome.err
    assert path.read_text() == text
