"""FlashAttention-2's functions against their formula, on a fused backend."""

import copy
import math
from itertools import accumulate, pairwise

import pytest
import torch
from judge import assert_accurate, assert_ran

import transformer_engine_rocm.pytorch as te
from transformer_engine_rocm import flash_attn
from transformer_engine_rocm.flash_attn import _kvcache
from transformer_engine_rocm.flash_attn.bert_padding import pad_input, unpad_input

HEADS, SIZE, DTYPE = 4, 64, torch.bfloat16


def formula(q, k, v, causal=False, window_size=(-1, -1), keep=None, dropout_p=0.0, **scoring):
    """One sequence, [s, h, d]: the output, the log-sum-exp [h, s] and the probabilities."""
    k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * scoring.get("softmax_scale", SIZE**-0.5)
    if (cap := scoring.get("softcap", 0)) > 0:
        scores = cap * torch.tanh(scores / cap)
    ahead = torch.arange(len(k)) - (torch.arange(len(q))[:, None] + len(k) - len(q))
    ahead = ahead.to(q.device)
    if "alibi_slopes" in scoring:
        scores = scores - (scoring["alibi_slopes"][:, None, None] * ahead.abs()).to(q.dtype)
    left, right = window_size[0], 0 if causal else window_size[1]
    hidden = ((ahead < -left) & (left >= 0)) | ((ahead > right) & (right >= 0))
    is_blind = hidden.all(1, keepdim=True)
    scores = scores.masked_fill(hidden & ~is_blind, -math.inf)
    probs = scores.softmax(2).masked_fill(is_blind, 0)
    weights = probs if keep is None else probs * keep / (1 - dropout_p)
    lse = scores.logsumexp(2).masked_fill(is_blind[:, 0], math.inf)
    return torch.einsum("hqk,khd->qhd", weights, v), lse, probs


def expected(tensors, lengths_q, lengths_k, d_out, dtype, keep=None, **options):
    q, k, v = leaves = [t.detach().to(dtype).requires_grad_() for t in tensors]
    results = []
    for n, parts in enumerate(zip(q.split(lengths_q), k.split(lengths_k), v.split(lengths_k))):  # noqa: B905
        kept = None if keep is None else keep[n, :, : lengths_q[n], : lengths_k[n]]
        results.append(formula(*parts, keep=kept, **options))
    outs, lses, probs = zip(*results, strict=True)
    out = torch.cat(outs)
    dq, dk, dv = torch.autograd.grad(out, leaves, d_out.to(dtype))
    return {"out": out, "lse": torch.cat(lses, 1), "dq": dq, "dk": dk, "dv": dv, "probs": probs}


def offsets(lengths, device):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)


def call(name, tensors, lengths_q, lengths_k, **options):
    """Calls `flash_attn_<name>` on rows [t, h, d], arranged as it takes them."""
    is_varlen, extents = "varlen" in name, ()
    q, k, v = tensors if is_varlen else (t.unflatten(0, (len(lengths_q), -1)) for t in tensors)
    if is_varlen:
        cu_q, cu_k = offsets(lengths_q, q.device), offsets(lengths_k, q.device)
        extents = (cu_q, cu_k, max(lengths_q), max(lengths_k))
    if "qkvpacked" in name:
        arguments = (torch.stack((q, k, v), -3), *extents[::2])
    elif "kvpacked" in name:
        arguments = (q, torch.stack((k, v), -3), *extents)
    else:
        arguments = (q, k, v, *extents)
    return getattr(flash_attn, f"flash_attn_{name}")(*arguments, **options)


def inputs(name, device):
    lengths_q, lengths_k = ((9, 0, 37), (21, 5, 30)) if "varlen" in name else ((37, 37), (30, 30))
    kv_heads = 2
    if "qkvpacked" in name:
        lengths_k, kv_heads = lengths_q, HEADS
    shapes = [(sum(lengths_q), HEADS)] + [(sum(lengths_k), kv_heads)] * 2
    tensors = [torch.randn(*s, SIZE, dtype=DTYPE, device=device).requires_grad_() for s in shapes]
    return tensors, lengths_q, lengths_k


