"""Linear, the norms, LayerNormLinear, LayerNormMLP and MultiheadAttention's extra results."""

import plain_model
import pytest
import torch
from layer_harness import randomized
from torch.testing import assert_close

import transformer_engine_rocm.pytorch as te


@pytest.mark.parametrize("split", [("a", "b_"), {"a": 1, "b": 5}])
def test_split_parameters_act_as_one(split):
    linear = randomized(te.Linear(4, 6, parameters_split=split, device="cpu"))
    x = torch.randn(3, 2, 4)
    parts = x @ linear.a_weight.T + linear.a_bias, x @ linear.b_weight.T + linear.b_bias
    assert_close(linear(x), torch.cat(parts, -1))


@pytest.mark.parametrize("kind", ["LayerNorm", "RMSNorm"])
def test_norm_over_several_axes(kind):
    module = randomized(getattr(te, kind)([3, 4], device="cpu", dtype=torch.float64))
    x = torch.randn(5, 3, 4, dtype=torch.float64)
    parameters = [parameter.flatten() for parameter in module.parameters()]
    assert_close(module(x).flatten(1), plain_model.norm(x.flatten(1), kind, 1e-5, *parameters))


def test_small_zero_centered_gamma_survives_bf16():
    gamma = 3 * 2**-10  # 1 + gamma is 1 in bf16
    module = te.RMSNorm(256, params_dtype=torch.bfloat16, zero_centered_gamma=True, device="cpu")
    torch.nn.init.constant_(module.weight, gamma)
    x = torch.randn(256, 256, generator=torch.Generator().manual_seed(0)).bfloat16()
    unscaled = plain_model.norm(x.double(), "RMSNorm", 1e-5, torch.ones(256))
    assert (module(x) / unscaled).mean().item() == pytest.approx(1 + gamma, abs=gamma / 10)


def test_16_bit_norm_gradient_counts_every_token(device):
    module = te.LayerNorm(8, params_dtype=torch.bfloat16, device=device)
    module(torch.randn(8192, 8, device=device).bfloat16()).sum().backward()
    assert module.bias.grad.tolist() == [8192] * 8


BUILDERS = {
    "LayerNormLinear": lambda **options: te.LayerNormLinear(16, 8, **options),
    "LayerNormMLP": lambda **options: te.LayerNormMLP(16, 8, **options),
    "MultiheadAttention": lambda **options: te.MultiheadAttention(
        16, 2, attention_dropout=0.0, input_layernorm=True, **options
    ),
}


@pytest.mark.parametrize("name", BUILDERS)
@pytest.mark.parametrize("bias", [True, False])
def test_bias_then_norm_output_are_appended(name, bias):
    def build(**options):
        torch.manual_seed(0)
        return randomized(BUILDERS[name](bias=bias, device="cpu", **options))

    x = torch.randn(5, 2, 16)
    module = build(return_bias=True, return_layernorm_output=True)
    out, unapplied, normalized = module(x)
    assert unapplied.shape == (out.shape[-1] if bias else 0,)
    assert_close(out + unapplied if bias else out, build()(x))
    gamma, beta, *_ = module.parameters()
    assert_close(normalized, plain_model.norm(x, "LayerNorm", 1e-5, gamma, beta))
    assert_close(build(return_bias=True)(x), (out, unapplied))
    assert_close(build(return_layernorm_output=True)(x), (build()(x), normalized))
    with torch.autocast("cpu", torch.bfloat16):
        assert [each.dtype for each in module(x)] == [torch.bfloat16] * 3


def test_attention_without_a_norm_has_no_norm_output():
    module = te.MultiheadAttention(16, 2, return_layernorm_output=True, device="cpu")
    assert module(torch.randn(5, 2, 16)).shape == (5, 2, 16)


def test_cross_attention_without_a_norm():
    module = randomized(te.MultiheadAttention(16, 2, attention_type="cross", device="cpu")).eval()
    twin = torch.nn.MultiheadAttention(16, 2)
    query, kv = module.query_layer, module.key_value
    twin.in_proj_weight.data = torch.cat([query.weight, kv.key_weight, kv.value_weight])
    twin.in_proj_bias.data = torch.cat([query.bias, kv.key_bias, kv.value_bias])
    twin.out_proj.weight.data, twin.out_proj.bias.data = module.proj.weight, module.proj.bias
    x, memory = torch.randn(5, 2, 16), torch.randn(7, 2, 16)
    ours = module(x, encoder_output=memory, attn_mask_type="no_mask")
    assert_close(ours, twin(x, memory, memory)[0])


@pytest.mark.parametrize(
    "build",
    [
        lambda **given: te.Linear(8, 8, **given),
        lambda **given: te.LayerNormLinear(8, 8, **given),
        lambda **given: te.LayerNormMLP(8, 8, **given),
        lambda **given: te.MultiheadAttention(8, 2, **given),
    ],
)
def test_a_returned_bias_is_a_copy_that_a_reentrant_checkpoint_can_take(build):
    module = build(return_bias=True, device="cpu")
    *_, parameter = module.parameters()
    out, bias = te.checkpoint(module, torch.randn(3, 2, 8, requires_grad=True), use_reentrant=True)
    assert parameter.is_leaf
    assert bias.data_ptr() != parameter.data_ptr()
    (out + bias).sum().backward()
    assert parameter.grad.tolist() == [6.0] * 8
