"""Count what each job's update does on an H100, with no GPU: TensorFlow compiles and runs it on the tests' null GPU.

It needs `scripts/setup.sh --test`. docs/gpu.md has the method.
"""

import argparse
import json
import math
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from gpu_jobs import JOBS, resolved, updates

sys.path.append(str(Path(__file__).parent.parent))
from tests.gpu import null_gpu

HOST_MS = "Host's ms"
_UPDATES = 200
_NO_KERNEL = ("parameter", "constant", "bitcast", "get-tuple-element", "tuple")
_INSTRUCTION = re.compile(r"%(?P<name>\S+) = (?P<shapes>.*?) (?P<op>[a-z-]+)\((?P<operands>.*?)\)")
_WORKSPACE = re.compile(r"[us]8\[\d+\]\{0\}\)")
_MOST_READ_FOR_A_WRITTEN_BYTE = 16


def bytes_moved(program: str) -> int:
    """Each kernel's operands and results. An elementwise one that writes far less than an operand reads a slice."""
    sizes, total = {}, 0
    for each in _INSTRUCTION.finditer(program[program.index("\nENTRY") :]):
        arrays = re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", _WORKSPACE.sub("", each["shapes"]))
        written = sum(int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", sides))) for bits, sides in arrays)
        sizes[each["name"]] = written
        if each["op"] not in _NO_KERNEL:
            reads_all = each["op"] == "custom-call" or "reduce" in each["name"]
            read = [sizes[name] for name in set(re.findall(r"%([\w.-]+)", each["operands"]))]
            is_slice = [not reads_all and size > _MOST_READ_FOR_A_WRITTEN_BYTE * written for size in read]
            total += written + sum(written if part else size for size, part in zip(read, is_slice, strict=True))
    return total


def count(name: str, ranks: int, dumps: Path) -> dict[str, float]:
    from resnet.comm.runtime import start_for_training
    from resnet.comm.world import World

    run = resolved(JOBS[name], start_for_training(World(), "gpu"), ranks)
    from resnet.training.update.footprint import step_bytes

    take, counters = updates(run, ranks), null_gpu.counters()
    take(10)
    counters.kernels = counters.launches = 0
    began = time.process_time()
    take(_UPDATES)
    seconds = time.process_time() - began
    reports = (path.read_text() for path in dumps.glob("*memory-usage-report.txt"))
    return {
        "Kernels": counters.kernels / _UPDATES,
        "Calls that start them": counters.launches / _UPDATES,
        "GB moved": sum(bytes_moved(path.read_text()) for path in dumps.glob("*gpu_after_optimizations.txt")) / 1e9,
        HOST_MS: 1e3 * seconds / _UPDATES,
        "GB held": max(int(re.findall(r"Total bytes used: (\d+)", text)[0]) for text in reports) / 1e9,
        "Our estimate of that": step_bytes(run, run.batch.batch_size) / 1e9,
    }


def measure(name: str, ranks: int) -> dict[str, float]:
    """`count`, in a process that finds the null GPU."""
    with tempfile.TemporaryDirectory() as folder:
        flags = f"--xla_dump_to={folder}/dumps --xla_dump_hlo_as_text {os.environ.get('XLA_FLAGS', '')}"
        command = [sys.executable, __file__, f"--only={name}", f"--ranks={ranks}", f"--dumps={folder}/dumps"]
        return dict(json.loads(subprocess.check_output(command, env=os.environ | null_gpu.build(Path(folder), flags))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--ranks", type=int, default=1, help="count the step of one of so many ranks")
    parser.add_argument("--dumps", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.dumps:
        print(json.dumps(count(options.only[0], options.ranks, options.dumps)))
        return
    for number, name in enumerate(options.only):
        figures = measure(name, options.ranks)
        if number == 0:
            print(f"| Job | {' | '.join(figures)} |\n{'|---' * (len(figures) + 1)}|")
        cells = (f"{value:,.0f}" if value > 99 else f"{value:.1f}" for value in figures.values())
        print(f"| {JOBS[name].title} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
