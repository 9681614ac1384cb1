"""Find out whether the scheduler gave this job GPUs, and which of a node's GPUs a rank may use."""

import itertools
import os
import re
import subprocess
from collections.abc import Mapping, MutableMapping
from pathlib import Path

from resnet.errors import UserError

# The job script's list of each host's GPUs, as "node1=0,1 node2=3". Grid Engine and Torque tell only the first host.
GRANT_VARIABLE = "RESNET_GPUS"
# These hold counts, such as "2" or "a100:2,v100:1".
_SLURM_COUNTS = (
    "SLURM_GPUS_ON_NODE",
    "SLURM_GPUS",
    "SLURM_GPUS_PER_NODE",
    "SLURM_GPUS_PER_SOCKET",
    "SLURM_GPUS_PER_TASK",
)
# These hold indices, so "0" is one GPU.
_SLURM_INDICES = ("SLURM_STEP_GPUS", "SLURM_JOB_GPUS")
# Each Grid Engine site names the resource itself; these are the usual names.
GRID_ENGINE_RESOURCE = r"(?i:n?gpus?|gpu_card|cuda|nvidia_gpus)"
_UUID = r"(?:GPU|MIG|MIG-GPU)-[0-9a-f]{8}[-/0-9a-f]*"
_NVIDIA_SMI_SECONDS = 60


def gpu_allocation(environment: Mapping[str, str] = os.environ) -> str | None:
    """Return the variable that shows GPUs to be allocated, as NAME=value, or None."""
    names = _slurm(environment) + _pbs(environment) + _grid_engine(environment)
    names += [GRANT_VARIABLE] if environment.get(GRANT_VARIABLE) else []
    return f"{names[0]}={environment[names[0]]}" if names else None


def select_gpus(host: str, local_rank: int, environment: MutableMapping[str, str] = os.environ) -> None:
    """Set CUDA_VISIBLE_DEVICES where CUDA would show the wrong GPUs. Call it before the driver starts."""
    try:
        command = ["nvidia-smi", "-L"]
        listing = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_NVIDIA_SMI_SECONDS)
        gpus = usable_gpus(environment, host, os.fsdecode(listing.stdout))
    except (OSError, subprocess.TimeoutExpired):
        gpus = usable_gpus(environment, host, "")
    if len(gpus) > 1 and any(gpu.startswith("MIG-") for gpu in gpus):
        # CUDA shows a process only the first of several MIG slices, and NCCL takes a card's slices for one GPU.
        environment["CUDA_VISIBLE_DEVICES"] = gpus[local_rank % len(gpus)]
        environment.setdefault("NCCL_MULTI_RANK_GPU_ENABLE", "1")
    elif _granted(environment, host):
        environment.setdefault("CUDA_VISIBLE_DEVICES", ",".join(gpus))


def usable_gpus(environment: Mapping[str, str], host: str, listing: str) -> list[str]:
    """Return the cards and MIG slices that this process may use. `listing` is the output of `nvidia-smi -L`, if any."""
    each_card = (re.findall(rf"UUID: ({_UUID})", text) for text in re.split(r"\n(?=GPU)", listing))
    cards = {uuids[0]: uuids[1:] or uuids for uuids in each_card if uuids}  # A card's slices stand in for it.
    listed = list(itertools.chain(*cards.values()))
    if (visible := environment.get("CUDA_VISIBLE_DEVICES")) is not None:
        # Like CUDA, stop at the first entry that names no GPU.
        names = list(itertools.takewhile(re.compile(r"[0-9]+$|GPU-|MIG-").match, visible.replace(" ", "").split(",")))
    else:
        granted = _granted(environment, host)
        # A control group hides other jobs' cards and numbers ours from 0, so the scheduler's numbers do not apply.
        if not granted or len(granted) >= len(listed) > 0:
            return listed
        names = [_index_or_uuid(name, len(cards), host) for name in granted]
    if not cards:
        return names
    by_name = cards | {str(index): gpus for index, gpus in enumerate(cards.values())}
    return [gpu for name in names for gpu in by_name.get(name, [] if name.isdecimal() else [name])]


def grid_engine_gpus(environment: Mapping[str, str]) -> list[str]:
    """Return the names that a resource map granted. A plain consumable has a count instead, such as "2.000000"."""
    names = (name for variable in _grid_engine(environment) for name in environment[variable].split())
    return [name for name in dict.fromkeys(names) if not re.fullmatch(r"[0-9]+\.[0-9]+", name)]


def short_name(host: str) -> str:
    """A scheduler's commands and files differ in whether they give the domain."""
    return host.partition(".")[0].lower()


def _granted(environment: Mapping[str, str], host: str) -> list[str]:
    found = re.search(rf"(?:^| ){re.escape(short_name(host))}=(\S+)", environment.get(GRANT_VARIABLE, ""))
    return found[1].split(",") if found else grid_engine_gpus(environment)


def _index_or_uuid(name: str, cards: int, host: str) -> str:
    """Sites call a card "1", "gpu1" or by its UUID."""
    if re.fullmatch(_UUID, name):
        return name
    number = re.fullmatch(r"\D*([0-9]+)", name)
    if not number or int(number[1]) >= cards > 0:
        raise UserError(
            f"the scheduler granted the GPU {name!r} on {host}, which is no number or UUID that nvidia-smi -L lists; "
            "set CUDA_VISIBLE_DEVICES to the card that it means"
        )
    return str(int(number[1]))


def _slurm(environment: Mapping[str, str]) -> list[str]:
    counts = [name for name in _SLURM_COUNTS if re.search(r"(^|[:,])0*[1-9]\d*(,|$)", environment.get(name, ""))]
    return counts + [name for name in _SLURM_INDICES if environment.get(name, "")[:1].isdecimal()]


def _pbs(environment: Mapping[str, str]) -> list[str]:
    if "PBS_JOBID" not in environment:
        return []
    # The cgroups hook of OpenPBS and PBS Pro lists the job's GPUs here, by index or UUID.
    if re.match(r"\d|GPU-|MIG-", environment.get("CUDA_VISIBLE_DEVICES", "")):
        return ["CUDA_VISIBLE_DEVICES"]
    try:  # Torque writes a line for each GPU, on the job's first node only.
        return ["PBS_GPUFILE"] if Path(environment["PBS_GPUFILE"]).read_bytes().strip() else []
    except (KeyError, OSError):
        return []


def _grid_engine(environment: Mapping[str, str]) -> list[str]:
    # A resource map's "0" names a GPU, but a plain consumable's "0.000000" counts none.
    granted = (name for name, value in environment.items() if not re.fullmatch(r"\s*|0\.0+", value))
    return sorted(name for name in granted if re.fullmatch(f"SGE_HGR_{GRID_ENGINE_RESOURCE}", name))
