"""Adds the barrier that gfx950's causal images of head size 128 lack.

Their workgroups compute two tiles, and a wave may start to fill the LDS for the second while
another still reads it for the first. No instruction moves far, and no wait state is taken away.
"""

import hashlib
import re
import struct

_S_NOP, _S_BARRIER, _WAIT_FOR_ALL = 0xBF800000, 0xBF8A0000, 0xBF8C0000
_BRANCH_IF_SCC = 0xBF850000  # Its low half counts the words that it skips.
_LACKS_BARRIER = re.compile(r"gfx950/(fwd_hd128_bf16_causal.*|bwd_hd128_.*_causal_.*)")

# A change is {file offset: (the word there, its replacement)}.
Change = dict[int, tuple[int, int]]


def _before_each_tile(offset: int) -> Change:
    return {offset: (_S_NOP, _S_BARRIER)}


def _after_each_tile(offset: int) -> Change:
    """A tile ends with a wait, after a branch that skips nothing.

    The wait takes that branch's place, and a tile that ends early jumps to it there.
    """
    skipped = 0x172
    return {
        offset - 4 * skipped: (_BRANCH_IF_SCC + skipped, _BRANCH_IF_SCC + skipped - 1),
        offset: (_BRANCH_IF_SCC, _WAIT_FOR_ALL),
        offset + 4: (_WAIT_FOR_ALL, _S_BARRIER),
    }


# By the start of the file's SHA-256.
_CHANGES = {
    "bb2ba1c81baec331": _before_each_tile(0x268C),  # fwd_hd128_bf16_causal
    "acfef5329dbfde56": _before_each_tile(0x270C),  # ..._group
    "88472e015091dff7": _after_each_tile(0xBFA8),  # bwd_hd128_bf16_causal_a16_psskddv
    "68bc0945e45bf8f5": _after_each_tile(0xBF8C),  # ..._a32_psskddv
    "cb72853cd4a5721d": _after_each_tile(0xBFB8),  # ..._a32_psskddv_group
    "fefaebf331aebea6": _after_each_tile(0xB79C),  # ..._br_a16_psskddv
    "0f8f78e68c3c389d": _after_each_tile(0xB70C),  # ..._br_a32_psskddv
    "93bcf3fd5816dd76": _after_each_tile(0xB738),  # ..._br_a32_psskddv_group
    "39f9d3c87d7eff40": _after_each_tile(0xBFA8),  # The same six in fp16
    "af81b958a471caa3": _after_each_tile(0xBF8C),
    "9c27e4a54835b122": _after_each_tile(0xBFB8),
    "5d1ea79a38acf58e": _after_each_tile(0xB79C),
    "cb3702beabe31668": _after_each_tile(0xB70C),
    "15484f02b04f4215": _after_each_tile(0xB738),
}


def with_barrier(architecture: str, name: str, code: bytes) -> bytes | None:
    """The image, changed if it needs that. None for an unknown version of one that does."""
    if not _LACKS_BARRIER.fullmatch(f"{architecture}/{name}"):
        return code
    change = _CHANGES.get(hashlib.sha256(code).hexdigest()[:16])
    if change is None:
        return None
    changed = bytearray(code)
    for offset, (old, new) in change.items():
        assert struct.unpack_from("<I", code, offset) == (old,)
        struct.pack_into("<I", changed, offset, new)
    return bytes(changed)
