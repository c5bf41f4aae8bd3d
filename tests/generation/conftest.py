import emulation
import pytest
import torch
from judge import Target

pytest.register_assert_rewrite("decoding_cases")

MARKS = {
    "cuda": pytest.mark.gpu,
    "gfx942": pytest.mark.emulated,
    "gfx950": pytest.mark.emulated,
    "sm_90": pytest.mark.emulated_hopper,
}


def _on(backend, *gpus):
    return [pytest.param((backend, gpu), id=f"{backend}-{gpu}", marks=MARKS[gpu]) for gpu in gpus]


def _target(backend, gpu):
    if gpu != "cuda":
        with emulation.emulated(gpu):
            yield Target(backend, "cpu")
    elif backend == "ck-v3" and torch.version.hip:
        pytest.skip("ck-v3 has decoding kernels only for Hopper")
    else:
        yield Target(backend, "cuda").or_skip()


TRITON, HOPPER = _on("aotriton", "cuda", "gfx942", "gfx950"), _on("ck-v3", "cuda", "sm_90")


@pytest.fixture(params=TRITON)
def triton_target(request):
    """Our Triton images, on the GPU or on an emulated one."""
    yield from _target(*request.param)


@pytest.fixture(params=HOPPER)
def hopper_target(request):
    yield from _target(*request.param)


@pytest.fixture(params=TRITON + HOPPER)
def decoding_target(request):
    yield from _target(*request.param)
