"""Refuses a PyTorch that the package cannot use.

That is not left to pip, which would replace a ROCm build with PyPI's one for CUDA.
"""

OLDEST_TORCH = (2, 9)
_NEED = "transformer_engine_rocm needs PyTorch {}.{} or later".format(*OLDEST_TORCH)
_REMEDY = "Install the build for your GPU, from pytorch.org or from AMD."

try:
    import torch
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError(f"{_NEED}, and found none. {_REMEDY}", name="torch") from None

if tuple(map(int, torch.__version__.split(".")[:2])) < OLDEST_TORCH:
    raise ImportError(f"{_NEED}, and found {torch.__version__}. {_REMEDY}")
