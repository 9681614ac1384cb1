"""Find the scheduler, and turn a job section into the arguments of its sbatch or qsub."""

import dataclasses
import logging
import math
import os
import re
import shutil
import subprocess
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from resnet.config.job import Job, QueueRule
from resnet.errors import UserError

log = logging.getLogger(__name__)


def with_site_rules(job: Job) -> Job:
    """Choose the queue and cap the time. A capped job loses nothing, since it requeues itself."""
    rule = _chosen_rule(job)
    cap = min(filter(None, (job.max_time, rule.max_time if rule else None)), default=None)
    time_limit = job.time_limit or cap
    if cap and time_limit and time_limit > cap:
        log.info("the site allows %s at a time; the job will requeue itself as needed", clock(cap))
        time_limit = cap
    return dataclasses.replace(job, queue=rule.queue if rule else job.queue, time_limit=time_limit)


def _chosen_rule(job: Job) -> QueueRule | None:
    rules = [rule for rule in job.rules if job.queue in (None, rule.queue)]
    if not rules:
        if job.gpu_memory:
            log.warning("job.gpu_memory has no effect: no rule in job.rules says which queue has it")
        return None
    rules = [rule for rule in rules if _mebibytes(rule.gpu_memory) >= _mebibytes(job.gpu_memory)]
    if not rules:
        raise UserError(
            f"job.gpu_memory: {job.queue or 'each queue'} in job.rules has less than {job.gpu_memory}; ask for less"
        )
    wanted = min(job.time_limit or 0, job.max_time or math.inf)
    long_enough = [rule for rule in rules if (rule.max_time or math.inf) >= wanted]
    return long_enough[0] if long_enough else max(rules, key=lambda rule: rule.max_time or 0)


def ranks_per_node(job: Job) -> int:
    return job.ranks_per_node or job.gpus or 1


def clock(seconds: float) -> str:
    minutes, seconds = divmod(math.ceil(seconds), 60)
    return f"{minutes // 60:02}:{minutes % 60:02}:{seconds:02}"


def _mebibytes(size: str | None) -> int:
    return int(size.removesuffix("M")) if size else 0


def _slurm(job: Job, name: str, keep: Sequence[str]) -> list[str]:
    options = {
        "job-name": name,
        "account": job.account,
        "partition": job.queue,
        "qos": job.qos,
        "nice": -job.priority if job.priority else None,
        "nodes": job.nodes,
        "ntasks-per-node": job.ranks_per_node or (ranks_per_node(job) if job.cpus or job.gpus else None),
        "cpus-per-task": job.cpus,
        "gres": job.gpus and ":".join(filter(None, ("gpu", job.gpu_type, str(job.gpus)))),
        "mem": job.memory,
        "time": job.time_limit and clock(job.time_limit),
        "constraint": "&".join(f"({c})" if "|" in c and len(job.constraints) > 1 else c for c in job.constraints),
        "exclude": ",".join(job.exclude),
        "dependency": job.after and f"afterany:{job.after}",
        "mail-user": job.mail and job.mail.to,
        "mail-type": job.mail and ",".join(job.mail.events).upper(),
    }
    fixed = ["sbatch", "--requeue", "--open-mode=append", "--export=ALL"]
    return fixed + [f"--{option}={value}" for option, value in options.items() if value]


def _sge(job: Job, name: str, keep: Sequence[str]) -> list[str]:
    _refuse(job, "Grid Engine", "qos")
    slots_per_node = ranks_per_node(job) * (job.cpus or 1)
    resources = [
        job.time_limit and f"h_rt={clock(job.time_limit)}",
        job.memory and f"mem_free={math.ceil(_mebibytes(job.memory) / slots_per_node)}M",  # It counts for each slot.
        job.gpus and f"gpu={_sge_gpus(job, slots_per_node)}",
        job.gpu_type and f"gpu_type={job.gpu_type}",
        job.exclude and f"hostname=!({'|'.join(job.exclude)})",
        *job.constraints,
    ]
    size = ["-pe", job.parallel_environment, str(job.nodes * slots_per_node)] if job.nodes * slots_per_node > 1 else []
    options = [*_qsub_options(job, name, keep), ("-hold_jid", job.after)]
    return ["qsub", "-cwd", "-j", "y", "-notify", *size, *_flat([*options, *(("-l", entry) for entry in resources)])]


