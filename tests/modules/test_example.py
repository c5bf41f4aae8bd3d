"""examples/train_lm.py."""

import os
import re
import runpy
import statistics
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from layer_harness import fused_backend

from transformer_engine_rocm._attention.fused import formats

SCRIPT = Path(__file__).parents[2] / "examples" / "train_lm.py"
SMALL = ["--width", "64", "--context", "64", "--batch", "8"]


@pytest.fixture(scope="module")
def example():
    return SimpleNamespace(**runpy.run_path(str(SCRIPT)))


def train(example, *arguments):
    return example.train(example.parse_arguments([*SMALL, *map(str, arguments)]))


def test_learns_more_than_byte_frequencies(example, device, capsys, monkeypatch):
    monkeypatch.setenv("NVTE_FUSED_ATTN_CK", str(device == "cpu"))
    losses = train(example, "--steps", 100, "--dropout", 0.05, "--device", device)
    counts = torch.tensor(list(example.Text.open(None).read())).bincount()
    entropy = torch.special.entr(counts / counts.sum()).sum().item()
    assert statistics.fmean(losses[-10:]) < entropy - 0.5
    family = fused_backend(device).removesuffix("2")
    assert re.search(rf"forward +{family}.*\nbackward +{family}", capsys.readouterr().out)


@pytest.mark.filterwarnings("ignore:FP8 attention")
def test_fp8_ends_at_the_loss_of_bf16(example, device, capsys):
    if device == "cuda" and not formats.family_of(torch.device("cuda")):
        pytest.skip("this GPU has no FP8 kernels")
    # Any change of rounding sends a run its own way, so the longer ones are averaged over seeds.
    steps, seeds = (60, range(1)) if device == "cpu" else (150, range(6))
    arguments = ["--steps", steps, "--device", device, "--dtype", "bf16", "--sample", 0]

    def final_loss(*options):
        runs = (train(example, *arguments, *options, "--seed", seed) for seed in seeds)
        return statistics.fmean(loss for losses in runs for loss in losses[-30:])

    in_fp8 = final_loss("--fp8")
    kernel = r"(aotriton \(|ck-v3 \(hopper_)fp8_"
    # The example's heads are narrow, and so get a fused backward in 16 bits.
    on_gpu = rf"scaled_mm\nforward +{kernel}.*\nbackward +(aotriton|ck-v.) \((?!.*fp8_)"
    assert re.search(f"fp8 +{'emulated' if device == 'cpu' else on_gpu}", capsys.readouterr().out)
    assert in_fp8 == pytest.approx(final_loss(), rel=0.02)


@pytest.mark.parametrize(("dtype", "tolerance"), [("fp32", 1e-3), ("bf16", 2e-2)])
def test_loss_follows_the_unfused_run(example, device, dtype, tolerance, capsys):
    arguments = ["--steps", 25, "--lr", 2e-3, "--device", device, "--dtype", dtype]
    fused = train(example, *arguments)
    assert re.search(r"backward +(ck-v[23]|aotriton)", capsys.readouterr().out)
    unfused = train(example, *arguments, "--backend", "unfused")
    assert "backward  unfused" in capsys.readouterr().out
    assert fused == pytest.approx(unfused, abs=tolerance)
    assert fused[-1] < fused[0] - 1


def test_sample_continues_the_text_that_it_learnt(example, device, tmp_path, capsys):
    text = tmp_path / "cycle.txt"
    text.write_text("one fish, two fish, red fish, blue fish, " * 8)
    train(example, "--steps", 100, "--text", text, "--sample", 14, "--device", device)
    assert "'one fish, two fish, red '\nsample    'fish, blue fis'" in capsys.readouterr().out


def test_text_may_be_larger_than_memory(example, tmp_path, capsys):
    text = tmp_path / "sparse.txt"
    text.touch()
    os.truncate(text, 1 << 40)
    assert len(train(example, "--steps", 2, "--text", text, "--sample", 1, "--device", "cpu")) == 2
    assert "1,099,511,627,776 bytes" in capsys.readouterr().out


def test_text_may_come_from_a_pipe(example):
    reader, writer = os.pipe()
    with open(writer, "wb") as pipe:
        pipe.write(b"one fish, two fish")
    with open(reader, "rb"):
        text = example.Text(Path(f"/dev/fd/{reader}"), 4)
    assert (text.size, text.read(10, 3)) == (18, b"two")


def test_log_has_plain_lines_when_not_on_a_terminal(tmp_path):
    text = tmp_path / "shortest text.txt"
    text.write_bytes(bytes(range(191, 256)))
    command = [sys.executable, SCRIPT, *SMALL, "--steps", "3", "--text", text, "--device", "cpu"]
    run = subprocess.run(command, capture_output=True, check=True)
    assert b"\r" not in run.stdout + run.stderr
    assert re.search(rb"\nstep 3/3  loss \d\.\d+  [\d,]+ tokens/s\n", run.stdout)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--text", "missing.txt"], "cannot read missing.txt: No such file"),
        (["--text", "short.txt\r"], r"cannot read short.txt\r: No such file"),
        (["--text", "."], "cannot read .: Is a directory"),
        (["--text", "loop"], "cannot read loop: "),
        (["--text", "empty.txt"], "empty.txt is too short: it has 0 bytes"),
        (["--text", "short.txt"], "it has 64 bytes, and --context 64 needs at least 65"),
        (["--backend", "aotriton", "--device", "cpu"], "this call: aotriton: "),
        (["--backend", "fastest"], "backend is 'fastest'; expected one of"),
        (["--device", "cuda:99"], "--device cuda:99 is not here"),
    ],
)
def test_mistakes_get_one_line(example, tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    Path("empty.txt").touch()
    Path("short.txt").write_text("x" * 64)
    Path("loop").symlink_to("loop")
    assert example.main([*SMALL, *arguments]) == 1
    out, error = capsys.readouterr()
    (line,) = error.splitlines()
    assert line.startswith("error: ")
    assert message in line
    assert not out
