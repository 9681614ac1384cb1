"""What it costs a rank to open a large data set, at two sizes ten times apart, and memory over 20 epochs.

    python benchmarks/startup.py [--records=17600000] [--shards=10000] [--ranks=1]

The records are tiny and the shards are hard links to one file. The cost of opening follows the number of records,
not their size; but this file is in the page cache, so a first scan on a cold file system takes longer.
"""

import argparse
import io
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from resnet.comm import world as worlds
from resnet.config.records import RecordSettings
from resnet.records import Record, framing, open_splits
from resnet.records.manifest import Manifest, Shard, write_index
from resnet.records.schema import Layout, write_record

CLASSES = 11166


def make_shards(folder: Path, shards: int, per_shard: int) -> list[Path]:
    picture = io.BytesIO()
    Image.new("RGB", (16, 16)).save(picture, "JPEG")
    records = (Record(picture.getvalue(), np.array([n % CLASSES]), np.ones(1), str(n)) for n in range(per_shard))
    paths = [folder / f"{number}.tfrecords" for number in range(shards)]
    folder.mkdir()
    paths[0].write_bytes(b"".join(framing.frame(write_record(r, (16, 16), CLASSES, Layout.SPARSE)) for r in records))
    for path in paths[1:]:
        path.hardlink_to(paths[0])
    return paths


def add_manifest(paths: list[Path]) -> None:
    lengths, digest = framing.scan(paths[0])
    shards = [Shard(path.name, len(lengths), path.stat().st_size, f"{digest:016x}") for path in paths]
    index = write_index(paths[0].parent, [lengths] * len(paths))
    Manifest(CLASSES, None, False, [0] * CLASSES, shards, index, "benchmark").write(paths[0].parent)


def open_and_report(folder: str) -> None:
    world = worlds.join()
    wall, cpu = time.perf_counter(), time.process_time()
    dataset, _ = open_splits(folder, RecordSettings(), world)
    dataset.read(len(dataset) - 1)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    costs = world.allgather([time.perf_counter() - wall, time.process_time() - cpu, peak])
    if world.is_root:
        print(json.dumps(np.max(costs, axis=0).tolist()))
    worlds.leave()


def measure(folder: Path, ranks: int) -> list[float]:
    launcher = ["mpiexec", "-n", str(ranks)] if ranks > 1 else []
    command = [*launcher, sys.executable, __file__, f"--open={folder}"]
    return list(json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout))


def memory_by_epoch(folder: Path) -> list[float]:
    """Resident megabytes after each of 20 epochs of the real input pipeline."""
    from resnet.comm.runtime import start_tensorflow

    start_tensorflow()
    from resnet.config.inputs import AugmentSettings, InputConfig
    from resnet.inputs.pipeline import Sampler, create_loader

    make_shards(folder, 8, 64)
    dataset, _ = open_splits(folder, RecordSettings(), worlds.World())
    batches = create_loader(dataset, InputConfig.of(AugmentSettings(image_size=32), seed=0, threads=1), Sampler(0, 32))
    sizes = []
    for _ in range(20):
        for _ in range(len(dataset) // 32):
            next(batches)
        sizes.append(psutil.Process().memory_info().rss / 2**20)
    batches.close()
    return sizes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--records", type=int, default=17_600_000)
    parser.add_argument("--shards", type=int, default=10_000)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--open", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.open:
        return open_and_report(options.open)
    per_shard = options.records // options.shards
    print(f"{'records':>12} {'shards':>7} {'index from':>11} {'seconds':>8} {'CPU s':>7} {'peak MB':>8}   (worst rank)")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["RESNET_CACHE_DIR"] = scratch
        for shards in (max(1, options.shards // 10), options.shards):
            paths = make_shards(Path(scratch, f"shards-{shards}"), shards, per_shard)
            for origin in ("scan", "cache", "manifest"):
                if origin == "manifest":
                    add_manifest(paths)
                wall, cpu, peak = measure(paths[0].parent, options.ranks)
                print(
                    f"{shards * per_shard:12,} {shards:7,} {origin:>11} {wall:8.2f} {cpu:7.2f} {peak:8.0f}", flush=True
                )
        sizes = memory_by_epoch(Path(scratch, "epochs"))
    print("MB after epochs 2, 10 and 20 of the input pipeline:", *(f"{sizes[epoch - 1]:.0f}" for epoch in (2, 10, 20)))


if __name__ == "__main__":
    main()
