import pytest
import torch
from judge import Target


@pytest.fixture
def hopper(monkeypatch):
    """Hopper's kernels on a real GPU, in the built-in order."""
    monkeypatch.setenv("NVTE_BACKEND_TABLE", "0")
    if torch.version.hip or torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    return Target("ck-v3", "cuda").or_skip()
