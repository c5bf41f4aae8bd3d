"""The selector's tables: kinds of call, what a row changes, and files that must be ignored."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from command_line import CPU, TINY, TINY_KIND, fused_order, inputs_of, table_text
from judge import Target

import transformer_engine_rocm
import transformer_engine_rocm.pytorch as te
from transformer_engine_rocm._commands.tables import find_tables

VERSION_1 = Path(__file__).with_name("table_version_1.txt")
PACKAGE = Path(transformer_engine_rocm.__file__).parent
SHIPPED = Path(__file__).parents[2] / "common" / "tables"
DEFAULT = ["ck-v3", "ck-v2", "aotriton"]
V2_FIRST = f"pass=forward {TINY_KIND} -> ck-v2=1.0us ck-v3=2.0us"


@pytest.fixture
def follow(tmp_path, monkeypatch):
    def write(contents):
        path = tmp_path / "table.txt"
        path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        monkeypatch.setenv("NVTE_BACKEND_TABLE", str(path))
        return path

    return write


def backends_that_run(options, backend=None, device=CPU):
    inputs = inputs_of(options, device, filled=True)
    with te.record_attention() as calls:
        out = inputs.module(backend)(*inputs.qkv, **inputs.options)
        if not inputs.workload.forward_only:
            out.sum().backward()
    return [call.backend for call in calls]


@pytest.mark.parametrize(
    "options, fields",
    [
        ("--head-dim 64", "head=64"),
        ("--head-dim 65", "head=128"),
        ("--head-dim 192 --v-head-dim 128", "head=192"),
        ("--head-dim 64 --v-head-dim 193", "head=256"),
        ("--head-dim 257 --dtype fp16", "head=512 dtype=fp16"),
        ("--non-causal --dtype fp32", "pattern=full dtype=fp32"),
        ("--seq-len 1024", "length=short pattern=causal layout=dense features=none"),
        ("--seq-len 1025", "length=medium"),
        ("--seq-len 4096", "length=medium"),
        ("--seq-len 4097", "length=long"),
        ("--seq-len 512", "length=short"),
        ("--seq-len 511", "length=tiny"),
        ("--seq-len 8192 --window 1023", "pattern=window length=short"),
        ("--seq-len 8192 --window 512 --non-causal", "pattern=window length=medium"),
        ("--window 2047", "pattern=causal"),
        ("--packed 2000,30", "layout=packed length=medium"),
        ("--bias fixed --sinks", "features=bias"),
        ("--bias learnable --deterministic", "features=bias+dbias+deterministic"),
        ("--bias alibi --arbitrary-mask", "features=alibi+mask"),
        ("--softcap 30 --dropout 0.1", "features=softcap+dropout"),
        ("--seq-len 16 --kv-len 256 --forward-only", "pattern=decoding length=short"),
        ("--seq-len 17 --kv-len 256 --forward-only", "pattern=causal"),
        ("--seq-len 16 --kv-len 255 --forward-only", "pattern=causal"),
        ("--seq-len 1 --kv-len 5000", "pass=backward pattern=causal"),
    ],
)
def test_kinds_keep_their_documented_boundaries(options, fields):
    kind = inputs_of(options).explain().orders[-1].kind
    assert set(fields.split()) <= set(kind.split())


def test_a_recomputed_forward_has_the_same_kind():
    inputs = inputs_of("--bias learnable --dropout 0.1 --deterministic")
    assert inputs.explain().orders[0] == inputs.explain(forward_only=True).orders[0]


def test_version_1_opens(monkeypatch, capfd):
    monkeypatch.setenv("NVTE_BACKEND_TABLE", str(VERSION_1))
    table = find_tables(CPU).tables[0]
    rows = [line for line in VERSION_1.read_text().splitlines() if " -> " in line]
    assert table.rows == dict(row.split(" -> ") for row in rows)
    assert len(table.values_of("command")) == 2
    assert fused_order(inputs_of(TINY).explain()) == ["ck-v2", "ck-v3", "aotriton"]
    for neighbour in ("--seq-len 1", "--seq-len 7 --head-dim 256 --heads 2 --softcap 9"):
        explanation = inputs_of(f"{neighbour} --kv-len 5000").explain()
        assert fused_order(explanation) == ["aotriton", "ck-v3", "ck-v2"]
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    "listed, expected",
    [
        ("aotriton ck-v2 ck-v3", "aotriton ck-v2 ck-v3"),
        ("aotriton ck-v3", "aotriton ck-v3 ck-v2"),
        ("aotriton ck-v2", "ck-v3 aotriton ck-v2"),
        ("ck-v2 ck-v3", "ck-v2 ck-v3 aotriton"),
        ("aotriton", "ck-v3 ck-v2 aotriton"),
    ],
)
def test_an_unlisted_backend_overtakes_none(follow, listed, expected):
    times = " ".join(f"{backend}=1us" for backend in listed.split())
    path = follow(table_text(f"pass=forward {TINY_KIND} -> {times}"))
    explanation = inputs_of(TINY).explain()
    assert fused_order(explanation) == expected.split()
    assert fused_order(explanation, "backward") == DEFAULT
    assert (str(path) in str(explanation)) == (expected.split() != DEFAULT)


def test_a_table_only_reorders(follow, monkeypatch):
    Target("ck-v3", "cpu").or_skip()
    follow(table_text(f"pass=forward {TINY_KIND} -> aotriton=1us ck-v2=2us ck-v3=3us"))
    assert backends_that_run(TINY) == ["ck-v2", "ck-v3"]
    assert backends_that_run(f"{TINY} --non-causal") == ["ck-v3", "ck-v3"]
    assert backends_that_run(TINY, "ck-v3") == ["ck-v3", "ck-v3"]
    monkeypatch.setenv("NVTE_FUSED_ATTN_CK", "0")
    assert backends_that_run(TINY) == ["flash", "flash"]


def test_a_table_cannot_part_a_backward_from_its_dropout_mask(follow, emulated_gpu):
    kind = TINY_KIND.replace("head=64", "head=128").replace("none", "dropout")
    follow(table_text(f"pass=backward {kind} -> aotriton=1us ck-v2=2us", device=emulated_gpu))
    call = f"{TINY} --head-dim 128 --dropout 0.25"
    assert fused_order(inputs_of(call).explain(), "backward") == ["ck-v3", "aotriton", "ck-v2"]
    assert backends_that_run(call) == ["ck-v2", "ck-v2"]


def test_the_log_names_the_table(follow, monkeypatch, capfd):
    path = follow(table_text(V2_FIRST))
    monkeypatch.setenv("NVTE_LOG_FUSED_ATTN_CONFIG", "1")
    backends_that_run(TINY)
    assert capfd.readouterr().err.count(f"order from {path}: {V2_FIRST}") == 1


def test_the_file_is_read_once_and_the_flag_at_every_call(follow, monkeypatch):
    path = follow(table_text(V2_FIRST))
    inputs = inputs_of(TINY)
    assert inputs.explain().forward == "ck-v2"
    path.unlink()
    for value, table in (("Off", None), (str(path), str(path)), ("shipped", None)):
        monkeypatch.setenv("NVTE_BACKEND_TABLE", value)
        assert inputs.explain().orders[0].table == table


GOOD = table_text(V2_FIRST)
EDITED = {
    "windows": "\ufeff" + GOOD.replace("\n", "\r\n"),
    "carriage returns": GOOD.replace("\n", "\r"),
    "spacing": GOOD.replace(" ", " \t").replace("\n", " \n\n  ").strip(),
    "field order": GOOD.replace("pass=forward dtype=bf16", "dtype=bf16 pass=forward"),
    "capitals": GOOD.upper(),
    "title case": GOOD.title(),
    "no spaces": GOOD.replace(": ", ":").replace(" -> ", "->"),
    "more spaces": GOOD.replace(":", " :").replace("=", " = ").replace("us ", " us "),
    "no-break spaces": GOOD.replace(" ", "\u00a0").replace("\n", "\u202f\n\u3000"),
    "comments after lines": GOOD.replace("\n", "  # checked: twice\n"),
    "notes": "# mine\n" + GOOD.replace("device", "owner: me\ndevice") + "# done\n",
}


@pytest.mark.parametrize("name", EDITED)
def test_a_table_survives_an_editor(follow, capfd, name):
    follow(EDITED[name])
    assert fused_order(inputs_of(TINY).explain())[0] == "ck-v2"
    assert capfd.readouterr().err == ""


IGNORED = {
    "it has version 2, and this release reads version 1": GOOD.replace("version: 1", "version: 2"),
    "line 1: expected 'version: 1'": b"\xff\xfenot a table",
    "it is for gfx942-304cu, and this device is cpu": table_text(V2_FIRST, device="gfx942-304cu"),
    "it is for cpu-1,": table_text(V2_FIRST, device="cpu-1"),
    "it names no device": GOOD.replace("device", "devise"),
    "it is cut short": GOOD.removesuffix("end\n"),
    "it is empty": "",
    "line 5: it comes after 'end'": GOOD + GOOD,
    "it is not UTF-8": GOOD.encode("utf-16"),
    "line 4: an earlier line has the same kind": table_text(V2_FIRST, V2_FIRST),
    "line 3: head is '96'; expected one of 64, 128": GOOD.replace("head=64", "head=96"),
    "line 3: kernel_set is '-1'; expected a number": table_text("kernel_set: -1", V2_FIRST),
    "layout is missing": GOOD.replace("layout=dense", ""),
    "dtype is given twice": GOOD.replace("head=", "dtype=fp16 head="),
    "'batch=2' is no field": GOOD.replace("head=", "batch=2 head="),
    "head does not apply to decoding": GOOD.replace("causal", "decoding"),
    "features is 'rope'": GOOD.replace("none", "bias+rope"),
    "'flash=1.0us' is not a fused backend": GOOD.replace("ck-v2", "flash"),
    "ck-v3 is listed twice": GOOD.replace("ck-v2", "ck-v3"),
    "'ck-v2=1,0us' has no time": GOOD.replace("1.0", "1,0"),
    "'ck-v2=nanus' has no time": GOOD.replace("1.0", "nan"),
    r"'ck\u2011v2=1.0us' is not a fused": GOOD.replace("ck-v2", "ck\u2011v2"),
    r"it is for cpu\u200b,": GOOD.replace("cpu", "cpu\u200b"),
    r"dtype is 'bf16\xa0\x1b'": GOOD.encode().replace(b"bf16", b"bf16\xa0\x1b"),
    "found 'device = cpu'": GOOD.replace("device:", "device ="),
    "'pass:' is no field": GOOD.replace("pass=", "pass: "),
    "or a kind, ' -> ' and backends": GOOD.replace("->", ""),
}


@pytest.mark.parametrize("reason", IGNORED)
def test_a_bad_table_is_ignored_with_one_warning(follow, capfd, reason):
    path = follow(IGNORED[reason])
    backends_that_run(TINY)
    assert fused_order(inputs_of(TINY).explain()) == DEFAULT
    (warning,) = capfd.readouterr().err.splitlines()
    assert f"the table {path} is ignored" in warning and reason in warning
    assert reason in find_tables(CPU).tables[0].complaint


@pytest.mark.parametrize(
    "place, piece, count",
    [
        ("end", "\n", 15_000_000),
        ("end", "a:\n", 5_000_000),
        ("end", "x", 15_000_000),
        ("end", "x ", 20_000_000),
        *((place, "7", 500_000) for place in ("1", "cpu", "bf16", "none", "head", "ck-v2", "0us")),
    ],
)
def test_a_huge_table_is_refused_quickly_and_briefly(follow, place, piece, count):
    follow(GOOD.replace(place, piece * count, 1))
    started = time.process_time()
    complaint = find_tables(CPU).tables[0].complaint
    assert time.process_time() - started < 5
    assert 0 < len(complaint) < 250


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo, lambda path: None])
def test_a_named_table_that_is_no_file_is_reported(tmp_path, monkeypatch, capfd, make):
    make(tmp_path / "table")
    monkeypatch.setenv("NVTE_BACKEND_TABLE", str(tmp_path / "table"))
    assert fused_order(inputs_of(TINY).explain()) == DEFAULT
    assert f"{tmp_path / 'table'} is ignored" in capfd.readouterr().err


def test_a_table_is_for_one_model_of_gpu(follow, emulated_gpu, capfd):
    row = f"pass=forward {TINY_KIND} -> aotriton=1us ck-v2=2us ck-v3=3us"
    follow(table_text(row, device="gfx942-304cu"))
    is_its_own = emulated_gpu == "gfx942"
    assert (fused_order(inputs_of(TINY).explain())[0] == "aotriton") == is_its_own
    assert ("this device is gfx950-256cu" in capfd.readouterr().err) != is_its_own


def test_your_own_table_wins_over_the_shipped_one(tmp_path):
    """In a copy of the package that ships a table for the CPU, with yours in its default place."""
    ignored = shutil.ignore_patterns("*.images", "__pycache__")
    copy = shutil.copytree(PACKAGE, tmp_path / PACKAGE.name, ignore=ignored)
    (copy / "lib/tables").mkdir(exist_ok=True)
    (copy / "lib/tables/cpu.txt").write_text(table_text(V2_FIRST, V2_FIRST.replace("for", "back")))
    own = tmp_path / ".config/transformer_engine_rocm/tables" / f"{find_tables(CPU).model}.txt"
    own.parent.mkdir(parents=True)
    own.write_text(table_text(f"pass=forward {TINY_KIND} -> ck-v3=1us ck-v2=2us"))
    script = f"""
