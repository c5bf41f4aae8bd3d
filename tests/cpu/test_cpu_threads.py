"""However work is split between threads, results are right and repeat bit for bit."""

import itertools

import pytest
import torch
from judge import Case, assert_result, make_inputs

LONG = Case(dtype=torch.float32, batch=1, heads=1, queries=700, head_dim=16)
CASES = {
    "one_head": LONG.but(softmax_type="learnable"),
    "multi_query": LONG.but(heads=5, kv_heads=1, queries=200, mask_type="causal", dropout=0.1),
    "narrow_window": LONG.but(keys=900, window=(40, 3), softmax_type="learnable"),
    "keyless_chunks": LONG.but(keys=150, mask_type="causal_bottom_right"),
    "more_heads_than_threads": LONG.but(batch=2, heads=4, queries=140, gradients=("v",)),
    "too_wide_for_one_chunk": LONG.but(head_dim=512, queries=400, keys=150),
    "keys_hidden_from_some_chunks": LONG.but(mask_type="arbitrary", mask_blocks=(256, 128)),
    "mask_wider_than_a_strip": LONG.but(
        queries=140, keys=8500, mask_type="arbitrary", mask_blocks=(128, 256)
    ),
    "ragged": LONG.but(
        format="thd", mask_type="padding_causal", batch=5, lengths_q=(3, 600, 0, 1, 130), gaps=True
    ),
}
BIAS_SHAPES = ["".join(axes) for axes in itertools.product("b1", "h1", "q1", "k1")]


def check_repeats(isa, case):
    inputs = make_inputs(case.but(dtype=isa.widest(case.dtype)), "cpu")
    first = isa.run(inputs)
    assert_result(inputs, first)
    for _ in range(2):
        torch.testing.assert_close(isa.run(inputs), first, rtol=0, atol=0)


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("name", CASES)
def test_split_work(isa, set_threads, name, threads):
    set_threads(threads)
    check_repeats(isa, CASES[name])


@pytest.mark.parametrize("shape", BIAS_SHAPES)
def test_bias_gradient_over_any_broadcast(isa, set_threads, shape):
    set_threads(5)
    case = LONG.but(batch=2, heads=2, queries=70, keys=530, lse=True, window=(500, 5))
    check_repeats(isa, case.but(bias_type="post_scale_bias", bias_shape=shape))


def test_one_long_sequence_among_very_many_short_ones(isa, set_threads):
    set_threads(2)
    lengths = torch.tensor([0, 1000, *[1] * 80_000])
    cu_seqlens = lengths.cumsum(0).int()
    q, k, v = (x.requires_grad_() for x in torch.randn(3, 81_000, 1, 8, dtype=torch.bfloat16))
    out = isa.attention(
        q, k, v, qkv_format="thd", attn_mask_type="padding", cu_seqlens_q=cu_seqlens
    )
    out.sum().backward()
    assert torch.equal(out[1000:], v[1000:])
    assert v.grad[1000:].eq(1).all()
    assert not q.grad[1000:].any()
