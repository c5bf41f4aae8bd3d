"""Time a training step of two whole layers in bf16, beside the block that people write by hand.

`python -m benchmarks.layers [MODEL...]`. That block runs on cuDNN's attention: eager, compiled, and
compiled with torchao's FP8 linear layers.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from statistics import geometric_mean
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import transformer_engine_rocm.pytorch as te
from benchmarks.contest import may_drop_out, parse_arguments, time_in_turns, write_report
from transformer_engine_rocm.common.recipe import Float8CurrentScaling

_LAYERS = 2
Step = Callable[[], object]


class Model(NamedTuple):
    name: str
    batch: int
    seq: int
    hidden: int
    ffn: int
    heads: int
    kv_heads: int
    head_size: int
    qk_norm: bool = False


MODELS = (
    Model("llama-8b", 1, 8192, 4096, 14336, 32, 8, 128),
    Model("llama-1b", 4, 4096, 2048, 8192, 32, 8, 64),
    Model("qwen3-0.6b", 4, 4096, 1024, 3072, 16, 8, 128, qk_norm=True),
)


@dataclass(frozen=True)
class Row:
    model: str
    contender: str
    ms: float
    peak_mib: float


class Block(nn.Module):
    def __init__(self, m: Model) -> None:
        super().__init__()
        self.heads, self.size = [m.heads, m.kv_heads, m.kv_heads], m.head_size
        self.norm_1, self.norm_2 = nn.RMSNorm(m.hidden), nn.RMSNorm(m.hidden)
        self.q_norm, self.k_norm = (
            nn.RMSNorm(m.head_size) if m.qk_norm else nn.Identity() for _ in "qk"
        )
        self.qkv = nn.Linear(m.hidden, sum(self.heads) * m.head_size, bias=False)
        self.proj = nn.Linear(m.heads * m.head_size, m.hidden, bias=False)
        self.up = nn.Linear(m.hidden, 2 * m.ffn, bias=False)
        self.down = nn.Linear(m.ffn, m.hidden, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Any:
        def rotate(t: Tensor) -> Tensor:
            first, second = t.chunk(2, -1)
            return t * cos + torch.cat([-second, first], -1) * sin

        q, k, v = self.qkv(self.norm_1(x)).unflatten(-1, (-1, self.size)).split(self.heads, 2)
        q, k, v = (t.transpose(1, 2) for t in (rotate(self.q_norm(q)), rotate(self.k_norm(k)), v))
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            out = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.proj(out.transpose(1, 2).flatten(2))
        gate, value = self.up(self.norm_2(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * value)


def _step(m: Model, layers: list[nn.Module], compiled: bool, **options: Tensor) -> Step:
    x = torch.randn(m.batch, m.seq, m.hidden, dtype=torch.bfloat16, device="cuda")
    leaves = [x.requires_grad_(), *(each for layer in layers for each in layer.parameters())]
    runs = [torch.compile(layer, dynamic=False) if compiled else layer for layer in layers]

    def step() -> object:
        hidden = x
        for run in runs:
            hidden = run(hidden, **options)
        return torch.autograd.grad(hidden, leaves, x.detach())

    return step


def plain(m: Model, *, compiled: bool, fp8: bool = False) -> Step:
    layers: list[nn.Module] = [Block(m).to("cuda", torch.bfloat16) for _ in range(_LAYERS)]
    if fp8:
        from torchao.float8 import convert_to_float8_training

        layers = [convert_to_float8_training(layer) for layer in layers]
    angles = torch.rand(m.seq, 1, m.head_size // 2, device="cuda").repeat(1, 1, 2)
    return _step(m, layers, compiled, cos=angles.cos().bfloat16(), sin=angles.sin().bfloat16())


def ours(m: Model, *, compiled: bool = False, backend: str | None = None) -> Step:
    layers: list[nn.Module] = [
        te.TransformerLayer(
            m.hidden,
            m.ffn,
            m.heads,
            num_gqa_groups=m.kv_heads,
            kv_channels=m.head_size,
            hidden_dropout=0.0,
            attention_dropout=0.0,
            bias=False,
            activation="swiglu",
            normalization="RMSNorm",
            fuse_qkv_params=True,
            attn_input_format="bshd",
            params_dtype=torch.bfloat16,
            qk_norm_type="RMSNorm" if m.qk_norm else None,
            qk_norm_before_rope=True,
            backend=backend,
        )
        for _ in range(_LAYERS)
    ]
    angles = te.RotaryPositionEmbedding(m.head_size)(m.seq).cuda()
    return _step(m, layers, compiled, rotary_pos_emb=angles)


def in_fp8(step: Step) -> Step:
    def scaled() -> object:
        with te.autocast(recipe=Float8CurrentScaling()):
            return step()

    return scaled


PEERS: dict[str, Callable[[Model], Step]] = {
    "plain": lambda m: plain(m, compiled=False),
    "plain-compiled": lambda m: plain(m, compiled=True),
    "plain-fp8-compiled": lambda m: plain(m, compiled=True, fp8=True),
    "ours-compiled": lambda m: ours(m, compiled=True),
    "ours-fp8": lambda m: in_fp8(ours(m)),
}


def peak_mib(step: Step) -> float:
    """Beyond the weights and the input."""
    # Autograd's own thread may free a step's tensors after the step has returned.
    with torch.autograd.set_multithreading_enabled(False):
        step()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def measure(m: Model, args: argparse.Namespace) -> list[Row]:
    torch.compiler.reset()
    steps = {"ours": ours(m, backend=args.backend)}
    peaks = {"ours": peak_mib(steps["ours"])}
    for name in args.peers:
        with may_drop_out(m.name, name):
            step = PEERS[name](m)
            peaks[name], steps[name] = peak_mib(step), step
    times = time_in_turns(*steps.values(), rounds=args.rounds)
    return [Row(m.name, name, ms, peaks[name]) for name, ms in zip(steps, times, strict=True)]


def main() -> None:
    args = parse_arguments(argparse.ArgumentParser(description=__doc__), {"all": MODELS}, PEERS)
    print(f"{torch.cuda.get_device_name()}, {_LAYERS} layers, forward and backward")
    rows: list[Row] = []
    ratios: dict[str, list[tuple[float, float]]] = {}
    for m in args.sets["all"]:
        new = measure(m, args)
        cells = (f"{row.contender} {row.ms:.2f} ms {row.peak_mib:.0f} MiB" for row in new)
        print(f"{m.name:11}", "  ".join(cells), flush=True)
        by_name = {row.contender: row for row in new}
        for row in new[1:]:
            own = by_name.get("ours-fp8" if "plain-fp8" in row.contender else "ours", new[0])
            pair = row.ms / own.ms, row.peak_mib / own.peak_mib
            ratios.setdefault(f"{row.contender} / {own.contender}", []).append(pair)
        rows += new
        write_report(args.json, rows)
    for name, pairs in ratios.items():
        time, memory = map(geometric_mean, zip(*pairs, strict=True))
        print(f"{name}: {time:.3f}x the time, {memory:.3f}x the memory")


if __name__ == "__main__":
    main()
