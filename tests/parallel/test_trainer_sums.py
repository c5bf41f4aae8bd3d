"""A gradient that the trainer sums over the tensor-parallel ranks has not been summed already."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from layer_harness import NO_DROPOUT, SIZES, make_layer

import transformer_engine_rocm.pytorch as te
from transformer_engine_rocm.common import _upstream
from transformer_engine_rocm.pytorch import distributed

pytestmark = pytest.mark.xdist_group("ranks")


def compare(is_under_run, tensor_format):
    options = {
        "output_layernorm": True,
        "qk_norm_type": "RMSNorm",
        "fuse_qkv_params": True,
        "attn_input_format": tensor_format,
    }
    whole, group = make_layer(**options), dist.group.WORLD
    x, d_out = torch.randn(2, 4, 6, 64)
    whole(x).backward(d_out)
    split = {"tp_group": group, "set_parallel_mode": True, "sequence_parallel": True}
    with mock.patch.object(_upstream, "is_expected", is_under_run):
        layer = te.TransformerLayer(
            **SIZES | NO_DROPOUT | options | split, fuse_wgrad_accumulation=True, device="cpu"
        )
    layer.load_state_dict(distributed.shard_state_dict(layer, whole.state_dict()))
    if not is_under_run:
        layer.self_attention.proj.bias.sequence_parallel = True
        layer.layernorm_mlp.layer_norm_weight.sequence_parallel = True
    for parameter in layer.parameters():
        parameter.main_grad = torch.zeros_like(parameter)
    own = [each.chunk(2)[group.rank()] for each in (x, d_out)]
    layer(own[0]).backward(own[1])

    gradients = {}
    for name, parameter in layer.named_parameters():
        gradients[name] = parameter.main_grad if parameter.ndim == 2 else parameter.grad
        # Upstream leaves QK norms unmarked, and its trainers know them by name.
        is_qk_norm = is_under_run and ("q_norm" in name or "k_norm" in name)
        if getattr(parameter, "sequence_parallel", False) or is_qk_norm:
            dist.all_reduce(gradients[name])
    wanted = {name: parameter.grad for name, parameter in whole.named_parameters()}
    got = distributed.gather_state_dict(layer, gradients)
    torch.testing.assert_close(got, wanted, atol=1e-4, rtol=1e-4)


# Upstream's sequence parallelism splits the first axis, also where that is the batch.
@pytest.mark.parametrize("case", [(False, "sbhd"), (True, "sbhd"), (True, "bshd")])
def test_each_gradient_is_summed_once(ranks, case):
    ranks(2).run(compare, *case)


def keep_labels():
    group = dist.group.WORLD
    layer = te.Linear(8, 8, tp_group=group, parallel_mode="column", device="cpu")
    layer.weight.partition_stride = 2
    assert layer.bfloat16().weight.partition_stride == 2

    layer = te.Linear(8, 8, True, fuse_wgrad_accumulation=True, tp_group=group, device="cpu")
    with pytest.raises(ValueError, match=r"weight\.sequence_parallel = True"):
        layer(torch.zeros(2, 8))


def test_a_trainers_labels_stay_and_are_needed_for_a_whole_main_grad(ranks):
    ranks(2).run(keep_labels)
