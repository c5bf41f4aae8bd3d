"""The Python of the README and of the docs runs as written."""

import re
from pathlib import Path

import pytest
import torch
from judge import FUSED

import transformer_engine_rocm.pytorch as te

ROOT = Path(__file__).parents[2]
PAGES = [
    str(path.relative_to(ROOT))
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    # tests/parallel runs that one on several ranks.
    if "```python" in path.read_text() and path.name != "parallelism.md"
]


@pytest.mark.filterwarnings("ignore:.*FP8")
@pytest.mark.parametrize("page", PAGES)
def test_a_page_runs_on_fused_kernels(page):
    text = (ROOT / page).read_text()
    if "import transformers" in text or "from transformers" in text:
        pytest.importorskip("transformers", minversion="5.4")
    blocks = re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    if torch.__version__ < (2, 10):  # As the page says, it lacks that function.
        blocks = [block for block in blocks if "activate_flash_attention_impl" not in block]
    assert blocks
    names = {"__name__": "__main__"}
    with te.record_attention() as calls:
        for block in blocks:
            exec(compile(block, page, "exec"), names)
    assert calls
    assert all(call.backend in FUSED for call in calls), calls


def test_every_link_between_pages_has_its_target():
    broken = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for name, anchor in re.findall(r"\]\((?!http)([^)# ]*)#?([^) ]*)\)", page.read_text()):
            target = page.parent / name if name else page
            text = target.read_text() if target.is_file() else ""
            headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
            if not target.exists() or (anchor and anchors.count(anchor) != 1):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert broken == []
