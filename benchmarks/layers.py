"""Time a training step of Llama-sized layers on our attention and on PyTorch's.

`python -m benchmarks.layers [--layers N] [--lengths N...]`
"""

from __future__ import annotations

import argparse
from statistics import median
from unittest import mock

import torch
from triton.testing import do_bench

import transformer_engine_rocm.pytorch as te
from transformer_engine_rocm._attention.plain import flash

# Llama 3 8B
_HIDDEN, _FFN, _HEADS, _KV_HEADS = 4096, 14336, 32, 8
_ROUNDS = 3


def stack(layers: int, backend: str | None) -> list[te.TransformerLayer]:
    return [
        te.TransformerLayer(
            _HIDDEN,
            _FFN,
            _HEADS,
            num_gqa_groups=_KV_HEADS,
            hidden_dropout=0.0,
            attention_dropout=0.0,
            bias=False,
            activation="swiglu",
            normalization="RMSNorm",
            fuse_qkv_params=True,
            attn_input_format="bshd",
            params_dtype=torch.bfloat16,
            backend=backend,
        )
        for _ in range(layers)
    ]


def step_ms(layers: list[te.TransformerLayer], length: int) -> float:
    x = torch.randn(1, length, _HIDDEN, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    rotation = te.RotaryPositionEmbedding(_HIDDEN // _HEADS)(length).cuda()
    leaves = [x, *(parameter for layer in layers for parameter in layer.parameters())]

    def step() -> None:
        hidden = x
        for layer in layers:
            hidden = layer(hidden, rotary_pos_emb=rotation)
        torch.autograd.grad(hidden, leaves, x.detach())

    return float(do_bench(step, return_mode="median"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--lengths", type=int, nargs="+", default=[8192, 32768])
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")

    stacks = stack(args.layers, None), stack(args.layers, "flash")
    # The peer is PyTorch's kernel alone, without the passes that our fallback adds for precision.
    mock.patch.object(flash, "_centred", lambda k, v, side: (k, v, None)).start()
    print(f"{torch.cuda.get_device_name()}, {args.layers} layers, forward and backward")
    for length in args.lengths:
        rounds = [[step_ms(layers, length) for layers in stacks] for _ in range(_ROUNDS)]
        ours, pytorch = map(median, zip(*rounds, strict=True))
        print(
            f"{length:7} tokens: {ours:.1f} ms, on PyTorch's {pytorch:.1f}: {pytorch / ours:.2f}x"
        )


if __name__ == "__main__":
    main()
