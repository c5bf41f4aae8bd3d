"""The fused backends under autograd.

Eager calls go straight to an `autograd.Function`, which costs a fraction of an operator's dispatch.
Tracers get `torch.library` operators over the same functions.
"""

import typing
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from . import _launch, _transforms
from ._dropout import dropout_state, traced_dropout_state
from ._problem import DIFFERENTIABLE_COUNT, NATIVE_FAMILY, TENSOR_COUNT, Problem, Result
from ._tracing import is_eager_call, is_plain

_FIELD_COUNT = len(Problem._fields)
# Programs exported by the first release pass these fields, so later ones have defaults.
_FIRST_RELEASE_FIELD_COUNT = Problem._fields.index("dropout_family") + 1
_BIAS = Problem._fields.index("bias")
# Of the tensors that follow the bias.
_OTHER_DTYPES = (torch.float32, *[torch.bool] * 3, *[torch.int32] * 4, torch.float32, torch.int64)


def attend(problem: Problem, eager: bool) -> Result:
    if problem.dropout > 0 and problem.rng_state is None:
        state = dropout_state(problem.q.device) if eager else traced_dropout_state(problem.q)
        problem = problem._replace(rng_state=state)
    if not eager:
        out, statistics = _call_forward(*problem._replace(dropout_family=NATIVE_FAMILY))
    elif problem.needs_backward:
        output = _apply(*problem[:DIFFERENTIABLE_COUNT], problem)
        if type(output) is not tuple:
            return output, None, None
        out, statistics = output
    else:
        out, statistics = _launch.forward(problem)
        if not (problem.wants_lse or problem.wants_row_max):
            return out, None, None
    return results_of(problem, out, statistics)


def run_pass(problem: Problem, direction: int, buffers: tuple[Tensor | None, ...]) -> int:
    """`_launch.launch`, also on subclasses that show their data only to an operator."""
    if is_eager_call(problem) and all(each is None or is_plain(each) for each in buffers):
        return _launch.launch(problem, direction, buffers)
    problem = problem._replace(dropout_family=problem.dropout_family or NATIVE_FAMILY)
    with torch.no_grad():
        if direction == _launch.FORWARD:
            results, targets = _call_forward(*problem), buffers
        else:
            targets = buffers[-DIFFERENTIABLE_COUNT:]
            wanted = [each is not None for each in targets]
            results = _call_backward(*problem, *buffers[:-DIFFERENTIABLE_COUNT], wanted)
        for target, result in zip(targets, results, strict=True):
            if target is not None:
                target.copy_(result)
    return problem.dropout_family


def results_of(problem: Problem, out: Tensor, statistics: Tensor) -> Result:
    return (
        out,
        statistics[0] if problem.wants_lse else None,
        statistics.detach()[2] if problem.wants_row_max else None,
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:TENSOR_COUNT])
    ctx.settings = inputs[TENSOR_COUNT:]


def _differentiate(
    ctx: Any, d_out: Tensor, d_statistics: Tensor | None = None
) -> tuple[Tensor | None, ...]:
    out, statistics, *tensors = ctx.saved_tensors
    problem = Problem(*tensors, *ctx.settings)
    wanted = list(ctx.needs_input_grad[:DIFFERENTIABLE_COUNT])
    # The kernels would sum a whole batch's rounding errors where the answer is exactly zero.
    bias_gradient_is_zero = wanted[_BIAS] and _softmax_cancels_bias(problem)
    wanted[_BIAS] &= not bias_gradient_is_zero
    check_saved(problem, (*tensors[: _BIAS + 1], out), statistics, d_out)
    buffers = (out, statistics, d_out, d_statistics if problem.wants_lse else None)

    if is_plain_backward(problem, buffers):
        gradients = _launch.allocate_gradients(problem, wanted)
        _launch.launch(problem, _launch.BACKWARD, (*buffers, *gradients))
    else:
        results = _call_backward(*problem, *buffers, wanted)
        gradients = only_wanted(results, wanted)
    if bias_gradient_is_zero:
        gradients[_BIAS] = torch.zeros_like(tensors[_BIAS])
    return (*gradients, *[None] * (len(ctx.needs_input_grad) - DIFFERENTIABLE_COUNT))


def check_saved(
    problem: Problem, like_d_out: Sequence[Tensor | None], statistics: Tensor, d_out: Tensor
) -> None:
    """`Module.to` and hooks can convert a saved tensor unseen, and kernels only get its address."""
    device = d_out.device
    tensors: Any = (*like_d_out, statistics, *problem[_BIAS + 1 : TENSOR_COUNT])
    dtypes = (*[d_out.dtype] * len(like_d_out), torch.float32, *_OTHER_DTYPES)
    for tensor, dtype in zip(tensors, dtypes, strict=True):
        if tensor is not None and (tensor.dtype != dtype or tensor.device != device):
            raise RuntimeError(
                f"A tensor of shape {list(tensor.shape)} that attention saved for its backward is "
                f"now {tensor.dtype} on {tensor.device}; expected the forward's {dtype} on {device}"
            )


