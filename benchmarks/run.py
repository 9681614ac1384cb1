"""Run us and the peers in turn, several times, and print medians, ranges and ratios.

Photographs come from $RESNET_TEST_DATA/voc-coco-fullsize, or from --photos. docs/speed.md has the method.
"""

import argparse
import dataclasses
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from contenders import HERE, Contenders, Figures, best_against_best, in_each_mode
from PIL import Image
from pretrained import Pretrained

from resnet.prepare import BuildSettings, build

GFLOP_PER_IMAGE = 47  # of a step with direct convolutions
LABELS_PER_IMAGE = 9
LARGE_PIXELS = 2_000_000
WORK = (
    "batch16",
    "batch4",
    "two_ranks",
    "input",
    "large_input",
    "many_inputs",
    "serial_input",
    "checkpoint",
    "restart",
)
PRETRAINED_WORK = (
    *("fine_tuning", "scores", "frozen", "one_picture"),
    *("dinov2_fine_tuning", "dinov2_scores", "dinov2_int8"),
)


def build_records(photos: Sequence[Path], folder: Path, least_pixels: int = 0, classes: int = 11166) -> Path:
    """Labels are arbitrary, and as many as in ML-Images. Photographs below `least_pixels` are enlarged to it."""
    folder.mkdir()
    for number, photo in enumerate(photos):
        with Image.open(photo) as picture:
            factor = (least_pixels / (picture.width * picture.height)) ** 0.5
            if factor > 1:
                size = (int(picture.width * factor) + 1, int(picture.height * factor) + 1)
                picture.resize(size, Image.Resampling.BICUBIC).save(folder / f"{number}.jpg", quality=92)
            else:
                (folder / f"{number}.jpg").symlink_to(photo.resolve())
    draw, listing = random.Random(0), folder / "list.txt"
    labels = ("\t".join(f"{label}:1" for label in draw.sample(range(classes), LABELS_PER_IMAGE)) for _ in photos)
    listing.write_text("".join(f"{number}.jpg\t{text}\n" for number, text in enumerate(labels)))
    build(BuildSettings(list=str(listing), images=str(folder), class_num=classes, output=str(folder / "out")))
    return folder / "out"


def part(*arguments: object) -> Any:
    return json.loads(subprocess.check_output([sys.executable, HERE / "parts.py", *map(str, arguments)]))


def report(title: str, rounds: Sequence[Figures]) -> None:
    """Ratios are taken within a round, since the machine's speed drifts."""

    def shown(value: float) -> str:
        return f"{value:.0f}" if value >= 100 else f"{value:.3g}"

    def spread(values: Sequence[float]) -> str:
        return f"{shown(statistics.median(values))} ({shown(min(values))} to {shown(max(values))})"

    print(f"\n{title}: median (range) of {len(rounds)} round(s)")
    for name, units in rounds[0].items():
        for unit in units:
            line = f"  {name:28}{unit:18}{spread([figures[name][unit] for figures in rounds]):28}"
            if name != "ours" and unit in rounds[0].get("ours", ()):
                line += f"ours / this = {spread([figures['ours'][unit] / figures[name][unit] for figures in rounds])}"
            print(line.rstrip(), flush=True)


def with_share_of_matmul(figures: Figures) -> Figures:
    peak = part("matmul")
    for units in figures.values():
        units["share of matmul"] = units["images/s"] * GFLOP_PER_IMAGE / peak["matrix product"]["GFLOP/s"]
    return figures | peak


def parse_with_common_flags(parser: argparse.ArgumentParser, steps: int) -> tuple[argparse.Namespace, list[Path]]:
    """Also returns the photographs. `torch_python` is None if it has no PyTorch."""
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=steps, help="of each training run; the first is not timed")
    parser.add_argument(
        "--photos", type=Path, default=Path(os.environ.get("RESNET_TEST_DATA", ""), "voc-coco-fullsize")
    )
    parser.add_argument("--torch_python", default=sys.executable, help="a Python that has PyTorch and timm")
    options = parser.parse_args()
    photos = sorted(options.photos.rglob("*.jpg"))
    if not photos or options.steps < 2:
        parser.error(f"needs --steps of 2 or more, and JPEG files in {options.photos} (see --photos)")
    if subprocess.run([options.torch_python, "-c", "import torch"], capture_output=True).returncode:
        print("PyTorch is left out; for it, pip install torch timm")
        options.torch_python = None
    return options, photos


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORK + PRETRAINED_WORK, default=WORK + PRETRAINED_WORK)
    has_bfloat16 = "avx512_bf16" in Path("/proc/cpuinfo").read_text().split()
    precisions = ["float32", "bfloat16"]
    parser.add_argument("--precisions", nargs="+", choices=precisions, default=precisions[: 1 + has_bfloat16])
    options, photos = parse_with_common_flags(parser, steps=4)
    if options.torch_python and set(options.only) & set(PRETRAINED_WORK):
        subprocess.run([options.torch_python, "-c", "import timm"], check=True)  # now, not after half an hour
    if "serial_input" in options.only and not shutil.which("py-spy"):
        parser.error("serial_input needs py-spy; pip install py-spy, or leave that row out with --only")
    print("Our CPU kernels:", part("kernels"))

    with tempfile.TemporaryDirectory() as folder:
        records = build_records(photos[:100], Path(folder, "photos"))
        large = (
            build_records(photos[:24], Path(folder, "large"), LARGE_PIXELS) if "large_input" in options.only else None
        )
        needs_many = {"many_inputs", "serial_input"} & set(options.only)
        many = build_records(photos * 20, Path(folder, "many")) if needs_many else None
        run = Contenders(records, options.steps, options.torch_python, options.precisions)

        thousand = dataclasses.replace(run, data=build_records(photos, Path(folder, "thousand"), classes=1000))
        resnet50 = Pretrained("hf:timm/resnet50.a1_in1k", "resnet50.a1_in1k", thousand, photos, Path(folder))
        dinov2 = Pretrained("hf:facebook/dinov2-small", "vit_small_patch14_dinov2", thousand, photos, Path(folder))

        def torch(batch: int) -> Figures:
            return in_each_mode(lambda *flags: run.torch(batch, *flags), run.precisions) if options.torch_python else {}

        work: dict[str, Callable[[], Figures]] = {
            "batch16": lambda: with_share_of_matmul(
                best_against_best(run.ours_in_each(16), {**torch(16), "Keras": run.keras(16)})
            ),
            "batch4": lambda: best_against_best(run.ours_in_each(4), torch(4)),
            "two_ranks": lambda: {
                "ours": run.ours(16, ranks=2),
                "two independent": run.ours(16, copies=2),
                **({"PyTorch DDP": run.torch(16, ranks=2)} if options.torch_python else {}),
            },
            "input": lambda: part("input", records),
            "large_input": lambda: part("input", large),
            "many_inputs": lambda: part("input", many),
            "serial_input": lambda: part("serial", many),
            "restart": run.restart,
            "checkpoint": lambda: part("checkpoint"),
            "fine_tuning": resnet50.fine_tuning,
            "scores": resnet50.scoring,
            "frozen": resnet50.frozen,
            "one_picture": resnet50.one_picture,
            "dinov2_fine_tuning": dinov2.fine_tuning,
            "dinov2_scores": dinov2.scoring,
            "dinov2_int8": lambda: dinov2.scoring(["int8"]),
        }
        for name in options.only:
            report(name, [work[name]() for _ in range(options.rounds)])


if __name__ == "__main__":
    main()
