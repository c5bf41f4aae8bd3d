"""FlexAttention's `BlockMask` as an attention mask, and what a mask's structure saves."""

import contextlib
import functools
import gc
import statistics
import time
import weakref

import pytest
import torch
from block_masks import (
    LENGTH,
    OPTIONS,
    assert_same,
    block_mask,
    counted,
    dense,
    documents,
    gradient,
    qkv,
    two_layers,
)
from judge import Case, check
from torch._subclasses import FakeTensorMode
from torch.nn.attention.flex_attention import (
    BlockMask,
    and_masks,
    create_block_mask,
    flex_attention,
    noop_mask,
)
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import transformer_engine_rocm.pytorch as te

NO_MASK = {"attn_mask_type": "no_mask"}
BLOCKS = Case(queries=LENGTH, kv_heads=2, mask_type="arbitrary", mask_blocks=(128, 128))
BLOCKS = BLOCKS.but(as_block_mask=True, seed=1)


@pytest.mark.parametrize(
    "case",
    [
        BLOCKS.but(mask_shape="bhqk"),
        BLOCKS.but(mask_shape="1hqk", seed=3),
        BLOCKS.but(mask_shape="11qk", mask_blocks=(48, 200), keys=517),
        BLOCKS.but(mask_type="causal", window=(150, 0), mask_shape="11qk"),
        BLOCKS.but(mask_type="padding_causal", mask_shape="b1qk"),
        BLOCKS.but(format="thd", batch=3),
        BLOCKS.but(softcap=20.0, softmax_type="learnable", bias_type="post_scale_bias"),
        BLOCKS.but(dropout=0.1, deterministic=True),
    ],
    ids=repr,
)
def test_it_combines_with_other_features(fused_target, case):
    check(case, fused_target)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_it_means_what_it_does_to_flex_attention(device):
    """The rule tells apart entries and heads that the blocks do not."""
    prefixes = torch.tensor([[10, 100], [50, 0]], device=device)
    mask = block_mask(lambda b, h, i, j: (j <= i) | (j < prefixes[b][h]), device)
    q, k, v = (each.detach().float() for each in qkv(device))
    expected = flex_attention(q, k, v, block_mask=mask)
    torch.testing.assert_close(te.attention(q, k, v, mask, **OPTIONS), expected, atol=1e-4, rtol=0)


def test_blocks_without_a_rule_are_shown_whole(device):
    counts = torch.tensor([1, 0, 2], dtype=torch.int32, device=device)
    columns = torch.tensor([[2, 9], [7, 7], [0, 1]], dtype=torch.int32, device=device)
    mask = BlockMask((LENGTH, LENGTH), counts, columns, *[None] * 6, (100, 100), noop_mask)
    shown = torch.tensor([[0, 0, 1], [0, 0, 0], [1, 1, 0]], device=device)
    assert_same(qkv(device), mask, shown.repeat_interleave(100, 0).repeat_interleave(100, 1) == 0)


def test_the_rule_runs_once_for_each_mask(device):
    calls, rule = counted(lambda b, h, i, j: j <= i)
    mask = block_mask(rule, device)
    layer = te.TransformerLayer(64, 64, 2, self_attn_mask_type="arbitrary", device=device)
    x = torch.randn(LENGTH, 2, 64, device=device)
    layer(x, mask)
    calls.clear()
    layer(layer(x, mask), mask).sum().backward()
    assert not calls


def selectively_checkpointed(q, mask):
    """It saves the result of every `cat`, and so must meet the same ones again."""
    saved = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.cat.default])
    function = functools.partial(checkpoint, two_layers, use_reentrant=False, context_fn=saved)
    return gradient(q, mask, function)


def per_sample(q, mask):
    return torch.vmap(torch.func.grad(lambda each: two_layers(each[None], mask)))(q)


