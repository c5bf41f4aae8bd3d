"""The fused backends under autograd, in 16 bits, in fp32 and in FP8.

Eager calls go straight to an `autograd.Function`, which costs a fraction of an operator's dispatch.
Tracers get `torch.library` operators over the same functions.
"""

import typing
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..._base.extension import native
from ..._base.internals import exists_only_in_dispatcher
from ..._base.tracing import eager_apply, is_eager
from ..problem import (
    CK_FAMILY,
    DIFFERENTIABLE_COUNT,
    NATIVE_FAMILY,
    TENSOR_COUNT,
    Problem,
    Recalled,
    Result,
    problem_of,
)
from . import launch, operators
from .dropout import dropout_state, traced_dropout_state
from .fp8_launch import launch_fp8
from .launch import BACKWARD, FORWARD, allocate_gradients, allocate_outputs

_FIELD_COUNT = len(Problem._fields)
_BIAS, _Q8 = Problem._fields.index("bias"), Problem._fields.index("q8")
# By place among the fields, the output and the statistics. None is the dtype of the call.
_SAVED_DTYPES = dict.fromkeys([*range(_BIAS + 1), -2]) | {-1: torch.float32}
for _place, _type in enumerate(typing.get_type_hints(Problem, include_extras=True).values()):
    if hasattr(_type, "__metadata__"):
        _SAVED_DTYPES[_place] = _type.__metadata__[0]


def attend(problem: Problem, eager: bool) -> Result:
    if problem.dropout > 0 and problem.rng_state is None:
        state = dropout_state(problem.q.device) if eager else traced_dropout_state(problem.q)
        problem = problem._replace(rng_state=state)
    if not eager:
        family = problem.dropout_family or NATIVE_FAMILY
        out, statistics = _call_forward(*problem._replace(dropout_family=family))
    elif problem.needs_backward:
        if problem.bias is None and problem.softmax_offset is None:  # Autograd is slow on None too.
            output = _apply(problem.q, problem.k, problem.v, problem)
        else:
            output = _apply(*problem[:DIFFERENTIABLE_COUNT], problem)
        if type(output) is not tuple:
            return output, None, None
        out, statistics = output
    else:
        out, statistics = outputs = allocate_outputs(problem)
        _launch(problem, FORWARD, outputs)
    return (
        out,
        statistics[0] if problem.wants_lse else None,
        statistics.detach()[2] if problem.wants_row_max else None,
    )


def run_pass(problem: Problem, direction: int, buffers: tuple[Tensor | None, ...]) -> int:
    """`launch.launch`, also on subclasses that show their data only to an operator."""
    if is_eager(*problem[:TENSOR_COUNT], *buffers):
        return _launch(problem, direction, buffers)
    problem = problem._replace(dropout_family=problem.dropout_family or NATIVE_FAMILY)
    with torch.no_grad():
        if direction == FORWARD:
            results, targets = _call_forward(*problem), buffers
        else:
            targets = buffers[-DIFFERENTIABLE_COUNT:]
            wanted = [each is not None for each in targets]
            results = _call_backward(*problem, *buffers[:-DIFFERENTIABLE_COUNT], wanted)
        for target, result in zip(targets, results, strict=True):
            if target is not None:
                target.copy_(result)
    return problem.dropout_family


def _launch(problem: Problem, direction: int, buffers: tuple[Tensor | None, ...]) -> int:
    try:
        return (launch.launch if problem.q8 is None else launch_fp8)(problem, direction, buffers)
    except native.NoBackendError:
        if problem.dropout_family != CK_FAMILY:
            raise
    # A trace chose that mask without seeing how the rows are aligned.
    tensors = problem.q, problem.k, problem.v
    q, k, v = (each.clone(memory_format=torch.contiguous_format) for each in tensors)
    return launch.launch(problem._replace(q=q, k=k, v=v), direction, buffers)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    # Even a None takes time to save.
    others = inputs.memory.other_fields if type(inputs) is Recalled else inputs[TENSOR_COUNT:]
    tensors = inputs[: -len(others)]
    if inputs[_Q8] is not None:  # The 16-bit q, k and v are let go.
        tensors = (None, None, None, *tensors[3:])
    ctx.save_for_backward(*output, *tensors)
    ctx.other_fields = others


