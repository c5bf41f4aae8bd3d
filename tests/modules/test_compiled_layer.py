"""torch.compile(fullgraph=True, dynamic=True) through TransformerLayer, forward and backward."""

import pytest
import torch
from layer_harness import (
    Batch,
    Comparison,
    backends_of,
    both_passes,
    fused_backend,
    make_layer,
    output_and_gradients,
)
from torch.testing import assert_close

import transformer_engine_rocm.pytorch as te

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script_method` is deprecated")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def check_one_graph_serves_two_shapes(compiler, device, **arguments):
    backend, rope = fused_backend(device), te.RotaryPositionEmbedding(16, 0.75).cpu()
    first, second = (
        Comparison(
            device=device,
            backend=backend,
            lengths=[length] * batch,
            memory_lengths=[length + 2] * batch,
            angles=rope(length + 4),
            **arguments,
        )
        for length, batch in [(9, 3), (35, 5)]
    )
    second.layer = first.layer
    compiled = torch.compile(first.layer, backend=compiler, fullgraph=True, dynamic=True)
    assert first.check(compiled) == both_passes(backend)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert second.check(compiled) == both_passes(backend)


def test_interleaved_gqa_under_autocast_with_inductor(device):
    check_one_graph_serves_two_shapes(
        "inductor",
        device,
        num_gqa_groups=2,
        fuse_qkv_params=True,
        normalization="RMSNorm",
        activation="swiglu",
        bias=False,
        dtype=torch.bfloat16,
        autocast=True,
    )


def test_packed_decoder():
    check_one_graph_serves_two_shapes(
        "aot_eager",
        "cpu",
        layer_type="decoder",
        attn_input_format="thd",
        self_attn_mask_type="padding_causal",
        enc_dec_attn_mask_type="padding",
        gap=2,
        fuse_qkv_params=True,
        softmax_type="learnable",
        softcap=5.0,
        window_size=(6, 0),
    )


def test_padded_encoder_draws_the_dropout_that_eager_draws():
    layer = make_layer(
        hidden_dropout=0.2,
        attention_dropout=0.3,
        drop_path_rate=0.2,
        self_attn_mask_type="padding",
        output_layernorm=True,
        zero_centered_gamma=True,
        qk_norm_type="L2Normalization",
        activation="clamped_swiglu",
    )
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    batch = Batch((21, 4, 9), "sbhd")
    x, mask = batch.random(64, torch.float32).requires_grad_(), batch.padding_mask("cpu")
    with te.record_attention() as calls:
        results = output_and_gradients(compiled, layer, x, attention_mask=mask)
    assert backends_of(calls) == both_passes("ck-v2")
    eager = output_and_gradients(layer, layer, x, attention_mask=mask)
    assert_close(results, eager, atol=1e-4, rtol=1e-4)
    assert not torch.equal(results[0], compiled(x, attention_mask=mask))
