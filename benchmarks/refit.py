"""The wall seconds of a first fit, and of later fits of the same pictures, each in a new model folder.

Usage: python benchmarks/refit.py LABELS.csv [FLAG...]
The list has a heading and two columns: a path relative to the list, and tags that spaces divide. The flags go to every
fit. The cache of features starts empty, and your own is not touched. Download the weights beforehand.
"""

import csv
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CORRECTIONS, FOLDS = 20, 5


def write_table(path: Path, rows: list[list[str]]) -> Path:
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return path


def measure(name: str, work: Path, flags: list[str]) -> None:
    command = [sys.executable, "-m", "resnet", "fit", *flags, f"--model_dir={work / name}"]
    environment, began = os.environ | {"RESNET_CACHE_DIR": str(work / "cache")}, time.monotonic()
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    seconds = time.monotonic() - began
    if done.returncode:
        sys.exit(done.stderr)
    counts = re.findall(r"Features of (\d+) records, of which (\d+) were cached", done.stderr)
    model = re.findall(r"^Model: (.*?) in float", done.stderr, re.MULTILINE)[-1]
    computed = sum(int(records) - int(cached) for records, cached in counts)
    print(f"| {name} | {seconds:.1f} | {computed} | {model} |", flush=True)


def main(labels: Path, flags: list[str]) -> None:
    with labels.open(newline="", encoding="utf-8-sig") as file:
        heading, *rows = csv.reader(file)
    print("| Fit | Seconds | Pictures computed | Model |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        work, flags = Path(scratch), [f"--images={labels.parent}", "--tag_separator=space", *flags]
        removed = [[image, tags.split()[0], "absent"] for image, tags in rows if tags.strip()][:CORRECTIONS]
        corrections = write_table(work / "corrections.csv", [["image", "class", "label"], *removed])
        fewer = [[image, " ".join(tags.split()[1:])] for image, tags in rows]
        other = write_table(work / "other.csv", [heading, *fewer])
        measure("first", work, [f"--list={labels}", *flags])
        measure("corrections", work, [f"--list={labels}", f"--corrections={corrections}", *flags])
        measure("another fold", work, [f"--list={labels}", f"--folds={FOLDS}", "--fold=1", *flags])
        measure("other labels", work, [f"--list={other}", *flags])


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    main(Path(sys.argv[1]).absolute(), sys.argv[2:])
