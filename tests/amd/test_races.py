"""AITER's images under the harsh schedules, and the two faults that those bring out on gfx950."""

import ctypes
import itertools
import re
import struct

import emulation
import pytest
import torch
from judge import assert_accurate, formula, make_inputs
from vendor_harness import CROSS_PACKED, IMAGES, PLAIN, explain

import transformer_engine_rocm.pytorch as te
from build_tools.index import AMD_HEADER, write_folder
from ck_backend.amd.images import assembly
from ck_backend.amd.images.sources import find_sources

pytestmark = pytest.mark.emulated

# A causal block computes a tile from either end. These have three or more, the last one partial.
TILED = PLAIN.but(batch=1, heads=1, queries=576)
RAGGED = TILED.but(queries=530, keys=570)
PACKED = CROSS_PACKED.but(heads=1, batch=2, lengths_q=(530, 40), lengths_kv=(570, 33))
CASES = [
    TILED,
    TILED.but(mask_type="causal"),
    *(RAGGED.but(mask_type=each) for each in ("no_mask", "causal", "causal_bottom_right")),
    TILED.but(window=(300, 9)),
    *(PACKED.but(mask_type=f"padding{each}") for each in ("", "_causal", "_causal_bottom_right")),
    PACKED.but(mask_type="padding_causal", lengths_kv=None),
]
SIZES = [(64, 64), (128, 128), (96, 96), (192, 192), (192, 128)]


class Passes:
    """Runs either pass of a case on a GPU. The CPU runs the forward that its backward follows."""

    def __init__(self, case, gpu):
        self.inputs, self.gpu = make_inputs(case, "cpu"), gpu

    def kernels(self):
        with emulation.emulated(self.gpu):
            verdicts = explain(self.inputs).verdicts
        return {v.kernel: v.direction for v in verdicts if v.backend == "ck-v3" and not v.reasons}

    def results(self, kernel, direction, schedule):
        leaves = self.inputs.leaves()
        out = te.attention(**self.inputs.arguments()) if direction == "backward" else None
        with (
            emulation.emulated(self.gpu),
            emulation.schedule(**schedule),
            te.record_attention() as calls,
        ):
            if direction == "forward":
                results = {"out": te.attention(**self.inputs.arguments()).detach()}
            else:
                gradients = torch.autograd.grad(out, list(leaves.values()), self.inputs.d_out)
                results = dict(zip((f"d{name}" for name in leaves), gradients, strict=True))
        assert [call.kernel for call in calls] == [kernel]
        return results

    def assert_sound(self, kernel, direction):
        dtype = self.inputs.case.dtype
        true, plain = (formula.evaluate(self.inputs, each) for each in (torch.float64, dtype))
        first = None
        for name, schedule in emulation.HARSH_SCHEDULES.items():
            results = self.results(kernel, direction, schedule)
            assert_accurate(results, true, plain, dtype, context=f"{kernel}, {name}")
            first = first or results
            # Only dQ is summed by atomics.
            assert all(torch.equal(results[n], first[n]) for n in results if n != "dq"), kernel


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("gpu", ["gfx942", "gfx950"])
def test_every_image_is_right_in_any_order(monkeypatch, gpu, dtype):
    """Of those that differ only in their rounding, the default one."""
    ran = set()
    for (size, size_v), case in itertools.product(SIZES, CASES):
        passes = Passes(case.but(dtype=dtype, head_dim=size, head_dim_v=size_v), gpu)
        for fp32_atomics in "10":
            monkeypatch.setenv("NVTE_CK_IS_V3_ATOMIC_FP32", fp32_atomics)
            for kernel, direction in passes.kernels().items():
                if kernel not in ran:
                    passes.assert_sound(kernel, direction)
                    ran.add(kernel)
    shipped = (IMAGES / gpu).glob(f"aiter_*_{'bf16' if dtype == torch.bfloat16 else 'fp16'}*")
    assert ran == {path.stem for path in shipped if not re.search("rtne|rtz|mi308", path.stem)}


