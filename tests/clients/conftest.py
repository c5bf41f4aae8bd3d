"""Clients run in processes of their own, which have the import names that `run` gives."""

import functools
import sys
from pathlib import Path

import pytest

from transformer_engine_rocm import _aliases

sys.path.append(str(Path(__file__).parents[1] / "parallel"))
from ranks import Ranks

SET_UP = f"""
import multiprocessing, os, sys, warnings
sys.path.insert(0, {str(_aliases.PATH)!r})
sys.modules.pop("sitecustomize", None)
import sitecustomize
os.environ["TORCHDYNAMO_DISABLE"] = "1"  # The clients' small fusions need no compiler.
multiprocessing.current_process().daemon = False  # Megatron saves from child processes.
warnings.simplefilter("ignore")
"""


class RanksUnderRun(Ranks):
    def _start(self):
        super()._start()
        self.run(exec, SET_UP, {})


@pytest.fixture(scope="session")
def under_run(tmp_path_factory):
    """`under_run(n).run(function, ...)` calls the function on each of n ranks."""
    pools = functools.cache(lambda size: RanksUnderRun(size, tmp_path_factory.mktemp("clients")))
    yield pools
    for size in (1, 2):
        pools(size).stop()
