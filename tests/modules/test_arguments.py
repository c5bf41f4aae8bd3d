"""The order of the arguments, and what bad ones raise."""

import inspect
from types import SimpleNamespace

import pytest
import torch
from layer_harness import make_layer, offsets

import transformer_engine_rocm
import transformer_engine_rocm.pytorch as te
from transformer_engine_rocm.pytorch.attention.rope import apply_rotary_pos_emb

FORWARD_TAIL = """is_first_microbatch checkpoint_core_attention inference_params rotary_pos_emb
    core_attention_bias_type core_attention_bias alibi_slopes cu_seqlens_q cu_seqlens_kv
    cu_seqlens_q_padded cu_seqlens_kv_padded max_seqlen_q max_seqlen_kv fast_zero_fill
    pad_between_seqs"""
POSITIONAL = {
    te.MultiheadAttention: """hidden_size num_attention_heads kv_channels attention_dropout
        layernorm_epsilon init_method output_layer_init_method layer_number attn_mask_type
        window_size tp_group tp_size num_gqa_groups fuse_wgrad_accumulation get_rng_state_tracker
        sequence_parallel params_dtype return_bias return_layernorm_output input_layernorm
        attention_type set_parallel_mode fuse_qkv_params zero_centered_gamma qkv_weight_interleaved
        rotary_pos_interleaved ub_overlap_ag ub_overlap_rs ub_overlap_rs_dgrad ub_bulk_dgrad
        ub_bulk_wgrad bias normalization device qkv_format name qk_norm_type qk_norm_eps
        qk_norm_before_rope seq_length micro_batch_size softmax_type""",
    te.MultiheadAttention.forward: f"""self hidden_states attention_mask encoder_output
        attn_mask_type window_size {FORWARD_TAIL}""",
    te.TransformerLayer: """hidden_size ffn_hidden_size num_attention_heads num_gqa_groups
        layernorm_epsilon hidden_dropout attention_dropout init_method output_layer_init_method
        layer_number kv_channels self_attn_mask_type window_size enc_dec_attn_mask_type
        enc_dec_window_size tp_group tp_size params_dtype get_rng_state_tracker
        fuse_wgrad_accumulation seq_length micro_batch_size sequence_parallel
        apply_residual_connection_post_layernorm output_layernorm parallel_attention_mlp layer_type
        drop_path_rate set_parallel_mode fuse_qkv_params rotary_pos_interleaved zero_centered_gamma
        qkv_weight_interleaved ub_tp_comm_overlap ub_overlap_ag ub_overlap_rs ub_overlap_rs_dgrad
        ub_bulk_dgrad ub_bulk_wgrad bias activation activation_params normalization device
        attn_input_format name qk_norm_type qk_norm_eps qk_norm_before_rope softmax_type""",
    te.TransformerLayer.forward: f"""self hidden_states attention_mask self_attn_mask_type
        window_size encoder_output enc_dec_attn_mask enc_dec_attn_mask_type enc_dec_window_size
        {FORWARD_TAIL}""",
}


@pytest.mark.parametrize("function", POSITIONAL, ids=lambda function: function.__qualname__)
def test_positional_arguments_are_transformer_engines(function):
    parameters = inspect.signature(function).parameters.values()
    positional = [each.name for each in parameters if each.kind != each.KEYWORD_ONLY]
    assert positional == POSITIONAL[function].split()


def starts_with(name):
    """Errors from either attention use its name for the mask type."""
    return "^attn_mask_type " if name.endswith("attn_mask_type") else f"^{name} "


