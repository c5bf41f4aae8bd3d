"""The kernels a user would pick instead on an NVIDIA GPU.

A peer raises NotImplementedError for a feature that it lacks.
"""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.inputs import Inputs, Passes, with_autograd
from benchmarks.workloads import Workload


def refuse(w: Workload, *features: str) -> None:
    for feature in features:
        if getattr(w, feature) not in (False, 0.0, -1, ()):
            raise NotImplementedError(feature)


def sdpa(backend: SDPBackend) -> Callable[[Workload, Inputs], Passes]:
    def peer(w: Workload, x: Inputs) -> Passes:
        refuse(w, "window", "alibi", "softcap", "sinks", "lengths")

        def forward() -> Tensor:
            q, k, v = (t.transpose(1, 2) for t in (x.q, x.k, x.v))
            with sdpa_kernel(backend):
                out = F.scaled_dot_product_attention(
                    q, k, v, x.bias, w.dropout, w.causal, enable_gqa=w.heads != w.kv_heads
                )
            return out.transpose(1, 2)

        return with_autograd(forward, x)

    return peer


def flash_2(w: Workload, x: Inputs) -> Passes:
    """FlashAttention-2 as PyTorch ships it."""
    refuse(w, "bias", "alibi", "softcap", "sinks")
    window = {"window_size_left": w.window, "window_size_right": 0} if w.window >= 0 else {}

    def forward() -> Any:
        return torch.ops.aten._flash_attention_forward(
            x.q,
            x.k,
            x.v,
            x.cu_seqlens,
            x.cu_seqlens,
            w.seq,
            w.seq,
            w.dropout,
            w.causal,
            False,
            **window,
        )[0]

    return with_autograd(forward, x)


def flash_3_forward(w: Workload, x: Inputs) -> Passes:
    """FlashAttention-3's forward, from the `fa3-fwd` wheel."""
    import fa3_fwd_interface as fa3

    refuse(w, "window", "bias", "alibi", "dropout", "softcap", "sinks")
    q, k, v, cu = x.q.detach(), x.k.detach(), x.v.detach(), x.cu_seqlens
    if w.lengths:
        return lambda: fa3.flash_attn_varlen_func(
            q, k, v, cu, cu, w.seq, w.seq, causal=w.causal
        ), None
    return lambda: fa3.flash_attn_func(q, k, v, causal=w.causal), None


def flash_3(w: Workload, x: Inputs) -> Passes:
    """The whole of FlashAttention-3, which has no wheel."""
    fa3 = import_module("flash_attn_interface")
    refuse(w, "bias", "alibi", "dropout", "sinks")
    window = (w.window, 0 if w.window >= 0 else -1)
    options = {"causal": w.causal, "softcap": w.softcap, "window_size": window}
    attend = fa3.flash_attn_varlen_func if w.lengths else fa3.flash_attn_func
    packing = (x.cu_seqlens, x.cu_seqlens, w.seq, w.seq) if w.lengths else ()
    return with_autograd(lambda: attend(x.q, x.k, x.v, *packing, **options), x)


def flash_4(w: Workload, x: Inputs) -> Passes:
    """FlashAttention-4, from the `flash-attn-4` wheel."""
    fa4 = import_module("flash_attn.cute")
    refuse(w, "bias", "alibi", "dropout")
    options: dict[str, Any] = {"causal": w.causal, "softcap": w.softcap, "learnable_sink": x.sinks}
    options["window_size"] = (w.window, 0) if w.window >= 0 else (None, None)
    if w.lengths:
        options |= {"cu_seqlens_q": x.cu_seqlens, "cu_seqlens_k": x.cu_seqlens}
        options |= {"max_seqlen_q": w.seq, "max_seqlen_k": w.seq}
    attend = fa4.flash_attn_varlen_func if w.lengths else fa4.flash_attn_func
    return with_autograd(lambda: attend(x.q, x.k, x.v, **options)[0], x)


