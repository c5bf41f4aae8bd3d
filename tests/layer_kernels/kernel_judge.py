"""Holds an operator of the layers to the accuracy rule, and says which kernels ran."""

import contextlib
import re
from unittest import mock

import pytest
import torch
from judge import assert_accurate
from judge.gpus import MARKS, serving
from torch.utils._python_dispatch import TorchDispatchMode

from transformer_engine_rocm import _native
from transformer_engine_rocm._ops import fp8_cast

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@pytest.fixture(params=[pytest.param(gpu, marks=mark) for gpu, mark in MARKS.items()])
def on(request):
    """The device whose tensors a GPU serves: an emulated one, or the real one."""
    with serving(request.param) as device:
        yield device


@contextlib.contextmanager
def launches(with_elements=False):
    """The kernels' names, without their variants. Memory that they are to write starts as NaN."""
    names, launch, new_empty = [], _native.launch_layer, torch.Tensor.new_empty

    def record(image, *arguments):
        names.append(re.sub(r"(_gated|_\d+)?_(16bit|fp32|any)$", r"_\2" * with_elements, image))
        launch(image, *arguments)

    def new_nan(*arguments, **options):
        tensor = new_empty(*arguments, **options)
        return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

    def new_matrix(like, rows, columns, dtype):
        return new_nan(like, rows, columns, dtype=dtype)

    with (
        mock.patch.object(_native, "launch_layer", record),
        mock.patch.object(fp8_cast, "_new_matrix", new_matrix),
        mock.patch.object(torch.Tensor, "new_empty", new_nan),
    ):
        yield names


class Watching(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return function(*args, **(kwargs or {}))


def evaluate(function, inputs, cotangents=None):
    """Outputs and gradients by name, and the cotangents. Inputs keep their strides."""
    leaves = {name: x.detach().requires_grad_() for name, x in inputs.items() if x is not None}
    outputs = function(**inputs | leaves)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    cotangents = cotangents or [torch.randn(each.shape).to(each) for each in outputs]
    given = [cotangent.to(out) for cotangent, out in zip(cotangents, outputs, strict=True)]
    gradients = torch.autograd.grad(outputs, list(leaves.values()), given)
    results = {f"out {n}": each for n, each in enumerate(outputs)}
    results |= {f"d {name}": each for name, each in zip(leaves, gradients, strict=True)}
    return {name: each.detach().cpu() for name, each in results.items()}, cotangents


def converted(inputs, dtype):
    return {name: None if x is None else x.to("cpu", dtype) for name, x in inputs.items()}


def check(function, formula, inputs, kernels, elements):
    """The first input has the call's dtype. `formula` runs on the CPU in that and in float64."""
    dtype = next(iter(inputs.values())).dtype
    with launches(with_elements=True) as names:
        ours, cotangents = evaluate(function, inputs)
    assert set(names) - {"sum_partials_any"} == {f"{each}_{elements}" for each in kernels}
    true, _ = evaluate(formula, converted(inputs, torch.float64), cotangents)
    plain, _ = evaluate(formula, converted(inputs, dtype), cotangents)
    assert_accurate(ours, true, plain, dtype)
    again, _ = evaluate(function, inputs, cotangents)
    assert all(torch.equal(ours[name], again[name]) for name in ours)


def elements_of(dtype, *sizes, multiple=8):
    """The kind of image that must serve."""
    return "any" if dtype == FP32 or any(size % multiple for size in sizes) else "16bit"


def random(*shape, dtype, device, margin=0, offset=0):
    """With a margin, its rows lie among NaNs, from `offset` on."""
    whole = torch.full((*shape[:-1], shape[-1] + margin), torch.nan, dtype=dtype, device=device)
    return whole[..., offset : offset + shape[-1]].copy_(torch.randn(shape))


def norm_formula(x, weight, bias, eps, is_centred, zero_centered_gamma):
    if weight is None:
        return x / (x.square().sum(-1, keepdim=True) + eps).sqrt()
    if is_centred:
        x = x - x.mean(-1, keepdim=True)
    x = x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * (weight + zero_centered_gamma)
    return x if bias is None else x + bias
