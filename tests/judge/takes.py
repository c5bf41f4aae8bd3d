"""The calls that each backend must take, written from its documentation and not from its code."""

import os
from pathlib import Path

import emulation
import torch

from transformer_engine_rocm._attention import head_count, row_count

# The widest heads of Q and V that Hopper's kernels have for each set of features.
HOPPER_HEADS = {
    (): 256,
    ("mask",): 256,
    ("dropout", "mask"): 128,
    ("softcap", "mask"): 256,
    ("bias", "mask"): 128,
    ("bias", "dropout", "mask"): 128,
    ("softcap",): 256,
    ("bias",): 128,
    ("alibi",): 128,
    ("dropout",): 256,
    ("alibi", "dropout"): 128,
    ("bias", "dropout"): 128,
    ("alibi", "mask"): 128,
    ("alibi", "dropout", "mask"): 128,
    ("softcap", "dropout"): 128,
}


def hardware(device):
    """What serves the device's tensors: "cpu", or a GPU's architecture."""
    if device == "cpu":
        return (emulation.serving_model() or "cpu").partition("-")[0]
    if torch.version.hip:
        return torch.cuda.get_device_properties(device).gcnArchName.partition(":")[0]
    return "sm_{}{}".format(*torch.cuda.get_device_capability(device))


def has_ck_v3(device):
    if (name := hardware(device)) != "cpu":
        return name in ("sm_90", "gfx942", "gfx950")
    is_allowed = os.environ.get("NVTE_CPU_ISA", "").lower() in ("", "avx512_bf16", "amx")
    return is_allowed and "avx512_bf16" in Path("/proc/cpuinfo").read_text()


def must_take(backend, problem):
    device = problem.q.device.type
    name = hardware(device)
    if backend == "flash":
        return _pytorch_takes(problem)
    if backend == "ck-v3" and not has_ck_v3(device):
        return False
    if backend == "ck-v3" and name == "cpu":
        return problem.q.dtype == torch.bfloat16
    if backend == "ck-v3" and name == "sm_90":
        return _hopper_takes(problem)
    if backend in ("ck-v3", "ck-v2") and name.startswith("gfx"):
        return _amd_takes(problem)
    return True


def _is_ordinary(problem):
    """16 bits, tensors that vector loads can read, and no pages."""
    tensors = (problem.q, problem.k, problem.v)
    return (
        problem.q.dtype != torch.float32
        and all(_is_aligned(tensor) for tensor in tensors)
        and problem.page_table is None
        and 1e-12 < problem.scale < 1e12
    )


def _is_expanded(tensor):
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return any(size > 1 and step == 0 for size, step in axes)


def _is_aligned(tensor):
    axes = zip(tensor.shape[:-1], tensor.stride()[:-1], strict=True)
    return (
        tensor.numel() > 0
        and tensor.shape[-1] % 8 == 0
        and tensor.stride(-1) == 1
        and tensor.data_ptr() % 16 == 0
        and all(size == 1 or (0 < size * step < 2**30 and step % 8 == 0) for size, step in axes)
    )


def _features(problem):
    masks = (problem.mask, problem.mask_tiles, problem.padding_q, problem.padding_kv)
    used = {
        "bias": problem.bias is not None,
        "alibi": problem.bias_type == "alibi",
        "softcap": problem.softcap > 0,
        "dropout": problem.dropout > 0,
        "mask": any(mask is not None for mask in masks),
    }
    return tuple(name for name, is_used in used.items() if is_used)


def _lengths(problem):
    return row_count(problem.q, problem.q_format), row_count(problem.k, problem.kv_format)


def _is_deterministic(problem):
    by_flag = os.environ.get("NVTE_ALLOW_NONDETERMINISTIC_ALGO") == "0"
    return by_flag or problem.deterministic or torch.are_deterministic_algorithms_enabled()


def _hopper_takes(problem):
    widest = HOPPER_HEADS.get(_features(problem), 0)
    if "mask" in _features(problem) and _lengths(problem)[0] <= 16:  # It may be decoding.
        return False
    if (bias := problem.bias) is not None:
        has_lengths = problem.cu_seqlens_q is not None or problem.cu_seqlens_kv is not None
        if not bias.numel() or _is_expanded(bias) or bias.shape[2:] != _lengths(problem):
            return False
        if _is_deterministic(problem) and (has_lengths or "mask" in _features(problem)):
            return False
    return (
        _is_ordinary(problem)
        and max(problem.q.shape[-1], problem.v.shape[-1]) <= widest
        and problem.dropout < 0.999
        and (problem.softcap == 0 or 1e-12 < problem.softcap < 1e12)
    )


def _amd_takes(problem):
    """What both of AMD's families take in every build. tests/amd holds each to the rest."""
    queries, keys = _lengths(problem)
    return (
        _is_ordinary(problem)
        and _is_plain(problem)
        and problem.q.dtype == torch.bfloat16
        and problem.q.shape[-1] == problem.v.shape[-1] == 128
        and all(tensor.is_contiguous() for tensor in (problem.q, problem.k, problem.v))
        and queries == keys > 16
    )


def _is_plain(problem):
    return (
        not _features(problem)
        and problem.softmax_type == "vanilla"
        and problem.cu_seqlens_q is None
        and problem.cu_seqlens_kv is None
        and problem.window_left < 0
        and problem.window_right <= 0
        and not problem.wants_row_max
        and not _is_deterministic(problem)
    )


def _pytorch_takes(problem):
    queries, keys = _lengths(problem)
    return (
        _is_ordinary(problem)
        and _is_plain(problem)
        and not problem.wants_lse
        and problem.q.shape[-1] == problem.v.shape[-1] <= 128
        and max(problem.batch, head_count(problem.q, problem.q_format)) <= 65535
        and (queries == keys or not problem.bottom_right)
    )
