"""The adapter to libaotriton, with stand_in.cpp in the place of its plug-in."""

import ctypes
import shutil
import subprocess
from pathlib import Path

import emulation
import pytest
import torch
from judge import assert_digits_are_kept, assert_served_result, make_inputs, run, served_dropout
from library_cases import (
    BIAS,
    CAUSAL,
    CROSS_PACKED,
    DROPOUT,
    FOR_EVERY_RELEASE,
    FOR_LATER_RELEASES,
    PACKED,
    PLAIN,
    WITH_BLIND_ROWS,
    whose,
)
from vendor_harness import (
    assert_dq_is_as_accurate_as_plain,
    explain,
    served,
    with_a_sink,
    with_shared_parts,
)

import transformer_engine_rocm.pytorch as te
from transformer_engine_rocm.__main__ import main
from transformer_engine_rocm.flash_attn import flash_attn_func

pytestmark = pytest.mark.emulated

HERE = Path(__file__).parent
PLUGIN_SOURCES = HERE.parents[1] / "aotriton" / "library" / "plugin"
FORWARD_VERSIONS = {"0.11": 1, "0.12": 3}


def install_stand_in(folder, release, name):
    """A library of that name with nothing in it, its images' folder, and a plug-in for it."""
    (folder / "aotriton.images" / "amd-gfx94x").mkdir(parents=True)
    library = folder / f"lib{name}.so"
    compiler = ["clang++-22", "-std=c++20", "-O1", "-shared", "-fPIC"]
    source = b'extern "C" void stand_in_library() {}'
    subprocess.run([*compiler, "-xc++", "-", "-o", library], input=source, check=True)
    sizes = f"-DLIBRARY_BYTES={library.stat().st_size}"
    options = [f"-I{PLUGIN_SOURCES}", f"-DFORWARD_VERSION={FORWARD_VERSIONS[release]}", sizes]
    libraries = [f"-L{folder}", f"-l{name}", "-Wl,-rpath,$ORIGIN", emulation.toolchain.build()]
    command = [*compiler, *options, HERE / "stand_in.cpp", *libraries, "-o", folder / "plugin.so"]
    subprocess.run(command, check=True)
    return folder / "plugin.so"


@pytest.fixture(scope="module")
def plugins(tmp_path_factory):
    return {
        release: install_stand_in(tmp_path_factory.mktemp("library"), release, f"stand_in{release}")
        for release in FORWARD_VERSIONS
    }


@pytest.fixture(autouse=True)
def use(clean_environment, plugins, monkeypatch):
    """Starts with 0.11 on gfx942, and switches to another release or plug-in file."""

    def switch(plugin):
        monkeypatch.setenv("NVTE_AOTRITON_PLUGIN", str(plugins.get(plugin, plugin)))

    switch("0.11")
    monkeypatch.setenv("NVTE_AOTRITON_USES_LIBRARY", "1")
    monkeypatch.setenv("NVTE_FUSED_ATTN_CK", "0")
    with emulation.emulated("gfx942"):
        yield switch


def chosen_kernel(case, direction="forward"):
    verdicts = explain(make_inputs(case, "cpu")).verdicts
    return next(each.kernel for each in verdicts if each.chosen and each.direction == direction)


@pytest.mark.parametrize(
    ("release", "case"),
    [
        *(("0.11", case) for case in FOR_EVERY_RELEASE),
        *(("0.12", case) for case in (*FOR_LATER_RELEASES, PLAIN, PACKED.but(dropout=0.5))),
    ],
    ids=repr,
)
def test_both_passes(use, release, case):
    use(release)
    assert all(each.startswith(f"libaotriton_{release}") for each in served(case))


@pytest.mark.parametrize("case", WITH_BLIND_ROWS, ids=repr)
def test_its_backward_does_not_follow_our_forward(case):
    assert whose(served(case)) == ["ours", "ours"]


def test_our_backward_follows_its_forward():
    assert whose(served(PACKED.but(lse=True))) == ["AMD's", "ours"]


