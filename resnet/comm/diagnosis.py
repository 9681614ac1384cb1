"""Check that this install can train, with the same calls that training makes."""

import importlib.metadata
import platform
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

from resnet.comm import cuda, devices, fatbin, launcher, world
from resnet.comm.runtime import find_device, prepare_tensorflow, start_tensorflow
from resnet.comm.watchdog import Watchdog

_PACKAGES = ("resnet-horovod", "tensorflow", "keras", "horovod", "mpi4py", "numpy")
_THREAD_LEVELS = ("SINGLE", "FUNNELED", "SERIALIZED", "MULTIPLE")
_MOST_RANKS_LISTED = 16


def findings(
    join: Callable[[], world.World], backend: str, device: str, timeout: float, describe_kernels: Callable[[], str]
) -> Iterator[tuple[str, str]]:
    """Every rank must call this. It yields each topic with what was found, and raises UserError at the first fault."""
    yield "python", platform.python_version()
    for package in _PACKAGES:
        yield package, _version(package)
    launch = launcher.detect()
    yield "launcher", f"{launch.name}, {launch.size or 'several'} rank(s)" if launch.name else "none"
    ranks = join()  # This comes late, so that the versions are shown even if MPI does not start.
    yield "MPI library", ranks.mpi.Get_library_version().splitlines()[0].split(",")[0].strip("\0")
    levels = {getattr(ranks.mpi, f"THREAD_{name}"): name for name in _THREAD_LEVELS}
    yield "thread level", f"MPI_THREAD_{levels[ranks.mpi.Query_thread()]}"
    yield "world size", f"{ranks.size} on {len(set(ranks.hosts))} host(s)"
    with Watchdog(ranks, timeout):
        found = _gather_devices(ranks, device)
        if devices.why_gpus_are_expected(found, device) or any(each.has_driver for each in found):
            yield from _cuda_findings(ranks)
        yield from _judge(ranks, found, device)
        for rank, runtime in enumerate(ranks.allgather(start_tensorflow(ranks))[:_MOST_RANKS_LISTED]):
            yield "devices", f"{ranks.describe(rank)}: {runtime}"
        for kernels, count in Counter(ranks.allgather(describe_kernels())).items():
            yield "CPU kernels", f"on {count} rank(s), {kernels}"
        yield "allreduce", _try_allreduce(ranks, backend)


def device_findings(ranks: world.World, device: str, timeout: float) -> Iterator[tuple[str, str]]:
    """This is the part of `findings` that opens no device and computes nothing."""
    with Watchdog(ranks, timeout):
        found = _gather_devices(ranks, device)
        for rank, each in enumerate(found):
            yield "devices", f"{ranks.describe(rank)}: {_describe_device(each)}"
        yield from _cuda_findings(ranks)
        yield from _judge(ranks, found, device)


def _gather_devices(ranks: world.World, device: str) -> list[devices.Device]:
    prepare_tensorflow(ranks, device)
    return ranks.allgather(find_device(ranks))


def _describe_device(device: devices.Device) -> str:
    if not device.own:
        return "CPU only"
    others = ", ".join(str(gpu) for gpu in device.listed if gpu != device.own)
    words = [str(device.own), device.own.identity, device.fault and "unusable", others and f"also sees {others}"]
    return ", ".join(filter(None, words))


def _judge(ranks: world.World, found: list[devices.Device], device: str) -> Iterator[tuple[str, str]]:
    for caution in devices.cautions(found, device):
        yield "WARNING", caution
    devices.require_gpus(ranks, found, device)


def _cuda_findings(ranks: world.World) -> Iterator[tuple[str, str]]:
    """Every rank must call this. Each finding appears once, and names a host unless all have it."""
    hosts = defaultdict(list)
    for host, own in zip(ranks.hosts, ranks.allgather([] if ranks.local_rank else _look_at_cuda()), strict=True):
        for finding in own:
            hosts[finding].append(host)
    for (topic, text), where in hosts.items():
        is_everywhere = len(where) == len(set(ranks.hosts))
        yield topic, text if is_everywhere else f"{text} (on {len(where)} host(s), such as {where[0]})"


def _look_at_cuda() -> list[tuple[str, str]]:
    if driver := cuda.query_driver():
        state = "for CUDA {}.{}".format(*driver.cuda_version) + (f", {driver.error}" if driver.error else "")
    found = [("NVIDIA driver", state if driver else "missing")]
    rdma = cuda.load_one("libibverbs.so.1")  # Without it, NCCL uses TCP.
    for topic, libraries in ("CUDA library", [*cuda.load(), cuda.nccl()]), ("RDMA library", [rdma]):
        for library in libraries:
            place = f"found in {library.path.parent}" if library.path else "missing"
            found.append((topic, f"{library.name}: {place}" + (f" ({library.error})" if library.error else "")))
    for product, path in cuda.files_with_gpu_code().items():
        found.append(("GPU code", f"{product}: {fatbin.describe(fatbin.codes(path)) or 'none'}"))
    return found


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _try_allreduce(ranks: world.World, backend: str) -> str:
    from resnet.comm.collectives import connect

    return f"correct, {connect(ranks, backend).description}"  # Connecting tries a sum.
