"""Fixtures that pin the CPU kernels to an instruction set and a thread count."""

import dataclasses

import judge
import pytest
import torch

import transformer_engine_rocm.pytorch as te

BACKENDS = {
    "portable": "ck-v2",
    "avx2": "ck-v2",
    "avx512": "ck-v2",
    "avx512_bf16": "ck-v3",
    "amx": "ck-v3",
}


@dataclasses.dataclass
class InstructionSet:
    name: str
    backend: str

    def widest(self, dtype):
        """`dtype`, or bf16 where the kernels take nothing else."""
        return torch.bfloat16 if self.backend == "ck-v3" else dtype

    def attention(self, q, k, v, **arguments):
        arguments = {"qkv_format": "bhsd", "attn_mask_type": "no_mask", **arguments}
        with te.record_attention() as calls:
            results = te.attention(q, k, v, backend=self.backend, **arguments)
        self._assert_ran(calls)
        return results

    def run(self, inputs):
        with te.record_attention() as calls:
            results = judge.run(inputs, self.backend)
        self._assert_ran(calls)
        return results

    def check(self, case):
        inputs = judge.make_inputs(case.but(dtype=self.widest(case.dtype)), "cpu")
        judge.assert_result(inputs, self.run(inputs))

    def _assert_ran(self, calls):
        passes = ("fwd", "bwd")[: max(1, len(calls))]
        assert [call.kernel for call in calls] == [f"cpu_{each}_{self.name}" for each in passes]


@pytest.fixture(params=BACKENDS)
def isa(request, monkeypatch):
    name = request.param
    monkeypatch.setenv("NVTE_CPU_ISA", name)
    x = torch.zeros(1, 1, 1, 8, dtype=torch.bfloat16)
    with te.record_attention() as calls:
        te.attention(x, x, x)
    if calls[0].kernel != f"cpu_fwd_{name}":
        pytest.skip(f"needs a processor with {name}")
    return InstructionSet(name, BACKENDS[name])


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
