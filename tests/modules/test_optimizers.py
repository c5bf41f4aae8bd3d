"""`FusedAdam` against PyTorch's optimizers."""

import copy

import pytest
import torch

from transformer_engine_rocm.pytorch.optimizers import FusedAdam

OPTIONS = {"lr": 0.1, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.2}


def take_steps(optimizer, seeds):
    for seed in seeds:
        torch.manual_seed(seed)
        for parameter in optimizer.param_groups[0]["params"][:-1]:  # The last one is unused.
            parameter.grad = torch.randn_like(parameter)
        optimizer.step()
    return optimizer.param_groups[0]["params"]


@pytest.mark.parametrize("adam_w_mode", [False, True])
def test_it_steps_as_pytorchs_do(adam_w_mode, device):
    start = [torch.randn(size, 3, device=device) for size in (5, 2, 1)]
    ours = FusedAdam(copy.deepcopy(start), adam_w_mode=adam_w_mode, **OPTIONS)
    theirs = torch.optim.Adam(start, decoupled_weight_decay=adam_w_mode, **OPTIONS)
    torch.testing.assert_close(take_steps(ours, range(4)), take_steps(theirs, range(4)))


def test_fp32_moments_of_16_bit_parameters_survive_a_checkpoint():
    first = FusedAdam([torch.randn(50).bfloat16() for _ in range(2)], **OPTIONS)
    second = FusedAdam(copy.deepcopy(take_steps(first, range(3))))
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    torch.testing.assert_close(take_steps(second, [3]), take_steps(first, [3]), atol=0, rtol=0)
    torch.testing.assert_close(*(each.state_dict()["state"] for each in (first, second)))


@pytest.mark.parametrize(
    "option", [{"master_weights": True}, {"exp_avg_dtype": torch.half}, {"bias_correction": False}]
)
def test_what_it_lacks_raises(option):
    with pytest.raises(NotImplementedError):
        FusedAdam([torch.zeros(1)], **option)


def test_a_group_without_bias_correction_raises_too():
    with pytest.raises(NotImplementedError, match="bias_correction"):
        FusedAdam([{"params": [torch.zeros(1)], "bias_correction": False}])
