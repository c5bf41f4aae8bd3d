"""What `torch.nn.attention.activate_flash_attention_impl("transformer_engine_rocm")` installs.

It replaces `scaled_dot_product_attention` itself. Replacing only the flash operator under it would
miss masks, fp32, and every call for which PyTorch prefers cuDNN.
"""

import threading
from typing import Any

import torch
from torch import Tensor
from torch.nn import attention

from .. import _attention
from .._attention import Problem
from .._base.internals import forget_dispatch
from .._base.tracing import is_transformed

_NAME = "scaled_dot_product_attention"
_OPERATOR = getattr(torch.ops.aten, _NAME).default


class _Thread(threading.local):
    is_attending = False  # Our `flash` backend calls the operator too.


_thread = _Thread()


class _Override:
    def __init__(self) -> None:
        self._library: Any = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
        for key in ("AutogradCPU", "AutogradCUDA", "CPU", "CUDA"):
            self._library.impl(_NAME, _attend, key)  # type: ignore[no-untyped-call]
        forget_dispatch(_OPERATOR)

    def remove(self) -> None:
        self._library = None
        forget_dispatch(_OPERATOR)


def _attend(*arguments: Any, **options: Any) -> Any:
    # Whoever has turned PyTorch's flash kernel off wants one of the others.
    is_wanted = not _thread.is_attending and torch.backends.cuda.flash_sdp_enabled()  # type: ignore[no-untyped-call]
    # Under torch.func this runs below the level at which our derivatives could be applied.
    problem = _describe(*arguments, **options) if is_wanted and not is_transformed() else None
    if problem is None:
        return _OPERATOR.decompose(*arguments, **options)
    _thread.is_attending = True
    try:
        out = _attention.attend(problem)[0]
    finally:
        _thread.is_attending = False
    return out.transpose(1, 2) if problem.q_format == "bshd" else out


def _describe(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Problem | None:
    """None for a call that PyTorch is to serve, or to refuse in its own words."""
    if not q.ndim == k.ndim == v.ndim == 4 or (is_causal and attn_mask is not None):
        return None
    # A wrapper such as DTensor has rules for PyTorch's operators alone.
    if hasattr(q, "__tensor_flatten__") or not (enable_gqa or q.shape[1] == k.shape[1]):
        return None
    # As PyTorch's does, the output keeps the query's order in memory, so that it can be viewed.
    qkv_format = "bshd" if q.stride(1) < q.stride(2) else "bhsd"
    if qkv_format == "bshd":
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    hidden = ~attn_mask if attn_mask is not None and attn_mask.dtype == torch.bool else None
    bias = attn_mask if hidden is None else None
    try:
        return _attention.describe(
            q,
            k,
            v,
            q_format=qkv_format,
            kv_format=qkv_format,
            attn_mask_type="causal" if is_causal else "no_mask",
            attention_mask=hidden,
            bias_type="no_bias" if bias is None else "post_scale_bias",
            bias=bias,
            softmax_scale=scale,
            dropout=dropout_p,
        )
    except (TypeError, ValueError):  # Such as float64, or keys that broadcast over the batch.
        return None


def register() -> None:
    if hasattr(attention, "register_flash_attention_impl"):  # PyTorch 2.9 has none.
        attention.register_flash_attention_impl("transformer_engine_rocm", register_fn=_Override)
