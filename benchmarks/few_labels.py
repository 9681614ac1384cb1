"""The test mAP of `fit` against the number of labelled pictures, as a table and a plot.

Usage: python benchmarks/few_labels.py TRAIN.csv TEST.csv DICTIONARY WORK [COUNT...]
Each list has a heading, and its pictures' paths are relative to it. Each fit starts with no cached features.
A count that WORK already has is not run again.
"""

import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path

from matplotlib.figure import Figure


def run(cache: Path, *arguments: str) -> None:
    subprocess.run(
        [sys.executable, "-m", "resnet", *arguments], check=True, env=os.environ | {"RESNET_CACHE_DIR": str(cache)}
    )


def measure(train: Path, test: Path, dictionary: Path, folder: Path, count: int) -> dict[str, float]:
    heading, *rows = train.read_text().splitlines(keepends=True)
    random.Random(0).shuffle(rows)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "labels.csv").write_text(heading + "".join(rows[:count]))
    labels = [f"--list={folder}/labels.csv", f"--images={train.parent}"] if count else []
    model, names, began = f"--model_dir={folder}/run", f"--dictionary={dictionary}", time.monotonic()
    run(folder / "cache", "fit", model, names, *labels)
    minutes, records, cache = (time.monotonic() - began) / 60, folder.parent / "test", folder.parent / "cache"
    if not records.exists():
        run(cache, "data", "build", f"--list={test}", names, f"--output={records}")
    run(cache, "evaluate", model, f"--data_dir={records}", f"--output={folder}/test")
    metrics = json.loads((folder / "test/metrics.json").read_text())
    return {"pictures": min(count, len(rows)), "mAP": 100 * metrics["mAP"], "minutes": minutes}


def plot(results: list[dict[str, float]], path: Path) -> None:
    figure = Figure(figsize=(5.5, 3.2), layout="constrained")
    axes, counts = figure.subplots(), [each["pictures"] for each in results]
    axes.plot(counts, [each["mAP"] for each in results], marker="o")
    for each in results:
        point = each["pictures"], each["mAP"]
        axes.annotate(f"{each['mAP']:.1f}", point, (0, 7), textcoords="offset points", ha="center")
    axes.set_xscale("symlog", linthresh=100, linscale=0.6)
    axes.set_xticks(counts, [f"{count:,}" for count in counts])
    axes.set(xlabel="Labelled pictures", ylabel="Test mAP (%)")
    axes.margins(y=0.15)
    figure.savefig(path, dpi=130)


def main(train: str, test: str, dictionary: str, work: str, *counts: str) -> None:
    results = []
    for count in map(int, counts or ("0", "100", "600", "4500")):
        if not (kept := Path(work, f"{count}.json")).exists():
            result = measure(Path(train), Path(test), Path(dictionary), Path(work, str(count)), count)
            kept.write_text(json.dumps(result))
        results.append(json.loads(kept.read_text()))
    print("| Labelled pictures | Test mAP | Minutes |", "|---|---|---|", sep="\n")
    for each in results:
        print(f"| {each['pictures']:,} | {each['mAP']:.1f} | {each['minutes']:.1f} |")
    plot(results, Path(work, "labels.png"))


if __name__ == "__main__":
    main(*sys.argv[1:])
