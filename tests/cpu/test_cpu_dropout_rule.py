"""The dropout mask equals an element-by-element model of its rule."""

import itertools

import pytest
import torch

import transformer_engine_rocm.pytorch as te

WORD = 2**32


def philox(counter, key, rounds):
    (a, b, c, d), (low, high) = counter, key
    for _ in range(rounds):
        (a_high, a_low), (c_high, c_low) = (
            divmod(a * 0xD2511F53, WORD),
            divmod(c * 0xCD9E8D57, WORD),
        )
        a, b, c, d = c_high ^ b ^ low, c_low, a_high ^ d ^ high, a_low
        low, high = (low + 0x9E3779B9) % WORD, (high + 0xBB67AE85) % WORD
    return a, b, c, d


def draw(seed, offset, batch_head, i, j):
    (seed_high, seed_low), (offset_high, offset_low) = (
        divmod(value % WORD**2, WORD) for value in (seed, offset)
    )
    counter = (offset_low, batch_head, i // 16 * 8 + i % 8, j // 16 * 4 + j % 8 // 2)
    word = philox(counter, (seed_low, seed_high ^ offset_high), 7)[i % 16 // 8 + j % 16 // 8 * 2]
    return word >> 16 if j % 2 else word & 0xFFFF


def model_mask(state, shape, dropout):
    batch, heads, queries, keys = shape
    places = itertools.product(range(batch * heads), range(queries), range(keys))
    draws = torch.tensor([draw(*state, *place) for place in places])
    return draws.view(shape) >= round(dropout * 2**16)


ZEROS = "00000000 00000000 00000000 00000000 00000000 00000000"
ONES = "ffffffff ffffffff ffffffff ffffffff ffffffff ffffffff"
PI = "243f6a88 85a308d3 13198a2e 03707344 a4093822 299f31d0"


@pytest.mark.parametrize(
    ("rounds", "counter_and_key", "expected"),
    [
        (7, ZEROS, "5f6fb709 0d893f64 4f121f81 4f730a48"),
        (7, ONES, "5207ddc2 45165e59 4d8ee751 8c52f662"),
        (7, PI, "4dfccaba 190a87f0 c47362ba b6b5242a"),
        (10, ZEROS, "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
        (10, PI, "d16cfe09 94fdcceb 5001e420 24126ea1"),
    ],
)
def test_model_gives_the_known_answers_of_random123(rounds, counter_and_key, expected):
    words = [int(word, 16) for word in counter_and_key.split()]
    assert " ".join(f"{word:08x}" for word in philox(words[:4], words[4:], rounds)) == expected


@pytest.mark.parametrize(
    ("state", "shape", "dropout"),
    [
        ((0, 0), (2, 3, 35, 21), 0.5),
        ((-0x123456789ABCDEF, 0x7654321_FEDCBA98), (1, 2, 18, 270), 0.1),
        ((1, 2), (1, 1, 3, 3), 0.0),
        ((1, 2), (1, 1, 3, 3), 1.0),
    ],
)
def test_standalone_mask_follows_the_rule(isa, state, shape, dropout):
    mask = te.dropout_mask(torch.tensor(state), shape, dropout, backend=isa.backend)
    assert torch.equal(mask, model_mask(state, shape, dropout))


def test_both_passes_follow_the_rule(isa):
    """With equal weights and identities for V and dO, the output and dV spell out the mask."""
    state, size = (2**40 + 7, 2**33 + 16), 140
    identity = torch.eye(size, dtype=torch.bfloat16).expand(1, 2, size, size)
    v, zeros = identity.clone().requires_grad_(), torch.zeros_like(identity)
    out = isa.attention(zeros, zeros, v, attention_dropout=0.25, rng_state=torch.tensor(state))
    out.backward(identity)
    expected = model_mask(state, (1, 2, size, size), 0.25) / (0.75 * size)
    torch.testing.assert_close(out, expected.bfloat16())
    torch.testing.assert_close(v.grad.mT, expected.bfloat16())
