"""A backend on a device."""

import contextlib
import os
import traceback
from typing import NamedTuple
from unittest import mock

import pytest

from .takes import hardware, has_ck_v3, must_take

FUSED = ("ck-v3", "ck-v2", "aotriton")
# Set by tests/emulator/run, under which that GPU serves CPU tensors.
EMULATED_GPU = os.environ.get("EMULATED_GPU")


class Target(NamedTuple):
    backend: str | None  # None is whichever fused backend the selector picks.
    device: str

    @classmethod
    def general(cls, device):
        return cls("ck-v2" if device == "cpu" and not EMULATED_GPU else "aotriton", device)

    def __str__(self):
        return f"{self.backend}-{self.device}"

    @contextlib.contextmanager
    def skipping_refusals(self):
        """Skips the test if the backend refuses a call, unless `takes.py` says that it must not."""
        try:
            yield
        except ValueError as error:
            if "No attention backend" not in str(error):
                raise
            *_, (refusing_frame, _) = traceback.walk_tb(error.__traceback__)
            if must_take(self.backend, refusing_frame.f_locals["problem"]):
                raise
            lines = [line.strip() for line in str(error).splitlines()]
            pytest.skip(next(line for line in lines if line.startswith(self.backend)))

    def chosen_by_flags(self):
        """A context whose flags leave only this fused backend."""
        flags = {
            "NVTE_FUSED_ATTN_AOTRITON": self.backend == "aotriton",
            "NVTE_FUSED_ATTN_CK": self.backend != "aotriton",
            "NVTE_CK_USES_FWD_V3": self.backend == "ck-v3",
            "NVTE_CK_USES_BWD_V3": self.backend == "ck-v3",
        }
        return mock.patch.dict(os.environ, {name: str(on) for name, on in flags.items()})

    def or_skip(self):
        if self.backend == "ck-v3" and not has_ck_v3(self.device):
            pytest.skip(f"ck-v3 has no kernels for this {hardware(self.device)}")
        return self
