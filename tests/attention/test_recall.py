"""A call that is like an earlier one is not described again, and must not be taken for another."""

import contextlib
import importlib
import weakref
from unittest import mock

import pytest
import torch
from judge import Case, check

import transformer_engine_rocm.pytorch as te

recall = importlib.import_module("transformer_engine_rocm._attention.recall")
pytestmark = pytest.mark.skipif(
    not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"), reason="this PyTorch recalls no call"
)


@pytest.fixture(autouse=True)
def described():
    with (
        mock.patch.dict(recall._memories, clear=True),
        mock.patch.object(recall, "describe", wraps=recall.describe) as spy,
    ):
        yield spy


def qkv(*shape):
    return [torch.randn(shape or (8, 2, 2, 16)) for _ in range(3)]


def offsets(*ends):
    return torch.tensor([0, *ends], dtype=torch.int32)


@pytest.mark.parametrize(
    "case",
    [
        Case(mask_type="causal", window=(20, 0), kv_heads=2),
        Case(dtype=torch.float32, gradients=()),
        Case(bias_type="post_scale_bias", softmax_type="learnable", lse=True, max_logit=True),
        Case(mask_type="arbitrary", dropout=0.1),
    ],
    ids=repr,
)
def test_a_second_call_is_right_without_a_description(fused_target, described, case):
    check(case, fused_target)
    described.reset_mock()
    check(case.but(seed=case.seed + 1), fused_target)
    described.assert_not_called()


PACKED = {"qkv_format": "thd", "attn_mask_type": "padding", "cu_seqlens_q": offsets(3, 8)}


@pytest.mark.parametrize(
    ("good", "bad", "words"),
    [
        ({"max_seqlen_q": 5}, {"max_seqlen_q": 5.0}, "max_seqlen_q"),
        ({"window_size": (2, 2)}, {"window_size": (2.0, 2)}, "window_size"),
        ({}, {"cu_seqlens_q": offsets(3, 8).long()}, "cu_seqlens_q"),
        ({}, {"cu_seqlens_q": offsets(3, 9)}, "cu_seqlens_q"),
        ({}, {"k": torch.randn(8, 2, 16).half()}, "dtype"),
        ({}, {"k": torch.randn(8, 2, 16).view(torch.int32)}, "dtype"),
        ({}, {"k": torch.randn(8, 2, 16).to_sparse()}, "sparse"),
        ({}, {"k": torch.randn(8, 2, 16, device="meta")}, "meta"),
        ({}, {"v": torch.randn(7, 2, 16)}, "shapes"),
    ],
)
def test_a_mistake_raises_after_the_call_that_it_resembles(good, bad, words):
    arguments = dict(zip("qkv", qkv(8, 2, 16), strict=True)) | PACKED
    te.attention(**arguments | good)
    for _ in range(2):
        with pytest.raises((TypeError, ValueError), match=words):
            te.attention(**arguments | bad)


def test_calls_that_differ_in_one_thing_get_their_own_results():
    q, k, v = qkv()
    leaf, negated = q.clone().requires_grad_(), torch.complex(v, v).conj().imag
    anything, in_bf16 = contextlib.nullcontext, lambda: torch.autocast("cpu")
    calls = [
        (anything, (q, q, q), {}),
        (anything, (q, k, k), {}),
        (anything, (q, k, v), {}),
        (anything, (q, k, negated), {}),
        (in_bf16, (q, k, v), {}),
        (torch.no_grad, (leaf, k, v), {}),
        (anything, (leaf, k, v), {}),
        (anything, (q, k, v), {"softmax_scale": 1.0}),
        (anything, (q, k, v), {"qkv_format": "bshd"}),
        (anything, (q, k, v), {"core_attention_bias_type": "alibi", "alibi_slopes": q[0, 0, :, 0]}),
    ]

    def results():
        for mode, tensors, options in calls:
            with mode():
                out = te.attention(*tensors, **options)
            yield out, out.requires_grad

    with mock.patch.object(recall.native, "signature", return_value=None):
        expected = list(results())
    for _ in range(2):
        torch.testing.assert_close(list(results()), expected, rtol=0, atol=0)


def test_a_tensor_that_stands_for_a_number_is_read_again():
    tensors, longest = qkv(8, 2, 16), torch.tensor([5])
    te.attention(*tensors, **PACKED, max_seqlen_q=longest)
    with pytest.raises(ValueError, match="max_seqlen_q"):
        te.attention(*tensors, **PACKED, max_seqlen_q=longest.fill_(4))


def test_flags_and_a_modules_settings_are_read_at_every_call(monkeypatch):
    module, tensors = te.DotProductAttention(2, 16), qkv()
    before = [module(*tensors) for _ in range(2)][-1]
    monkeypatch.setenv("NVTE_FUSED_ATTN", "0")
    with te.record_attention() as calls:
        module(*tensors)
    assert calls[0].backend == "flash"
    module.softmax_scale = 1.0
    assert not torch.allclose(module(*tensors), before, atol=0.01)


def test_a_window_that_is_read_otherwise_warns_every_time():
    for _ in range(3):
        with pytest.warns(UserWarning, match="window_size is read as"):
            te.attention(*qkv(), window_size=(2, 2))


def test_it_keeps_no_tensor_and_only_so_many_calls(described, monkeypatch):
    monkeypatch.setattr(recall, "_MOST_CALLS", 3)
    for rows in range(2, 8):
        tensors = qkv(rows, 2, 2, 16)
        te.attention(*tensors)
    reference = weakref.ref(tensors[0])
    del tensors
    described.reset_mock()
    assert reference() is None and 0 < len(recall._memories) <= 3
