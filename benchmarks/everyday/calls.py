"""The calls, and their tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from benchmarks.workloads import documents

# FlexAttention's mask_mod, of (batch, head, query, key). True shows the pair.
Rule = Callable[[Any, Any, Tensor, Tensor], Tensor]
# Gives the output as bshd.
Attend = Callable[[], Tensor]


@dataclass(frozen=True)
class Call:
    name: str
    batch: int
    seq: int
    heads: int
    kv_heads: int
    d: int
    keys: int = 0  # if not seq
    causal: bool = False
    padded: bool = False  # a padding mask, with lengths from a quarter of seq to all of it
    rule: Callable[[int, str], Rule] | None = None  # made from seq and a device
    bias: bool = False  # trainable, [1, heads, seq, seq]
    dropout: float = 0.0
    dtype: torch.dtype = torch.bfloat16


def _numbered(lengths: Sequence[int], device: str) -> Tensor:
    return torch.repeat_interleave(torch.tensor(lengths)).to(device)


def causal_documents(seq: int, device: str) -> Rule:
    document = _numbered(documents(seq, 1024, seed=3), device)
    return lambda b, h, i, j: (i >= j) & (document[i] == document[j])


def prefix_lm(seq: int, device: str) -> Rule:
    return lambda b, h, i, j: (i >= j) | (j < seq // 4)


def images_in_text(seq: int, device: str) -> Rule:
    """Causal, but the 256 tokens of an image see each other."""
    return lambda b, h, i, j: (i >= j) | ((i // 256 == j // 256) & (i // 256 % 3 == 1))


def shared_prompt(seq: int, device: str) -> Rule:
    """Eight rollouts after one prompt, as in reinforcement learning."""
    part = _numbered([seq // 4] + [3 * seq // 32] * 8, device)
    return lambda b, h, i, j: (i >= j) & ((part[j] == 0) | (part[i] == part[j]))


def nearby_frames(seq: int, device: str) -> Rule:
    """Video frames of 1,024 tokens, which see their neighbours and the first frame."""
    return lambda b, h, i, j: ((i // 1024 - j // 1024).abs() <= 1) | (j < 1024)


EVERYDAY = (
    Call("bert-padded", 64, 512, 16, 16, 64, padded=True),
    Call("llama-padded", 8, 2048, 32, 8, 128, causal=True, padded=True),
    Call("t5", 32, 512, 16, 16, 64, padded=True, bias=True, dropout=0.1),
    Call("evoformer", 256, 384, 8, 8, 32, padded=True, bias=True),
    Call("siglip-d72", 32, 729, 16, 16, 72),
    Call("head-80", 8, 2048, 32, 32, 80, causal=True),
    Call("head-512", 2, 4096, 8, 2, 512, causal=True),
    Call("cross-77", 16, 4096, 10, 10, 64, keys=77),
    Call("cross-512", 1, 32768, 24, 24, 128, keys=512),
    Call("fp32", 4, 2048, 16, 16, 64, causal=True, dtype=torch.float32),
    Call("small", 4, 256, 12, 12, 64, causal=True),
)

# Calls of the same kinds, at sizes that suit the kernels less.
AWKWARD = (
    Call("swin-49", 2048, 49, 6, 6, 32, bias=True),
    Call("bert-128", 256, 128, 12, 12, 64, padded=True, dropout=0.1),
    Call("beit-197", 128, 197, 12, 12, 64, bias=True),
    Call("t5-509", 32, 509, 16, 16, 64, padded=True, bias=True, dropout=0.1),
    Call("fp32-d128", 4, 2048, 8, 8, 128, causal=True, dtype=torch.float32),
    Call("fp32-d256", 4, 2048, 4, 4, 256, causal=True, dtype=torch.float32),
    Call("fp32-d512", 4, 2048, 2, 2, 512, causal=True, dtype=torch.float32),
    Call("bias-d256", 8, 2048, 8, 8, 256, bias=True),
    Call("padded-dropout-d256", 8, 2048, 8, 8, 256, causal=True, padded=True, dropout=0.1),
)

MASKS = (
    Call("documents", 1, 16384, 32, 8, 128, rule=causal_documents),
    Call("prefix-lm", 2, 8192, 32, 8, 128, rule=prefix_lm),
    Call("images-in-text", 2, 8192, 16, 8, 256, rule=images_in_text),
    Call("shared-prompt", 1, 16384, 32, 8, 128, rule=shared_prompt),
    Call("nearby-frames", 1, 32768, 12, 12, 128, rule=nearby_frames),
)


class Tensors:
    """bshd inputs, and the call's mask in each form."""

    def __init__(self, c: Call, device: str) -> None:
        def random(*shape: int) -> Tensor:
            return torch.randn(shape, dtype=c.dtype, device=device, requires_grad=True)

        torch.manual_seed(0)
        self.q = random(c.batch, c.seq, c.heads, c.d)
        self.k, self.v = (random(c.batch, c.keys or c.seq, c.kv_heads, c.d) for _ in "kv")
        self.bias = random(1, c.heads, c.seq, c.seq) if c.bias else None
        self.leaves = [t for t in (self.q, self.k, self.v, self.bias) if t is not None]
        shortest = c.seq // 4 if c.padded else c.seq
        self.lengths = torch.randint(shortest, c.seq + 1, (c.batch,), device=device).int()
        at = torch.arange(c.seq, device=device)
        self.real = at < self.lengths[:, None]
        self.d_out = torch.randn_like(self.q) * self.real[..., None, None]
        self.rule = c.rule(c.seq, device) if c.rule else None
        # True shows a pair. A causal mask is left to each contender's own switch.
        self.visible = self.real[:, None, None] if c.padded else None
        if self.rule:
            self.visible = self.rule(None, None, at[:, None], at)[None, None]

    def bhsd(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.q.transpose(1, 2), self.k.transpose(1, 2), self.v.transpose(1, 2)
