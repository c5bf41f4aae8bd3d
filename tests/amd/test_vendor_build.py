"""The build of AMD's images, where something that it needs is missing or wrong."""

import itertools
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from judge import make_inputs
from vendor_harness import CAUSAL, explain, reasons, served

from build_tools.cache import cache_folder
from ck_backend.amd.images import composable
from ck_backend.amd.images.instances import Instance, instances
from ck_backend.amd.images.sources import WHEEL_SHA256

ROOT = Path(__file__).parents[2]


def build(output, *options, architecture="gfx942", **environment):
    command = [sys.executable, "-m", "ck_backend.amd.images", f"--arch={architecture}"]
    return subprocess.run(
        [*command, f"--output={output}", *options],
        cwd=ROOT,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )


def test_without_clang_ck_v3_works_and_explain_says_what_is_missing(
    emulated_gpu, monkeypatch, tmp_path
):
    done = build(tmp_path, "--compiler=no-such-clang", architecture=emulated_gpu)
    assert done.returncode == 0, done.stderr
    monkeypatch.setenv("NVTE_CK_IMAGE_DIR", str(tmp_path))
    assert "install clang-22" in reasons(explain(make_inputs(CAUSAL, "cpu")), "ck-v2", "forward")
    served(CAUSAL, "ck-v3")
    for name in ("aiter", "composable_kernel"):
        assert "Advanced Micro Devices" in (tmp_path / emulated_gpu / f"LICENSE.{name}").read_text()


def test_an_instance_that_does_not_compile_is_left_out(emulated_gpu, tmp_path):
    clang = tmp_path / "clang"
    clang.write_text(
        "#!/bin/bash\n[[ $1 == --version ]] && exit\n"
        '! grep -q ALIBI "${@: -3:1}" && echo > "${!#}"\n'
    )
    clang.chmod(0o755)
    sources = cache_folder() / WHEEL_SHA256
    options = f"--compiler={clang}", "--instances=test", f"--aiter={sources}"
    done = build(tmp_path, *options, architecture=emulated_gpu, XDG_CACHE_HOME=str(tmp_path))
    assert "ck_fwd_hd64_bf16_mask_alibi did not compile" in done.stderr
    assert (
        len(list((tmp_path / emulated_gpu).glob("ck_*")))
        == len(instances("test", emulated_gpu)) - 2
    )


@pytest.mark.parametrize(("jobs", "largest"), [(1, 8), (16, 4), (64, 1)])
def test_batches_keep_every_job_busy(jobs, largest):
    wanted = instances("default", "gfx950")
    batches = composable._batches(wanted, jobs)
    assert Counter(itertools.chain(*batches)) == Counter(wanted)
    assert max(map(len, batches)) == largest
    assert all(len({each.direction for each in batch}) == 1 for batch in batches)


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("head_dim", [64, 128])
def test_default_instances_serve_common_training(dtype, head_dim):
    biases = ("none", "alibi", "bias") if dtype == "bf16" else ("none", "alibi")
    for direction, bias, dropout in itertools.product(("fwd", "bwd"), biases, (False, True)):
        wanted = Instance("gfx942", direction, dtype, head_dim, True, bias, dropout)
        assert wanted in instances("default", "gfx942")


def test_without_the_wheel_the_build_goes_on(tmp_path):
    offline = {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": ""}
    assert build(tmp_path, XDG_CACHE_HOME=str(tmp_path), **offline).returncode == 0
    assert "NVTE_AITER_PATH" in (tmp_path / "gfx942" / "ck-v3.absent").read_text()


@pytest.mark.parametrize(("name", "message"), [("other.whl", "SHA-256"), ("", "a checkout with")])
def test_other_sources_stop_the_build(tmp_path, name, message):
    (tmp_path / "other.whl").write_bytes(b"something else")
    done = build(tmp_path, f"--aiter={tmp_path / name}")
    assert done.returncode != 0 and message in done.stderr
