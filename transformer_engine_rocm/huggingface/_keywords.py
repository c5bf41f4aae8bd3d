"""Refuses the keywords of an attention call that may change its result and that we do not know."""

import inspect
import sys
from typing import Any

import torch

from .._base.internals import run_at_trace_time
from ._documents import KEYWORD, LENGTHS

_UNDERSTOOD = (
    KEYWORD,
    *LENGTHS,
    "deterministic",
    "is_causal",
    "output_attentions",
    "position_ids",
    "seq_idx",
    "sliding_window",
    "use_cache",
)

# Models hand every keyword that they do not use down to attention. The names that a model's
# forward declares are added as its class is defined.
PASSED_THROUGH = {
    # For the loss
    *("labels", "logits_to_keep", "num_items_in_batch", "shift_labels", "ignore_index"),
    *("skip_logits", "use_token_scaling"),
    # From tokenizers, processors and generate()
    *("length", "offset_mapping", "overflow_to_sample_mapping", "special_tokens_mask"),
    *("assistant_masks", "mm_token_type_ids", "token_type_ids", "second_per_grid_ts"),
    *("cache", "cache_position", "past_key_value", "past_key_values", "next_sequence_length"),
    # For a model's other layers, or already in its mask
    *("block_sequence_ids", "causal_attention_mask", "conv_mask", "patch_attention_mask"),
    *("encoder_attention_mask", "encoder_hidden_states", "inputs_embeds"),
    *("interpolate_pos_encoding", "pixel_position_ids", "position_embeddings"),
    *("debug_io", "debug_io_dir", "prune_layers"),
}
# What a model is to return, and what processors work out for its towers.
_PASSED_THROUGH_PREFIXES = ("output_", "return_", "audio_", "image_", "video_")


def refuse_unknown(module: torch.nn.Module, options: dict[str, Any]) -> None:
    names = [n for n, value in options.items() if n not in _UNDERSTOOD and value is not None]
    if names and (unknown := _unknown(type(module).__module__, *names)):
        raise NotImplementedError(
            f"{type(module).__name__} passes {unknown} to attention, which transformer_engine_rocm "
            "does not implement. Use attn_implementation='eager', or, if attention may ignore it, "
            "add the name to transformer_engine_rocm.huggingface.PASSED_THROUGH."
        )


@run_at_trace_time
def _unknown(source: str, *names: str) -> str:
    """Whatever the model's own eager attention takes is more than passing through."""
    eager = getattr(sys.modules.get(source), "eager_attention_forward", None)
    code = getattr(inspect.unwrap(eager), "__code__", None) if eager else None
    used = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] if code else ()
    return ", ".join(
        name
        for name in names
        if name in used or not (name in PASSED_THROUGH or name.startswith(_PASSED_THROUGH_PREFIXES))
    )
