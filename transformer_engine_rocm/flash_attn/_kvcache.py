"""FlashAttention's decoding step."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from .. import _attention
from .._attention import DTYPES, Problem, pages_in_use
from .._base.checks import check_integer, check_shape, check_tensor
from .._base.internals import is_any_autocast_enabled
from .._base.value_checks import check_entries
from .._ops.heads import rotate
from .._ops.rotation import Rotation
from ..pytorch.attention._conventions import as_flash_attn
from ._attend import Lengths, Options, attend_with_lse, to_problem

_INDEX_TYPES = (torch.int32, torch.int64)
_ANGLE_TYPES = (*DTYPES, torch.float64)
_LARGEST_INDEX = 2**31 - 1


@torch.no_grad()
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes `k` and `v` into the caches at `cache_seqlens`, then attends to the caches.

    The caches are [b, s, h, d], or [pages, page size, h, d] with a `block_table`. Sequence n's keys
    run from `cache_leftpad[n]` to the last one written. There is no backward.
    """
    _check_rows(q, k_cache=k_cache, v_cache=v_cache, k=k, v=v)
    if (k is None) != (v is None) or (rotary_cos is None) != (rotary_sin is None):
        raise ValueError("expected k together with v, and rotary_cos together with rotary_sin")
    if k is None and rotary_cos is not None:
        raise ValueError("rotary_cos came without k; expected new keys to rotate")
    batch, added = q.shape[0], 0 if k is None else k.shape[1]
    pages = _pages(q, block_table, cache_batch_idx)
    capacity = k_cache.shape[1] * (1 if pages is None else pages.shape[1])
    # On a GPU the write below and attention check what they use, so only padding needs more.
    checks_here = q.is_cpu or cache_leftpad is not None
    lengths = _lengths(q, cache_seqlens, capacity, added, checks_here)
    ends = lengths + added if added else lengths
    starts = None
    if cache_leftpad is not None:
        starts = _per_sequence("cache_leftpad", cache_leftpad, q)
        starts = check_entries("cache_leftpad", starts, 0, capacity, "the cache's size")
    if pages is not None and checks_here:
        name = "cache_batch_idx" if block_table is None else "block_table"
        first_used = None if starts is None else starts.minimum(lengths)
        pages = pages_in_use(name, pages, k_cache, ends, first_used)

    caches = (k_cache[:batch], v_cache[:batch]) if pages is None else (k_cache, v_cache)
    cu_seqlens_q = torch.arange(batch + 1, dtype=torch.int32, device=q.device)
    if q.shape[1] != 1:
        cu_seqlens_q = cu_seqlens_q * q.shape[1]
    cu_seqlens_k = torch.nn.functional.pad(ends.cumsum(0, dtype=torch.int32), (1, 0))
    offsets = Lengths(cu_seqlens_q, cu_seqlens_k)
    options = Options(0.0, softmax_scale, causal, window_size, softcap, alibi_slopes, False, False)
    with _without_autocast(q):  # It would read a copy of the caches.
        problem = to_problem(q, *caches, "bshd", offsets, options, pages)
        if starts is not None:
            row = torch.arange(capacity, device=q.device)
            padding = ((row < starts[:, None]) | (row >= ends[:, None]))[:, None, None]
            problem = problem._replace(cu_seqlens_q=None, cu_seqlens_kv=None, padding_kv=padding)
        if k is not None and v is not None:
            positions = _counted_from(lengths, added)
            if rotary_cos is not None and rotary_sin is not None:
                angles = rotary_cos, rotary_sin, bool(rotary_interleaved)
                problem, k = _rotated(problem, k, lengths, positions, *angles)
            place = _place(positions, pages, k_cache)
            k_cache.index_put_(place, k)
            v_cache.index_put_(place, v)
        if return_softmax_lse:
            return as_flash_attn(attend_with_lse, problem)
        return as_flash_attn(_attention.attend, problem)[0]


def _without_autocast(q: Tensor) -> AbstractContextManager[Any]:
    if is_any_autocast_enabled():
        return torch.autocast(q.device.type, enabled=False)
    return nullcontext()


