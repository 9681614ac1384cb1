"""Time and peak memory of `fit`, `evaluate` and `predict` on tiny pictures of ML-Images' 11,166 classes.

Usage: python benchmarks/many_classes.py [PICTURES [CLASSES [FLAGS OF FIT...]]]
Each line of a command's log is shown with the seconds so far, and the peak memory since the line before.
"""

import resource
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

SIDE, CELLS, LABELS_PER_PICTURE, PREDICTED = 32, 4, 3, 1000


def draw(folder: Path, pictures: int, classes: int) -> None:
    """Each class is a pattern of coloured cells, and a picture is the mean of its classes' patterns."""
    random = np.random.default_rng(0)
    patterns = random.integers(0, 256, (classes, CELLS, CELLS, 3))
    shares = 1 / (np.arange(classes) + 10)  # a long tail, as in ML-Images
    drawn = random.choice(classes, (pictures, LABELS_PER_PICTURE - 1), p=shares / shares.sum())
    lines = []
    for number, others in enumerate(drawn):
        own = sorted({number % classes, *others})
        pixels = patterns[own].mean(axis=0).repeat(SIDE // CELLS, 0).repeat(SIDE // CELLS, 1)
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number}.png")
        lines.append(f"{number}.png,{' '.join(f'c{each}' for each in own)}\n")
    (folder / "labels.csv").write_text("image,tags\n" + "".join(lines))


def resident_gigabytes(job: psutil.Process) -> float:
    try:
        return sum(each.memory_info().rss for each in (job, *job.children(recursive=True))) / 1e9
    except psutil.Error:  # one of them has just ended
        return 0


def measure(*arguments: str) -> str:
    """Run a command, and return its row of the table. Memory is summed over its processes every 10 ms."""
    began, samples, shown = time.monotonic(), [0.0], 0
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    job = psutil.Popen(
        [sys.executable, "-m", "resnet", *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    )

    def watch() -> None:
        while job.returncode is None:
            samples.append(resident_gigabytes(job))
            time.sleep(0.01)

    threading.Thread(target=watch, daemon=True).start()
    for line in job.stderr:
        peak, shown = max(samples[shown:]), len(samples) - 1
        print(f"{time.monotonic() - began:5.0f} s {peak:5.2f} GB  {line.rstrip()[:140]}", flush=True)
    if job.wait():
        sys.exit(f"{arguments[0]} failed")
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu_seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return f"| `{arguments[0]}` | {time.monotonic() - began:.0f} | {cpu_seconds:.0f} | {max(samples):.2f} GB |"


def main(pictures: str = "20000", classes: str = "11166", *flags: str) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, model = Path(name), f"--model_dir={name}/run"
        draw(folder, int(pictures), int(classes))
        some = [f"{folder}/{number}.png" for number in range(min(PREDICTED, int(pictures)))]
        rows = [
            measure("fit", model, f"--list={folder}/labels.csv", *flags),
            measure("evaluate", model),
            measure("predict", model, f"--output={folder}/scores.jsonl", *some),
        ]
    print("| Command | Seconds | CPU seconds | Peak memory |", "|---|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
