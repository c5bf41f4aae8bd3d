"""Hopper's workspace follows the tokens, because very short sequences run in rounds."""

import contextlib
from unittest import mock

import pytest
import torch
from judge import Case, check, formula, make_inputs, run

import transformer_engine_rocm.pytorch as te
from transformer_engine_rocm._attention.fused import launch
from transformer_engine_rocm.common.recipe import DelayedScaling

# In one round, their sums for dQ alone would take 10 MiB.
PACKED = Case(
    format="thd",
    mask_type="padding_causal",
    batch=41,
    heads=8,
    kv_heads=2,
    head_dim=128,
    lengths_q=(3, 0, 0, 70, *[0] * 15, 5, 0, 2, 1, *[0] * 16, 4, 2),
    lengths_kv=(3, 6, 0, 130, *[0] * 15, 9, 0, 0, 4, *[0] * 16, 7, 2),
    spare_rows=5,
    softmax_type="learnable",
    dropout=0.1,
)
DENSE = Case(batch=9, heads=32, kv_heads=1, queries=2, keys=8, head_dim=128)
CASES = {
    "packed": PACKED,
    "packed in order": PACKED.but(deterministic=True, bias_type="alibi", slopes="bh"),
    "padded": DENSE.but(mask_type="padding", bias_type="post_scale_bias", bias_shape="bhqk"),
    "copied bias": DENSE.but(keys=7, bias_type="post_scale_bias", bias_shape="11qk"),
    "shared bias in order": DENSE.but(
        bias_type="post_scale_bias", bias_shape="11qk", deterministic=True
    ),
}


def in_fp8():
    return te.fp8_autocast(fp8_recipe=DelayedScaling(fp8_dpa=True))


@contextlib.contextmanager
def largest_workspace_is_under(limit):
    with mock.patch.object(launch, "allocate_workspace", wraps=launch.allocate_workspace) as spy:
        yield
    assert 0 < max(call.args[1] for call in spy.call_args_list) < limit


@pytest.mark.parametrize("name", CASES)
def test_rounds_are_right(hopper_target, name):
    case = CASES[name]
    bias_sums = case.batch * case.heads * 64 * 128 * 4 * (case.bias_shape == "bhqk")
    with largest_workspace_is_under(2**23 + bias_sums):
        check(case, hopper_target)


def test_rounds_in_fp8(hopper_target):
    inputs = make_inputs(PACKED.but(dropout=0.0, kv_heads=8), hopper_target.device)
    with largest_workspace_is_under(2**23), te.record_attention() as calls, in_fp8():
        results = run(inputs, hopper_target.backend)
    assert all(call.kernel.startswith("hopper_fp8") for call in calls)
    true = formula.evaluate(inputs, torch.float64)
    for name, bound in {"out": 0.07, "dq": 0.13, "dk": 0.13, "dv": 0.13}.items():
        assert (results[name] - true[name]).norm() < bound * true[name].norm(), name


@pytest.mark.gpu
@pytest.mark.parametrize("precision", [contextlib.nullcontext, in_fp8])
@pytest.mark.parametrize("lengths", [[4] * 4096, [0] * 4094 + [8192] * 2], ids=["short", "empty"])
@pytest.mark.parametrize("hopper_target", [("ck-v3", "cuda")], ids=["cuda"], indirect=True)
def test_thousands_of_sequences(hopper_target, lengths, precision):
    x = torch.randn(16384, 32, 128, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    cu_seqlens = torch.tensor([0, *lengths], device="cuda").cumsum(0).int()
    packed = {"qkv_format": "thd", "attn_mask_type": "padding", "cu_seqlens_q": cu_seqlens}

    def gradient(backend):
        with precision():
            out = te.attention(x, x, x, softmax_scale=0.02, backend=backend, **packed)
        return torch.autograd.grad(out, x, x.detach())[0].float()

    with largest_workspace_is_under(10 * x.nbytes):
        actual = gradient("ck-v3")
    expected = gradient("aotriton")
    assert (actual - expected).norm() < (0.13 if precision is in_fp8 else 0.01) * expected.norm()
