"""AITER's gfx950 causal forward is only used where its race, in docs/emulator.md, cannot occur."""

import emulation
import pytest
from judge import Case, Target, check

CAUSAL = Case(batch=1, heads=1, head_dim_v=128, mask_type="causal", gradients=())


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    ("emulated_gpu", "case"),
    [
        ("gfx950", CAUSAL.but(head_dim=128, queries=256)),
        ("gfx950", CAUSAL.but(head_dim=192, queries=128)),
        ("gfx950", CAUSAL.but(head_dim=128, queries=768, mask_type="no_mask")),
        ("gfx950", CAUSAL.but(head_dim=192, queries=768, mask_type="no_mask")),
        ("gfx942", CAUSAL.but(head_dim=128, queries=768)),
    ],
    indirect=["emulated_gpu"],
    ids=repr,
)
def test_right_however_far_one_wave_runs_ahead(emulated_gpu, case, reverse):
    with emulation.schedule(turn=emulation.UNTIL_BARRIER, reverse=reverse):
        (call,) = check(case, Target(None, "cpu"))
    assert call.backend == "ck-v3"


@pytest.mark.parametrize("emulated_gpu", ["gfx950"], indirect=True)
@pytest.mark.parametrize(("head_dim", "queries"), [(128, 257), (192, 129)])
def test_a_second_tile_goes_to_another_backend(emulated_gpu, head_dim, queries):
    (call,) = check(CAUSAL.but(head_dim=head_dim, queries=queries), Target(None, "cpu"))
    assert call.backend != "ck-v3"
