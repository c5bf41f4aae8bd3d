"""The kernel that stores a step's keys and values."""

from unittest import mock

import pytest
import torch
from judge.gpus import MARKS, serving

import transformer_engine_rocm.pytorch as te
from transformer_engine_rocm import _native

HEADS, STEPS = 3, ({"a": 3, "b": 5}, {"b": 1, "c": 2, "a": 1})


@pytest.fixture(params=[pytest.param(gpu, marks=mark) for gpu, mark in MARKS.items()])
def on(request):
    with serving(request.param) as device:
        yield device


def in_format(sequences, qkv_format):
    if qkv_format == "thd":
        return torch.cat(sequences)
    return torch.nn.utils.rnn.pad_sequence(sequences, qkv_format == "bshd", padding_value=7)


@pytest.mark.parametrize(
    ("qkv_format", "dtype", "sizes", "margin", "is_paged", "launches"),
    [
        ("bshd", torch.bfloat16, (64, 64), 0, False, 1),
        ("sbhd", torch.float16, (192, 40), 8, True, 1),
        ("thd", torch.bfloat16, (8, 264), 16, True, 1),
        ("bshd", torch.bfloat16, (64, 64), 4, False, 0),
        ("thd", torch.bfloat16, (12, 64), 0, True, 0),
    ],
)
def test_one_launch_stores_every_bit(on, qkv_format, dtype, sizes, margin, is_paged, launches):
    """K and V are slices of one projection. Those that no vector can read are left to PyTorch."""
    options = {"is_paged": is_paged, "page_size": 4, "device": on}
    cache = te.InferenceParams(3, 8, HEADS, sizes[0], dtype, sizes[1], **options)
    held, widths = {}, (margin, *sizes)
    for step in STEPS:
        bits = {
            name: torch.randint(-(1 << 15), 1 << 15, (count, HEADS, sum(widths)), dtype=torch.int16)
            for name, count in step.items()
        }
        held = {name: torch.cat([held.get(name, new[:0]), new]) for name, new in bits.items()}
        _, k, v = in_format(list(bits.values()), qkv_format).to(on).view(dtype).split(widths, -1)
        cache.pre_step(step)
        with mock.patch.object(_native, "launch_layer", wraps=_native.launch_layer) as launch:
            cache.step(1, k, v, qkv_format)
        assert launch.call_count == launches

    stored = torch.cat([each.view(torch.int16) for each in cache.convert_paged_to_nonpaged(1)], -1)
    for row, expected in zip(stored.cpu(), held.values(), strict=True):
        assert torch.equal(row[: len(expected)], expected[..., margin:])


def test_a_spoilt_page_table_makes_it_write_nowhere(on):
    cache = te.InferenceParams(1, 80, HEADS, 8, torch.bfloat16, None, True, 1, 80, device=on)
    cache.pre_step({"a": 80})
    cache.page_table.fill_(5)
    new = torch.ones(1, 80, HEADS, 8, dtype=torch.bfloat16, device=on)
    k, v, *_ = cache.step(1, new, new, "bshd")
    assert not k.any() and not v.any()
