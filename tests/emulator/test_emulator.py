"""The emulator's own guards, on kernels of a few instructions."""

import ctypes
import subprocess

import emulation
import pytest
import torch

pytestmark = pytest.mark.emulated

POISON = 0x7FDD7FDD
# s[2:3] is the address of 64 words and v0 four times the lane's number; v1 is stored there.
KERNEL = """
.globl probe
.p2align 8
.type probe,@function
probe:
  s_load_dwordx2 s[2:3], s[0:1], 0
  v_lshlrev_b32 v0, 2, v0
  s_waitcnt lgkmcnt(0)
  {body}
  s_waitcnt vmcnt(0) lgkmcnt(0)
  global_store_dword v0, v1, s[2:3]
  s_endpgm
.rodata
.p2align 6
.amdhsa_kernel probe
  .amdhsa_user_sgpr_kernarg_segment_ptr 1
  .amdhsa_group_segment_fixed_size 256
  .amdhsa_next_free_vgpr 8
  .amdhsa_next_free_sgpr 16
  .amdhsa_accum_offset 8
.end_amdhsa_kernel
.amdgpu_metadata
amdhsa.version: [1, 2]
amdhsa.kernels:
  - .name: probe
    .symbol: probe.kd
    .args: [{{.offset: 0, .size: 8, .value_kind: global_buffer}}]
    .kernarg_segment_size: 8
    .kernarg_segment_align: 8
    .group_segment_fixed_size: 256
    .private_segment_fixed_size: 0
    .max_flat_workgroup_size: 64
    .wavefront_size: 64
    .sgpr_count: 16
    .vgpr_count: 8
.end_amdgpu_metadata
"""


@pytest.fixture
def probe(tmp_path):
    """Runs instructions in one wave over the words 0 to 63, and returns v1."""
    hip = emulation.stand_in()

    def call(function, *arguments):
        if function(*arguments):
            raise RuntimeError(hip.hipGetErrorString(hip.hipGetLastError()).decode())

    def run(*instructions, device="gfx942", threads=64):
        source, image = tmp_path / "probe.s", tmp_path / "probe.hsaco"
        source.write_text(KERNEL.format(body="\n".join(instructions)))
        target = ["--target=amdgcn-amd-amdhsa", "-mcpu=gfx942", "-nogpulib"]
        subprocess.run(["clang-22", *target, source, "-o", image], check=True)
        module, kernel = ctypes.c_void_p(), ctypes.c_void_p()
        call(hip.hipSetDevice, emulation.find_device(device))
        call(hip.hipModuleLoadData, ctypes.byref(module), image.read_bytes())
        call(hip.hipModuleGetFunction, ctypes.byref(kernel), module, b"probe")
        words = torch.arange(64, dtype=torch.int32)
        with emulation.LendingTensors():
            address = ctypes.c_void_p(words.data_ptr())
            arguments = (ctypes.c_void_p * 1)(ctypes.addressof(address))
            call(
                hip.hipModuleLaunchKernel, kernel, 1, 1, 1, threads, 1, 1, 0, None, arguments, None
            )
        return words.tolist()

    return run


def test_loads_computes_and_stores(probe):
    squares = probe("global_load_dword v1, v0, s[2:3]", "s_waitcnt 0", "v_mul_lo_u32 v1, v1, v1")
    assert squares == [n * n for n in range(64)]


@pytest.mark.parametrize(
    "read", ["s_nop 0", "v_mov_b32 v1, s12", "v_accvgpr_read_b32 v1, a0", "ds_read_b32 v1, v0"]
)
def test_what_was_never_written_is_poison(probe, read):
    assert probe(read) == [POISON] * 64


@pytest.mark.parametrize(
    "instruction, complaint",
    [
        ("global_load_dword v1, v0, s[2:3] offset:4", "offset 256 of the nearest, which has 256"),
        ("global_store_dword v0, v1, s[2:3] offset:-4", "outside every live buffer"),
        ("global_atomic_add_f32 v0, v1, s[2:3] offset:4", "outside every live buffer"),
        ("s_load_dwordx2 s[4:5], s[2:3], 252", "outside every live buffer"),
        ("ds_write_b32 v0, v1 offset:4", "LDS address 256"),
        ("scratch_store_dword off, v1, off", "outside the lane's scratch"),
        ("v_sin_f32 v1, v0", "unknown instruction 'v_sin_f32'"),
        ("v_add_f32 v1, v0, v0 mul:2", "unknown modifier 'mul:2'"),
        ("v_mfma_f32_16x16x4_f32 v[4:7], v0, v0, 0 abid:1", "unknown modifier 'abid:1'"),
        ("v_mfma_f32_16x16x4_f32 v[4:7], v0, v0, 0 blgp:1", "unknown modifier on"),
        ("v_pk_add_f32 v[2:3], v[0:1], v[0:1] clamp", "unknown modifier on 'v_pk_add_f32'"),
        ("s_setreg_imm32_b32 hwreg(HW_REG_MODE, 0, 2), 3", "register is not modelled"),
        ("s_trap 2", "device-side assertion failed"),
        ("s_trap 3", "trap is not modelled"),
    ],
)
def test_stops_and_says_where(probe, instruction, complaint):
    with pytest.raises(RuntimeError, match=f"{complaint}.*at '{instruction.split()[0]}.* of probe"):
        probe(instruction)


@pytest.mark.parametrize(
    ("load", "too_little", "enough"),
    [
        ("global_load_dword v1, v0, s[2:3]", "vmcnt(2) lgkmcnt(0)", "vmcnt(1)"),
        ("ds_read_b32 v1, v0", "vmcnt(0) lgkmcnt(2)", "lgkmcnt(1)"),
        ("s_load_dword s5, s[2:3], 0", "vmcnt(0) lgkmcnt(1)", "lgkmcnt(0)"),
    ],
)
def test_a_register_must_be_waited_for(probe, load, too_little, enough):
    later_loads = "global_load_dword v2, v0, s[2:3]", "ds_read_b32 v3, v0"
    use = "v_add_u32 v1, s5, v1"
    probe(load, *later_loads, f"s_waitcnt {enough}", use)
    with pytest.raises(RuntimeError, match=r"no s_waitcnt has covered.*at 'v_add_u32"):
        probe(load, *later_loads, f"s_waitcnt {too_little}", use)


def test_refuses_launches_that_hip_would(probe):
    with pytest.raises(RuntimeError, match="not built for gfx950"):
        probe(device="gfx950")
    with pytest.raises(RuntimeError, match="at most 64 threads"):
        probe(threads=128)


def test_buffer_reads_zero_past_its_range(probe):
    descriptor = "s_mov_b64 s[8:9], s[2:3]", "s_mov_b32 s10, 40", "s_mov_b32 s11, 0x20000"
    loaded = probe(*descriptor, "buffer_load_dword v1, v0, s[8:11], 0 offen offset:8")
    assert loaded == [*range(2, 10), *[0] * 56]


def test_load_to_lds_lands_when_it_is_waited_for(probe):
    load = "s_mov_b32 m0, 0", "global_load_lds_dword v0, s[2:3]"
    read = "ds_read_b32 v1, v0"
    assert probe(*load, "s_waitcnt vmcnt(0)", read) == list(range(64))
    assert probe(*load, "s_waitcnt vmcnt(1)", read) == [POISON] * 64
    with emulation.schedule(eager_lds_loads=True):
        assert probe(*load, read) == list(range(64))