@pytest.mark.parametrize("way", [torch.func.grad(two_layers), per_sample, selectively_checkpointed])
def test_the_rule_runs_once_under_a_transform(device, way):
    document, rule = documents([70, LENGTH], device)
    calls, counting = counted(rule)
    mask, q = block_mask(counting, device), qkv(device)[0]
    for expected_calls in (2, 0, 2):  # To probe the rule, and for its tiles
        if expected_calls:
            document[: document.argmax() + 9] = 0
        calls.clear()
        torch.testing.assert_close(way(q, mask), gradient(q, dense(rule, device)))
        assert len(calls) == expected_calls


def test_a_mask_made_under_a_transform_is_kept_until_it_changes():
    q, expected = qkv("cpu")[0], []

    def loss(q, form):
        document, rule = documents([70, LENGTH], "cpu")
        calls, counting = counted(rule)
        mask = form(counting, "cpu")
        calls.clear()
        first = two_layers(q, mask)
        document[:90] = 0
        total = first + two_layers(q, mask if form is block_mask else dense(rule, "cpu"))
        expected.append(len(calls))
        return total

    torch.testing.assert_close(torch.func.grad(loss)(q, block_mask), gradient(q, dense, loss))
    assert expected == [4, 0]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_rule_may_read_what_vmap_maps(mode):
    held = [2]
    calls, rule = counted(lambda b, h, i, j: j % held[0] == 0)
    mask, q = block_mask(rule, "cpu"), qkv("cpu")[0].detach()

    def attend(limit, form=lambda *_: mask):
        held[0] = limit.clone()
        first = two_layers(q, form(rule, "cpu"))
        held[0] += 1
        return first + two_layers(q, form(rule, "cpu"))

    for limits in ([3, 5], [7, 9, 4]):
        with mode():
            expected = torch.stack([attend(limit, dense) for limit in torch.tensor(limits)])
            calls.clear()
            torch.testing.assert_close(torch.vmap(attend)(torch.tensor(limits)), expected)
        assert len(calls) == 2 * 2


def test_the_tiles_of_one_vmap_do_not_serve_the_next():
    held = [2]
    mask, q = block_mask(lambda b, h, i, j: j % held[0] == 0, "cpu"), qkv("cpu")[0].detach()

    def attend(limit, form=lambda *_: mask):
        held[0] = limit
        loss = two_layers(q, form(mask.mask_mod, "cpu"))
        held[0] = 2  # The next limit may now get this one's address.
        return loss

    with torch.inference_mode():
        limits = torch.arange(3, 23)
        expected = torch.stack([attend(limit, dense) for limit in limits])
        torch.testing.assert_close(torch.vmap(attend, chunk_size=2)(limits), expected)


@torch.inference_mode()
def test_an_expanded_inference_tensor_is_followed_without_being_written_out(device):
    shown = torch.arange(LENGTH, device=device) % 2 == 0
    wide = shown.expand(2**40, LENGTH)
    mask = block_mask(lambda b, h, i, j: wide[i, j] & (j <= i), device)
    q = qkv(device)[0]
    before = two_layers(q, mask)
    shown[2:100] = False
    fresh = block_mask(mask.mask_mod, device)
    assert torch.equal(two_layers(q, mask), two_layers(q, fresh))
    assert not torch.equal(two_layers(q, mask), before)