@pytest.mark.parametrize(
    "case",
    [PLAIN.but(queries=200, batch=1), PACKED.but(dtype=torch.float16, head_dim=96), BIAS],
    ids=repr,
)
def test_tokens_that_share_a_large_part(case):
    inputs = with_shared_parts(case)
    with te.record_attention() as calls:
        results = run(inputs, None)
    assert whose(call.kernel for call in calls) == ["AMD's"] * 2
    assert_served_result(inputs, results, calls)
    assert_dq_is_as_accurate_as_plain(inputs, results)


def test_values_alone_that_share_a_large_part():
    inputs = make_inputs(PLAIN.but(batch=1, heads=1, queries=32, keys=8192), "cpu")
    inputs.tensors["v"].detach().add_(10 * torch.randn(PLAIN.head_dim))
    assert whose(served(inputs.case, None, inputs)) == ["AMD's"] * 2


def test_huge_scores_under_its_dropout():
    case = PLAIN.but(batch=1, queries=70, dropout=0.5, sharpness=2.0**18)
    assert whose(served(case)) == ["AMD's"] * 2


@pytest.mark.parametrize(("dropout", "owner"), [(0.5, "AMD's"), (0.1, "ours")])
def test_dropout_with_a_dominant_key(dropout, owner):
    inputs = with_a_sink(make_inputs(PLAIN.but(dropout=dropout), "cpu"), 16)
    assert whose(served(inputs.case, None, inputs)) == [owner] * 2


def test_dropout_with_saturated_rows():
    inputs = make_inputs(DROPOUT.but(first_key_lead=24, sharpness=2), "cpu")
    with te.record_attention() as calls:
        results = run(inputs, None)
    assert whose([call.kernel for call in calls]) == ["AMD's"] * 2
    assert_digits_are_kept(inputs, results, *served_dropout(inputs, calls))


def test_bad_offsets_fail_an_assertion():
    inputs = make_inputs(PACKED, "cpu")
    inputs.length_arguments["cu_seqlens_q"][2] = 69
    with pytest.raises(RuntimeError, match=r"assertion failed.*mend_offsets"):
        run(inputs, None)


def test_rows_that_a_bias_hides():
    inputs = make_inputs(BIAS, "cpu")
    inputs.tensors["bias"].detach()[:, :, 7] = -torch.inf
    assert whose(served(BIAS, None, inputs)) == ["AMD's"] * 2


@pytest.mark.parametrize(
    ("case", "index"),
    [
        (CAUSAL, -1),
        (CAUSAL.but(deterministic=True), 0),
        (CAUSAL.but(queries=16), 0),
        (CAUSAL.but(layout="3hd"), 0),
    ],
    ids=repr,
)
def test_only_plain_calls_may_reach_its_assembly(plugins, case, index):
    served(case)
    assert ctypes.CDLL(str(plugins["0.11"])).stand_in_backend_index() == index


@pytest.mark.parametrize(
    ("release", "case", "direction", "reason"),
    [
        *(("0.11", case, "forward", "0.12") for case in FOR_LATER_RELEASES),
        *(("0.12", case, "forward", "without a key") for case in WITH_BLIND_ROWS),
        ("0.12", CROSS_PACKED.but(window=(5, 5)), "backward", "at the top left"),
        ("0.12", PLAIN.but(format="sbhd", mask_type="padding"), "forward", "only in bshd"),
        ("0.11", PACKED.but(batch=70, lengths_q=(99, *[0] * 69)), "forward", "too much memory"),
        ("0.11", CAUSAL.but(dtype=torch.float32), "forward", "not fp32"),
        ("0.11", CAUSAL.but(softcap=5.0), "forward", "no softcap"),
        ("0.11", CAUSAL.but(bias_type="alibi"), "forward", "no ALiBi"),
        ("0.11", BIAS.but(mask_type="causal"), "forward", "without a causal mask"),
        ("0.11", BIAS.but(keys=101), "forward", "aligned"),
        ("0.11", BIAS.but(bias_shape="1hqk"), "backward", "broadcast bias"),
        ("0.11", BIAS.but(kv_heads=1), "backward", "another head"),
        ("0.11", DROPOUT.but(dropout=0.1), "forward", "a power of two"),
        ("0.11", DROPOUT.but(lse=True), "forward", "no backward can follow"),
    ],
    ids=repr,
)
def test_explain_says_why_our_images_run(use, release, case, direction, reason):
    use(release)
    kernel, _, reasons = chosen_kernel(case, direction).partition(" (not libaotriton: ")
    assert whose([kernel]) == ["ours"] and reason in reasons


