"""Runs a case and applies the accuracy rule."""

import contextlib
from unittest import mock

import torch

import transformer_engine_rocm.pytorch as te
from transformer_engine_rocm import _native

from . import formula
from .inputs import make_inputs
from .target import FUSED


@contextlib.contextmanager
def unwritten_is_nan():
    """Fills what a fused pass should write, and its workspace, with NaN just before it runs."""
    run_pass = _native.run

    def fill_and_run(problem, direction, buffers, context, allocate_workspace):
        for buffer in buffers[4:] if direction else buffers:
            if buffer is not None:
                buffer.fill_(torch.nan)
        return run_pass(
            problem, direction, buffers, context, lambda *size: allocate_workspace(*size).fill_(255)
        )

    with mock.patch.object(_native, "run", fill_and_run):
        yield


@contextlib.contextmanager
def deterministic_mode(enabled=True):
    # torch.use_deterministic_algorithms would also import the compiler, which takes seconds.
    before = torch.are_deterministic_algorithms_enabled()
    torch._C._set_deterministic_algorithms(enabled)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(before)


def run(inputs, backend, attention=te.attention):
    """The product's results under the names that `formula.evaluate` gives them."""
    case, leaves = inputs.case, inputs.leaves()
    names = ["out", *["lse"] * case.lse, *["max_logit"] * case.max_logit]
    with unwritten_is_nan(), deterministic_mode(case.deterministic):
        returned = attention(**inputs.arguments(), backend=backend)
        results = dict(zip(names, returned if len(names) > 1 else [returned], strict=True))
        if leaves:
            outputs, cotangents = [results["out"]], [inputs.d_out]
            if case.lse and results["lse"].requires_grad:
                outputs, cotangents = [*outputs, results["lse"]], [*cotangents, inputs.d_lse]
            gradients = torch.autograd.grad(outputs, list(leaves.values()), cotangents)
            results.update(zip((f"d{name}" for name in leaves), gradients, strict=True))
    return {name: tensor.detach() for name, tensor in results.items()}


def assert_ran(calls, backend, directions=("forward", "backward")):
    """Asserts exactly these passes, on that backend or, for None, on any fused one."""
    assert [call.direction for call in calls] == list(directions)
    for call in calls:
        assert call.backend in (FUSED if backend is None else (backend,)), calls


def _measure(actual, true, plain, zeros):
    """(error, plain PyTorch's error, largest true value, misplaced nonzeros), on the device."""
    assert actual.shape == true.shape
    if true.numel() == 0:
        return true.new_zeros(4)
    # Equal infinities differ by nothing. NaN in `actual` survives amax and fails the comparison.
    error = torch.where(actual == true, 0, (actual - true).abs()).amax()
    plain_error = (plain - true).abs().nan_to_num(0, 0, 0).amax()
    nonzeros = true.new_zeros(()) if zeros is None else ((actual != 0) & zeros).sum().double()
    return torch.stack([error, plain_error, true.abs().nan_to_num(0, 0, 0).amax(), nonzeros])


def assert_accurate(actual, true, plain, dtype, zeros=None, context=""):
    """The accuracy rule, over dictionaries of tensors whose gradients' names start with "d".

    The largest error is at most twice that of plain PyTorch in the same dtype, or three times for
    a gradient, plus max(2 * eps, 2e-5) times the largest true value, or times 1 if all are zero.
    """
    zeros = zeros or {}
    measures = [_measure(actual[name], true[name], plain[name], zeros.get(name)) for name in actual]
    floor = max(2 * torch.finfo(dtype).eps, 2e-5)
    faults = []
    for name, measure in zip(actual, torch.stack(measures).tolist(), strict=True):
        error, plain_error, largest, nonzeros = measure
        bound = (3 if name.startswith("d") else 2) * plain_error + floor * (largest or 1)
        if not error <= bound:
            faults.append(
                f"{name} is off by {error:.3g}, over the bound of {bound:.3g} "
                f"(plain PyTorch {plain_error:.3g}, largest value {largest:.3g})"
            )
        if nonzeros:
            faults.append(f"{name} has {nonzeros:.0f} entries that should be exactly zero")
    if faults:
        raise AssertionError("\n".join([*faults, context]))


def assert_result(inputs, results, keep=None, rescale=None, context=""):
    """Judges results. Dropout takes the fused kernels' mask and rescaling unless given others."""
    case = inputs.case
    if case.dropout and keep is None:
        keep = te.dropout_mask(inputs.rng_state, inputs.pairs_shape, case.dropout)
    if rescale is None:
        rescale = formula.dropout_rescale(case.dropout)
    for name, tensor in results.items():
        assert tensor.dtype == (torch.float32 if name in ("lse", "dsinks") else case.dtype), name
    true = formula.evaluate(inputs, torch.float64, keep, rescale)
    plain = formula.evaluate(inputs, case.dtype, keep, rescale)
    zeros = formula.unreachable(inputs)
    assert_accurate(results, true, plain, case.dtype, zeros, f"{case} {context}")


def assert_digits_are_kept(inputs, results, keep=None, rescale=None):
    """For saturated rows, where plain PyTorch's error, and so the bound, is as large as dQ."""
    true = formula.evaluate(inputs, torch.float64, keep, rescale or 1.0)
    least = torch.finfo(inputs.case.dtype).smallest_normal / 16
    for name in {"dq", "dk", "dbias"} & set(results):
        error = (results[name] - true[name]).abs().max()
        assert error < 0.02 * true[name].abs().max() + least, f"{name} of {inputs.case}"


def served_dropout(inputs, calls):
    """The mask and rescaling of the backend that ran the forward."""
    keep = rescale = None
    if (dropout := inputs.case.dropout) and calls[0].backend in FUSED:
        keep = te.dropout_mask(
            inputs.rng_state,
            inputs.pairs_shape,
            dropout,
            backend=calls[0].backend,
            kernel=calls[0].kernel,
        )
        rescale = formula.dropout_rescale(dropout)
        if calls[0].kernel.startswith("ck_fwd"):
            rescale = formula.dropout_rescale(dropout, draws=256)
            # Its mask counts from a sequence's first token, also under a padding mask.
            for n, *sides in inputs.sequences:
                keep[n] = keep[n].roll([int(side.pair_index[:1].sum()) for side in sides], (1, 2))
    return keep, rescale


def assert_served_result(inputs, results, calls):
    context = f"on {[call.kernel for call in calls]}"
    assert_result(inputs, results, *served_dropout(inputs, calls), context)


def check(case, target, inputs=None):
    """Runs a case, asserts that the target served it, and judges it. Returns the passes."""
    inputs = inputs or make_inputs(case, target.device)
    # What a backend must take depends on the mode, so that outlasts a refusal.
    with (
        deterministic_mode(case.deterministic),
        te.record_attention() as calls,
        target.skipping_refusals(),
    ):
        results = run(inputs, target.backend)
    assert_ran(calls, target.backend, ("forward", "backward")[: 1 + bool(inputs.leaves())])
    assert results["out"].is_contiguous()
    assert_served_result(inputs, results, calls)
    return calls
