"""Delayed scaling: the magnitudes that a product's operands have had, and the scales from them.

As upstream, a forward's scales move when its `autocast` block ends, and a gradient's when the
backward does. All layers move together, after one reduction between the ranks.
"""

import collections
import contextlib
import threading
import weakref
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..._base import replay
from ..._base.internals import after_backward, copy_each, current_backward
from ..._ops.fp8_cast import Scaling, fitted_scale
from ...common.recipe import DelayedScaling
from ..distributed._collectives import Group, all_reduce
from ..distributed._recompute import announced

# A table has a row for each operand. Its columns are the scale, the amax since that last moved,
# and then the earlier ones from the oldest on.
_SCALE, _AMAX = 0, 1


class _FirstRun(NamedTuple):
    """A forward that a trainer has announced, and the checkpoints in which it ran."""

    scalings: list[Scaling]
    tapes: list[weakref.ref[replay.Tape]]

    def may_repeat(self) -> bool:
        """Not once its graph is gone. One under `no_grad` never had any."""
        return not self.tapes or any(tape() is not None for tape in self.tapes)


class AmaxHistory:
    """Of a product's input and weight, or of its output's gradient."""

    recipe: DelayedScaling
    dtype: torch.dtype

    def __init__(self, operands: int, table: Tensor | None = None) -> None:
        self.operands, self.table = operands, table
        self.has_scales = table is not None  # Until then, each cast fits its own.
        self._group: weakref.ref[Group] | None = None
        self._replayed: list[Scaling] | None = None
        self._announced: list[_FirstRun] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return AmaxHistory, (self.operands, self.table if self.has_scales else None)

    def load(self, table: object) -> None:
        """Anything but a table for as many operands starts the history anew."""
        fits = isinstance(table, Tensor) and table.ndim == 2 and len(table) == self.operands
        self.has_scales = False
        if self.table is not None:  # In place, for a CUDA graph that reads it.
            self.table.zero_()[:, _SCALE] = 1
        if isinstance(table, Tensor) and fits and table.shape[1] > _AMAX:
            self._allocate(table.shape[1], table.device if self.table is None else None).copy_(
                table
            )
            self.has_scales = True

    def prepare(
        self, recipe: DelayedScaling, group: Group | None, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.recipe, self.dtype = recipe, dtype
        self._allocate(_AMAX + recipe.amax_history_len, device)
        if group is None and dist.is_initialized():
            group = dist.group.WORLD
        is_reduced = recipe.reduce_amax and group is not None and group.size() > 1
        self._group = weakref.ref(group) if is_reduced and group is not None else None

    def _allocate(self, width: int, device: torch.device | None) -> Tensor:
        """The table, in that size and place, with as much of the latest history as fits."""
        old = self.table
        if old is not None and old.shape[1] == width and device in (None, old.device):
            return old
        with torch.inference_mode(False):
            device = old.device if old is not None and device is None else device
            self.table = torch.zeros(self.operands, width, dtype=torch.float32, device=device)
        self.table[:, _SCALE] = 1
        if old is not None:
            earlier = min(width, old.shape[1]) - _AMAX - 1
            self.table[:, : _AMAX + 1] = old[:, : _AMAX + 1]
            self.table[:, width - earlier :] = old[:, old.shape[1] - earlier :]
        return self.table

    @property
    def is_repeating(self) -> bool:
        is_awaited = announced.is_repeat and any(map(_FirstRun.may_repeat, self._announced))
        return self._replayed is not None or is_awaited

    def for_forward(self, is_training: bool) -> list[Scaling]:
        """A forward that is repeated gets the scales that it first had, and notes no amax."""
        tapes = replay.open_tapes()
        for tape in tapes:
            tape.keep(self, AmaxHistory._snapshot)
        if current_backward() >= 0:
            _update_after_backward()
        if self._replayed is not None:
            return self._replayed
        self._announced = [run for run in self._announced if run.may_repeat()]
        if self.is_repeating:
            return self._announced.pop(0).scalings
        if announced.is_first and is_training:
            self._announced.append(_FirstRun(self._frozen(), [*map(weakref.ref, tapes)]))
        return self._scalings(notes_amax=torch.is_grad_enabled() or bool(tapes))

    def for_backward(self) -> Scaling:
        _update_after_backward()
        return self._scalings(notes_amax=True)[0]

    def _scalings(self, *, notes_amax: bool) -> list[Scaling]:
        if notes_amax:
            _state.noted[self] = None
            if (group := self.group()) is not None:
                _state.members.setdefault(group, {})[self] = None
        table, margin = self.table, self.recipe.margin
        assert table is not None
        return [
            Scaling(
                self.dtype,
                table[row, _SCALE] if self.has_scales else None,
                table[row, _AMAX] if notes_amax else None,
                margin,
            )
            for row in range(self.operands)
        ]

    def group(self) -> Group | None:
        return None if self._group is None else self._group()

    def _frozen(self) -> list[Scaling]:
        return self._replayed or [
            each if each.scale is None else each._replace(scale=each.scale.clone())
            for each in self._scalings(notes_amax=False)
        ]

    def _snapshot(self) -> replay.Rewind:
        return partial(self._replaying, self._frozen())

    @contextlib.contextmanager
    def _replaying(self, scalings: list[Scaling]) -> Iterator[None]:
        before, self._replayed = self._replayed, scalings
        try:
            yield
        finally:
            self._replayed = before


class _State:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.noted: dict[AmaxHistory, None] = {}  # Those with a new amax, in order
        # All that ever took part, since a later step may skip a layer on some of the ranks
        self.members: weakref.WeakKeyDictionary[Group, dict[AmaxHistory, None]]
        self.members = weakref.WeakKeyDictionary()
        self.awaits_backward = False


_state = _State()


def update_after_block() -> None:
    """Inside a checkpoint this is left to the backward, so that one forward has one scale."""
    if current_backward() < 0:
        _state.awaits_backward = False  # One that failed has not said so.
        if _state.noted and torch.is_grad_enabled() and not replay.open_tapes():
            _update()


def _update_after_backward() -> None:
    """A reentrant checkpoint's forward asks first, so this waits for the outermost backward."""
    if not _state.awaits_backward:
        _state.awaits_backward = True
        after_backward(_end_backward)


def _end_backward() -> None:
    _state.awaits_backward = False
    _update()


@torch.no_grad()
def _update() -> None:
    with _state.lock:
        noted, _state.noted = _state.noted, {}
        kinds = dict.fromkeys((each.group(), each.operands) for each in noted)
        for group, operands in kinds:
            histories = [
                each
                for each in (noted if group is None else _state.members[group])
                if (each.group(), each.operands) == (group, operands)
            ]
            for alike in _batches(histories):
                _advance(alike, group)
        for each in noted:
            each.has_scales = True


def _batches(histories: list[AmaxHistory]) -> Iterable[list[AmaxHistory]]:
    """Those that one rule serves. A user's function sees one product's history at a time."""
    batches = collections.defaultdict(list)
    for each in histories:
        recipe, table = each.recipe, each.table
        assert table is not None
        is_custom = callable(recipe.amax_compute_algo) or recipe.scaling_factor_compute_algo
        rule = each if is_custom else (recipe.amax_compute_algo, recipe.margin, each.dtype)
        batches[rule, table.shape, table.device].append(each)
    return batches.values()


def _advance(histories: list[AmaxHistory], group: Group | None) -> None:
    recipe, dtype = histories[0].recipe, histories[0].dtype
    tables = [each.table for each in histories if each.table is not None]
    table = torch.cat(tables)
    scale, history = table[:, _SCALE], table[:, _AMAX:]
    # The loss scaler deals with an overflow. Kept, it would freeze the scale for a whole history.
    latest = history[:, 0].nan_to_num_(0.0, 0.0)
    if group is not None:
        latest.copy_(all_reduce(latest, group, maximum=True))
    if callable(recipe.amax_compute_algo):
        amax = recipe.amax_compute_algo(history.T)
    else:
        amax = history.amax(1) if recipe.amax_compute_algo == "max" else latest
    if recipe.scaling_factor_compute_algo is None:
        fitted = fitted_scale(amax, dtype, recipe.margin)
    else:
        limit = torch.finfo(dtype).max
        fitted = recipe.scaling_factor_compute_algo(amax, scale.clone(), limit, recipe)
    advanced = torch.cat([fitted.expand_as(scale)[:, None], history.roll(-1, 1)], 1)
    advanced[:, _AMAX] = 0
    # An operand that was not cast, as a weight whose cast is reused, stays as it is.
    table = torch.where(latest[:, None] > 0, advanced, table)
    copy_each(tables, table.chunk(len(tables)))
