"""TransformerLayer against the plain model: the output and every gradient."""

import pytest
import torch
from layer_harness import Comparison, both_passes, fused_backend, make_layer

import transformer_engine_rocm.pytorch as te


def angles(offset=0, **arguments):
    return te.RotaryPositionEmbedding(16, **arguments)(32, offset).cpu()


def check(device, **arguments):
    backend = fused_backend(device)
    assert Comparison(device=device, backend=backend, **arguments).check() == both_passes(backend)


@pytest.mark.parametrize("weights", ["separate", "fused", "interleaved"])
@pytest.mark.parametrize("groups", [1, 2, 4])
@pytest.mark.parametrize("length", [7, 40], ids=["few tokens", "more tokens than features"])
def test_qkv_weight_layouts(device, weights, groups, length):
    check(
        device,
        layer_type="decoder",
        lengths=(length, length),
        num_gqa_groups=groups,
        fuse_qkv_params=weights != "separate",
        qkv_weight_interleaved=weights != "fused",
    )


@pytest.mark.parametrize(
    "activation",
    [
        *("gelu", "qgelu", "relu", "srelu", "silu"),
        *("geglu", "qgeglu", "reglu", "sreglu", "swiglu", "clamped_swiglu"),
    ],
)
def test_activations(activation):
    check("cpu", activation=activation)


PLACEMENTS = {
    "pre": {},
    "residual after the norm": {"apply_residual_connection_post_layernorm": True},
    "output": {"output_layernorm": True},
    "both": {"output_layernorm": True, "apply_residual_connection_post_layernorm": True},
}


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("layer_type", ["encoder", "decoder"])
@pytest.mark.parametrize("normalization", ["LayerNorm", "RMSNorm"])
@pytest.mark.parametrize("zero_centered", [False, True])
def test_norms(placement, layer_type, normalization, zero_centered):
    check(
        "cpu",
        layer_type=layer_type,
        normalization=normalization,
        zero_centered_gamma=zero_centered,
        layernorm_epsilon=0.01,
        **PLACEMENTS[placement],
    )


@pytest.mark.parametrize("kind", ["RMSNorm", "LayerNorm", "L2Normalization"])
@pytest.mark.parametrize("before_rope", [False, True])
def test_qk_norm(kind, before_rope):
    check(
        "cpu", qk_norm_type=kind, qk_norm_before_rope=before_rope, qk_norm_eps=0.1, angles=angles()
    )


FEATURES = {
    "parallel branches": {"parallel_attention_mlp": True},
    "head size of its own": {"kv_channels": 24, "layer_type": "decoder"},
    "clamp that bites": {
        "activation": "clamped_swiglu",
        "activation_params": {"limit": 0.5, "alpha": 1.1},
    },
    "bidirectional": {"self_attn_mask_type": "no_mask"},
    "windows": {"layer_type": "decoder", "window_size": (3, 0), "enc_dec_window_size": (2, 5)},
    "top-left cross window": {
        "layer_type": "decoder",
        "enc_dec_window_size": (2, 5),
        "enc_dec_bottom_right_diagonal": False,
    },
    "off-by-one sink": {"softmax_type": "off-by-one"},
    "learnable sink": {"softmax_type": "learnable", "layer_type": "decoder"},
    "softcap": {"softcap": 1.5, "layer_type": "decoder"},
    "bias": {"score_bias": torch.linspace(0, 500, 4 * 19 * 19).sin().view(4, 19, 19)},
    "alibi": {"slopes": torch.tensor([0.5, 0.1, 0.02, 0.0]), "layer_type": "decoder"},
    "partial rope": {"angles": angles(rotary_percent=0.5)},
    "interleaved rope": {"angles": angles(interleaved=True), "rotary_pos_interleaved": True},
    "rope pair": {"angles": (angles(offset=5), angles())},
}


@pytest.mark.parametrize("feature", FEATURES)
def test_features(device, feature):
    check(device, **FEATURES[feature])


@pytest.mark.parametrize(
    ("tensor_format", "gap"), [("sbhd", 0), ("bshd", 0), ("thd", 0), ("thd", 20)]
)
def test_ragged_batches(device, tensor_format, gap):
    """With a gap, the padded lengths exceed the table of angles, which the real ones fit."""
    check(
        device,
        layer_type="decoder",
        attn_input_format=tensor_format,
        self_attn_mask_type="padding_causal",
        enc_dec_attn_mask_type="padding",
        lengths=(5, 21, 1),
        memory_lengths=(30, 2, 9),
        gap=gap,
        num_gqa_groups=2,
        fuse_qkv_params=True,
        angles=angles(),
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("autocast", [False, True], ids=["16-bit weights", "autocast"])
def test_llama_block_in_16_bits(device, dtype, autocast):
    check(
        device,
        dtype=dtype,
        autocast=autocast,
        normalization="RMSNorm",
        activation="swiglu",
        bias=False,
        num_gqa_groups=2,
        angles=angles(),
    )


def test_forward_arguments_override_the_constructor():
    wanted = {
        "self_attn_mask_type": "no_mask",
        "window_size": (2, 3),
        "enc_dec_attn_mask_type": "causal_bottom_right",
        "enc_dec_window_size": (6, 0),
    }
    comparison = Comparison(layer_type="decoder", **wanted)
    comparison.layer = make_layer(layer_type="decoder")
    comparison.check(**wanted)


@pytest.mark.parametrize("backend", [None, "flash", "unfused"])
def test_padded_decoder_reads_a_whole_encoder_output(backend):
    layer = te.TransformerLayer(
        16,
        32,
        2,
        layer_type="decoder",
        self_attn_mask_type="padding_causal",
        device="cpu",
        backend=backend,
    ).eval()
    x, memory = torch.randn(9, 2, 16), torch.randn(5, 2, 16)
    out = layer(x, encoder_output=memory, cu_seqlens_q=torch.tensor([0, 4, 13], dtype=torch.int32))
    alone = layer(
        x[:4, :1],
        encoder_output=memory[:, :1],
        cu_seqlens_q=torch.tensor([0, 4], dtype=torch.int32),
    )
    torch.testing.assert_close(out[:4, :1], alone)