def flex(w: Workload, x: Inputs) -> Passes:
    """Compiled FlexAttention."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    refuse(w, "dropout")
    torch.compiler.reset()
    tokens = sum(w.lengths) or w.seq
    if w.lengths:
        document = torch.repeat_interleave(torch.tensor(w.lengths)).to(x.q.device)

    def visible(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        keep = i >= j if w.causal else i >= 0
        if w.window >= 0:
            keep = keep & (i - j <= w.window)
        return keep & (document[i] == document[j]) if w.lengths else keep

    def score(s: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        if w.softcap:
            s = w.softcap * torch.tanh(s / w.softcap)
        if x.slopes is not None:
            s = s - x.slopes[h] * (i - j)
        return s + x.bias[0, h, i, j] if x.bias is not None else s

    masked = w.causal or w.lengths
    mask = create_block_mask(visible, None, None, tokens, tokens) if masked else None

    @torch.compile(dynamic=False)
    def attend(*qkv: Tensor) -> Tensor:
        q, k, v = ((t[None] if w.lengths else t).transpose(1, 2) for t in qkv)
        out, lse = flex_attention(q, k, v, score, mask, enable_gqa=True, return_lse=True)
        if x.sinks is not None:
            out = (out * torch.sigmoid(lse - x.sinks[:, None])[..., None]).to(q.dtype)
        return out.transpose(1, 2)[0] if w.lengths else out.transpose(1, 2)

    with torch._functorch.config.patch(donated_buffer=False):
        return with_autograd(lambda: attend(x.q, x.k, x.v), x)


def cudnn_graph(w: Workload, x: Inputs) -> Passes:
    """cuDNN through `nvidia-cudnn-frontend`, the kernels under NVIDIA's Transformer Engine."""
    import cudnn

    refuse(w, "softcap", "sinks")
    handle, f32 = cudnn.create_handle(), cudnn.data_type.FLOAT
    cudnn.set_stream(handle=handle, stream=torch.cuda.current_stream().cuda_stream)
    io = cudnn.data_type.BFLOAT16 if x.q.dtype == torch.bfloat16 else cudnn.data_type.HALF
    out = torch.empty_like(x.d_out)
    stats = torch.empty(w.batch, w.heads, w.seq, 1, dtype=torch.float32, device="cuda")

    class Graph:
        def __init__(self) -> None:
            self.graph = cudnn.pygraph(
                io_data_type=io, intermediate_data_type=f32, compute_data_type=f32, handle=handle
            )
            self.bound: dict[Any, Tensor] = {}

        def plain(self, t: Tensor) -> Any:
            node = self.graph.tensor_like(t.detach())
            self.bound[node] = t.detach()
            return node

        def heads(self, t: Tensor, node: Any = None) -> Any:
            h, d = t.shape[-2:]
            dim, stride = [w.batch, h, w.seq, d], [w.seq * h * d, d, h * d, 1]
            if node is None:
                node = self.graph.tensor(dim=dim, stride=stride, data_type=io)
            else:
                node.set_output(True).set_dim(dim).set_stride(stride)
            if x.cu_seqlens is not None:
                node.set_ragged_offset(self.plain((x.cu_seqlens.long() * h * d).view(-1, 1, 1, 1)))
            self.bound[node] = t.detach()
            return node

        def options(self) -> dict[str, object]:
            options: dict[str, object] = {"attn_scale": w.d_qk**-0.5, "use_alibi_mask": w.alibi}
            if w.causal:
                options["diagonal_band_right_bound"] = 0
            if w.window >= 0:
                options["diagonal_band_left_bound"] = w.window + 1
            if x.bias is not None:
                options["bias"] = self.plain(x.bias)
            if w.dropout:
                state = (torch.ones(1, 1, 1, 1, dtype=torch.int64, device="cuda") for _ in "so")
                options["dropout"] = (w.dropout, *map(self.plain, state))
            if x.cu_seqlens is not None:
                lengths = x.cu_seqlens.diff().view(-1, 1, 1, 1)
                options.update(
                    use_padding_mask=True,
                    seq_len_q=self.plain(lengths),
                    seq_len_kv=self.plain(lengths),
                )
            return options

        def runner(self) -> Callable[[], Tensor]:
            self.graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
            size = max(1, self.graph.get_workspace_size())
            workspace = torch.empty(size, dtype=torch.uint8, device="cuda")

            def run() -> Tensor:
                self.graph.execute(self.bound, workspace, handle=handle)
                return out

            return run

    g = Graph()
    o, s = g.graph.sdpa(*map(g.heads, (x.q, x.k, x.v)), generate_stats=True, **g.options())
    g.heads(out, o)
    g.bound[
        s.set_output(True).set_data_type(f32).set_dim(stats.shape).set_stride(stats.stride())
    ] = stats
    forward = g.runner()
    forward()

    g = Graph()
    options = g.options()
    if x.bias is not None:
        options["dBias"] = g.plain(torch.empty_like(x.bias))
    if w.lengths:
        options.update(max_total_seq_len_q=sum(w.lengths), max_total_seq_len_kv=sum(w.lengths))
    try:
        grads = g.graph.sdpa_backward(
            *map(g.heads, (x.q, x.k, x.v, out, x.d_out)), g.plain(stats), **options
        )
        for t, node in zip((x.q, x.k, x.v), grads, strict=True):
            g.heads(torch.empty_like(t), node)
        return forward, g.runner()
    except cudnn.cudnnGraphNotSupportedError:
        return forward, None


PEERS = {
    "cudnn": cudnn_graph,
    "sdpa-cudnn": sdpa(SDPBackend.CUDNN_ATTENTION),
    "sdpa-efficient": sdpa(SDPBackend.EFFICIENT_ATTENTION),
    "flash-2": flash_2,
    "flash-3": flash_3,
    "flash-3-forward": flash_3_forward,
    "flash-4": flash_4,
    "flex": flex,
}
