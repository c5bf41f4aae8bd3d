"""What the commands write is whole, and leaves nothing beside it."""

import multiprocessing
import os
import signal
import sys
import time

import pytest
from command_line import CPU, TINY, TINY_KIND, table_text

from transformer_engine_rocm.__main__ import main
from transformer_engine_rocm._commands import build_aotriton, chart, tune
from transformer_engine_rocm._commands.tables import find_tables

FORK = multiprocessing.get_context("fork")
KINDS = [f"pass=forward {TINY_KIND}".replace("64", str(head)) for head in (64, 128, 192, 256)]


@pytest.fixture
def table(tmp_path, monkeypatch):
    path = tmp_path / "table.txt"
    monkeypatch.setenv("NVTE_BACKEND_TABLE", str(path))
    return path


def start_tune(kind, while_writing):
    def run():
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
        tune._Tuner.measure = lambda self, call: self.rows.update({kind: {"ck-v2": 1.0}})
        os.fsync = lambda descriptor: while_writing()
        sys.exit(main(f"tune --device cpu {TINY}".split()))

    process = FORK.Process(target=run)
    process.start()
    return process


def status_of(process):
    process.join()
    return process.exitcode


def test_runs_that_finish_together_keep_all_rows(table):
    processes = [start_tune(kind, lambda: time.sleep(0.2)) for kind in KINDS]
    assert list(map(status_of, processes)) == [0] * len(KINDS)
    assert list(find_tables(CPU).tables[0].rows) == KINDS
    assert os.listdir(table.parent) == [table.name]


@pytest.mark.parametrize("number, status", [(signal.SIGINT, 130), (signal.SIGTERM, -15)])
def test_an_interrupted_run_leaves_only_a_whole_table(table, number, status):
    assert status_of(start_tune(KINDS[0], lambda: os.kill(os.getpid(), number))) == status
    assert list(find_tables(CPU).tables[0].rows) == KINDS[:1]
    assert os.listdir(table.parent) == [table.name]


def test_the_next_run_clears_up_after_a_killed_one(table):
    assert status_of(start_tune(KINDS[1], lambda: os.kill(os.getpid(), signal.SIGKILL))) == -9
    assert status_of(start_tune(KINDS[0], lambda: None)) == 0
    assert list(find_tables(CPU).tables[0].rows) == KINDS[:1]
    assert os.listdir(table.parent) == [table.name]


def fill_the_disk(*arguments):
    raise OSError("No space left on device")


def test_a_failed_write_keeps_the_old_table(table):
    table.write_text(table_text())
    assert status_of(start_tune(KINDS[0], fill_the_disk)) == 2
    assert table.read_text() == table_text() and os.listdir(table.parent) == [table.name]


def test_a_failed_write_keeps_the_old_chart(tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    path = tmp_path / "chart.svg"
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        chart.draw(path, "title", [chart.Timing("forward", "ck-v2", 1.0)])
    assert path.read_text() == "old" and os.listdir(tmp_path) == [path.name]


@pytest.mark.parametrize("status, kept", [(0, "new"), (1, "old")])
def test_a_plugin_is_replaced_only_by_one_that_compiled(tmp_path, monkeypatch, status, kept):
    plugin = tmp_path / "plugin.so"
    plugin.write_text("old")
    script = f"import sys; open(sys.argv[2], 'w').write('new'); sys.exit({status})"
    (tmp_path / "build.py").write_text(script)
    monkeypatch.setattr(build_aotriton, "INSTALLED_PLUGIN", plugin)
    assert main(["build-aotriton", "installation"]) == status
    assert plugin.read_text() == kept and sorted(os.listdir(tmp_path)) == ["build.py", "plugin.so"]
