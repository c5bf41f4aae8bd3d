"""Calls whose K and V are [page, row, h, d], and whose table lists each sequence's pages."""

import torch
from torch import Tensor

from .._base.checks import check_integer, check_tensor
from .._base.value_checks import check_entries
from .problem import DTYPES, Problem, row_count


def stand_in(pages: Tensor, batch: int, rows: int) -> Tensor:
    """A view of the dense [b, s, h, d] shape that the pages make up, for `describe` to check."""
    return pages[0, 0].expand(batch, rows, -1, -1)


def check_pages(q: Tensor, k: Tensor, v: Tensor, table: object, rows: int) -> Tensor:
    """Returns the table."""
    check_tensor("k", k, q, DTYPES)
    check_tensor("v", v, q, DTYPES)
    if k.ndim != 4 or v.ndim != 4 or k.shape[:2] != v.shape[:2] or 0 in k.shape[:2]:
        raise ValueError(
            f"k and v have shapes {list(k.shape)} and {list(v.shape)}; "
            "expected four axes, and the same pages in both"
        )
    table = check_tensor("page_table_k", table, q, (torch.int32,))
    if table.ndim != 2:
        raise ValueError(f"page_table_k has shape {list(table.shape)}; expected [batch, pages]")
    if check_integer("max_seqlen_kv", rows, 0) > table.shape[1] * k.shape[1]:
        raise ValueError(
            f"max_seqlen_kv is {rows}; expected at most the {table.shape[1]} pages of "
            f"{k.shape[1]} tokens that page_table_k lists"
        )
    return table


def with_pages(problem: Problem, k: Tensor, v: Tensor, table: Tensor) -> Problem:
    """Puts the pages in the place of their stand-ins."""
    return problem._replace(k=k, v=v, page_table=table, max_seqlen_kv=problem.k.shape[1])


def without_pages(problem: Problem) -> Problem:
    """The same call on dense copies of K and V."""
    table, rows = problem.page_table, problem.max_seqlen_kv
    if table is None or rows is None:
        return problem
    lengths = None if problem.cu_seqlens_kv is None else problem.cu_seqlens_kv.diff()
    table = table[:, : -(-rows // problem.k.shape[1])]
    starts = None
    if problem.window_left >= 0 and problem.bottom_right and lengths is not None:
        cu_seqlens_q, queries = problem.cu_seqlens_q, row_count(problem.q, problem.q_format)
        starts = lengths - (queries if cu_seqlens_q is None else cu_seqlens_q.diff())
        starts = starts - problem.window_left
    table = pages_in_use("the page table", table, problem.k, lengths, starts)
    k, v = gather_pages(problem.k, table, rows), gather_pages(problem.v, table, rows)
    return problem._replace(k=k, v=v, page_table=None, max_seqlen_kv=None)


def pages_in_use(
    name: str, table: Tensor, pages: Tensor, ends: Tensor | None, starts: Tensor | None = None
) -> Tensor:
    """Checks the entries that hold a sequence's rows. The rest may be anything, and become 0."""
    count, size = pages.shape[:2]
    if ends is not None:
        first_row = torch.arange(table.shape[1], device=table.device) * size
        is_unused = first_row >= ends[:, None]
        if starts is not None:
            is_unused = is_unused | (first_row + size <= starts[:, None])
        table = table.masked_fill(is_unused, 0)
    return check_entries(name, table, 0, count - 1, "an index into the cache's first axis")


def gather_pages(pages: Tensor, table: Tensor, rows: int) -> Tensor:
    return pages[table].flatten(1, 2)[:, :rows]
