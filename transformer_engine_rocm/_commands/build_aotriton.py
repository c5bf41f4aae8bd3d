"""Compiles the plug-in through which the aotriton backend uses AMD's libaotriton."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from .._base.extension import native
from . import files, flags
from .options import printable

INSTALLED_PLUGIN = Path(native.__file__).with_name("lib") / "libaotriton.plugin" / "plugin.so"


def plugin_file() -> Path:
    return Path(flags.value_of("NVTE_AOTRITON_PLUGIN") or INSTALLED_PLUGIN)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "installation",
        nargs="?",
        help="the folder with include/ and lib/; by default AOTRITON_PATH, or else PyTorch's own",
    )
    parser.epilog = "The plug-in goes into this package, or to the file NVTE_AOTRITON_PLUGIN."


def run(arguments: argparse.Namespace) -> int:
    script = INSTALLED_PLUGIN.with_name("build.py")
    if not script.exists():
        sys.exit("the aotriton backend was not built; reinstall with USE_FUSED_ATTN_AOTRITON=ON")
    installation = arguments.installation or flags.value_of("AOTRITON_PATH")
    if not installation and torch.version.hip is None:
        sys.exit("this PyTorch is no ROCm build, so it has no libaotriton; set AOTRITON_PATH")
    installation = installation or Path(torch.__file__).parent
    plugin = plugin_file()
    plugin.parent.mkdir(parents=True, exist_ok=True)
    # A signal that ends the compiler too would leave its folder behind.
    with files.uninterrupted(), tempfile.TemporaryDirectory() as scratch:
        compiled = Path(scratch, plugin.name)
        if subprocess.run([sys.executable, script, installation, compiled]).returncode != 0:
            return 1
        with files.replacing(plugin) as file:
            file.write(compiled.read_bytes())
    print(printable(f"compiled {plugin} against {installation}"))
    return 0
