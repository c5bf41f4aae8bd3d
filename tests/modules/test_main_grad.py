"""`fuse_wgrad_accumulation`: weights' gradients go to `main_grad`."""

import pytest
import torch
from layer_harness import make_layer

import transformer_engine_rocm.pytorch as te


def weights_of(module):
    return [parameter for parameter in module.parameters() if parameter.ndim == 2]


@pytest.mark.parametrize("is_first_microbatch", [None, False, True])
def test_a_layer_adds_to_main_grad_or_starts_it(is_first_microbatch, device):
    options = {"layer_type": "decoder", "num_gqa_groups": 2, "fuse_qkv_params": True}
    plain = make_layer(**options).to(device)
    fused = make_layer(fuse_wgrad_accumulation=True, **options).to(device)
    for weight in weights_of(fused):
        weight.main_grad = torch.full_like(weight, torch.nan if is_first_microbatch else 1)
    x, memory = torch.randn(2, 40, 2, 64, device=device)
    for layer in (plain, fused):
        out = layer(x, encoder_output=memory, is_first_microbatch=is_first_microbatch)
        out.square().mean().backward()
    for wanted, got in zip(plain.parameters(), fused.parameters(), strict=True):
        if got.ndim == 2:
            assert got.grad is None
            torch.testing.assert_close(got.main_grad, wanted.grad + (not is_first_microbatch))
        else:
            torch.testing.assert_close(got.grad, wanted.grad)


@pytest.mark.parametrize("uses_autocast", [False, True])
@pytest.mark.parametrize("overwrites", [False, True])
def test_the_product_is_not_rounded_to_16_bits(uses_autocast, overwrites, device):
    dtype = torch.float32 if uses_autocast else torch.bfloat16
    layer = te.Linear(32, 16, fuse_wgrad_accumulation=True, params_dtype=dtype, device=device)
    layer.weight.main_grad = torch.full((16, 32), 3.0, device=device)
    layer.weight.overwrite_main_grad = overwrites
    x, d_out = (torch.randn(50, size, device=device).bfloat16() for size in (32, 16))
    with torch.autocast(device, torch.bfloat16, enabled=uses_autocast):
        out = layer(x.to(dtype))
    out.backward(d_out)
    wanted = d_out.double().T @ x.double() + 3 * (not overwrites)
    torch.testing.assert_close(layer.weight.main_grad, wanted.float(), atol=1e-4, rtol=1e-5)


def test_megatrons_hook_runs_and_gets_only_a_tied_weights_other_uses():
    layer = te.Linear(8, 8, fuse_wgrad_accumulation=True, device="cpu")
    weight = layer.weight
    vars(weight).update(
        main_grad=torch.zeros(8, 8), grad_added_to_main_grad=False, zero_out_wgrad=True
    )
    out = te.checkpoint(layer, torch.ones(3, 8), use_reentrant=False)
    (out.sum() + weight.sum()).backward()
    assert weight.grad_added_to_main_grad
    assert (weight.main_grad.unique().tolist(), weight.grad.unique().tolist()) == ([3], [1])


def test_a_compiled_layer_accumulates_too():
    layer = te.Linear(8, 8, fuse_wgrad_accumulation=True, device="cpu")
    layer.weight.main_grad = torch.zeros(8, 8)
    compiled = torch.compile(layer, backend="aot_eager")
    for _ in range(2):
        compiled(torch.ones(3, 8)).sum().backward()
    assert layer.weight.main_grad.unique().tolist() == [6]


def test_mistakes_are_named():
    layer = te.Linear(8, 8, fuse_wgrad_accumulation=True, device="cpu")
    with pytest.raises(ValueError, match="main_grad is missing"):
        layer(torch.ones(3, 8)).sum().backward()
    layer.weight.main_grad = torch.zeros(64)
    with pytest.raises(ValueError, match=r"main_grad has shape \[64\]"):
        layer(torch.ones(3, 8)).sum().backward()
