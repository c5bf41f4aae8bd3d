"""Each rank's memory and work under context parallelism. It measures no time.

`python -m benchmarks.context_parallel` starts its own processes, which talk over gloo on loopback
and share one device.
"""

from __future__ import annotations

import argparse
import os
import tempfile
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import spawn

import transformer_engine_rocm.pytorch as te
from transformer_engine_rocm._attention.fused import launch
from transformer_engine_rocm._attention.problem import Problem

from .memory import _HEAD_DIM, _HEADS, _KV_HEADS, _peak_bytes


class Cost(NamedTuple):
    """Of one rank's causal forward and backward."""

    peak_bytes: int  # Inputs, output and gradients included
    pairs: int  # Of a query and a key that it sees, over the heads, in the forward's kernel calls


def _visible_pairs(problem: Problem) -> int:
    queries, _, heads, _ = problem.q.shape
    keys = len(problem.k)
    if problem.window_right < 0:
        return heads * queries * keys
    last_seen = torch.arange(queries) + (keys - queries) * problem.bottom_right
    return heads * int((last_seen + 1).clamp(0, keys).sum())


def measure(group: dist.ProcessGroup, mode: str, length: int, device: str) -> Cost:
    def random(heads: int) -> torch.Tensor:
        shape = (length // group.size(), 1, heads, _HEAD_DIM)
        return torch.randn(shape, dtype=torch.bfloat16, device=device)

    inputs = [random(heads).requires_grad_() for heads in (_HEADS, _KV_HEADS, _KV_HEADS)]
    d_out = random(_HEADS).flatten(2)
    attention = te.DotProductAttention(
        _HEADS, _HEAD_DIM, _KV_HEADS, cp_group=group, cp_comm_type=mode
    )
    run_pass, pairs = launch.launch, []

    def counting_launch(problem: Problem, direction: int, *rest: Any) -> int:
        if direction == launch.FORWARD:
            pairs.append(_visible_pairs(problem))
        return run_pass(problem, direction, *rest)

    with mock.patch.object(launch, "launch", counting_launch):
        peak = _peak_bytes(lambda: torch.autograd.grad(attention(*inputs), inputs, d_out), device)
    return Cost(peak + sum(tensor.nbytes for tensor in (d_out, *inputs)), sum(pairs))


def _run_rank(rank: int, args: argparse.Namespace, store: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", world_size=max(args.ranks), rank=rank)
    groups = {size: dist.new_group(list(range(size))) for size in args.ranks}
    for mode in args.modes:
        for size in (size for size in args.ranks if rank < size):
            costs: list[Any] = [None] * size
            cost = measure(groups[size], mode, args.length, args.device)
            dist.all_gather_object(costs, tuple(cost), groups[size])
            peaks, pairs = zip(*costs, strict=True)
            mebibytes = max(peaks) / 2**20
            if rank == 0:
                memory = f"{mebibytes:>10.1f}{mebibytes * size:>10.1f}"
                print(f"{mode:<12}{size:>5}{memory}{min(pairs):>16,}{max(pairs):>16,}", flush=True)
    dist.barrier()
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=6144, help="tokens in the whole sequence")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 3, 4, 6])
    modes = ["p2p", "all_gather"]
    parser.add_argument("--modes", nargs="+", choices=modes, default=modes)
    default_device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default_device)
    args = parser.parse_args()
    if any(size < 1 or args.length % (2 * size) for size in args.ranks):
        parser.error(f"--length {args.length} must be a multiple of twice each of --ranks")
    heads = f"{_HEADS}/{_KV_HEADS} heads of {_HEAD_DIM}"
    print(f"bf16, causal, {args.length} tokens, {heads}, on {args.device}")
    print(
        f"{'mode':<12}ranks  peak MiB   x ranks{'fewest pairs':>16}{'most pairs':>16}", flush=True
    )
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        spawn(_run_rank, (args, f"{folder}/store"), nprocs=max(args.ranks))  # type: ignore[no-untyped-call]


if __name__ == "__main__":
    main()
