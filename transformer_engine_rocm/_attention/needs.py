"""What a call needs: each field of its `Problem` that is not at its default.

Whatever runs calls names the fields that it takes, so a new one is refused until it is handled.
"""

from .problem import Problem

# Every call has these, or they ask nothing of a backend.
_BASIC = (
    *("q", "k", "v", "q_format", "kv_format", "batch", "max_seqlen_q", "max_seqlen_kv", "scale"),
    *("bottom_right", "backend", "needs_backward", "merge_heads", "dropout_family", "rng_state"),
)

# The fields of each feature, under its name in a refusal.
FEATURES = {
    "a bias or ALiBi": ("bias", "bias_type", "alibi_slopes"),
    "sinks": ("softmax_offset", "softmax_type"),
    "an arbitrary mask": ("mask",),
    "a BlockMask": ("mask_tiles", "mask_patterns"),
    "a padding mask": ("padding_q", "padding_kv"),
    "lengths": ("cu_seqlens_q", "cu_seqlens_kv", "cu_seqlens_q_padded", "cu_seqlens_kv_padded"),
    "a paged KV cache": ("page_table",),
    "a causal mask": ("window_right",),
    "a sliding window": ("window_left",),
    "softcap": ("softcap",),
    "dropout": ("dropout",),
    "returning the log-sum-exp": ("wants_lse",),
    "returning the max logit": ("wants_row_max",),
    "deterministic mode": ("deterministic",),
    "FP8": ("q8", "k8", "v8", "q_descale", "k_descale", "v_descale", "d_out_format"),
}


class Takes:
    def __init__(self, *features: str) -> None:
        taken = {*_BASIC, *(field for feature in features for field in FEATURES[feature])}
        self._others = tuple(
            (place, Problem._field_defaults[field], _name_of(field))
            for place, field in enumerate(Problem._fields)
            if field not in taken
        )

    def lacks(self, problem: Problem) -> list[str]:
        """The names of what the call needs beyond that."""
        names = []
        for place, default, name in self._others:
            is_set = problem[place] is not None if default is None else problem[place] != default
            if is_set and name not in names:
                names.append(name)
        return names


def _name_of(field: str) -> str:
    return next((name for name, fields in FEATURES.items() if field in fields), field)
