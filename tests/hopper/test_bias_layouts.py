"""Biases whose rows the copy engine cannot read in place, as in windowed vision models."""

import pytest
import torch
from judge import Case, assert_result, check, make_inputs, run

WINDOWS = Case(batch=5, heads=3, queries=49, head_dim=32, bias_type="post_scale_bias")
CASES = {
    "windows": WINDOWS,
    "shifted windows": WINDOWS.but(bias_shape="bhqk", bias_hides=True, dtype=torch.float16),
    "padded": WINDOWS.but(batch=2, queries=197, head_dim=128, mask_type="padding", dropout=0.1),
    "key-major": WINDOWS.but(batch=2, queries=136, transposed_pairs=True, mask_type="causal"),
    "one key": WINDOWS.but(keys=1, softmax_type="off-by-one"),
    "constant": WINDOWS.but(keys=131, bias_shape="b1qk", gradients=("q", "k", "v")),
    "in order": WINDOWS.but(bias_type="pre_scale_bias", deterministic=True),
}


@pytest.mark.parametrize("name", CASES)
def test_any_number_of_keys(hopper_target, name):
    assert all("_bias_" in call.kernel for call in check(CASES[name], hopper_target))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("changes", "forward"),
    [
        ({"queries": 64, "kv_heads": 1}, "short_bias"),
        ({"queries": 200, "head_dim": 24, "head_dim_v": 8, "mask_type": "causal"}, "bias"),
        ({"queries": 264, "mask_type": "padding", "padding": "holes"}, "mask_bias"),
    ],
)
def test_narrow_heads_have_their_own_tiles(hopper_target, changes, forward, dtype):
    first, second = check(WINDOWS.but(batch=3, dtype=dtype, **changes), hopper_target)
    assert first.kernel.startswith(f"hopper_forward_{forward}_")
    assert first.kernel.endswith("_d32") and second.kernel.endswith("_d32")


LAYOUTS = {
    "heads last": lambda bias: bias.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2),
    "aligned rows": lambda bias: torch.nn.functional.pad(bias, (0, 7), value=torch.nan)[..., :-7],
    "odd start": lambda bias: torch.nn.functional.pad(bias, (1, 6), value=torch.nan)[..., 1:-6],
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_any_layout(hopper_target, name):
    inputs = make_inputs(WINDOWS, hopper_target.device)
    inputs.tensors["bias"] = LAYOUTS[name](inputs.tensors["bias"].detach()).requires_grad_()
    assert_result(inputs, run(inputs, hopper_target.backend))


@pytest.mark.parametrize("strides", [(0, 0, 49, 1), (0, 97, 1, 1)], ids=["expanded", "Toeplitz"])
def test_a_bias_that_a_copy_would_enlarge_is_refused(hopper_target, strides):
    inputs = make_inputs(WINDOWS.but(gradients=()), hopper_target.device)
    bias = inputs.tensors["bias"]
    inputs.tensors["bias"] = bias.as_strided(bias.shape, strides)
    with pytest.raises(ValueError, match="is not expanded"):
        run(inputs, hopper_target.backend)
