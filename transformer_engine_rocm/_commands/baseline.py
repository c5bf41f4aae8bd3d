"""A model's call as a program without this package would give it to PyTorch."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .workload import Inputs


def pytorch_attention(inputs: Inputs) -> Callable[[], Tensor]:
    """For bshd or packed self-attention. It has no sinks, and takes packed sequences one by one."""
    call = inputs.workload
    visible = None
    if call.window is not None:
        pairs = torch.ones(call.extents, dtype=torch.bool, device=inputs.device)
        visible = pairs.tril().triu(-call.window)
    elif call.padding_mask:
        visible = ~inputs.options["attention_mask"]

    def attend(*qkv: Tensor) -> Tensor:
        q, k, v = (each.transpose(1, 2) for each in qkv)
        if visible is not None and call.kv_heads:  # Its fused kernels take a mask or groups.
            k, v = (each.repeat_interleave(call.heads // call.kv_heads, 1) for each in (k, v))
        is_causal = visible is None and not call.non_causal
        return F.scaled_dot_product_attention(
            q, k, v, visible, call.dropout, is_causal, enable_gqa=k.shape[1] < q.shape[1]
        )

    def attend_to_each() -> Tensor:
        sequences = (each[None].split_with_sizes(call.packed or (), 1) for each in inputs.qkv)
        return torch.cat([attend(*qkv) for qkv in zip(*sequences, strict=True)], 2)

    return attend_to_each if call.packed else lambda: attend(*inputs.qkv)
