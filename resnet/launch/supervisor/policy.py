"""Decide whether a job ends, tries again, or goes back to the queue. Nothing here acts on the job."""

import contextlib
import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path

from resnet.comm.outcome import Kind
from resnet.files import write_atomically
from resnet.launch.supervisor.verdict import Verdict

MAX_FRUITLESS_REQUEUES = 3
_RESUME = "start it again to resume"


@dataclass(frozen=True)
class Limits:
    retries: int
    blames: int  # With 0, no node is ever excluded.


@dataclass
class History:
    """A job remembers this across requeues. Only the snapshot that wrote it reads it."""

    checkpoint: str = ""  # This was the newest at the last decision.
    crashes: int = 0  # This and the next are counted since that checkpoint.
    requeues: int = 0
    blames: dict[str, int] = field(default_factory=dict)

    @classmethod
    def load(cls, path: Path) -> "History":
        return cls(**json.loads(path.read_text())) if path.exists() else cls()

    def save(self, path: Path) -> None:
        with contextlib.suppress(OSError):  # Failing storage may be the very crash that we are about to retry.
            write_atomically(path, json.dumps(dataclasses.asdict(self)))


@dataclass(frozen=True)
class Situation:
    checkpoint: str | None = ""  # This is the newest one's name, or None if the folder cannot be read.
    is_cancelled: bool = False
    was_signalled: bool = False  # If so, a STOP file was ours and not the user's.


@dataclass(frozen=True)
class End:
    status: int
    message: str
    is_requeued: bool = False


@dataclass(frozen=True)
class Retry:
    message: str


@dataclass(frozen=True)
class Requeue:
    otherwise: End | Retry  # This follows if the scheduler cannot requeue.
    without: tuple[str, ...] = ()


Decision = End | Retry | Requeue


def decide(verdict: Verdict, now: Situation, history: History, limits: Limits) -> Decision:
    """This also counts the try in `history`."""
    if now.checkpoint not in (None, history.checkpoint):
        history.checkpoint, history.crashes, history.requeues = str(now.checkpoint), 0, 0
    if verdict.kind == Kind.FINISHED:
        return End(0, "training is finished")
    if verdict.kind == Kind.MISTAKE:
        return End(verdict.status, "correct the mistake above; a retry would not help")
    if now.is_cancelled:
        return End(verdict.status, f"stopped; {_RESUME}")
    if verdict.kind == Kind.STOPPED:
        return _after_stop(verdict, now, history)
    return _after_crash(verdict, history, limits)


def _after_stop(verdict: Verdict, now: Situation, history: History) -> Decision:
    if verdict.reason == "stop_file" and not now.was_signalled:
        return End(verdict.status, f"stopped by the STOP file; {_RESUME}")
    if history.requeues >= MAX_FRUITLESS_REQUEUES:
        return End(verdict.status, f"no new checkpoint in {history.requeues} allocations; ask for a longer time limit")
    history.requeues += 1
    return Requeue(End(verdict.status, f"stopped; {_RESUME}"))


def _after_crash(verdict: Verdict, history: History, limits: Limits) -> Decision:
    history.crashes += 1
    for host in verdict.hosts:
        history.blames[host] = history.blames.get(host, 0) + 1
    hosts = ", ".join(verdict.hosts)
    where = f" on {hosts}" if hosts else ""
    if history.crashes > limits.retries:
        return End(verdict.status, f"crashed{where}, {history.crashes} time(s) with no new checkpoint; giving up")
    if verdict.kind == Kind.BAD_NODES:
        give_up = End(verdict.status, f"{hosts or 'some nodes'} cannot train; start the job again on other nodes")
        return Requeue(give_up, verdict.hosts) if limits.blames and verdict.hosts else give_up
    # A retry keeps this allocation: the wait for another may take days.
    retry = Retry(f"crashed with status {verdict.status}{where}; retry {history.crashes} of {limits.retries}")
    unwanted = tuple(host for host in verdict.hosts if 0 < limits.blames <= history.blames[host])
    return Requeue(retry, unwanted) if unwanted else retry
