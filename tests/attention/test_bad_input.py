"""Bad arguments raise an error that names them, on every backend and before any launch."""

import pytest
import torch

import transformer_engine_rocm.pytorch as te

X = torch.zeros(6, 2, 4, 8)
PAIRS = torch.zeros(2, 4, 6, 6)
PADDING = torch.zeros(2, 1, 1, 6, dtype=torch.bool)
BIAS = {"core_attention_bias_type": "post_scale_bias"}
ALIBI = {"core_attention_bias_type": "alibi"}
PADDED = {"attn_mask_type": "padding"}
PACKED = {"q": X[:, 0], "k": X[:, 0], "v": X[:, 0], "qkv_format": "thd", **PADDED}


def offsets(*values):
    return torch.tensor(values, dtype=torch.int32)


BAD_TYPES = [
    ({"q": [1.0]}, "q is a list"),
    ({"v": None}, "v is a NoneType"),
    ({"q": X.double(), "k": X.double(), "v": X.double()}, "q has dtype torch.float64"),
    ({"k": X.half()}, "k has dtype torch.float16; expected torch.float32"),
    ({"v": X.to_sparse()}, "v is sparse"),
    ({"qkv_format": None}, "qkv_format is None"),
    ({"attn_mask_type": True}, "attn_mask_type is True"),
    ({"window_size": 3}, "window_size is 3"),
    ({"window_size": (1.5, 0)}, r"window_size\[0\] is 1.5"),
    ({"softmax_scale": torch.ones(())}, "softmax_scale is a Tensor"),
    ({"softcap": "30"}, "softcap is a str"),
    ({"attn_mask_type": "arbitrary"}, "attention_mask is a NoneType"),
    ({"attention_mask": PAIRS}, "attention_mask has dtype torch.float32; expected torch.bool"),
    ({"attention_mask": PADDING.long(), **PADDED}, "attention_mask has dtype torch.int64"),
    ({"cu_seqlens_q": offsets(0, 6, 12).long()}, "cu_seqlens_q has dtype torch.int64"),
    ({"cu_seqlens_q": [0, 6], **PACKED}, "cu_seqlens_q is a list"),
    (BIAS, "core_attention_bias is a NoneType"),
    ({"core_attention_bias": PAIRS.half(), **BIAS}, "core_attention_bias has dtype torch.float16"),
    ({"softmax_type": "learnable"}, "softmax_offset is a NoneType"),
    ({"rng_state": torch.zeros(2)}, "rng_state has dtype"),
]

BAD_VALUES = [
    ({"q": X[0]}, "expected 4 axes each"),
    ({"k": X[:5]}, "expected k and v to differ only in head size"),
    ({"v": X[:, :, :2]}, "expected k and v to differ only in head size"),
    ({"q": X[:, :1]}, "expected one batch size"),
    ({"q": X[..., :4]}, "the same for q and k"),
    ({"v": X[..., :0]}, "head sizes of at least 1"),
    ({"k": X[:, :, :3], "v": X[:, :, :3]}, "a positive multiple of k's"),
    ({"k": X.to("meta")}, "k is on meta; expected it on cpu"),
    ({"qkv_format": "hsbd"}, "qkv_format is 'hsbd'; expected one of 'sbhd'"),
    ({"attn_mask_type": "casual"}, "attn_mask_type is 'casual'"),
    ({"backend": "cudnn"}, "backend is 'cudnn'"),
    ({"window_size": (-2, 0)}, r"window_size\[0\] is -2"),
    ({"window_size": (3, -1), "attn_mask_type": "no_mask"}, r"window_size is \(3, -1\)"),
    ({"softmax_scale": float("nan")}, "softmax_scale is nan"),
    ({"softmax_scale": 1e60}, "softmax_scale is 1e"),
    ({"softcap": -1.0}, "softcap is -1.0"),
    ({"softcap": 1e-39}, "softcap is 1e-39"),
    ({"softcap": 1e38}, "softcap is 1e"),
    ({"attention_dropout": 1.5}, "attention_dropout is 1.5"),
    (PADDED, "cu_seqlens_q is None.*attention_mask"),
    ({"attention_mask": PAIRS.bool(), **PADDED}, r"expected \[2, 1, 1, 6\]"),
    ({"q": X[:3], "attention_mask": PADDING, **PADDED}, r"a \(queries, keys\) pair"),
    ({"q": X[:3], "cu_seqlens_q": offsets(0, 3, 6), **PADDED}, "cu_seqlens_kv is None"),
    ({"attention_mask": PAIRS[:, :3].bool()}, r"broadcasts to \[2, 4, 6, 6\]"),
    ({"core_attention_bias": PAIRS}, "core_attention_bias_type is 'no_bias'"),
    ({"core_attention_bias": PAIRS[None], **BIAS}, "core_attention_bias has shape"),
    ({"core_attention_bias_type": "t5"}, "core_attention_bias_type is 't5'"),
    ({"alibi_slopes": torch.ones(4)}, "expected 'alibi' with alibi_slopes"),
    ({"alibi_slopes": torch.ones(3), **ALIBI}, r"alibi_slopes has shape \[3\]"),
    ({"alibi_slopes": torch.ones(4, requires_grad=True), **ALIBI}, "requires a gradient"),
    ({"softmax_offset": torch.ones(4)}, "expected 'learnable' with a softmax_offset"),
    ({"softmax_offset": torch.ones(2), "softmax_type": "learnable"}, "softmax_offset has shape"),
    ({"rng_state": torch.zeros(3, dtype=torch.int64)}, "rng_state has shape"),
    (PACKED, "cu_seqlens_q is None"),
    (PACKED | {"cu_seqlens_q": offsets()}, "cu_seqlens_q has shape"),
    (PACKED | {"cu_seqlens_q": offsets(0, 6), "attn_mask_type": "causal"}, "a padding type"),
    (PACKED | {"cu_seqlens_q": offsets(0, 6), "cu_seqlens_kv": offsets(0, 3, 6)}, "cu_seqlens_kv"),
    (PACKED | {"cu_seqlens_q": offsets(0, 6), "max_seqlen_q": -1}, "max_seqlen_q is -1"),
]

