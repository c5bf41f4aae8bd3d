"""Ours and the peers. Each raises NotImplementedError for a call that it is not timed on.

A BlockMask is built once, outside the timing, as a model does for all its layers.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from importlib import import_module

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import transformer_engine_rocm.pytorch as te
from benchmarks.everyday.calls import Attend, Call, Tensors


def ours(c: Call, x: Tensors, backend: str | None) -> Attend:
    """With a mask as a dense tensor."""
    kind = "_".join(["padding"] * c.padded + ["causal"] * c.causal) or "no_mask"
    hidden = None if x.visible is None else ~x.visible

    def attend() -> Tensor:
        out: Tensor = te.attention(
            x.q,
            x.k,
            x.v,
            hidden,
            qkv_format="bshd",
            attn_mask_type="arbitrary" if c.rule else kind,
            attention_dropout=c.dropout,
            core_attention_bias=x.bias,
            core_attention_bias_type="post_scale_bias" if c.bias else "no_bias",
            backend=backend,
        )
        return out

    return attend


def ours_with_block_mask(c: Call, x: Tensors, backend: str | None) -> Attend:
    if not x.rule:
        raise NotImplementedError
    mask = create_block_mask(x.rule, None, None, c.seq, c.seq, x.q.device)
    attend = partial(te.attention, qkv_format="bshd", attn_mask_type="arbitrary", backend=backend)
    return partial(attend, x.q, x.k, x.v, mask)


def sdpa(backend: SDPBackend, c: Call, x: Tensors) -> Attend:
    # Under a causal mask, padding on the right needs no mask of its own.
    visible = None if c.causal else x.visible

    def attend() -> Tensor:
        mask = visible
        if x.bias is not None:
            mask = x.bias if visible is None else x.bias.masked_fill(~visible, -torch.inf)
        q, k, v = x.bhsd()
        if backend == SDPBackend.EFFICIENT_ATTENTION and c.heads != c.kv_heads:
            k, v = (t.repeat_interleave(c.heads // c.kv_heads, 1) for t in (k, v))
        with sdpa_kernel(backend):
            out = F.scaled_dot_product_attention(
                q, k, v, mask, c.dropout, c.causal, enable_gqa=q.shape[1] != k.shape[1]
            )
        return out.transpose(1, 2)

    return attend


def _flash_takes(c: Call) -> None:
    if c.rule or c.bias or c.dropout or c.d > 256 or c.dtype == torch.float32:
        raise NotImplementedError


def flash_3(c: Call, x: Tensors) -> Attend:
    fa3 = import_module("flash_attn_interface")
    _flash_takes(c)
    if c.padded:
        lengths = (None, None, c.seq, c.seq, x.lengths, x.lengths)
        return partial(fa3.flash_attn_varlen_func, x.q, x.k, x.v, *lengths, causal=c.causal)
    return partial(fa3.flash_attn_func, x.q, x.k, x.v, causal=c.causal)


def flash_4(c: Call, x: Tensors) -> Attend:
    fa4 = import_module("flash_attn.cute")
    _flash_takes(c)
    attend = fa4.flash_attn_func
    if c.padded:
        attend = partial(fa4.flash_attn_varlen_func, seqused_q=x.lengths, seqused_k=x.lengths)
    return lambda: attend(x.q, x.k, x.v, causal=c.causal)[0]


def flex(backend: str, c: Call, x: Tensors) -> Attend:
    """Compiled FlexAttention, where the other peers are weak: it takes long to compile."""
    if c.dropout or not (c.rule or (backend == "TRITON" and (c.padded or c.d > 256))):
        raise NotImplementedError
    lengths, bias = x.lengths, x.bias

    def padded(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        keep = (i < lengths[b]) & (j < lengths[b])
        return keep & (i >= j) if c.causal else keep

    batch = c.batch if c.padded else None
    mask = create_block_mask(x.rule or padded, batch, None, c.seq, c.seq, x.q.device)
    score = None if bias is None else lambda s, b, h, i, j: s + bias[0, h, i, j]
    compiled: Callable[..., Tensor] = torch.compile(flex_attention, dynamic=False)
    return lambda: compiled(
        *x.bhsd(), score, mask, enable_gqa=True, kernel_options={"BACKEND": backend}
    ).transpose(1, 2)


OURS = {"ours": ours, "ours-block-mask": ours_with_block_mask}
PEERS: dict[str, Callable[[Call, Tensors], Attend]] = {
    "sdpa-cudnn": partial(sdpa, SDPBackend.CUDNN_ATTENTION),
    "sdpa-flash": partial(sdpa, SDPBackend.FLASH_ATTENTION),
    "sdpa-efficient": partial(sdpa, SDPBackend.EFFICIENT_ATTENTION),
    "flash-3": flash_3,
    "flash-4": flash_4,
    "flex": partial(flex, "TRITON"),
    "flex-flash-4": partial(flex, "FLASH"),
}
