"""Build the layers' kernels: `python -m common.layers.images --arch sm_90 --output DIR`."""

import argparse
import functools
import json
from pathlib import Path

from build_tools.cache import cached
from build_tools.index import Entry, write_folder
from build_tools.triton_images import source_key

from .compiler import compile_image
from .manifest import Image, images


def _entry(image: Image, architecture: str) -> Entry:
    sources = source_key(f"{__package__}.compiler", f"{__package__}.{image.module}")
    make = functools.partial(compile_image, image, architecture)
    facts, code = cached(f"{sources} {architecture} {image!r}", make).split(b"\n", 1)
    suffix = ".hsaco" if architecture.startswith("gfx") else ".cubin"
    return Entry(image.name + suffix, code, json.loads(facts))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", required=True)
    parser.add_argument("--output", required=True, type=Path, help="gets a folder named ARCH")
    args = parser.parse_args()
    entries = [_entry(image, args.arch) for image in images(args.arch)]
    write_folder(args.output / args.arch, entries, {})


if __name__ == "__main__":
    main()
