"""Run a trainer as its own processes, and time it from outside by the lines that it prints."""

import ctypes.util
import itertools
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from resnet.comm import launcher

Figures = dict[str, dict[str, float]]  # by contender, then by unit
HERE = Path(__file__).parent
ONE_THREAD = {"OMP_NUM_THREADS": "1"}
_STEP_LINE = re.compile(r"step \d+/\d+ ")


@dataclass(frozen=True)
class Contenders:
    """Each method returns images a second over all its processes, seconds to the first step, and peak memory."""

    data: Path
    steps: int
    torch_python: str
    precisions: Sequence[str] = ("float32",)

    def ours(self, batch: int, ranks: int = 1, copies: int = 1, flags: Sequence[str] = ()) -> dict[str, float]:
        usual = (f"--data_dir={self.data}", f"--batch_size={batch}", f"--max_iter={self.steps}", "--log_interval=1")
        command = [*launcher.local_command(ranks), sys.executable, "-m", "resnet", "train", *usual, *flags]
        with tempfile.TemporaryDirectory() as folder:
            commands = [[*command, f"--model_dir={folder}/{copy}"] for copy in range(copies)]
            return time_together(commands, ONE_THREAD if ranks * copies > 1 else {}, batch * ranks)

    def ours_in_each(self, batch: int, flags: Sequence[str] = ()) -> Figures:
        return {each: self.ours(batch, flags=[*flags, f"--precision={each}"]) for each in self.precisions}

    def restart(self) -> Figures:
        """Under XLA, at a size whose arithmetic takes next to no time. An earlier run has passed the self-check."""
        with tempfile.TemporaryDirectory() as folder:

            def start(name: str, steps: int, *flags: str) -> dict[str, float]:
                usual = f"--data_dir={self.data}", "--xla", "--image_size=64", "--batch_size=4", "--log_interval=1"
                own = f"--model_dir={folder}/{name}", f"--max_iter={steps}", "--recompute_bn=0", *flags
                ends, _ = _watch([sys.executable, "-m", "resnet", "train", *usual, *own], {})
                line = json.loads(Path(folder, name, "metrics.jsonl").read_text().splitlines()[-2])
                return {"s of first step": 4 / line["images_per_second"], "s from start": ends[0]}

            start("small", 2, "--resnet_size=18", "--width=4")
            return {"ours": start("run", 2), "restarted": start("run", 4)}

    def keras(self, batch: int) -> dict[str, float]:
        return time_together([[sys.executable, str(HERE / "peer_keras.py"), str(batch), str(self.steps)]], {}, batch)

    def torch(self, batch: int, *flags: str, ranks: int = 1) -> dict[str, float]:
        settings = torch_settings("lo")
        command = [self.torch_python, str(HERE / "peer_torch.py"), f"--batch_size={batch}", f"--max_iter={self.steps}"]
        command += flags
        if ranks == 1:
            return time_together([command], settings, batch)
        with tempfile.TemporaryDirectory() as folder:
            commands = [[*command, "--ddp", str(rank), str(ranks), f"{folder}/meet"] for rank in range(ranks)]
            return time_together(commands, settings | ONE_THREAD, batch)


def in_each_mode(time_with: Callable[..., dict[str, float]], precisions: Sequence[str]) -> Figures:
    """`time_with` takes PyTorch's extra flags."""
    return {
        f"PyTorch {mode}, {precision}": time_with(f"--precision={precision}", *flags)
        for precision in precisions
        for mode, flags in (("eager", []), ("compiled", ["--compile"]))
    }


def best_against_best(ours: Mapping[str, dict[str, float]], peers: Figures) -> Figures:
    """`ours` is by precision."""

    def fastest(figures: Mapping[str, dict[str, float]]) -> dict[str, float]:
        return max(figures.values(), key=lambda each: each["images/s"])

    each = {f"ours, {precision}": figures for precision, figures in ours.items() if len(ours) > 1}
    return {"ours": fastest(ours), **each, **peers, **({"the fastest peer": fastest(peers)} if peers else {})}


def torch_settings(interface: str) -> dict[str, str]:
    allocator = ctypes.util.find_library("tcmalloc_minimal") or ctypes.util.find_library("tcmalloc")
    if not allocator:
        sys.exit("PyTorch is at its best with tcmalloc; install it (libtcmalloc-minimal4 on Debian)")
    return {"LD_PRELOAD": allocator, "PYTHONPATH": str(HERE.parent), "GLOO_SOCKET_IFNAME": interface}


def time_together(
    commands: Sequence[list[str]],
    settings: Mapping[str, str],
    images_per_step: int,
    average: Callable[[list[float]], float] = statistics.median,
) -> dict[str, float]:
    with ThreadPoolExecutor(len(commands)) as pool:
        runs = list(pool.map(lambda command: _watch(command, settings), commands))
    step_seconds = [average([b - a for a, b in itertools.pairwise(ends)]) for ends, _ in runs]
    return {
        "images/s": sum(images_per_step / seconds for seconds in step_seconds),
        "s to first step": max(ends[0] for ends, _ in runs),
        "GB": max(peak for _, peak in runs) / 1e9,
    }


def _watch(command: list[str], settings: Mapping[str, str]) -> tuple[list[float], int]:
    """When each step ended, and the peak resident bytes of the largest process."""
    began, ends, lines = time.perf_counter(), [], []
    environment = launcher.local_environment() | dict(settings)
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as job:
        for line in job.stdout or []:
            lines.append(line)
            if _STEP_LINE.search(line):
                ends.append(time.perf_counter() - began)
        _, status, usage = os.wait4(job.pid, 0)
    if status:
        sys.exit(f"{command} failed:\n{''.join(lines)}")
    return ends, usage.ru_maxrss * 1024
