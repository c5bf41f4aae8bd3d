"""The layers' matrix products outside FP8, with their gradients."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._base.internals import disable_dynamo

_GROUPED_ALIGNMENT = 8  # Elements in the 16 bytes to which the grouped product aligns its rows
# In PyTorch 2.9 it keeps a parameter's cast from under no_grad for later calls, and in 2.13 not.
_AUTOCAST_MAY_LOSE_GRADIENTS = torch.__version__ < "2.13"


class MainGrad(NamedTuple):
    """Sends each weight's gradient to its `main_grad`, as Megatron-style trainers ask."""

    overwrite: bool = False  # Instead of adding to it


class Transfers(NamedTuple):
    """For an input that several ranks multiply, each by its share of the weight."""

    sum_gradient: Callable[[Tensor], Tensor]  # Gives this rank's tokens.
    # For an input that is one rank's share of the tokens. Only that is kept for the backward.
    gather: Callable[[Tensor], Tensor] | None = None


def is_gathered(transfers: Transfers | None) -> bool:
    return transfers is not None and transfers.gather is not None


def gathered(x: Tensor, transfers: Transfers | None) -> Tensor:
    return x if transfers is None or transfers.gather is None else transfers.gather(x)


def input_gradient(d_out: Tensor, weight: Tensor, transfers: Transfers | None) -> Tensor:
    d_x = d_out @ weight
    if d_x.dtype != d_out.dtype:  # The backward was called under autocast.
        d_x = d_x.to(d_out.dtype)
    return d_x if transfers is None else transfers.sum_gradient(d_x)


def activation_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which a matrix product would take `tensor`: autocast's, or its own."""
    device_type = "cuda" if tensor.is_cuda else tensor.device.type
    if tensor.dtype == torch.float64 or device_type == "meta":
        return tensor.dtype
    if torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return tensor.dtype


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    main_grad: MainGrad | None = None,
    transfers: Transfers | None = None,
) -> Tensor:
    """x weight.T + bias."""
    if main_grad is None and transfers is None:
        if _AUTOCAST_MAY_LOSE_GRADIENTS and not torch.is_grad_enabled():
            weight, bias = weight.detach(), None if bias is None else bias.detach()
        return F.linear(x, weight, bias)
    dtype = activation_dtype(x)
    operands = x.to(dtype), weight, None if bias is None else bias.to(dtype)
    # The compiler cannot trace a backward that writes to an attribute of the weight.
    apply: Any = _Linear.apply if main_grad is None else _apply_eagerly
    out: Tensor = apply(*operands, main_grad, transfers)
    return out


def grouped_linear(
    x: Tensor,
    counts: Sequence[int],
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    main_grad: MainGrad | None = None,
) -> Tensor:
    """`linear` of each run of `counts[i]` rows of the matrix x, with its own weight and bias."""
    dtype = activation_dtype(x)
    biases = [bias.to(dtype) for bias in biases]
    out: Tensor = _GroupedLinear.apply(x.to(dtype), counts, main_grad, *weights, *biases)  # type: ignore[no-untyped-call]
    return out


def add_weight_gradient(total: Tensor, d_out: Tensor, x: Tensor, overwrite: bool = False) -> None:
    """total += d_out.T x, over all tokens. The product is not rounded to the operands' dtype."""
    d_out, x, beta = as_rows(d_out).T, as_rows(x), 0 if overwrite else 1
    if total.dtype == x.dtype:
        total.addmm_(d_out, x, beta=beta)
    elif total.is_cuda and total.dtype == torch.float32 and x.dtype.itemsize == 2:
        torch.addmm(total, d_out, x, torch.float32, beta=beta, out=total)
    else:
        wide = torch.promote_types(total.dtype, x.dtype)
        total.copy_(torch.addmm(total.to(wide), d_out.to(wide), x.to(wide), beta=beta))


def as_rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def weight_gradient(
    d_out: Tensor, x: Tensor, weight: Any, main_grad: MainGrad | None
) -> Tensor | None:
    """What autograd gets for the weight, which is read only with `main_grad`."""
    if main_grad is None:
        return torch.mm(as_rows(d_out).t(), as_rows(x))
    return send_to_main_grad(
        weight, main_grad, lambda total, overwrite: add_weight_gradient(total, d_out, x, overwrite)
    )