def _differentiate(
    ctx: Any, d_out: Tensor, d_statistics: Tensor | None = None
) -> tuple[Tensor | None, ...]:
    out, statistics, *tensors = ctx.saved_tensors
    if tensors[0] is None:
        tensors[:3] = (out.new_empty(()).expand(each.shape) for each in tensors[_Q8 : _Q8 + 3])
    problem = problem_of((*tensors, *ctx.other_fields))
    check_saved(problem, out, statistics, d_out)
    inputs = ctx.needs_input_grad
    wanted = [*inputs, False][:DIFFERENTIABLE_COUNT]
    # The kernels would sum a whole batch's rounding errors where the answer is exactly zero.
    bias_gradient_is_zero = wanted[_BIAS] and _softmax_cancels_bias(problem)
    wanted[_BIAS] &= not bias_gradient_is_zero
    d_statistics = d_statistics if problem.wants_lse else None
    buffers = (out, statistics, d_out, d_statistics)

    # With create_graph, the operator records a node that refuses a second derivative.
    is_real = is_eager(*tensors, *buffers) and not any(map(exists_only_in_dispatcher, buffers[2:]))
    if is_real and not torch.is_grad_enabled():
        gradients = allocate_gradients(problem, wanted, is_eager=True)
        _launch(problem, BACKWARD, (*buffers, *gradients))
    else:
        gradients = _only_wanted(_call_backward(*problem, *buffers, wanted), wanted)
    if bias_gradient_is_zero:
        gradients[_BIAS] = torch.zeros_like(tensors[_BIAS])
    return (*gradients, *[None] * len(inputs))[: len(inputs)]


def check_saved(problem: Problem, out: Tensor, statistics: Tensor, d_out: Tensor) -> None:
    """`Module.to` and hooks can convert a saved tensor unseen, and kernels only get its address."""
    dtype, device = d_out.dtype, d_out.device
    saved: Sequence[Any] = (*problem, out, statistics)
    for place, own in _SAVED_DTYPES.items():
        tensor = saved[place]
        if tensor is not None and (tensor.dtype != (own or dtype) or tensor.device != device):
            raise RuntimeError(
                f"A tensor of shape {list(tensor.shape)} that attention saved for its backward is "
                f"now {tensor.dtype} on {tensor.device}; "
                f"expected the forward's {own or dtype} on {device}"
            )


def _softmax_cancels_bias(problem: Problem) -> bool:
    """Whether the bias only adds a constant to each row of scores, which changes no result."""
    return (
        problem.bias is not None
        and problem.bias.shape[3] == 1
        and (problem.bias_type == "post_scale_bias" or problem.softcap == 0)
        and problem.softmax_type == "vanilla"
        and not problem.wants_lse
    )


def _only_wanted(gradients: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor | None]:
    return [gradients[n] if is_wanted else None for n, is_wanted in enumerate(wanted)]


class FusedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor | tuple[Tensor, Tensor]:
        """Takes the problem's differentiable tensors, for autograd to see, and then the problem."""
        problem = inputs[-1]
        output = allocate_outputs(problem)
        family = _launch(problem, FORWARD, output)
        if problem.dropout > 0:
            problem = problem._replace(dropout_family=family)
        _save(ctx, problem, output)
        return output if problem.wants_lse or problem.wants_row_max else output[0]

    backward = staticmethod(_differentiate)


_apply = eager_apply(FusedAttention)


def _forward_operator(*fields: Any) -> tuple[Tensor, Tensor]:
    problem = problem_of(fields)
    outputs = allocate_outputs(problem)
    _launch(problem, FORWARD, outputs)
    return outputs


def _backward_operator(*arguments: Any) -> tuple[Tensor, ...]:
    gradients = _backward_shapes(*arguments)
    buffers = (*arguments[_FIELD_COUNT:-1], *_only_wanted(gradients, arguments[-1]))
    _launch(problem_of(arguments[:_FIELD_COUNT]), BACKWARD, buffers)
    return gradients


def _backward_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    """An operator's results cannot alias or be None, so each is separate, and empty if unwanted."""
    return tuple(
        tensor.new_empty(tensor.shape) if is_wanted else arguments[0].new_empty(0)
        for tensor, is_wanted in zip(arguments, arguments[-1], strict=False)
    )


def _refuse_second_derivative(ctx: Any, *gradients: Tensor) -> NoReturn:
    raise RuntimeError(
        "Fused attention has no second derivative. To differentiate twice, pass backend='unfused', "
        "or set NVTE_FUSED_ATTN=0 and NVTE_FLASH_ATTN=0."
    )


_FIELDS = operators.problem_schema()
_BUFFERS = "Tensor out, Tensor statistics, Tensor d_out, Tensor? d_statistics, bool[] wanted"
_call_forward = operators.define(
    "attention_forward",
    f"({_FIELDS}) -> (Tensor, Tensor)",
    _forward_operator,
    lambda *fields: allocate_outputs(Problem(*fields)),
    _differentiate,
    _save,
)
_call_backward = operators.define(
    "attention_backward",
    f"({_FIELDS}, {_BUFFERS}) -> ({', '.join(['Tensor'] * DIFFERENTIABLE_COUNT)})",
    _backward_operator,
    _backward_shapes,
    _refuse_second_derivative,
)
