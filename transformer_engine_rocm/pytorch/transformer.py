"""A whole transformer block."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F

from .._attention import AttentionMask, parse_mask_type
from .._base.checks import check_number, check_option
from .._base.replay import keep_settings
from .._ops import dropout, kernels
from .._ops.gemm import activation_dtype
from ..common import _upstream
from .attention.multi_head_attention import MultiheadAttention, TensorOrPair, Window
from .attention.rope import TENSOR_FORMATS, RotatingModule
from .distributed._collectives import Group, all_gather
from .distributed._dropout import common_dropout
from .distributed._rng import with_own_stream
from .module import LayerNormLinear, LayerNormMLP, Linear
from .module._base import CompositeModule, Device, RngTrackerGetter, is_untouched
from .module._checks import check_activations
from .module._projection import Outputs
from .module._sequences import TokenShare, locate_tokens, sequence_axis
from .module.normalization import NORM_MODULES
from .utils import InitMethod

__all__ = ["TransformerLayer"]

_T = TypeVar("_T")


class _Sum(NamedTuple):
    """The residual stream between sublayers. The next norm's kernel may do the add."""

    residual: torch.Tensor
    branch: torch.Tensor | None

    def total(self) -> torch.Tensor:
        return self.residual if self.branch is None else self.residual + self.branch


def _given_or(value: _T | None, default: _T) -> _T:
    return default if value is None else value


