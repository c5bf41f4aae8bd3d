"""A workload's tensors, and the calling convention that we and the peers are timed through."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from benchmarks.workloads import Workload

# `forward()` gives the output in the inputs' layout, perhaps with merged heads. `backward()`
# computes every input gradient, and is None where there is no backward.
Passes = tuple[Callable[[], Tensor], Callable[[], object] | None]


@dataclass
class Inputs:
    """bshd tensors, or thd ones for a packed workload."""

    q: Tensor
    k: Tensor
    v: Tensor
    d_out: Tensor
    bias: Tensor | None
    sinks: torch.nn.Parameter | None
    slopes: Tensor | None
    cu_seqlens: Tensor | None

    def trainable(self) -> list[Tensor]:
        return [t for t in (self.q, self.k, self.v, self.bias, self.sinks) if t is not None]


def make_inputs(w: Workload, dtype: torch.dtype = torch.bfloat16, device: str = "cuda") -> Inputs:
    lead = (sum(w.lengths),) if w.lengths else (w.batch, w.seq)

    def random(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=device, requires_grad=True)

    offsets = [0, *accumulate(w.lengths)]
    return Inputs(
        q=random(*lead, w.heads, w.d_qk),
        k=random(*lead, w.kv_heads, w.d_qk),
        v=random(*lead, w.kv_heads, w.d_v),
        d_out=random(*lead, w.heads, w.d_v).detach(),
        bias=random(1, w.heads, w.seq, w.seq) if w.bias else None,
        sinks=torch.nn.Parameter(random(w.heads, dtype=torch.float32)) if w.sinks else None,
        slopes=2 ** (-8 / w.heads * torch.arange(1, w.heads + 1, device=device))
        if w.alibi
        else None,
        cu_seqlens=torch.tensor(offsets, dtype=torch.int32, device=device) if w.lengths else None,
    )


def with_autograd(forward: Callable[[], Tensor], x: Inputs) -> Passes:
    out, leaves = forward(), x.trainable()
    d_out = x.d_out.view_as(out)
    return forward, lambda: torch.autograd.grad(out, leaves, d_out, retain_graph=True)