def send_to_main_grad(
    weight: Any, main_grad: MainGrad, add: Callable[[Tensor, bool], object]
) -> Tensor | None:
    """Calls `add(total, overwrite)`, and returns what autograd gets for the weight."""
    # Megatron's FSDP allocates it on demand.
    is_lazy = hasattr(weight, "__fsdp_param__")
    total = weight.get_main_grad() if is_lazy else getattr(weight, "main_grad", None)
    if not isinstance(total, Tensor) or total.shape != weight.shape:
        found = f"has shape {list(total.shape)}" if isinstance(total, Tensor) else "is missing"
        raise ValueError(
            f"a weight's main_grad {found}; fuse_wgrad_accumulation expects a tensor of shape "
            f"{list(weight.shape)} there"
        )
    add(total, main_grad.overwrite or getattr(weight, "overwrite_main_grad", False))
    if not hasattr(weight, "grad_added_to_main_grad"):
        return None
    # Megatron's hook must still run. It reads this gradient only of a weight with other uses.
    weight.grad_added_to_main_grad = True
    is_read = getattr(weight, "zero_out_wgrad", False)
    return torch.zeros_like(weight) if is_read else torch.empty_like(weight)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        main_grad: MainGrad | None,
        transfers: Transfers | None,
    ) -> Tensor:
        cast = weight.to(x.dtype)
        ctx.save_for_backward(x, cast)
        # A saved tensor may come back as another object, without the trainer's attributes.
        ctx.weight = None if main_grad is None else weight
        ctx.main_grad, ctx.transfers = main_grad, transfers
        # Autograd forbids changing a function's result in place if that is a view.
        return F.linear(gathered(x, transfers), cast, bias).detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        (x, cast), transfers = ctx.saved_tensors, ctx.transfers
        d_x = d_weight = d_bias = None
        if ctx.needs_input_grad[0]:
            d_x = input_gradient(d_out, cast, transfers)
        if ctx.needs_input_grad[1]:
            d_weight = weight_gradient(d_out, gathered(x, transfers), ctx.weight, ctx.main_grad)
        if ctx.needs_input_grad[2]:
            d_bias = as_rows(d_out).sum(0)
        return d_x, d_weight, d_bias, None, None


_apply_eagerly = disable_dynamo(lambda *operands: _Linear.apply(*operands))  # type: ignore[no-untyped-call]


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, counts: Sequence[int], main_grad: MainGrad | None, *parameters: Tensor
    ) -> Tensor:
        weights, biases = parameters[: len(counts)], parameters[len(counts) :]
        casts = [weight.to(x.dtype) for weight in weights]
        ctx.save_for_backward(x, *casts)
        ctx.counts, ctx.main_grad, ctx.weights = counts, main_grad, weights
        out = _grouped_product(x, counts, casts, transposed=True)
        for run, bias in zip(out.split_with_sizes(counts), biases, strict=False):
            run += bias
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        (x, *casts), counts = ctx.saved_tensors, ctx.counts
        wants_x, _, _, *wanted = ctx.needs_input_grad
        d_x = _grouped_product(d_out, counts, casts, transposed=False) if wants_x else None
        # One product each: the grouped one can neither add to a buffer nor give fp32.
        d_runs, runs = d_out.split_with_sizes(counts), x.split_with_sizes(counts)
        d_weights = [
            weight_gradient(d_run, run, weight, ctx.main_grad) if is_wanted else None
            for d_run, run, weight, is_wanted in zip(
                d_runs, runs, ctx.weights, wanted, strict=False
            )
        ]
        d_biases = [
            d_run.sum(0) if is_wanted else None
            for d_run, is_wanted in zip(d_runs, wanted[len(counts) :], strict=False)
        ]
        return d_x, None, None, *d_weights, *d_biases


def _grouped_product(
    x: Tensor, counts: Sequence[int], weights: list[Tensor], *, transposed: bool
) -> Tensor:
    """Each run of rows times its weight, or its weight's transpose."""
    if _has_grouped_kernel(x, weights[0]):
        ends = torch.tensor([*accumulate(counts)], dtype=torch.int32, device="cpu")
        if x.is_cuda:
            ends = ends.pin_memory().to(x.device, non_blocking=True)
        if not x.is_contiguous() or x.storage_offset() % _GROUPED_ALIGNMENT:
            x = x.clone(memory_format=torch.contiguous_format)
        stacked = torch.stack(weights)
        return F.grouped_mm(x, stacked.mT if transposed else stacked, offs=ends)
    out = x.new_empty(x.shape[0], weights[0].shape[0 if transposed else 1])
    runs, results = x.split_with_sizes(counts), out.split_with_sizes(counts)
    for run, weight, result in zip(runs, weights, results, strict=True):
        torch.mm(run, weight.T if transposed else weight, out=result)
    return out


def _has_grouped_kernel(x: Tensor, weight: Tensor) -> bool:
    """On other GPUs PyTorch would loop as we do, after waiting to read the offsets back."""
    if x.dtype != torch.bfloat16 or x.shape[0] == 0:
        return False
    if not hasattr(F, "grouped_mm"):  # PyTorch 2.9 has none.
        return False
    if any(size % _GROUPED_ALIGNMENT for size in weight.shape):
        return False
    is_nvidia = x.is_cuda and torch.version.hip is None
    return x.is_cpu or (is_nvidia and torch.cuda.get_device_capability(x.device)[0] in (9, 10))
