"""Our checkpoints load only into the layout that they were saved in; other people's into any."""

import io

import pytest
import torch
import torch.distributed.checkpoint as dcp

import transformer_engine_rocm.pytorch as te

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def make(**options):
    sizes = {"hidden_size": 16, "ffn_hidden_size": 8, "num_attention_heads": 4}
    return te.TransformerLayer(**sizes | {"fuse_qkv_params": True} | options, device="cpu")


def through_a_file(state, model, _):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    loaded = torch.load(file, weights_only=True)
    assert {type(each) for each in loaded.values()} == {torch.Tensor}
    model.load_state_dict(loaded, strict=False)


def through_bare_tensors(state, model, _):
    model.load_state_dict({key: torch.tensor(each.double().numpy()) for key, each in state.items()})


def through_a_distributed_checkpoint(state, model, folder):
    dcp.save(state, checkpoint_id=folder)
    dcp.load(model.state_dict(), checkpoint_id=folder)


def through_an_asynchronous_save(state, model, folder):
    dcp.async_save(state, storage_writer=dcp.FileSystemWriter(folder)).result()
    dcp.load(model.state_dict(), checkpoint_id=folder)


def through_safetensors(state, model, folder):
    pytest.importorskip("safetensors")
    dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter(str(folder)))
    dcp.load(model.state_dict(), storage_reader=dcp.HuggingFaceStorageReader(str(folder)))


WAYS = [
    through_a_file,
    through_bare_tensors,
    through_a_distributed_checkpoint,
    through_an_asynchronous_save,
    through_safetensors,
]


def assert_same_weights(first, second):
    torch.testing.assert_close(*(list(m.parameters()) for m in (first, second)), atol=0, rtol=0)


@pytest.mark.parametrize("load", WAYS)
@pytest.mark.parametrize(
    ("named", "options"),
    [
        ("qkv_weight_interleaved", {"qkv_weight_interleaved": False}),
        ("zero_centered_gamma", {"zero_centered_gamma": True}),
        ("rotary_pos_interleaved", {"rotary_pos_interleaved": True}),
        ("kv_channels", {"num_attention_heads": 2}),
    ],
)
def test_only_the_saved_layout_loads(tmp_path, load, named, options):
    for number, (saved, loading) in enumerate([(options, {}), ({}, options)]):
        with pytest.raises((RuntimeError, dcp.CheckpointException), match=f"saved with {named}="):
            load(make(**saved).state_dict(), make(**loading), tmp_path / str(number))
    saved, loaded = make(**options), make(**options)
    load(saved.state_dict(), loaded, tmp_path / "same")
    assert_same_weights(saved, loaded)


@pytest.mark.parametrize(
    ("build", "option"),
    [
        (lambda **given: te.RMSNorm(8, **given), "zero_centered_gamma"),
        (lambda **given: te.LayerNormLinear(8, 8, **given), "zero_centered_gamma"),
        (lambda **given: te.LayerNormMLP(8, 8, **given), "zero_centered_gamma"),
        (
            lambda **given: te.MultiheadAttention(
                8, 2, attention_type="cross", fuse_qkv_params=True, **given
            ),
            "qkv_weight_interleaved",
        ),
    ],
)
def test_each_module_records_its_own_layout(build, option):
    with pytest.raises(RuntimeError, match=f"{option}=True; expected False"):
        build(**{option: False}).load_state_dict(build(**{option: True}).state_dict())


@pytest.mark.parametrize("options", [{"num_gqa_groups": 1}, {"fuse_qkv_params": False}])
def test_interleaving_that_moves_no_row_is_the_same_layout(options):
    saved, loaded = (make(**options, qkv_weight_interleaved=each).eval() for each in (True, False))
    loaded.load_state_dict(saved.state_dict())
    x = torch.randn(3, 2, 16)
    torch.testing.assert_close(loaded(x), saved(x))


def with_extra_state(model, size):
    """Its state as Transformer Engine has it: with FP8 scales of that size, or none."""
    return {
        key: torch.ones(size, dtype=torch.uint8) if key.endswith("_extra_state") else each
        for key, each in model.state_dict().items()
    }


@pytest.mark.parametrize("load", [through_a_file, through_a_distributed_checkpoint])
@pytest.mark.parametrize("size", [0, 2000])
def test_a_checkpoint_without_a_record_loads_into_any_layout(tmp_path, load, size):
    saved, loaded = make(), make(qkv_weight_interleaved=False)
    load(with_extra_state(saved, size), loaded, tmp_path)
    assert_same_weights(saved, loaded)


def test_transformer_engine_finds_nothing_to_unpickle(tmp_path):
    saved, loaded = make(), make()
    records = [each for key, each in saved.state_dict().items() if key.endswith("_extra_state")]
    assert {(each.numel(), each.dtype) for each in records} == {(0, torch.uint8)}
    dcp.save(saved.state_dict(), checkpoint_id=tmp_path)
    dcp.load(with_extra_state(loaded, 0), checkpoint_id=tmp_path)
    assert_same_weights(saved, loaded)
