"""Read host files, and decide how many ranks go on each host."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping

from resnet.comm.allocation import short_name
from resnet.errors import UserError

MAX_HOST_FILE = 4 << 20  # This counts bytes. PBS writes a line for each core.
# HOST, HOST:4, HOST slots=4, or Grid Engine's HOST 4 QUEUE PROCESSORS.
_LINE = re.compile(r"(\w[\w.@-]*)(?:(?::|\s+(?:slots *= *)?)([1-9][0-9]{0,4})(?:\s.*)?)?", re.ASCII)


def parse_host_file(content: bytes, name: str) -> dict[str, int]:
    """Return each host's slots, in the order of the file."""
    if len(content) > MAX_HOST_FILE:
        raise UserError(f"the host file {name} is over {MAX_HOST_FILE >> 20} MiB; write each host once, as HOST:N")
    slots: Counter[str] = Counter()
    for number, line in enumerate(content.decode("utf-8-sig", "replace").splitlines(), 1):
        if not (entry := line.partition("#")[0].strip()):
            continue
        if not (match := _LINE.fullmatch(entry)):
            raise UserError(f"{name}, line {number}: write HOST, HOST slots=N or HOST:N, in UTF-8")
        slots[match[1]] += int(match[2] or 1)
    if not slots:
        raise UserError(f"the host file {name} names no host")
    return dict(slots)


def spread(slots: Mapping[str, int], ranks: int) -> dict[str, int]:
    """Share the ranks out in proportion to the slots. Hosts that get none are left out."""
    layout, total, passed, placed = {}, sum(slots.values()), 0, 0
    for host, count in slots.items():
        passed += count
        if own := math.ceil(passed * ranks / total) - placed:
            layout[host] = own
            placed += own
    return layout


def gpus_on(hosts: Iterable[str], granted: Mapping[str, int]) -> dict[str, int]:
    """Return the number of GPUs on each host, in the hosts' order and spelling. A job without GPUs gets nothing."""
    by_name = {short_name(host): count for host, count in granted.items()}
    gpus = {host: granted.get(host) or by_name.get(short_name(host), 0) for host in hosts}
    if not any(gpus.values()):
        return {}
    if lacking := [host for host, count in gpus.items() if not count]:
        raise UserError(
            f"the job has GPUs, but none on {', '.join(lacking)}; ask for GPUs on every node, or pass --device=cpu"
        )
    return gpus


def smallest_share(slots: Mapping[str, int], layout: Mapping[str, int]) -> int:
    """Return the fewest slots or CPUs that any rank has to itself, or 0 if some must share one."""
    return min(slots[host] // ranks for host, ranks in layout.items())
