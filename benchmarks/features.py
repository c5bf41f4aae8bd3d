"""Time what each feature adds to a plain causal call on a GPU: `python -m benchmarks.features`."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn.attention.flex_attention import create_block_mask, noop_mask

import transformer_engine_rocm.pytorch as te
from benchmarks.contest import time_in_turns
from benchmarks.inputs import Inputs, make_inputs
from benchmarks.workloads import DENSE, Workload
from transformer_engine_rocm.flash_attn import flash_attn_with_kvcache

Run = Callable[[], object]


def _both_passes(x: Inputs, **options: Any) -> Run:
    leaves = [x.q, x.k, x.v, *filter(torch.is_tensor, [options.get("core_attention_bias")])]
    attend = partial(te.attention, x.q, x.k, x.v, qkv_format="bshd", **options)
    return lambda: torch.autograd.grad(attend(), leaves, x.d_out)


def combinations(w: Workload, device: str = "cuda") -> dict[str, Run]:
    """The padding mask hides nothing, so every call has the same pairs."""
    x = make_inputs(w, device=device)
    hidden = torch.zeros(w.batch, 1, 1, w.seq, dtype=torch.bool, device=device)
    padded = {"attn_mask_type": "padding_causal", "attention_mask": hidden}
    bias = {"core_attention_bias_type": "post_scale_bias", "core_attention_bias": x.bias}
    alibi, dropout = {"core_attention_bias_type": "alibi"}, {"attention_dropout": 0.1}
    return {
        "plain": _both_passes(x),
        "dropout": _both_passes(x, **dropout),
        "bias": _both_passes(x, **bias),
        "both": _both_passes(x, **bias, **dropout),
        "both, padded": _both_passes(x, **bias, **dropout, **padded),
        "ALiBi, padded": _both_passes(x, **alibi, **padded),
        "with dropout": _both_passes(x, **alibi, **padded, **dropout),
        "dropout and softcap": _both_passes(x, **dropout, softcap=50.0),
    }


def paged_prompts(w: Workload, device: str = "cuda") -> dict[str, Run]:
    q, k, v = (each.detach() for each in make_inputs(w, device=device).trainable())
    runs: dict[str, Run] = {"plain": partial(te.attention, q, k, v, qkv_format="bshd")}
    lengths = torch.full([w.batch], w.seq, dtype=torch.int32, device=device)
    for size in (256, 16):
        k_pages, v_pages = (each.view(-1, size, *each.shape[2:]) for each in (k, v))
        table = torch.randperm(len(k_pages), device=device).int().view(w.batch, -1)
        runs[f"pages of {size}"] = partial(
            flash_attn_with_kvcache,
            q,
            k_pages,
            v_pages,
            cache_seqlens=lengths,
            block_table=table,
            causal=True,
        )
    return runs


def needless_mask(w: Workload, backend: str, device: str = "cuda") -> dict[str, Run]:
    x = make_inputs(w, device=device)
    future = torch.ones(w.seq, w.seq, dtype=torch.bool, device=device).triu(1)
    return {
        "plain": _both_passes(x, backend=backend),
        "with its mask": _both_passes(x, backend=backend, attention_mask=future),
    }


def full_tiles(w: Workload, backend: str, device: str = "cuda") -> dict[str, Run]:
    x = make_inputs(w, device=device)
    shows_all = create_block_mask(noop_mask, None, None, w.seq, w.seq, device)
    return {
        "plain": _both_passes(x, backend=backend, attn_mask_type="no_mask"),
        "a mask that hides nothing": _both_passes(
            x, backend=backend, attn_mask_type="arbitrary", attention_mask=shows_all
        ),
    }


def report(title: str, runs: dict[str, Run], rounds: int) -> None:
    """The first run's milliseconds, and the others' times over it."""
    plain, *others = time_in_turns(*runs.values(), rounds=rounds)
    cells = []
    for (name, run), ms in zip(list(runs.items())[1:], others, strict=True):
        with te.record_attention() as calls:
            run()
        cells.append(f"{name} {ms / plain:.2f}x ({calls[-1].backend})")
    print(f"{title}: {plain:.3f} ms;", "; ".join(cells), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="default: %(default)s")
    rounds = parser.parse_args().rounds
    print(torch.cuda.get_device_name())
    for size in (64, 128):
        training = Workload("training", 8, 2048, 16, 16, size, size, bias=True)
        report(f"both passes, heads of {size}", combinations(training), rounds)
        prompt = Workload("prompt", 4, 4096, 16, 16, size, size)
        report(f"a prompt, heads of {size}", paged_prompts(prompt), rounds)
    for backend in ("ck-v3", "aotriton"):
        report(f"{DENSE[0].name} on {backend}", needless_mask(DENSE[0], backend), rounds)
    for qk, v in ((64, 64), (80, 80), (96, 96), (128, 128), (192, 128), (256, 256), (512, 512)):
        unmasked = Workload("unmasked", 2, 4096, 16, 16, qk, v)
        for backend in ("ck-v3", "aotriton") if qk <= 256 else ("aotriton",):
            report(f"heads of {qk}/{v}", full_tiles(unmasked, backend), rounds)


if __name__ == "__main__":
    main()
