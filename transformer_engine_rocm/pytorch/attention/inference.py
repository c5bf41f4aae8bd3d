"""The KV cache of generation, with Transformer Engine's interface."""

import operator
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._attention import DTYPES, gather_pages, stand_in
from ..._base.checks import (
    check_integer,
    check_option,
    check_shape,
    check_tensor,
    reject_unimplemented,
)
from ..._base.tracing import is_captured
from ..module._base import resolve_device
from ._page_pool import PagePool
from ._step_stores import NO_MODULE, StepStores, Store, check_repeat, handle_of
from ._step_tokens import StepLayout, StepTokens
from ._store_rows import Pair, store_rows

__all__ = ["InferenceParams"]

_FORMATS = ("bshd", "sbhd", "thd")
# Enough of a step's tokens to tell it from another.
_SAMPLED_TOKENS = 16


class CacheView(NamedTuple):
    """A layer's cache as a batch of this size sees it."""

    batch: int
    k: Tensor  # [b, s, h, d]; only a stand-in if there are pages
    v: Tensor
    cu_seqlens_q: Tensor
    cu_seqlens_kv: Tensor
    pages: tuple[Tensor, Tensor, Tensor] | None  # K, V and their table


class InferenceParams:
    """Holds every layer's keys and values while sequences are generated.

    Call `pre_step` before each step, and pass this object as `inference_params` to the layers, of
    which each needs its own `layer_number`. The kernels read the cache in place.

    A contiguous cache has `max_sequence_length` rows for each of `max_batch_size` sequences. With
    `is_paged`, sequences take pages of `page_size` tokens from a pool of `total_num_pages`, by
    default enough for the same. `max_ctx_len` is the most tokens that a sequence gains in one step,
    by default any. `device` is by default the GPU if there is one.
    """

    _before: Mapping[Any, int] = {}  # The lengths, before this step, of those that it continues.
    _ended: frozenset[Any] = frozenset()  # The sequences that this step left out.
    _unfinished: tuple[object, Tensor] | None = None  # A sample of the last step, if cut short.

    def __init__(
        self,
        max_batch_size: int,
        max_sequence_length: int,
        num_heads_kv: int | None = None,
        head_dim_k: int | None = None,
        dtype: torch.dtype | None = None,
        head_dim_v: int | None = None,
        is_paged: bool = False,
        total_num_pages: int | None = None,
        page_size: int | None = None,
        max_ctx_len: int | None = None,
        qkv_format: str = "bshd",
        custom_cache_manager: Any = None,
        *,
        device: torch.device | str | None = None,
    ) -> None:
        reject_unimplemented(custom_cache_manager=custom_cache_manager is not None)
        batch = self.max_batch_size = check_integer("max_batch_size", max_batch_size, 1)
        length = check_integer("max_sequence_length", max_sequence_length, 1)
        self.max_sequence_length = length
        self.num_heads_kv = check_integer("num_heads_kv", num_heads_kv, 1)
        self.head_dim_k = check_integer("head_dim_k", head_dim_k, 1)
        self.head_dim_v = _count_or("head_dim_v", head_dim_v, self.head_dim_k)
        if dtype is None or dtype not in DTYPES:
            raise TypeError(f"dtype is {dtype!r}; expected {' or '.join(map(str, DTYPES))}")
        self.dtype = dtype
        self.max_ctx_len = _count_or("max_ctx_len", max_ctx_len, length)
        self.input_qkv_format = check_option("qkv_format", qkv_format, _FORMATS)

        # A contiguous cache is laid out as one page for each row of the batch.
        self.is_paged = bool(is_paged)
        self.page_size, self.total_num_pages = length, batch
        if is_paged:
            self.page_size = check_integer("page_size", page_size, 1)
            enough = batch * -(-length // self.page_size)
            self.total_num_pages = _count_or("total_num_pages", total_num_pages, enough)

        with torch.inference_mode(False):
            self._lengths = torch.zeros(
                3, batch + 1, dtype=torch.int32, device=resolve_device(device)
            )
            self.device = self._lengths.device
            spare_row = self.total_num_pages * self.page_size
            self._tokens = StepTokens(batch, self.max_ctx_len, spare_row, self.device)
            self._pool: PagePool | None = None
            self.page_table: Tensor | None = None
            if is_paged:
                self._pool = PagePool(self.total_num_pages, self.page_size, batch)
                self.page_table = self._lengths.new_zeros(batch, self._pool.pages_for(length))
            self._stores = StepStores(batch, self.device)
            self._attach()
        self.sequences: OrderedDict[Any, int] = OrderedDict()  # Their lengths after this step.
        self._rows: dict[int, tuple[Tensor, Tensor]] = {}
        self._views: dict[int, CacheView] = {}

    def __repr__(self) -> str:
        names = ["max_batch_size", "max_sequence_length", "num_heads_kv", "head_dim_k", "dtype"]
        names += ["head_dim_v", "is_paged", *["total_num_pages", "page_size"] * self.is_paged]
        return f"InferenceParams({', '.join(f'{name}={getattr(self, name)}' for name in names)})"

    def __getstate__(self) -> dict[str, Any]:
        """Pickle would give the views memory of their own."""
        return self.__dict__ | {"_views": {}, "_layout": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        with torch.inference_mode(False):
            if "_stores" not in state:
                self._stores = StepStores(self.max_batch_size, self.device, self._rows)
            self._attach()

    def _attach(self) -> None:
        self._handle = handle_of(self)
        self._layout = self._layout_of(self._lengths, self.page_table)

    def _layout_of(self, lengths: Tensor, page_table: Tensor | None) -> StepLayout:
        spare_row = self.total_num_pages * self.page_size
        return StepLayout(lengths[0], lengths[2, 1:], page_table, self.page_size, spare_row)

    @property
    def cu_seqlens_q(self) -> Tensor:
        return self._lengths[0]

    @property
    def cu_seqlens_kv(self) -> Tensor:
        return self._lengths[1]

    @property
    def batch_size(self) -> int:
        return len(self.sequences)

    def reset(self) -> None:
        """Ends every sequence, and keeps the memory."""
        self.sequences, self._before, self._ended = OrderedDict(), {}, frozenset()
        self._unfinished = None
        self._stores.begin(set(), has_history=False)
        if self._pool is not None:
            self._pool.assign({})

    def allocate_memory(self, layer_number: int) -> None:
        """Makes a layer's cache now rather than at its first step, unless it has one."""
        if check_integer("layer_number", layer_number, 0) in self._rows:
            return
        shape = (self.total_num_pages * self.page_size + 1, self.num_heads_kv)
        with torch.inference_mode(False):
            self._rows[layer_number] = (
                torch.zeros(*shape, self.head_dim_k, dtype=self.dtype, device=self.device),
                torch.zeros(*shape, self.head_dim_v, dtype=self.dtype, device=self.device),
            )

    def pre_step(self, step_dict: Mapping[Any, int]) -> None:
        """Announces a step: each sequence's id and its number of new tokens, in the batch's order.

        A new id starts a sequence, and one that is left out ends. An error changes nothing. If the
        last step did not get through every layer, its tokens are taken back.
        """
        tokens = self._tokens.total if self.sequences else 0
        layers = self._stores.finished_layers(tokens, self._tokens.longest)
        held = self._before if layers is None else self.sequences
        lengths = self._lengths_after(step_dict, held)
        if self._pool is not None:
            self._pool.check_room(lengths)
        unfinished = self._check_retry(lengths) if layers is None else None
        if tokens and not self.sequences.keys().isdisjoint(lengths):
            self._stores.confirm_replay(layers, self.batch_size)

        before = {sequence: held[sequence] for sequence in lengths if sequence in held}
        if self._pool is None or self.page_table is None:
            self._move_rows(lengths, before)
        elif (pages := self._pool.assign(lengths)) is not None:
            self.page_table[: pages.shape[0], : pages.shape[1]].copy_(pages, non_blocking=True)
        self._announce(lengths, before)
        layers = self._stores.layers | set(self._stores.done) if layers is None else layers
        self._stores.begin(layers, has_history=any(before.values()))
        self._ended, self._unfinished = frozenset(held.keys() - lengths.keys()), unfinished
        self.sequences, self._before = lengths, before

    def get_seqlens_pre_step(self) -> Tensor:
        """The tokens that each sequence had before this step: int32 [max_batch_size]."""
        return self._lengths[2, 1:]

    def step(
        self, layer_number: int, new_k: Tensor, new_v: Tensor, qkv_format: str
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, int, str]:
        """Stores a layer's new keys and values. The attention modules call this themselves.

        Returns the K cache, the V cache, `cu_seqlens_q`, `cu_seqlens_kv`, `max_sequence_length`,
        and "bshd", "sbhd_2bshd" or "thd_2bshd". A cache is [total_num_pages, page_size, h, d],
        which if contiguous is [max_batch_size, max_sequence_length, h, d].
        """
        self._check_tokens("new_k", new_k, qkv_format, (self.dtype,))
        self._check_new(("new_k", "new_v"), new_k, new_v, new_k.shape[:-2])
        k_cache, v_cache = self._cache(layer_number)
        with torch.no_grad():
            self._store(layer_number, None, (new_k, new_v), qkv_format, None)
        formats = "bshd" if qkv_format == "bshd" else f"{qkv_format}_2bshd"
        lengths = self.cu_seqlens_q, self.cu_seqlens_kv, self.max_sequence_length
        return k_cache, v_cache, *lengths, formats

    def convert_paged_to_nonpaged(self, layer_number: int) -> tuple[Tensor, Tensor]:
        """A layer's K and V as [batch_size, max_sequence_length, h, d]; copies if it is paged."""
        k, v = self._cache(layer_number)
        if self.page_table is None:
            return k[: self.batch_size], v[: self.batch_size]
        table, length = self.page_table[: self.batch_size], self.max_sequence_length
        # Beyond a sequence's end its pages and its table hold what other sequences left.
        ends = self.cu_seqlens_kv.diff()[: self.batch_size, None]
        is_unused = (torch.arange(length, device=self.device) >= ends)[..., None, None]
        k, v = (gather_pages(x, table, length).masked_fill_(is_unused, 0) for x in (k, v))
        return k, v

    def _announce(self, lengths: Mapping[Any, int], before: Mapping[Any, int]) -> None:
        """Tells the device the step's lengths, and where its tokens belong."""
        unused = [0] * (self.max_batch_size - len(lengths))
        starts = [before.get(sequence, 0) for sequence in lengths] + unused
        ends = [*lengths.values(), *unused]
        counts = list(map(operator.sub, ends, starts))
        rows = [[0, *accumulate(counts)], [0, *accumulate(ends)], [0, *starts]]
        on_host = torch.tensor(rows, dtype=torch.int32, device="cpu")
        self._lengths.copy_(on_host, non_blocking=True)
        table = None if self._pool is None else self._pool.table
        self._tokens.locate(self._layout_of(on_host, table), counts)

    def _check_retry(self, lengths: Mapping[Any, int]) -> tuple[object, Tensor] | None:
        """Checks that the failed step can be taken back. Returns a sample of what it stored."""
        for sequence in self._ended.intersection(lengths):
            raise ValueError(
                f"step_dict has sequence {sequence!r}, which ended when a step that then failed "
                "was announced; expected another id, or reset(), to start it anew"
            )
        done = self._stores.done
        if not done or self._stores.failed - done.keys():
            return None
        # Steps that stop at one layer, each on other tokens, are not retries: they skip the rest.
        rows = self._layout.packed(min(self._tokens.total, _SAMPLED_TOKENS))[:, 0]
        step, values = (dict(self.sequences), set(done)), self._rows[min(done)][1][rows]
        last = self._unfinished
        if last and last[0] == step and not torch.allclose(last[1], values, equal_nan=True):
            raise ValueError(
                f"The last two steps left out layer_number {min(self._stores.layers - set(done))}; "
                "expected every layer in every step, or reset() before running fewer"
            )
        return step, values

    def _cache(self, layer_number: int) -> tuple[Tensor, Tensor]:
        self.allocate_memory(layer_number)
        k, v = self._rows[layer_number]
        shape = (self.total_num_pages, self.page_size, self.num_heads_kv, -1)
        return k[:-1].view(shape), v[:-1].view(shape)

    def _store(
        self, layer: int, module: object, new: Pair, qkv_format: str, max_seqlen_q: int | None
    ) -> None:
        if torch.compiler.is_compiling():
            torch.ops.transformer_engine_rocm.store_step(
                layer, *self._rows[layer], *new, qkv_format, max_seqlen_q, self._handle
            )
        else:
            store = Store(NO_MODULE if module is None else id(module), new[0].shape, False)
            self._write(layer, store, self._rows[layer], new, qkv_format)

    def _store_compiled(
        self, layer: int, cache: Pair, new: Pair, qkv_format: str, max_seqlen_q: int | None
    ) -> None:
        """Runs in a compiled graph, and makes the checks that depend on the step."""
        self._check_tokens("key_layer", new[0], qkv_format, (self.dtype,))
        if max_seqlen_q is not None:
            check_integer("max_seqlen_q", max_seqlen_q, self._tokens.longest)
        self._write(layer, Store(NO_MODULE, new[0].shape, True), cache, new, qkv_format)

    def _write(self, layer: int, store: Store, cache: Pair, new: Pair, qkv_format: str) -> None:
        (k, v), (new_k, new_v) = cache, new
        stores, captured = self._stores, is_captured(k)
        rows = self._tokens.find(self._layout, new_k, qkv_format)[0]
        if captured:
            stores.capture(layer, store, qkv_format)
        elif (earlier := stores.done.get(layer)) or layer not in stores.layers:
            stores.check(layer, store, earlier)
            if earlier:
                is_exact = (earlier.shape, earlier.is_compiled) == (store.shape, store.is_compiled)
                check_repeat(layer, rows, ((k, new_k), (v, new_v)), is_exact)
                return
        store_rows(cache, new, rows)
        if not captured:
            stores.done[layer] = store

    def _view(self, layer_number: int, batch: int) -> CacheView:
        """Kept from step to step, because making its views costs more than the launches."""
        is_eager = not torch.compiler.is_compiling()
        if is_eager and (kept := self._views.get(layer_number)) and kept.batch == batch:
            return kept
        k, v = self._cache(layer_number)
        lengths = self.cu_seqlens_q[: batch + 1], self.cu_seqlens_kv[: batch + 1]
        if self.page_table is None:
            view = CacheView(batch, k[:batch], v[:batch], *lengths, None)
        else:
            dense_k, dense_v = (stand_in(x, batch, self.max_sequence_length) for x in (k, v))
            view = CacheView(batch, dense_k, dense_v, *lengths, (k, v, self.page_table[:batch]))
        if is_eager:
            self._views[layer_number] = view
        return view

    def _check_new(
        self, names: tuple[str, str], k: Tensor, v: Tensor, tokens: Sequence[int]
    ) -> None:
        for name, new, size in zip(names, (k, v), (self.head_dim_k, self.head_dim_v), strict=True):
            check_tensor(name, new, self._lengths, (self.dtype,))
            shape = (*tokens, self.num_heads_kv, size)
            check_shape(name, new, shape, "the step's tokens, and the cache's heads and head size")

    def _check_tokens(
        self, name: str, tensor: Tensor, tensor_format: str, dtypes: tuple[torch.dtype, ...]
    ) -> None:
        check_tensor(name, tensor, self._lengths, dtypes)
        if tensor.ndim != len(check_option("qkv_format", tensor_format, _FORMATS)):
            raise ValueError(
                f"{name} has shape {list(tensor.shape)}; expected the axes {tensor_format}"
            )
        sequences = 0 if torch.compiler.is_compiling() else self.batch_size
        if sequences == 0 and not torch.compiler.is_compiling():
            raise ValueError(
                "inference_params has no sequence; expected a pre_step before the step"
            )
        self._tokens.check_fit(name, tensor, tensor_format, sequences)

    def _lengths_after(
        self, step_dict: Mapping[Any, int], held: Mapping[Any, int]
    ) -> OrderedDict[Any, int]:
        if not isinstance(step_dict, Mapping):
            raise TypeError(
                f"step_dict is a {type(step_dict).__name__}; "
                "expected a mapping from sequence ids to numbers of new tokens"
            )
        if len(step_dict) > self.max_batch_size:
            raise ValueError(
                f"step_dict has {len(step_dict)} sequences; "
                f"expected at most max_batch_size, {self.max_batch_size}"
            )
        lengths: OrderedDict[Any, int] = OrderedDict()
        for sequence, given in step_dict.items():
            if isinstance(sequence, Tensor):  # It would hash by identity, and never be found again.
                raise TypeError("step_dict has a tensor for a key; expected ids such as integers")
            count = check_integer(f"step_dict[{sequence!r}]", given, 0)
            lengths[sequence] = held.get(sequence, 0) + count
            if lengths[sequence] > self.max_sequence_length:
                raise ValueError(
                    f"step_dict takes sequence {sequence!r} to {lengths[sequence]} tokens; "
                    f"expected at most max_sequence_length, {self.max_sequence_length}"
                )
            if count > self.max_ctx_len:
                raise ValueError(
                    f"step_dict[{sequence!r}] is {count}; "
                    f"expected at most max_ctx_len, {self.max_ctx_len}"
                )
        return lengths

    def _move_rows(self, sequences: Mapping[Any, int], held: Mapping[Any, int]) -> None:
        """Keeps a contiguous cache in the batch's order."""
        old_rows = {sequence: row for row, sequence in enumerate(self.sequences)}
        moves = {
            row: each
            for row, each in enumerate(sequences)
            if held.get(each) and old_rows[each] != row
        }
        if not moves:
            return
        rows = [list(moves), [old_rows[sequence] for sequence in moves.values()]]
        targets, sources = torch.tensor(rows, device=self.device)
        longest = max(held[sequence] for sequence in moves.values())
        has_moved = False
        try:
            for layer_number in self._rows:
                for cache in self._cache(layer_number):
                    moving, has_moved = cache[sources, :longest], True
                    cache[targets, :longest] = moving
                    del moving
        except BaseException:
            if has_moved:  # The layers disagree on whose rows are whose, so none may read them.
                self._stores.begin(set(), has_history=True)
                self._ended, self._before = frozenset(), self.sequences
            raise


def _count_or(name: str, value: int | None, default: int) -> int:
    return default if value is None else check_integer(name, value, 1)
