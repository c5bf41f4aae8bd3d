"""Holds FP8 attention to its bounds: relative Frobenius errors against float64."""

import torch
from judge import formula, make_inputs, run

import transformer_engine_rocm.pytorch as te
from transformer_engine_rocm.common.recipe import DelayedScaling, Format

OUT_BOUND, GRADIENT_BOUND = 0.07, 0.13
PREFIXES = {"aotriton": "fp8_", "ck-v3": "hopper_fp8_"}


def in_fp8(fp8_format=Format.HYBRID):
    recipe = DelayedScaling(fp8_format=fp8_format, fp8_dpa=True, fp8_linear=False)
    return te.fp8_autocast(fp8_recipe=recipe)


def relative_error(actual, true):
    finite = true.isfinite()
    assert torch.equal(actual[~finite].double(), true[~finite].double())
    return float((actual.double() - true)[finite].norm() / true[finite].double().norm())


def errors_of(inputs, backend, fp8_format=Format.HYBRID):
    """Each result's error, and the kernels of each pass. Unreachable entries must be zeros."""
    case = inputs.case
    with te.record_attention() as calls, in_fp8(fp8_format):
        results = run(inputs, backend)
    keep = None
    if case.dropout:
        shape = inputs.pairs_shape
        keep = te.dropout_mask(inputs.rng_state, shape, case.dropout, backend=backend)
    true = formula.evaluate(inputs, torch.float64, keep, formula.dropout_rescale(case.dropout))
    for name, zeros in formula.unreachable(inputs).items():
        assert name not in results or not ((results[name] != 0) & zeros).any(), name
    assert results["out"].dtype == case.dtype
    errors = {name: relative_error(tensor.detach(), true[name]) for name, tensor in results.items()}
    return errors, [call.kernel for call in calls]


def assert_within_bounds(errors):
    for name, error in errors.items():
        assert error < (GRADIENT_BOUND if name.startswith("d") else OUT_BOUND), errors


def check(case, target, fp8_format=Format.HYBRID):
    errors, kernels = errors_of(make_inputs(case, target.device), target.backend, fp8_format)
    assert kernels
    assert all(kernel.startswith(PREFIXES[target.backend]) for kernel in kernels), kernels
    assert_within_bounds(errors)
    return errors, kernels
