"""Each instruction set converts, rounds and exponentiates exactly enough."""

import pytest
import torch

DTYPES = [torch.float16, torch.bfloat16]


def normal(*shape, dtype):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator).to(dtype)


def every_value(dtype):
    """All bit patterns in order, less fp32's denormals, which the kernels flush."""
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    return values.masked_fill(values.float().abs() < 2.0**-120, 0)


def mean_of(isa, *values):
    """Attention with equal weights, over a batch of 256-channel rows."""
    v = torch.stack([each.view(-1, 1, 256) for each in values], dim=2)
    k = torch.zeros_like(v[..., :1])
    return isa.attention(k[:, :, :1], k, v).flatten()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_value_passes_through_a_single_key(isa, dtype):
    values = every_value(isa.widest(dtype))
    torch.testing.assert_close(mean_of(isa, values), values, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_tie_rounds_to_even(isa, dtype):
    values = every_value(isa.widest(dtype))
    neighbours = values.roll(1)
    expected = ((values.float() + neighbours.float()) / 2).to(values.dtype)
    actual = mean_of(isa, values, neighbours)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def test_exponential_is_accurate_over_its_whole_range(isa):
    k = torch.linspace(-120, 0, 4000).to(isa.widest(torch.float32)).view(-1, 1, 1, 1)
    k = torch.cat([k, torch.zeros_like(k)], dim=2)
    _, lse = isa.attention(torch.ones_like(k[:, :, :1]), k, k, softmax_scale=1.0, return_lse=True)
    error = (lse.flatten() - k.double().flatten(1).logsumexp(1)).abs().max()
    assert error < (2e-6 if isa.backend == "ck-v3" else 2e-7)


@pytest.mark.parametrize("scale", [0.25, 0.3, -0.3])
def test_huge_score_of_a_single_key_cancels_exactly(isa, scale):
    dtype = isa.widest(torch.float32)
    q, k = (torch.full((1, 2, rows, 16), 133120.0, dtype=dtype) for rows in (5, 1))
    v, d_out = normal(1, 2, 1, 48, dtype=dtype), normal(1, 2, 5, 48, dtype=dtype)
    out = isa.attention(*(x.requires_grad_() for x in (q, k, v)), softmax_scale=scale)
    out.backward(d_out)
    assert torch.equal(out, v.expand_as(out))
    assert not q.grad.any()
    assert not k.grad.any()
    torch.testing.assert_close(v.grad, d_out.sum(2, keepdim=True))


def test_weights_sum_to_one_in_the_backward_under_a_huge_bias(isa):
    dtype = isa.widest(torch.float32)
    q, k, v = (normal(1, 1, rows, 32, dtype=dtype).requires_grad_() for rows in (8, 64, 64))
    bias = torch.full((1, 1, 8, 64), -1e9, dtype=dtype)
    out = isa.attention(
        q, k, v, core_attention_bias_type="post_scale_bias", core_attention_bias=bias
    )
    out.sum().backward()
    torch.testing.assert_close(v.grad, torch.full_like(v, 8 / 64))


@pytest.mark.parametrize("dropout", [0.0, 0.1])
@pytest.mark.parametrize("poisoned", ["q", "k", "v"])
def test_visible_nan_reaches_the_results(isa, poisoned, dropout):
    tensors = {name: normal(1, 1, 200, 16, dtype=isa.widest(torch.float32)) for name in "qkv"}
    tensors[poisoned][0, 0, 3, 5] = torch.nan
    out = isa.attention(
        *(x.requires_grad_() for x in tensors.values()), attention_dropout=dropout, softcap=9.0
    )
    out.sum().backward()
    assert out[0, 0, 3, 5].isnan()
    assert tensors["q"].grad[0, 0, 3].isnan().all()


def test_denormals_are_back_after_a_call(isa):
    x = normal(1, 1, 8, 8, dtype=torch.bfloat16)
    isa.attention(x, x, x)
    assert (torch.tensor(1e-30) * 1e-10).item() > 0
