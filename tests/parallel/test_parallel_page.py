"""The Python of docs/parallelism.md runs as written."""

import contextlib
import re
from pathlib import Path

import pytest
import torch
from judge import FUSED

import transformer_engine_rocm.pytorch as te

PAGE = Path(__file__).parents[2] / "docs" / "parallelism.md"


def run_page(folder):
    names = {}
    with contextlib.chdir(folder), te.record_attention() as calls:
        for block in re.findall(r"^```python\n(.*?)^```", PAGE.read_text(), re.S | re.M):
            exec(compile(block, PAGE.name, "exec"), names)
    return {call.backend for call in calls}


@pytest.mark.skipif(torch.cuda.is_available(), reason="the page needs a GPU for each rank")
def test_the_page_runs_on_two_ranks(ranks, tmp_path):
    for backends in ranks(2).run(run_page, tmp_path):
        assert backends and backends <= set(FUSED)
    assert (tmp_path / "checkpoint" / ".metadata").exists()
