"""One attention call with random inputs, and its results by the formula."""

import dataclasses
import itertools
import math
from typing import Any

import torch
from torch import Tensor

Results = dict[str, Tensor]


@dataclasses.dataclass(frozen=True)
class Trial:
    name: str
    dtype: torch.dtype = torch.bfloat16
    head_dim: int = 128
    heads: int = 4
    kv_heads: int = 4
    queries: tuple[int, ...] = (203, 203)  # Each sequence's; unequal ones are packed.
    keys: tuple[int, ...] | None = None
    causal: bool = True  # From the bottom right.
    window: int | None = None
    bias: str = "no_bias"
    dropout: float = 0.0
    deterministic: bool = False
    sharpness: float = 1.0


class Call:
    """A trial's tensors. q, k, v and d_out are [tokens, heads, channels], and stay on the CPU."""

    def __init__(self, trial: Trial) -> None:
        self.trial = trial
        self.queries, self.keys = trial.queries, trial.keys or trial.queries
        self.pairs_shape = (len(self.queries), trial.heads, max(self.queries), max(self.keys))
        generator = torch.Generator().manual_seed(0)

        def normal(*shape: int, deviation: float = 1.0) -> Tensor:
            return (deviation * torch.randn(shape, generator=generator)).to(trial.dtype)

        query_shape = (sum(self.queries), trial.heads, trial.head_dim)
        key_shape = (sum(self.keys), trial.kv_heads, trial.head_dim)
        self.inputs = {"q": normal(*query_shape, deviation=trial.sharpness)}
        self.inputs |= {"k": normal(*key_shape), "v": normal(*key_shape)}
        if trial.bias == "post_scale_bias":
            self.inputs["bias"] = normal(*self.pairs_shape)
        self.d_out = normal(*query_shape)
        self.slopes = torch.rand(trial.heads, generator=generator) / 4

    def leaves(self, device: torch.device, dtype: torch.dtype) -> Results:
        return {
            name: tensor.to(device, dtype, copy=True).requires_grad_()
            for name, tensor in self.inputs.items()
        }

    def arguments(self, leaves: Results) -> dict[str, Any]:
        """Those of `te.attention`."""
        trial, device = self.trial, leaves["q"].device
        mask_type = "causal_bottom_right" if trial.causal else "no_mask"
        arguments: dict[str, Any] = {name: leaves[name] for name in "qkv"}
        if len(set(self.queries)) == 1:
            shape = (len(self.queries), -1)
            arguments = {
                name: rows.view(*shape, *rows.shape[1:]) for name, rows in arguments.items()
            }
            arguments["qkv_format"] = "bshd"
        else:
            arguments["qkv_format"] = "thd"
            mask_type = f"padding_{mask_type}".removesuffix("_no_mask")
            for side, lengths in (("q", self.queries), ("kv", self.keys)):
                ends = list(itertools.accumulate(lengths, initial=0))
                arguments[f"cu_seqlens_{side}"] = torch.tensor(ends, device=device).int()
                arguments[f"max_seqlen_{side}"] = max(lengths)
        return arguments | {
            "attn_mask_type": mask_type,
            "window_size": None if trial.window is None else (trial.window, 0),
            "core_attention_bias_type": trial.bias,
            "core_attention_bias": leaves.get("bias"),
            "alibi_slopes": self.slopes.to(device) if trial.bias == "alibi" else None,
            "attention_dropout": trial.dropout,
        }

    def differentiate(self, out: Tensor, leaves: Results) -> Results:
        out = out.view(self.d_out.shape)
        gradients = torch.autograd.grad(out, list(leaves.values()), self.d_out.to(out))
        names = ["out", *(f"d{name}" for name in leaves)]
        tensors = (out.detach(), *gradients)
        return {name: each.cpu().double() for name, each in zip(names, tensors, strict=True)}

    def formula(self, device: torch.device, dtype: torch.dtype, keep: Tensor | None) -> Results:
        """With plain PyTorch operators in that dtype. `keep` is the dropout mask."""
        leaves = self.leaves(device, dtype)
        sides = (("q", self.queries), ("k", self.keys), ("v", self.keys))
        sequences = zip(*(leaves[name].split_with_sizes(rows) for name, rows in sides), strict=True)
        outputs = []
        for n, (q, k, v) in enumerate(sequences):
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
            weights = self._weights(q, k, leaves["bias"][n] if "bias" in leaves else None)
            if keep is not None:
                weights = weights * keep[n, :, : len(q), : len(k)] / (1 - self.trial.dropout)
            outputs.append(torch.einsum("hqk,khd->qhd", weights, v))
        return self.differentiate(torch.cat(outputs), leaves)

    def _weights(self, q: Tensor, k: Tensor, bias: Tensor | None) -> Tensor:
        trial = self.trial
        diagonal = torch.arange(len(k) - len(q), len(k), device=q.device)
        distance = diagonal[:, None] - torch.arange(len(k), device=q.device)
        scores = torch.einsum("qhd,khd->hqk", q, k) / math.sqrt(trial.head_dim)
        if bias is not None:
            scores = scores + bias[:, : len(q), : len(k)]
        if trial.bias == "alibi":
            scores = scores - (self.slopes.to(q.device)[:, None, None] * distance.abs()).to(q)
        hidden = (distance < 0) & trial.causal
        if trial.window is not None:
            hidden |= distance > trial.window
        sees_nothing = hidden.all(-1, keepdim=True)
        return scores.masked_fill(hidden & ~sees_nothing, -math.inf).softmax(-1) * ~sees_nothing
