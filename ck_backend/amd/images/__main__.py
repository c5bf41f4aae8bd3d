"""Build one architecture's images: `python -m ck_backend.amd.images --arch gfx942 --output DIR`."""

import argparse
import shutil
import sys
from pathlib import Path

from build_tools.index import AMD_HEADER, Entry, write_folder
from build_tools.triton_images import default_jobs

from .assembly import assembly_images
from .composable import Compiler, CompilerError, find_clang
from .instances import LISTS, instances
from .sources import DownloadError, Sources, find_sources


def _composable_images(sources: Sources, args: argparse.Namespace) -> list[Entry]:
    if args.instances == "none":
        raise CompilerError("not built; reinstall with NVTE_CK_INSTANCES=default")
    compiler = Compiler(find_clang(args.compiler), sources.ck_headers, args.arch)
    return compiler.images(instances(args.instances, args.arch), default_jobs())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", required=True, choices=("gfx942", "gfx950"))
    parser.add_argument("--output", required=True, type=Path, help="gets a folder named ARCH")
    parser.add_argument("--instances", choices=LISTS, default="default")
    parser.add_argument("--aiter", default="", help="a checkout of AITER, or its pinned wheel")
    parser.add_argument("--compiler", default="", help="the clang++ for Composable Kernel")
    args = parser.parse_args()

    folder = args.output / args.arch
    folder.mkdir(parents=True, exist_ok=True)
    images: list[Entry] = []
    absences = {}
    try:
        sources = find_sources(args.aiter)
        for name, licence in sources.licences.items():
            shutil.copyfile(licence, folder / f"LICENSE.{name}")
        images += assembly_images(sources.root, args.arch)
        images += _composable_images(sources, args)
    except DownloadError as error:
        absences = {"ck-v2": str(error), "ck-v3": str(error)}
    except CompilerError as error:
        absences = {"ck-v2": str(error)}
    write_folder(folder, images, AMD_HEADER)
    for stale in folder.glob("*.absent"):
        stale.unlink()
    for backend, reason in absences.items():
        (folder / f"{backend}.absent").write_text(" ".join(reason.split()) + "\n")
        print(f"{args.arch} gets no {backend}: {reason}", file=sys.stderr)
    print(f"{args.arch}: {len(images)} images for ck-v2 and ck-v3")


if __name__ == "__main__":
    main()
