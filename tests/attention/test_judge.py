"""The judge itself: it agrees with PyTorch in float64, and it catches small faults."""

import pytest
import torch
import torch.nn.functional as F
from judge import Case, assert_result, formula, make_inputs, run, unwritten_is_nan

import transformer_engine_rocm.pytorch as te
from transformer_engine_rocm import _native


def test_formula_matches_pytorch_in_float64():
    case = Case(format="bhsd", mask_type="causal", kv_heads=2, bias_type="post_scale_bias")
    inputs = make_inputs(case, "cpu")
    q, k, v, bias = (t.detach().double().requires_grad_() for t in inputs.tensors.values())
    future = torch.ones(case.queries, case.queries, dtype=torch.bool).triu(1)
    additive = bias.masked_fill(future, -torch.inf)
    out = F.scaled_dot_product_attention(q, k, v, additive, enable_gqa=True)
    gradients = torch.autograd.grad(out, (q, k, v, bias), inputs.d_out.double())

    true = formula.evaluate(inputs, torch.float64)
    for name, expected in zip(("out", "dq", "dk", "dv", "dbias"), (out, *gradients), strict=True):
        torch.testing.assert_close(true[name], expected, rtol=1e-10, atol=1e-10)


def test_default_slopes_are_the_papers():
    assert formula.default_slopes(8) == [2.0**-n for n in range(1, 9)]
    assert formula.default_slopes(6) == [1 / 4, 1 / 16, 1 / 64, 1 / 256, 1 / 2, 1 / 8]


@pytest.mark.parametrize("name", ["out", "dq", "dk", "dv"])
@pytest.mark.parametrize(
    "row, fault, complaint",
    [(3, 1e-3, "is off by"), (3, torch.nan, "is off by nan"), (80, 1e-30, "exactly zero")],
)
def test_one_wrong_entry_fails(name, row, fault, complaint):
    inputs = make_inputs(Case(dtype=torch.float32, mask_type="padding", lengths_q=(9, 83)), "cpu")
    results = run(inputs, "unfused")
    assert_result(inputs, results)
    results[name][0, row, 0, 0] += fault
    with pytest.raises(AssertionError, match=f"{name} .*{complaint}"):
        assert_result(inputs, results)


def test_buffers_that_a_kernel_skips_stay_nan(monkeypatch):
    monkeypatch.setattr(_native, "run", lambda *arguments: ("ck-v2", "writes nothing", 0, {}))
    q = torch.ones(4, 1, 1, 8, requires_grad=True)
    with unwritten_is_nan():
        out = te.attention(q, q, q)
        out.backward(torch.ones_like(out))
    assert out.isnan().all() and q.grad.isnan().all()