def is_plain_backward(
    problem: Problem, buffers: tuple[Tensor, Tensor, Tensor, Tensor | None]
) -> bool:
    """Whether a backward can do without its operator.

    With create_graph the operator records a node that refuses a second derivative.
    """
    out, _, d_out, d_statistics = buffers
    return (
        is_eager_call(problem)
        and is_plain(out)
        and _is_real(d_out)
        and (d_statistics is None or _is_real(d_statistics))
        and not torch.is_grad_enabled()
    )


def _is_real(cotangent: Tensor) -> bool:
    """Those of `is_grads_batched`, and autograd's zeros, become real only in the dispatcher."""
    return is_plain(cotangent) and not (
        torch._C._functorch.is_legacy_batchedtensor(cotangent) or cotangent._is_zerotensor()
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


def only_wanted(gradients: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor | None]:
    return [gradients[n] if is_wanted else None for n, is_wanted in enumerate(wanted)]


class FusedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor | tuple[Tensor, Tensor]:
        """Takes the problem's differentiable tensors, for autograd to see, and then the problem."""
        problem = inputs[-1]
        output = _launch.allocate_outputs(problem)
        family = _launch.launch(problem, _launch.FORWARD, output)
        if problem.dropout > 0:
            problem = problem._replace(dropout_family=family)
        _save(ctx, problem, output)
        return output if problem.wants_lse or problem.wants_row_max else output[0]

    backward = staticmethod(_differentiate)


# Skips the Python half of `Function.apply`, which serves the transforms that `is_eager` excludes.
_apply: Any = super(torch.autograd.Function, FusedAttention).apply


def _forward_operator(*fields: Any) -> tuple[Tensor, Tensor]:
    return _launch.forward(Problem(*fields))


def _forward_shapes(*fields: Any) -> tuple[Tensor, Tensor]:
    return _launch.allocate_outputs(Problem(*fields))


def _backward_operator(*arguments: Any) -> tuple[Tensor, ...]:
    gradients = _backward_shapes(*arguments)
    buffers = (*arguments[_FIELD_COUNT:-1], *only_wanted(gradients, arguments[-1]))
    _launch.launch(Problem(*arguments[:_FIELD_COUNT]), _launch.BACKWARD, buffers)
    return gradients


def _backward_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    """An operator's results cannot alias or be None, so each is separate, and empty if unwanted."""
    return tuple(
        tensor.new_empty(tensor.shape) if is_wanted else arguments[0].new_empty(0)
        for tensor, is_wanted in zip(arguments, arguments[-1], strict=False)
    )


def refuse_second_derivative(ctx: Any, *gradients: Tensor) -> NoReturn:
    raise RuntimeError(
        "Fused attention has no second derivative. To differentiate twice, pass backend='unfused', "
        "or set NVTE_FUSED_ATTN=0 and NVTE_FLASH_ATTN=0."
    )


def problem_schema(*, with_defaults: bool) -> str:
    """The fields of a `Problem`, as an operator's arguments."""
    schema_types = {
        Tensor: "Tensor",
        Tensor | None: "Tensor?",
        str: "str",
        str | None: "str?",
        int: "SymInt",
        int | None: "SymInt?",
        float: "float",
        bool: "bool",
    }
    declared = {
        name: f"{schema_types[annotation]} {name}"
        for name, annotation in typing.get_type_hints(Problem).items()
    }
    for name in Problem._fields[_FIRST_RELEASE_FIELD_COUNT:] if with_defaults else ():
        declared[name] += f"={Problem._field_defaults[name]}"
    return ", ".join(declared.values())


def _define_operators() -> None:
    fields = problem_schema(with_defaults=False)
    forward = "transformer_engine_rocm::attention_forward"
    backward = "transformer_engine_rocm::attention_backward"
    tags = (torch.Tag.pt2_compliant_tag,)

    torch.library.define(
        forward, f"({problem_schema(with_defaults=True)}) -> (Tensor, Tensor)", tags=tags
    )
    torch.library.impl(forward, "default", _forward_operator)
    torch.library.register_fake(forward, _forward_shapes)

    buffers = "Tensor out, Tensor statistics, Tensor d_out, Tensor? d_statistics, bool[] wanted"
    gradients = ", ".join(["Tensor"] * DIFFERENTIABLE_COUNT)
    torch.library.define(backward, f"({fields}, {buffers}) -> ({gradients})", tags=tags)
    torch.library.impl(backward, "default", _backward_operator)
    torch.library.register_fake(backward, _backward_shapes)


_define_operators()
_call_forward = _transforms.register("attention_forward", _differentiate, _save)
_call_backward = _transforms.register("attention_backward", refuse_second_derivative)