def test_import_paths():
    from transformer_engine_rocm.pytorch.attention import MultiheadAttention

    assert transformer_engine_rocm.MultiheadAttention is MultiheadAttention
    assert transformer_engine_rocm.TransformerLayer is te.TransformerLayer


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("hidden_size", 64.0, TypeError),
        ("hidden_size", 2, ValueError),
        ("ffn_hidden_size", 0, ValueError),
        ("num_attention_heads", -1, ValueError),
        ("num_gqa_groups", 3, ValueError),
        ("kv_channels", (8, 8), TypeError),
        ("layer_number", 0, ValueError),
        ("layernorm_epsilon", -1.0, ValueError),
        ("hidden_dropout", 1.5, ValueError),
        ("attention_dropout", float("nan"), ValueError),
        ("drop_path_rate", "0.1", TypeError),
        ("init_method", "xavier", TypeError),
        ("output_layer_init_method", 0.02, TypeError),
        ("params_dtype", torch.int8, TypeError),
        ("device", "gpu", ValueError),
        ("layer_type", "both", ValueError),
        ("self_attn_mask_type", "casual", ValueError),
        ("enc_dec_attn_mask_type", "none", ValueError),
        ("activation", "tanh", ValueError),
        ("activation_params", {"limit": 1.0}, ValueError),
        ("normalization", "BatchNorm", ValueError),
        ("attn_input_format", "bhsd", ValueError),
        ("qk_norm_type", "L1", ValueError),
        ("softmax_type", "sink", ValueError),
        ("softcap", -1.0, ValueError),
        ("backend", "cudnn", ValueError),
        ("tp_size", 0, ValueError),
        ("tp_group", SimpleNamespace(size=lambda: 2), TypeError),
        ("fuse_wgrad_accumulation", True, ValueError),
    ],
)
def test_bad_constructor_argument_is_named(name, value, error):
    with pytest.raises(error, match=f"^{name} "):
        make_layer(**{"layer_type": "decoder", name: value})


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("hidden_states", torch.zeros(5, 64), ValueError),
        ("hidden_states", torch.zeros(5, 2, 32), ValueError),
        ("hidden_states", torch.zeros(5, 2, 64, dtype=torch.long), TypeError),
        ("encoder_output", None, TypeError),
        ("encoder_output", torch.zeros(5, 3, 64), ValueError),
        ("self_attn_mask_type", "", ValueError),
        ("rotary_pos_emb", torch.zeros(4, 1, 1, 16), ValueError),
        ("rotary_pos_emb", torch.zeros(5, 1, 1, 32), ValueError),
        ("rotary_pos_emb", torch.zeros(5, 16), ValueError),
        ("rotary_pos_emb", (torch.zeros(5, 1, 1, 16),) * 3, ValueError),
        ("inference_params", object(), TypeError),
    ],
)
def test_bad_forward_argument_is_named(name, value, error):
    good = {"hidden_states": torch.zeros(5, 2, 64), "encoder_output": torch.zeros(5, 2, 64)}
    with pytest.raises(error, match=starts_with(name)):
        make_layer(layer_type="decoder")(**good | {name: value})


T, FREQS = torch.zeros(4, 2, 8), torch.zeros(4, 1, 1, 8)
OTHER_MISTAKES = {
    "parallel_attention_mlp": lambda: make_layer(
        parallel_attention_mlp=True, output_layernorm=True
    ),
    "encoder_output": lambda: make_layer()(torch.zeros(5, 2, 64), encoder_output=T),
    "None in self-attention": lambda: te.MultiheadAttention(8, 2)(T, encoder_output=T),
    "parameters_split": lambda: te.Linear(4, 5, parameters_split=("a", "b")),
    "normalized_shape": lambda: te.LayerNorm(4, hidden_size=4),
    "inp has shape": lambda: te.Linear(4, 5)(T),
    "reset_parameters": lambda: te.Linear(8, 5, device="meta")(T),
    "cu_seqlens": lambda: apply_rotary_pos_emb(T, FREQS, "thd"),
    "start_positions": lambda: apply_rotary_pos_emb(
        T, FREQS, "thd", torch.tensor([0, 0]), cu_seqlens=offsets([4])
    ),
}


@pytest.mark.parametrize("named", OTHER_MISTAKES)
def test_other_mistakes_are_named(named):
    with pytest.raises(ValueError, match=named):
        OTHER_MISTAKES[named]()


def test_input_of_another_dtype_needs_autocast():
    with pytest.raises(TypeError, match=r"bfloat16; expected torch\.float32.*autocast"):
        make_layer()(torch.zeros(5, 2, 64, dtype=torch.bfloat16))


def test_parallel_groups_may_be_none_but_not_anything_else():
    layer, group = make_layer(), SimpleNamespace(size=lambda: 2)
    layer.set_tensor_parallel_group(None)
    layer.set_context_parallel_group(None, None, None)
    with pytest.raises(TypeError, match="tp_group"):
        layer.set_tensor_parallel_group(group)
    with pytest.raises(TypeError, match="cp_group"):
        layer.set_context_parallel_group(group, [0, 1], None)


def test_speed_options_change_nothing():
    tuned = make_layer(
        ub_tp_comm_overlap=True, set_parallel_mode=True, seq_length=3, micro_batch_size=9
    )
    x = torch.randn(5, 2, 64)
    assert torch.equal(tuned(x, is_first_microbatch=True, fast_zero_fill=False), make_layer()(x))
