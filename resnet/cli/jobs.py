"""The commands that send a job to a scheduler and copy its inputs."""

import os
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from resnet.cli import flags
from resnet.config.declare import Declared, Settings, declarations, setting
from resnet.config.job import Input, Job, Section
from resnet.config.recipes import shipped_recipes
from resnet.config.train import TrainConfig, TrainSettings, load_recipe
from resnet.errors import UserError
from resnet.launch import shell
from resnet.launch.plan import inputs_from_json
from resnet.launch.submission import submission

_SUBMIT_USAGE = """usage: resnet submit RECIPE [--dry_run] [--job.KEY=VALUE ...] [train flags]

Send a recipe (a YAML file, or one of: {recipes}) to Slurm, Grid Engine, PBS or this machine.
Flags override the recipe."""


@dataclass(frozen=True, kw_only=True)
class SubmitConfig(TrainSettings):
    """Submission"""

    dry_run: bool = setting(False, "Print exactly what would be run, and run nothing.")


def _job_keys(section: type[Section], prefix: str) -> Iterator[tuple[str, Declared]]:
    for name, declared in declarations(section).items():
        part = section.PARTS.get(name)
        if name != "set" and (not part or part.SHORTHAND):
            yield prefix + name, declared
        if part and declared.optional:  # Lists and mappings belong in a recipe.
            yield from _job_keys(part, f"{prefix}{name}.")


def submit_command(argv: Sequence[str]) -> int:
    job_flags = {name: flags.describe(declared) for name, declared in _job_keys(Job, "job.")}
    usage = _SUBMIT_USAGE.format(recipes=", ".join(shipped_recipes()))
    given, arguments = flags.read_flags(SubmitConfig, argv, usage, job_flags)
    if not arguments:
        raise UserError(f"name a recipe: a YAML file, or one of {', '.join(shipped_recipes())}")
    flags.refuse_arguments(arguments[1:])
    dry_run = given.pop("dry_run", False)
    given = {name: None if name in job_flags and value == "" else value for name, value in given.items()}
    recipe = load_recipe(arguments[0], given, shell.site_recipe())
    TrainConfig(**recipe.settings)
    text, secrets = submission(recipe)
    if dry_run:
        sys.stdout.write(text)
        return 0
    os.environ.update(secrets)
    if recipe.job.scheduler == "local":
        os.execvp("bash", ["bash", "-c", text])  # The job takes our place, and so gets our signals.
    if status := subprocess.run(["bash", "-c", text]).returncode:
        raise UserError(f"the job was not submitted (status {status}); see the message above, and --dry_run")
    return 0


_STAGE_USAGE = """usage: resnet stage --source=PATH_OR_URL --destination=DIR [flags]

Copy data to this node, keeping the copies that are still fresh. A job does this on each node for its job.inputs."""


@dataclass(frozen=True, kw_only=True)
class StageConfig(Settings):
    """Staging"""

    source: str | None = setting(None, "A file, a folder, or an fsspec URL such as s3://bucket/data.")
    destination: str | None = setting(None, "The folder to fill.")
    mask: str | None = setting(None, "Copy only files that match; without a slash it matches names at any depth.")
    created_after: str | None = setting(None, "Copy again what was copied before this date (UTC).")
    inputs: str | None = setting(None, "Several inputs at once: a recipe's job.inputs as JSON.")
    root: str = setting(".", "Relative destinations lie in this folder.")

    def check(self) -> None:
        if bool(self.source) == bool(self.inputs) or bool(self.source) != bool(self.destination):
            raise UserError("give --source and --destination, or --inputs")


def stage_command(argv: Sequence[str]) -> int:
    config = flags.parse(StageConfig, argv, _STAGE_USAGE)
    from resnet.launch.staging import stage

    inputs = inputs_from_json(config.inputs or "")
    if config.source and config.destination:
        mask = config.mask or "*"
        inputs = (
            Input(source=config.source, destination=config.destination, mask=mask, created_after=config.created_after),
        )
    for entry in inputs:
        staged = stage(entry, Path(config.root))
        place = f"{socket.gethostname()}:{Path(config.root, entry.destination)}"
        print(f"{place}: copied {staged.copied}, reused {staged.reused} file(s) of {entry.source}")
    return 0
