"""Attention with its input and output projections."""

from collections.abc import Callable
from typing import Any

import torch

from ..._attention import AttentionMask
from ..._base.checks import check_integer, check_number, check_option
from ..._base.extra_state import Layout
from ..._base.initialisers import InitMethod
from ..._base.replay import keep_settings
from ..._base.views import split_packed
from ..._ops import heads as head_ops
from ..._ops.rotation import Rotation
from ..distributed._agreement import MISTAKES, share_error
from ..module import LayerNormLinear, Linear
from ..module._base import (
    CompositeModule,
    Device,
    RngTrackerGetter,
    is_untouched,
    materialize,
    resolve_device,
    resolve_dtype,
)
from ..module._checks import check_activations, check_init_methods, head_size_and_groups
from ..module._projection import Interleaving, Outputs, pack_outputs
from ..module._sequences import ALL_TOKENS, TokenShare, sequence_axis
from ..module.normalization import NORM_MODULES, L2Normalization
from ._generation import check_ignores_positions, step_positions
from .dot_product_attention import DotProductAttention
from .rope import TENSOR_FORMATS, RotatingModule, rotation_at, rotation_for

__all__ = ["MultiheadAttention"]

TensorOrPair = torch.Tensor | tuple[torch.Tensor, torch.Tensor]
Window = tuple[int, int]
_Offsets = tuple[torch.Tensor | None, torch.Tensor | None]  # cu_seqlens, cu_seqlens_padded
_Extras = tuple[torch.Tensor, ...]
_Rotations = tuple[Rotation | None, Rotation | None]  # of Q and of K


