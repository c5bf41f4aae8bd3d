"""Runs one kernel of an image through the installed package, to time it and check its results."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from triton.testing import do_bench, do_bench_cudagraph

import transformer_engine_rocm.pytorch as te
from aotriton.image import Feature, Image
from transformer_engine_rocm.pytorch.cpp_extensions import FusedAttnBackend, fused_attn_fwd

_DIFFERENTIATED = {"attn_fwd": "", "bwd_dkdv": "kv", "bwd_dq": "q", "bwd_dbias": "b"}
_MILLISECONDS = 5


@dataclass(frozen=True)
class Shape:
    batch: int
    length: int
    heads: int
    kv_heads: int
    mask: str


# Long causal calls and short full ones favour different tiles, so a tiling must suit both.
SHAPES = (Shape(4, 6144, 16, 8, "causal"), Shape(48, 1024, 16, 16, "no_mask"))
# The (batch, queries, heads, KV heads) of steps over a cache of this size.
_CACHE_BYTES, _PAGE_SIZE = 1 << 28, 16
_PROMPTS = ((16, 1024, 32, 8),)
_FEW_ROWS = ((1, 1, 32, 8), (16, 1, 64, 8), (2, 4, 32, 32))
_MANY_ROWS = ((4, 1, 32, 1), (1, 16, 32, 8), (4, 16, 64, 8))


class Trial(ABC):
    _image: Image

    @abstractmethod
    def _run(self) -> Sequence[torch.Tensor]: ...

    def results(self) -> Sequence[torch.Tensor]:
        with te.record_attention() as calls:
            results = self._run()
        if self._image.name not in calls[-1].kernel.split("+"):
            raise RuntimeError(f"{calls[-1].kernel} ran in place of {self._image.name}")
        return results

    def milliseconds(self) -> float:
        return float(do_bench(self._run, warmup=1, rep=_MILLISECONDS, return_mode="median"))


class TrainingTrial(Trial):
    def __init__(self, image: Image, shape: Shape) -> None:
        dtype = torch.float32 if image.dtype == "fp32" else torch.bfloat16

        def random(*size: int) -> torch.Tensor:
            return torch.randn(size, dtype=dtype, device="cuda")

        if image.dtype == "fp32" or image.head_dim_qk > 256:  # These take many times as long.
            shape = replace(shape, batch=shape.batch // 4)
        tokens = shape.batch, shape.length
        tensors = {
            "q": random(*tokens, shape.heads, image.head_dim_qk),
            "k": random(*tokens, shape.kv_heads, image.head_dim_qk),
            "v": random(*tokens, shape.kv_heads, image.head_dim_v),
        }
        options: dict[str, Any] = {"qkv_format": "bshd", "attn_mask_type": shape.mask}
        if image.variant == "plain":
            offsets = torch.arange(shape.batch + 1, dtype=torch.int32, device="cuda") * shape.length
            options |= {"cu_seqlens_q": offsets, "cu_seqlens_kv": offsets}
            options["attn_mask_type"] = "padding_causal" if shape.mask == "causal" else "padding"
        if image.always & Feature.MASK:
            hidden = torch.zeros(1, 1, shape.length, shape.length, dtype=torch.bool, device="cuda")
            options["attention_mask"] = hidden
            options["attn_mask_type"] = "causal" if shape.mask == "causal" else "arbitrary"
        if image.variant in ("dropout", "bias_dropout", "featured"):
            options |= {"attention_dropout": 0.1, "rng_state": torch.tensor([1, 2], device="cuda")}
        if (image.always | image.optional) & Feature.POST_SCALE_BIAS:
            tensors["b"] = random(1, shape.heads, shape.length, shape.length)
            options |= {
                "core_attention_bias_type": "post_scale_bias",
                "core_attention_bias": tensors["b"],
            }
        if image.variant == "scored":
            options["softcap"] = 50.0
        torch.backends.cuda.matmul.allow_tf32 = image.precision == "tf32"

        self._image = image
        self._operands, self._options = [tensors[name] for name in "qkv"], options
        self._inputs = [tensors[name].requires_grad_() for name in _DIFFERENTIATED[image.kernel]]
        self._out = self._forward()
        self._d_out = torch.randn_like(self._out)

    def _forward(self) -> torch.Tensor:
        out = te.attention(*self._operands, backend="aotriton", **self._options)
        assert isinstance(out, torch.Tensor)
        return out

    def _run(self) -> Sequence[torch.Tensor]:
        if not self._inputs:
            return (self._forward(),)
        return torch.autograd.grad(self._out, self._inputs, self._d_out, retain_graph=True)


class GenerationTrial(Trial):
    def __init__(self, image: Image, batch: int, queries: int, heads: int, kv_heads: int) -> None:
        size = image.head_dim_qk
        keys = _CACHE_BYTES // (batch * kv_heads * size * 4) // _PAGE_SIZE * _PAGE_SIZE
        q = torch.randn(batch, queries, heads, size, dtype=torch.bfloat16, device="cuda")
        k, v = torch.randn(2, batch, keys, kv_heads, size, dtype=q.dtype, device="cuda")
        v = v[..., : image.head_dim_v]
        self._options: dict[str, Any] = {
            "qkv_layout": "bshd_bshd_bshd",
            "attn_mask_type": "padding_causal_bottom_right",
        }
        if image.variant == "scored_wide":
            self._options["softcap"] = 50.0
        if image.always & Feature.PAGES:
            k, v = (each.view(-1, _PAGE_SIZE, *each.shape[2:]) for each in (k, v))
            table = torch.randperm(len(k), dtype=torch.int32, device="cuda").view(batch, -1)
            self._options |= {"page_table_k": table, "page_table_v": table}
            self._options["qkv_layout"] = "paged_kv_bshd_bshd_bshd"
        entries = torch.arange(batch + 1, dtype=torch.int32, device="cuda")
        self._image = image
        self._arguments = queries, keys, entries * queries, entries * keys, q, k, v, q.dtype

    def _run(self) -> Sequence[torch.Tensor]:
        backend = FusedAttnBackend["AOTriton"]
        return fused_attn_fwd(False, *self._arguments, backend, **self._options)[:1]

    def milliseconds(self) -> float:
        """In a graph, because the host takes longer than the kernel."""
        return float(do_bench_cudagraph(self._run, rep=1, return_mode="median"))


def trials_for(image: Image) -> list[Trial]:
    if image.kernel == "attn_decode":
        steps = _MANY_ROWS if image.optional & Feature.MANY_ROWS else _FEW_ROWS
        return [GenerationTrial(image, *step) for step in steps]
    if image.always & Feature.PAGES:
        return [GenerationTrial(image, *step) for step in _PROMPTS]
    return [TrainingTrial(image, shape) for shape in SHAPES]
