"""The dropout masks of AMD's kernels, for ours that run before or after those."""

from typing import NamedTuple

import triton
import triton.language as tl

# A call's `features` name the family of its mask from this bit on, if that is one of AMD's.
FAMILY_SHIFT = tl.constexpr(16)
LIBAOTRITON_FAMILY = tl.constexpr(3)  # NVTE_ATTN_DROPOUT_LIBAOTRITON


class Dropout(NamedTuple):
    rng_state: tl.tensor  # null without dropout
    is_libaotritons: tl.tensor  # or else Composable Kernel's
    threshold: tl.tensor
    rescale: tl.tensor
    heads: tl.tensor
    queries: tl.tensor  # of the whole mask
    keys: tl.tensor


@triton.jit
def _word(
    number: tl.tensor, first: tl.tensor, second: tl.tensor, third: tl.tensor, fourth: tl.tensor
) -> tl.tensor:
    odd = number % 2 != 0
    return tl.where(number < 2, tl.where(odd, second, first), tl.where(odd, fourth, third))


@triton.jit
def amds_kept_pairs(
    dropout: Dropout, batch: tl.tensor, head: tl.tensor, query: tl.tensor, key: tl.tensor
) -> tl.tensor:
    """By the positions in a sequence."""
    seed, offset = tl.load(dropout.rng_state), tl.load(dropout.rng_state + 1)
    batch_and_head = batch * dropout.heads + head
    query, key = tl.broadcast(query[:, None], key[None, :])
    if dropout.is_libaotritons != 0:
        # A Philox call covers four keys of a query.
        row = batch_and_head * dropout.queries + query
        a, b, c, d = tl.randint4x(seed, offset + row * tl.cdiv(dropout.keys, 4) + key // 4)
        kept = _word(key % 4, a, c, b, d).to(tl.int32, bitcast=True) > dropout.threshold
    else:
        # 64 calls of 16 bytes cover a block of 32 x 32 pairs.
        counter = offset + batch_and_head * 64 + (query // 8 % 2 * 32 + key % 32)
        low, high = counter.to(tl.uint32), (counter >> 32).to(tl.uint32)
        query_block, key_block = (query // 32).to(tl.uint32), (key // 32).to(tl.uint32)
        a, b, c, d = tl.philox(seed, low, high, query_block, key_block, 7)
        draws = _word(query // 16 % 2 * 2 + query // 4 % 2, a, b, c, d)
        kept = (draws >> (query % 4 * 8).to(tl.uint32)) & 0xFF < dropout.threshold.to(tl.uint32)
    return kept
