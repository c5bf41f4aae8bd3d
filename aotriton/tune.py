"""Measure tilings on this GPU and put the fastest in its table: `python -m aotriton.tune --arch A`.

It needs the package installed. Reinstall afterwards to build the images from the new table.
"""

from __future__ import annotations

import argparse
import fnmatch
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean

from aotriton import manifest
from aotriton.compile import compile_all, write_library
from aotriton.compiler import CompiledImage
from aotriton.image import Image
from aotriton.tuning import Rule, TuningTable, element_bits
from aotriton.tuning.candidates import candidates
from build_tools.triton_images import default_jobs

# Tilings only reorder sums, so a larger difference means that one was compiled wrongly.
_LARGEST_RELATIVE_DIFFERENCE = 0.02


@contextmanager
def _using(images: Sequence[CompiledImage], scratch: Path) -> Iterator[None]:
    """The launcher remembers a folder's contents, so each set of images gets a new folder."""
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        write_library(images, Path(folder) / images[0].image.architecture)
        os.environ["NVTE_AOTRITON_IMAGE_DIR"] = folder
        try:
            yield
        finally:
            del os.environ["NVTE_AOTRITON_IMAGE_DIR"]


def _kind(image: Image) -> tuple[str, str, int]:
    return image.variant, image.dtype, image.head_dim_qk


def _fastest(
    current: CompiledImage,
    rivals: Sequence[CompiledImage],
    companions: Sequence[CompiledImage],
    scratch: Path,
) -> Image:
    from aotriton.tuning.trial import trials_for  # Compiling alone needs no PyTorch.

    with _using([current, *companions], scratch):
        trials = trials_for(current.image)
        expected = [result.float() for trial in trials for result in trial.results()]
    times: dict[Image, float] = {}
    for rival in rivals:
        with _using([rival, *companions], scratch):
            results = [result for trial in trials for result in trial.results()]
            differences = [
                (got - want).norm() / want.norm()
                for got, want in zip(results, expected, strict=True)
            ]
            milliseconds = [trial.milliseconds() for trial in trials]
        agrees = all(difference < _LARGEST_RELATIVE_DIFFERENCE for difference in differences)
        if agrees:
            times[rival.image] = geometric_mean(milliseconds)
        print(
            f"  {rival.image.name} {rival.image.tiling} registers={rival.facts.registers}",
            f"spilled={rival.facts.spilled_bytes} ms="
            + ",".join(f"{ms:.4f}" for ms in milliseconds),
            "" if agrees else "WRONG",
        )
    return min(times, key=times.__getitem__)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", required=True, choices=manifest.ARCHITECTURES)
    parser.add_argument("--images", nargs="+", default=["*"], metavar="PATTERN", help="by name")
    parser.add_argument("--compile-only", action="store_true", help="fill the cache; needs no GPU")
    parser.add_argument("--jobs", type=int, default=default_jobs())
    args = parser.parse_args()

    table = TuningTable.for_architecture(args.arch)
    # fp16 shares bf16's rules, and general images are for coverage.
    borrowers = {(each.name, *each.dtypes[:1]) for each in manifest.VARIANTS if each.tuned_as}
    family = [
        image
        for image in manifest.attention_images(args.arch, table)
        if image.dtype != "fp16" and not image.variant.endswith("general")
        if (image.variant, image.dtype) not in borrowers
    ]
    rivals = {
        image: [
            replace(image, tiling=tiling)
            for tiling in dict.fromkeys([image.tiling, *candidates(image)])
        ]
        for image in family
        if any(fnmatch.fnmatch(image.name, pattern) for pattern in args.images)
    }
    kinds = set(map(_kind, rivals))
    family = [image for image in family if _kind(image) in kinds]
    helpers = list(manifest.helper_images(args.arch))
    tried = {rival for group in rivals.values() for rival in group} - set(family)
    compiled = compile_all([*family, *helpers, *tried], args.jobs, may_fail=tried)
    if args.compile_only:
        return

    import torch

    table = replace(
        table,
        path=table.path.with_stem(args.arch),
        measured_on=torch.cuda.get_device_name(),
        command=f"python -m aotriton.tune --arch {args.arch}",
    )
    limit = manifest.SHARED_BYTES[args.arch]
    fitting = {image for image, result in compiled.items() if result.facts.shared_bytes <= limit}
    with tempfile.TemporaryDirectory() as scratch:
        for image, group in rivals.items():
            siblings = [other for other in family if _kind(other) == _kind(image)]
            best = _fastest(
                compiled[image],
                [compiled[rival] for rival in group if rival in fitting],
                [compiled[other] for other in (*siblings, *helpers) if other != image],
                Path(scratch),
            )
            print(f"{image.name}: {best.tiling}", flush=True)
            scope = image.kernel, image.variant, element_bits(image.dtype), image.head_dim_qk
            table = table.with_rules([Rule(*scope, best.tiling)])
            table.save()


if __name__ == "__main__":
    main()
