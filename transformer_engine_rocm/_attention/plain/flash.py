"""PyTorch's fused `scaled_dot_product_attention` kernels, for the calls that they get right."""

import operator
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from ..._base.extension import native
from ..._base.internals import run_at_trace_time, sdpa_choice, without_dispatch_modes
from ..._base.tracing import is_eager
from ..needs import Takes
from ..problem import Problem, Result, head_count, row_count
from ..sequences import Side, locate

KERNEL = "scaled_dot_product_attention"
_MAX_GRID_AXIS = 65535
_ALIGNMENT = 8
_TAKES = Takes("a causal mask", "a padding mask", "lengths", "deterministic mode")
_WHY_NOT = {"dropout": ", whose rate they round but do not rescale by"}


def refusals(problem: Problem) -> list[str]:
    q = problem.q
    causal = problem.window_right == 0
    paddings = problem.padding_q, problem.padding_kv, problem.cu_seqlens_q
    padded = any(each is not None for each in paddings)
    square = row_count(q, problem.q_format) == row_count(problem.k, problem.kv_format)
    # Right padding shared by both sides hides no key that the causal mask leaves visible.
    shares_lengths = problem.cu_seqlens_q is not None and (
        problem.cu_seqlens_q is problem.cu_seqlens_kv
    )
    largest_axis = max(problem.batch, head_count(q, problem.q_format))
    unsupported = {
        "packed batches": "thd" in (problem.q_format, problem.kv_format),
        "a sliding window": problem.window_left < 0 and problem.window_right > 0,
        "a causal mask with this padding": causal and padded and not shares_lengths,
        "a bottom-right causal mask on unequal lengths": (
            causal and problem.bottom_right and not square
        ),
        "fp32 on a GPU, whose gradients lose accuracy on large scores": (
            q.is_cuda and q.dtype == torch.float32
        ),
        "a deterministic backward on a GPU": (
            problem.deterministic and problem.needs_backward and q.is_cuda
        ),
        "a scale that is not positive": problem.scale <= 0,
        "empty inputs": q.numel() == 0 or problem.k.numel() == 0,
        "more than 65535 sequences or heads": q.is_cuda and largest_axis > _MAX_GRID_AXIS,
    }
    if needs := _TAKES.lacks(problem) + [what for what, applies in unsupported.items() if applies]:
        return [
            f"PyTorch's kernels are not used for {need}{_WHY_NOT.get(need, '')}" for need in needs
        ]
    head_dims = operator.index(q.shape[-1]), operator.index(problem.v.shape[-1])
    reason = _ask_pytorch(q.device, q.dtype, *head_dims, problem.needs_backward)
    return [reason] if reason else []


@run_at_trace_time
def _ask_pytorch(
    device: torch.device, dtype: torch.dtype, head_dim_qk: int, head_dim_v: int, backward: bool
) -> str:
    """Why PyTorch cannot serve these tensors with a fused kernel; empty if it can.

    Asking with a mask and unequal lengths finds its most general kernel. `sdpa_kernel` would be
    the direct way to rule out its quadratic path, but that changes every other thread's choice.
    """
    if device.type not in ("cpu", "cuda"):
        return f"PyTorch's kernels are not used on {device.type}"
    if (
        device.type == "cuda"
        and backward
        and not native.flags()["NVTE_ALLOW_NONDETERMINISTIC_ALGO"]
    ):
        return "its backward ignores NVTE_ALLOW_NONDETERMINISTIC_ALGO=0"
    with without_dispatch_modes():
        q, k, v, mask = (
            torch.empty(1, 1, *shape, dtype=dtype, device=device, requires_grad=backward and n == 0)
            for n, shape in enumerate(
                [(8, head_dim_qk), (16, head_dim_qk), (16, head_dim_v), (1, 16)]
            )
        )
        choice = sdpa_choice(q, k, v, mask)
    if choice in (SDPBackend.MATH.value, SDPBackend.ERROR.value):
        return f"PyTorch has no fused kernel for {dtype} heads of {head_dim_qk}/{head_dim_v} here"
    return ""


def attend(problem: Problem) -> Result:
    queries, keys = locate(problem)
    q, k, v = queries.gather(problem.q), keys.gather(problem.k), keys.gather(problem.v)
    k, v, shared_v = _centred(k, v, keys)
    ratio = q.shape[1] // k.shape[1]
    if ratio > 1:
        k, v = k.repeat_interleave(ratio, 1), v.repeat_interleave(ratio, 1)
    causal = bool(problem.window_right == 0)
    visible = is_keyless = None
    if keys.is_token is not None and not causal:
        # A sequence without keys attends to its zeroed padding, and its output is dropped.
        is_keyless = (keys.length <= 0)[:, :, None, None]
        visible = keys.is_token[:, None, None, :] | is_keyless
    out = torch.nn.functional.scaled_dot_product_attention(
        _aligned(q), _aligned(k), _aligned(v), visible, is_causal=causal, scale=problem.scale
    )
    if out.is_cuda and out.requires_grad and is_eager(q, k, v):
        out.register_hook(partial(_with_strides, strides=out.stride()))  # type: ignore[no-untyped-call]
    if shared_v is not None:
        out = out + shared_v.repeat_interleave(ratio, 1)
    if is_keyless is not None:
        out = out.masked_fill(is_keyless, 0.0)
    return queries.scatter(out), None, None


def _centred(k: Tensor, v: Tensor, side: Side) -> tuple[Tensor, Tensor, Tensor | None]:
    """K and V without what all tokens have in common, whose rounding would drown dQ; and V's."""
    if k.dtype == torch.float32:
        return k, v, None
    shared_v = _shared_part(v, side)
    return k - _shared_part(k, side), v - shared_v, shared_v


def _shared_part(rows: Tensor, side: Side) -> Tensor:
    """The tokens' mean in the channels where it exceeds their spread, so that little is rounded."""
    rows = rows.detach()
    count = side.rows if side.is_token is None else side.is_token.sum(1)[:, None, None, None]
    mean = rows.sum(2, keepdim=True, dtype=torch.float32) / count
    mean_square = (
        torch.linalg.vector_norm(rows, dim=2, keepdim=True, dtype=torch.float32) ** 2 / count
    )
    return mean.where(2 * mean**2 > mean_square, 0).to(rows.dtype)


def _with_strides(d_out: Tensor, strides: tuple[int, ...]) -> Tensor:
    """PyTorch's cuDNN backward faults, or returns NaN, on a gradient laid out unlike the output."""
    if d_out.stride() == strides and d_out.storage_offset() % _ALIGNMENT == 0:
        return d_out
    return d_out.new_empty_strided(d_out.shape, strides).copy_(d_out)


def _aligned(tensor: Tensor) -> Tensor:
    if is_eager(tensor) and tensor.stride(3) == 1:
        steps = (tensor.storage_offset(), *tensor.stride()[:3])
        if all(step % _ALIGNMENT == 0 for step in steps) and 0 not in steps[1:]:
            return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
