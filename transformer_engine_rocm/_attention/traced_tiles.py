"""Lets the layers of a compiled graph share one mask's tiles.

Each call traces the rule again. The compiler merges such repeats only in a training graph.
"""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from .._base.internals import RecordingMode, pytree, recorded_node, writes_in_place
from .mask_blocks import find_tiles
from .mask_tiles import Tiles

_recorded: "weakref.WeakKeyDictionary[Graph, list[Tiles]]" = weakref.WeakKeyDictionary()


def shared_in_graph(tiles: Tiles) -> Tiles:
    return Tiles(*torch.ops.transformer_engine_rocm.share_tiles(*tiles))


def _first_equal(mode: Any, function: Any, types: Any, tiles: Any, options: Any) -> Tiles:
    """Records nothing. By now a write has become a new node, so equal work gives equal tiles."""
    nodes = [recorded_node(each, mode) for each in tiles]
    graph = nodes[0].graph
    earlier = _recorded.setdefault(graph, [])
    for first in () if any(map(writes_in_place, graph.nodes)) else earlier:
        if twins := _twins(nodes, [recorded_node(each, mode) for each in first]):
            # Assertions on the number of partial tiles would keep this repeat alive.
            for repeat, original in twins:
                if repeat.target is find_tiles.default:
                    repeat.replace_all_uses_with(original)
            return first
    earlier.append(Tiles(*tiles))
    return earlier[-1]


def _twins(these: list[Node], those: list[Node]) -> set[tuple[Node, Node]]:
    """The pairs of nodes behind them that do the same work. It is empty if any work differs."""
    twins: set[tuple[Node, Node]] = set()
    pending: list[tuple[Any, Any]] = list(zip(these, those, strict=True))
    for a, b in pending:
        if not (isinstance(a, Node) and isinstance(b, Node)):
            if type(a) is not type(b) or repr(a) != repr(b):
                return set()
        elif a is not b and (a, b) not in twins:
            ours, structure = pytree.tree_flatten((a.args, a.kwargs))
            theirs, other_structure = pytree.tree_flatten((b.args, b.kwargs))
            is_alike = a.op == b.op == "call_function" and a.target is b.target
            if not is_alike or a.is_impure() or structure != other_structure:
                return set()
            twins.add((a, b))
            pending += zip(ours, theirs, strict=True)
    return twins


def _copies(states: Tensor, patterns: Tensor) -> tuple[Tensor, Tensor]:
    return states.clone(), patterns.clone()


_NAME = "transformer_engine_rocm::share_tiles"
torch.library.define(_NAME, "(Tensor states, Tensor patterns) -> (Tensor, Tensor)")
torch.library.impl(_NAME, "default", _copies)
torch.library.register_fake(_NAME, _copies)
torch.library.register_torch_dispatch(_NAME, RecordingMode, _first_equal)