def test_a_mask_of_inference_tensors_is_prepared_once(device):
    with torch.inference_mode():
        scores = torch.tensor([1, -1, torch.nan], device=device).repeat(LENGTH // 3)
        calls, rule = counted(lambda b, h, i, j: scores[j] > 0)
        mask = block_mask(rule, device)
        calls.clear()
        two_layers(qkv(device)[0], mask)
    assert len(calls) == 2


def test_the_modules_take_it(device):
    _, rule = documents([70, 200, LENGTH], device)
    mask, hidden = block_mask(rule, device), dense(rule, device)
    x = torch.randn(LENGTH, 2, 64, device=device)
    layer = te.TransformerLayer(64, 64, 2, self_attn_mask_type="arbitrary", device=device).eval()
    attention = te.MultiheadAttention(64, 2, attn_mask_type="arbitrary", device=device).eval()
    core = te.DotProductAttention(2, 32, attn_mask_type="arbitrary")
    heads = [x.unflatten(2, (2, 32))] * 3
    for module, inputs in ((layer, [x]), (attention, [x]), (core, heads)):
        torch.testing.assert_close(module(*inputs, mask), module(*inputs, hidden))
    assert "Mask: a BlockMask, in [1, 1, 3, 3] tiles" in str(core.explain(*heads, mask))
    assert core.explain(*heads, hidden).mask.startswith("a dense tensor [1, 1, 300, 300]")
    assert core.explain(*heads, attn_mask_type="causal").mask == "causal from the top left"


@pytest.mark.parametrize("inference", [False, True])
def test_it_follows_changes_in_place(device, inference):
    with torch.inference_mode(inference):
        document, rule = documents([70, LENGTH], device)
        mask, tensors = block_mask(rule, device), [each.detach() for each in qkv(device)]

        def assert_follows(hidden):
            results = (te.attention(*tensors, each, **OPTIONS) for each in (mask, hidden))
            torch.testing.assert_close(*results)

        assert_follows(dense(rule, device))
        document[:90] = 0
        assert_follows(dense(rule, device))
        mask.mask_mod = lambda b, h, i, j: rule(b, h, i, j) & (j > 5)
        hidden = dense(mask.mask_mod, device)
        assert_follows(hidden)
        mask.kv_num_blocks[..., 0] = 0
        hidden[:128] = True
        assert_follows(hidden)


def test_it_follows_the_loss_of_its_full_blocks():
    mask, tensors = block_mask(lambda b, h, i, j: j <= i, "cpu", 256), qkv("cpu", 256)
    te.attention(*tensors, mask, **OPTIONS)
    mask.full_kv_num_blocks = mask.full_kv_indices = None
    assert_same(tensors, mask, dense(documents([128, 256], "cpu")[1], "cpu", 256))


class Masker(torch.nn.Module):
    """Holds a mask whose rule reads it. Every tile is partial, whatever it holds."""

    def __init__(self):
        super().__init__()
        self.register_buffer("group", torch.arange(LENGTH) % 2)
        self.settings, self.ahead = {"steps": [3]}, 0
        self.mask = block_mask(and_masks(lambda b, h, i, j: self(i, j)), "cpu")

    @property
    def step(self):
        return self.settings["steps"][0]

    def forward(self, i, j):
        return (self.group[i] == self.group[j]) & ((j + self.ahead) % self.step > 0)


def test_it_follows_the_variables_that_its_rule_reads():
    masker, first = Masker(), 0
    mask, inner = masker.mask, masker.mask.mask_mod
    mask.mask_mod = functools.partial(lambda b, h, i, j, of: of(b, h, i, j) & (j > first), of=inner)

    def assert_follows():
        assert_same(qkv("cpu"), mask, dense(lambda b, h, i, j: masker(i, j) & (j > first), "cpu"))

    assert_follows()
    masker.group = torch.arange(LENGTH) % 5
    assert_follows()
    masker.ahead = 1
    assert_follows()
    masker.settings["steps"][0] = 4
    assert_follows()
    first = 40
    assert_follows()


def test_a_module_that_holds_its_mask_is_freed():
    masker = Masker()
    te.attention(*qkv("cpu"), masker.mask, **OPTIONS)
    reference = weakref.ref(masker)
    del masker
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("mode", [torch.inference_mode, functools.partial(torch.autocast, "cpu")])
def test_the_mode_of_its_first_call_does_not_matter(mode):
    calls, places = [], torch.randn(LENGTH, 3).mul(99).round()

    def rule(b, h, i, j):
        calls.append(0)
        return places[i] @ places[j] % 2 == 0

    mask, hidden = block_mask(rule, "cpu"), places @ places.T % 2 != 0
    with mode():
        te.attention(*qkv("cpu"), mask, **OPTIONS)
    calls.clear()
    assert_same(qkv("cpu"), mask, hidden)
    assert not calls


def test_a_rule_may_read_a_parameter_in_a_checkpoint():
    scores = torch.nn.Parameter(torch.randn(LENGTH))
    mask = block_mask(lambda b, h, i, j: scores[i] * scores[j] > 0, "cpu")
    attend = functools.partial(checkpoint, te.attention, use_reentrant=False)
    assert_same(qkv("cpu"), mask, dense(mask.mask_mod, "cpu"), attend)


@pytest.mark.filterwarnings("ignore:Attention falls back")
@pytest.mark.parametrize(
    ("where", "mode"),
    [("meta", contextlib.nullcontext), ("meta", torch.inference_mode), ("cpu", FakeTensorMode)],
)
def test_it_needs_no_data_to_give_a_shape(where, mode):
    with mode():
        tensors = qkv(where)
        mask = block_mask(lambda b, h, i, j: j <= i, where)
        shapes = {te.attention(*tensors, mask, **OPTIONS).shape for _ in range(2)}
    assert shapes == {tensors[0].shape}


@pytest.mark.parametrize("shape", [(1, 1, 256, LENGTH), (3, 1, LENGTH, LENGTH), (1, 4, 300, 300)])
def test_one_that_does_not_fit_names_both_shapes(shape):
    mask = create_block_mask(lambda b, h, i, j: j <= i, *shape, device="cpu")
    with pytest.raises(ValueError, match="BlockMask") as error:
        te.attention(*qkv("cpu"), mask, **OPTIONS)
    assert str(list(shape)) in str(error.value) and "[2, 2, 300, 300]" in str(error.value)


def test_a_rule_must_give_booleans():
    mask = block_mask(lambda b, h, i, j: j <= i, "cpu")
    mask.mask_mod = lambda b, h, i, j: i - j
    with pytest.raises(TypeError, match=r"mask_mod gives torch\.int64"):
        te.attention(*qkv("cpu"), mask, **OPTIONS)


def test_128k_tokens_make_no_dense_mask(device):
    length, calls = 1 << 17, []

    def rule(b, h, i, j):
        calls.append(0)
        return j <= i

    columns = torch.arange(length // 128, dtype=torch.int32, device=device)[None, None, :, None]
    counts = torch.ones_like(columns[..., 0])
    mask = BlockMask((length, length), counts, columns, *[None] * 6, (128, 128), rule)
    tensors = qkv(device, length, 1, 1)
    out = te.attention(*tensors, mask, **OPTIONS)
    chunks = [each.view(-1, 1, 128, 64) for each in tensors]
    expected = te.attention(*chunks, qkv_format="bhsd", attn_mask_type="causal")
    torch.testing.assert_close(out.view_as(expected), expected, atol=0.02, rtol=0.02)
    assert len(calls) <= 3


@pytest.mark.parametrize("form", [block_mask, dense])
def test_a_tenth_of_the_pairs_take_a_quarter_of_the_time_on_the_cpu(form):
    length = 4000
    document, _ = documents(range(400, length + 1, 400), "cpu")
    mask = form(lambda b, h, i, j: document[i] == document[j], "cpu", length)
    tensors = qkv("cpu", length, 1, 4)

    def seconds(*mask, **options):
        start = time.process_time()
        out = te.attention(*tensors, *mask, **options)
        torch.autograd.grad(out, tensors, out)
        return time.process_time() - start

    # A shared host's speed drifts by half, so each call is set against its neighbour.
    ratios = [seconds(mask, **OPTIONS) / seconds(**OPTIONS | NO_MASK) for _ in range(15)]
    assert statistics.median(ratios) < 1 / 4


@pytest.mark.parametrize("query", [0, 127, 129])
@pytest.mark.parametrize("key", [0, 127, 8191, 8192, 8399])
def test_a_lone_pair_in_a_dense_mask_is_found_on_the_cpu(query, key):
    q, (k, v) = torch.randn(1, 1, 130, 8), torch.randn(2, 1, 1, 8400, 8)
    hidden = torch.ones(130, 8400, dtype=torch.bool)
    hidden[query, key] = False
    expected = torch.zeros_like(q)
    expected[:, :, query] = v[:, :, key]
    with te.record_attention() as calls:
        out = te.attention(q, k, v, hidden, **OPTIONS)
    assert calls[0].kernel.startswith("cpu_fwd_")
    torch.testing.assert_close(out, expected)
