"""Speed and memory of `resnet data build`.

    python benchmarks/data_build.py speed [--images=DIR]     beside decoding the same photographs alone
    python benchmarks/data_build.py memory [--lines=N]       a whole build of N / 10 and of N lines
    python benchmarks/data_build.py memory --plan_only       only the stage whose memory grows with the list
    python benchmarks/data_build.py copies                   with a drawn split and planted copies

The photographs default to $RESNET_TEST_DATA/voc-coco-fullsize.
"""

import argparse
import collections
import functools
import multiprocessing
import os
import random
import re
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from resnet.comm.pool import own_cores
from resnet.comm.world import World
from resnet.prepare import BuildSettings, build
from resnet.prepare.plan import make_plan

CLASSES = 11166
LABELS_PER_IMAGE = 9  # ML-Images has 8 on average


def write_list(path: Path, images: list[str], lines: int) -> None:
    draw = random.Random(0)
    labels = ["\t".join(f"{n}:1" for n in draw.sample(range(CLASSES), LABELS_PER_IMAGE)) for _ in range(997)]
    with path.open("w") as file:
        file.writelines(f"{images[line % len(images)]}\t{labels[line % 997]}\n" for line in range(lines))


def timed(action: Callable[[], object]) -> tuple[float, float]:
    """Seconds on the clock, and of CPU time in this process and its workers."""
    before = os.times()
    started = time.perf_counter()
    action()
    return time.perf_counter() - started, sum(os.times()[:4]) - sum(before[:4])


def decode(path: Path) -> None:
    with Image.open(path) as image:
        image.load()


def speed(folder: Path, scratch: Path, count: int, rounds: int) -> None:
    photographs = sorted(folder.absolute().rglob("*.jpg"))
    if not photographs:
        raise SystemExit(f"no .jpg files in {folder}; give --images, or set RESNET_TEST_DATA")
    write_list(scratch / "list.txt", list(map(str, photographs)), count)
    labels = str(scratch / "list.txt")
    settings = BuildSettings(list=labels, class_num=CLASSES, output=str(scratch / "out"), keep_repeats=True)
    cores = own_cores(World())

    def decode_all() -> None:
        with ThreadPoolExecutor(cores) as pool:
            list(pool.map(decode, (photographs[n % len(photographs)] for n in range(count))))

    decoding, building = [], []
    for _ in range(rounds):
        decoding.append(timed(decode_all))
        building.append(timed(lambda: build(settings)))
        shutil.rmtree(settings.output)
    print(f"{count} images on {cores} cores, median of {rounds} rounds")
    for column, clock in enumerate(("second", "CPU second")):
        alone, built = ([count / times[column] for times in runs] for runs in (decoding, building))
        ratios = [b / a for a, b in zip(alone, built, strict=True)]
        print(
            f"images per {clock}: decoding alone {statistics.median(alone):.0f}, build {statistics.median(built):.0f}; "
            f"ratio {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}), target 0.70"
        )


def peak_of_build(settings: BuildSettings, plan_only: bool) -> tuple[float, float]:
    Path(settings.output).mkdir()
    _, cpu = timed(lambda: make_plan(settings, Path(settings.output)) if plan_only else build(settings))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, cpu


def memory(scratch: Path, most_lines: int, plan_only: bool) -> None:
    names = [f"{number:011}_f7152f6e1c_o.jpg" for number in range(1000)]
    for name in names:
        Image.new("L", (8, 8)).save(scratch / name, optimize=True)
    for lines in (most_lines // 10, most_lines):
        write_list(scratch / "list.txt", names, lines)
        output = str(scratch / f"out-{lines}")
        labels = str(scratch / "list.txt")
        settings = BuildSettings(list=labels, class_num=CLASSES, output=output, workers=1, keep_repeats=True)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            peak, cpu = fresh.submit(peak_of_build, settings, plan_only).result()
        shutil.rmtree(output)
        print(f"{lines:12,} lines: peak {peak:.0f} MB, {cpu:.0f} CPU seconds", flush=True)


def draw_picture(folder: Path, side: int, number: int) -> None:
    """Every hundredth picture is a mirrored, smaller copy of the one before."""
    is_copy = number % 100 == 99
    generator = np.random.default_rng(number - is_copy)
    layers = (cv2.resize(generator.random((n, n, 3), np.float32), (side, side * 3 // 4)) for n in (4, 12, side // 3))
    pixels = (np.sum(list(layers), axis=0) * 85).astype(np.uint8)
    pixels = cv2.resize(pixels[:, ::-1], None, fx=0.75, fy=0.75, interpolation=cv2.INTER_AREA) if is_copy else pixels
    cv2.imwrite(str(folder / f"{number}.jpg"), pixels, [cv2.IMWRITE_JPEG_QUALITY, 90])


def copies(scratch: Path, count: int, side: int, rounds: int) -> None:
    with ProcessPoolExecutor(own_cores(World())) as pool:
        collections.deque(pool.map(functools.partial(draw_picture, scratch, side), range(count), chunksize=500), 0)
    write_list(scratch / "list.txt", [f"{number}.jpg" for number in range(count)], count)
    flags = [f"--list={scratch}/list.txt", f"--output={scratch}/out", f"--class_num={CLASSES}", "--val_fraction=0.1"]
    results, tree = [], Path(__file__).parents[1]
    for _ in range(rounds):
        os.sync()
        command, started = [sys.executable, "-m", "resnet", "data", "build", *flags], time.perf_counter()
        with subprocess.Popen(command, cwd=tree, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as run:
            output, usage = "".join(run.stdout or ()), os.wait4(run.pid, 0)[2]
        results.append((time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024))
        shutil.rmtree(scratch / "out")
    print(*re.findall(r"\d+ images are copies", output), f"of {count:,} at {side} px; {count // 100} were planted")
    print("{:.1f} seconds, {:.1f} CPU seconds, {:.0f} MB".format(*np.median(results, axis=0)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("speed", "memory", "copies"))
    parser.add_argument("--images", type=Path, default=Path(os.getenv("RESNET_TEST_DATA", ""), "voc-coco-fullsize"))
    parser.add_argument("--count", type=int, default=3000)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--lines", type=int, default=17_600_000)
    parser.add_argument("--plan_only", action="store_true")
    parser.add_argument("--side", type=int, default=500)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if options.what == "speed":
            speed(options.images, Path(scratch), options.count, options.rounds)
        elif options.what == "copies":
            copies(Path(scratch), options.count, options.side, options.rounds)
        else:
            memory(Path(scratch), options.lines, options.plan_only)


if __name__ == "__main__":
    main()