@pytest.mark.parametrize(
    "case",
    [
        RAGGED,
        RAGGED.but(mask_type="causal_bottom_right"),
        PACKED.but(mask_type="padding"),
        PACKED.but(mask_type="padding_causal", lengths_kv=None, keys=None),
    ],
    ids=["dense", "dense causal", "packed", "packed causal"],
)
def test_mi308s_forwards_are_right_in_any_order(case):
    passes = Passes(case.but(gradients=()), "gfx942-mi308")
    (kernel,) = (name for name in passes.kernels() if name.endswith("_mi308"))
    passes.assert_sound(kernel, "forward")


@pytest.fixture(scope="module")
def unchanged_images(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unchanged")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(assembly, "with_barrier", lambda architecture, name, code: code)
        write_folder(
            folder / "gfx950", assembly.assembly_images(find_sources("").root, "gfx950"), AMD_HEADER
        )
    return folder


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("case", [CASES[1], CASES[4], CASES[-1]], ids=repr)
def test_causal_images_fail_without_our_barrier(unchanged_images, monkeypatch, case, direction):
    monkeypatch.setenv("NVTE_CK_IMAGE_DIR", str(unchanged_images))
    passes = Passes(case, "gfx950")
    (kernel,) = (name for name, its in passes.kernels().items() if its == direction)
    with pytest.raises(AssertionError, match="over the bound"):
        passes.assert_sound(kernel, direction)


def test_an_unknown_version_of_a_causal_image_is_left_out(tmp_path, capsys):
    folder = tmp_path / "hsa" / "gfx950" / "fmha_v3_fwd"
    folder.mkdir(parents=True)
    for name in ("fwd_hd128_bf16.co", "fwd_hd128_bf16_causal.co"):
        original = find_sources("").root / folder.relative_to(tmp_path) / name
        (folder / name).write_bytes(original.read_bytes() + b"\0")
    (image,) = assembly.assembly_images(tmp_path, "gfx950")
    assert (
        image.file == "aiter_fwd_hd128_bf16.hsaco" and "lack a barrier" in capsys.readouterr().err
    )


@pytest.mark.parametrize("name", ["fwd_hd192_hd128_bf16", "fwd_hd192_hd128_bf16_causal"])
def test_the_forwards_that_are_not_shipped_miss_a_wait(name):
    assert not list((IMAGES / "gfx950").glob("aiter_fwd_hd192*"))
    code = (find_sources("").root / "hsa/gfx950/fmha_v3_fwd" / f"{name}.co").read_bytes()
    symbol = re.search(rb"(_ZN5aiter\d+\w+E)\.kd", code)[1]
    hip, module, kernel = emulation.stand_in(), ctypes.c_void_p(), ctypes.c_void_p()
    assert hip.hipSetDevice(emulation.find_device("gfx950")) == 0
    assert hip.hipModuleLoadData(ctypes.byref(module), code) == 0
    assert hip.hipModuleGetFunction(ctypes.byref(kernel), module, symbol) == 0

    rows, scale = 512, int.from_bytes(struct.pack("f", 0.1), "little")
    tensors = [torch.zeros(rows, size, dtype=torch.bfloat16) for size in (128, 192, 192, 128, 2)]
    with emulation.LendingTensors():
        # As aiter_forward.cpp lays them out, for one head.
        values = [tensor.data_ptr() for tensor in tensors]
        values += [scale, rows, 384, 128 * 384, 0, 0, 1, 384, 0, 0, 3, 1, rows, 192, 128, 1]
        values += [256, 0, 0, 256, 0, 0, 0, 0, 0, 0, 0]
        block = ctypes.create_string_buffer(b"".join(v.to_bytes(16, "little") for v in values))
        size = ctypes.c_size_t(16 * len(values))
        extra = (ctypes.c_void_p * 5)(1, ctypes.addressof(block), 2, ctypes.addressof(size), 3)
        hip.hipModuleLaunchKernel(kernel, 2, 1, 1, 256, 1, 1, 0, None, None, extra)
    assert b"no s_waitcnt has covered" in hip.hipGetErrorString(hip.hipGetLastError())
