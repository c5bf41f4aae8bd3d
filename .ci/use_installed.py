"""Checks an installed copy: what it holds, and that both passes run on a fused kernel."""

import importlib.metadata
import sys
from pathlib import Path

import torch

import transformer_engine_rocm
import transformer_engine_rocm.pytorch as te

package = Path(transformer_engine_rocm.__file__).parent
assert package.is_relative_to(sys.prefix), package
for name in (
    "py.typed",
    "_native.pyi",
    "include/transformer_engine/fused_attn.h",
    "lib/cmake/transformer_engine_rocm/transformer_engine_rocm-config.cmake",
):
    assert (package / name).is_file(), name
files = importlib.metadata.files("transformer_engine_rocm")
top_level = {file.parts[0] for file in files if not file.parts[0].endswith(".dist-info")}
assert top_level == {"transformer_engine_rocm"}, top_level

layer = te.TransformerLayer(64, 128, 4, device="cpu")
with te.record_attention() as calls:
    layer(torch.randn(32, 2, 64)).square().mean().backward()
assert [(call.direction, call.backend) for call in calls] == [
    ("forward", "ck-v2"),
    ("backward", "ck-v2"),
], calls
assert all(parameter.grad.isfinite().all() for parameter in layer.parameters())
print(f"{package} trains on {calls[0].kernel}")
