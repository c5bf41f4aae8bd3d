"""Generating step by step with a KV cache gives what one forward over the whole sequence gives."""

import copy
import itertools
import pickle

import pytest
import torch
from judge import Target, assert_accurate
from torch.nn.utils.rnn import pad_sequence

import transformer_engine_rocm.pytorch as te
from transformer_engine_rocm.pytorch.attention.dot_product_attention.utils import (
    AttentionParams,
    get_attention_backend,
)

HIDDEN, HEADS, KV_HEADS, HEAD_DIM, LENGTH = 64, 4, 2, 16, 260
# Mixed prompts; then sequences finish, join, pause, swap places, and an id starts afresh.
STEPS = [
    {"a": 19, "b": 3, "c": 7},
    {"a": 1, "b": 1, "c": 1},
    {"b": 1, "c": 1},
    {"b": 2, "c": 0, "d": 18},
    {"d": 1, "c": 1, "b": 1},
    {"a": 4, "b": 1},
    {"b": 1, "a": 1},
]
CACHES = {"contiguous": {}, "paged": {"is_paged": True, "page_size": 5, "total_num_pages": 8}}
FORMATS = ["bshd", "sbhd", "thd"]


class Model(torch.nn.Module):
    def __init__(self, tensor_format, backend=None, **options):
        super().__init__()
        options = {"self_attn_mask_type": "padding_causal", "num_gqa_groups": KV_HEADS} | options
        self.layers = torch.nn.ModuleList(
            te.TransformerLayer(
                HIDDEN,
                HIDDEN,
                HEADS,
                layer_number=number,
                attn_input_format=tensor_format,
                init_method=lambda weight: torch.nn.init.normal_(weight, std=0.2),
                backend=backend,
                device="cpu",
                **options,
            )
            for number in (1, 2)
        )
        self.rope = te.RotaryPositionEmbedding(HEAD_DIM).cpu()
        self.eval()

    def forward(self, x, **arguments):
        for layer in self.layers:
            x = layer(x, rotary_pos_emb=self.rope(80), **arguments)
        return x


def make_cache(device="cpu", dtype=torch.float32, **options):
    return te.InferenceParams(3, LENGTH, KV_HEADS, HEAD_DIM, dtype, device=device, **options)


def batched(sequences, tensor_format):
    """With NaN for padding, and more of it than the step needs."""
    if tensor_format == "thd":
        return torch.cat([*sequences, sequences[0].new_full((2, HIDDEN), torch.nan)])
    return pad_sequence(sequences, tensor_format == "bshd", torch.nan)


def unbatched(tensor, lengths, tensor_format):
    if tensor_format == "thd":
        return tensor[: sum(lengths)].split(lengths)
    rows = tensor.unbind(tensor_format.index("b"))
    return [row[:length] for row, length in zip(rows, lengths, strict=True)]


def generate(model, cache, tensor_format, steps=STEPS, **arguments):
    """Each sequence's inputs and outputs, over all its steps."""
    histories, running = [], {}
    for step in steps:
        running = {name: running.get(name) or ([], []) for name in step}
        histories += [history for history in running.values() if not history[0]]
        inputs = [torch.randn(n, HIDDEN).to(cache.device, cache.dtype) for n in step.values()]
        cache.pre_step(step)
        with torch.no_grad():
            out = model(batched(inputs, tensor_format), inference_params=cache, **arguments)
        outputs = unbatched(out, list(step.values()), tensor_format)
        for history, x, y in zip(running.values(), inputs, outputs, strict=True):
            history[0].append(x)
            history[1].append(y.clone())
    return [(torch.cat(inputs), torch.cat(outputs)) for inputs, outputs in histories]


def assert_equals_full_forward(model, histories, tensor_format, **arguments):
    """The accuracy rule, with the uncached layers on plain PyTorch in fp32 for the truth."""
    inputs, outputs = zip(*histories, strict=True)
    lengths, x = [len(each) for each in inputs], batched(inputs, tensor_format)
    cu_seqlens = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
    results = []
    for dtype in (torch.float32, x.dtype):
        plain = copy.deepcopy(model).to("cpu", dtype)
        for module in plain.modules():
            if isinstance(module, te.DotProductAttention):
                module.backend = "unfused"
        with torch.no_grad():
            out = plain(x.to("cpu", dtype), cu_seqlens_q=cu_seqlens, **arguments)
        results.append({"out": torch.cat(unbatched(out, lengths, tensor_format)).double()})
    assert_accurate({"out": torch.cat(outputs).cpu()}, *results, x.dtype)


