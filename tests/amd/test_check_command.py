"""`python -m transformer_engine_rocm check`."""

import re

import pytest
from judge import FUSED, Target

from transformer_engine_rocm import _native
from transformer_engine_rocm.__main__ import main


def rows(output, backend, verdict):
    return re.findall(rf"^{backend} .* {verdict} .*$", output, re.MULTILINE)


def test_on_this_machine(device, capsys):
    status = main(["check", "--device", device])
    output = capsys.readouterr().out
    assert status == 0, output
    assert len(rows(output, Target.general(device).backend, "ok")) == 12
    assert rows(output, "flash", "ok") and rows(output, "unfused", "ok")


def test_on_an_amd_gpu(emulated_gpu, capsys):
    status = main(["check", "--device=cpu", *(f"--backend={each}" for each in FUSED)])
    output = capsys.readouterr().out
    assert status == 0, output
    assert [len(rows(output, backend, "ok")) for backend in FUSED] == [8, 10, 12]
    assert "aiter_bwd" in output and "ck_bwd" in output


@pytest.mark.parametrize("factor", [1.1, float("nan")])
def test_a_wrong_gradient_fails(monkeypatch, capsys, factor):
    run_pass = _native.run

    def spoil(problem, direction, buffers, *rest):
        answer = run_pass(problem, direction, buffers, *rest)
        if direction:
            buffers[6].mul_(factor)
        return answer

    monkeypatch.setattr(_native, "run", spoil)
    assert main(["check", "--device=cpu", "--backend=ck-v2"]) == 1
    assert " dv " in rows(capsys.readouterr().out, "ck-v2", "FAILED")[0]


def test_checking_nothing_is_a_failure(capsys):
    assert main(["check", "--device=cpu", "--backend=aotriton"]) == 1
    assert "runs only on GPUs" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["cuda:99", "meta", "gpu"])
def test_an_absent_device_is_an_error(capsys, name):
    with pytest.raises(SystemExit):
        main(["check", "--device", name])
    assert repr(name) in capsys.readouterr().err
