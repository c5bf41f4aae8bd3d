"""For fixtures that run a test on the real GPU, "cuda", and on emulated ones."""

import contextlib

import emulation
import pytest

MARKS = {
    "gfx942": pytest.mark.emulated,
    "gfx950": pytest.mark.emulated,
    "sm_90": pytest.mark.emulated_hopper,
    "cuda": pytest.mark.gpu,
}
TRITON_GPUS = ("gfx942", "gfx950", "cuda")


def _on(backend, gpus):
    return [pytest.param((backend, gpu), id=f"{backend}-{gpu}", marks=MARKS[gpu]) for gpu in gpus]


TRITON, HOPPER = _on("aotriton", TRITON_GPUS), _on("ck-v3", ("sm_90", "cuda"))


@contextlib.contextmanager
def serving(gpu):
    """Gives the device whose tensors that GPU serves meanwhile."""
    if gpu == "cuda":
        yield "cuda"
        return
    with emulation.emulated(gpu):
        yield "cpu"
