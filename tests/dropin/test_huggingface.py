"""Transformers' models give eager attention's results on a fused backend, with no dense mask."""

import contextlib
import functools

import pytest
import torch
import torch.nn.functional as F
from judge import FUSED
from small_models import (
    DECODER,
    DECODERS,
    PADDINGS,
    POSITIONS,
    SMALL,
    VISION,
    assert_as_if_alone,
    assert_same_generation,
    assert_same_training_step,
    batch,
    compile_and_note_shapes,
    flattened,
    fused,
    models,
    transformers,
)

import transformer_engine_rocm.pytorch as te
from transformer_engine_rocm.huggingface import NAME, PASSED_THROUGH, _attention


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("kind", [*DECODERS, "bert", "modernbert"])
def test_logits_and_gradients(kind, padding, device):
    inputs = batch(padding, device)
    rows = inputs.get("attention_mask")
    if kind == "bert":
        rows = None
    elif kind == "llama" and rows is not None:
        rows = rows.cumsum(1)  # Padding that has keys to see matches too.
    with fused(padding_masks=padding == "holes") as calls:
        assert_same_training_step(*models(kind, device), inputs, rows)
    assert [call.direction for call in calls] == ["forward"] * 2 + ["backward"] * 2


@pytest.mark.parametrize("kind", DECODERS)
def test_packed_by_positions(kind, device):
    eager, ours = models(kind, device)
    inputs = batch("none", device) | {"use_cache": False}
    inputs["position_ids"] = torch.tensor(POSITIONS, device=device)
    with fused():
        assert_same_training_step(eager, ours, inputs)


@pytest.mark.parametrize("has_lengths", [False, True])
@pytest.mark.parametrize(
    "kind", [*DECODERS, "bert", "modernbert", "llama4_text", "doge", "deepseek_v32", "bloom"]
)
def test_packed_by_the_flattening_collator(kind, has_lengths, device):
    eager, ours = models(kind, device)
    texts, inputs = flattened(device, return_flash_attn_kwargs=has_lengths)
    with contextlib.nullcontext() if kind == "bloom" else fused(dense=kind[0] == "d"):
        assert_as_if_alone(ours(**inputs).logits, eager, texts)


def test_packed_by_sequence_indices(device):
    eager, ours = models("bloom", device)
    texts, inputs = flattened(device, return_position_ids=False, return_seq_idx=True)
    assert_as_if_alone(ours(**inputs).logits, eager, texts)


@pytest.mark.parametrize("kind", ["mistral", "llama4_text"])
def test_packed_and_padded(kind, device):
    eager, ours = models(kind, device)
    texts, inputs = flattened(device)
    inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    sides = (2, 3), (5, 0)
    rows = {n: torch.cat([F.pad(x, side) for side in sides]) for n, x in inputs.items()}
    with fused():
        logits = ours(**rows).logits[rows["attention_mask"].bool()]
    assert_as_if_alone(logits[None], eager, texts * 2)


def test_packed_under_a_mask_of_the_users_own_or_with_a_static_cache(device):
    eager, ours = models("llama", device)
    texts, inputs = flattened(device, return_flash_attn_kwargs=True)
    causal = torch.ones(1, 1, 17, 17, dtype=torch.bool, device=device).tril()
    for more in ({"attention_mask": causal}, {"cache": transformers.StaticCache(ours.config, 20)}):
        assert_as_if_alone(ours(**inputs, **more).logits, eager, texts)


def test_positions_that_are_no_packing(device):
    eager, ours = models("llama", device)
    ids = batch("none", device)["input_ids"]
    skipping = torch.arange(12, device=device)[None] * 3
    assert_same_training_step(eager, ours, {"input_ids": ids, "position_ids": skipping})
    tree = {"position_ids": skipping % 5, "attention_mask": torch.zeros(3, 1, 12, 12).to(device)}
    assert_same_training_step(eager, ours, {"input_ids": ids} | tree)