class MultiheadAttention(CompositeModule, RotatingModule):
    """proj(attention(Q, K, V)), with Q, K and V projected from the input.

    Args:
        kv_channels: The head size; hidden_size // num_attention_heads by default.
        num_gqa_groups: The number of key/value heads; num_attention_heads by default.
        attention_type: "self", or "cross" to project K and V from `encoder_output`.
        input_layernorm: Normalise the input first, with `normalization`.
        fuse_qkv_params: Store one `weight` instead of `query_weight`, `key_weight` and
            `value_weight`. The projection is one matrix product either way.
        qkv_weight_interleaved: A fused weight holds each group's queries, key and value in turn,
            instead of all queries, all keys, all values.
        qk_norm_type: "RMSNorm", "LayerNorm" or "L2Normalization" on each head of Q and K, after
            the rotary embedding unless `qk_norm_before_rope`.
        qkv_format: The input is `[s, b, hidden]` ("sbhd"), `[b, s, hidden]` or `[t, hidden]`.
        set_parallel_mode: Split the heads, and the projections' weights, between the ranks of
            `tp_group`. With `sequence_parallel` the input and the output are split by token too.
        device: By default the GPU if there is one, else the CPU.

    Masks, windows, `softmax_type`, `softcap` and `backend` are those of `DotProductAttention`.
    """

    def __init__(
        self,
        hidden_size: int,
        num_attention_heads: int,
        kv_channels: int | None = None,
        attention_dropout: float = 0.1,
        layernorm_epsilon: float = 1e-5,
        init_method: InitMethod | None = None,
        output_layer_init_method: InitMethod | None = None,
        layer_number: int | None = None,
        attn_mask_type: str = "causal",
        window_size: Window | None = None,
        tp_group: object = None,
        tp_size: int = 1,
        num_gqa_groups: int | None = None,
        fuse_wgrad_accumulation: bool = False,
        get_rng_state_tracker: RngTrackerGetter | None = None,
        sequence_parallel: bool = False,
        params_dtype: torch.dtype | None = None,
        return_bias: bool = False,
        return_layernorm_output: bool = False,
        input_layernorm: bool = False,
        attention_type: str = "self",
        set_parallel_mode: bool = False,
        fuse_qkv_params: bool = False,
        zero_centered_gamma: bool = False,
        qkv_weight_interleaved: bool = True,
        rotary_pos_interleaved: bool = False,
        ub_overlap_ag: bool = False,
        ub_overlap_rs: bool = False,
        ub_overlap_rs_dgrad: bool = False,
        ub_bulk_dgrad: bool = False,
        ub_bulk_wgrad: bool = False,
        bias: bool = True,
        normalization: str = "LayerNorm",
        device: Device = None,
        qkv_format: str = "sbhd",
        name: str | None = None,
        qk_norm_type: str | None = None,
        qk_norm_eps: float = 1e-6,
        qk_norm_before_rope: bool = False,
        seq_length: int | None = None,
        micro_batch_size: int | None = None,
        softmax_type: str = "vanilla",
        *,
        softcap: float = 0.0,
        backend: str | None = None,
        bottom_right_diagonal: bool | None = None,
    ) -> None:
        super().__init__()
        head_size, groups = head_size_and_groups(
            hidden_size, num_attention_heads, kv_channels, num_gqa_groups
        )
        check_init_methods(
            init_method=init_method, output_layer_init_method=output_layer_init_method
        )
        self._split_between(tp_group, tp_size, sequence_parallel)
        self._require_parallel_mode(set_parallel_mode)
        self._share_of("num_attention_heads", num_attention_heads)
        self._share_of("num_gqa_groups", groups)
        check_option("attention_type", attention_type, ("self", "cross"))
        check_option("qkv_format", qkv_format, TENSOR_FORMATS)
        check_option("normalization", normalization, NORM_MODULES)
        if qk_norm_type is not None:
            check_option("qk_norm_type", qk_norm_type, ("L2Normalization", *NORM_MODULES))
        check_number("layernorm_epsilon", layernorm_epsilon, 0)
        check_number("qk_norm_eps", qk_norm_eps, 0)
        if layer_number is not None:
            check_integer("layer_number", layer_number, 1)
        device = resolve_device(device)

        self.name = name
        self.hidden_size = hidden_size
        self.num_attention_heads = num_attention_heads
        self.num_gqa_groups = groups
        self.hidden_size_per_attention_head = head_size
        self.hidden_size_q = num_attention_heads * head_size
        self.hidden_size_kv = groups * head_size
        self.layer_number = layer_number or 1
        self.params_dtype = resolve_dtype(params_dtype)
        self.attention_type = attention_type
        self.attn_mask_type = attn_mask_type
        self.window_size = window_size
        self.qkv_format = qkv_format
        self.softmax_type = softmax_type
        self.input_layernorm = input_layernorm
        self.return_bias = return_bias
        self.return_layernorm_output = return_layernorm_output
        self.qkv_weight_interleaved = qkv_weight_interleaved and fuse_qkv_params
        self.rotary_pos_interleaved = rotary_pos_interleaved
        self.qk_norm_before_rope = qk_norm_before_rope

        # Optimizer checkpoints number the parameters, so submodules keep upstream's order.
        self.q_norm = self._qk_norm(qk_norm_type, qk_norm_eps, device)
        self.k_norm = self._qk_norm(qk_norm_type, qk_norm_eps, device)
        parallel: dict[str, Any] = {
            "tp_group": self.tp_group,
            "tp_size": self.tp_size,
            "sequence_parallel": self.sequence_parallel,
            "get_rng_state_tracker": get_rng_state_tracker,
        }
        common: dict[str, Any] = parallel | {
            "bias": bias,
            "fuse_wgrad_accumulation": fuse_wgrad_accumulation,
            "params_dtype": self.params_dtype,
            "device": device,
        }
        norm: dict[str, Any] = {
            "eps": layernorm_epsilon,
            "normalization": normalization,
            "zero_centered_gamma": zero_centered_gamma,
            "return_layernorm_output": return_layernorm_output,
        }

        def projection(rows: dict[str, int], *, normed: bool, split: bool) -> torch.nn.Module:
            # Interleaved rows are already in the order of the heads.
            in_parts = fuse_qkv_params and not self.qkv_weight_interleaved
            module = (LayerNormLinear if normed else Linear)(
                hidden_size,
                sum(rows.values()),
                init_method=init_method,
                parameters_split=rows if split and not fuse_qkv_params else None,
                parallel_mode="column",
                _parts=list(rows.values()) if in_parts else None,
                **common,
                **(norm if normed else {}),
            )
            module._sequence_axis = sequence_axis(qkv_format)
            module._head_layout = Layout(
                kv_channels=head_size,
                # With one part or one group, both orders are the same.
                qkv_weight_interleaved=bool(
                    self.qkv_weight_interleaved and "key" in rows and groups > 1
                ),
                rotary_pos_interleaved=bool(rotary_pos_interleaved),
            )
            return module

        query = {"query": self.hidden_size_q}
        key_value = {"key": self.hidden_size_kv, "value": self.hidden_size_kv}
        if attention_type == "self":
            self._input_name = "layernorm_qkv" if input_layernorm else "qkv"
            qkv = projection(query | key_value, normed=input_layernorm, split=True)
            self.add_module(self._input_name, qkv)
        else:
            self._input_name = "layernorm_query" if input_layernorm else "query_layer"
            query_layer = projection(query, normed=input_layernorm, split=input_layernorm)
            self.add_module(self._input_name, query_layer)
            self.key_value = projection(key_value, normed=False, split=True)
        self.core_attention = DotProductAttention(
            num_attention_heads,
            head_size,
            num_gqa_groups=groups,
            attention_dropout=attention_dropout,
            qkv_format=qkv_format,
            attn_mask_type=attn_mask_type,
            window_size=window_size,
            layer_number=self.layer_number,
            attention_type=attention_type,
            softmax_type=softmax_type,
            softcap=softcap,
            backend=backend,
            bottom_right_diagonal=bottom_right_diagonal,
            device=device,
            **parallel,
        )
        self.proj = Linear(
            self.hidden_size_q,
            hidden_size,
            init_method=output_layer_init_method,
            return_bias=return_bias,
            parallel_mode="row",
            **common,
        )
        self.proj._sequence_axis = sequence_axis(qkv_format)

    @property
    def num_attention_heads_per_partition(self) -> int:
        return self.num_attention_heads // self.tp_size

    @property
    def num_gqa_groups_per_partition(self) -> int:
        return self.num_gqa_groups // self.tp_size

    def forward(
        self,
        hidden_states: torch.Tensor,
        attention_mask: AttentionMask = None,
        encoder_output: torch.Tensor | None = None,
        attn_mask_type: str | None = None,
        window_size: Window | None = None,
        is_first_microbatch: bool | None = None,
        checkpoint_core_attention: bool = False,
        inference_params: object = None,
        rotary_pos_emb: TensorOrPair | None = None,
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: torch.Tensor | None = None,
        alibi_slopes: torch.Tensor | None = None,
        cu_seqlens_q: torch.Tensor | None = None,
        cu_seqlens_kv: torch.Tensor | None = None,
        cu_seqlens_q_padded: torch.Tensor | None = None,
        cu_seqlens_kv_padded: torch.Tensor | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_kv: int | None = None,
        fast_zero_fill: bool = True,
        pad_between_seqs: bool | None = None,
        *,
        bottom_right_diagonal: bool | None = None,
        _branch: torch.Tensor | None = None,
        _return_total: bool = False,
        _return_bias: bool = False,
    ) -> Outputs:
        """Returns a tensor shaped like `hidden_states`.

        It becomes a tuple by appending the unapplied projection bias (`return_bias`), then the
        normalised input (`input_layernorm` with `return_layernorm_output`). `rotary_pos_emb` is
        one tensor of angles, or a pair for Q and K. In self-attention the `_kv` lengths default
        to the `_q` ones.
        """
        keep_settings(self)
        check_activations("hidden_states", hidden_states, self.qkv_format, self.hidden_size)
        if self.attention_type == "self":
            if encoder_output is not None:
                raise ValueError("encoder_output was given; expected None in self-attention")
            if cu_seqlens_kv is None:
                cu_seqlens_kv = cu_seqlens_q
            if cu_seqlens_kv_padded is None:
                cu_seqlens_kv_padded = cu_seqlens_q_padded
            if max_seqlen_kv is None:
                max_seqlen_kv = max_seqlen_q
        else:
            self._check_encoder_output(encoder_output, hidden_states)
            if inference_params is not None:
                check_ignores_positions(
                    self.attn_mask_type if attn_mask_type is None else attn_mask_type,
                    self.window_size if window_size is None else window_size,
                    core_attention_bias_type,
                )

        def rotations(query: torch.Tensor, key: torch.Tensor) -> _Rotations:
            if rotary_pos_emb is None:
                return None, None
            offsets = (cu_seqlens_q, cu_seqlens_q_padded), (cu_seqlens_kv, cu_seqlens_kv_padded)
            return self._rotations(query, key, rotary_pos_emb, *offsets, inference_params)

        options: dict[str, Any] = {"is_first_microbatch": is_first_microbatch}
        if _return_total:
            options |= {"_branch": _branch, "_return_total": True}
        if self._unpacks_in_kernels(hidden_states, rotary_pos_emb is not None):
            packed, extras = self._project_input(hidden_states, options)
            memory = None
            if encoder_output is not None:
                memory = self.key_value(encoder_output, is_first_microbatch=is_first_microbatch)
            query, key, value = self._unpack(packed, memory, rotations)
        else:
            if encoder_output is None:
                (query, key, value), extras = self._project_self(hidden_states, options)
            else:
                query, extras = self._project_input(hidden_states, options)
                query = self._heads(query, self.num_attention_heads_per_partition)
                packed = self.key_value(encoder_output, is_first_microbatch=is_first_microbatch)
                key, value = self._split(packed, (self.num_gqa_groups_per_partition,) * 2)
            query, key = self._normalize_and_rotate(query, key, *rotations(query, key))

        context = self.core_attention(
            query,
            key,
            value,
            attention_mask=attention_mask,
            cu_seqlens_q=cu_seqlens_q,
            cu_seqlens_kv=cu_seqlens_kv,
            cu_seqlens_q_padded=cu_seqlens_q_padded,
            cu_seqlens_kv_padded=cu_seqlens_kv_padded,
            max_seqlen_q=max_seqlen_q,
            max_seqlen_kv=max_seqlen_kv,
            attn_mask_type=self.attn_mask_type if attn_mask_type is None else attn_mask_type,
            window_size=self.window_size if window_size is None else window_size,
            checkpoint_core_attention=checkpoint_core_attention,
            core_attention_bias_type=core_attention_bias_type,
            core_attention_bias=core_attention_bias,
            alibi_slopes=alibi_slopes,
            inference_params=inference_params if self.attention_type == "self" else None,
            pad_between_seqs=pad_between_seqs,
            bottom_right_diagonal=bottom_right_diagonal,
        )
        options = {"_return_bias": True} if _return_bias else {}
        projected = self.proj(context, is_first_microbatch=is_first_microbatch, **options)
        out, bias = projected if self.return_bias or _return_bias else (projected, None)
        return pack_outputs(out, bias, *extras)

    def reset_parameters(self, defer_init: bool | None = False) -> None:
        """Initialises the parameters anew, first allocating any that are on the meta device."""
        super().reset_parameters(defer_init)
        if not defer_init:
            materialize(self.core_attention)
            self.core_attention.reset_parameters()

    def _qk_norm(self, kind: str | None, eps: float, device: Device) -> torch.nn.Module | None:
        if kind is None:
            return None
        if kind == "L2Normalization":
            return L2Normalization(eps=eps)
        size = self.hidden_size_per_attention_head
        norm = NORM_MODULES[kind](size, eps=eps, params_dtype=self.params_dtype, device=device)
        norm._see_a_share_in(self, of_tokens=False)
        return norm

    def _check_encoder_output(self, encoder_output: object, hidden_states: torch.Tensor) -> None:
        shape = check_activations(
            "encoder_output", encoder_output, self.qkv_format, self.hidden_size
        ).shape
        axis = self.qkv_format.find("b")
        if axis >= 0 and shape[axis] != hidden_states.shape[axis]:
            raise ValueError(
                f"encoder_output has a batch of {shape[axis]}; "
                f"expected that of hidden_states, {hidden_states.shape[axis]}"
            )

    def _project_input(
        self, hidden_states: torch.Tensor, options: dict[str, Any]
    ) -> tuple[torch.Tensor, _Extras]:
        """The projection of `hidden_states`, and what else of them is to be returned."""
        projection = getattr(self, self._input_name)
        result = projection(hidden_states, **options)
        return (result[0], result[1:]) if isinstance(result, tuple) else (result, ())

    def _project_self(
        self, hidden_states: torch.Tensor, options: dict[str, Any]
    ) -> tuple[tuple[torch.Tensor, ...], _Extras]:
        heads, groups = self.num_attention_heads_per_partition, self.num_gqa_groups_per_partition
        if self.qkv_weight_interleaved and 1 < groups < heads:
            # No single stride steps through query heads that have keys and values between them.
            size = self.hidden_size_per_attention_head
            options["_interleaving"] = Interleaving(groups, (heads // groups * size, size, size))
        packed, extras = self._project_input(hidden_states, options)
        return self._split(packed, (heads, groups, groups)), extras

    def _split(self, packed: torch.Tensor, heads: tuple[int, ...]) -> tuple[torch.Tensor, ...]:
        """Views `[..., heads[i], head size]` whose gradients come back as one packed tensor."""
        if self.qkv_weight_interleaved and heads[0] == heads[-1]:
            sizes = (self.hidden_size_per_attention_head,) * len(heads)
            return tuple(split_packed(self._heads(packed, heads[0]), sizes, -1))
        return tuple(split_packed(self._heads(packed, sum(heads)), heads, -2))

    @staticmethod
    def _heads(tensor: torch.Tensor, count: int) -> torch.Tensor:
        return torch.unflatten(tensor, -1, (count, tensor.shape[-1] // count))

    def _unpacks_in_kernels(self, hidden_states: torch.Tensor, rotates: bool) -> bool:
        """Whether one pass over the projection takes it apart, normalises and rotates it."""
        norms = [each for each in (self.q_norm, self.k_norm) if each is not None]
        return (
            head_ops.is_fused(self.hidden_size_per_attention_head, hidden_states)
            and (len(norms) == 2 or (rotates and not norms))
            and all(is_untouched(each, L2Normalization, *NORM_MODULES.values()) for each in norms)
        )

    def _unpack(
        self,
        packed: torch.Tensor,
        memory: torch.Tensor | None,
        rotations: Callable[[torch.Tensor, torch.Tensor], _Rotations],
    ) -> tuple[torch.Tensor, ...]:
        """`memory` has the keys and values of cross-attention."""
        heads, groups = self.num_attention_heads_per_partition, self.num_gqa_groups_per_partition
        repeats = groups if self.qkv_weight_interleaved else 1
        shape = repeats, -1, self.hidden_size_per_attention_head
        packed = torch.unflatten(packed, -1, shape)
        memory = None if memory is None else torch.unflatten(memory, -1, shape)
        like_q = packed.detach().select(-3, 0)
        like_k = like_q if memory is None else memory.detach().select(-3, 0)
        modules: tuple[Any, Any] = self.q_norm, self.k_norm
        norms = [None if each is None else each._norm_for(like_q) for each in modules]
        q, k = (
            head_ops.Part(count // repeats, norm, rotation, bool(self.qk_norm_before_rope))
            for count, norm, rotation in zip(
                (heads, groups), norms, rotations(like_q, like_k), strict=True
            )
        )
        v = head_ops.Part(groups // repeats)
        if memory is None:
            return head_ops.unpack_heads(packed, [q, k, v])
        return *head_ops.unpack_heads(packed, [q]), *head_ops.unpack_heads(memory, [k, v])

    def _normalize_and_rotate(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        of_query: Rotation | None,
        of_key: Rotation | None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if self.qk_norm_before_rope:
            query, key = self._normalize_qk(query, key)
        if of_query is not None and of_key is not None:
            query, key = head_ops.rotate(query, of_query), head_ops.rotate(key, of_key)
        return (query, key) if self.qk_norm_before_rope else self._normalize_qk(query, key)

    def _normalize_qk(
        self, query: torch.Tensor, key: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if self.q_norm is None or self.k_norm is None:
            return query, key
        return self.q_norm(query), self.k_norm(key)

    def _rotations(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        angles: TensorOrPair,
        offsets_q: _Offsets,
        offsets_kv: _Offsets,
        inference_params: object,
    ) -> _Rotations:
        pair = angles if isinstance(angles, (tuple, list)) else (angles, angles)
        if len(pair) != 2:
            raise ValueError(f"rotary_pos_emb has {len(pair)} entries; expected a tensor or a pair")

        context = getattr(self.core_attention, "_context", None)

        def rotation(t: torch.Tensor, freqs: torch.Tensor, offsets: _Offsets) -> Rotation:
            if inference_params is not None and (t is query or self.attention_type == "self"):
                positions = step_positions(inference_params, t, self.qkv_format)
                return rotation_at(t, freqs, positions, self.rotary_pos_interleaved)
            try:
                return rotation_for(
                    t,
                    freqs,
                    self.qkv_format,
                    self.rotary_pos_interleaved,
                    name="rotary_pos_emb",
                    cu_seqlens=offsets[0],
                    cu_seqlens_padded=offsets[1],
                    share=ALL_TOKENS if context is None else TokenShare(context.size, context.rank),
                )
            except MISTAKES as error:  # Angles that are too few may fail only the last positions.
                if context is not None:
                    share_error(context.groups, error)
                raise

        of_query = rotation(query, pair[0], offsets_q)
        same_positions = (
            self.attention_type == "self"
            and pair[0] is pair[1]
            and offsets_q[0] is offsets_kv[0]
            and offsets_q[1] is offsets_kv[1]
        )
        return of_query, of_query if same_positions else rotation(key, pair[1], offsets_kv)