def check(target, dtype, tensor_format, kind, arguments=None, **options):
    model = Model(tensor_format, target.backend, **options).to(target.device, dtype)
    cache = make_cache(target.device, dtype, **CACHES[kind])
    with te.record_attention() as calls:
        histories = generate(model, cache, tensor_format, **arguments or {})
    assert len(calls) == 2 * len(STEPS)
    assert {call.backend for call in calls} == {target.backend}
    assert_equals_full_forward(model, histories, tensor_format, **arguments or {})
    return [call.kernel for call in calls]


@pytest.mark.parametrize("kind", CACHES)
@pytest.mark.parametrize("tensor_format", FORMATS)
def test_steps_equal_the_full_forward(general_target, tensor_format, kind):
    check(general_target, torch.float32, tensor_format, kind)


@pytest.mark.parametrize("is_paged", [False, True])
@pytest.mark.parametrize("tensor_format", FORMATS)
def test_long_steps_between_short_ones(device, tensor_format, is_paged):
    model = Model(tensor_format).to(device)
    cache = make_cache(device, is_paged=is_paged, page_size=5)
    steps = [{0: 2, 1: 3}, {1: 70, 2: 66, 0: 61}, {0: 1, 2: 0, 1: 2}]
    assert_equals_full_forward(model, generate(model, cache, tensor_format, steps), tensor_format)


@pytest.mark.parametrize("kind", CACHES)
@pytest.mark.parametrize("tensor_format", FORMATS)
def test_steps_on_the_decoding_kernels(triton_target, tensor_format, kind):
    kernels = check(triton_target, torch.float16, tensor_format, kind, window_size=(11, 0))
    assert [name.startswith("attn_decode") for name in kernels[::2]] == [
        max(step.values()) <= 16 for step in STEPS
    ]


@pytest.mark.parametrize("tensor_format", FORMATS)
def test_paged_prompts_and_steps_run_on_hopper(hopper_target, tensor_format):
    model = Model(tensor_format).to(hopper_target.device, torch.float16)
    cache = make_cache(hopper_target.device, torch.float16, is_paged=True, page_size=8)
    with te.record_attention() as calls:
        histories = generate(model, cache, tensor_format)
    assert_equals_full_forward(model, histories, tensor_format)
    assert [call.kernel.split("_")[1] for call in calls[::2]] == [
        "decode" if max(step.values()) <= 16 else "forward" for step in STEPS
    ]


@pytest.mark.parametrize("kind", CACHES)
@pytest.mark.parametrize("backend", ["ck-v2", "unfused"])
def test_features_that_depend_on_position(backend, kind):
    alibi = {"core_attention_bias_type": "alibi"}
    options = {"window_size": (6, 0), "softcap": 4.0, "softmax_type": "learnable"}
    check(Target(backend, "cpu"), torch.float32, "bshd", kind, alibi, **options)


@pytest.mark.parametrize("kind", CACHES)
def test_default_selection_in_bf16(device, kind):
    model = Model("bshd").to(device, torch.bfloat16)
    histories = generate(model, make_cache(device, torch.bfloat16, **CACHES[kind]), "bshd")
    assert_equals_full_forward(model, histories, "bshd")


def test_decoder_caches_only_its_self_attention():
    model = Model("bshd", layer_type="decoder", self_attn_mask_type="causal")
    encoded = {"encoder_output": torch.randn(1, 9, HIDDEN)}
    ((x, out),) = generate(model, make_cache(), "bshd", [{0: 5}, {0: 1}, {0: 2}], **encoded)
    torch.testing.assert_close(out, model(x[None], **encoded)[0], atol=1e-4, rtol=0)
    with pytest.raises(ValueError, match="cross-attention with a causal mask"):
        generate(model, make_cache(), "bshd", [{0: 5}], enc_dec_attn_mask_type="causal", **encoded)


