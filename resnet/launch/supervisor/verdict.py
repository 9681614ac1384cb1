"""Work out how a try ended, from the outcomes that its ranks wrote."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from resnet.comm.outcome import Kind, Outcome
from resnet.errors import EXIT_CRASH, EXIT_MISTAKE, EXIT_RESUMABLE

# A process that is killed writes no outcome, and only its launcher knows where it was.
_LAUNCHER_SAW_DEATH = re.compile(
    r"^srun: error: ([^ :]+): tasks? [0-9,-]+: (?!Exited with exit code)"
    r"|^srun: error: Node failure on ([^ \n]+)"
    r"|noticed that process rank [0-9]+ with PID [0-9]+ on node ([^ ]+)"
    r"|^ *Remote daemon: .* on node ([^ \n]+)",
    re.MULTILINE,
)


@dataclass(frozen=True)
class StepResult:
    status: int  # The launcher exited with this.
    outcomes: Sequence[Outcome] = ()
    has_started: bool = False
    timed_out: bool = False  # If so, we ended it because its heartbeat stopped.
    output: str = ""  # This is only the end of the output.


@dataclass(frozen=True)
class Verdict:
    kind: Kind
    status: int  # The job exits with this, if it ends here.
    hosts: tuple[str, ...] = ()  # These are to blame.
    reason: str | None = None  # This says why the run stopped.


def judge(step: StepResult, hosts: Sequence[str], lost: Sequence[str] = (), proofs: int = 1) -> Verdict:
    """`lost` are the hosts that no longer answer. The step is finished only if `proofs` processes say so."""
    by_kind = {kind: [outcome for outcome in step.outcomes if outcome.kind == kind] for kind in Kind}
    if len(by_kind[Kind.FINISHED]) >= proofs:
        return Verdict(Kind.FINISHED, 0)
    # Ranks may save even as we end a silent try. That is no request to stop: the signal was ours.
    if stops := [stop for stop in by_kind[Kind.STOPPED] if not (step.timed_out and stop.reason == "signal")]:
        return Verdict(Kind.STOPPED, EXIT_RESUMABLE, reason=stops[0].reason)
    if bad := by_kind[Kind.BAD_NODES]:
        return Verdict(Kind.BAD_NODES, EXIT_CRASH, _as_allocated(bad[0].hosts, hosts))
    # A full disk has no room for an outcome. No launcher makes up these statuses once its ranks have started.
    if by_kind[Kind.MISTAKE] or (not step.outcomes and step.has_started and step.status == EXIT_MISTAKE):
        return Verdict(Kind.MISTAKE, EXIT_MISTAKE)
    if not step.outcomes and step.status == EXIT_RESUMABLE:
        return Verdict(Kind.STOPPED, EXIT_RESUMABLE)
    status = EXIT_CRASH if step.status in (0, EXIT_MISTAKE, EXIT_RESUMABLE) else step.status
    return Verdict(Kind.CRASHED, status, _as_allocated(lost or _at_fault(step), hosts))


def _at_fault(step: StepResult) -> Sequence[str]:
    if crashes := [outcome for outcome in step.outcomes if outcome.kind == Kind.CRASHED]:
        return min(crashes, key=lambda outcome: outcome.time).hosts
    if stalls := [outcome for outcome in step.outcomes if outcome.kind == Kind.STALLED]:
        # The two sides of a cut link blame each other. Rank 0 is on our side.
        return min(stalls, key=lambda outcome: outcome.rank).hosts
    death = None if step.timed_out else _LAUNCHER_SAW_DEATH.search(step.output)
    return [name for name in death.groups() if name] if death else []


def _as_allocated(names: Iterable[str], hosts: Sequence[str]) -> tuple[str, ...]:
    """Return the scheduler's names for these hosts, which may have a domain more or less."""
    found = []
    for name in names:
        alike = [host for host in hosts if host.partition(".")[0] == name.partition(".")[0]]
        found += [name] if name in hosts else alike[:1]
    return tuple(dict.fromkeys(found))