class TransformerLayer(CompositeModule, RotatingModule):
    """Self-attention, cross-attention if `layer_type` is "decoder", then an MLP.

    Each of them computes x = x + dropout(sublayer(norm(x))). A decoder-only language model is
    made of "encoder" layers with a causal mask.

    Args:
        apply_residual_connection_post_layernorm: The residual is norm(x) instead of x.
        output_layernorm: Self-attention has no norm, and one follows the MLP, as in BERT.
        parallel_attention_mlp: Attention and the MLP read the same x and are summed, as in Falcon.
        drop_path_rate: The probability that, in training, a sequence skips self-attention, and
            that it skips the MLP.
        attn_input_format: The input is `[s, b, hidden]` ("sbhd"), `[b, s, hidden]` or
            `[t, hidden]` ("thd").

    The other arguments are those of `MultiheadAttention` and `LayerNormMLP`.
    """

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        num_attention_heads: int,
        num_gqa_groups: int | None = None,
        layernorm_epsilon: float = 1e-5,
        hidden_dropout: float = 0.1,
        attention_dropout: float = 0.1,
        init_method: InitMethod | None = None,
        output_layer_init_method: InitMethod | None = None,
        layer_number: int | None = None,
        kv_channels: int | None = None,
        self_attn_mask_type: str = "causal",
        window_size: Window | None = None,
        enc_dec_attn_mask_type: str = "no_mask",
        enc_dec_window_size: Window | None = None,
        tp_group: object = None,
        tp_size: int = 1,
        params_dtype: torch.dtype | None = None,
        get_rng_state_tracker: RngTrackerGetter | None = None,
        fuse_wgrad_accumulation: bool = False,
        seq_length: int | None = None,
        micro_batch_size: int | None = None,
        sequence_parallel: bool = False,
        apply_residual_connection_post_layernorm: bool = False,
        output_layernorm: bool = False,
        parallel_attention_mlp: bool = False,
        layer_type: str = "encoder",
        drop_path_rate: float = 0.0,
        set_parallel_mode: bool = False,
        fuse_qkv_params: bool = False,
        rotary_pos_interleaved: bool = False,
        zero_centered_gamma: bool = False,
        qkv_weight_interleaved: bool = True,
        ub_tp_comm_overlap: bool = False,
        ub_overlap_ag: bool = True,
        ub_overlap_rs: bool = True,
        ub_overlap_rs_dgrad: bool = False,
        ub_bulk_dgrad: bool = True,
        ub_bulk_wgrad: bool = True,
        bias: bool = True,
        activation: str = "gelu",
        activation_params: Mapping[str, float] | None = None,
        normalization: str = "LayerNorm",
        device: Device = None,
        attn_input_format: str = "sbhd",
        name: str | None = None,
        qk_norm_type: str | None = None,
        qk_norm_eps: float = 1e-6,
        qk_norm_before_rope: bool = False,
        softmax_type: str = "vanilla",
        *,
        softcap: float = 0.0,
        backend: str | None = None,
        bottom_right_diagonal: bool | None = None,
        enc_dec_bottom_right_diagonal: bool | None = None,
    ) -> None:
        super().__init__()
        check_option("layer_type", layer_type, ("encoder", "decoder"))
        check_option("attn_input_format", attn_input_format, TENSOR_FORMATS)
        parse_mask_type(self_attn_mask_type, "self_attn_mask_type")
        parse_mask_type(enc_dec_attn_mask_type, "enc_dec_attn_mask_type")
        check_number("hidden_dropout", hidden_dropout, 0, 1)
        check_number("drop_path_rate", drop_path_rate, 0, 1)
        if parallel_attention_mlp and (
            layer_type == "decoder" or output_layernorm or apply_residual_connection_post_layernorm
        ):
            raise ValueError(
                f"parallel_attention_mlp came with {layer_type=}, {output_layernorm=} and "
                f"{apply_residual_connection_post_layernorm=}; expected 'encoder', False and False"
            )
        self._split_between(tp_group, tp_size, sequence_parallel)
        self.name = name
        self.hidden_size = hidden_size
        self.layer_number = layer_number
        self.layer_type = layer_type
        self.attn_input_format = attn_input_format
        self.hidden_dropout = hidden_dropout
        self.drop_path_rate = drop_path_rate
        self.output_layernorm = output_layernorm
        self.parallel_attention_mlp = parallel_attention_mlp
        self.apply_residual_connection_post_layernorm = apply_residual_connection_post_layernorm
        self.self_attn_mask_type = self_attn_mask_type
        self.window_size = window_size
        self.enc_dec_attn_mask_type = enc_dec_attn_mask_type
        self.enc_dec_window_size = enc_dec_window_size

        norm: dict[str, Any] = {
            "zero_centered_gamma": zero_centered_gamma,
            "params_dtype": params_dtype,
            "device": device,
        }
        sublayer: dict[str, Any] = norm | {
            "init_method": init_method,
            "output_layer_init_method": output_layer_init_method,
            "tp_group": tp_group,
            "tp_size": tp_size,
            "sequence_parallel": sequence_parallel,
            "set_parallel_mode": set_parallel_mode,
            "fuse_wgrad_accumulation": fuse_wgrad_accumulation,
            "get_rng_state_tracker": get_rng_state_tracker,
            "bias": bias,
            "normalization": normalization,
            "return_layernorm_output": apply_residual_connection_post_layernorm,
        }
        attention: dict[str, Any] = sublayer | {
            "hidden_size": hidden_size,
            "num_attention_heads": num_attention_heads,
            "num_gqa_groups": num_gqa_groups,
            "kv_channels": kv_channels,
            "attention_dropout": attention_dropout,
            "layernorm_epsilon": layernorm_epsilon,
            "layer_number": layer_number,
            "fuse_qkv_params": fuse_qkv_params,
            "qkv_weight_interleaved": qkv_weight_interleaved,
            "rotary_pos_interleaved": rotary_pos_interleaved,
            "qkv_format": attn_input_format,
            "qk_norm_type": qk_norm_type,
            "qk_norm_eps": qk_norm_eps,
            "qk_norm_before_rope": qk_norm_before_rope,
            "softmax_type": softmax_type,
            "softcap": softcap,
            "backend": backend,
        }
        self.self_attention = MultiheadAttention(
            input_layernorm=not output_layernorm,
            attn_mask_type=self_attn_mask_type,
            window_size=window_size,
            bottom_right_diagonal=bottom_right_diagonal,
            **attention,
        )
        if layer_type == "decoder":
            self.inter_attention = MultiheadAttention(
                attention_type="cross",
                input_layernorm=True,
                attn_mask_type=enc_dec_attn_mask_type,
                window_size=enc_dec_window_size,
                bottom_right_diagonal=enc_dec_bottom_right_diagonal,
                **attention,
            )
        self.layernorm_mlp = LayerNormMLP(
            hidden_size,
            ffn_hidden_size,
            eps=layernorm_epsilon,
            activation=activation,
            activation_params=activation_params,
            **sublayer,
        )
        self.layernorm_mlp._sequence_axis = sequence_axis(attn_input_format)
        if output_layernorm:
            self.layernorm = NORM_MODULES[normalization](hidden_size, eps=layernorm_epsilon, **norm)
            if self.sequence_parallel:
                self.layernorm._see_a_share_in(self, of_tokens=True)

    def forward(
        self,
        hidden_states: torch.Tensor,
        attention_mask: AttentionMask = None,
        self_attn_mask_type: str | None = None,
        window_size: Window | None = None,
        encoder_output: torch.Tensor | None = None,
        enc_dec_attn_mask: AttentionMask = None,
        enc_dec_attn_mask_type: str | None = None,
        enc_dec_window_size: Window | None = None,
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
        enc_dec_bottom_right_diagonal: bool | None = None,
    ) -> torch.Tensor:
        """Returns a tensor shaped like `hidden_states`, in autocast's dtype if that is on.

        The `_q` lengths describe `hidden_states` and the `_kv` ones `encoder_output`. The rotary
        embedding and the bias go to both attentions of a decoder.
        """
        keep_settings(self)
        check_activations("hidden_states", hidden_states, self.attn_input_format, self.hidden_size)
        if encoder_output is not None and self.layer_type != "decoder":
            raise ValueError("encoder_output was given; expected None unless layer_type='decoder'")
        x = hidden_states.to(activation_dtype(hidden_states))
        both_attentions = {
            "is_first_microbatch": is_first_microbatch,
            "checkpoint_core_attention": checkpoint_core_attention,
            "inference_params": inference_params,
            "rotary_pos_emb": rotary_pos_emb,
            "core_attention_bias_type": core_attention_bias_type,
            "core_attention_bias": core_attention_bias,
            "alibi_slopes": alibi_slopes,
            "cu_seqlens_q": cu_seqlens_q,
            "cu_seqlens_q_padded": cu_seqlens_q_padded,
            "max_seqlen_q": max_seqlen_q,
            "pad_between_seqs": pad_between_seqs,
        }

        def path_scale() -> "torch.Tensor | None":  # PyTorch 2.9 cannot trace a union.
            return self._path_scale(x, cu_seqlens_q, cu_seqlens_q_padded)

        x, options = self._enter(self.self_attention, _Sum(x, None))
        attended = self.self_attention(
            x,
            attention_mask=attention_mask,
            attn_mask_type=_given_or(self_attn_mask_type, self.self_attn_mask_type),
            window_size=_given_or(window_size, self.window_size),
            bottom_right_diagonal=bottom_right_diagonal,
            **both_attentions,
            **options,
        )
        if self.parallel_attention_mlp:
            attended, x = attended if options else (attended, x)
            branches = attended + self.layernorm_mlp(x, is_first_microbatch=is_first_microbatch)
            return self._leave(x, branches, {}, path_scale()).total()

        stream = self._leave(x, attended, options, path_scale())
        if self.layer_type == "decoder":
            x, options = self._enter(self.inter_attention, stream)
            attended = self.inter_attention(
                x,
                attention_mask=enc_dec_attn_mask,
                encoder_output=encoder_output,
                attn_mask_type=_given_or(enc_dec_attn_mask_type, self.enc_dec_attn_mask_type),
                window_size=_given_or(enc_dec_window_size, self.enc_dec_window_size),
                cu_seqlens_kv=cu_seqlens_kv,
                cu_seqlens_kv_padded=cu_seqlens_kv_padded,
                max_seqlen_kv=max_seqlen_kv,
                bottom_right_diagonal=enc_dec_bottom_right_diagonal,
                **both_attentions,
                **options,
            )
            stream = self._leave(x, attended, options, None)
        x, options = self._enter(self.layernorm_mlp, stream)
        fed = self.layernorm_mlp(x, is_first_microbatch=is_first_microbatch, **options)
        x = self._leave(x, fed, options, path_scale()).total()
        if self.output_layernorm:
            x = self.layernorm(x)
        return x

    def _enter(self, sublayer: Any, stream: _Sum) -> tuple[torch.Tensor, dict[str, Any]]:
        """A sublayer's input, and the keywords by which kernels here take over parts of its work.

        Its norm does the add before it and returns the sum, and its last bias joins the dropout.
        """
        x = stream.residual
        options: dict[str, Any] = {}
        if not kernels.serve(x) or not is_untouched(sublayer, MultiheadAttention, LayerNormMLP):
            return stream.total(), options
        first = last = sublayer
        if isinstance(sublayer, MultiheadAttention):
            first, last = getattr(sublayer, sublayer._input_name), sublayer.proj
        may_wait = self._drops_alone() and not self.parallel_attention_mlp
        if may_wait and is_untouched(last, Linear, LayerNormMLP) and last.use_bias:
            options["_return_bias"] = True
        if not is_untouched(first, LayerNormLinear, LayerNormMLP):
            return stream.total(), options
        return x, options | {"_branch": stream.branch, "_return_total": True}

    def _leave(
        self, x: torch.Tensor, result: Outputs, options: dict[str, Any], scale: torch.Tensor | None
    ) -> _Sum:
        """A sublayer's result and the residual: its input, or the norm that it returned."""
        branch, *extras = result if isinstance(result, tuple) else (result,)
        bias, extras = (extras[0], extras[1:]) if "_return_bias" in options else (None, extras)
        residual, rate = extras[0] if extras else x, self.hidden_dropout
        if self._drops_alone():
            add = partial(dropout.bias_dropout_add, branch, bias, residual, rate)
            return _Sum(self._drawn_for_own_tokens(add, x.device), None)
        if self.training and rate > 0:
            if self.tp_size == 1 or self.sequence_parallel:
                drop = partial(F.dropout, branch, rate)
            else:
                drop = partial(common_dropout, branch, rate, self._group())
            branch = self._drawn_for_own_tokens(drop, x.device)
        return _Sum(residual, branch if scale is None else (branch * scale).to(branch.dtype))

    def _drops_alone(self) -> bool:
        """Whether there is dropout before the add, with no drop path and no mask to agree on."""
        is_own = self.tp_size == 1 or self.sequence_parallel
        return self.training and self.hidden_dropout > 0 and self.drop_path_rate == 0 and is_own

    def _drawn_for_own_tokens(
        self, draw: Callable[[], torch.Tensor], device: torch.device
    ) -> torch.Tensor:
        """Ranks that hold the same tokens drop the same entries, and other ranks others."""
        share, groups = self._token_share()
        if not groups:
            return draw()
        return with_own_stream(share.cp_rank * share.sp_size + share.sp_rank, device, draw)

    def _token_share(self) -> tuple[TokenShare, list[Group]]:
        """Which of a sequence's tokens this rank holds, and the groups that hold the others."""
        share, groups = TokenShare(), []
        context = getattr(self.self_attention.core_attention, "_context", None)
        if context is not None:
            share, groups = TokenShare(context.size, context.rank), list(context.groups)
        if self.sequence_parallel:
            groups.append(self._group())
            share = share._replace(sp_size=self.tp_size, sp_rank=groups[-1].rank())
        return share, groups

    def _path_scale(
        self,
        x: torch.Tensor,
        cu_seqlens: torch.Tensor | None,
        cu_seqlens_padded: torch.Tensor | None,
    ) -> torch.Tensor | None:
        """A new draw of drop path, broadcastable to x: 0 or 1 / (1 - rate) for each sequence."""
        if not self.training or self.drop_path_rate == 0:
            return None
        # Upstream draws for each entry of the first axis, of which other ranks hold others.
        by_first_axis = _upstream.is_expected
        share, groups = self._token_share()
        if by_first_axis:
            groups = []
        if self.tp_size > 1 and not self.sequence_parallel:
            groups.append(self._group())

        def draw(sequences: int) -> torch.Tensor:
            ones = torch.ones(sequences, 1, device=x.device, dtype=torch.float32)
            scale = F.dropout(ones, self.drop_path_rate)
            for group in groups:  # However the ranks were seeded, a sequence has one fate.
                scale = all_gather(scale, group)[:sequences]
            return scale

        if by_first_axis:
            return draw(x.shape[0]).view(-1, *[1] * (x.ndim - 1))
        if self.attn_input_format == "sbhd":
            return draw(x.shape[1])
        if self.attn_input_format == "bshd":
            return draw(x.shape[0])[:, None]
        places = locate_tokens(x, cu_seqlens, cu_seqlens_padded, share)
        return draw(places.sequences)[places.sequence]
