"""Build an architecture's images: `python -m aotriton.compile --arch sm_90 --output DIR`."""

from __future__ import annotations

import argparse
import gc
import multiprocessing
import sys
from collections.abc import Container, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

from aotriton import manifest
from aotriton.compiler import CompiledImage, cached, compile_image
from aotriton.image import Image
from aotriton.kernels.params import VERSION
from aotriton.signature import FIELDS, PARAMS_BYTES
from build_tools.index import Entry, write_folder
from build_tools.triton_images import default_jobs


def _compile_with_stack_room(image: Image) -> CompiledImage:
    return compile_image(image)


# Python maps and unmaps its stack in small pieces, thousands of times under Triton's recursion.
# A frame this large gets a piece with room for all those that follow it.
_compile_with_stack_room.__code__ = _compile_with_stack_room.__code__.replace(co_stacksize=1 << 16)


def compile_all(
    images: Sequence[Image], jobs: int, may_fail: Container[Image] = ()
) -> dict[Image, CompiledImage]:
    done = {image: found for image in images if (found := cached(image))}
    # The widest heads take longest, so they start first.
    missing = sorted(set(images) - set(done), key=lambda image: (-image.head_dim_qk, image.name))
    context = multiprocessing.get_context("spawn")
    # At its default threshold, the collector takes a twentieth of the time.
    with ProcessPoolExecutor(jobs, context, gc.set_threshold, (100_000,)) as pool:
        tasks = {image: pool.submit(_compile_with_stack_room, image) for image in missing}
        for count, (image, task) in enumerate(tasks.items(), 1):
            if task.exception() is None:
                done[image] = task.result()
            elif image not in may_fail:
                pool.shutdown(cancel_futures=True)
                task.result()
            if count % 20 == 0:
                print(f"compiled {count} of {len(missing)} images", file=sys.stderr, flush=True)
    return {image: done[image] for image in images if image in done}


def _entry(compiled: CompiledImage) -> Entry:
    image, facts = compiled.image, compiled.facts
    fields = {
        "kernel": image.kernel,
        "dtype": image.dtype,
        "head_dim_qk": image.head_dim_qk,
        "head_dim_v": image.head_dim_v,
        "always": image.always,
        "optional": image.optional,
        "own_rows": image.tiling.own_rows,
        "streamed_rows": image.tiling.streamed_rows,
        "slices": image.slices,
        "threads": facts.threads,
        "shared_bytes": facts.shared_bytes,
        "registers": facts.registers,
        "spilled_bytes": facts.spilled_bytes,
        "tensor_maps": ",".join(facts.tensor_maps),
    }
    return Entry(image.name + (".hsaco" if image.is_amd else ".cubin"), compiled.code, fields)


def write_library(images: Sequence[CompiledImage], folder: Path) -> None:
    """The images and their index, as `launcher/image_library.cpp` reads them."""
    offsets = ",".join(str(field.offset) for field in FIELDS)
    header = {"version": VERSION, "bytes": PARAMS_BYTES, "offsets": offsets}
    write_folder(folder, [_entry(image) for image in images], header, "params")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", required=True, choices=manifest.ARCHITECTURES)
    parser.add_argument("--output", required=True, type=Path, help="gets a folder named ARCH")
    parser.add_argument("--subset", choices=manifest.SUBSETS, default="all")
    parser.add_argument("--natural-exp", action="store_true", help="exp for exp2, for debugging")
    parser.add_argument("--jobs", type=int, default=default_jobs())
    parser.add_argument("--report", action="store_true", help="list each image's resources")
    args = parser.parse_args()

    listed = manifest.images(args.arch, args.subset)
    wanted = [replace(image, natural_exp=args.natural_exp) for image in listed]
    images = list(compile_all(wanted, args.jobs).values())
    if args.report:
        print(f"{'image':40} {'registers':>9} {'spilled':>8} {'shared':>7}")
        for compiled in images:
            facts = compiled.facts
            resources = f"{facts.registers:9} {facts.spilled_bytes:8} {facts.shared_bytes:7}"
            print(f"{compiled.image.name:40} {resources}")
    limit = manifest.SHARED_BYTES[args.arch]
    too_large = [each.image.name for each in images if each.facts.shared_bytes > limit]
    if too_large:
        sys.exit(f"over {args.arch}'s {limit} bytes of shared memory: {', '.join(too_large)}")
    write_library(images, args.output / args.arch)
    spilling = sum(compiled.facts.spilled_bytes > 0 for compiled in images)
    print(f"{args.arch}: {len(images)} images, of which {spilling} spill registers")


if __name__ == "__main__":
    main()