@pytest.mark.parametrize("kind", CACHES)
def test_reset_and_inference_mode(kind):
    model = Model("bshd")
    with torch.inference_mode():
        cache = make_cache(**CACHES[kind])
        generate(model, cache, "bshd")
    cache.reset()
    assert_equals_full_forward(model, generate(model, cache, "bshd"), "bshd")


def test_bookkeeping_does_not_follow_the_longest_step():
    options = {"is_paged": True, "page_size": 256, "total_num_pages": 4, "device": "cpu"}
    cache = te.InferenceParams(64, 1 << 16, 1, 8, torch.float32, **options)
    cache.pre_step({0: 1000})
    assert len(pickle.dumps(cache)) < cache.page_table.nbytes + 64 * 2200 + 8192


@pytest.mark.parametrize("kind", CACHES)
def test_a_copy_goes_on_by_itself(kind):
    model, cache = Model("bshd"), make_cache(**CACHES[kind])
    generate(model, cache, "bshd", [{0: 4}, {0: 1}])
    results = []
    for each in (copy.deepcopy(cache), pickle.loads(pickle.dumps(cache)), cache):
        torch.manual_seed(1)
        results.append(generate(model, each, "bshd", [{0: 1}] * 2)[0][1])
    assert torch.equal(results[0], results[2]) and torch.equal(results[1], results[2])


@pytest.mark.parametrize("kind", CACHES)
def test_one_compiled_graph_serves_every_decoding_step(kind):
    torch.compiler.reset()
    model, cache = Model("bshd"), make_cache(**CACHES[kind])
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    stances = iter(["force_eager", "default", "fail_on_recompile", "fail_on_recompile"])

    def step(x, **arguments):
        with torch.compiler.set_stance(next(stances)):
            return compiled(x, **arguments)

    steps = [{0: 5, 1: 2}, {0: 1, 1: 1}, {0: 1, 1: 1}, {1: 1, 2: 1}]
    assert_equals_full_forward(model, generate(step, cache, "bshd", steps), "bshd")


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "warm_ups"), [(19, 1), (70, 3)])
@pytest.mark.parametrize("kind", CACHES)
def test_one_cuda_graph_serves_every_step(kind, rows, warm_ups):
    model = Model("bshd").to("cuda", torch.float16)
    cache = make_cache("cuda", torch.float16, **CACHES[kind])
    static, graph = (
        torch.zeros(3, rows, HIDDEN, dtype=torch.half, device="cuda"),
        torch.cuda.CUDAGraph(),
    )
    cache.pre_step({0: 1})
    with torch.no_grad():
        for _ in range(warm_ups):
            model(static, inference_params=cache)
        with torch.cuda.graph(graph):
            out = model(static, inference_params=cache)
    cache.reset()

    def replay(x, inference_params):
        static[: x.shape[0], : x.shape[1]] = x
        graph.replay()
        return out[: x.shape[0]]

    assert_equals_full_forward(model, generate(replay, cache, "bshd"), "bshd")


@pytest.mark.parametrize("kind", CACHES)
def test_step_returns_the_cache_and_its_lengths(kind):
    cache = make_cache(head_dim_v=8, **CACHES[kind])
    k, v = torch.randn(9, KV_HEADS, HEAD_DIM), torch.randn(9, KV_HEADS, 8)
    cache.pre_step({5: 6, 7: 1})
    cache.step(1, k[:7], v[:7], "thd")
    cache.pre_step({7: 1, 5: 1})
    k_cache, _, cu_q, cu_kv, length, formats = cache.step(1, k[7:], v[7:], "thd")
    assert k_cache.shape == ((8, 5) if kind == "paged" else (3, LENGTH)) + k.shape[1:]
    assert (cu_q.tolist(), cu_kv.tolist()) == ([0, 1, 2, 2], [0, 2, 9, 9])
    assert (length, formats) == (LENGTH, "thd_2bshd")
    assert cache.get_seqlens_pre_step().tolist() == [1, 6, 0]
    for dense, new in zip(cache.convert_paged_to_nonpaged(1), (k, v), strict=True):
        assert torch.equal(dense[0, :2], new[6:8])
        assert torch.equal(dense[1, :7], new[[0, 1, 2, 3, 4, 5, 8]])
        assert kind != "paged" or not (dense[0, 2:].any() or dense[1, 7:].any())


