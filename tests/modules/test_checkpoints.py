"""Parameter names, shapes and order; saving, loading, copying and initialising."""

import contextlib
import copy
import io
import pickle

import pytest
import torch
from layer_harness import SIZES, make_layer

import transformer_engine_rocm.pytorch as te
from transformer_engine_rocm.pytorch.utils import init_method_constant, scaled_init_method_normal

EVERYTHING = {
    "layer_type": "decoder",
    "output_layernorm": True,
    "qk_norm_type": "LayerNorm",
    "softmax_type": "learnable",
    "num_gqa_groups": 2,
}


def listing(module):
    state = module.state_dict()
    return [(key, *(tensor.shape if tensor.numel() else [0])) for key, tensor in state.items()]


def under(prefix, *entries):
    return [(f"{prefix}.{name}", *shape) for name, *shape in (*entries, ("_extra_state", 0))]


def test_keys_with_separate_weights():
    norm = ("layer_norm_weight", 64), ("layer_norm_bias", 64)
    assert listing(make_layer(num_gqa_groups=2)) == [
        *under(
            "self_attention.layernorm_qkv",
            *norm,
            *(("query_weight", 64, 64), ("key_weight", 32, 64), ("value_weight", 32, 64)),
            *(("query_bias", 64), ("key_bias", 32), ("value_bias", 32)),
        ),
        *under("self_attention.core_attention"),
        *under("self_attention.proj", ("weight", 64, 64), ("bias", 64)),
        *under(
            "layernorm_mlp",
            *norm,
            *(("fc1_weight", 48, 64), ("fc1_bias", 48), ("fc2_weight", 64, 48), ("fc2_bias", 64)),
        ),
    ]


def test_keys_of_a_fused_decoder_without_biases():
    layer = make_layer(
        **EVERYTHING | {"qk_norm_type": "RMSNorm"},
        normalization="RMSNorm",
        activation="swiglu",
        kv_channels=8,
        fuse_qkv_params=True,
        bias=False,
    )

    def attention(name, *projections):
        return [
            *under(f"{name}.q_norm", ("weight", 8)),
            *under(f"{name}.k_norm", ("weight", 8)),
            *projections,
            *under(f"{name}.core_attention", ("softmax_offset", 4)),
            *under(f"{name}.proj", ("weight", 64, 32)),
        ]

    norm = ("layer_norm_weight", 64)
    assert listing(layer) == [
        *attention("self_attention", *under("self_attention.qkv", ("weight", 64, 64))),
        *attention(
            "inter_attention",
            *under("inter_attention.layernorm_query", norm, ("weight", 32, 64)),
            *under("inter_attention.key_value", ("weight", 32, 64)),
        ),
        *under("layernorm_mlp", norm, ("fc1_weight", 96, 64), ("fc2_weight", 64, 48)),
        *under("layernorm", ("weight", 64)),
    ]


def test_keys_of_cross_attention_without_a_norm():
    module = te.MultiheadAttention(
        16, 2, attention_type="cross", qk_norm_type="L2Normalization", bias=False
    )
    assert listing(module) == [
        *under("q_norm"),
        *under("k_norm"),
        *under("query_layer", ("weight", 16, 16)),
        *under("key_value", ("key_weight", 16, 16), ("value_weight", 16, 16)),
        *under("core_attention"),
        *under("proj", ("weight", 16, 16)),
    ]


def assert_same_function(first, second):
    x, memory = torch.randn(2, 9, 2, 64)
    assert torch.equal(*(layer.eval()(x, encoder_output=memory) for layer in (first, second)))


class FailsWhenUnpickled:
    def __reduce__(self):
        return pytest.fail, ("_extra_state was unpickled",)


@pytest.mark.parametrize("extra_state", ["ours", "missing", "pickled"])
def test_checkpoint_loads_strictly_with_weights_only(extra_state):
    saved = make_layer(**EVERYTHING)
    state = saved.state_dict()
    for key in [key for key in state if key.endswith("_extra_state")]:
        assert state[key].dtype == torch.uint8
        if extra_state == "missing":
            del state[key]
        elif extra_state == "pickled":
            state[key] = torch.tensor(list(pickle.dumps(FailsWhenUnpickled())), dtype=torch.uint8)
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    loaded = torch.load(file, weights_only=True)

    fresh = te.TransformerLayer(**SIZES, **EVERYTHING, device="cpu")
    fresh.load_state_dict(loaded, strict=True)
    assert loaded.keys() == state.keys()
    assert_same_function(saved, fresh)


def test_missing_weight_is_still_reported():
    layer = make_layer()
    state = layer.state_dict()
    del state["layernorm_mlp.fc1_bias"]
    with pytest.raises(RuntimeError, match=r"layernorm_mlp\.fc1_bias"):
        layer.load_state_dict(state)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_are_equal_and_independent(clone):
    layer = make_layer(
        **EVERYTHING, activation="geglu", output_layer_init_method=scaled_init_method_normal(1, 2)
    )
    twin = clone(layer)
    assert_same_function(layer, twin)
    twin.reset_parameters()
    assert not any(map(torch.equal, layer.parameters(), twin.parameters()))


def assert_freshly_initialized(layer, gamma):
    for name, parameter in layer.named_parameters():
        assert parameter.requires_grad
        if parameter.dim() == 2:
            assert parameter.std().item() == pytest.approx(0.023, rel=0.1), name
        elif name.endswith("weight"):
            assert (parameter == (1 if "_norm.weight" in name else gamma)).all(), name
        else:
            assert not parameter.any(), name


@pytest.mark.parametrize("zero_centered", [False, True])
def test_initial_values_dtype_and_default_device(zero_centered):
    layer = te.TransformerLayer(
        **SIZES, **EVERYTHING, zero_centered_gamma=zero_centered, params_dtype=torch.bfloat16
    )
    assert_freshly_initialized(layer, gamma=0 if zero_centered else 1)
    for name, parameter in layer.named_parameters():
        assert parameter.is_cuda == torch.cuda.is_available()
        assert parameter.dtype == (torch.float32 if "softmax_offset" in name else torch.bfloat16)


@pytest.mark.parametrize("way", ["argument", "context", "to_empty"])
def test_meta_device_defers_allocation(way):
    with torch.device("meta") if way == "context" else contextlib.nullcontext():
        device = None if way == "context" else "meta"
        layer = te.TransformerLayer(**SIZES, **EVERYTHING, device=device)
    layer.reset_parameters(defer_init=True)
    assert all(parameter.is_meta for parameter in layer.parameters())
    if way == "to_empty":
        for parameter in layer.to_empty(device="cpu").parameters():
            parameter.data.fill_(float("nan"))
    layer.reset_parameters()
    assert_freshly_initialized(layer, gamma=1)


def test_init_methods_reach_the_right_weights():
    layer = te.TransformerLayer(
        **SIZES,
        **EVERYTHING,
        init_method=init_method_constant(2.0),
        output_layer_init_method=lambda weight: weight.fill_(3.0),
    )
    for name, parameter in layer.named_parameters():
        if parameter.dim() == 2:
            assert (parameter == (3 if "proj" in name or "fc2" in name else 2)).all(), name


def test_weights_are_drawn_under_the_rng_tracker():
    class Tracker:
        @contextlib.contextmanager
        def fork(self, name):
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(len(name))
                yield

    def weight(name):
        linear = te.Linear(4, 4, get_rng_state_tracker=Tracker, rng_tracker_name=name, device="cpu")
        return linear.weight

    assert torch.equal(weight("a"), weight("a"))
    assert not torch.equal(weight("a"), weight("other"))
