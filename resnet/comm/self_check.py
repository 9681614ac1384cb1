"""Try a tiny step on the device and on the CPU, once for each kind of card and set of libraries.

Each runs in a process of its own: a fault may be a crash, and XLA's settings cannot change once it has started.
"""

import contextlib
import dataclasses
import hashlib
import json
import logging
import os
import re
import secrets
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np

from resnet.comm import cuda, xla_settings
from resnet.comm.devices import AMPERE, Gpu
from resnet.comm.world import BadNodes, SharedError, World
from resnet.config.execution import PLAIN, FastPaths
from resnet.config.train import TrainConfig
from resnet.files import cache_folder, write_atomically

log = logging.getLogger(__name__)
Numbers = Mapping[str, np.ndarray]  # The keys are the names that a message gives them.
EXIT_UNAVAILABLE = 69  # The trial could not have the card, which says nothing about its numbers.
# What rounding may do to the loss, to the direction of a tensor's gradient, and to its length. These are over five
# times the most that 20 seeds gave on a CPU. TF32 rounds as float16 does.
_TOLERANCES = {"bfloat16": (0.02, 0.5, 0.15), "float16": (0.005, 0.2, 0.05), "float32": (0.005, 0.2, 0.05)}
_STOPPED_FROM_OUTSIDE = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGKILL)
_PATIENCE_SECONDS = 240
_NAMES = {"xla": "XLA", "cuda_graphs": "CUDA graphs", "fused_attention": "fused attention", "tf32": "TF32"}


@dataclass(frozen=True)
class Trial:
    """These flags of a run decide what its device computes."""

    precision: str
    xla: bool | None = None
    deterministic: bool = False
    data_format: str = "NHWC"

    @classmethod
    def of(cls, config: TrainConfig) -> Self:
        by_variable = os.environ.get("TF_DETERMINISTIC_OPS", "").lower() in ("1", "true")
        xla = False if config.sync_bn else config.xla
        return cls(
            config.precision,
            xla,
            config.deterministic or by_variable,
            "NHWC" if xla is not False else config.data_format,
        )


@dataclass(frozen=True)
class _Verdict:
    paths: FastPaths | None  # It is None if even the plain step is wrong.
    fault: str = ""  # The first attempt had this fault.
    secret: str = field(default_factory=secrets.token_hex)  # A later run knows it only if the verdict is kept.


class _Unavailable(Exception):
    pass


def possible_paths(gpu: Gpu | None) -> FastPaths:
    is_recent = gpu is not None and gpu.architecture >= AMPERE
    return FastPaths(cuda_graphs=is_recent, fused_attention=is_recent, tf32=is_recent)


def sound_paths(world: World, gpu: Gpu | None, trial: Trial) -> tuple[FastPaths, str]:
    """Every rank must call this. It returns the fast paths that all can take, and this rank's `Runtime.cache_key`."""
    if not (gpu or trial.xla):
        return PLAIN, ""
    wanted = possible_paths(gpu).usable(trial.xla is not False, trial.deterministic)
    wanted = replace(wanted, fused_attention=wanted.fused_attention and trial.precision != "float32")
    keys = world.allgather(_key(gpu, trial, wanted))
    is_first = keys.index(keys[world.rank]) == world.rank
    verdicts = world.allgather(_verdict(keys[world.rank], gpu, world.local_rank, trial, wanted) if is_first else None)
    of_rank: list[_Verdict] = [verdicts[keys.index(key)] for key in keys]  # type: ignore[misc]
    if failed := [rank for rank, verdict in enumerate(of_rank) if verdict.paths is None]:
        message = (
            f"the device of {world.describe(failed[0])} fails the self-check even with plain ops: "
            f"{of_rank[failed[0]].fault}; try another node, or run scripts/setup.sh again with no CUDA module loaded"
        )
        hosts = list(dict.fromkeys(world.hosts[rank] for rank in failed))
        raise SharedError(message) if len(hosts) == len(set(world.hosts)) else BadNodes(message, hosts)
    paths = FastPaths(*(all(getattr(verdict.paths, name) for verdict in of_rank) for name in _NAMES))
    return paths, f"{of_rank[world.rank].secret} {keys[world.rank]} {paths}"


def _key(gpu: Gpu | None, trial: Trial, wanted: FastPaths) -> str:
    """Return everything that the verdict and the compiled programs depend on."""
    if gpu:
        driver = cuda.query_driver()
        files = [*cuda.files_with_gpu_code().values(), *(each.path for each in cuda.load())]
        sizes = [(path.name, path.stat().st_size) for path in files if path and path.exists()]
        device = [gpu.model, driver and driver.cuda_version, sizes]
    else:
        device = re.findall(r"^(?:flags|Features).*", Path("/proc/cpuinfo").read_text(), re.MULTILINE)[:1]
    package = Path(__file__).parent.parent
    code = [path.read_bytes() for folder in ("model", "training") for path in sorted((package / folder).rglob("*.py"))]
    facts = device, sys.modules["tensorflow"].__version__, xla_settings.OWN_FLAGS, trial, wanted, code
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]


