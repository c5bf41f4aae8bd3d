"""Small Transformers models, their batches, and comparisons with eager attention."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
from judge import FUSED
from torch.nn.attention.flex_attention import BlockMask

import transformer_engine_rocm.pytorch as te

transformers = pytest.importorskip("transformers", minversion="5.27")

from transformer_engine_rocm.huggingface import NAME, _attention  # noqa: E402

SMALL = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.2,  # Sharp enough for a wrong mask to show.
    "pad_token_id": 0,
}
DECODER = SMALL | {"num_key_value_heads": 2, "head_dim": 16, "bos_token_id": 1, "eos_token_id": 2}
WINDOWED = DECODER | {"sliding_window": 5}
VISION = {name: SMALL[name] for name in list(SMALL)[1:-1]} | {"image_size": 16, "patch_size": 8}
CONFIGS = {
    "llama": DECODER,
    "mistral": WINDOWED,
    "gemma2": WINDOWED | {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 4},
    "gpt_oss": WINDOWED | {"num_local_experts": 2, "num_experts_per_tok": 2},
    "bert": SMALL,
    "modernbert": SMALL | {"local_attention": 6, "global_attn_every_n_layers": 2},
    "t5": {"vocab_size": 64, "d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 4},
    "bloom": {"vocab_size": 64, "hidden_size": 32, "n_layer": 1, "n_head": 4},
    "doge": DECODER | {"keep_window_size": 4},
    "llama4_text": DECODER | {"attention_chunk_size": 4, "moe_layers": []},
    "gemma3": {"text_config": WINDOWED | {"layer_types": ["sliding_attention", "full_attention"]}}
    | {"vision_config": VISION, "mm_tokens_per_image": 4, "image_token_index": 63},
    "inkling_text": DECODER | {"moe_intermediate_size": 8, "n_routed_experts": 8},
    "deepseek_v32": SMALL
    | {"num_key_value_heads": 4, "kv_lora_rank": 8, "q_lora_rank": 8, "index_topk": 4}
    | {"index_n_heads": 16},
    "gpt2": SMALL | {"add_cross_attention": True},
    "git": SMALL | {"vision_config": VISION},
    "minimax": DECODER | {"num_local_experts": 2},
    "deberta": SMALL,
}
ENCODERS = ["bert", "modernbert", "deberta"]
DECODERS = ["llama", "mistral", "gemma2", "gpt_oss"]
PADDINGS = {
    "none": None,
    "ones": ["111111111111"] * 3,
    "left": ["000111111111", "111111111111", "000000000011"],
    "right": ["111111111000", "111111111111", "110000000000"],
    "both": ["001111111000", "111111111111", "000011000000"],
    "holes": ["011001110111", "111111111111", "110000001110"],
}
POSITIONS = [[0, 1, 2, 0, 1, 2, 3, 4, 5, 6, 7, 0], [3, 4, 5, 6, 7, 8, 9, 0, 1, 2, 3, 4], range(12)]


def models(kind, device):
    """One model's weights under eager attention and under ours."""
    config = transformers.AutoConfig.for_model(kind, **CONFIGS[kind])
    auto = "MaskedLM" if kind in ENCODERS else "Seq2SeqLM" if kind == "t5" else "CausalLM"
    make = getattr(transformers, f"AutoModelFor{auto}").from_config
    options = {"experts_implementation": "eager"} if kind == "gpt_oss" else {}
    eager, ours = (
        make(copy.deepcopy(config), attn_implementation=name, **options).to(device).eval()
        for name in ("eager", NAME)
    )
    for layer in eager.model.layers if kind == "doge" else ():
        torch.nn.init.normal_(layer.self_attn.A)  # Or its choice of keys is one long tie.
    if kind == "gemma3":  # Or every token of a picture is zero.
        torch.nn.init.normal_(eager.model.multi_modal_projector.mm_input_projection_weight)
    ours.load_state_dict(eager.state_dict())
    return eager, ours


def batch(padding, device):
    inputs = {"input_ids": torch.randint(3, 64, (3, 12), device=device)}
    if rows := PADDINGS[padding]:
        inputs["attention_mask"] = torch.tensor([list(map(int, row)) for row in rows]).to(device)
    return inputs


@contextlib.contextmanager
def fused(*, padding_masks=False, block_masks=0, dense=False):
    """Asserts that attention ran, only on fused backends, and with no more of a mask than that."""
    spy = mock.patch.object(_attention, "attention", wraps=_attention.attention)
    with spy as attention, te.record_attention() as calls:
        yield calls
    assert calls
    assert all(call.backend in FUSED for call in calls), calls
    distinct = set()
    for call in [] if dense else attention.call_args_list:
        assert call.kwargs["core_attention_bias"] is None
        if isinstance(mask := call.kwargs.get("attention_mask"), BlockMask):
            distinct.add(id(mask))
        else:
            assert call.kwargs["attn_mask_type"] != "arbitrary"
            assert padding_masks or mask is None
    assert len(distinct) == block_masks


def assert_same_training_step(eager, ours, inputs, rows=None):
    """Compares the logits of those rows, and the gradients of a loss on them."""
    results = []
    for model in (eager, ours):
        logits = model(**inputs).logits
        logits = logits if rows is None else logits[rows.bool()]
        weights = torch.linspace(-20, 20, logits.numel(), device=logits.device).sin()
        (logits.flatten() * weights).mean().backward()
        gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
        results.append((logits, gradients))
    torch.testing.assert_close(results[1][0], results[0][0], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(results[1][1], results[0][1], atol=1e-5, rtol=1e-3)


def flattened(device, sizes=(9, 1, 7), **options):
    """Texts, and the batch that packs them into one row."""
    texts = [torch.randint(3, 60, (1, size), device=device) for size in sizes]
    collate = transformers.DataCollatorWithFlattening(**options)
    inputs = collate([{"input_ids": text[0]} for text in texts])
    del inputs["labels"]
    return texts, {name: x.to(device) if torch.is_tensor(x) else x for name, x in inputs.items()}


def assert_as_if_alone(logits, eager, texts, **inputs):
    alone = torch.cat([eager(text, **inputs).logits for text in texts], 1)
    torch.testing.assert_close(logits, alone, atol=1e-4, rtol=1e-4)


def assert_same_generation(eager, ours, inputs, tolerance=1e-4, **options):
    options |= {"max_new_tokens": 6, "do_sample": False, "disable_compile": True}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    expected, actual = (model.generate(**inputs, **options) for model in (eager, ours))
    assert torch.equal(actual.sequences, expected.sequences)
    torch.testing.assert_close(actual.logits, expected.logits, atol=tolerance, rtol=tolerance)


def compile_and_note_shapes(model, fullgraph):
    """The set that gets the shapes of the tensors in the model's graphs."""
    shapes = set()

    def note_shapes(graph, examples):
        values = (node.meta.get("example_value") for node in graph.graph.nodes)
        found = (value.shape for value in values if torch.is_tensor(value))
        shapes.update(shape for shape in found if all(isinstance(size, int) for size in shape))
        return graph

    model.compile(fullgraph=fullgraph, backend=note_shapes)
    return shapes
