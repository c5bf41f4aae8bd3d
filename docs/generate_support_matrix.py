"""Rewrites the support matrix of backends.md from the selector's answers.

Columns for hardware that is neither present nor emulated keep what the page already says.
"""

import os
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import transformer_engine_rocm.pytorch as te
from transformer_engine_rocm import _attention
from transformer_engine_rocm._base.extension import native
from transformer_engine_rocm.common.recipe import Float8CurrentScaling

PAGE = Path(__file__).with_name("backends.md")
TABLE = re.compile(r"^\| Call \|.*\n(?:\|.*\n)+", re.MULTILINE)
# The backend, and the architectures that can answer for it.
COLUMNS = {
    "`ck-v3`, AMD": ("ck-v3", "gfx942"),
    "`ck-v2`, AMD": ("ck-v2", "gfx942|gfx950"),
    "`ck-v3`, Hopper": ("ck-v3", "sm_90"),
    "`aotriton`, GPU": ("aotriton", "sm_90|gfx942|gfx950"),
    "`ck-v3`, CPU": ("ck-v3", "cpu"),
    "`ck-v2`, CPU": ("ck-v2", "cpu"),
    "`flash`, CPU": ("flash", "cpu"),
    "`unfused`": ("unfused", "cpu"),
}
# Arguments of `is_supported`.
ROWS: dict[str, dict[str, Any]] = {
    "bf16": {},
    "fp16": {"dtype": torch.float16},
    "fp32": {"dtype": torch.float32},
    "Head size 1": {"head_dims": (1, 1)},
    "Head size 64": {"head_dims": (64, 64)},
    "Head size 256": {"head_dims": (256, 256)},
    "Head size 576": {"head_dims": (576, 576)},
    "Head size 1024": {"head_dims": (1024, 1024)},
    "Head sizes 192 and 128": {"head_dims": (192, 128)},
    "Grouped heads": {"kv_heads": 2},
    "No mask": {"attn_mask_type": "no_mask"},
    "Unequal lengths, top-left causal": {"keys": 200},
    "Unequal lengths, bottom-right causal": {"keys": 200, "attn_mask_type": "causal_bottom_right"},
    "No keys": {"keys": 0},
    "Sliding window": {"window_size": (16, 0)},
    "Padding mask": {"attn_mask_type": "padding", "given": "padding"},
    "Padding mask, causal": {"attn_mask_type": "padding_causal", "given": "padding"},
    "Padding by `cu_seqlens`, causal": {"attn_mask_type": "padding_causal", "given": "lengths"},
    "Packed batch (thd)": {"attn_mask_type": "padding", "given": "lengths", "qkv_format": "thd"},
    "Arbitrary mask": {"attn_mask_type": "arbitrary", "given": "mask"},
    "Post-scale bias and its gradient": {"bias_type": "post_scale_bias", "given": "bias"},
    "Pre-scale bias and its gradient": {"bias_type": "pre_scale_bias", "given": "bias"},
    "ALiBi": {"bias_type": "alibi"},
    "ALiBi, custom slopes": {"bias_type": "alibi", "given": "slopes"},
    "Softcap": {"softcap": 30.0},
    "Negative scale": {"softmax_scale": -1.0},
    "Off-by-one softmax": {"softmax_type": "off-by-one"},
    "Learnable sinks": {"softmax_type": "learnable"},
    "Dropout": {"attention_dropout": 0.1},
    "Max logit": {"return_max_logit": True},
    "[FP8](fp8.md)": {"in_fp8": True},
}


def is_supported(
    backend: str,
    device: str,
    dtype: torch.dtype = torch.bfloat16,
    head_dims: tuple[int, int] = (128, 128),
    kv_heads: int = 4,
    keys: int = 128,
    bias_type: str = "no_bias",
    given: str = "nothing",
    in_fp8: bool = False,
    **options: Any,
) -> bool:
    def values(*shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=device, requires_grad=True)

    batch = () if options.get("qkv_format") == "thd" else (1,)
    extras: dict[str, dict[str, torch.Tensor]] = {
        "nothing": {},
        "padding": {"attention_mask": values(1, 1, 1, 128).bool()},
        "mask": {"attention_mask": values(1, 1, 128, keys).bool()},
        "lengths": {"cu_seqlens_q": torch.tensor([0, 100], dtype=torch.int32, device=device)},
        "bias": {"core_attention_bias": values(1, 4, 128, keys)},
        "slopes": {"alibi_slopes": torch.ones(4, device=device)},
    }
    module = te.DotProductAttention(
        4, head_dims, kv_heads, backend=backend, device=device, **options
    )
    with te.autocast(in_fp8, recipe=Float8CurrentScaling(fp8_dpa=True)):
        explanation = module.explain(
            values(128, *batch, 4, head_dims[0]),
            values(keys, *batch, kv_heads, head_dims[0]),
            values(keys, *batch, kv_heads, head_dims[1]),
            core_attention_bias_type=bias_type,
            **extras[given],
        )
    chosen = [(each.backend, "fp8_" in each.kernel) for each in explanation.verdicts if each.chosen]
    return chosen == [(backend, in_fp8)] * 2


def device_for(architectures: str) -> str | None:
    """The device whose tensors one of them serves here, if any does."""
    for device, gpu in [("cpu", -1), *[("cuda", 0)] * torch.cuda.is_available()]:
        architecture, _, _ = native.tables(_attention.call_context(torch.bfloat16, gpu))
        if re.fullmatch(architectures, architecture):
            return device
    return None


@contextmanager
def default_instances() -> Iterator[None]:
    """An index of them without code is enough for the selector, and spares their build."""
    sys.path.append(str(PAGE.parents[1]))
    from build_tools.index import AMD_HEADER, write_folder
    from ck_backend.amd.images.composable import entry_of
    from ck_backend.amd.images.instances import instances

    with tempfile.TemporaryDirectory() as root, mock.patch.dict(os.environ, NVTE_CK_IMAGE_DIR=root):
        for architecture in ("gfx942", "gfx950"):
            entries = [entry_of(each, b"none") for each in instances("default", architecture)]
            write_folder(Path(root, architecture), entries, AMD_HEADER)
        yield


def read_cells(page: str) -> dict[tuple[str, str], str]:
    lines = [line.strip("| ").split(" | ") for line in page.splitlines() if line.startswith("| ")]
    return {
        (line[0], column): cell
        for line in lines[1:]
        for column, cell in zip(lines[0], line, strict=True)
    }


def render(old_page: str) -> str:
    cells = read_cells(TABLE.findall(old_page)[0])
    for column, (backend, architectures) in COLUMNS.items():
        device = device_for(architectures)
        if device is None or (backend == "ck-v3" and not is_supported(backend, device)):
            continue
        with default_instances() if column == "`ck-v2`, AMD" else nullcontext():
            for row, options in ROWS.items():
                cells[row, column] = "yes" if is_supported(backend, device, **options) else "no"
    table = [["Call", *COLUMNS], ["---"] * (1 + len(COLUMNS))]
    table += [[row, *(cells.get((row, column), "?") for column in COLUMNS)] for row in ROWS]
    return TABLE.sub("".join(f"| {' | '.join(line)} |\n" for line in table), old_page)


if __name__ == "__main__":
    PAGE.write_text(render(PAGE.read_text()))
