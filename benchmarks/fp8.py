"""Time FP8 attention beside our fastest bf16 on a GPU: `python -m benchmarks.fp8`.

The FP8 forward is on inputs that are FP8 already. Both passes together start from bf16 tensors, so
they include the casts.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import transformer_engine_rocm.pytorch as te
from benchmarks.contest import median_ms, time_in_turns
from benchmarks.gpu import last_head_error
from benchmarks.inputs import Inputs, make_inputs
from benchmarks.workloads import Workload
from transformer_engine_rocm.common.recipe import Float8CurrentScaling

_LARGEST_ERROR = 0.07
_ROUNDS = 5
_RECIPE = Float8CurrentScaling(fp8_dpa=True)

WORKLOADS = (
    Workload("causal-512", 8, 512, 16, 16, 128, 128),
    Workload("causal-2k", 8, 2048, 16, 16, 128, 128),
    Workload("causal-8k", 2, 8192, 16, 16, 128, 128),
    Workload("full-8k", 2, 8192, 16, 16, 128, 128, causal=False),
    Workload("grouped-8k", 2, 8192, 32, 8, 128, 128),
    Workload("causal-32k", 1, 32768, 16, 16, 128, 128),
    Workload("d64-8k", 2, 8192, 32, 32, 64, 64),
    Workload("d256-8k", 2, 8192, 8, 8, 256, 256),
)


def _attention(w: Workload, backend: str | None) -> Callable[..., Tensor]:
    mask = "causal" if w.causal else "no_mask"
    return partial(te.attention, qkv_format="bshd", attn_mask_type=mask, backend=backend)


def _forward(w: Workload, x: Inputs, backend: str | None, in_fp8: bool) -> Callable[[], Tensor]:
    arguments = {"q": x.q.detach(), "k": x.k.detach(), "v": x.v.detach()}
    for name in "qkv" if in_fp8 else "":
        arguments[name], arguments[f"{name}_descale"] = te.cast_to_fp8(
            arguments[name], qkv_format="bshd"
        )
    return partial(_attention(w, backend), **arguments)


def _both_passes(w: Workload, x: Inputs, backend: str | None, in_fp8: bool) -> Callable[[], object]:
    def run() -> object:
        with te.autocast(in_fp8, recipe=_RECIPE):
            out = _attention(w, backend)(x.q, x.k, x.v)
        return torch.autograd.grad(out, x.trainable(), x.d_out)

    return run


def checked_passes(
    w: Workload, x: Inputs, backend: str | None, in_fp8: bool
) -> tuple[Callable[[], object], Callable[[], object]]:
    """The forward, and both passes."""
    forward, both = _forward(w, x, backend, in_fp8), _both_passes(w, x, backend, in_fp8)
    with te.record_attention() as calls:
        error = last_head_error(w, x, forward())
        both()
    expected = [in_fp8, in_fp8, in_fp8 and w.d_qk > 64]  # Narrow heads get the 16-bit backward.
    if ["fp8_" in call.kernel for call in calls] != expected:
        raise SystemExit(f"{w.name} ran {[call.kernel for call in calls]}")
    if not error < _LARGEST_ERROR:
        raise SystemExit(f"{calls[0].kernel} is off by {error:.3f} on {w.name}")
    return forward, both


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", help="for FP8; by default the selector's choice")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")

    print(f"{torch.cuda.get_device_name()}, milliseconds")
    print("              forward                both passes")
    print("workload      bf16     FP8   ratio     bf16     FP8   ratio  cast of q")
    for w in WORKLOADS:
        x = make_inputs(w)
        plain, in_fp8 = checked_passes(w, x, None, False), checked_passes(w, x, args.backend, True)
        pairs = map(partial(time_in_turns, rounds=_ROUNDS), plain, in_fp8)
        figures = " ".join(f"{bf16:8.3f}{fp8:8.3f}{bf16 / fp8:8.2f}" for bf16, fp8 in pairs)
        cast = median_ms(partial(te.cast_to_fp8, x.q, qkv_format="bshd"))
        print(f"{w.name:10}{figures}{cast:11.3f}", flush=True)


if __name__ == "__main__":
    main()
