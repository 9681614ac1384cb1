"""`resnet submit`."""

import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from resnet.cli import flags
from resnet.config.declare import Declared, setting
from resnet.config.job import Job, Section
from resnet.config.recipes import shipped_recipes
from resnet.config.train import TrainConfig, TrainSettings, load_recipe
from resnet.errors import UserError
from resnet.launch import site
from resnet.launch.submission import submission

USAGE = """usage: resnet submit RECIPE [--dry_run] [--job.KEY=VALUE ...] [train flags]

Send a recipe (a YAML file, or one of: {recipes}) to Slurm, Grid Engine, PBS or this machine.
Flags override the recipe."""


@dataclass(frozen=True, kw_only=True)
class SubmitConfig(TrainSettings):
    """Submission"""

    dry_run: bool = setting(False, "Print exactly what would be run, and run nothing.")


def _job_keys(section: type[Section], prefix: str) -> Iterator[tuple[str, Declared]]:
    for name, declared in section.declared().items():
        part = section.PARTS.get(name)
        if name != "set" and (not part or part.SHORTHAND):
            yield prefix + name, declared
        if part and declared.optional:  # Lists and mappings belong in a recipe.
            yield from _job_keys(part, f"{prefix}{name}.")


def main(argv: Sequence[str]) -> int:
    job_flags = {name: flags.describe(declared) for name, declared in _job_keys(Job, "job.")}
    usage = USAGE.format(recipes=", ".join(shipped_recipes()))
    given, arguments = flags.read_flags(SubmitConfig, argv, usage, job_flags)
    if not arguments:
        raise UserError(f"name a recipe: a YAML file, or one of {', '.join(shipped_recipes())}")
    flags.refuse_arguments(arguments[1:])
    dry_run = given.pop("dry_run", False)
    given = {name: None if name in job_flags and value == "" else value for name, value in given.items()}
    recipe = load_recipe(arguments[0], given, site.site_recipe())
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
