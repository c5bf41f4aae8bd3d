"""`python -m transformer_engine_rocm report`."""

import getpass
import re
import socket

import pytest
import torch
from command_line import command
from judge import Target

import transformer_engine_rocm.pytorch as te
from transformer_engine_rocm._commands import check, report
from transformer_engine_rocm._commands.baseline import pytorch_attention
from transformer_engine_rocm._commands.markdown import code
from transformer_engine_rocm._commands.models import MODELS, shrunk
from transformer_engine_rocm._commands.workload import Inputs


@pytest.fixture
def run_report(tmp_path, monkeypatch, capsys):
    """On one check and small calls, unless on a GPU. Gives the exit status and the file."""
    monkeypatch.setattr(check, "_TRIALS", check._TRIALS[2:3])
    monkeypatch.setattr(report, "_CPU_SHRINKAGE", 64)
    path = tmp_path / "report.md"

    def run_report(device="cpu"):
        outcome = command(capsys, f"report --device {device} --seconds 0 --output {path}")
        return outcome.status, path.read_text()

    return run_report


def test_every_model_has_a_route_and_ratios(device, run_report):
    status, text = run_report(device)
    assert status == 0 and "0 failures. Complete." in text, text
    assert f"PyTorch {torch.__version__}" in text
    assert re.search(rf"\| {Target.general(device).backend} \| .* \| ok \| 0\.\d\d ", text)
    rows = [[cell.strip() for cell in line.split(" | ")] for line in text.splitlines()]
    for name in MODELS:
        for direction in ("forward", "backward"):
            own = {row[2]: row for row in rows if row[:2] == [f"| {name}", direction]}
            (chosen,) = (row for backend, row in own.items() if backend.endswith("*"))
            ratio = float(own["PyTorch"][3]) / float(chosen[3])
            assert float(chosen[5]) == pytest.approx(ratio, rel=0.1, abs=0.01)


@pytest.mark.parametrize("name", ["Llama", "MLA, packed", "Gemma, window", "BERT"])
def test_pytorch_is_given_the_same_call(name):
    call = shrunk(MODELS[name], 64)
    call = type(call)(**vars(call) | {"dtype": "fp32", "dropout": 0.0})
    inputs = Inputs(call, torch.device("cpu"), filled=True)
    theirs = pytorch_attention(inputs)().transpose(1, 2).flatten(2)
    ours = inputs.module(None)(*inputs.qkv, **inputs.options).view(theirs.shape)
    is_token = ours.any(-1)
    assert is_token.float().mean() >= 0.5
    torch.testing.assert_close(ours[is_token], theirs[is_token])


def test_it_names_no_path_host_or_user(run_report, monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    monkeypatch.setattr(socket, "gethostname", lambda: "node7.lab.example")
    monkeypatch.setenv("NVTE_CK_IMAGE_DIR", "secret plans/images")
    monkeypatch.setattr(report, "MODELS", {"Llama": MODELS["Llama"]})

    def fail(*_, **__):
        raise RuntimeError("ada@node7: /srv/hidden/x.so and secret plans/images/index.txt | `<b>`")

    monkeypatch.setattr(te.DotProductAttention, "forward", fail)
    status, text = run_report()
    assert status == 1 and "NVTE_CK_IMAGE_DIR=<path>" in text
    assert r"FAILED: `<name>@<name>: <path> and <path> \| '<b>'`" in text
    assert code("drops in steps of 1/256") == "`drops in steps of 1/256`"


def test_an_interrupted_report_says_where(run_report, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(report, "pytorch_attention", interrupt)
    status, text = run_report()
    assert status == 130 and "Stopped during the timing of Llama." in text and "| ok |" in text


def test_no_step_starts_after_the_time_limit(run_report, monkeypatch):
    monkeypatch.setattr(report, "_MOST_SECONDS", -1)
    status, text = run_report()
    assert status == 1 and "Time ran out before the check of ck-v3." in text


def test_on_an_amd_gpu(emulated_gpu, run_report, monkeypatch):
    monkeypatch.setattr(report, "BACKENDS", ["ck-v3"])
    monkeypatch.setattr(report, "MODELS", {"Llama": MODELS["Llama"]})
    status, text = run_report()
    assert status == 0 and re.search(r"ck-v3: `aiter_fwd\w+` \| ck-v3: `aiter_bwd", text), text
