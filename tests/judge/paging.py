"""Runs any dense case with its keys and values in the shuffled pages of a cache."""

import contextlib
from unittest import mock

import torch

from transformer_engine_rocm import _attention
from transformer_engine_rocm._attention import route, with_pages

from .formula import as_bhsd


def into_pages(tensors, page_size):
    """The [page, row, h, d] pages of [b, s, h, d] tensors, with NaN to spare, and their table."""
    batch, rows = tensors[0].shape[:2]
    columns = -(-rows // page_size)
    order = torch.randperm(batch * columns, generator=torch.Generator().manual_seed(0))
    table = (order + 1).view(batch, columns).to(tensors[0].device)
    row = torch.arange(rows, device=table.device)
    stores = [
        each.new_full((len(order) + 2, page_size, *each.shape[2:]), torch.nan) for each in tensors
    ]
    for store, tensor in zip(stores, tensors, strict=True):
        store[table[:, row // page_size], row % page_size] = tensor
    return *stores, table.int()


@contextlib.contextmanager
def paged(page_size, given_up=0):
    """The first `given_up` entries of each table name no page."""
    attend = route.attend

    def attend_to_pages(problem):
        k, v = (as_bhsd(each, problem.kv_format).transpose(1, 2) for each in (problem.k, problem.v))
        dense = problem._replace(k=k, v=v, kv_format="bshd")
        *stores, table = into_pages((k, v), page_size)
        for store in stores:
            store[table[:, :given_up]] = torch.nan
        table[:, :given_up] = -1
        return attend(with_pages(dense, *stores, table))

    with (
        mock.patch.object(route, "attend", attend_to_pages),
        mock.patch.object(_attention, "attend", attend_to_pages),
    ):
        yield
