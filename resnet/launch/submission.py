"""A submission is one piece of bash. `--dry_run` prints the very text that would be run."""

import logging
import math
import os
import shlex
import sys
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from resnet.config.job import Container, Gateway, Job
from resnet.config.recipes import Recipe
from resnet.config.secrets import holds_secret, is_secret_name
from resnet.errors import UserError
from resnet.launch import schedulers, shell
from resnet.launch.plan import inputs_as_json, refuse_secrets, secrets_of

log = logging.getLogger(__name__)
_SECRETS_FOLDER = ".resnet-secrets"  # It lies in the home folder.


class Submission(NamedTuple):
    text: str
    secrets: dict[str, str]  # The text only names these, and must be run with them in its environment.


def submission(recipe: Recipe) -> Submission:
    job = schedulers.with_site_rules(recipe.job)
    if job.gateway and not job.scheduler:
        raise UserError("job.gateway needs job.scheduler: slurm, sge, pbs or local")
    scheduler = job.scheduler or schedulers.find_scheduler()
    root = Path(job.gateway.root) if job.gateway and job.gateway.root else shell.ROOT
    if not root.is_absolute():
        raise UserError(f"job.gateway.root: use an absolute path, not {root}")
    kept = _kept_variables(job)
    inherited = [] if job.gateway else [name for name in shell.setting_names() if os.environ.get(name)]
    passed = {name: os.environ[name] for name in (*kept, *inherited)}
    secrets = _secrets_among(passed | dict(job.env.set if job.env else {})) | secrets_of(job.inputs)
    command = schedulers.command(scheduler, job, job.name or recipe.name, [n for n in passed if n not in secrets])
    variables = _variables(job, scheduler) | {"RESNET_ROOT": root, "RESNET_RECIPE_NAME": recipe.name}
    variables = {name: value for name, value in variables.items() if name not in secrets}
    script = root / "scripts" / f"runit_train_{scheduler.replace('local', 'mpirun')}.sh"
    # Not every scheduler tells the ranks of their GPUs, and those that found none would train on the CPU.
    settings = {"device": "gpu", **recipe.settings} if job.gpus else recipe.settings
    refuse_secrets({**settings, **variables, "the scheduler's command": " ".join(command)})
    lines = [f"cd -- {shell.quote(job.workdir or (root if job.gateway else Path.cwd()))} || exit 2"]
    job_script = _job_script(script, variables, settings)
    if secrets and scheduler != "local":
        name = f"{_SECRETS_FOLDER}/{uuid.uuid4().hex}"
        file = f'"$HOME"/{name}' if job.gateway else shell.quote(Path.home() / name)
        lines += [*_store_secrets(list(secrets), file), f"{shell.join(command)} <<'JOB'"]
        job_script.insert(1, f"export RESNET_SECRETS_FILE={file}")
    else:
        lines.append(f"exec {shell.join(command)} <<'JOB'")
    lines += [*job_script, "JOB"]
    if job.gateway:
        lines = _through_gateway(job.gateway, list(dict.fromkeys([*kept, *secrets])), lines)
    return Submission("\n".join([*lines, ""]), secrets)


def _secrets_among(variables: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if is_secret_name(name) or holds_secret(value)}


def _store_secrets(names: list[str], file: str) -> list[str]:
    """Schedulers keep a job's script and variables, and show them to others. So secrets go by a private file."""
    pairs = " ".join(f'{name} "${{{name}?}}"' for name in names)
    return [
        f"secrets={file}",
        """trap '(($? == 0)) || rm -f -- "$secrets"' EXIT""",
        f"""(umask 077 && mkdir -p -- "${{secrets%/*}}" && printf 'export %s=%q\\n' {pairs} >"$secrets") || exit 2""",
        f"unset {' '.join(names)}",
    ]


def _job_script(script: Path, variables: Mapping[str, Any], settings: Mapping[str, Any]) -> list[str]:
    """The recipe travels as flags, so the cluster needs no copy of it and later edits change nothing."""
    exports = [f"export {name}={shell.quote(shell.as_text(value))}" for name, value in variables.items()]
    words = [f"exec bash {shell.quote(script)} --config=", *map(shell.quote, shell.as_flags(settings))]
    return ["#!/bin/bash", *exports, " \\\n    ".join(words)]


def _through_gateway(gateway: Gateway, kept: list[str], lines: list[str]) -> list[str]:
    """Everything goes over ssh's input: no remote shell parses it twice, and no command line shows a secret."""
    ssh = shell.join(["ssh", "-T", *gateway.ssh_args, "--", gateway.host, "bash -l -s"])
    exports = f"declare -p {' '.join(kept)}; " if kept else ""
    return [f"{{ {exports}cat; }} <<'GATEWAY' | {ssh}", *lines, "GATEWAY"]


def _kept_variables(job: Job) -> list[str]:
    names = job.env.keep if job.env else ()
    if missing := [name for name in names if name not in os.environ]:
        log.warning("job.env.keep: not set here, so not passed on: %s", ", ".join(missing))
    return [name for name in names if name in os.environ]


def _variables(job: Job, scheduler: str) -> dict[str, Any]:
    """Return the job section in the terms of config.sh."""
    own = dict(job.env.set) if job.env else {}
    variables = {
        "RUN_NAME": job.name,
        "MAX_RETRIES": job.retries,
        "RESNET_INPUTS": inputs_as_json(job.inputs),
        "RESNET_KEEP_ENV": " ".join([*own, *job.env.keep]) if job.env else None,
        "RESNET_PYTHON": None if job.gateway else sys.executable,
    }
    if scheduler == "local":
        if job.nodes > 1 and not (own.get("HOSTFILE") or os.environ.get("HOSTFILE")):
            raise UserError(f"job.nodes is {job.nodes}, but this is one machine; give --job.nodes=1, or set HOSTFILE")
        variables |= {"RANKS_PER_NODE": job.ranks_per_node or job.gpus or None, "THREADS": job.cpus}
    elif scheduler == "slurm":  # Slurm tells the job the rest itself.
        variables["RANKS_PER_NODE"] = job.ranks_per_node
    else:
        variables |= {"RANKS": job.nodes * schedulers.ranks_per_node(job), "THREADS": job.cpus}
    if scheduler != "slurm" and job.time_limit:
        variables["JOB_SECONDS"] = math.ceil(job.time_limit)
    if job.container:
        variables |= _container_variables(job.container)
    return {name: value for name, value in variables.items() if value not in (None, "")} | own


def _container_variables(container: Container) -> dict[str, Any]:
    return {
        "CONTAINER_IMAGE": container.image,
        "CONTAINER_RUNTIME": container.runtime,
        "CONTAINER_BINDS": shlex.join(container.binds),
        "CONTAINER_GPUS": container.gpus,
        "CONTAINER_SHM_SIZE": container.shm_size,
        "CONTAINER_PYTHON": container.python,
        "CONTAINER_ARGS": shlex.join(container.args),
    }
