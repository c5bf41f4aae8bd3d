"""Pins down the race in AITER's gfx950 causal forward that docs/emulator.md describes."""

import re
import shutil
import zlib
from pathlib import Path

import emulation
import pytest
from judge import Case, Target, check

import transformer_engine_rocm

pytestmark = pytest.mark.parametrize("emulated_gpu", ["gfx950"], indirect=True)

IMAGE = "aiter_fwd_hd128_bf16_causal.hsaco"
TWO_TILES = Case(batch=1, heads=1, queries=512, head_dim=128, mask_type="causal", gradients=())
TARGET = Target("ck-v3", "cpu")
S_NOP, S_BARRIER = bytes.fromhex("000080bf"), bytes.fromhex("00008abf")
# The first s_nop of the loop over tiles, before it loads Q.
TOP_OF_TILE = 0x268C


@pytest.mark.parametrize("eager_lds_loads", [False, True])
@pytest.mark.parametrize("reverse", [False, True])
def test_right_while_waves_stay_close(emulated_gpu, reverse, eager_lds_loads):
    with emulation.schedule(turn=256, reverse=reverse, eager_lds_loads=eager_lds_loads):
        check(TWO_TILES, TARGET)


def test_wrong_if_one_wave_runs_far_ahead(emulated_gpu):
    with (
        emulation.schedule(turn=emulation.UNTIL_BARRIER),
        pytest.raises(AssertionError, match="out is off by"),
    ):
        check(TWO_TILES, TARGET)


def test_a_barrier_between_tiles_cures_it(emulated_gpu, tmp_path, monkeypatch):
    installed = Path(transformer_engine_rocm.__file__).with_name("lib") / "ck.images"
    folder = shutil.copytree(installed / "gfx950", tmp_path / "gfx950")
    code = bytearray((folder / IMAGE).read_bytes())
    assert code[TOP_OF_TILE : TOP_OF_TILE + 4] == S_NOP
    code[TOP_OF_TILE : TOP_OF_TILE + 4] = S_BARRIER
    (folder / IMAGE).write_bytes(code)
    index = folder / "index.txt"
    checksum = rf"(file={IMAGE} bytes=\d+ crc32=)\d+"
    index.write_text(re.sub(checksum, rf"\g<1>{zlib.crc32(code)}", index.read_text()))
    monkeypatch.setenv("NVTE_CK_IMAGE_DIR", str(tmp_path))
    for reverse in (False, True):
        with emulation.schedule(turn=emulation.UNTIL_BARRIER, reverse=reverse):
            check(TWO_TILES, TARGET)
