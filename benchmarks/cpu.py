"""Times forward plus backward on the CPU, beside PyTorch's scaled_dot_product_attention.

python -m benchmarks.cpu [--sets NAME ...] [--threads N] [--json FILE]
"""

import argparse
import dataclasses
import itertools
import json
import pathlib
import platform
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import transformer_engine_rocm.pytorch as te

# Each thread gets whole heads, this many rows in all, since PyTorch's backward splits no head.
ROWS_PER_THREAD = 4096


@dataclasses.dataclass(frozen=True)
class WorkloadSet:
    dtype: torch.dtype
    lengths: tuple[int, ...] = (512, 1024, 2048, 4096)
    dropout: float = 0.0


SETS = {
    "bf16": WorkloadSet(torch.bfloat16),
    "fp32": WorkloadSet(torch.float32),
    # With dropout PyTorch stores every score, which takes too long at the greater lengths.
    "dropout-bf16": WorkloadSet(torch.bfloat16, (512, 1024), dropout=0.1),
    "dropout-fp32": WorkloadSet(torch.float32, (512, 1024), dropout=0.1),
}


@dataclasses.dataclass(frozen=True)
class Result:
    length: int
    heads: int
    head_dim: int
    causal: bool
    kernels: list[str]
    ours_ms: float
    pytorch_ms: float
    ours_gflops: float
    speedup: float


def interleaved_medians(steps: list[Callable[[], object]], repeats: int) -> list[float]:
    """Seconds for each step. Taking turns spreads the machine's drift over all of them."""
    samples: list[list[float]] = [[] for _ in steps]
    for _ in range(repeats):
        for step, times in zip(steps, samples, strict=True):
            start = time.perf_counter()
            step()
            times.append(time.perf_counter() - start)
    return [statistics.median(times) for times in samples]


def measure(work: WorkloadSet, length: int, head_dim: int, causal: bool, repeats: int) -> Result:
    heads = torch.get_num_threads() * ROWS_PER_THREAD // length
    q, k, v, d_out = (torch.randn(1, length, heads, head_dim, dtype=work.dtype) for _ in range(4))
    leaves = [tensor.requires_grad_() for tensor in (q, k, v)]
    module = te.DotProductAttention(
        heads,
        head_dim,
        attention_dropout=work.dropout,
        qkv_format="bshd",
        attn_mask_type="causal" if causal else "no_mask",
    )

    def ours() -> tuple[Tensor, ...]:
        return torch.autograd.grad(module(q, k, v), leaves, d_out.flatten(2))

    def pytorch() -> tuple[Tensor, ...]:
        out = F.scaled_dot_product_attention(
            q.transpose(1, 2),
            k.transpose(1, 2),
            v.transpose(1, 2),
            dropout_p=work.dropout,
            is_causal=causal,
        )
        return torch.autograd.grad(out, leaves, d_out.transpose(1, 2))

    with te.record_attention() as calls:
        our_gradients = ours()
    backends = [call.backend for call in calls]
    assert backends in (["ck-v2"] * 2, ["ck-v3"] * 2), f"expected the CPU kernels, got {calls}"
    for actual, expected in zip(our_gradients, pytorch(), strict=True):
        difference = (actual - expected).float().norm() / expected.float().norm()
        assert work.dropout or difference < 0.05, f"gradients differ by {difference:.1%}"

    our_time, their_time = interleaved_medians([ours, pytorch], repeats)
    # Two products forward and five backward, of which a causal mask leaves half.
    flops = 7 * 2 * heads * length**2 * head_dim / (2 if causal else 1)
    return Result(
        length,
        heads,
        head_dim,
        causal,
        kernels=[call.kernel for call in calls],
        ours_ms=our_time * 1e3,
        pytorch_ms=their_time * 1e3,
        ours_gflops=flops / our_time / 1e9,
        speedup=their_time / our_time,
    )


def run_set(name: str, repeats: int) -> dict[str, Any]:
    work, results = SETS[name], []
    print(f"\n{name}\nlength    d  causal   ours ms  PyTorch ms  GFLOP/s  speed-up")
    for length, head_dim, causal in itertools.product(work.lengths, (64, 128), (False, True)):
        result = measure(work, length, head_dim, causal, repeats)
        results.append(result)
        print(
            f"{length:6} {head_dim:4} {'yes' if causal else 'no':>7} {result.ours_ms:9.1f} "
            f"{result.pytorch_ms:11.1f} {result.ours_gflops:8.0f} {result.speedup:8.2f}x",
            flush=True,
        )
    mean = statistics.geometric_mean(result.speedup for result in results)
    kernels = sorted({kernel for result in results for kernel in result.kernels})
    print(f"{name}: geometric mean {mean:.2f}x on {', '.join(kernels)}")
    return {"geometric_mean": mean, "results": [dataclasses.asdict(each) for each in results]}


def processor_name() -> str:
    listing = pathlib.Path("/proc/cpuinfo")
    lines = listing.read_text().splitlines() if listing.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def positive(text: str) -> int:
    if not text.isdigit() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--threads", type=positive, default=2, help="for both sides (default 2)")
    parser.add_argument("--repeats", type=positive, default=3, help="after one warm-up (default 3)")
    parser.add_argument("--json", type=pathlib.Path, help="also write the results to this file")
    options = parser.parse_args()

    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    machine = {"cpu": processor_name(), "threads": options.threads, "torch": torch.__version__}
    print("{cpu}, {threads} threads, PyTorch {torch}; forward plus backward".format(**machine))
    sets = {name: run_set(name, options.repeats) for name in options.sets}
    if options.json:
        options.json.write_text(json.dumps({**machine, "sets": sets}, indent=2) + "\n")


if __name__ == "__main__":
    main()
