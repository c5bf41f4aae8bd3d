"""Turns a caller's arguments into a checked `Problem`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._base.checks import (
    FLOAT32_MAX,
    check_broadcast,
    check_number,
    check_option,
    check_shape,
    check_tensor,
)
from .._base.internals import is_any_autocast_enabled
from .block_mask import is_block_mask, tiles_of
from .masks import parse_mask_type, resolve_window
from .padding import (
    WHOLE_ROWS,
    AttentionMask,
    Offsets,
    given_lengths,
    hidden_by_either,
    longest_length,
    padding_masks,
    within_lengths,
)
from .pages import with_pages
from .problem import AXES, BACKENDS, DTYPES, TENSOR_COUNT, Problem, problem_of

BIAS_TYPES = ("no_bias", "pre_scale_bias", "post_scale_bias", "alibi")
SOFTMAX_TYPES = ("vanilla", "off-by-one", "learnable")
# Outside these, a score divided by the cap overflows or underflows in fp32.
_SOFTCAP_RANGE = (1e-30, 1e30)
_FLOATS = (*DTYPES, torch.float64)
_PAIR_AXES = "batch, heads, queries, keys"
# The tensors that pages and FP8 fill in, and the settings that only the engine's clients change.
_ADDED_LATER: Any = (None,) * (TENSOR_COUNT - Problem._fields.index("page_table"))
_SET_LATER = Problem(*_ADDED_LATER[:3])[Problem._fields.index("dropout_family") :]
_FUNCTION_INPUTS = ("q", "k", "v")
_MODULE_INPUTS = ("query_layer", "key_layer", "value_layer")


def describe(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    q_format: str,
    kv_format: str,
    attn_mask_type: str,
    attention_mask: AttentionMask = None,
    window_size: Sequence[int] | None = None,
    bottom_right_diagonal: bool | None = None,
    cu_seqlens: Offsets = (None, None, None, None),
    max_seqlen_q: int | None = None,
    max_seqlen_kv: int | None = None,
    bias_type: str = "no_bias",
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    softmax_scale: float | None = None,
    softcap: float = 0.0,
    softmax_type: str = "vanilla",
    softmax_offset: Tensor | None = None,
    dropout: float = 0.0,
    rng_state: Tensor | None = None,
    backend: str | None = None,
    wants_row_max: bool = False,
    wants_lse: bool = False,
    module_shape: tuple[int, ...] | None = None,
    is_cross: bool = False,
    key_shares: int = 1,
    pages: tuple[Tensor, Tensor, Tensor] | None = None,
) -> Problem:
    """A module passes its (heads, KV heads, K head size, V head size), and gets merged heads.

    If k and v are one of `key_shares` ranks' shares, a bias or a mask spans the keys of all.
    With `pages`, which are K, V and their table, k and v are stand-ins for them.
    `recall` keeps the result for like calls, so it depends on no tensor's data or strides.
    """
    names = _FUNCTION_INPUTS if module_shape is None else _MODULE_INPUTS
    if not (isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor)):
        for name, tensor in zip(names, (q, k, v), strict=True):
            check_tensor(name, tensor, q, _FLOATS)
    if is_any_autocast_enabled():
        q, k, v = autocast_input(q), autocast_input(k), autocast_input(v)
        bias = autocast_input(bias) if isinstance(bias, Tensor) else bias
    batch, rows_q, rows_kv, head_shape = _check_inputs(q, k, v, q_format, kv_format, names)
    if module_shape is not None and head_shape != module_shape:
        raise ValueError(
            "query_layer, key_layer and value_layer have (heads, KV heads, K head size, V head "
            f"size) = {head_shape}; expected {module_shape} from num_attention_heads, "
            "num_gqa_groups and kv_channels"
        )
    heads, _, head_dim, _ = head_shape

    mask_type = parse_mask_type(attn_mask_type)
    window_left, window_right = resolve_window(mask_type, window_size)
    bottom_right = mask_type.bottom_right
    if bottom_right_diagonal is not None and not mask_type.causal:
        bottom_right = bool(bottom_right_diagonal)

    sequences = WHOLE_ROWS
    packed_q, packed_kv = q_format == "thd", kv_format == "thd"
    may_share = not is_cross and rows_q == rows_kv
    has_blocks = attention_mask is not None and is_block_mask(attention_mask)
    if mask_type.padding and not (attention_mask is None or has_blocks or packed_q or packed_kv):
        sequences = padding_masks(attention_mask, q, batch, rows_q, rows_kv, may_share)
        if cu_seqlens[0] is not None or cu_seqlens[1] is not None:
            sequences = within_lengths(sequences, cu_seqlens, q, batch, rows_q, rows_kv, may_share)
        attention_mask = None
    elif (
        mask_type.padding
        or packed_q
        or packed_kv
        or cu_seqlens[0] is not None
        or cu_seqlens[1] is not None
    ):
        sequences, batch = given_lengths(
            cu_seqlens, q, mask_type, batch, packed_q, packed_kv, may_share
        )
        if mask_type.padding and isinstance(attention_mask, (tuple, list)):
            attention_mask = hidden_by_either(attention_mask, q)

    max_seqlen_q = longest_length("q", max_seqlen_q, bias, attention_mask) if packed_q else None
    max_seqlen_kv = longest_length("kv", max_seqlen_kv, bias, attention_mask) if packed_kv else None
    masks: tuple[Tensor | None, ...] = (None, None, None)
    has_mask = attention_mask is not None or mask_type.name == "arbitrary"
    if has_mask or bias is not None or bias_type != "no_bias" or alibi_slopes is not None:
        extent_q = rows_q if max_seqlen_q is None else max_seqlen_q
        extent_kv = rows_kv * key_shares if max_seqlen_kv is None else max_seqlen_kv
        pairs = (batch, heads, extent_q, extent_kv)
        if has_blocks and key_shares > 1:
            raise NotImplementedError(
                "Context parallelism does not take a BlockMask; expected a boolean attention_mask "
                "of this rank's queries against all keys, or cu_seqlens_q for documents"
            )
        if has_blocks:
            masks = (None, *tiles_of(attention_mask, q, pairs))  # type: ignore[arg-type]
        elif has_mask:
            mask = check_tensor("attention_mask", attention_mask, q, (torch.bool,))
            masks = (check_broadcast("attention_mask", mask, pairs, _PAIR_AXES), None, None)
        bias, alibi_slopes = _check_bias(bias_type, bias, alibi_slopes, q, pairs)
    if softmax_type != "vanilla" or softmax_offset is not None:
        softmax_offset = _check_sinks(softmax_type, softmax_offset, q, heads)
    if rng_state is not None:
        check_rng_state(rng_state, q)

    if softmax_scale is None:
        scale = head_dim**-0.5
    else:
        scale = check_number("softmax_scale", softmax_scale, -FLOAT32_MAX)
    needs_backward = torch.is_grad_enabled() and (
        q.requires_grad
        or k.requires_grad
        or v.requires_grad
        or (bias is not None and bias.requires_grad)
        or (softmax_offset is not None and softmax_offset.requires_grad)
    )
    # Keywords would cost 2 µs, and Python builds a display of over 30 items slowly.
    tensors = (q, k, v, bias, softmax_offset, *masks, *sequences, alibi_slopes, rng_state)
    settings = (
        q_format,
        kv_format,
        batch,
        max_seqlen_q,
        max_seqlen_kv,
        window_left,
        window_right,
        bottom_right,
        scale,
        0.0 if softcap == 0 else check_softcap(softcap),
        bias_type,
        softmax_type,
        0.0 if dropout == 0 else check_number("attention_dropout", dropout, 0.0, 1.0),
        None if backend is None else check_option("backend", backend, BACKENDS),
        needs_backward,
        module_shape is not None,
        wants_lse,
        wants_row_max,
    )
    problem = problem_of(tensors + _ADDED_LATER + settings + _SET_LATER)
    return problem if pages is None else with_pages(problem, *pages)


def check_softcap(softcap: float) -> float:
    return 0.0 if softcap == 0 else check_number("softcap", softcap, *_SOFTCAP_RANGE)


def check_rng_state(rng_state: Tensor, like: Tensor) -> None:
    check_tensor("rng_state", rng_state, like, (torch.int64,))
    check_shape("rng_state", rng_state, (2,), "seed, offset")


def autocast_input(tensor: Tensor) -> Tensor:
    device_type = "cuda" if tensor.is_cuda else "cpu"
    if tensor.dtype in DTYPES and torch.is_autocast_enabled(device_type):
        return tensor.to(torch.get_autocast_dtype(device_type))
    return tensor


def _check_inputs(
    q: Tensor, k: Tensor, v: Tensor, q_format: str, kv_format: str, names: tuple[str, str, str]
) -> tuple[int, int, int, tuple[int, int, int, int]]:
    """Returns the batch size (-1 if packed), both row counts, and the head counts and sizes."""
    dtype, device, strided = q.dtype, q.device, torch.strided
    if not (
        dtype in DTYPES
        and dtype == k.dtype == v.dtype
        and device == k.device == v.device
        and strided == q.layout == k.layout == v.layout
        and not (q.is_nested or k.is_nested or v.is_nested)
    ):
        check_tensor(names[0], q, q, DTYPES)
        check_tensor(names[1], k, q, (dtype,))
        check_tensor(names[2], v, q, (dtype,))

    q_batch_axis, q_head_axis, q_row_axis = AXES[check_option("qkv_format", q_format, AXES)]
    kv_batch_axis, kv_head_axis, kv_row_axis = AXES[kv_format]
    q_shape, k_shape, v_shape = q.shape, k.shape, v.shape
    if len(q_shape) != len(q_format) or not len(k_shape) == len(v_shape) == len(kv_format):
        expected = f"{len(q_format)} axes each"
    else:
        batch = -1 if q_batch_axis < 0 else q_shape[q_batch_axis]
        kv_batch = batch if kv_batch_axis < 0 else k_shape[kv_batch_axis]
        heads, kv_heads = q_shape[q_head_axis], k_shape[kv_head_axis]
        if k_shape[0] != v_shape[0] or k_shape[1] != v_shape[1] or k_shape[-2] != v_shape[-2]:
            expected = "k and v to differ only in head size"
        elif q_batch_axis >= 0 and batch != kv_batch:
            expected = "one batch size"
        elif q_shape[-1] != k_shape[-1] or q_shape[-1] == 0 or v_shape[-1] == 0:
            expected = "head sizes of at least 1, the same for q and k"
        elif heads == 0 or kv_heads == 0 or heads % kv_heads != 0:
            expected = "q's head count to be a positive multiple of k's"
        else:
            head_shape = (heads, kv_heads, q_shape[-1], v_shape[-1])
            return kv_batch, q_shape[q_row_axis], k_shape[kv_row_axis], head_shape
    raise ValueError(
        f"{names[0]}, {names[1]} and {names[2]} have shapes {list(q_shape)}, {list(k_shape)} and "
        f"{list(v_shape)} with qkv_format={q_format!r}; expected {expected}"
    )


def _check_bias(
    bias_type: str,
    bias: Tensor | None,
    slopes: Tensor | None,
    q: Tensor,
    pairs: tuple[int, int, int, int],
) -> tuple[Tensor | None, Tensor | None]:
    check_option("core_attention_bias_type", bias_type, BIAS_TYPES)
    if bias_type in ("pre_scale_bias", "post_scale_bias"):
        bias = check_tensor("core_attention_bias", bias, q, (q.dtype,))
        bias = check_broadcast("core_attention_bias", bias, pairs, _PAIR_AXES)
    elif bias is not None:
        raise ValueError(
            f"core_attention_bias_type is {bias_type!r}; expected 'post_scale_bias' or "
            "'pre_scale_bias' with a core_attention_bias"
        )
    if slopes is None:
        return bias, None
    if bias_type != "alibi":
        raise ValueError(
            f"core_attention_bias_type is {bias_type!r}; expected 'alibi' with alibi_slopes"
        )
    check_tensor("alibi_slopes", slopes, q, _FLOATS)
    if slopes.requires_grad and torch.is_grad_enabled():
        raise ValueError("alibi_slopes requires a gradient; expected constants (or pass a bias)")
    slopes = check_broadcast("alibi_slopes", slopes, pairs[:2], "batch, heads")
    return bias, slopes.float().expand(-1, pairs[1])


def _check_sinks(softmax_type: str, offset: Tensor | None, q: Tensor, heads: int) -> Tensor | None:
    if check_option("softmax_type", softmax_type, SOFTMAX_TYPES) != "learnable":
        if offset is not None:
            raise ValueError(
                f"softmax_type is {softmax_type!r}; expected 'learnable' with a softmax_offset"
            )
        return None
    offset = check_tensor("softmax_offset", offset, q, _FLOATS)
    if offset.ndim == 4 and offset.shape == (1, heads, 1, 1):
        offset = offset.reshape(heads)
    return check_shape("softmax_offset", offset, (heads,), "heads").float()
