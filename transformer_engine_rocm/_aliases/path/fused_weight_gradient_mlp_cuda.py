"""Apex's extension, without which Megatron's own output layer refuses to fuse its accumulation."""

from torch import Tensor

from transformer_engine_rocm._ops.gemm import add_weight_gradient


def wgrad_gemm_accum_fp32(x: Tensor, d_out: Tensor, main_grad: Tensor) -> None:
    add_weight_gradient(main_grad, d_out, x)


wgrad_gemm_accum_fp16 = wgrad_gemm_accum_fp32
