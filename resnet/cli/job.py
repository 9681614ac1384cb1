"""The entry points of the job scripts. Users do not run them.

job supervise SCHEDULER JOB_ID JOB_DIR [train flags]
job plan FILE DATA_DIR MODEL_DIR INPUTS [train flags]
job stage [stage flags]
"""

import contextlib
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from resnet.cli import flags
from resnet.cli.jobs import stage_command
from resnet.comm import outcome, world
from resnet.config.train import TrainConfig, load_recipe
from resnet.errors import EXIT_MISTAKE, UserError
from resnet.launch.plan import JobPlan, inputs_from_json, refuse_secrets, secrets_of
from resnet.launch.shell import quote
from resnet.launch.supervisor.batch_shell import BatchShell, Settings, say
from resnet.launch.supervisor.job import Supervisor
from resnet.launch.supervisor.pbs import Pbs
from resnet.launch.supervisor.policy import End
from resnet.launch.supervisor.scheduler import Local, Scheduler
from resnet.launch.supervisor.sge import GridEngine
from resnet.launch.supervisor.slurm import Slurm
from resnet.launch.supervisor.steps import Steps
from resnet.parts.plugins import copy_plugins
from resnet.version import stamp_job_copy

SCHEDULERS: dict[str, type[Scheduler]] = {"local": Local, "slurm": Slurm, "sge": GridEngine, "pbs": Pbs}


def supervise(name: str, job_id: str, job_dir: str, *flags: str) -> None:
    """Run the job for scripts/lib/job.sh."""
    # The batch shell tells us of signals. A container runtime may pass them on as well.
    for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    shell = BatchShell(sys.stdin.buffer, sys.stdout.buffer)
    try:
        settings = Settings(shell.variables())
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


def _new_plan(argv: Sequence[str], data_dir: str, model_dir: str, inputs_json: str, code: Path) -> JobPlan:
    settings = flags.read_only_flags(TrainConfig, argv, "usage: see resnet train --help", flags.RECIPE)
    inputs = inputs_from_json(inputs_json)
    if name := settings.pop("config", None):
        recipe = load_recipe(name, settings)
        settings, inputs = recipe.settings, recipe.job.inputs
    settings = {"model_dir": model_dir} | settings | {"data_dir": settings.get("data_dir") or data_dir}
    if not settings["data_dir"]:
        raise UserError("no data is named; set DATA_DIR in config.sh, or give --data_dir")
    if plugins := TrainConfig(**settings).plugins:
        settings["plugins"] = copy_plugins(plugins, code)
    refuse_secrets(settings)
    return JobPlan(settings, inputs)


def write_plan(file: str, data_dir: str, model_dir: str, inputs_json: str, *argv: str) -> None:
    """Check the flags, and write the job's plan."""
    stamp_job_copy()
    inherited = set(os.environ)
    plan = _new_plan(argv, data_dir, model_dir, inputs_json, Path(file).with_name("code"))
    # The signatures of a recipe that was read only now, and not by `resnet submit`, have to outlive this process.
    if secrets := {name: value for name, value in secrets_of(plan.inputs).items() if name not in inherited}:
        private = Path(file).with_name("secrets")
        private.touch(0o600)
        private.write_bytes(os.fsencode("".join(f"export {name}={quote(secrets[name])}\n" for name in secrets)))
    plan.save(Path(file))


def stage(*argv: str) -> None:
    """Run `resnet stage`, and leave the supervisor proof that this node has its copy."""
    outcome.start_heartbeat()
    try:
        stage_command(argv)
    except Exception as error:
        world.fail(error)
    outcome.write(outcome.Kind.FINISHED)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["supervise", *words]:
            with contextlib.suppress(EOFError, BrokenPipeError):  # The batch shell has ended.
                supervise(*words)
        case ["plan", *words]:
            try:
                write_plan(*words)
            except UserError as error:
                world.say(f"error: {error}")
                sys.exit(EXIT_MISTAKE)
        case ["stage", *words]:
            stage(*words)
