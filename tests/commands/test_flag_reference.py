"""docs/flags.md and `info` know every flag that the code reads."""

import re
from pathlib import Path

from transformer_engine_rocm._commands import flags

ROOT = Path(__file__).parents[2]
FOLDERS = ("aotriton", "ck_backend", "common", "transformer_engine_rocm")
NAME = r"(?:NVTE|CK_FUSED|USE_FUSED|AOTRITON)_\w+"


def names_in_code():
    """Every string that is just such a name, less the C API's enumerators."""
    files = [path for folder in FOLDERS for path in (ROOT / folder).rglob("*")]
    sources = [path for path in files if path.suffix in (".py", ".cpp", ".h")]
    sources.remove(ROOT / "transformer_engine_rocm/_commands/flags.py")
    sources += [ROOT / "setup.py", ROOT / "build_tools/gpu_archs.cmake"]
    text = "".join(path.read_text() for path in sources)
    enumerators = re.findall(
        NAME, (ROOT / "common/include/transformer_engine/fused_attn.h").read_text()
    )
    # setup.py hands this one to CMake.
    return set(re.findall(f'"({NAME})"', text)) - {*enumerators, "NVTE_BUILD_PYTHON"}


def test_info_knows_the_flags_of_the_code():
    assert names_in_code() == {*flags.RUN_TIME, *flags.BUILD_TIME}


def test_the_reference_has_a_row_for_each():
    rows = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/flags.md").read_text(), re.MULTILINE)
    documented = re.findall(NAME, " ".join(rows))
    assert sorted(documented) == sorted(flags.RUN_TIME + flags.BUILD_TIME + flags.WITHOUT_EFFECT)
