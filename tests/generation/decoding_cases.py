"""The steps that every backend's decoding kernels are tested on."""

import contextlib

import pytest
from judge import Case, paged

from transformer_engine_rocm.pytorch.cpp_extensions import fused_attn_fwd

STEP = Case(
    batch=3,
    heads=6,
    kv_heads=2,
    queries=3,
    keys=410,
    lengths_q=(1, 3, 2),
    lengths_kv=(410, 70, 1),
    mask_type="padding_causal_bottom_right",
    gradients=(),
    sharpness=2,
    lse=True,
)
SMALL = STEP.but(batch=2, heads=3, kv_heads=1, keys=270, lengths_q=(1, 3), lengths_kv=(270, 9))
WHOLE = STEP.but(batch=1, lengths_q=None, lengths_kv=None, mask_type="causal_bottom_right")
FEATURES = {
    "one-token": WHOLE.but(queries=1, format="sbhd", layout="2hd"),
    "many-splits": WHOLE.but(queries=1, heads=1, kv_heads=1, keys=2400),
    "many-tiles": WHOLE.but(queries=16, heads=9, kv_heads=1, keys=260),
    "top-left": WHOLE.but(mask_type="causal"),
    "no-mask": STEP.but(mask_type="padding", layout="mixed", max_logit=True),
    "empty": STEP.but(lengths_q=(0, 3, 2), lengths_kv=(410, 0, 300), softmax_type="off-by-one"),
    "window": STEP.but(window=(300, 0), softmax_type="learnable"),
    "narrow-window": STEP.but(window=(1, 0)),
    "scored": STEP.but(bias_type="alibi", softcap=5),
    "slopes": STEP.but(bias_type="alibi", slopes="bh"),
    "huge-scores": STEP.but(sharpness=1e6),
    "between-heads": STEP.but(head_dim=192, head_dim_v=40),
}


# Tiles cross small pages, and lie inside large ones.
every_store = pytest.mark.parametrize("page_size", [None, 24, 128], ids=["dense", "small", "large"])


def paging(page_size):
    return paged(page_size) if page_size else contextlib.nullcontext()


def low_level(inputs, k, v, table, layout="paged_kv_bshd_bshd_bshd", **changes):
    q, lengths = inputs.tensors["q"], inputs.length_arguments
    arguments = {
        "is_training": False,
        "max_seqlen_q": q.shape[1],
        "max_seqlen_kv": inputs.case.keys,
        "cu_seqlens_q": lengths["cu_seqlens_q"],
        "cu_seqlens_kv": lengths["cu_seqlens_kv"],
        "fake_dtype": q.dtype,
        "fused_attention_backend": None,
        "page_table_k": table,
        "page_table_v": table,
        "qkv_layout": layout,
        "attn_mask_type": inputs.case.mask_type,
    }
    return fused_attn_fwd(q=q, k=k, v=v, **arguments | changes)[0]
