"""Calls for libaotriton, real or stood in for. Their sizes share few of its images."""

import torch
from judge import Case

PLAIN = Case(heads=2, queries=100)
CAUSAL = PLAIN.but(mask_type="causal")
BOTTOM_RIGHT = PLAIN.but(mask_type="causal_bottom_right", queries=70, keys=120)
PACKED = PLAIN.but(format="thd", mask_type="padding_causal", batch=4, lengths_q=(70, 0, 111, 1))
CROSS_PACKED = PACKED.but(mask_type="padding", lengths_kv=(100, 33, 0, 65))
BIAS = PLAIN.but(keys=104, bias_type="post_scale_bias", bias_shape="bhqk")
DROPOUT = CAUSAL.but(dropout=0.5)

FOR_EVERY_RELEASE = [
    PLAIN,
    PLAIN.but(format="bhsd", head_dim=128),
    CAUSAL.but(head_dim=128, queries=128),
    PLAIN.but(keys=77, heads=4, kv_heads=2),
    *(CAUSAL.but(layout=each) for each in ("separate", "3hd", "h3d", "2hd", "h2d")),
    *(CAUSAL.but(window=(20, 0), layout=each) for each in ("separate", "3hd", "2hd")),
    *(CAUSAL.but(format=each) for each in ("sbhd", "bhsd")),
    CAUSAL.but(dtype=torch.float16, sharpness=4.0, scale=0.2),
    CAUSAL.but(head_dim=56, layout="sliced"),
    CAUSAL.but(heads=6, kv_heads=2, d_out_layout="unaligned"),
    CAUSAL.but(gradients=("k",)),
    CAUSAL.but(deterministic=True),
    CAUSAL.but(lse=True, gradients=()),
    CAUSAL.but(window=(0, 0)),
    CAUSAL.but(keys=70),
    CAUSAL.but(keys=128, window=(1, 0)),
    BOTTOM_RIGHT,
    BOTTOM_RIGHT.but(window=(9, 0)),
    PLAIN.but(window=(30, 45), keys=70),
    PLAIN.but(window=(3, 8), keys=120, bottom_right_diagonal=False),
    PACKED,
    PACKED.but(lse=True, gradients=(), spare_rows=9),
    PACKED.but(layout="3hd", window=(17, 0), spare_rows=9),
    PACKED.but(mask_type="padding", heads=4, kv_heads=2),
    BIAS,
    BIAS.but(bias_hides=True),
    BIAS.but(bias_shape="b11k", gradients=("q", "k", "v"), kv_heads=1),
    DROPOUT,
    DROPOUT.but(keys=77, heads=4, kv_heads=2),
    PACKED.but(dropout=0.75),
]
FOR_LATER_RELEASES = [
    CAUSAL.but(head_dim=56, head_dim_v=40),
    PACKED.but(gaps=True, spare_rows=5),
    PLAIN.but(mask_type="padding_causal", batch=3, lengths_q=(100, 0, 37)),
    CROSS_PACKED.but(gaps=True),
    CROSS_PACKED.but(mask_type="padding_causal"),
    CROSS_PACKED.but(mask_type="padding_causal_bottom_right", lengths_kv=(3, 33, 90, 65)),
]
# The library refuses these.
WITH_BLIND_ROWS = [
    BOTTOM_RIGHT.but(queries=128, keys=65),
    CAUSAL.but(queries=128, keys=65, window=(4, 0)),
]


def whose(kernels):
    return ["AMD's" if kernel.startswith("libaotriton") else "ours" for kernel in kernels]