import os
from command_line import fused_order, inputs_of
for os.environ["NVTE_BACKEND_TABLE"] in ("", "shipped", "0"):
    explanation = inputs_of({TINY!r}).explain()
    print(*(fused_order(explanation, each)[0] for each in ("forward", "backward")))
"""
    changes = {"HOME": str(tmp_path), "XDG_CONFIG_HOME": "", "PYTHONPATH": str(VERSION_1.parent)}
    output = subprocess.check_output(
        [sys.executable, "-c", script], cwd=tmp_path, env=os.environ | changes, text=True
    )
    assert output.splitlines() == ["ck-v3 ck-v2", "ck-v2 ck-v2", "ck-v3 ck-v3"]


@pytest.mark.parametrize("path", sorted(SHIPPED.glob("*.txt")), ids=lambda path: path.name)
def test_a_shipped_table_is_installed_and_opens(follow, path):
    text = path.read_text()
    assert (PACKAGE / "lib/tables" / path.name).read_text() == text
    follow(text.replace(f"device: {path.stem}\n", "device: cpu\n"))
    table = find_tables(CPU).tables[0]
    assert not table.complaint and len(table.rows) == text.count(" -> ")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_hopper_decodes_and_trains_on_ck_v3(dtype):
    if find_tables(torch.device("cuda")).architecture != "sm_90":
        pytest.skip("needs a Hopper GPU")
    Target("ck-v3", "cuda").or_skip()
    step = f"--dtype {dtype} --seq-len 3 --kv-len 9000 --kv-heads 2 --head-dim 64 --forward-only"
    assert backends_that_run(step, device="cuda") == ["ck-v3"]
    assert backends_that_run(f"--dtype {dtype}", device="cuda") == ["ck-v3", "ck-v3"]
