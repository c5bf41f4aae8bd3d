"""The attention module, with Transformer Engine's arguments."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed
import torch.utils.checkpoint
from torch import Tensor

from .... import _attention
from ...._attention import (
    BACKENDS,
    SOFTMAX_TYPES,
    AttentionMask,
    Problem,
    Result,
    check_softcap,
    parse_mask_type,
    resolve_window,
)
from ...._base import precision
from ...._base.checks import (
    FLOAT32_MAX,
    check_integer,
    check_number,
    check_option,
    reject_unimplemented,
)
from ...._base.extra_state import ExtraStateModule
from ...._base.replay import keep_settings
from ....common import _upstream
from ... import _context_parallel
from ...distributed._agreement import MISTAKES, share_error
from ...distributed._groups import ContextGroups, check_comm_type, resolve_context_groups
from ...distributed._rng import keep_tracker, with_own_stream
from ...distributed._tensor_parallel import Sharding, TensorParallelModule
from ...module._base import resolve_device
from .._conventions import (
    as_flash_attn,
    read_by_upstream,
    refuse_foreign_mask,
)
from .._generation import attend_step, describe_step

__all__ = ["DotProductAttention"]

_FORMATS = ("sbhd", "bshd", "thd")
_Attend = Callable[[Problem], Result]


class DotProductAttention(ExtraStateModule, TensorParallelModule):
    """softmax(scale * q @ k.T + bias) @ v for each head, on the best backend for the call.

    The arguments are Transformer Engine's, with these additions:

    - `softcap`: scaled scores become `softcap * tanh(score / softcap)`; 0 leaves them alone.
    - `backend`: "ck", "ck-v3", "ck-v2", "aotriton", "flash" or "unfused", whatever the flags say.
    - `bottom_right_diagonal`: False anchors a non-causal window and ALiBi at the top left.
    - `device`: where a learnable `softmax_offset` is made; by default the GPU if there is one.

    With `tp_size` or a `tp_group`, the head counts are the whole model's, and the inputs have this
    rank's share of them.
    """

    _context: ContextGroups | None = None  # If its sequences are split between several ranks
    _is_parallel = False

    def __init__(
        self,
        num_attention_heads: int,
        kv_channels: int | tuple[int, int],
        num_gqa_groups: int | None = None,
        attention_dropout: float = 0.0,
        qkv_format: str = "sbhd",
        attn_mask_type: str = "causal",
        window_size: tuple[int, int] | None = None,
        sequence_parallel: bool = False,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        tp_group: Any = None,
        layer_number: int | None = None,
        attention_type: str = "self",
        cp_group: Any = None,
        cp_global_ranks: list[int] | None = None,
        cp_stream: Any = None,
        cp_comm_type: str = "p2p",
        softmax_scale: float | None = None,
        softmax_type: str = "vanilla",
        return_max_logit: bool = False,
        *,
        softcap: float = 0.0,
        backend: str | None = None,
        bottom_right_diagonal: bool | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        self._split_between(tp_group, tp_size, sequence_parallel)
        self.set_context_parallel_group(cp_group, cp_global_ranks, cp_stream, cp_comm_type)

        heads = check_integer("num_attention_heads", num_attention_heads, 1)
        groups = heads if num_gqa_groups is None else num_gqa_groups
        if heads % check_integer("num_gqa_groups", groups, 1):
            raise ValueError(
                f"num_gqa_groups is {groups}; expected a divisor of num_attention_heads={heads}"
            )
        sizes = kv_channels if isinstance(kv_channels, tuple | list) else (kv_channels,) * 2
        if len(sizes) != 2:
            raise ValueError(f"kv_channels is {kv_channels}; expected a size or a (k, v) pair")
        self.num_attention_heads = heads
        self.num_gqa_groups = groups
        self.hidden_size_per_attention_head_k = check_integer("kv_channels", sizes[0], 1)
        self.hidden_size_per_attention_head_v = check_integer("kv_channels", sizes[1], 1)
        heads = self._share_of("num_attention_heads", heads)
        self.num_gqa_groups_per_partition = self._share_of("num_gqa_groups", groups)
        self._head_shape = (heads, self.num_gqa_groups_per_partition, *sizes)

        mask_type = parse_mask_type(attn_mask_type)
        self.attn_mask_type = mask_type.name
        self.window_size = resolve_window(mask_type, window_size)
        self.bottom_right_diagonal = bottom_right_diagonal
        self.qkv_format = check_option("qkv_format", qkv_format, _FORMATS)
        self.attention_type = check_option("attention_type", attention_type, ("self", "cross"))
        self.attention_dropout = check_number("attention_dropout", attention_dropout, 0.0, 1.0)
        if softmax_scale is not None:
            softmax_scale = check_number("softmax_scale", softmax_scale, -FLOAT32_MAX)
        self.softmax_scale = softmax_scale
        self.softcap = check_softcap(softcap)
        self.backend = None if backend is None else check_option("backend", backend, BACKENDS)
        self.return_max_logit = bool(return_max_logit)
        self.sequence_parallel = sequence_parallel
        self.get_rng_state_tracker = get_rng_state_tracker
        self.layer_number = 1 if layer_number is None else layer_number

        self.softmax_type = check_option("softmax_type", softmax_type, SOFTMAX_TYPES)
        self.softmax_offset: torch.nn.Parameter | None = None
        if softmax_type == "learnable":
            zeros = torch.zeros(heads, device=resolve_device(device))
            self.softmax_offset = torch.nn.Parameter(zeros)
            if self.tp_size > 1:
                self._shardings = {"softmax_offset": Sharding(0, (heads,))}
                self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.softmax_offset is not None:
            torch.nn.init.zeros_(self.softmax_offset)
            if self.tp_size > 1:
                self._shardings["softmax_offset"].label(self.softmax_offset)

    def set_context_parallel_group(
        self,
        cp_group: Any,
        cp_global_ranks: list[int] | None = None,
        cp_stream: Any = None,
        cp_comm_type: str = "p2p",
    ) -> None:
        """Splits sequences between the group's ranks as `distributed.shard_sequence` does.

        Args:
            cp_group: A process group or a 1-D `DeviceMesh`; for "a2a+p2p", an [all-to-all, ring]
                pair of them or a (ring, all-to-all) mesh. None turns the split off.
            cp_global_ranks, cp_stream: No effect. The group knows its ranks, and has a stream.
            cp_comm_type: "p2p", "all_gather", "a2a" or "a2a+p2p".
        """
        context = None if cp_group is None else resolve_context_groups(cp_group)
        if context is not None:
            check_comm_type(cp_comm_type, context)
        self._context = context if context is not None and context.size > 1 else None
        self._is_parallel = self._context is not None or self.tp_size > 1
        self.cp_group = cp_group
        self.cp_global_ranks = cp_global_ranks
        self.cp_stream = cp_stream
        self.cp_comm_type = cp_comm_type

    def forward(
        self,
        query_layer: Tensor,
        key_layer: Tensor,
        value_layer: Tensor,
        attention_mask: AttentionMask = None,
        qkv_format: str | None = None,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_kv: Tensor | None = None,
        cu_seqlens_q_padded: Tensor | None = None,
        cu_seqlens_kv_padded: Tensor | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_kv: int | None = None,
        attn_mask_type: str | None = None,
        window_size: tuple[int, int] | None = None,
        checkpoint_core_attention: bool = False,
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        fast_zero_fill: bool = True,
        inference_params: Any = None,
        pad_between_seqs: bool | None = None,
        fp8_output: bool = False,
        num_splits: int = 1,
        *,
        bottom_right_diagonal: bool | None = None,
        _only_explain: bool = False,
    ) -> Any:
        """Returns [s, b, h * dv], [b, s, h * dv] or [t, h * dv].

        With `return_max_logit` it returns that and each head's largest score. An argument that is
        None takes the constructor's value.
        """
        keep_settings(self)
        try:
            if fp8_output or (inference_params is not None and self._context is not None):
                self._refuse_unimplemented(fp8_output)
            if qkv_format is None:
                qkv_format = self.qkv_format
            else:
                check_option("qkv_format", qkv_format, _FORMATS)
            # An unbounded window belongs to the constructor's mask type, which a call may replace.
            if window_size is None and self.window_size[0] >= 0:
                window_size = self.window_size
            if bottom_right_diagonal is None:
                bottom_right_diagonal = self.bottom_right_diagonal
            mask_type = self.attn_mask_type if attn_mask_type is None else attn_mask_type
            cu_seqlens = (cu_seqlens_q, cu_seqlens_kv, cu_seqlens_q_padded, cu_seqlens_kv_padded)
            if _upstream.is_expected:
                attention_mask, cu_seqlens = read_by_upstream(
                    mask_type, qkv_format, attention_mask, cu_seqlens
                )
            elif attention_mask is not None and not _only_explain:  # That reads no values.
                refuse_foreign_mask(mask_type, qkv_format, attention_mask, query_layer)
            options = {
                "q_format": qkv_format,
                "kv_format": qkv_format,
                "attn_mask_type": mask_type,
                "attention_mask": attention_mask,
                "window_size": window_size,
                "bottom_right_diagonal": bottom_right_diagonal,
                "cu_seqlens": cu_seqlens,
                "max_seqlen_q": max_seqlen_q,
                "max_seqlen_kv": max_seqlen_kv,
                "bias_type": core_attention_bias_type,
                "bias": core_attention_bias,
                "alibi_slopes": alibi_slopes,
                "softmax_scale": self.softmax_scale,
                "softcap": self.softcap,
                "softmax_type": self.softmax_type,
                "softmax_offset": self.softmax_offset,
                "dropout": self.attention_dropout if self.training else 0.0,
                "backend": self.backend,
                "wants_row_max": self.return_max_logit,
                "module_shape": self._head_shape,
                "is_cross": self.attention_type == "cross",
                "key_shares": 1 if self._context is None else self._context.size,
            }
            if inference_params is None:
                problem = _attention.recall(query_layer, key_layer, value_layer, options)
            else:
                problem = describe_step(inference_params, self.layer_number, query_layer, options)
        except MISTAKES as error:
            if self._context is not None and not _only_explain:
                share_error(self._context.groups, error)
            raise
        if _only_explain:
            return as_flash_attn(lambda each: self._explain(each, inference_params), problem)
        attend: _Attend = _attention.attend
        if precision.state.was_used and (mode := precision.current()):
            if refused := self._fp8_refusal(inference_params):
                _attention.warn_of_16_bits(refused)
            else:
                attend = partial(_attention.attend_in_fp8, mode)
        if self._is_parallel:
            problem, attend = self._in_parallel(problem, attend)
        if _upstream.is_expected:
            attend = partial(as_flash_attn, attend)
        if inference_params is not None:
            attend = partial(attend_step, attend, inference_params, self, key_layer, value_layer)
        elif checkpoint_core_attention and problem.needs_backward:
            attend = _with_recomputation(attend)
        if self.get_rng_state_tracker is None or self.sequence_parallel or problem.dropout == 0:
            out, _, row_max = attend(problem)
        else:
            tracker = self.get_rng_state_tracker()
            keep_tracker(tracker)
            with tracker.fork():
                out, _, row_max = attend(problem)
        return out if row_max is None else (out, _attention.max_logit(row_max, out.dtype))

    def _refuse_unimplemented(self, fp8_output: bool) -> None:
        if self._context is not None:
            raise NotImplementedError(
                "inference_params and fp8_output are not supported with context parallelism"
            )
        reject_unimplemented(fp8_output=fp8_output)

    def _fp8_refusal(self, inference_params: Any) -> str:
        if inference_params is not None:
            return "\n  FP8 takes no KV cache"
        return "" if self._context is None else "\n  FP8 takes no context parallelism"

    def _in_parallel(self, problem: Problem, attend: _Attend) -> tuple[Problem, _Attend]:
        """This rank's call. It reads nothing more of the module, so it can be repeated later."""
        if self.tp_size > 1 and problem.bias_type == "alibi" and problem.alibi_slopes is None:
            slopes = _context_parallel.share_of_slopes(
                problem, self.num_attention_heads, self._group()
            )
            problem = problem._replace(alibi_slopes=slopes)
        if self._context is not None:
            attend = partial(_attend_across, self._context, self.cp_comm_type)
        if problem.dropout > 0 and torch.distributed.is_initialized():
            attend = partial(_attend_with_own_stream, attend)
        return problem, attend

    def explain(self, *args: Any, **kwargs: Any) -> _attention.Explanation:
        """Which backends `forward` would use for these arguments, and why not the others.

        It runs no attention kernel and draws no random number. The result prints as a table.
        """
        explanation: _attention.Explanation = DotProductAttention.forward(
            self, *args, **kwargs, _only_explain=True
        )
        return explanation

    def _explain(self, problem: Problem, inference_params: Any) -> _attention.Explanation:
        if self._context is not None:
            problem = _context_parallel.own_block(problem)
        mode = precision.current()
        if mode and not self._fp8_refusal(inference_params):
            return _attention.explain_in_fp8(mode, problem)
        return _attention.explain(problem)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        # Older Transformer Engine releases kept the extra state on a submodule.
        state_dict.pop(f"{prefix}fused_attention._extra_state", None)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def extra_repr(self) -> str:
        return (
            f"heads={self.num_attention_heads}, kv_heads={self.num_gqa_groups}, "
            f"qkv_format={self.qkv_format!r}, attn_mask_type={self.attn_mask_type!r}"
        )


def _attend_across(context: ContextGroups, comm_type: str, problem: Problem) -> Result:
    return _context_parallel.attend(problem, context, comm_type)


def _attend_with_own_stream(attend: _Attend, problem: Problem) -> Result:
    rank = torch.distributed.get_rank()
    return with_own_stream(rank, problem.q.device, partial(attend, problem))


def _with_recomputation(attend: _Attend) -> _Attend:
    def attend_fields(*fields: Any) -> Result:
        return attend(Problem(*fields))

    # The tensors are arguments, so that the checkpoint restores their device's generator.
    return lambda problem: torch.utils.checkpoint.checkpoint(
        attend_fields, *problem, use_reentrant=False
    )