def test_the_flag_keeps_to_our_images(monkeypatch):
    monkeypatch.setenv("NVTE_AOTRITON_USES_LIBRARY", "0")
    assert whose(served(DROPOUT)) == ["ours", "ours"]
    assert "NVTE_AOTRITON_USES_LIBRARY=0" in chosen_kernel(CAUSAL)


def test_only_the_library_follows_its_dropout(monkeypatch):
    inputs = make_inputs(DROPOUT, "cpu")
    out = te.attention(**inputs.arguments())
    monkeypatch.setenv("NVTE_AOTRITON_USES_LIBRARY", "0")
    with pytest.raises(ValueError, match="cannot reproduce the forward's dropout mask"):
        out.backward(inputs.d_out)


def test_the_mask_of_our_images_can_still_be_read():
    inputs = make_inputs(DROPOUT.but(softcap=5.0), "cpu")
    with te.record_attention() as calls:
        results = run(inputs, None)
    assert whose(call.kernel for call in calls) == ["ours", "ours"]
    assert_served_result(inputs, results, calls)


def test_flash_attn_marks_what_our_images_dropped():
    q, k = torch.randn(2, 1, 64, 2, 64, dtype=torch.bfloat16)
    one_hot = torch.eye(64, dtype=torch.bfloat16)[None, :, None].repeat(1, 1, 2, 1)
    with te.record_attention() as calls:
        out, _, signed = flash_attn_func(q, k, one_hot, 0.5, return_attn_probs=True)
    assert whose(call.kernel for call in calls) == ["ours"]
    assert torch.equal(out.transpose(1, 2) > 0, signed >= 0)


def test_a_failure_names_the_way_out():
    with pytest.raises(RuntimeError, match="no image; NVTE_AOTRITON_USES_LIBRARY=0"):
        served(PLAIN.but(head_dim=24))


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_its_causal_assembly_is_ruled_out_on_gfx950(use, tmp_path, direction):
    use(install_stand_in(tmp_path, "0.12", f"gfx950_{direction}"))
    (tmp_path / "aotriton.images" / "amd-gfx950").mkdir()
    with emulation.emulated("gfx950"):
        assert chosen_kernel(CAUSAL, direction).endswith("_triton")
        assert not chosen_kernel(PLAIN, direction).endswith("_triton")


def test_a_gpu_without_its_images():
    with emulation.emulated("gfx950"):
        assert "has no images for gfx950" in chosen_kernel(CAUSAL)


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda library: library.unlink(), "missing"),
        (lambda library: library.write_bytes(library.read_bytes() + b"more"), "has changed since"),
        (lambda library: shutil.copy(library, library.with_name("plugin.so")), "not a plug-in"),
    ],
)
def test_a_library_that_is_gone_or_changed(use, tmp_path, damage, reason):
    use(install_stand_in(tmp_path, "0.11", tmp_path.name))
    damage(tmp_path / f"lib{tmp_path.name}.so")
    assert whose(served(CAUSAL)) == ["ours", "ours"]
    assert reason in chosen_kernel(CAUSAL) and "build-aotriton" in chosen_kernel(CAUSAL)


def test_building_needs_an_installation(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("NVTE_AOTRITON_PLUGIN", str(tmp_path / "plugin.so"))
    monkeypatch.delenv("AOTRITON_PATH", raising=False)
    with pytest.raises(SystemExit, match="no ROCm build"):
        main(["build-aotriton"])

    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert main(["build-aotriton"]) == 1
    assert f"{Path(torch.__file__).resolve().parent} is no installation" in capfd.readouterr().err