def _verdict(key: str, gpu: Gpu | None, local_rank: int, trial: Trial, wanted: FastPaths) -> _Verdict:
    name, path = gpu.model if gpu else "CPU", None
    try:
        path = cache_folder() / "self-checks" / f"{key}.json"
        saved = json.loads(path.read_text())
        verdict = _Verdict(**saved | {"paths": FastPaths(**saved["paths"])})
    except (OSError, RuntimeError, ValueError, TypeError, KeyError):
        log.info("Checking a tiny step on the %s against plain ops on the CPU, once for these libraries", name)
        try:
            verdict = _try_in_turn("gpu" if gpu else "cpu", local_rank, trial, wanted)
        except _Unavailable as why:
            log.warning("WARNING: the self-check could not run (%s), so this run takes no new fast path", why)
            return _Verdict(replace(wanted, cuda_graphs=False, fused_attention=False))
        if verdict.paths and path:
            with contextlib.suppress(OSError):  # Then the next run checks again.
                path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
                write_atomically(path, json.dumps(dataclasses.asdict(verdict)))
    if verdict.paths and verdict.paths != wanted:
        dropped = " and ".join(_NAMES[each] for each in _NAMES if getattr(wanted, each) > getattr(verdict.paths, each))
        again = f"; to check again, delete {path}" if path and os.access(path, os.F_OK) else ""
        log.warning(
            "WARNING: going without %s, since the %s failed the self-check: %s%s", dropped, name, verdict.fault, again
        )
    return verdict


def _try_in_turn(device: str, local_rank: int, trial: Trial, wanted: FastPaths) -> _Verdict:
    """Go from the fastest way to the plain one, until one passes."""
    without_graphs = replace(wanted, cuda_graphs=False)
    ways = [way for each in (wanted, without_graphs) for way in (each, replace(each, fused_attention=False))]
    faults: list[str] = []
    expected: Numbers | str | None = None
    with _start_trial("cpu", 0, Trial("float32"), PLAIN) as reference:
        for paths in dict.fromkeys([*ways, replace(PLAIN, tf32=wanted.tf32), PLAIN]):
            with _start_trial(device, local_rank, trial, paths) as attempt:
                found = attempt()
            if isinstance(expected := expected or reference(), str):
                raise _Unavailable(expected)
            if not (fault := found if isinstance(found, str) else difference(found, expected, trial.precision)):
                return _Verdict(paths, faults[0] if faults else "")
            faults.append(fault)
    return _Verdict(None, faults[-1])


@contextlib.contextmanager
def _start_trial(device: str, local_rank: int, trial: Trial, paths: FastPaths) -> Iterator[Callable[[], Numbers | str]]:
    """Yield a function that waits for the trial's numbers, or for why it gave none."""
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w+", errors="replace") as output:
        request = json.dumps([device, local_rank, dataclasses.asdict(trial), dataclasses.asdict(paths)])
        command = [sys.executable, "-P", "-m", "resnet.training.trial", request, f"{folder}/numbers.npz"]
        variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "XLA_FLAGS": xla_settings.OWN_FLAGS}
        process = subprocess.Popen(command, env=variables, stdin=subprocess.DEVNULL, stdout=output, stderr=output)

        def result() -> Numbers | str:
            try:
                status = process.wait(_PATIENCE_SECONDS)
            except subprocess.TimeoutExpired:
                return f"it did not end in {_PATIENCE_SECONDS} s"
            if status == 0:
                with np.load(command[-1]) as saved:
                    return dict(saved)
            output.seek(0)
            why = output.read().strip().rpartition("\n")[2][:300] or f"it ended with status {status}"
            if status == EXIT_UNAVAILABLE or -status in _STOPPED_FROM_OUTSIDE:
                raise _Unavailable(why)
            return why

        try:
            yield result
        finally:
            process.kill()
            process.wait()


def errors(found: np.ndarray, expected: np.ndarray) -> tuple[float, float]:
    """Return how far `found` is from `expected`, and how much longer or shorter it is along it, both as shares."""
    square = np.vdot(expected, expected)
    return float(np.linalg.norm(found - expected) / np.sqrt(square)), float(abs(np.vdot(found, expected) / square - 1))


def difference(found: Numbers, expected: Numbers, precision: str) -> str | None:
    """Return the first thing that rounding cannot explain."""
    of_loss, of_direction, of_length = _TOLERANCES[precision]
    for name in expected:
        apart, along = errors(found[name], expected[name])
        if not (apart <= (of_loss if name == "the loss" else of_direction) and along <= of_length):
            return f"{name} differs from the CPU's by {apart:.1%}"
    return None
