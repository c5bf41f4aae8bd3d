"""The libaotriton that AOTRITON_PATH names, on an emulated gfx942."""

import os
import re
from pathlib import Path

import emulation
import pytest
import torch
from judge import make_inputs, run
from library_cases import (
    CAUSAL,
    FOR_EVERY_RELEASE,
    FOR_LATER_RELEASES,
    PACKED,
    whose,
)
from vendor_harness import served

import transformer_engine_rocm.pytorch as te
from transformer_engine_rocm.__main__ import main

INSTALLATION = os.environ.get("AOTRITON_PATH")
# Without the `emulated` marker where they skip, since that may forbid skipping.
pytestmark = (
    pytest.mark.emulated
    if INSTALLATION
    else pytest.mark.skip(reason="set AOTRITON_PATH to test with AMD's libaotriton")
)


@pytest.fixture(scope="module")
def plugin(tmp_path_factory):
    file = tmp_path_factory.mktemp("plugin") / "plugin.so"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NVTE_AOTRITON_PLUGIN", str(file))
        assert main(["build-aotriton"]) == 0
    return file


@pytest.fixture(autouse=True)
def library(clean_environment, plugin, monkeypatch):
    monkeypatch.setenv("NVTE_AOTRITON_PLUGIN", str(plugin))
    monkeypatch.setenv("NVTE_AOTRITON_USES_LIBRARY", "1")
    with emulation.emulated("gfx942"):
        yield


# Long enough for tiles that need no mask.
LONG = [
    CAUSAL.but(queries=700, batch=1),
    CAUSAL.but(queries=700, batch=1, window=(200, 0), layout="3hd"),
    PACKED.but(lengths_q=(600, 0, 300, 5), window=(150, 0)),
]


@pytest.mark.parametrize("case", FOR_EVERY_RELEASE + LONG, ids=repr)
def test_both_passes(case):
    assert set(whose(served(case, "aotriton"))) == {"AMD's"}


@pytest.mark.parametrize("case", FOR_LATER_RELEASES, ids=repr)
def test_what_0_11_leaves_to_our_images(case):
    config = Path(INSTALLATION, "include/aotriton/config.h").read_text()
    is_later = int(re.search(r"VERSION_MINOR (\d+)", config)[1]) > 11
    assert whose(served(case, "aotriton")) == ["AMD's" if is_later else "ours"] * 2


def test_deterministic_backward_does_not_depend_on_the_order_of_blocks():
    inputs = make_inputs(CAUSAL.but(deterministic=True), "cpu")
    first = run(inputs, "aotriton")
    with emulation.schedule(reverse=True):
        second = run(inputs, "aotriton")
    assert all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.parametrize(
    "offsets", [(0, 180, 20, 340, 1), (-5, 70, 9000, 9001, 2**31 - 1), (0, 0, 0, 0, 182)]
)
def test_bad_offsets_stay_inside_the_tensors(offsets):
    """The emulator stops at an access outside them."""
    inputs = make_inputs(PACKED, "cpu")
    inputs.length_arguments["cu_seqlens_q"].copy_(torch.tensor(offsets))
    with te.record_attention() as calls, emulation.running_past_traps():
        run(inputs, "aotriton")
    assert whose(call.kernel for call in calls) == ["AMD's"] * 2
