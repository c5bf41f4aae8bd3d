"""Time us beside the peers on a GPU: `python -m benchmarks.gpu [WORKLOAD...] [--peers a,b]`.

A workload's ratio is (the fastest peer's forward + the fastest peer's backward) over our forward
plus backward, which go through DotProductAttention and autograd.
"""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import geometric_mean
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import transformer_engine_rocm.pytorch as te
from benchmarks import contest
from benchmarks.inputs import Inputs, Passes, make_inputs, with_autograd
from benchmarks.peers import PEERS
from benchmarks.workloads import DENSE, FEATURED, Workload

OURS = "ours"


@dataclass(frozen=True)
class Timing:
    workload: str
    contender: str
    forward_ms: float
    backward_ms: float | None
    error: float | None  # None with dropout


def ours(w: Workload, x: Inputs, backend: str | None) -> Passes:
    mask = "causal" if w.causal else "no_mask"
    if w.lengths:
        mask = "padding_causal" if w.causal else "padding"
    module = te.DotProductAttention(
        w.heads,
        (w.d_qk, w.d_v),
        num_gqa_groups=w.kv_heads,
        attention_dropout=w.dropout,
        qkv_format="thd" if w.lengths else "bshd",
        attn_mask_type=mask,
        window_size=(w.window, 0) if w.window >= 0 else None,
        softmax_type="learnable" if w.sinks else "vanilla",
        softcap=w.softcap,
        backend=backend,
    )
    options: dict[str, Any] = {}
    if w.sinks:
        module.softmax_offset = x.sinks
    if w.lengths:
        options |= {"cu_seqlens_q": x.cu_seqlens, "cu_seqlens_kv": x.cu_seqlens}
        options |= {"max_seqlen_q": w.seq, "max_seqlen_kv": w.seq}
    if w.bias:
        options |= {"core_attention_bias_type": "post_scale_bias", "core_attention_bias": x.bias}
    if w.alibi:
        options |= {"core_attention_bias_type": "alibi", "alibi_slopes": x.slopes}
    with contest.on_our_kernels():
        return with_autograd(lambda: module(x.q, x.k, x.v, **options), x)


def last_head_error(w: Workload, x: Inputs, out: Tensor) -> float:
    """Relative error of the first sequence's last head against float32."""
    n = w.lengths[0] if w.lengths else min(w.seq, 4096)
    out = out.view_as(x.d_out)
    q, k, v, got = (
        (t if w.lengths else t[0])[:, -1].detach().float() for t in (x.q, x.k, x.v, out)
    )
    q, got = q[:n], got[:n]
    if w.causal or w.lengths:
        k, v = k[:n], v[:n]
    gap = torch.arange(len(q), device=q.device)[:, None] - torch.arange(len(k), device=q.device)
    s = q @ k.T * w.d_qk**-0.5
    if w.softcap:
        s = w.softcap * torch.tanh(s / w.softcap)
    if x.bias is not None:
        s += x.bias[0, -1, :n].detach()
    if x.slopes is not None:
        s -= x.slopes[-1] * gap
    if w.causal:
        s.masked_fill_((gap < 0) | (gap > (w.window if w.window >= 0 else w.seq)), -torch.inf)
    lse = s.logsumexp(-1, keepdim=True)
    if x.sinks is not None:
        lse = torch.logaddexp(lse, x.sinks[-1].detach())
    want = (s - lse).exp() @ v
    return float((got - want).norm() / want.norm())


def _checked(w: Workload, x: Inputs, name: str, passes: Passes) -> float | None:
    """Runs both passes, and gives the forward's error."""
    forward, backward = passes
    out = forward()
    error = None if w.dropout else last_head_error(w, x, out)
    if error is not None and not error < contest.LARGEST_ERROR:
        raise RuntimeError(f"{name} is off by {error:.1e} on {w.name}")
    if backward:
        backward()
    return error


def measure(w: Workload, peers: Sequence[str], backend: str | None, rounds: int) -> list[Timing]:
    x = make_inputs(w)
    contenders = {OURS: ours(w, x, backend)}
    errors = {OURS: _checked(w, x, OURS, contenders[OURS])}
    for name in peers:
        with contest.may_drop_out(w.name, name):
            passes = PEERS[name](w, x)
            errors[name], contenders[name] = _checked(w, x, name, passes), passes
    runs = [run for passes in contenders.values() for run in passes if run]
    ms = dict(zip(runs, contest.time_in_turns(*runs, rounds=rounds), strict=True))
    return [
        Timing(w.name, name, ms[forward], ms[backward] if backward else None, errors[name])
        for name, (forward, backward) in contenders.items()
    ]


def ratio(timings: Sequence[Timing]) -> float | None:
    us, *peers = timings
    backwards = [peer.backward_ms for peer in peers if peer.backward_ms]
    if not backwards or not us.backward_ms:
        return None
    return (min(peer.forward_ms for peer in peers) + min(backwards)) / (
        us.forward_ms + us.backward_ms
    )


def deterministic_cost(w: Workload, backend: str | None) -> float:
    """Our backward's time in deterministic mode over its default time."""
    _, backward = ours(w, make_inputs(w), backend)
    assert backward is not None
    default = contest.median_ms(backward)
    with mock.patch.dict(os.environ, NVTE_ALLOW_NONDETERMINISTIC_ALGO="0"):
        return contest.median_ms(backward) / default


def _teraflops(w: Workload, timing: Timing) -> str:
    backward = f"{w.backward_flops() / timing.backward_ms / 1e9:.0f}" if timing.backward_ms else "-"
    return f"{timing.contender} {w.forward_flops() / timing.forward_ms / 1e9:.0f}/{backward}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--deterministic", action="store_true", help="also time our deterministic backward"
    )
    args = contest.parse_arguments(parser, {"dense": DENSE, "featured": FEATURED}, PEERS)
    print(f"{torch.cuda.get_device_name()}, bf16, TFLOP/s forward/backward over visible pairs")
    rows: list[Timing] = []
    for set_name, workloads in args.sets.items():
        ratios = []
        for w in workloads:
            timings = measure(w, args.peers, args.backend, args.rounds)
            rows += timings
            contest.write_report(args.json, rows)
            lead = ratio(timings)
            ratios += [lead] if lead else []
            speeds = "  ".join(_teraflops(w, timing) for timing in timings)
            if args.deterministic:
                speeds += f"  deterministic backward {deterministic_cost(w, args.backend):.2f}x"
            print(f"{w.name:17} {f'{lead:.2f}x' if lead else '':6} {speeds}", flush=True)
        if ratios:
            print(f"{set_name}: geometric mean {geometric_mean(ratios):.2f}x over {len(ratios)}")


if __name__ == "__main__":
    main()
