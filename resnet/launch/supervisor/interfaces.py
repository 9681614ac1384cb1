"""Find the network interfaces that do not connect the nodes, such as docker0. Open MPI would try them for ever.

`python -m resnet.launch.supervisor.interfaces FOLDER NODES` runs once on each node. The nodes meet in FOLDER and
form a ring, in which each calls the next at every one of its addresses.
"""

import contextlib
import json
import socket
import sys
import threading
import time
import uuid
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from resnet.files import write_atomically

EXCLUDE_VARIABLE = "OMPI_MCA_btl_tcp_if_exclude"
_CALL_SECONDS = 5
_MEETING_SECONDS = 120


def probe(folder: Path, nodes: int) -> None:
    name = uuid.uuid4().hex
    with socket.create_server(("", 0)) as server:
        threading.Thread(target=_answer, args=(server, name), daemon=True).start()
        write_atomically(folder / f"{name}.node", json.dumps({"port": server.getsockname()[1], "at": _addresses()}))
        ring = _wait_for(folder, ".node", nodes)
        neighbour = ring[ring.index(folder / f"{name}.node") - 1]
        card = json.loads(neighbour.read_text())
        with ThreadPoolExecutor(32) as pool:
            works = pool.map(lambda address: _call(address, card["port"]) == neighbour.stem, card["at"].values())
        write_atomically(neighbour.with_suffix(".calls"), json.dumps(dict(zip(card["at"], works, strict=True))))
        _wait_for(folder, ".calls", nodes)  # Our own caller may not be done.


def read_results(folder: Path) -> list[dict[str, bool]]:
    """Return, for each node, whether each of its interfaces could be reached."""
    with contextlib.suppress(OSError):
        return [json.loads(path.read_text()) for path in folder.glob("*.calls")]
    return []


def dead_ends(nodes: Sequence[Mapping[str, bool]]) -> list[str]:
    """Return the interfaces to leave out, but none if a node would then have nothing, as behind a firewall."""
    dead = {name for node in nodes for name, works in node.items() if not works}
    return sorted(dead) if all(node.keys() - dead for node in nodes) else []


def _addresses() -> dict[str, str]:
    up = {name for name, state in psutil.net_if_stats().items() if state.isup or "up" in state.flags.split(",")}
    return {
        name: entry.address
        for name, entries in psutil.net_if_addrs().items()
        for entry in reversed(entries)
        if name in up and entry.family == socket.AF_INET and not entry.address.startswith("127.") and name != "lo"
    }


def _answer(server: socket.socket, name: str) -> None:
    """Say who we are: an address that every host has, as docker0's, leads a caller back to itself."""
    while server.fileno() >= 0:
        with contextlib.suppress(OSError), server.accept()[0] as caller:
            caller.sendall(name.encode())


def _call(address: str, port: int) -> str | None:
    with contextlib.suppress(OSError), socket.create_connection((address, port), _CALL_SECONDS) as connection:
        return connection.recv(64).decode(errors="replace")
    return None


def _wait_for(folder: Path, suffix: str, count: int) -> list[Path]:
    deadline = time.monotonic() + _MEETING_SECONDS
    while len(files := sorted(folder.glob(f"*{suffix}"))) < count:
        if time.monotonic() > deadline:
            sys.exit(f"resnet: only {len(files)} of {count} nodes wrote to {folder}; all must see the run folder")
        time.sleep(0.05 + count / 500)
    return files


if __name__ == "__main__":
    probe(Path(sys.argv[1]), int(sys.argv[2]))
