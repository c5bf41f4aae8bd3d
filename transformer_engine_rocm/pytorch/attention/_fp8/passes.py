"""The two passes on FP8 operands, under autograd. As in `_fused.py`, only tracers get operators.

An operator's arguments are `Operands`, `Formats`, in the backward its buffers, and then the fields
of a `Problem`. The problem's own q, k and v only take the gradients.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._extension import native
from .. import _launch
from .._fused import (
    check_saved,
    is_plain_backward,
    only_wanted,
    problem_schema,
    refuse_second_derivative,
)
from .._problem import DIFFERENTIABLE_COUNT, TENSOR_COUNT, Problem
from .._record import report
from .._tracing import are_eager
from .cast import aligned, cast, layouts_of, restore
from .formats import dtype_on, native_fp8


class Operands(NamedTuple):
    q8: Tensor
    k8: Tensor
    v8: Tensor
    q_descale: Tensor
    k_descale: Tensor
    v_descale: Tensor

    def restored(self, problem: Problem, dtype: torch.dtype) -> Problem:
        """The problem on the 16-bit values that these stand for."""
        q_layout, kv_layout, _ = layouts_of(problem)
        return problem._replace(
            q=restore(self.q8, self.q_descale, dtype, q_layout),
            k=restore(self.k8, self.k_descale, dtype, kv_layout),
            v=restore(self.v8, self.v_descale, dtype, kv_layout),
        )


class Formats(NamedTuple):
    dtype: torch.dtype  # of the output and the gradients
    d_out: str | None  # None for a 16-bit backward


_OPERAND_COUNT = len(Operands._fields)
_BEFORE_PROBLEM = _OPERAND_COUNT + len(Formats._fields)


def forward(operands: Operands, formats: Formats, problem: Problem) -> tuple[Tensor, Tensor]:
    """The output and the statistics."""
    arguments = (*operands, *formats, *problem)
    if are_eager(*arguments):
        run = Fp8Attention.apply if problem.needs_backward else _forward
    else:
        run = torch.ops.transformer_engine_rocm.fp8_attention_forward
    out, statistics = run(*arguments)
    return out, statistics


def _readable(operand: Tensor) -> Tensor:
    """Hopper's copy engine cannot follow a broadcast."""
    is_broadcast = any(
        size > 1 and stride == 0
        for size, stride in zip(operand.shape, operand.stride(), strict=True)
    )
    return operand.contiguous() if is_broadcast else aligned(operand)


def _launch_fp8(
    problem: Problem,
    direction: int,
    buffers: tuple[Tensor | None, ...],
    operands: Operands,
    dtype: torch.dtype,
    d_out_format: str | None,
    d_out_descale: Tensor | None = None,
) -> None:
    q, k, v = (_readable(tensor) for tensor in operands[:3])
    fp8 = native_fp8(q.dtype, d_out_format, *operands[3:], d_out_descale)
    context = (*_launch.call_context(dtype, q.get_device(), problem.deterministic), fp8)
    problem = problem._replace(q=q, k=k, v=v, needs_backward=False)
    backend, kernel, _ = native.run(
        problem, direction, buffers, context, _launch.allocate_workspace
    )
    report(_launch.DIRECTIONS[direction], backend, kernel, problem.rng_state)


def _forward_shapes(*arguments: Any) -> tuple[Tensor, Tensor]:
    problem, dtype = Problem(*arguments[_BEFORE_PROBLEM:]), arguments[_OPERAND_COUNT]
    # Beside FP8's own error, what rounding takes from the output is not worth keeping.
    out, statistics = _launch.output_shapes(problem._replace(needs_backward=False))
    q = problem.q
    return q.new_empty(out, dtype=dtype), q.new_empty(statistics, dtype=torch.float32)


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    problem, outputs = Problem(*arguments[_BEFORE_PROBLEM:]), _forward_shapes(*arguments)
    operands, dtype = Operands(*arguments[:_OPERAND_COUNT]), arguments[_OPERAND_COUNT]
    _launch_fp8(problem, _launch.FORWARD, outputs, operands, dtype, None)
    return outputs


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    """The 16-bit q, k and v are let go."""
    fields = inputs[_BEFORE_PROBLEM:]
    ctx.save_for_backward(*output, *inputs[:_OPERAND_COUNT], *fields[3:TENSOR_COUNT])
    ctx.formats, ctx.settings = inputs[_OPERAND_COUNT:_BEFORE_PROBLEM], fields[TENSOR_COUNT:]


