"""Masks with a random structure of blocks."""

import torch


def draw_blocks(noise, case, pairs_shape, uniform):
    """The dense mask, and its `BlockMask` if the case wants one. `noise` fills partial blocks."""
    *_, queries, keys = pairs_shape
    height, width = case.mask_blocks
    rows, columns = -(-queries // height), -(-keys // width)
    # A BlockMask's rule may tell apart heads that share their blocks.
    planes = (noise.shape[0], 1 if case.seed % 3 == 0 else noise.shape[1])
    draws = uniform(*planes, rows, columns) * (uniform(*planes, rows, 1) > 0.1)
    is_partial, is_full = draws > 0.7, (draws > 0.4) & (draws <= 0.7)

    def by_pair(blocks):
        pairs = blocks.repeat_interleave(height, 2).repeat_interleave(width, 3)
        return pairs[..., :queries, :keys]

    hidden = ~by_pair(is_full) & (noise | ~by_pair(is_partial))
    if not case.as_block_mask:
        return hidden, None

    from torch.nn.attention.flex_attention import BlockMask

    shown = ~noise.expand(-1, -1, queries, keys)
    squeezed = shown.squeeze((0, 1))

    def rule(b, h, i, j):
        planes = [index for index, size in zip((b, h), shown.shape, strict=False) if size > 1]
        return squeezed[(*planes, i, j)]

    lists = (*_listed(is_partial), *_listed(is_full))
    return hidden, BlockMask.from_kv_blocks(*lists, (height, width), rule, (queries, keys))


def _listed(blocks):
    marks = blocks.int()
    return marks.sum(-1, dtype=torch.int32), marks.argsort(dim=-1, descending=True).int()
