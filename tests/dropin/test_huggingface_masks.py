"""Chunks and blocks of image tokens reach the kernels as lengths or as a BlockMask."""

import pytest
import torch
import torch.nn.functional as F
from small_models import (
    assert_same_generation,
    assert_same_training_step,
    batch,
    compile_and_note_shapes,
    flattened,
    fused,
    models,
    transformers,
)
from torch.nn.attention.flex_attention import BlockMask, create_block_mask
from torch.utils._python_dispatch import TorchDispatchMode

from transformer_engine_rocm.huggingface import _attention
from transformer_engine_rocm.huggingface._mask import make_mask
from transformer_engine_rocm.huggingface._pattern import Pattern

masks = transformers.masking_utils
PATTERNS = ["chunks", "pictures", "pictures-in-window", "pictures-or-window", "scattered", "mixed"]


def mask_function(name, length, device="cpu"):
    """For a batch of two, and long enough for hidden, partial and full tiles."""
    at = torch.arange(length, device=device) + torch.tensor([[0], [77]], device=device)
    is_picture = at // 300 % 2 == 1
    pictures = masks.blockwise_overlay(torch.where(is_picture, at // 300, -1))
    causal, window = masks.causal_mask_function, masks.sliding_window_overlay(270)
    return {
        "chunks": masks.chunked_causal_mask_function(300, torch.tensor([0, 140], device=device)),
        "pictures": masks.or_masks(causal, pictures),
        "pictures-in-window": masks.and_masks(masks.or_masks(causal, pictures), window),
        "pictures-or-window": masks.or_masks(masks.and_masks(window, causal), pictures),
        "scattered": masks.or_masks(causal, masks.blockwise_overlay(is_picture.long() - 1)),
        "mixed": masks.packed_sequence_mask_function(is_picture.long()),
    }[name]


@pytest.mark.parametrize(
    ("queries", "first_key", "padding"),
    [
        (1000, 0, None),
        (1000, 0, (0, 140)),
        (1000, 0, (200, 400)),
        (290, 50, (0, 140)),
        (1, 50, None),
    ],
)
@pytest.mark.parametrize("name", PATTERNS)
def test_a_pattern_shows_what_transformers_shows(name, queries, first_key, padding, device):
    keys, is_token = 1000 - first_key, torch.ones(2, 1000, dtype=torch.bool, device=device)
    if padding:
        is_token[1, slice(*padding)] = False
    function = mask_function(name, 1000, device)
    sizes = (2, queries, keys, 1000 - queries, first_key, function, is_token)
    mask = make_mask(*sizes, device=device)
    expected = masks.eager_mask(*sizes, device=device)
    assert torch.equal(mask + 0, expected)  # What a model gets that reads the mask itself

    q, k, v = (torch.randn(2, 1, rows, 16, device=device) for rows in (queries, keys, keys))
    is_lengths = name == "chunks" and queries == keys and padding != (200, 400)
    with fused(padding_masks=queries == 1, block_masks=queries > 1 and not is_lengths):
        out, _ = _attention.attention_forward(torch.nn.Module(), q, k, v, mask)
    wanted = F.scaled_dot_product_attention(q, k, v, expected).transpose(1, 2)
    real = is_token[:, -queries:]
    torch.testing.assert_close(out[real], wanted[real], atol=1e-4, rtol=1e-4)


def layout_with_bias(name, length):
    mask = make_mask(2, length, length, mask_function=mask_function(name, length))
    return mask.layout_on(torch.device("cpu"), has_bias=True).arguments["attention_mask"]


@pytest.mark.parametrize("name", PATTERNS)
def test_tiles_are_classified_as_flex_attention_would(name):
    ours = layout_with_bias(name, 1000)
    exact = create_block_mask(mask_function(name, 1000), 2, None, 1000, 1000, "cpu")
    assert torch.equal(ours.to_dense(), exact.to_dense())
    assert (ours.full_kv_num_blocks <= exact.full_kv_num_blocks).all()
    assert ours.full_kv_num_blocks.sum() >= 0.8 * exact.full_kv_num_blocks.sum() > 0


def test_a_long_mask_takes_little_memory():
    sizes = []

    class NoteSizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes.append(result.numel() if torch.is_tensor(result) else 0)
            return result

    with NoteSizes():
        assert isinstance(layout_with_bias("pictures-in-window", 2**15), BlockMask)
    assert max(sizes) < 8 * 2**15


def test_layers_share_a_prepared_mask_in_inference_mode(monkeypatch):
    with torch.inference_mode():
        mask = make_mask(2, 400, 400, mask_function=mask_function("pictures", 400))
        q = torch.randn(2, 1, 400, 16)
        expected = F.scaled_dot_product_attention(q, q, q, mask + 0).transpose(1, 2)
        calls, shows = [], Pattern.shows
        monkeypatch.setattr(Pattern, "shows", lambda *args: calls.append(0) or shows(*args))
        for is_first in (True, False):
            calls.clear()
            out, _ = _attention.attention_forward(torch.nn.Module(), q, q, q, mask)
            torch.testing.assert_close(out, expected, atol=1e-4, rtol=1e-4)
            assert bool(calls) == is_first


def with_pictures(inputs, starts):
    """Puts one picture of four tokens at each (row, column)."""
    ids = inputs["input_ids"].clamp_max(62)
    for row, column in starts:
        ids[row, column : column + 4] = 63
    inputs = inputs | {"input_ids": ids, "token_type_ids": (ids == 63).long()}
    pixels = torch.randn(len(starts), 3, 16, 16, device=ids.device)
    return inputs | {"pixel_values": pixels} if starts else inputs


@pytest.mark.parametrize("starts", [[], [(0, 4), (1, 0), (1, 7)]])
@pytest.mark.parametrize("padding", ["none", "left", "right"])
def test_pictures_in_text(padding, starts, device):
    inputs = with_pictures(batch(padding, device), starts)
    with fused(block_masks=2 if starts else 0):
        assert_same_training_step(*models("gemma3", device), inputs, inputs.get("attention_mask"))


@pytest.mark.parametrize("use_cache", [False, True])
def test_pictures_in_packed_documents(use_cache, device):
    eager, ours = models("gemma3", device)
    inputs = with_pictures(flattened(device, (9, 8))[1], [(0, 1), (0, 12)])
    with fused(block_masks=2):
        logits = ours(**inputs, use_cache=use_cache).logits
    for n, rows in enumerate((slice(0, 9), slice(9, 17))):
        text = {name: inputs[name][:, rows] for name in ("input_ids", "token_type_ids")}
        alone = eager(**text, pixel_values=inputs["pixel_values"][n, None]).logits
        torch.testing.assert_close(logits[:, rows], alone, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("padding", ["none", "both", "holes"])
def test_chunks(padding, device):
    inputs = batch(padding, device)
    if padding == "holes":
        inputs["attention_mask"][1, 1] = 0  # Within a chunk, which lengths cannot say.
    with fused(block_masks=padding == "holes"):  # Both layers get the same one.
        rows = inputs.get("attention_mask")
        assert_same_training_step(*models("llama4_text", device), inputs, rows)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", ["gemma3", "llama4_text"])
def test_generate(kind, cache, device):
    inputs, block_masks = batch("left", device), 0
    if kind == "gemma3":
        inputs, block_masks = with_pictures(inputs, [(0, 4)]), 2
    with fused(padding_masks=True, block_masks=block_masks):
        assert_same_generation(*models(kind, device), inputs, cache_implementation=cache)


@pytest.mark.parametrize(
    ("kind", "fullgraph"),
    [("gemma3", False), ("llama4_text", True), ("mistral", True), ("modernbert", True)],
)
def test_torch_compile(kind, fullgraph, device):
    torch.compiler.reset()
    eager, ours = models(kind, device)
    inputs = batch("left", device)
    if kind == "gemma3":
        inputs = with_pictures(inputs, [(0, 4)])
    shapes = compile_and_note_shapes(ours, fullgraph)
    assert_same_training_step(eager, ours, inputs, inputs["attention_mask"])
    assert shapes
    assert (3, 1, 12, 12) not in shapes