def _sge_gpus(job: Job, slots_per_node: int) -> str:
    """A consumable is multiplied by the slots, unless the site counts it for each job or host."""
    if not job.gateway and sge_consumable(sge_resources(), "gpu") in ("JOB", "HOST", "NO"):
        return str(job.gpus)
    # It is rounded down, or the sum would exceed a node's GPUs.
    return f"{job.gpus * 10**6 // slots_per_node / 10**6:.7g}"


def _pbs(job: Job, name: str, keep: Sequence[str]) -> list[str]:
    _refuse(job, "PBS", "qos", "exclude")
    chunk = [
        f"select={job.nodes}",
        f"ncpus={ranks_per_node(job) * (job.cpus or 1)}",
        f"mpiprocs={ranks_per_node(job)}",
        job.gpus and f"ngpus={job.gpus}",
        job.gpu_type and f"gpu_type={job.gpu_type}",
        job.memory and f"mem={_mebibytes(job.memory)}mb",
        *(entry if "=" in entry else f"{entry}=True" for entry in job.constraints),
    ]
    options = [
        *_qsub_options(job, name, keep),
        ("-W", job.after and f"depend=afterany:{job.after}"),
        ("-l", ":".join(str(entry) for entry in chunk if entry)),
        ("-l", "place=scatter"),
        ("-l", job.time_limit and f"walltime={clock(job.time_limit)}"),
    ]
    return ["qsub", "-j", "oe", *_flat(options)]


def _qsub_options(job: Job, name: str, keep: Sequence[str]) -> list[tuple[str, Any]]:
    letters = {"begin": "b", "end": "e", "fail": "a", "requeue": "a"}
    return [
        ("-S", "/bin/bash"),
        # qsub takes no other characters.
        ("-N", re.sub(r"^(?![A-Za-z])", "job-", re.sub(r"[^\w.+-]", "_", name, flags=re.ASCII))),
        ("-A", job.account),
        ("-q", job.queue),
        ("-p", job.priority),
        ("-M", job.mail and job.mail.to),
        ("-m", job.mail and "".join(sorted({letters[event] for event in job.mail.events}))),
        ("-v", ",".join(keep)),
    ]


def _flat(options: Iterable[tuple[str, Any]]) -> list[str]:
    return [word for option, value in options if value for word in (option, str(value))]


def _refuse(job: Job, scheduler: str, *keys: str) -> None:
    for key in keys:
        if getattr(job, key):
            raise UserError(f"job.{key} has no counterpart in {scheduler}; use job.scheduler_args for your site's way")


_COMMANDS: dict[str, Callable[[Job, str, Sequence[str]], list[str]]] = {"slurm": _slurm, "sge": _sge, "pbs": _pbs}


def command(scheduler: str, job: Job, name: str, keep: Sequence[str]) -> list[str]:
    """Return the command that takes a job script on its standard input. `keep` names variables to pass on."""
    if scheduler == "local":
        return ["bash", "-s"]
    return [*_COMMANDS[scheduler](job, name, keep), *job.scheduler_args]


def find_scheduler() -> str:
    """This never chooses "local", since training by accident on a login node hurts everyone on it."""
    if os.environ.get("SGE_ROOT") and shutil.which("qsub"):
        return "sge"
    if shutil.which("sbatch"):
        return "slurm"
    if shutil.which("qsub"):
        return "sge" if shutil.which("qconf") else "pbs"
    raise UserError("neither sbatch nor qsub was found; to train on this machine give --job.scheduler=local")


def sge_resources() -> str:
    """Return Grid Engine's table of resources, or nothing if it cannot be asked."""
    if not (os.environ.get("SGE_ROOT") and shutil.which("qconf")):
        return ""
    return os.fsdecode(subprocess.run(["qconf", "-sc"], stdin=subprocess.DEVNULL, capture_output=True).stdout)


def sge_consumable(resources: str, name: str) -> str | None:
    """Return how that table counts a resource: YES (for each slot), JOB, HOST or NO."""
    # The columns are name, shortcut, type, relop, requestable and consumable.
    rows = map(str.split, resources.splitlines())
    return next((row[5] for row in rows if name in row[:2] and len(row) > 5), None)
