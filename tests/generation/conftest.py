import pytest
import torch
from judge import Target
from judge.gpus import HOPPER, TRITON, serving

pytest.register_assert_rewrite("decoding_cases")


def _target(backend, gpu):
    if backend == "ck-v3" and torch.version.hip:
        pytest.skip("ck-v3 has decoding kernels only for Hopper")
    with serving(gpu) as device:
        yield Target(backend, device).or_skip()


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
