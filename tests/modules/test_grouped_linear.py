"""`GroupedLinear` against one `F.linear` for each run of rows."""

import pytest
import torch
import torch.nn.functional as F
from judge import assert_accurate
from layer_harness import randomized

import transformer_engine_rocm.pytorch as te


def by_runs(layer, x, counts, d_out, dtype):
    named = dict(layer.named_parameters(), x=x)
    leaves = {name: each.detach().to(dtype).requires_grad_() for name, each in named.items()}
    runs = enumerate(leaves["x"].split(counts))
    out = torch.cat([F.linear(run, leaves[f"weight{n}"], leaves[f"bias{n}"]) for n, run in runs])
    out.backward(d_out.to(dtype))
    return {"out": out} | {f"d {name}": leaf.grad for name, leaf in leaves.items()}


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize(
    ("dtype", "width", "counts"),
    [
        (torch.bfloat16, 32, [5, 0, 140, 1]),  # PyTorch's grouped product
        (torch.bfloat16, 32, [7, 3, 0, 0]),
        (torch.bfloat16, 32, [0, 0, 0, 0]),
        (torch.bfloat16, 21, [5, 0, 14, 1]),
        (torch.float32, 32, [0, 9, 14, 1]),
    ],
)
def test_results_and_gradients(dtype, width, counts, is_fused, device):
    layer = te.GroupedLinear(
        4, width, 24, fuse_wgrad_accumulation=is_fused, params_dtype=dtype, device=device
    )
    for parameter in randomized(layer).parameters():
        parameter.main_grad = torch.zeros_like(parameter, dtype=torch.float32)
    x = torch.randn(sum(counts), width + 1, dtype=dtype, device=device)[:, 1:].requires_grad_()
    d_out = torch.randn(24, dtype=dtype, device=device).expand(sum(counts), 24)
    out = layer(x, counts)
    out.backward(d_out)
    results = {"out": out, "d x": x.grad}
    for name, parameter in layer.named_parameters():
        is_in_main_grad = is_fused and parameter.ndim == 2
        results[f"d {name}"] = parameter.main_grad if is_in_main_grad else parameter.grad
    true, plain = (by_runs(layer, x, counts, d_out, each) for each in (torch.float64, dtype))
    assert_accurate(results, true, plain, dtype)


def test_biases_are_returned_on_request_and_autocast_applies():
    layer = randomized(te.GroupedLinear(2, 16, 8, return_bias=True, device="cpu"))
    x = torch.randn(3, 2, 16)
    with torch.autocast("cpu"):
        out, biases = layer(x, torch.tensor([4, 2]))
        torch.testing.assert_close(out[2], F.linear(x[2], layer.weight1))
    torch.testing.assert_close(biases, [layer.bias0.bfloat16(), layer.bias1.bfloat16()])
    out.sum().backward()
    assert layer.weight0.grad.dtype == torch.float32


@pytest.mark.parametrize("counts", [[6], [3, 2], [7, -1]])
def test_counts_that_do_not_fit_are_refused(counts):
    with pytest.raises(ValueError, match="m_splits is"):
        te.GroupedLinear(2, 16, 8, device="cpu")(torch.zeros(6, 16), counts)
