"""Loads the compiled module."""

# First, so that the library shares the OpenMP and GPU runtimes that PyTorch brings.
import torch  # noqa: F401

try:
    import transformer_engine_rocm._native as native
except ImportError as error:
    raise ImportError(
        f"The compiled part of transformer_engine_rocm is not built for this Python ({error}). "
        "Run `pip install .` in the source folder, or `pip install -e .` to import from it."
    ) from error

__all__ = ["native"]
