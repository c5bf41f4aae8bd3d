"""Has an emulated GPU serve the product's calls on CPU tensors.

The product knows nothing of this. The calls into its binding are wrapped so that they name a GPU,
and so that the tensors whose addresses they take are that GPU's only live memory.
"""

import contextlib
import ctypes
import functools
import importlib
import inspect
import os
import shlex
import sys
from pathlib import Path
from unittest import mock

import toolchain
import torch
from torch.overrides import TorchFunctionMode

# Where each function of the binding takes the context that names its device.
CONTEXT_POSITIONS = {
    "run": 3,
    "explain": 3,
    "dropout_mask": 2,
    "tables": 0,
    "cast_to_fp8": 2,
    "fp8_family": 0,
    "layer_image": 1,
    "launch_layer": 3,
}
# How many instructions a wave runs before the next one has its turn.
TURN, UNTIL_BARRIER = 64, 2**31 - 1
# Arguments of `schedule` that bring out races.
HARSH_SCHEDULES = {
    "each warp alone": {"turn": UNTIL_BARRIER},
    "reversed": {"turn": UNTIL_BARRIER, "reverse": True, "eager_lds_loads": True},
    "short turns": {"turn": 3, "eager_lds_loads": True},
}
# The product finds one runtime in a process, and keeps it: this is the stand-in's vendor.
_vendor = "nvidia" if os.environ.get("EMULATED_GPU") == toolchain.HOPPER else None


def _binding():
    # Imported late, because under `run` importing the product imports this module.
    return importlib.import_module("transformer_engine_rocm._native")


def image_folder(architecture):
    installed = Path(_binding().__file__).with_name("lib") / "aotriton.images"
    return Path(os.environ.get("NVTE_AOTRITON_IMAGE_DIR") or installed) / architecture


@functools.cache
def absence():
    """Why the tests on emulated AMD GPUs cannot run in this process, or None."""
    if _vendor == "nvidia":
        return "the emulated AMD GPUs cannot share a process with the emulated Hopper"
    if torch.version.hip or torch.cuda.is_available():
        return "the emulated AMD GPUs cannot share a process with a real GPU's runtime"
    missing = toolchain.missing_tools()
    missing += [
        f"{each} images" for each in ("gfx942", "gfx950") if not image_folder(each).is_dir()
    ]
    return (
        f"the emulated AMD GPUs need {', '.join(missing)}: {toolchain.REMEDY}" if missing else None
    )


def hopper_absence():
    """Why the tests on the emulated Hopper cannot run in this process, or None."""
    if os.environ.get("EMULATED_GPU") != toolchain.HOPPER:
        return "the emulated Hopper needs a process of its own: run make hopper"
    return None


def _choose_vendor(vendor):
    global _vendor
    if _vendor not in (None, vendor):
        raise RuntimeError("the emulated Hopper and AMD GPUs cannot share a process")
    _vendor = vendor


@functools.cache
def stand_in():
    """Loads the stand-in libamdhip64 or libcuda, which the product then finds in its process."""
    if _vendor == "nvidia":
        if torch.version.hip or torch.cuda.is_available():
            raise RuntimeError(
                "the emulated Hopper cannot share a process with a real GPU's runtime"
            )
        finder = [sys.executable, "-I", toolchain.HERE / "hopper" / "find_ptx.py"]
        os.environ["EMULATOR_FIND_PTX"] = shlex.join(map(str, finder))
        library = ctypes.CDLL(str(toolchain.build_hopper()))
    else:
        _choose_vendor("amd")
        library = ctypes.CDLL(str(toolchain.build()))
        library.hipGetErrorString.restype = ctypes.c_char_p
    library.emulator_lend.argtypes = ctypes.c_void_p, ctypes.c_size_t
    library.emulator_reclaim.argtypes = (ctypes.c_void_p,)
    library.emulator_complaints.restype = ctypes.c_char_p
    return library


def find_device(model):
    _choose_vendor("nvidia" if model == toolchain.HOPPER else "amd")
    device = stand_in().emulator_find_device(model.encode())
    if device < 0:
        raise ValueError(f"there is no emulated {model}")
    return device


def span_in_bytes(tensor):
    if tensor.numel() == 0:
        return 0
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


class LendingTensors(TorchFunctionMode):
    """While it lasts, each tensor whose address is taken is live, from first to last element."""

    def __init__(self):
        super().__init__()
        self.lent = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function is torch.Tensor.data_ptr:
            stand_in().emulator_lend(result, span_in_bytes(args[0]))
            self.lent.append(result)
        return result

    def __exit__(self, *exception):
        for address in self.lent:
            stand_in().emulator_reclaim(address)
        return super().__exit__(*exception)


def _on_device(function, context_position, device):
    @functools.wraps(function)
    def call(*arguments):
        arguments = list(arguments)
        dtype, _, stream, threads, deterministic, _, *rest = arguments[context_position]
        tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
        arguments[context_position] = dtype, device, stream, threads, deterministic, tf32, *rest
        with LendingTensors():
            return function(*arguments)

    return call


def emulated(model):
    """A context in which gfx942, gfx942-mi308, gfx950, gfx90a or sm_90 serves CPU tensors."""
    device = find_device(model)
    wrapped = {
        name: _on_device(inspect.unwrap(getattr(_binding(), name)), position, device)
        for name, position in CONTEXT_POSITIONS.items()
    }
    return mock.patch.multiple(_binding(), create=True, emulated_model=model, **wrapped)


def serving_model():
    """The emulated GPU that serves CPU tensors now, if any does."""
    return getattr(_binding(), "emulated_model", None)


@contextlib.contextmanager
def schedule(*, turn=TURN, reverse=False, eager_lds_loads=False):
    """Changes timings that the hardware is free to choose.

    See `Schedule` in device/dispatch.h and hopper/device/launch.h. Hopper's LDS is shared memory.
    """
    stand_in().emulator_set_schedule(turn, reverse, eager_lds_loads)
    try:
        yield
    finally:
        stand_in().emulator_set_schedule(TURN, False, False)


@contextlib.contextmanager
def running_past_traps():
    """On an AMD GPU, goes on after a failed assertion, to show what the later kernels would do."""
    stand_in().emulator_run_past_traps(True)
    try:
        yield
    finally:
        stand_in().emulator_run_past_traps(False)


def complaints(image):
    """Why some instructions of an image could not run, a line for each reason."""
    return stand_in().emulator_complaints(image).decode()