BAD_LENGTHS = {
    "falling": PACKED | {"cu_seqlens_q": offsets(0, 4, 2)},
    "negative": PACKED | {"cu_seqlens_q": offsets(-3, 2, 4)},
    "past the buffer": PACKED | {"cu_seqlens_q": offsets(0, 4, 9)},
    "far past the buffer": PACKED | {"cu_seqlens_q": offsets(0, 2**30, 2**31 - 1)},
    "over max_seqlen": PACKED | {"cu_seqlens_q": offsets(0, 5, 6), "max_seqlen_q": 4},
    "over its slot": PACKED
    | {"cu_seqlens_q": offsets(0, 3, 5), "cu_seqlens_q_padded": offsets(0, 2, 6)},
    "over a dense row": PADDED | {"cu_seqlens_q": offsets(0, 7, 8)},
}


def attend(arguments, device="cpu"):
    arguments = {"q": X, "k": X, "v": X} | arguments
    if device != "cpu":
        arguments = {n: a.to(device) if torch.is_tensor(a) else a for n, a in arguments.items()}
    return te.attention(**arguments)


@pytest.mark.parametrize("backend", [None, "unfused"])
@pytest.mark.parametrize(
    "error, arguments, message",
    [pytest.param(TypeError, *each, id=each[1]) for each in BAD_TYPES]
    + [pytest.param(ValueError, *each, id=each[1]) for each in BAD_VALUES],
)
def test_bad_argument(error, arguments, message, backend):
    with te.record_attention() as calls, pytest.raises(error, match=message):
        attend({"backend": backend} | arguments)
    assert not calls


@pytest.mark.parametrize("backend", [None, "unfused"])
@pytest.mark.parametrize("fault", BAD_LENGTHS)
def test_bad_lengths_raise_on_the_cpu_and_in_debug_mode(device, monkeypatch, fault, backend):
    if device != "cpu":
        monkeypatch.setenv("NVTE_DEBUG", "1")
    with te.record_attention() as calls, pytest.raises(ValueError, match="cu_seqlens_q"):
        attend(BAD_LENGTHS[fault] | {"backend": backend}, device)
    assert not calls


@pytest.mark.parametrize("backend", [None, "unfused"])
@pytest.mark.parametrize(
    "fault, name", [("over max_seqlen", "max_seqlen_q"), ("over its slot", "cu_seqlens_q_padded")]
)
def test_lengths_that_are_too_long_name_their_limit(fault, name, backend):
    with pytest.raises(ValueError, match=name):
        attend(BAD_LENGTHS[fault] | {"backend": backend})


def test_modules_name_their_own_arguments():
    module = te.DotProductAttention(4, 8)
    with pytest.raises(TypeError, match="key_layer has dtype"):
        module(X, X.half(), X)
    with pytest.raises(ValueError, match="query_layer, key_layer and value_layer have shapes"):
        module(X, X, X[:3])
    with pytest.raises(ValueError, match="device is 'gpu'"):
        te.DotProductAttention(4, 8, softmax_type="learnable", device="gpu")
    with pytest.raises(ValueError, match="self_attn_mask_type is 'casual'"):
        te.TransformerLayer(8, 8, 1, self_attn_mask_type="casual")
    with pytest.raises(TypeError, match=r"max_seq_len is 2\.5"):
        te.RotaryPositionEmbedding(8)(2.5)


def test_size_limits_are_refused_at_once():
    row = torch.zeros(1, 1, 1, 8)
    keys = row.expand(2**29 + 1, 1, 1, 8)
    with pytest.raises(ValueError, match=str(2**29)):
        te.attention(row, keys, keys, backend="ck")
    with pytest.raises(ValueError, match=str(2**29)):
        te.attention(row.expand(2**50, 1, 1, 8), row, row)
    wide = torch.zeros(1, 1, 1, 577)
    with pytest.raises(ValueError, match="576"):
        te.attention(wide, wide, wide, backend="ck")


def test_changing_an_input_before_the_backward_is_an_error():
    q, cu = X.clone().requires_grad_(), offsets(0, 6, 9)
    out = attend({"q": q, "cu_seqlens_q": cu})
    cu[2] = 12
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize(
    "arguments, message",
    [
        ((torch.zeros(3, dtype=torch.int64), (1, 1, 2, 2), 0.1), "rng_state has shape"),
        ((torch.zeros(2, dtype=torch.int64), (2, 2), 0.1), "shape is"),
        ((torch.zeros(2, dtype=torch.int64), (1, 1, 2, 2), -0.1), "attention_dropout is -0.1"),
    ],
)
def test_bad_dropout_mask_argument(arguments, message):
    with pytest.raises(ValueError, match=message):
        te.dropout_mask(*arguments)
