"""Flags as people type them, and the environment while other threads change it."""

import ctypes
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from command_line import TINY, TINY_KIND, command, inputs_of, table_text

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("form", ["{}\r", " {} ", "\t{}\r\n", "\u00a0{}\u00a0"])
def test_spaces_and_line_ends_do_not_count(monkeypatch, tmp_path, capfd, form):
    inputs = inputs_of(TINY)
    table = tmp_path / "my table.txt"
    table.write_text(table_text(f"pass=forward {TINY_KIND} -> ck-v2=1us ck-v3=2us"))
    for name, value in {
        "NVTE_CPU_ISA": "Portable",
        "NVTE_BACKEND_TABLE": table,
        "NVTE_CK_HOW_V3_BF16_CVT": 0,
        "NVTE_DEBUG_LEVEL": 1,
        "NVTE_CK_IMAGE_DIR": tmp_path,
        "NVTE_FUSED_ATTN": "",
    }.items():
        monkeypatch.setenv(name, form.format(value))
    explanation = inputs.explain()
    assert explanation.verdicts[0].kernel == "cpu_fwd_portable"
    assert explanation.orders[0].table == str(table)
    monkeypatch.setenv("NVTE_FUSED_ATTN_CK", form.format("Off"))
    monkeypatch.setenv("NVTE_FLASH_ATTN ", form.format(0))
    assert inputs.explain().forward == "unfused"
    assert "\n  NVTE_FLASH_ATTN=0\n" in command(capfd, "info").out


@pytest.mark.parametrize("value", ["1\x1b[2J\r0", "y" * 10**5, "\udcff\n1"], ids=len)
@pytest.mark.parametrize(
    "name",
    [
        "NVTE_FUSED_ATTN_CK",
        "NVTE_FLASH_ATTN",
        "NVTE_DEBUG_LEVEL",
        "NVTE_CPU_ISA",
        "NVTE_CK_HOW_V3_BF16_CVT",
        "NVTE_CK_IMAGE_DIR",
    ],
)
def test_an_unreadable_value_is_shown_short_and_escaped(monkeypatch, name, value):
    inputs = inputs_of(TINY)
    monkeypatch.setenv(name, value)
    for _ in range(2):
        with pytest.raises(ValueError, match=f"^{name} is '.*'[,;] expected") as caught:
            inputs.explain()
        assert str(caught.value).isprintable() and len(str(caught.value)) < 500


def test_a_flag_that_changes_in_place_is_noticed():
    """C's putenv keeps the caller's buffer."""
    inputs, entry = inputs_of(TINY), ctypes.create_string_buffer(b"NVTE_FUSED_ATTN_CK=0")
    ctypes.CDLL(None).putenv(entry)
    try:
        assert inputs.explain().forward == "flash"
        entry.value = b"NVTE_FUSED_ATTN_CK=1"
        assert inputs.explain().forward.startswith("ck-")
    finally:
        os.unsetenv("NVTE_FUSED_ATTN_CK")


def test_only_these_files_read_the_environment():
    """The first makes each call's copy, and the second holds the GIL."""
    readers = {
        str(path.relative_to(ROOT))
        for folder in ("aotriton", "ck_backend", "common")
        for path in (ROOT / folder).rglob("*")
        if path.suffix in (".cpp", ".h") and re.search(r"getenv|\benviron\b", path.read_text())
    }
    assert readers == {"common/core/environment.cpp"}


RACE = """
import os, sys, threading, time, torch
import transformer_engine_rocm.pytorch as te

def attend():
    while True:
        te.attention(x, x, x)

x = torch.randn(2, 2, 4, 16)
for _ in range(30):  # The environment moves most often while it is small.
    if os.fork() == 0:
        threading.Thread(target=attend, daemon=True).start()
        sys.setswitchinterval(1e-4)
        for n in range(1000):
            os.environ[f"OTHER_{n}"] = "1"
            if n % 20 == 0:
                time.sleep(1e-4)
        os._exit(0)
    assert os.wait()[1] == 0
"""


def test_another_thread_may_set_variables():
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    assert subprocess.run([sys.executable, "-c", RACE], env=environment).returncode == 0
