"""How fast decoding reads K and V on a GPU, beside a copy: `python -m benchmarks.decode`.

A step goes through DotProductAttention in bf16: on plain tensors, and with a contiguous and a paged
InferenceParams, where it also stores the new tokens. Steps take turns on the K and V of several
layers, so that none finds its own in the L2 cache.
"""

from __future__ import annotations

import argparse
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from triton.testing import do_bench

import transformer_engine_rocm.pytorch as te

_STORES = ("tensors", "contiguous", "paged")
_BYTES_IN_ROTATION = 1 << 29
_STEPS_IN_A_ROUND = 16
_HOST_ROUNDS = 20
_LARGEST_ERROR = 0.02

Step = Callable[[], Tensor]


@dataclass(frozen=True)
class Shape:
    batch: int
    queries: int
    keys: int
    heads: int
    kv_heads: int
    head_dim: int

    @property
    def kv_bytes(self) -> int:
        return self.batch * self.keys * self.kv_heads * self.head_dim * 4

    def __str__(self) -> str:
        heads = f"{self.heads}/{self.kv_heads}x{self.head_dim}"
        return f"{self.batch:5} {self.queries:7} {self.keys:6} {heads:>9}"


SHAPES = (
    Shape(1, 1, 4096, 32, 8, 128),
    Shape(1, 1, 32768, 32, 8, 128),
    Shape(1, 1, 65536, 32, 8, 128),
    Shape(1, 1, 131072, 32, 8, 128),
    Shape(16, 1, 4096, 32, 8, 128),
    Shape(8, 1, 32768, 64, 8, 128),
    Shape(3, 1, 10000, 32, 32, 128),
    Shape(4, 1, 131072, 32, 1, 128),
    Shape(4, 1, 65536, 64, 8, 64),
    Shape(2, 1, 32768, 16, 8, 256),
    Shape(2, 4, 65536, 32, 8, 128),
    Shape(1, 16, 65536, 32, 8, 128),
    Shape(4, 16, 32768, 32, 8, 128),
    Shape(4, 16, 32768, 64, 8, 128),
    Shape(4, 16, 65536, 64, 8, 64),
    Shape(8, 16, 65536, 32, 1, 128),
)


def _random(*size: int) -> Tensor:
    return torch.randn(size, dtype=torch.bfloat16, device="cuda")


def _layer_steps(shape: Shape, store: str, page_size: int, backend: str | None) -> list[Step]:
    """Each layer's step, checked against PyTorch's operators on the first sequence."""
    numbers = range(max(2, _BYTES_IN_ROTATION // shape.kv_bytes))
    sizes = shape.batch, shape.keys, shape.kv_heads, shape.head_dim
    cached, cache = shape.keys - shape.queries, None
    if store != "tensors":
        is_paged = store == "paged"
        cache = te.InferenceParams(*sizes, torch.bfloat16, is_paged=is_paged, page_size=page_size)
        cache.pre_step(dict.fromkeys(range(shape.batch), cached))

    steps: list[Step] = []
    truths = []
    for number in numbers:
        attention = te.DotProductAttention(
            shape.heads,
            shape.head_dim,
            shape.kv_heads,
            qkv_format="bshd",
            attn_mask_type="causal_bottom_right",
            layer_number=number,
            backend=backend,
        )
        q = 3 * _random(shape.batch, shape.queries, shape.heads, shape.head_dim)
        k, v = _random(*sizes), _random(*sizes)
        first_group = q[:1, :, : shape.heads // shape.kv_heads], k[:1, :, :1], v[:1, :, :1]
        truth = te.attention(
            *first_group, qkv_format="bshd", attn_mask_type="causal_bottom_right", backend="unfused"
        )
        truths.append(truth.flatten(2))
        if cache is None:
            steps.append(partial(attention, q, k, v))
        else:
            cache.step(number, k[:, :cached], v[:, :cached], "bshd")
            new = k[:, cached:].clone(), v[:, cached:].clone()
            steps.append(partial(_store_and_attend, attention, cache, q, *new))

    if cache is not None:
        cache.pre_step(dict.fromkeys(range(shape.batch), shape.queries))
    for step, truth in zip(steps, truths, strict=True):
        error = (step()[:1, :, : truth.shape[2]] - truth).norm() / truth.norm()
        if not error < _LARGEST_ERROR:
            raise RuntimeError(f"{shape} on {store} is off by {error:.3g}")
    return steps


def _store_and_attend(
    attention: te.DotProductAttention, cache: te.InferenceParams, *inputs: Tensor
) -> Tensor:
    cache._stores.done.clear()  # A repeat would compare its values, where a real step stores them.
    out: Tensor = attention(*inputs, inference_params=cache)
    return out


def _seconds(work: Callable[[], object]) -> float:
    return float(do_bench(work, return_mode="median")) / 1e3


def _host_seconds(steps: Sequence[Step]) -> float:
    """The host's time for an eager step, in the best of rounds that never fill the GPU's queue."""
    best = math.inf
    for _ in range(_HOST_ROUNDS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for n in range(_STEPS_IN_A_ROUND):
            steps[n % len(steps)]()
        best = min(best, time.perf_counter() - start)
    return best / _STEPS_IN_A_ROUND


def _eager_and_graph_seconds(steps: Sequence[Step]) -> tuple[float, float]:
    count = max(_STEPS_IN_A_ROUND, len(steps))

    def one_round() -> None:
        for n in range(count):
            steps[n % len(steps)]()

    eager = _seconds(one_round)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        one_round()
    return eager / count, _seconds(graph.replay) / count


def copy_bandwidth() -> float:
    """Bytes read and written in a second."""
    source = _random(1 << 29)
    target = torch.empty_like(source)
    return 2 * source.nbytes / min(_eager_and_graph_seconds([partial(target.copy_, source)]))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stores", nargs="+", choices=_STORES, default=_STORES)
    parser.add_argument("--shapes", type=int, metavar="N", help="only the first N")
    parser.add_argument("--page-size", type=int, default=64)
    parser.add_argument("--backend", help="by default the selector's choice")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")

    copy = copy_bandwidth()
    print(f"{torch.cuda.get_device_name()}: a copy moves {copy / 1e12:.2f} TB/s")
    print(
        "batch queries   keys     heads   MiB store        host us"
        "  eager us of copy  graph us of copy kernel"
    )
    for shape in SHAPES[: args.shapes]:
        for store in args.stores:
            with te.record_attention() as calls:
                steps = _layer_steps(shape, store, args.page_size, args.backend)
            figures = f"{_host_seconds(steps) * 1e6:9.1f} " + " ".join(
                f"{seconds * 1e6:9.1f} {shape.kv_bytes / seconds / copy:7.0%}"
                for seconds in _eager_and_graph_seconds(steps)
            )
            print(f"{shape} {shape.kv_bytes >> 20:5} {store:10} {figures} {calls[-1].kernel}")


if __name__ == "__main__":
    main()