def _lengths(
    q: Tensor, cache_seqlens: int | Tensor | None, capacity: int, added: int, checks_entries: bool
) -> Tensor:
    """The keys that each sequence has before the new ones, as int64."""
    if isinstance(cache_seqlens, Tensor):
        lengths = _per_sequence("cache_seqlens", cache_seqlens, q).long()
        if not checks_entries:
            return lengths
        room = "the cache's size less the new keys"
        return check_entries("cache_seqlens", lengths, 0, capacity - added, room)
    length = check_integer("cache_seqlens", capacity if cache_seqlens is None else cache_seqlens, 0)
    if length + added > capacity:
        raise ValueError(
            f"cache_seqlens is {cache_seqlens}, and {added} keys are new; "
            f"expected at most {capacity} in all, the cache's size"
        )
    return torch.full(q.shape[:1], length, device=q.device)


def _counted_from(lengths: Tensor, count: int) -> Tensor:
    first = lengths[:, None]
    return first if count == 1 else first + torch.arange(count, device=lengths.device)


def _place(positions: Tensor, pages: Tensor | None, cache: Tensor) -> tuple[Tensor, Tensor]:
    """The new keys' indices into a cache.

    Indexing asserts that none is too large, but would count a negative one from the end.
    """
    size = cache.shape[1]
    if pages is None:
        page = torch.arange(len(positions), device=positions.device)[:, None]
        return page, torch.where(positions < 0, size, positions)
    if pages.shape[1] == 1:
        page, row = pages, positions
    else:
        page, row = pages.gather(1, positions // size), positions % size
    return page.long(), torch.where((page | positions) < 0, size, row)


def _check_rows(q: Tensor, **others: Any) -> None:
    """Runs before anything is written to the caches."""
    check_tensor("q", q, q, DTYPES)
    for name, tensor in {"q": q, **others}.items():
        if name in ("k", "v") and tensor is None:
            continue
        if check_tensor(name, tensor, q, (q.dtype,)).ndim != 4:
            raise ValueError(f"{name} has shape {list(tensor.shape)}; expected [b, s, h, d]")
        if name in ("k", "v") and others["k"] is not None:
            shape = (q.shape[0], others["k"].shape[1], *others[f"{name}_cache"].shape[2:])
            check_shape(name, tensor, shape, "batch, new keys, and the cache's heads and size")


def _per_sequence(name: str, values: Tensor, q: Tensor) -> Tensor:
    check_tensor(name, values, q, _INDEX_TYPES)
    return _narrowed(check_shape(name, values, q.shape[:1], "batch size"))


def _narrowed(indices: Tensor) -> Tensor:
    """As int32, in which an entry that is out of range stays so."""
    if indices.dtype == torch.int32:
        return indices
    return indices.clamp(-_LARGEST_INDEX, _LARGEST_INDEX).int()


def _pages(q: Tensor, block_table: Tensor | None, cache_batch_idx: Tensor | None) -> Tensor | None:
    """Each sequence's entries of the caches' first axis; None if sequence n has entry n."""
    if block_table is None:
        if cache_batch_idx is None:
            return None
        return _per_sequence("cache_batch_idx", cache_batch_idx, q)[:, None]
    if cache_batch_idx is not None:
        raise ValueError("cache_batch_idx came with block_table; expected one of them")
    shape = (q.shape[0], *check_tensor("block_table", block_table, q, _INDEX_TYPES).shape[-1:])
    return _narrowed(check_shape("block_table", block_table, shape, "batch size, pages"))


def _rotated(
    problem: Problem,
    k: Tensor,
    lengths: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
) -> tuple[Problem, Tensor]:
    """Rotates the queries and the new keys. Unmasked queries all take the first new position."""
    q = problem.q
    shape = check_tensor("rotary_cos", cos, q, _ANGLE_TYPES).shape
    if len(shape) != 2 or 2 * shape[1] > q.shape[3]:
        raise ValueError(
            f"rotary_cos has shape {list(shape)}; "
            f"expected [positions, r / 2] with r at most the head size, {q.shape[3]}"
        )
    check_shape(
        "rotary_sin", check_tensor("rotary_sin", sin, q, _ANGLE_TYPES), shape, "as rotary_cos"
    )

    def rotation_at(at: Tensor) -> Rotation:
        if at.is_cpu:
            meaning = "the rows of rotary_cos"
            at = check_entries("cache_seqlens, counted on,", at, 0, shape[0] - 1, meaning)
        return Rotation.of_pairs(cos[at, None], sin[at, None], interleaved)

    of_keys = of_queries = rotation_at(positions)
    is_ordered = problem.window_left >= 0 or problem.window_right >= 0
    query_positions = q.shape[1] if is_ordered else 1
    if query_positions != k.shape[1]:
        of_queries = rotation_at(_counted_from(lengths, query_positions))
    return problem._replace(q=rotate(q, of_queries)), rotate(k, of_keys)
