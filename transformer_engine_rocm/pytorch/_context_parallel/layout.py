"""Where the sequences of the whole batch lie, as every rank knows it."""

import itertools
from typing import Any, NamedTuple

from torch import Tensor

from ..._attention import AXES, Problem, inspect_lengths, row_count
from ..distributed._split import check_divisible


class Slot(NamedTuple):
    """The rows set aside for one sequence. The first `length` of them are its tokens."""

    start: int
    rows: int
    length: int


class Layout(NamedTuple):
    packed: bool
    queries: tuple[Slot, ...]
    keys: tuple[Slot, ...]


def read_layout(problem: Problem, size: int) -> Layout:
    """Checks the lengths, which describe the whole batch, and so reads them on the host."""
    on_host: dict[str, Any] = {}
    for name, value in problem._asdict().items():
        if name.startswith("cu_seqlens") and value is not None:
            on_host[name] = value.cpu()
    whole = problem._replace(
        q=resized(problem.q.to("meta"), problem.q_format, rows=size),
        k=resized(problem.k.to("meta"), problem.kv_format, rows=size),
        max_seqlen_q=None,
        max_seqlen_kv=None,
        **on_host,
    )
    inspect_lengths(whole, validate=True)
    packed = problem.q_format == "thd"

    def slots(name: str, rows: int, ends: Tensor | None, padded: Tensor | None) -> tuple[Slot, ...]:
        lengths = [rows] * problem.batch if ends is None else ends.diff().tolist()
        if not packed or ends is None:
            check_divisible(name, rows, size, None)
            return tuple(Slot(0, rows, length) for length in lengths)
        offsets = (ends if padded is None else padded).tolist()
        check_divisible(name, rows, size, offsets)
        bounds = zip(itertools.pairwise(offsets), lengths, strict=True)
        return tuple(Slot(start, end - start, length) for (start, end), length in bounds)

    rows_q, rows_kv = row_count(whole.q, whole.q_format), row_count(whole.k, whole.kv_format)
    return Layout(
        packed,
        slots("query_layer", rows_q, whole.cu_seqlens_q, whole.cu_seqlens_q_padded),
        slots("key_layer", rows_kv, whole.cu_seqlens_kv, whole.cu_seqlens_kv_padded),
    )


def resized(tensor: Tensor, tensor_format: str, rows: int, heads: int = 1) -> Tensor:
    """An unwritten tensor with `rows` times as many rows, and `heads` times fewer heads."""
    _, head_axis, row_axis = AXES[tensor_format]
    shape = list(tensor.shape)
    shape[row_axis] *= rows
    shape[head_axis] //= heads
    return tensor.new_empty(shape)


def packed_offsets(problem: Problem) -> tuple[Tensor | None, Tensor | None]:
    """Where the query and the key sequences start, on the device; None for a dense batch."""
    if problem.q_format != "thd":
        return None, None
    padded_q, padded_kv = problem.cu_seqlens_q_padded, problem.cu_seqlens_kv_padded
    return (
        problem.cu_seqlens_q if padded_q is None else padded_q,
        problem.cu_seqlens_kv if padded_kv is None else padded_kv,
    )
