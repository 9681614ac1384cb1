"""Compare the ranks' devices: stop a job that lacks its GPUs, and describe one that has them."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from resnet.comm import gpu_faults
from resnet.comm.world import BadNodes, SharedError, World

_MOST_NAMED = 8

AMPERE = 80  # This is the architecture of the A100, the first card with bfloat16 and TF32.


@dataclass(frozen=True)
class Gpu:
    index: int  # It counts among those that this rank sees, so neighbours may all have 0.
    model: str
    identity: str | None = None  # This is its UUID or PCI address.
    architecture: int = 0  # It is 90 for sm_90, and 0 if the card is not NVIDIA's.

    def __str__(self) -> str:
        return f"GPU:{self.index} ({self.model})"


@dataclass(frozen=True)
class Device:
    """This is what one rank found."""

    host: str
    listed: tuple[Gpu, ...] = ()  # TensorFlow lists these.
    own: Gpu | None = None
    fault: str | None = None  # This says why the rank has no GPU or cannot use its own, and names the cure.
    has_driver: bool = False
    allocation: str | None = None  # This variable of the scheduler promises GPUs.

    @property
    def gpu(self) -> Gpu | None:
        """Return the GPU to compute on."""
        return None if self.fault else self.own


def require_gpus(world: World, devices: Sequence[Device], setting: str) -> None:
    """Every rank must call this. It raises on all if the job should train on GPUs and some rank cannot."""
    failed = [rank for rank, device in enumerate(devices) if not device.gpu]
    expectation = why_gpus_are_expected(devices, setting)
    if not failed or not expectation:
        return
    first = devices[failed[0]]
    ask = world.rank == failed[0] and not first.own
    reason = world.allgather(gpu_faults.tensorflows_reason() if ask else None)[failed[0]]
    cause = f"{first.fault}; or pass --device=cpu"
    if reason:
        cause = f'TensorFlow says "{reason}": {cause}'
    hosts = list(dict.fromkeys(devices[rank].host for rank in failed))
    if len(failed) == len(devices):
        raise SharedError(f"no rank can use a GPU, though {expectation}. On {first.host}, {cause}")
    message = f"{_ranks(failed)} on {_some(hosts)} cannot use a GPU, though {expectation}. On {first.host}, {cause}"
    if set(hosts) == {device.host for device in devices}:  # Other nodes would be no better.
        raise SharedError(message)
    raise BadNodes(message, hosts)


def why_gpus_are_expected(devices: Sequence[Device], setting: str) -> str | None:
    if setting != "auto":
        return "--device=gpu asks for one" if setting == "gpu" else None
    # Outside Slurm, only the ranks on the first node may have the scheduler's variables.
    if allocation := next((device.allocation for device in devices if device.allocation), None):
        return f"the scheduler gave the job GPUs ({allocation})"
    if any(device.gpu for device in devices):  # Horovod cannot sum between a CPU and a GPU.
        return "other ranks can"
    return "TensorFlow lists one" if any(device.own for device in devices) else None


def cautions(devices: Sequence[Device], setting: str) -> list[str]:
    if why_gpus_are_expected(devices, setting):
        return _shared_gpus(devices)
    return [
        f"training would use the CPU, though {device.host} has an NVIDIA driver: {device.fault}; "
        "--device=cpu says that this is meant"
        for device in devices
        if device.has_driver and setting == "auto"
    ][:1]


def summary(devices: Sequence[Device]) -> str:
    """Return every rank's device, grouped by model."""
    groups = defaultdict(list)
    for rank, device in enumerate(devices):
        groups[device.gpu.model if device.gpu else "CPU"].append(rank)
    parts = []
    for model, ranks in groups.items():
        indices = sorted({gpu.index for rank in ranks if (gpu := devices[rank].gpu)})
        hosts = list(dict.fromkeys(devices[rank].host for rank in ranks))
        names = f" (GPU:{_ranges(indices)})" if indices else ""
        parts.append(f"{model}{names} for {_ranks(ranks)} on {_some(hosts)}")
    return "; ".join(parts)


def _shared_gpus(devices: Sequence[Device]) -> list[str]:
    users = defaultdict(list)
    for rank, device in enumerate(devices):
        if device.gpu and device.gpu.identity:
            users[device.host, device.gpu.identity].append(rank)
    shared = [f"{_ranks(ranks)} share {gpu} on {host}" for (host, gpu), ranks in users.items() if len(ranks) > 1]
    cure = "start one rank for each GPU, since NCCL refuses a shared one"
    return [f"{_some(shared, '; ')}; {cure}"] if shared else []


def _ranks(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {_ranges(ranks)}"


def _ranges(numbers: Sequence[int]) -> str:
    """Write ascending numbers as Slurm does: 0-3,8."""
    runs = ([n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _some(names: Sequence[str], separator: str = ", ") -> str:
    rest = len(names) - _MOST_NAMED
    return separator.join(names[:_MOST_NAMED]) + (f" and {rest} more" if rest > 0 else "")
