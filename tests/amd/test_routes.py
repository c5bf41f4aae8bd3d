"""Today's models run on AMD's kernels, under the default flags."""

import re
import runpy
import subprocess
from pathlib import Path

import pytest
import torch
from judge import make_inputs
from vendor_harness import CAUSAL, IMAGES, PACKED, served, spread_out

import transformer_engine_rocm.pytorch as te
from ck_backend.amd.images.instances import instances

DENSE = CAUSAL.but(batch=1, heads=2, kv_heads=1, queries=530)
DOCUMENTS = PACKED.but(heads=2, kv_heads=1, batch=3, lengths_q=(530, 0, 41))
MLA = {"heads": 1, "head_dim": 192, "head_dim_v": 128}
GPT_OSS = DENSE.but(head_dim=64, softmax_type="learnable")
GEMMA = DENSE.but(heads=1, head_dim=256)
BERT = DENSE.but(mask_type="padding", padding="right", batch=2, lengths_q=(530, 300), heads=1)
BERT = BERT.but(head_dim=64, dropout=0.1)
# A call, and how the names of its two kernels start.
ROUTES = {
    "llama": (DENSE, "aiter_fwd_hd128", "aiter_bwd_hd128"),
    "llama-packed": (DOCUMENTS, "aiter_fwd_hd128", "aiter_bwd_hd128"),
    "mla": (DENSE.but(**MLA), "ck_fwd_hd192", "aiter_bwd_hd192"),
    "mla-packed": (DOCUMENTS.but(**MLA), "ck_fwd_hd192", "aiter_bwd_hd192"),
    "gpt-oss": (GPT_OSS, "ck_fwd_hd64", "aiter_bwd_hd64"),
    "gpt-oss-window": (GPT_OSS.but(window=(127, 0)), "ck_fwd_hd64", "ck_bwd_hd64"),
    "gemma": (GEMMA, "ck_fwd_hd256", "ck_bwd_hd256"),
    "gemma-window": (GEMMA.but(window=(200, 0)), "ck_fwd_hd256", "ck_bwd_hd256"),
    "phi": (DENSE.but(head_dim=96), "ck_fwd_hd96", "aiter_bwd_hd128"),
    "phi-window": (DENSE.but(head_dim=96, window=(200, 0)), "ck_fwd_hd96", "ck_bwd_hd96"),
    "bert": (BERT, "ck_fwd_hd64_bf16_mask_dropout", "ck_bwd_hd64_bf16_mask_dropout"),
}


@pytest.mark.parametrize("model", ROUTES)
def test_route(emulated_gpu, model):
    case, *expected = ROUTES[model]
    kernels = served(case)
    assert all(map(str.startswith, kernels, expected)) and len(kernels) == 2, kernels
    assert {*kernels} <= {each.name for each in instances("default", emulated_gpu)} | {
        path.stem for path in (IMAGES / emulated_gpu).glob("aiter_*")
    }


@pytest.mark.parametrize("padding", ["right", "holes"])
def test_bert_in_one_graph(emulated_gpu, padding):
    """Which could not read the mask on the host."""
    torch.compiler.reset()
    attention = torch.compile(te.attention, backend="aot_eager", fullgraph=True)
    assert served(BERT.but(padding=padding), attention=attention) == [*ROUTES["bert"][1:]]


def test_their_instances_of_composable_kernel_spill_nothing(emulated_gpu):
    """Assembly takes the calls of size 128, unless they have dropout."""
    theirs = re.compile(r".*_hd(64|96|192|256)_..16(_mask)?|.*16_mask_dropout")
    images = list((IMAGES / emulated_gpu).glob("ck_*"))
    assert sum(bool(theirs.fullmatch(image.stem)) for image in images) >= 13
    for image in images:
        listing = subprocess.check_output(["llvm-objdump-22", "-d", image], text=True)
        assert not theirs.fullmatch(image.stem) or "\tscratch_" not in listing, image.name
        assert emulated_gpu != "gfx950" or not re.search("v_pk_(add|mul|fma)_f32", listing)


@pytest.mark.parametrize(
    ("case", "name", "axis"),
    [
        (DENSE.but(batch=3, heads=1), "q", 0),
        (DENSE.but(heads=3), "q", 2),
        (DENSE.but(heads=4, kv_heads=2), "k", 2),
        (DOCUMENTS.but(heads=3), "q", 1),
        (DOCUMENTS.but(heads=4, kv_heads=2), "v", 1),
    ],
    ids=["entries", "part of a group", "groups", "packed, part of a group", "packed groups"],
)
def test_llama_past_2_gib_takes_several_launches(emulated_gpu, case, name, axis):
    """Centring would hand the kernels a compact copy of k, were dQ wanted."""
    inputs = make_inputs(case.but(gradients=("k", "v")) if name == "k" else case, "cpu")
    spread_out(inputs, name, axis, (3 << 28) if name == "q" else (1 << 30))
    assert all(kernel.startswith("aiter_") for kernel in served(inputs.case, inputs=inputs))


@pytest.mark.emulated
def test_the_page_has_the_selectors_routes():
    script = runpy.run_path(str(Path(__file__).parents[2] / "docs" / "generate_routes.py"))
    page = script["PAGE"].read_text()
    assert script["TABLE"].search(page)
    assert page == script["render"](page), "run `python docs/generate_routes.py`"
