"""`cast_to_fp8`, in its kernels and in PyTorch's operators."""

from unittest import mock

import pytest
import torch
from judge import Case, formula, make_inputs
from torch import Tensor

import transformer_engine_rocm.pytorch as te
from transformer_engine_rocm._attention.fused import cast, formats
from transformer_engine_rocm._ops import kernels

BASE = Case(batch=3, heads=2, queries=139, head_dim=80, gradients=())
CASES = {
    "bshd": BASE,
    "sbhd-padded": BASE.but(format="sbhd", mask_type="padding", dtype=torch.float16),
    "bhsd": BASE.but(format="bhsd"),
    "thd": BASE.but(format="thd", lengths_q=(139, 0, 21), gaps=True, spare_rows=70),
}


def cast_q(inputs, dtype):
    lengths = inputs.length_arguments
    return te.cast_to_fp8(
        inputs.tensors["q"],
        dtype,
        qkv_format=inputs.case.format,
        cu_seqlens=lengths.get("cu_seqlens_q"),
        cu_seqlens_padded=lengths.get("cu_seqlens_q_padded"),
    )


def assert_cast(inputs, dtype):
    """Judges the cast sequence by sequence, bit for bit."""
    values, descale = cast_q(inputs, dtype)
    tensor_format, largest = inputs.case.format, torch.finfo(dtype).max
    expected = torch.zeros(values.shape, device=values.device)
    for sequence in inputs.sequences:
        tokens, own = sequence.queries, descale[sequence.number]
        scaled = (
            formula.take_tokens(inputs.tensors["q"], tensor_format, tokens) / own[:, None, None]
        )
        formula.as_bhsd(expected, tensor_format)[tokens.entry, :, tokens.rows] = scaled
        if tokens.length:
            peak = scaled.abs().amax((1, 2))
            assert ((largest / 2 < peak) & (peak <= largest)).all()
        else:
            assert (own == 1).all()
    assert (torch.frexp(descale).mantissa == 0.5).all()
    assert values.dtype == dtype
    assert torch.equal(values.float(), expected.to(dtype).float())


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("fp8_format", ["e4m3", "e5m2"])
def test_the_kernels(fp8_device, fp8_format, name):
    dtype = formats.dtype_on(torch.device(fp8_device), fp8_format)
    with mock.patch.object(cast, "_cast_with_pytorch", side_effect=AssertionError):
        assert_cast(make_inputs(CASES[name], fp8_device), dtype)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("dtype", formats.FP8_DTYPES, ids=str)
def test_without_kernels(dtype, name):
    assert_cast(make_inputs(CASES[name], "cpu"), dtype)


@pytest.mark.parametrize("name", CASES)
def test_every_code_is_restored(fp8_device, name):
    codes = formats.dtype_on(torch.device(fp8_device), "e4m3")
    inputs = make_inputs(CASES[name], fp8_device)
    lengths, dtype, shape = inputs.length_arguments, inputs.case.dtype, inputs.tensors["q"].shape
    offsets = lengths.get("cu_seqlens_q"), lengths.get("cu_seqlens_q_padded")
    layout = cast.Layout(inputs.case.format, *offsets)
    values = torch.randint(256, shape, dtype=torch.uint8, device=fp8_device).view(codes)
    descale = torch.tensor([[1, 0.3, -(2**-20)], [2**9, torch.nan, 3e36]], device=fp8_device).T
    with mock.patch.object(Tensor, "clamp", side_effect=AssertionError):
        restored = cast.restore(values, descale, dtype, layout)
    with mock.patch.object(kernels, "serve_eagerly", return_value=False):
        expected = cast.restore(values, descale, dtype, layout)
    torch.testing.assert_close(restored, expected, rtol=0, atol=0, equal_nan=True)


def test_values_are_restored_to_fp32_too(fp8_device):
    values, descale = te.cast_to_fp8(torch.randn(20, 2, 3, 64, device=fp8_device))
    restored = cast.restore(values, descale, torch.float32, cast.Layout("sbhd", None, None))
    assert torch.equal(restored, values.float() * descale[..., None])


def test_the_ends_of_the_range(fp8_device):
    dtype = formats.dtype_on(torch.device(fp8_device), "e4m3")
    largest = torch.finfo(dtype).max
    peaks = torch.tensor([0, largest, largest + 2, 3e38, 1e-37, torch.inf, torch.nan])
    x = peaks[:, None].expand(2, 1, -1, 16).to(fp8_device, torch.bfloat16)
    values, descale = te.cast_to_fp8(x)
    assert descale[0, :3].tolist() == [1, 1, 2]
    assert descale[0, 5:].isnan().all()
    restored = (values.double() * descale[..., None])[:, :, :5]
    torch.testing.assert_close(restored, x[:, :, :5].double(), rtol=1 / 16, atol=0)
    unfused = te.cast_to_fp8(x.float())
    torch.testing.assert_close(
        (values.float(), descale), (unfused[0].float(), unfused[1]), rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"dtype": torch.half}, TypeError, "dtype is torch.float16"),
        ({"qkv_format": "thd"}, ValueError, "tensor has shape"),
        ({"cu_seqlens": torch.zeros(2, dtype=torch.int32)}, ValueError, "cu_seqlens has shape"),
        ({"tensor": torch.zeros(4, 2, 16), "qkv_format": "thd"}, TypeError, "cu_seqlens is a None"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        te.cast_to_fp8(**{"tensor": torch.zeros(4, 2, 2, 16)} | arguments)
