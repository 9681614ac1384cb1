"""For job scripts only: the supervisor, as scripts/lib/job.sh starts it.

job SCHEDULER JOB_ID JOB_DIR [train flags]
"""

import contextlib
import signal
import sys
from pathlib import Path

from resnet.errors import EXIT_MISTAKE, UserError
from resnet.launch.supervisor.batch_shell import BatchShell, say
from resnet.launch.supervisor.job import Supervisor
from resnet.launch.supervisor.pbs import Pbs
from resnet.launch.supervisor.policy import End
from resnet.launch.supervisor.scheduler import Local, Scheduler
from resnet.launch.supervisor.settings import Settings
from resnet.launch.supervisor.sge import GridEngine
from resnet.launch.supervisor.slurm import Slurm
from resnet.launch.supervisor.steps import Steps

SCHEDULERS: dict[str, type[Scheduler]] = {"local": Local, "slurm": Slurm, "sge": GridEngine, "pbs": Pbs}


def main(name: str, job_id: str, job_dir: str, *flags: str) -> None:
    # The batch shell tells us of signals. A container runtime may pass them on as well.
    for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    shell = BatchShell(sys.stdin.buffer, sys.stdout.buffer)
    try:
        settings = Settings.of(shell.variables())
        steps = Steps(shell, settings, Path(job_dir))
        end = Supervisor(SCHEDULERS[name](steps, job_id), steps).run(flags)
    except UserError as error:
        say(f"error: {error}")
        end = End(EXIT_MISTAKE, "the job cannot start")
    if not end.is_requeued:
        shell.ask("rm", "-f", "--", f".resnet-jobs/{name}-{job_id}")
    if end.status in (0, EXIT_MISTAKE):  # After any other end, the scheduler may start this job again.
        shell.request("remove_secrets")
    say(end.message if end.is_requeued else f"{end.message} (exit status {end.status})")
    shell.request("exit", end.status)


if __name__ == "__main__":
    with contextlib.suppress(EOFError, BrokenPipeError):  # The batch shell has ended.
        main(*sys.argv[1:])