@pytest.mark.parametrize(
    ("step", "error", "message"),
    [
        ([1], TypeError, "step_dict is a list"),
        (dict.fromkeys(range(4), 1), ValueError, "at most max_batch_size, 3"),
        ({0: LENGTH}, ValueError, "at most max_sequence_length"),
        ({0: 31}, ValueError, "at most max_ctx_len, 30"),
        ({0: 30, 1: 6}, ValueError, "needs 9 pages of 5 tokens"),
        ({0: -1}, ValueError, r"step_dict\[0\] is -1"),
        ({torch.tensor(0): 1}, TypeError, "a tensor for a key"),
    ],
)
def test_a_bad_step_changes_nothing(step, error, message):
    cache = make_cache(max_ctx_len=30, **CACHES["paged"])
    cache.pre_step({0: 3})
    cache.step(1, *torch.randn(2, 3, KV_HEADS, HEAD_DIM), "thd")
    with pytest.raises(error, match=message):
        cache.pre_step(step)
    assert cache.sequences == {0: 3} and cache.cu_seqlens_kv.tolist() == [0, 3, 3, 3]


def test_get_attention_backend_knows_who_reads_pages():
    for kind in CACHES:
        described = AttentionParams(
            qkv_layout="paged_kv_" * (kind == "paged") + "bshd_bshd_bshd",
            attn_mask_type="padding",
            inference_params=make_cache(**CACHES[kind]),
            device="cpu",
        )
        assert get_attention_backend(described)[5] == [kind != "paged", True, True]


X = torch.randn(2, 3, KV_HEADS, HEAD_DIM)
PACKED = dict.fromkeys(("query_layer", "key_layer", "value_layer"), X.flatten(0, 1))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"inference_params": {}}, TypeError, "inference_params is a dict"),
        ({"inference_params": make_cache()}, ValueError, "expected a pre_step"),
        ({"inference_params": make_cache("meta")}, ValueError, "inference_params is on meta"),
        ({"query_layer": X.half()}, TypeError, "inference_params has dtype"),
        ({"query_layer": X[:1]}, ValueError, "has 1 sequences; expected from 2"),
        ({"query_layer": X[:, :2]}, ValueError, "has 2 rows for each sequence"),
        ({"key_layer": X[:, :2]}, ValueError, "key_layer has shape"),
        ({"value_layer": X[..., :8]}, ValueError, "the cache's heads and head size"),
        ({"attention_mask": X[:, None, None, :, 0, 0] > 0}, ValueError, "attention_mask was"),
        (PACKED | {"qkv_format": "thd", "max_seqlen_q": 2}, ValueError, "max_seqlen_q is 2"),
    ],
)
def test_a_call_that_contradicts_the_cache(changes, error, message):
    cache = make_cache()
    cache.pre_step({0: 3, 1: 1})
    arguments = dict.fromkeys(PACKED, X) | {"inference_params": cache} | changes
    with pytest.raises(error, match=message):
        te.DotProductAttention(KV_HEADS, HEAD_DIM, qkv_format="bshd")(**arguments)


def test_layers_need_their_own_numbers_and_have_no_gradient():
    first, second = (te.DotProductAttention(KV_HEADS, HEAD_DIM, qkv_format="bshd") for _ in "12")
    cache, x = make_cache(), X.clone().requires_grad_()
    cache.pre_step({0: 3, 1: 1})
    assert first.explain(x, x, x, inference_params=cache).forward == Target.general("cpu").backend
    out = first(x, x, x, inference_params=cache)
    with pytest.raises(RuntimeError, match="inference_params has no gradient"):
        out.sum().backward()
    with pytest.raises(ValueError, match="layer_number is 1 in two modules"):
        second(x, x, x, inference_params=cache)
