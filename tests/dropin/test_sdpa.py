"""PyTorch's own attention, sent to our kernels by `activate_flash_attention_impl`."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from judge import assert_accurate, assert_ran
from torch.nn import attention

import transformer_engine_rocm.pytorch as te

pytestmark = pytest.mark.skipif(torch.__version__ < (2, 10), reason="PyTorch 2.9 has no such hook")


@contextlib.contextmanager
def activated():
    attention.activate_flash_attention_impl("transformer_engine_rocm")
    try:
        with te.record_attention() as calls:
            yield calls
    finally:
        attention.restore_flash_attention_impl()


def results(tensors, dtype, attn_mask=None, function=F.scaled_dot_product_attention, **options):
    *leaves, d_out = (each.detach().to(dtype).requires_grad_() for each in tensors)
    if attn_mask is not None and attn_mask.is_floating_point():
        attn_mask = attn_mask.to(dtype)
    out = function(*leaves, attn_mask, **options)
    gradients = torch.autograd.grad(out, leaves, d_out)
    return {"out": out} | dict(zip(("dq", "dk", "dv"), gradients, strict=True))


def inputs(dtype, device, kv_heads=4):
    shapes = [(2, 20, 4, 32), *[(2, 28, kv_heads, 32)] * 2, (2, 20, 4, 32)]
    return [torch.randn(shape, device=device).to(dtype).transpose(1, 2) for shape in shapes]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("case", ["plain", "causal, grouped", "boolean mask", "added mask"])
def test_results_and_gradients(case, dtype, device):
    is_seen = torch.rand(2, 1, 20, 28, device=device) > 0.3
    is_seen[0, 0, 3] = False
    options = {
        "plain": {"scale": 0.3},
        "causal, grouped": {"is_causal": True, "enable_gqa": True},
        "boolean mask": {"attn_mask": is_seen},
        "added mask": {"attn_mask": torch.where(is_seen, 0.0, -torch.inf)},
    }[case]
    tensors = inputs(dtype, device, 2 if "grouped" in case else 4)
    with activated() as calls:
        ours = results(tensors, dtype, **options)
    assert_ran(calls, None)
    assert ours["out"].transpose(1, 2).is_contiguous()
    with attention.sdpa_kernel(attention.SDPBackend.MATH):
        true, plain = (results(tensors, each, **options) for each in (torch.float64, dtype))
    assert_accurate(ours, true, plain, dtype)


def test_pytorchs_layer_runs_on_it_until_it_is_restored(device):
    layer = torch.nn.TransformerEncoderLayer(64, 2, 32, dropout=0.0, device=device)
    x = torch.randn(12, 2, 64, device=device)
    padding = torch.arange(12, device=device) >= torch.tensor([[12], [7]], device=device)
    with activated() as calls:
        out = layer(x, src_key_padding_mask=padding)
        out.sum().backward()
        with torch.inference_mode():
            layer(x)
    assert_ran(calls, None, ("forward", "backward", "forward"))
    with te.record_attention() as calls:
        torch.testing.assert_close(layer(x, src_key_padding_mask=padding), out)
    assert not calls


def test_compiled_code_runs_on_it():
    tensors = inputs(torch.float32, "cpu")
    compiled = torch.compile(
        lambda *each: F.scaled_dot_product_attention(*each), backend="aot_eager", fullgraph=True
    )
    results(tensors, torch.float32, function=compiled)  # A trace remembers whose kernel it met.
    torch.compiler.reset()
    with activated() as calls:
        ours = results(tensors, torch.float32, function=compiled)
    assert_ran(calls, None)
    torch.testing.assert_close(ours, results(tensors, torch.float32))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_torch_func_keeps_working():
    q, k, v, _ = inputs(torch.float32, "cpu")
    gradient = torch.func.grad(lambda q: F.scaled_dot_product_attention(q, k, v).square().sum())
    with activated():
        got = gradient(q), torch.vmap(gradient)(q[None])[0]
    torch.testing.assert_close(got, (gradient(q),) * 2)


def test_pytorch_keeps_what_we_do_not_take(monkeypatch):
    q, k, v, _ = inputs(torch.float32, "cpu")
    others = [(q.double(), k.double(), v.double()), (q[0], k[0], v[0]), (q, k[:1], v[:1])]
    wanted = [F.scaled_dot_product_attention(*each) for each in others]
    with activated() as calls:
        torch.testing.assert_close([F.scaled_dot_product_attention(*t) for t in others], wanted)
        with pytest.raises(RuntimeError):
            F.scaled_dot_product_attention(q, k[:, :2], v[:, :2])
        with attention.sdpa_kernel(attention.SDPBackend.MATH):
            F.scaled_dot_product_attention(q, k, v)
        assert not calls
        monkeypatch.setenv("NVTE_FUSED_ATTN", "0")
        F.scaled_dot_product_attention(q, k, v)
    assert_ran(calls, "flash", ["forward"])
