"""How rank 0's memory and CPU time change between 2 and 8 ranks."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil

from resnet.comm import launcher
from resnet.prepare.synthetic import make_dataset

SMALL = ("--resnet_size=18", "--width=8", "--image_size=32", "--batch_size=4", "--max_iter=20", "--snapshot=10")


def start(ranks: int, *flags: str) -> subprocess.Popen[bytes]:
    command = [*launcher.local_command(ranks), sys.executable, "-m", "resnet", "train", *flags]
    return subprocess.Popen(command, env=launcher.local_environment(), stderr=subprocess.DEVNULL)


def cost_of_ranks(data: Path, model: Path, ranks: int) -> None:
    job = start(ranks, f"--data_dir={data}", f"--model_dir={model}", *SMALL)
    seen: dict[int, tuple[float, float]] = {}
    while job.poll() is None:
        try:
            for child in psutil.Process(job.pid).children(recursive=True):
                if rank := child.environ().get("OMPI_COMM_WORLD_RANK"):
                    megabytes = max(child.memory_info().rss / 1e6, seen.get(int(rank), (0, 0))[0])
                    seen[int(rank)] = (megabytes, child.cpu_times().user)
            job.wait(0.5)
        except (psutil.Error, subprocess.TimeoutExpired):
            continue
    if job.returncode:
        sys.exit(f"the run of {ranks} ranks failed")
    others = tuple(np.median([seen[rank] for rank in range(1, ranks)], axis=0))
    for who, (megabytes, seconds) in {"rank 0": seen[0], "the others' median": others}.items():
        print(f"{ranks} ranks, {who}: {megabytes:.0f} MB, {seconds:.1f} CPU seconds")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        data = make_dataset(work / "data")
        for ranks in (2, 8):
            cost_of_ranks(data, work / f"{ranks}-ranks", ranks)


if __name__ == "__main__":
    main()
