"""Write how a command ended in files for the job's supervisor. Launchers lose exit statuses, and even make up a 0.

The supervisor names a new folder in RESNET_OUTCOME_DIR for each command. Without that variable nothing is written.
"""

import contextlib
import dataclasses
import enum
import functools
import json
import os
import socket
import threading
import time
from collections.abc import Iterable
from pathlib import Path

from resnet.comm import launcher
from resnet.files import retrying

FOLDER_VARIABLE = "RESNET_OUTCOME_DIR"
HEARTBEAT_SECONDS = 10
_HEARTBEAT = "heartbeat"
_WRITE_PAUSES = (0.5, 2)


class Kind(enum.StrEnum):
    FINISHED = "finished"
    STOPPED = "stopped"  # The run is saved, and can be resumed.
    MISTAKE = "mistake"  # A retry would repeat it.
    BAD_NODES = "bad_nodes"  # A retry on the same hosts would repeat it.
    CRASHED = "crashed"
    STALLED = "stalled"
    LOST_PEER = "lost_peer"  # This is the effect of a fault on some other rank.


@dataclasses.dataclass(frozen=True)
class Outcome:
    kind: Kind
    hosts: tuple[str, ...] = ()  # These are at fault.
    reason: str | None = None  # A stop has one, as in TrainResult.stopped_by.
    rank: int = 0  # This rank wrote it.
    time: float = 0


def write(kind: Kind, hosts: Iterable[str] = (), reason: str | None = None) -> None:
    """This never raises, since the supervisor takes a missing outcome for a crash."""
    if not (folder := os.environ.get(FOLDER_VARIABLE)):
        return
    outcome = Outcome(kind, tuple(dict.fromkeys(hosts)), reason, launcher.detect().rank, time.time())
    path = Path(folder, f"{kind}-{outcome.rank}-{socket.gethostname()}.json")
    text = json.dumps(dataclasses.asdict(outcome))
    with contextlib.suppress(OSError):
        retrying(_WRITE_PAUSES, lambda error: isinstance(error, OSError))(path.write_text, text)


def read_all(folder: Path) -> list[Outcome]:
    """Leave out what cannot be read yet."""
    outcomes = []
    with contextlib.suppress(OSError):
        for path in folder.glob("*.json"):
            with contextlib.suppress(OSError, ValueError):
                saved = json.loads(path.read_text())
                outcomes.append(
                    Outcome(**saved | {"kind": Kind(saved["kind"]), "hosts": tuple(saved.get("hosts", ()))})
                )
    return outcomes


@functools.cache
def start_heartbeat() -> None:
    """Show that start-up is over, and from then on that this process lives."""
    if not (folder := os.environ.get(FOLDER_VARIABLE)):
        return

    def beat() -> None:
        while True:
            with contextlib.suppress(OSError):
                Path(folder, _HEARTBEAT).touch()
            time.sleep(HEARTBEAT_SECONDS)

    threading.Thread(target=beat, name="heartbeat", daemon=True).start()


def last_heartbeat(folder: Path) -> int | None:
    """Return a number that changes with each beat. It comes from another host's clock, so it is no time to compare."""
    with contextlib.suppress(OSError):
        # NFS remembers for a while that a name was missing, but checks again for a listing.
        return next((path.stat().st_mtime_ns for path in folder.iterdir() if path.name == _HEARTBEAT), None)
    return None
