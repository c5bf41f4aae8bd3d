"""Which layers have stored a generation step, so that none reads rows that it never wrote."""

import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._base.value_checks import assert_on_device

NO_MODULE = 0
_REPEATED = (
    "ran twice in one step, on different keys or values; expected a layer_number, and so a "
    "module, for each use of attention, and a pre_step before each step"
)


class Store(NamedTuple):
    module: int  # Its id, if known.
    shape: torch.Size
    is_compiled: bool


class StepStores:
    """The host sees every store but those that a CUDA graph replays, which leave a mark."""

    def __init__(self, max_batch: int, device: torch.device, layers: Iterable[int] = ()) -> None:
        self.layers = set(layers)  # Those that hold every token before this step.
        self.has_history = False
        self.done = {layer: Store(NO_MODULE, torch.Size(), False) for layer in self.layers}
        self.failed: set[int] = set()
        self._captured_now: dict[int, Store] = {}
        self._captured: set[int] = set()
        self._captured_tokens = self._captured_rows = 0
        self._replayed = torch.zeros(max_batch, dtype=torch.bool, device=device)

    def finished_layers(self, tokens: int, longest: int) -> set[int] | None:
        """The layers that hold this step, given its counts of new tokens; None if it failed."""
        done = set(self.done)
        if tokens == 0:
            return self.layers
        if not self.failed <= done:
            return None
        if done and self.layers <= done:
            return done
        fits = tokens <= self._captured_tokens and longest <= self._captured_rows
        is_replayed = fits and done.isdisjoint(self._captured)
        with_graph = done | self._captured
        return with_graph if is_replayed and self.layers <= with_graph else None

    def confirm_replay(self, layers: set[int] | None, batch: int) -> None:
        """Has the device check what `finished_layers` took a graph to have done."""
        if layers is None and self._captured:
            assert_on_device(~self._replayed[0], "a CUDA graph ran a step that it cannot hold")
        elif layers is not None and not layers <= self.done.keys():
            message = "pre_step continues a sequence whose last step never ran"
            assert_on_device(self._replayed[batch - 1], message)

    def begin(self, layers: set[int], has_history: bool) -> None:
        self.layers, self.has_history = layers, has_history
        self.done, self.failed, self._captured_now = {}, set(), {}
        if self._captured:
            self._replayed.zero_()

    def check(self, layer: int, store: Store, earlier: Store | None) -> None:
        if self.has_history and layer not in self.layers:
            raise ValueError(
                f"layer_number {layer} never stored the tokens that the sequences already have; "
                "expected every layer in every step, or the sequences to start anew"
            )
        if earlier and store.module and earlier.module not in (NO_MODULE, store.module):
            raise ValueError(
                f"layer_number is {layer} in two modules that share inference_params; "
                "expected a different one for each, since it names their cache"
            )

    def capture(self, layer: int, store: Store, qkv_format: str) -> None:
        """Notes a store that goes into a CUDA graph."""
        earlier = self._captured_now.get(layer)
        self.check(layer, store, earlier)
        # Its values are unknown, so only a run outside a graph can show that a repeat is harmless.
        if earlier == store and layer not in self.layers and layer not in self.done:
            raise ValueError(
                f"layer_number {layer} is captured twice in one step; expected a layer_number "
                "for each use of attention, and a pre_step before each capture"
            )
        self._captured_now[layer] = store
        self._captured.add(layer)
        self._captured_tokens = max(self._captured_tokens, store.shape[:-2].numel())
        sizes = dict(zip(qkv_format, store.shape, strict=True))
        self._captured_rows = max(self._captured_rows, sizes["t" if "t" in sizes else "s"])
        if layer == min(self._captured_now):  # One mark serves the whole graph.
            self._replayed[: sizes.get("b")].fill_(True)


def check_repeat(
    layer: int, rows: Tensor, pairs: Iterable[tuple[Tensor, Tensor]], is_exact: bool
) -> None:
    """A layer may run a step again, as a warm-up or a retry does, on the values that it stored.

    Each pair is a cache and its new values. Other kernels than the first time's may round them.
    """
    for cache, new in pairs:
        old = cache[rows]
        is_same = (old == new) | (old.isnan() & new.isnan())
        if not is_exact:
            rounding = old.abs().amax(-1, keepdim=True) * torch.finfo(old.dtype).eps ** 0.5
            is_same |= (old - new).abs() <= rounding
        is_same |= (rows == len(cache) - 1)[..., None, None]
        if not cache.is_cpu:
            assert_on_device(is_same, f"layer_number {layer} {_REPEATED}")
        elif not is_same.all():
            raise ValueError(f"layer_number {layer} {_REPEATED}")


_caches: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def handle_of(cache: object) -> Tensor:
    """Names the cache to the operator. An integer would tie a compiled graph to one cache."""
    _caches[id(cache)] = cache
    return torch.tensor([id(cache)], device="cpu")


def _store_step(layer: int, k: Tensor, v: Tensor, new_k: Tensor, new_v: Tensor, *rest: Any) -> None:
    _caches[int(rest[-1])]._store_compiled(layer, (k, v), (new_k, new_v), *rest[:-1])


# An operator, so that a compiled graph checks and notes its stores every time that it runs.
_STORE = "transformer_engine_rocm::store_step"
torch.library.define(
    _STORE,
    "(int layer, Tensor(a!) k, Tensor(b!) v, Tensor new_k, Tensor new_v, "
    "str qkv_format, SymInt? max_seqlen_q, Tensor handle) -> ()",
)
torch.library.impl(_STORE, "default", _store_step)
torch.library.register_fake(_STORE, lambda *arguments: None)
