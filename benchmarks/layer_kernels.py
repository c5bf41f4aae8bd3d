"""The bandwidth of the layers' kernels, beside a copy's: `python -m benchmarks.layer_kernels`."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from triton.testing import do_bench_cudagraph

from benchmarks.layers import MODELS, Model
from transformer_engine_rocm._ops import fp8_cast
from transformer_engine_rocm._ops.activation import Activation
from transformer_engine_rocm._ops.dropout import bias_dropout_add
from transformer_engine_rocm._ops.fp8_cast import Scaling
from transformer_engine_rocm._ops.fp8_product import dtype_on
from transformer_engine_rocm._ops.heads import Part, unpack_heads
from transformer_engine_rocm._ops.norm import Norm, add_and_normalize
from transformer_engine_rocm._ops.rotation import Rotation

# A name, a function, its inputs' shapes, and the elements for each token that the two passes move
Case = tuple[str, Callable[..., Any], list[tuple[int, ...]], int, int]


def _cases(m: Model) -> Iterator[Case]:
    def matrix(*features: int) -> tuple[int, ...]:
        return m.batch, m.seq, *features

    def add_norm(x: Tensor, branch: Tensor, weight: Tensor) -> Any:
        return add_and_normalize(x, branch, Norm(weight, None, 1e-5), x.dtype)

    def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Any:
        return add_and_normalize(x, None, Norm(weight, bias, 1e-5, is_centred=True), x.dtype)

    def heads(packed: Tensor, *weights: Tensor) -> Any:
        q, k = [Norm(each, None, 1e-6) for each in weights] or (None, None)
        parts = Part(members, q, rotation, True), Part(1, k, rotation, True), Part(1)
        return unpack_heads(packed, parts)

    h, f, size, members = m.hidden, m.ffn, m.head_size, m.heads // m.kv_heads
    rotation = Rotation(torch.rand(1, m.seq, 1, size, device="cuda"), None, interleaved=False)
    packed = matrix(m.kv_heads, members + 2, size)
    qk, v = (m.heads + m.kv_heads) * size, m.kv_heads * size
    swiglu, gelu = Activation("swiglu"), Activation("gelu")
    yield "copy", lambda x: -x, [matrix(h)], 2 * h, 2 * h
    yield "add, RMSNorm", add_norm, [matrix(h), matrix(h), (h,)], 4 * h, 4 * h
    yield "LayerNorm", layer_norm, [matrix(h), (h,), (h,)], 2 * h, 4 * h
    yield "RoPE", heads, [packed], 2 * (qk + v), 2 * (qk + v)
    yield "QK norm, RoPE", heads, [packed, (size,), (size,)], 2 * qk, 3 * qk + 2 * v
    yield "SwiGLU", lambda x: swiglu.apply(x, None), [matrix(2 * f)], 3 * f, 5 * f
    yield "bias, GELU", gelu.apply, [matrix(f), (f,)], 2 * f, 3 * f
    shapes = [matrix(h), (h,), matrix(h)]
    yield "bias, dropout, add", partial(bias_dropout_add, rate=0.1), shapes, 3 * h, 2 * h


def _microseconds(function: Callable[..., Any], shapes: list[tuple[int, ...]]) -> list[float]:
    """Of each pass, in a CUDA graph, so that the host's time does not count."""
    inputs = [torch.randn(each, dtype=torch.bfloat16, device="cuda") for each in shapes]

    def forward() -> tuple[list[Tensor], list[Tensor]]:
        leaves = [each.detach().requires_grad_() for each in inputs]
        results = function(*leaves)
        return [*results] if isinstance(results, tuple) else [results], leaves

    cotangents = [torch.randn(each.shape, device="cuda").to(each) for each in forward()[0]]
    first, both = (
        1e3 * do_bench_cudagraph(run, rep=2, return_mode="median")
        for run in (forward, lambda: torch.autograd.grad(*forward(), cotangents))
    )
    return [first, both - first]


def _print_casts(m: Model, dtype: torch.dtype) -> None:
    def matrix(width: int) -> Tensor:
        return torch.randn(m.batch * m.seq, width, dtype=torch.bfloat16, device="cuda")

    x, hidden, d_out = matrix(m.hidden), matrix(2 * m.ffn), matrix(m.ffn)
    norm, swiglu = Norm(x[0], None, 1e-5), Activation("swiglu")
    given = Scaling(dtype, torch.ones((), device="cuda"))
    gradient = partial(fp8_cast.cast_activations_gradient, swiglu, d_out, hidden, None)
    # The bytes for each token that a cast moves, and those that fitting its scale adds
    casts: dict[str, tuple[Callable[[Scaling], object], int, int]] = {
        "matrix": (
            partial(fp8_cast.cast_and_transpose, d_out, rows=True, columns=True),
            4 * m.ffn,
            2 * m.ffn,
        ),
        "RMSNorm": (partial(fp8_cast.cast_norm, x, None, norm), 5 * m.hidden, 0),
        "SwiGLU": (partial(fp8_cast.cast_activation, swiglu, hidden, None), 5 * m.ffn, 4 * m.ffn),
        "its gradient": (
            partial(gradient, forward=given, wanted=(True,) * 4),
            11 * m.ffn,
            6 * m.ffn,
        ),
    }
    for name, (cast, moved, added) in casts.items():
        cells = (
            _cell(
                1e3 * do_bench_cudagraph(partial(cast, scaling), rep=2, return_mode="median"),
                len(x) * count,
            )
            for scaling, count in ((given, moved), (Scaling(dtype), moved + added))
        )
        print(f"{m.name:11} {'FP8, ' + name:19}", "   ".join(cells), flush=True)


def _cell(us: float, moved_bytes: int) -> str:
    return f"{us:5.0f} us {1e-6 * moved_bytes / us:5.2f} TB/s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")
    print(f"{torch.cuda.get_device_name()}: forward, and backward with the parameters' gradients")
    print("For FP8: with a given scale, and with a fitted one")
    for m in MODELS:
        for name, function, shapes, *elements in _cases(m):
            passes = zip(_microseconds(function, shapes), elements, strict=True)
            cells = (_cell(us, 2 * m.batch * m.seq * count) for us, count in passes)
            print(f"{m.name:11} {name:19}", "   ".join(cells), flush=True)
        if dtype := dtype_on(torch.device("cuda"), "e4m3"):
            _print_casts(m, dtype)


if __name__ == "__main__":
    main()
