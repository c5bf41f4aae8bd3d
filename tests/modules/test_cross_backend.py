"""One TransformerLayer under each setting of the NVTE_* flags, switched within one process."""

import itertools

import pytest
import torch
from judge import Target
from layer_harness import Comparison, both_passes

import transformer_engine_rocm.pytorch as te

FLAGS = ("FUSED_ATTN", "FUSED_ATTN_CK", "FUSED_ATTN_AOTRITON", "FLASH_ATTN", "UNFUSED_ATTN")
V3_FLAGS = ("CK_USES_FWD_V3", "CK_USES_BWD_V3")


def set_flags(monkeypatch, **flags):
    for name, value in flags.items():
        monkeypatch.setenv(f"NVTE_{name}", str(value))


def comparison_on(device, dtype, **arguments):
    return Comparison(
        device=device,
        dtype=dtype,
        hidden_size=128,
        num_attention_heads=2,
        lengths=(70, 70),
        fuse_qkv_params=True,
        **arguments,
    )


def expected_backend(device, dtype, flags):
    fused_flag, fused = (
        ("FUSED_ATTN_AOTRITON", "aotriton") if device == "cuda" else ("FUSED_ATTN_CK", "ck-v2")
    )
    if flags["FUSED_ATTN"] and flags[fused_flag]:
        return fused
    if flags["FLASH_ATTN"] and (device, dtype) != ("cuda", torch.float32):
        return "flash"
    return "unfused" if flags["UNFUSED_ATTN"] else None


@pytest.mark.filterwarnings("ignore:Attention falls back to the unfused backend")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_every_setting_of_the_flags(monkeypatch, device, dtype):
    comparison = comparison_on(device, dtype)
    set_flags(monkeypatch, **dict.fromkeys(V3_FLAGS, 0))
    for values in itertools.product((1, 0), repeat=len(FLAGS)):
        flags = dict(zip(FLAGS, values, strict=True))
        set_flags(monkeypatch, **flags)
        expected = expected_backend(comparison.device.type, dtype, flags)
        if expected is None:
            with pytest.raises(ValueError, match="NVTE_UNFUSED_ATTN=1"):
                comparison.check()
        else:
            assert comparison.check() == both_passes(expected), flags


@pytest.mark.parametrize(("forward_v3", "backward_v3"), [(1, 1), (1, 0), (0, 1), (0, 0)])
def test_fused_backends_pair_freely(monkeypatch, device, forward_v3, backward_v3):
    Target("ck-v3", device).or_skip()
    general = Target.general(device).backend
    set_flags(monkeypatch, CK_USES_FWD_V3=forward_v3, CK_USES_BWD_V3=backward_v3)
    assert comparison_on(device, torch.bfloat16).check() == {
        ("forward", "ck-v3" if forward_v3 else general),
        ("backward", "ck-v3" if backward_v3 else general),
    }


def test_backend_argument_wins_over_the_flags(monkeypatch, target):
    set_flags(monkeypatch, **dict.fromkeys(FLAGS + V3_FLAGS, 0))
    comparison = comparison_on(
        target.device, torch.bfloat16, layer_type="decoder", backend=target.backend
    )
    assert comparison.check() == both_passes(target.backend)


def test_layers_in_one_graph_keep_their_own_backends():
    first, second = (comparison_on("cpu", torch.float32, backend=b) for b in ("ck", "unfused"))
    with te.record_attention() as calls:
        second.layer(first.layer(first.inputs["hidden_states"])).sum().backward()
    assert [call.backend for call in calls] == ["ck-v2", "unfused", "unfused", "ck-v2"]
