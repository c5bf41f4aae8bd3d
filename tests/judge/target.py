"""A backend on a device."""

import contextlib
import os
from typing import NamedTuple
from unittest import mock

import pytest
import torch

import transformer_engine_rocm.pytorch as te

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
        """Skips the test if a backend that need not take every call refuses one."""
        try:
            yield
        except ValueError as error:
            may_refuse = self.backend not in (None, "unfused", self.general(self.device).backend)
            if not may_refuse or "No attention backend" not in str(error):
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
        if self.backend == "ck-v3":
            x = torch.zeros(64, 1, 1, 64, dtype=torch.bfloat16, device=self.device)
            with self.skipping_refusals():
                te.attention(x, x, x, backend=self.backend)
        return self