def test_packed_with_a_position_bias(device):
    eager, ours = models("inkling_text", device)
    _, inputs = flattened(device, return_flash_attn_kwargs=True)
    with fused(dense=True):
        assert_same_training_step(eager, ours, inputs | {"use_cache": False})


@pytest.mark.parametrize("kind", ["llama", "deepseek_v32"])
def test_recomputation_keeps_documents_apart(kind, device):
    _, model = models(kind, device)
    _, inputs = flattened(device)
    gradients = []
    for switch in (model.activation_checkpointing_disable, model.activation_checkpointing_enable):
        switch()
        loss = model.train()(**inputs).logits.square().mean()
        gradients.append(torch.autograd.grad(loss, model.get_input_embeddings().weight))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("sizes", [(4, 1), (6, 9)])  # A picture has five rows too.
def test_the_texts_lengths_never_cut_a_picture(sizes, device):
    config = transformers.LlavaConfig(
        text_config=DECODER | {"model_type": "llama"},
        vision_config=VISION | {"model_type": "clip_vision_model"},
        image_token_index=63,
    )
    model = transformers.LlavaForConditionalGeneration(config).to(device).eval()
    _, inputs = flattened(device, sizes, return_flash_attn_kwargs=True)
    inputs["input_ids"][0, :4] = 63
    inputs["pixel_values"] = torch.randn(1, 3, 16, 16, device=device)
    expected = model(**inputs, use_cache=False).logits
    model.set_attn_implementation(NAME)
    with fused():
        torch.testing.assert_close(model(**inputs).logits, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("rows", [5, 17])
def test_every_document_sees_the_whole_of_an_encoders_states(rows, device):
    eager, ours = models("gpt2", device)
    texts, inputs = flattened(device, return_flash_attn_kwargs=True)
    states = {"encoder_hidden_states": torch.randn(1, rows, 32, device=device)}
    for more in ({}, {"encoder_attention_mask": torch.ones(1, rows, device=device)}):
        assert_as_if_alone(ours(**inputs, **states, **more).logits, eager, texts, **states)


@pytest.mark.parametrize("kind", ["t5", "deberta", "minimax", "git", "llama"])
def test_documents_that_would_mix_are_refused(kind):
    _, model = models(kind, "cpu")
    texts, inputs = flattened("cpu")
    if kind == "git":
        inputs["pixel_values"] = torch.randn(1, 3, 16, 16)
    elif kind == "llama":
        inputs["cache"] = model(texts[0]).cache
    with pytest.raises(ValueError, match="already holds" if kind == "llama" else "Pad the batch"):
        model(**inputs)


def test_other_implementations_run_as_before():
    eager, _ = models("llama", "cpu")
    _, inputs = flattened("cpu")
    whole = inputs | {"attention_mask": torch.ones_like(inputs["input_ids"])}
    assert torch.equal(eager(**inputs).logits, eager(**whole).logits)


@pytest.mark.parametrize("has_lengths", [False, True])
def test_packed_under_torch_compile(has_lengths, device):
    torch.compiler.reset()
    eager, ours = models("llama", device)
    texts, inputs = flattened(device, return_flash_attn_kwargs=has_lengths)
    ours.compile(fullgraph=True, backend="eager")
    assert_as_if_alone(ours(**inputs).logits, eager, texts)
    if device == "cpu" and not has_lengths:
        with pytest.raises(RuntimeError, match="Pass cu_seq_lens_q"):
            ours(**inputs, attention_mask=torch.ones_like(inputs["input_ids"]))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", ["ones", "left"])
@pytest.mark.parametrize("kind", DECODERS)
def test_generate(kind, padding, cache, device):
    with fused(padding_masks=padding == "left" or cache == "static"):
        inputs = batch(padding, device)
        assert_same_generation(*models(kind, device), inputs, cache_implementation=cache)


@pytest.mark.parametrize("padding", ["left", "right", "holes"])
@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_a_prompt_in_two_pieces(kind, padding, device):
    eager, ours = models(kind, device)
    ids, mask = batch(padding, device).values()
    with fused(padding_masks=True):
        first = ours(ids[:, :7], mask[:, :7], use_cache=True)
        second = ours(ids[:, 7:], mask, cache=first.cache)
    actual, expected = torch.cat((first.logits, second.logits), 1), eager(ids, mask).logits
    torch.testing.assert_close(actual[mask.bool()], expected[mask.bool()], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("padding", ["left", "right"])
def test_cross_attention_and_a_position_bias(padding, device):
    eager, ours = models("t5", device)
    inputs = batch(padding, device)
    with fused(dense=True):
        decoded = {"decoder_input_ids": torch.randint(3, 64, (3, 12), device=device)}
        assert_same_training_step(eager, ours, inputs | decoded)
        assert_same_generation(eager, ours, inputs, decoder_start_token_id=0)


def test_a_mask_of_the_users_own(device):
    eager, ours = models("llama", device)
    ids = batch("none", device)["input_ids"]
    is_seen = ((torch.rand(3, 1, 12, 12) < 0.5) | torch.eye(12, dtype=torch.bool)).to(device)
    additive = torch.where(is_seen, 0.0, torch.finfo(torch.float32).min)
    for mask in (is_seen, additive):
        with fused(dense=True):
            logits = ours(ids, mask).logits
        torch.testing.assert_close(logits, eager(ids, additive).logits, atol=1e-4, rtol=1e-4)


def test_a_function_of_the_users_own_stays_exact(device):
    def overlaid(model):
        embeds = torch.zeros(3, 12, 32, device=device)
        return transformers.masking_utils.create_causal_mask(
            model.config, embeds, None, None, or_mask_function=lambda b, h, q, k: k < 4
        )

    torch.testing.assert_close(*map(overlaid, models("llama", device)), atol=0, rtol=0)


@pytest.mark.parametrize("kind", ["bloom", "git"])
def test_a_model_with_attention_of_its_own_keeps_its_mask(kind, device):
    inputs = batch("left", device)
    assert_same_training_step(*models(kind, device), inputs)


@pytest.mark.parametrize(
    ("kind", "config", "shape"),
    [
        ("sam_vision_model", {"mlp_dim": 32, "image_size": 32, "patch_size": 8}, (2, 3, 32, 32)),
        ("nemotron_asr_streaming_encoder", {"subsampling_conv_channels": 8}, (2, 160, 80)),
    ],
)
def test_encoders_of_pictures_and_sound(kind, config, shape, device):
    sizes = {name: SMALL[name] for name in list(SMALL)[1:-1]}
    inputs = [torch.randn(shape, device=device)]
    if "nemotron" in kind:  # It takes any mask for a boolean one.
        config = config | {"num_mel_bins": 80}
        inputs.append(torch.arange(160, device=device) < torch.tensor([[160], [90]]).to(device))
    states = []
    for name in ("sdpa", NAME):
        torch.manual_seed(0)
        each = transformers.AutoConfig.for_model(kind, **sizes | config)
        model = transformers.AutoModel.from_config(each, attn_implementation=name)
        states.append(model.to(device).eval()(*inputs).last_hidden_state)
    torch.testing.assert_close(*states, atol=1e-4, rtol=1e-4)


def causal_layer():
    layer = torch.nn.Module()
    layer.is_causal = True
    return layer


def test_chosen_keys_are_the_only_ones_seen(device):
    x = torch.randn(1, 2, 4, 16, device=device)
    indices = torch.tensor([[[0, 3], [1, -1], [0, 2], [1, 2]]], device=device)
    is_seen = torch.tensor([[1, 0, 0, 0], [0, 1, 0, 0], [1, 0, 1, 0], [0, 1, 1, 0]]).to(device)
    out, _ = _attention.attention_forward(causal_layer(), x, x, x, None, indices=indices)
    expected = F.scaled_dot_product_attention(x, x, x, is_seen.bool())
    torch.testing.assert_close(out.transpose(1, 2), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["block_indices", "sinks", "a_future_feature"])
def test_an_unknown_keyword_is_refused_and_not_ignored(name):
    x = torch.randn(1, 2, 8, 16)
    attend = functools.partial(_attention.attention_forward, causal_layer(), x, x, x, None)
    with pytest.raises(NotImplementedError, match=name):
        attend(**{name: x})
    assert torch.equal(attend(**{name: None}, labels=x)[0], attend()[0])


def test_a_keyword_can_be_let_through():
    eager, ours = models("llama", "cpu")
    inputs = batch("none", "cpu") | {"reward": torch.ones(3)}
    with pytest.raises(NotImplementedError, match="PASSED_THROUGH"):
        ours(**inputs)
    PASSED_THROUGH.add("reward")
    try:
        assert_same_training_step(eager, ours, inputs)
    finally:
        PASSED_THROUGH.remove("reward")


def test_dropout_and_checkpointing(device):
    _, model = models("bert", device)
    inputs, gradients = batch("left", device), []
    for switch in (model.activation_checkpointing_disable, model.activation_checkpointing_enable):
        switch()
        torch.manual_seed(1)
        with fused() as calls:
            loss = model.train()(**inputs, labels=inputs["input_ids"]).loss
            gradients.append(torch.autograd.grad(loss, model.get_input_embeddings().weight))
        assert all(call.rng_state is not None for call in calls)
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    ("kind", "padding", "fullgraph"),
    [("llama", "left", True), ("mistral", "none", False), ("mistral", "none", True)],
)
def test_torch_compile(kind, padding, fullgraph, device):
    torch.compiler.reset()
    eager, ours = models(kind, device)
    inputs = batch(padding, device) | {"use_cache": False}
    if padding == "none":
        inputs["position_ids"] = torch.tensor(POSITIONS, device=device)
    shapes = compile_and_note_shapes(ours, fullgraph)
    with te.record_attention() as calls:
        assert_same_training_step(eager, ours, inputs, inputs.get("attention_mask"))
    assert [call.backend in FUSED for call in calls] == [True] * 4
    assert ((3, 1, 12, 12) in shapes) == (kind == "mistral" and fullgraph)


@pytest.mark.gpu
@pytest.mark.parametrize("padding", ["none", "left", "right"])
@pytest.mark.parametrize("kind", [*DECODERS, "bert"])
def test_half_precision_gets_the_kernels_of_an_unpadded_call(kind, padding):
    eager, ours = models(kind, "cuda")
    inputs = batch(padding, "cuda")
    rows = inputs.get("attention_mask", inputs["input_ids"]).bool()
    true = eager(**inputs).logits[rows]
    plain_error = (eager.bfloat16()(**inputs).logits[rows] - true).abs().max()
    backends = []
    for each in ({"input_ids": inputs["input_ids"]}, inputs):
        with fused() as calls:
            logits = ours.bfloat16()(**each).logits[rows]
            logits.sum().backward()
        backends.append([call.backend for call in calls])
    assert backends[0] == backends[1]
    assert (logits - true).abs().max() <= 2 * plain_error + 2**-6 * true.abs().max()


@pytest.mark.xdist_group("pretrained")
def test_a_pretrained_model():
    name = "distilbert/distilgpt2"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        eager, ours = (
            transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation=each)
            for each in ("eager", NAME)
        )
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {str(error).splitlines()[0]}")
    tokenizer.pad_token = tokenizer.eos_token
    prompts = ["The capital of France is", "Attention is all that a language model needs, because"]
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    assert not inputs["attention_mask"].all()
    with fused(padding_masks=True):
        assert_same_generation(eager, ours, inputs, pad_token_id=tokenizer.eos_token_id)