def _differentiate(ctx: Any, d_out: Tensor, d_statistics: Tensor) -> tuple[Tensor | None, ...]:
    out, statistics, *tensors = ctx.saved_tensors
    operands = tensors[:_OPERAND_COUNT]
    problem = Problem(*operands[:3], *tensors[_OPERAND_COUNT:], *ctx.settings)
    wanted = list(ctx.needs_input_grad[_BEFORE_PROBLEM:][:DIFFERENTIABLE_COUNT])
    buffers = (out, statistics, d_out, d_statistics if problem.wants_lse else None)
    check_saved(problem, (out,), statistics, d_out)
    is_plain = is_plain_backward(problem, buffers) and are_eager(*tensors)
    run = _backward if is_plain else torch.ops.transformer_engine_rocm.fp8_attention_backward
    results = run(*operands, *ctx.formats, *buffers, wanted, *problem)
    gradients: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
    gradients[_BEFORE_PROBLEM : _BEFORE_PROBLEM + len(wanted)] = only_wanted(results, wanted)
    return tuple(gradients)


class Fp8Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        output = _forward(*arguments)
        _save(ctx, arguments, output)
        return output

    backward = staticmethod(_differentiate)


def _backward_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    out, _, _, _, wanted, *fields = arguments[_BEFORE_PROBLEM:]
    return tuple(
        out.new_empty(tensor.shape, dtype=out.dtype if n < 3 else tensor.dtype)
        if is_wanted
        else out.new_empty(0)
        for n, (tensor, is_wanted) in enumerate(zip(fields, wanted, strict=False))
    )


def _padded(statistics: Tensor, problem: Problem) -> Tensor:
    """With zeros for the output's residual, which beside FP8's error is not worth a forward."""
    planes, *shape = _launch.output_shapes(problem)[1]
    return torch.cat([statistics, statistics.new_zeros(planes - len(statistics), *shape)])


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    operands = Operands(*arguments[:_OPERAND_COUNT])
    dtype, d_out_format = arguments[_OPERAND_COUNT:_BEFORE_PROBLEM]
    out, statistics, d_out, d_statistics, wanted, *fields = arguments[_BEFORE_PROBLEM:]
    problem, results = Problem(*fields), _backward_shapes(*arguments)
    gradients = only_wanted(results, wanted)
    if d_out_format is None:
        # The log-sum-exp is that of the rounded q and k, so the originals would not fit it.
        problem = operands.restored(problem, dtype)
        buffers = (out, _padded(statistics, problem), d_out, d_statistics, *gradients)
        _launch.launch(problem, _launch.BACKWARD, buffers)
        return results
    if problem.merge_heads:
        d_out = d_out.unflatten(-1, (-1, problem.v.shape[-1]))
    d_out, descale = cast(d_out, dtype_on(d_out.device, d_out_format), layouts_of(problem)[0])
    buffers = (out, statistics, d_out, d_statistics, *gradients)
    _launch_fp8(problem, _launch.BACKWARD, buffers, operands, dtype, d_out_format, descale)
    return results


def _define_operators() -> None:
    operands = ", ".join(f"Tensor {name}" for name in Operands._fields)
    leading = f"{operands}, ScalarType dtype, str? d_out_format"
    fields = problem_schema(with_defaults=True)
    forward = "transformer_engine_rocm::fp8_attention_forward"
    backward = "transformer_engine_rocm::fp8_attention_backward"
    tags = (torch.Tag.pt2_compliant_tag,)

    torch.library.define(forward, f"({leading}, {fields}) -> (Tensor, Tensor)", tags=tags)
    torch.library.impl(forward, "default", _forward)
    torch.library.register_fake(forward, _forward_shapes)
    torch.library.register_autograd(forward, _differentiate, setup_context=_save)

    buffers = "Tensor out, Tensor statistics, Tensor d_out, Tensor? d_statistics, bool[] wanted"
    gradients = ", ".join(["Tensor"] * DIFFERENTIABLE_COUNT)
    torch.library.define(backward, f"({leading}, {buffers}, {fields}) -> ({gradients})", tags=tags)
    torch.library.impl(backward, "default", _backward)
    torch.library.register_fake(backward, _backward_shapes)
    torch.library.register_autograd(backward, refuse_second_derivative)


_define_operators()