FUNCTIONS = [f"{a}{b}func" for a in ("", "varlen_") for b in ("", "kvpacked_", "qkvpacked_")]
OPTIONS = {
    "plain": {},
    "causal": {"causal": True, "softmax_scale": 0.2},
    "window": {"window_size": (5, 2)},
    "open_right": {"window_size": (5, -1)},
    "open_left": {"window_size": (-1, 3)},
    "causal_window": {"causal": True, "window_size": (4, 9), "softcap": -1.0},
    "softcap": {"softcap": 1.5},
    "alibi": {"alibi_slopes": (0.5, 0.1, 0.02, 0.3)},
    "dropout": {"dropout_p": 0.25, "causal": True},
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_results_and_gradients(name, options, device):
    if "alibi_slopes" in options:
        options = {"alibi_slopes": torch.tensor(options["alibi_slopes"], device=device)}
    tensors, *lengths = inputs(name, device)
    d_out = torch.randn_like(tensors[0])
    with te.record_attention() as calls:
        out, lse, signed = call(name, tensors, *lengths, return_attn_probs=True, **options)
        dq, dk, dv = torch.autograd.grad(out, tensors, d_out.view_as(out))
    assert_ran(calls, None)

    keep = signed >= 0 if "dropout_p" in options else None
    true, plain = (
        expected(tensors, *lengths, d_out, dtype, keep, **options)
        for dtype in (torch.float64, DTYPE)
    )
    lse = lse if "varlen" in name else torch.cat(lse.unbind(), 1)
    assert torch.equal(lse == math.inf, true["lse"] == math.inf)
    actual = {"out": out.view_as(d_out), "lse": lse, "dq": dq, "dk": dk, "dv": dv}
    assert_accurate(actual, true, plain, DTYPE)
    if keep is None:
        assert signed.numel() == 0
        assert torch.equal(call(name, tensors, *lengths, **options), out)
        return
    assert 0.2 < (~keep).float().mean() < 0.3
    for got, probs in zip(signed, true["probs"], strict=True):
        got = got[:, : probs.shape[1], : probs.shape[2]].abs().double()
        torch.testing.assert_close(got, probs, atol=1e-6, rtol=2**-7)


@pytest.mark.filterwarnings("ignore:Attention falls back")
@pytest.mark.parametrize("window_size", [(-1, 3), (5, -1)])
def test_a_window_open_on_one_side_holds_without_the_fused_backends(window_size, monkeypatch):
    monkeypatch.setenv("NVTE_FUSED_ATTN", "0")
    q, k, v = torch.randn(3, 1, 20, HEADS, SIZE)
    out = flash_attn.flash_attn_func(q, k, v, window_size=window_size)
    torch.testing.assert_close(out[0], formula(q[0], k[0], v[0], window_size=window_size)[0])


def test_asking_for_probabilities_keeps_the_dropout_mask(device):
    tensors, *lengths = inputs("func", device)
    outs = []
    for asks in (False, True):
        torch.manual_seed(1)
        outs.append(call("func", tensors, *lengths, dropout_p=0.5, return_attn_probs=asks))
    assert torch.equal(outs[0], outs[1][0])


def test_deterministic_repeats_bit_for_bit(device):
    length = 2048 if device == "cuda" else 128
    qkv = torch.randn(2, length, 3, HEADS, SIZE, dtype=DTYPE, device=device, requires_grad=True)
    gradients = []
    for _ in range(3):
        with te.record_attention() as calls:
            out = flash_attn.flash_attn_qkvpacked_func(qkv, deterministic=True)
            gradients += torch.autograd.grad(out, qkv, out.detach())
        assert_ran(calls, None)
    assert all(torch.equal(*pair) for pair in pairwise(gradients))


def test_one_graph_under_torch_compile(device):
    qkv = torch.randn(2, 16, 3, HEADS, SIZE, dtype=DTYPE, device=device, requires_grad=True)
    function = flash_attn.flash_attn_qkvpacked_func
    results = []
    for each in (function, torch.compile(function, fullgraph=True, backend="aot_eager")):
        with te.record_attention() as calls:
            out = each(qkv, window_size=(3, -1), deterministic=True)
            results.append((out, *torch.autograd.grad(out, qkv, out.detach())))
        assert_ran(calls, None)
    torch.testing.assert_close(*results, atol=0, rtol=0)


def rotate(t, cos, sin, positions, interleaved):
    half = cos.shape[1]
    first = torch.arange(half) * (2 if interleaved else 1)
    second = first + (1 if interleaved else half)
    cos, sin, x, y = cos[positions, None], sin[positions, None], t[..., first], t[..., second]
    t = t.float()
    t[..., first], t[..., second] = x * cos - y * sin, y * cos + x * sin
    return t.to(DTYPE)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    "cache", ["plain", "indexed", "paged", "leftpad", "indexed_leftpad", "rotary", "interleaved"]
)
def test_decoding_with_a_cache(cache, causal, device):
    def randn(*shape):
        return torch.randn(*shape, SIZE, dtype=DTYPE, device=device)

    def int32(values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    held, starts, new = (5, 17), (2, 6) if "leftpad" in cache else (0, 0), 3
    q, k, v, history = randn(2, new, HEADS), randn(2, new, 2), randn(2, new, 2), randn(2, 2, 24, 2)
    for n, length in enumerate(held):
        history[:, n, length:] = math.nan
    caches, options = history.clone(), {}
    if "indexed" in cache:
        caches, options = caches.flip(1), {"cache_batch_idx": int32([1, 0])}
    elif cache == "paged":
        caches = caches.view(2, 6, 8, 2, SIZE).flip(1)
        options = {"block_table": int32([[5, -1, -1], [2, 1, 0]])}
    elif cache in ("rotary", "interleaved"):
        angles = torch.randn(24, 16, device=device)
        options = {"rotary_cos": angles.cos(), "rotary_sin": angles.sin()}
        options["rotary_interleaved"] = cache == "interleaved"
    if "leftpad" in cache:
        options["cache_leftpad"] = int32(starts)

    with te.record_attention() as calls:
        out = flash_attn.flash_attn_with_kvcache(
            q, *caches, k, v, cache_seqlens=int32(held), causal=causal, **options
        )
    assert_ran(calls, None, ["forward"])
    if "indexed" in cache or cache == "paged":
        caches = caches.flip(1).view_as(history)
    for n, (start, length) in enumerate(zip(starts, held, strict=True)):
        query, key, steps = q[n], k[n], torch.arange(new)
        if "rotary_cos" in options:
            turn = (options["rotary_cos"], options["rotary_sin"])
            query = rotate(query, *turn, length + steps * causal, cache == "interleaved")
            key = rotate(key, *turn, length + steps, cache == "interleaved")
        history[:, n, length : length + new] = torch.stack((key, v[n]))
        seen = (query, *history[:, n, start : length + new])
        true, plain = (
            {"out": formula(*(t.to(dtype) for t in seen), causal=causal)[0]}
            for dtype in (torch.float64, DTYPE)
        )
        assert_accurate({"out": out[n]}, true, plain, DTYPE)
    torch.testing.assert_close(caches, history, equal_nan=True)


def small_step(device="cpu", **changes):
    """The arguments of a step that takes a sequence from 9 keys to 10, in caches of 4 x 12."""
    q, k, v = torch.randn(3, 1, 1, 1, 16, device=device)
    k_cache, v_cache = (torch.randn(4, 12, 1, 16, device=device) for _ in "kv")
    arguments = {"q": q, "k_cache": k_cache, "v_cache": v_cache, "k": k, "v": v}
    for name, value in ({"cache_seqlens": [9]} | changes).items():
        arguments[name] = torch.tensor(value, device=device) if isinstance(value, list) else value
    return arguments


ANGLES = {"rotary_cos": torch.ones(9, 4), "rotary_sin": torch.zeros(9, 4)}
BAD_ENTRIES = [
    ({"cache_seqlens": [-1]}, "cache_seqlens has an entry of -1"),
    ({"cache_seqlens": [12]}, "cache_seqlens has an entry of 12"),
    ({"cache_batch_idx": [-1]}, "cache_batch_idx has an entry of -1"),
    ({"cache_batch_idx": [4]}, "cache_batch_idx has an entry of 4"),
    ({"cache_batch_idx": [2**32]}, "cache_batch_idx has an entry"),
    ({"block_table": [[1, -1]], "cache_seqlens": [12]}, "block_table has an entry of -1"),
    ({"block_table": [[1, 2]], "cache_seqlens": [-1]}, "cache_seqlens has an entry of -1"),
    ({"cache_leftpad": [-2]}, "cache_leftpad has an entry of -2"),
]
BAD_STEPS = [
    *BAD_ENTRIES,
    ({"block_table": [[4, 1]], "cache_seqlens": [12]}, "block_table has an entry of 4"),
    (ANGLES, "entry of 9.*rows of rotary_cos"),
    (ANGLES | {"rotary_sin": torch.zeros(9, 1)}, "rotary_sin has shape"),
    (dict.fromkeys(ANGLES, torch.ones(12, 9)), "rotary_cos has shape"),
    ({"cache_leftpad": [0, 0]}, "cache_leftpad has shape"),
    ({"softmax_scale": math.nan}, "softmax_scale"),
    ({"window_size": (-2, 0)}, "window_size"),
]


@pytest.mark.parametrize(("changes", "message"), BAD_STEPS)
def test_a_bad_decoding_step_writes_nothing(changes, message):
    arguments = small_step(**changes)
    before = {name: arguments[name].clone() for name in ("k_cache", "v_cache")}
    with pytest.raises(ValueError, match=message):
        flash_attn.flash_attn_with_kvcache(**arguments)
    assert all(torch.equal(arguments[name], cache) for name, cache in before.items())


@pytest.mark.parametrize("changes", [changes for changes, _ in BAD_ENTRIES[:-1]])
def test_the_write_refuses_bad_entries_by_itself(changes, monkeypatch):
    """A GPU runs no check before it."""
    monkeypatch.setattr(_kvcache, "check_entries", lambda name, values, *limits: values)
    monkeypatch.setattr(_kvcache, "pages_in_use", lambda name, table, *rows: table)
    arguments = small_step(**changes)
    before = arguments["k_cache"].clone()
    with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
        flash_attn.flash_attn_with_kvcache(**arguments)
    assert torch.equal(arguments["k_cache"], before)


def test_a_compiled_decoding_step_is_one_graph_and_keeps_its_checks(device):
    step = torch.compile(flash_attn.flash_attn_with_kvcache, fullgraph=True, backend="aot_eager")
    angles = {name: torch.randn(20, 4, device=device) for name in ANGLES}
    eager = small_step(device, block_table=[[2, 1, -1]], cache_seqlens=[12], **angles)
    compiled = copy.deepcopy(eager)
    torch.testing.assert_close(step(**compiled), flash_attn.flash_attn_with_kvcache(**eager))
    torch.testing.assert_close(compiled, eager)
    if device == "cpu":
        for name, bad in (("block_table", [[2, -1, 0]]), ("cache_seqlens", [36])):
            with pytest.raises(ValueError, match=f"{name} has an entry"):
                step(**compiled | {name: torch.tensor(bad)})
        torch.testing.assert_close(compiled, eager)


@pytest.mark.gpu
@pytest.mark.parametrize("changes", [{}, {"block_table": [[2, -1]]}, {"cache_leftpad": [3]}])
def test_a_decoding_step_never_waits_for_the_gpu(changes):
    arguments = small_step("cuda", **changes)
    eager, graph = flash_attn.flash_attn_with_kvcache(**arguments), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = flash_attn.flash_attn_with_kvcache(**arguments)
    graph.replay()
    assert torch.equal(out, eager)


@pytest.mark.filterwarnings("ignore:Attention falls back")
def test_unfused_attention_checks_the_pages_that_it_gathers(monkeypatch):
    monkeypatch.setenv("NVTE_FUSED_ATTN", "0")
    q, (k, v) = torch.randn(1, 1, SIZE), torch.randn(2, 3, 4, 1, SIZE)
    table = torch.tensor([[2, -1]], dtype=torch.int32)

    def attend(keys):
        extents = offsets([1], "cpu"), offsets([keys], "cpu"), 1, 8
        return flash_attn.flash_attn_varlen_func(q, k, v, *extents, block_table=table)

    torch.testing.assert_close(attend(4), formula(q, k[2], v[2])[0])
    with pytest.raises(ValueError, match="page table has an entry of -1"):
        attend(5)


def test_autocast_leaves_16_bit_inputs_and_caches_alone(device):
    q, k, v = torch.randn(3, 1, 8, HEADS, SIZE, dtype=torch.float16, device=device)
    for function in (flash_attn.flash_attn_func, flash_attn.flash_attn_with_kvcache):
        with torch.autocast(device, torch.bfloat16):
            out = function(q, k, v)
        torch.testing.assert_close(out, function(q, k, v), atol=0, rtol=0)


def test_a_packed_batch_reads_pages(device):
    lengths_q, lengths_k = (3, 20), (7, 22)
    q = torch.randn(23, HEADS, SIZE, dtype=DTYPE, device=device)
    k, v = torch.randn(2, 5, 8, 2, SIZE, dtype=DTYPE, device=device)
    table = torch.tensor([[3, -1, -1], [4, 0, 2]], dtype=torch.int32, device=device)
    extents = (offsets(lengths_q, device), offsets(lengths_k, device), 20, 22)
    with te.record_attention() as calls:
        out = flash_attn.flash_attn_varlen_func(q, k, v, *extents, causal=True, block_table=table)
    assert_ran(calls, None, ["forward"])
    rows = [torch.cat((t[3, :7], t[[4, 0, 2]].flatten(0, 1)[:22])) for t in (k, v)]
    true, plain = (
        expected((q, *rows), lengths_q, lengths_k, q, dtype, causal=True)
        for dtype in (torch.float64, DTYPE)
    )
    assert_accurate({"out": out}, true, plain, DTYPE)
    with pytest.raises(ValueError, match="block_table has no backward"):
        flash_attn.flash_attn_varlen_func(q.requires_grad_(), k, v, *extents, block_table=table)


def test_unpadding_and_padding(device):
    x = torch.randn(2, 4, 3, device=device, requires_grad=True)
    mask = torch.tensor([[0, 1, 1, 0], [1, 1, 0, 1]], device=device)
    rows, indices, cu_seqlens, longest, lengths = unpad_input(x, mask)
    assert (cu_seqlens.tolist(), longest, lengths.tolist()) == ([0, 2, 5], 3, [2, 3])
    assert cu_seqlens.dtype == torch.int32
    restored = pad_input(rows, indices, 2, 4)
    assert torch.equal(restored, x * mask[..., None])
    assert torch.equal(
        torch.autograd.grad(restored.sum(), x)[0], mask[..., None].expand_as(x) * 1.0
    )


X = torch.zeros(1, 4, 2, 8)
NEGATIVE = torch.tensor([-1])


@pytest.mark.parametrize(
    ("name", "arguments", "options", "error", "message"),
    [
        ("func", (X, X, X), {"dropout_p": 2}, ValueError, "dropout_p"),
        ("func", (X, X, X), {"window_size": 3}, TypeError, "window_size"),
        ("func", (X, X, X), {"softcap": math.nan}, ValueError, "softcap"),
        ("qkvpacked_func", (X,), {}, ValueError, r"qkv has shape .*\[b, s, 3, h, d\]"),
        ("kvpacked_func", (X, None), {}, TypeError, "kv is a NoneType"),
        ("varlen_func", (X[0], X[0], X[0], None, None, 4, 4), {}, ValueError, "cu_seqlens_q"),
        ("with_kvcache", (X, X, X, X, X), {"cache_seqlens": 1}, ValueError, "cache_seqlens"),
        ("with_kvcache", (X, X, X, X, X), {"cache_seqlens": NEGATIVE}, ValueError, "at least 0"),
        ("with_kvcache", (X, X, X, X), {"cache_seqlens": 0}, ValueError, "k together with v"),
    ],
)
def test_bad_arguments(name, arguments, options, error, message):
    with pytest.raises(error, match=message):
        getattr(flash_attn, f"flash_attn_{name}")(*arguments, **options)
