"""A program for Transformer Engine gets its result under `run`, and otherwise that or an error."""

import pytest
import torch
from judge import assert_ran
from layer_harness import make_layer, offsets

import transformer_engine_rocm.pytorch as te
from transformer_engine_rocm.common import _upstream
from transformer_engine_rocm.common.recipe import DelayedScaling, Format
from transformer_engine_rocm.flash_attn import flash_attn_func
from transformer_engine_rocm.pytorch.fp8 import FP8GlobalStateManager

EARLIER = torch.ones(12, 12, dtype=torch.bool).tril()


@pytest.fixture
def under_run(monkeypatch):
    monkeypatch.setattr(_upstream, "is_expected", True)


def transformers_masks():
    right, left = torch.arange(12) < torch.tensor([[12], [8]]), torch.arange(12).expand(2, 12) > 3
    sdpa = right[:, None, None] & EARLIER
    return {
        "sdpa": sdpa,
        "sdpa, left": left[:, None, None] & EARLIER,
        "sdpa, window": sdpa.triu(-3),
        "eager": torch.where(sdpa, 0.0, -1e30),
        "flash": right,
        "flash, one row": right[1:],
        "tokenizer": right.long(),
    }


@pytest.mark.parametrize("name", transformers_masks())
def test_a_mask_of_transformers_raises_or_under_run_is_ignored(name, request):
    layer, mask = make_layer(attn_input_format="bshd"), transformers_masks()[name]
    x = torch.randn(len(mask), 12, 64)
    with pytest.raises((TypeError, ValueError), match=r"^attention_mask .*Transformers' masks"):
        layer(x, mask)
    request.getfixturevalue("under_run")
    assert torch.equal(layer(x, mask), layer(x))


def test_explain_reads_no_value_of_the_mask():
    x = torch.randn(12, 2, 1, 8)
    assert te.DotProductAttention(1, 8).explain(x, x, x, EARLIER).forward == "ck-v2"


def test_a_compiled_call_refuses_an_inverted_mask_too():
    attend = torch.compile(te.DotProductAttention(1, 8), backend="aot_eager", fullgraph=True)
    x = torch.randn(12, 2, 1, 8)
    torch.testing.assert_close(attend(x, x, x, ~EARLIER), te.attention(x, x, x).flatten(2))
    with pytest.raises(RuntimeError, match="Transformers' masks"):
        attend(x, x, x, EARLIER.clone())


@pytest.mark.parametrize(
    "mask",
    [
        torch.eye(12, dtype=torch.bool),
        EARLIER.tril(-4),
        ~(EARLIER & (torch.arange(12) > 3)),
        (torch.arange(12) < 4).expand(2, 1, 12, 12),
        (torch.arange(12) < 4).expand(2, 1, 1, 12),
    ],
)
def test_a_mask_in_our_convention_is_applied(mask):
    attend, x = te.DotProductAttention(1, 8), torch.randn(12, 2, 1, 8)
    wanted = attend(x, x, x, mask | ~EARLIER, attn_mask_type="arbitrary")
    torch.testing.assert_close(attend(x, x, x, mask), wanted)


def test_masks_and_lengths_apply_only_with_the_types_that_read_them(under_run):
    attend, x = te.DotProductAttention(1, 8), torch.randn(12, 2, 1, 8)
    lengths, hidden = offsets([12, 5]), torch.rand(12, 12) > 0.5
    padding = (torch.arange(12) >= torch.tensor([[12], [5]]))[:, None, None]
    assert torch.equal(attend(x, x, x, cu_seqlens_q=lengths), attend(x, x, x))
    for options in (
        {"attn_mask_type": "padding", "cu_seqlens_q": lengths},
        {"attn_mask_type": "padding_causal", "attention_mask": padding},
        {"attn_mask_type": "arbitrary", "attention_mask": hidden},
    ):
        wanted = te.attention(x, x, x, **options).flatten(2)
        assert torch.equal(attend(x, x, x, **options), wanted)
    t = x.flatten(0, 1)
    packed = {"qkv_format": "thd", "attn_mask_type": "padding", "cu_seqlens_q": lengths}
    assert torch.equal(attend(t, t, t, hidden, **packed), attend(t, t, t, **packed))


def test_drop_path_draws_along_the_first_axis(under_run):
    x = torch.randn(40, 3, 64)
    is_dropped = (make_layer(drop_path_rate=0.5)(x) == x).all(2)
    assert 0 < is_dropped[:, 0].sum() < 40
    assert torch.equal(is_dropped.all(1), is_dropped.any(1))


def test_flash_attn_alone_means_the_fused_kernels(under_run, monkeypatch, device):
    monkeypatch.setenv("NVTE_FUSED_ATTN", "0")
    monkeypatch.setenv("NVTE_UNFUSED_ATTN", "0")
    attend = te.DotProductAttention(2, 64, window_size=(3, 0), qkv_format="bshd")
    x = torch.randn(1, 12, 2, 64, dtype=torch.bfloat16, device=device, requires_grad=True)
    assert attend.explain(x, x, x).forward not in (None, "flash")
    for function in (attend, lambda *inputs: flash_attn_func(*inputs, window_size=(3, 0))):
        with te.record_attention() as calls:
            function(x, x, x).sum().backward()
        assert_ran(calls, None)
    monkeypatch.setenv("NVTE_FLASH_ATTN", "0")
    with pytest.raises(ValueError, match="No attention backend"):
        attend(x, x, x)


def test_a_name_that_we_lack_points_to_the_docs():
    assert not hasattr(te, "moe_permute")
    with pytest.raises(AttributeError, match=r"pytorch\.ops\.SwiGLU.*docs/migration\.md"):
        te.ops.SwiGLU()
    with pytest.raises(ImportError, match=r"MXFP8BlockScaling.*docs/migration\.md"):
        from transformer_engine_rocm.common.recipe import MXFP8BlockScaling  # noqa: F401
    for use in (te.ops.Sequential, te.QuantizedTensor, te.router.fused_moe_aux_loss):
        with pytest.raises(NotImplementedError, match="Megatron avoids"):
            use()


def test_the_fp8_probes_tell_the_truth():
    is_available, reason = FP8GlobalStateManager.is_fp8_available()
    assert te.is_fp8_available() == is_available == (not reason)
    assert torch.cuda.is_available() or "no GPU" in reason
    assert not FP8GlobalStateManager.is_fp8_enabled()
    recipe = DelayedScaling(fp8_format=Format.E4M3, fp8_dpa=True, interval=1, device="cpu")
    with te.autocast(recipe=recipe):
        assert FP8GlobalStateManager.is_fp8_enabled()
        assert FP8GlobalStateManager.get_fp8_recipe() is recipe
