"""What the attention modules do differently when they are given a KV cache."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..._attention import (
    DTYPES,
    Problem,
    Result,
    autocast_input,
    parse_mask_type,
    recall,
    resolve_window,
)
from ..._base.checks import check_integer
from ..._base.internals import is_any_autocast_enabled
from .inference import InferenceParams


def _checked(cache: object, name: str, tensor: Tensor, tensor_format: str) -> InferenceParams:
    if not isinstance(cache, InferenceParams):
        raise TypeError(f"inference_params is a {type(cache).__name__}; expected InferenceParams")
    if isinstance(tensor, Tensor) and tensor.device != cache.device:
        raise ValueError(
            f"inference_params is on {cache.device}; expected InferenceParams(..., "
            f"device={str(tensor.device)!r}), where the inputs are"
        )
    cache._check_tokens(name, tensor, tensor_format, DTYPES)
    return cache


def step_positions(inference_params: object, tensor: Tensor, tensor_format: str) -> Tensor:
    """Each token's position in its sequence, shaped like the tensor less its last two axes."""
    cache = _checked(inference_params, "hidden_states", tensor, tensor_format)
    return cache._tokens.find(cache._layout, tensor, tensor_format)[1]


def check_ignores_positions(
    attn_mask_type: str, window: Sequence[int] | None, bias_type: str
) -> None:
    """Cross-attention is not cached, so it sees a step's queries without those before them."""
    mask_type = parse_mask_type(attn_mask_type)
    if mask_type.causal or resolve_window(mask_type, window)[0] >= 0 or bias_type == "alibi":
        raise ValueError(
            "inference_params was given to cross-attention with a causal mask, a window or ALiBi; "
            "expected none of them, as they depend on the queries of other steps"
        )


def describe_step(cache: object, layer_number: int, q: Tensor, options: dict[str, Any]) -> Problem:
    """`describe`, with the layer's cache for the keys and values, and with the cache's lengths."""
    try:
        return _describe_step(cache, layer_number, q, options)
    except BaseException:
        if isinstance(cache, InferenceParams):
            cache._stores.failed.add(layer_number)
        raise


def _describe_step(
    inference_params: object, layer_number: int, q: Tensor, options: dict[str, Any]
) -> Problem:
    q_format = options["q_format"]
    cache = _checked(inference_params, "query_layer", q, q_format)
    if (dtype := autocast_input(q).dtype) != cache.dtype:
        raise TypeError(f"inference_params has dtype {cache.dtype}; expected the queries', {dtype}")
    mask_type = parse_mask_type(options["attn_mask_type"])
    is_arbitrary = mask_type.name == "arbitrary"
    unusable = {
        "attention_mask": options["attention_mask"] is not None and not is_arbitrary,
        "cu_seqlens_q_padded": options["cu_seqlens"][2] is not None,
        "bottom_right_diagonal=False": options["bottom_right_diagonal"] is False
        and not mask_type.causal,
        "attention_type='cross'": options["is_cross"],
    }
    for name, is_given in unusable.items():
        if is_given:
            raise ValueError(
                f"{name} was given with inference_params; expected self-attention whose tokens "
                "lie as pre_step says, with any padding on the right"
            )
    if not is_arbitrary:
        options["attn_mask_type"] = "padding_causal_bottom_right" if mask_type.causal else "padding"

    is_packed = q_format == "thd"
    batch = cache.max_batch_size if is_packed else q.shape[q_format.index("b")]
    if is_packed and options["max_seqlen_q"] is None:
        options["max_seqlen_q"] = cache._tokens.longest
    view = cache._view(layer_number, batch)
    options["cu_seqlens"] = view.cu_seqlens_q, view.cu_seqlens_kv, None, None
    options["kv_format"], options["max_seqlen_kv"] = "bshd", None
    options["pages"] = view.pages
    problem = recall(q, view.k, view.v, options)
    if problem.max_seqlen_q is not None and not torch.compiler.is_compiling():
        check_integer("max_seqlen_q", problem.max_seqlen_q, cache._tokens.longest)
    return problem._replace(needs_backward=False) if problem.needs_backward else problem


def attend_step(
    attend: Callable[[Problem], Result],
    cache: InferenceParams,
    module: Any,
    new_k: Tensor,
    new_v: Tensor,
    problem: Problem,
) -> Result:
    """Stores the new keys and values of a `DotProductAttention`, and runs what it described."""
    layer = module.layer_number
    is_repeat = torch.compiler.is_compiling() or layer in cache._stores.done
    has_gradients = torch.is_grad_enabled()
    try:
        if is_any_autocast_enabled():
            new_k, new_v = (
                autocast_input(x) if isinstance(x, Tensor) else x for x in (new_k, new_v)
            )
        cache._check_new(("key_layer", "value_layer"), new_k, new_v, problem.q.shape[:-2])
        with torch.no_grad() if has_gradients else nullcontext():
            cache._store(layer, module, (new_k, new_v), problem.q_format, problem.max_seqlen_q)
            out, lse, row_max = attend(problem)
    except BaseException:
        if not is_repeat:
            cache._stores.done.pop(layer, None)
            cache._stores.failed.add(layer)
        raise
    if has_gradients:
        inputs = (problem.q, new_k, new_v, problem.bias, module.softmax_offset)
        out = _WithoutGradient.apply(out, *inputs)  # type: ignore[no-untyped-call]
    return out, lse, row_max


class _WithoutGradient(torch.autograd.Function):
    """Lets a step run outside `torch.no_grad`, and stops a backward that would miss the cache."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, *inputs: Tensor | None) -> Tensor:
        return out.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise RuntimeError("Attention with inference_params has no gradient; train without it")
