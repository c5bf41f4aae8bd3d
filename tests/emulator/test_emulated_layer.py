"""TransformerLayer on emulated AMD GPUs, under each fused backend, switched by flags alone."""

import itertools
from unittest import mock

import pytest
import torch
from judge import FUSED, Target
from layer_harness import Comparison, both_passes, output_and_gradients

from transformer_engine_rocm import _native

# Each layout's layer, and whether q lies in the buffer of k, and k in that of v.
LAYOUTS = {
    "qkvpacked": ({"fuse_qkv_params": True}, (True, True)),
    "kvpacked": ({"fuse_qkv_params": True, "layer_type": "decoder"}, (False, True)),
    "separate": (
        {"angles": torch.linspace(0, 9, 250 * 128).view(250, 1, 1, 128), "num_gqa_groups": 1},
        (False, False),
    ),
}


def comparison_for(layout):
    return Comparison(
        dtype=torch.bfloat16,
        hidden_size=256,
        num_attention_heads=2,
        lengths=(250, 250),
        memory_lengths=(192, 192),
        **LAYOUTS[layout][0],
    )


def shared_buffers(problem):
    q, k, v = (each.untyped_storage().data_ptr() for each in (problem.q, problem.k, problem.v))
    return q == k, k == v


@pytest.mark.parametrize("layout", LAYOUTS)
def test_backends_agree_with_float64_and_with_each_other(emulated_gpu, layout):
    comparison = comparison_for(layout)
    arguments = comparison.inputs | comparison.forward_arguments()
    x = arguments.pop("hidden_states")
    results = []
    for backend in FUSED:
        with Target(backend, "cpu").chosen_by_flags():
            with mock.patch.object(_native, "run", wraps=_native.run) as run:
                assert comparison.check() == both_passes(backend)
            assert LAYOUTS[layout][1] in {shared_buffers(call.args[0]) for call in run.mock_calls}
            results.append(output_and_gradients(comparison.layer, comparison.layer, x, **arguments))
    for first, second in itertools.combinations(results, 2):
        for one, other in zip(first, second, strict=True):
            assert (one - other).abs().max() <= 4 * torch.finfo(x.dtype).eps * one.abs().max()


@pytest.mark.parametrize(("forward", "backward"), [("ck-v3", "ck-v2"), ("ck-v2", "ck-v3")])
def test_ck_generations_pair_freely(emulated_gpu, monkeypatch, forward, backward):
    monkeypatch.setenv("NVTE_CK_USES_FWD_V3", str(forward == "ck-v3"))
    monkeypatch.setenv("NVTE_CK_USES_BWD_V3", str(backward == "ck-v3"))
    assert comparison_for("qkvpacked").check() == {("forward", forward), ("backward", backward)}
