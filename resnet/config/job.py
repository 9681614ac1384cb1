"""The `job:` section of a recipe: what to ask a scheduler for."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import UTC, date, datetime
from typing import Any, ClassVar

from resnet.config.declare import REQUIRED, BadValueError, Settings, checked, declarations, setting
from resnet.config.durations import parse_seconds
from resnet.config.secrets import conceal, is_secret_name, without_secrets
from resnet.errors import UserError, suggestion

SCHEDULERS = ("slurm", "sge", "pbs", "local")
MAIL_EVENTS = ("begin", "end", "fail", "requeue")
_MEBIBYTES_IN = {"m": 1, "g": 1024, "t": 1024**2}


class BadKeyError(UserError):
    """A mistake at one key, such as ("inputs", 0, "source"). The recipe loader adds the file."""

    def __init__(self, key: tuple[Any, ...], problem: str) -> None:
        super().__init__(f"{'.'.join(map(str, key))}: {problem}")
        self.key, self.problem = key, problem


def _matching(pattern: str, cure: str) -> Callable[[Any], str]:
    def parse(value: Any) -> str:
        if not isinstance(value, str | int) or not re.fullmatch(pattern, str(value), re.ASCII):
            raise ValueError(cure)
        return str(value)

    return parse


_line = _matching(r"[^\x00-\x1f]+", "use one line of text")
_host = _matching(r"\w[\w.\[\],-]*", "use a node's name")
_variable = _matching(r"[A-Za-z_]\w*", "use a variable's name: letters, digits and _")
_word = _matching(r"\w[\w.+-]*", "use letters, digits and . _ + -")


def _source(value: Any) -> str:
    return conceal(_line(value))


def _list_of(parse: Callable[[Any], str], separator: str | None = None) -> Callable[[Any], tuple[str, ...]]:
    def parse_list(value: Any) -> tuple[str, ...]:
        if not isinstance(value, list | tuple):
            value = re.split(separator, value) if separator and isinstance(value, str) else [value]
        return tuple(parse(item) for item in value if item not in (None, ""))

    return parse_list


def _mebibytes(value: Any) -> str:
    match = re.fullmatch(r"(\d+\.?\d*) *([mgt])(?:i?b)?", str(value).lower(), re.ASCII)
    if not match or not float(match[1]):
        raise ValueError("use a size with its unit, such as 64G or 500M")
    return f"{math.ceil(float(match[1]) * _MEBIBYTES_IN[match[2]])}M"


def _time(value: Any) -> float:
    if isinstance(value, str) and value.strip().isdecimal():
        raise ValueError("add a unit, since schedulers disagree on what a bare number means: 90m, 12h or 12:00:00")
    return parse_seconds(value)


def _moment(value: Any) -> str:
    try:
        moment = datetime.fromisoformat(str(value) if isinstance(value, str | date) else "")
    except ValueError:
        raise ValueError("use a date such as 2025-03-01 or 2025-03-01T14:00:00+01:00") from None
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).isoformat()


def _variables(value: Any) -> dict[str, str]:
    if not isinstance(value, Mapping | tuple) or any(isinstance(item, dict | list) for item in dict(value).values()):
        raise ValueError("use NAME: value, one a line")
    return {_variable(name): "" if item is None else str(item) for name, item in dict(value).items()}


@dataclass(frozen=True, kw_only=True)
class Section(Settings):
    """A mapping in a recipe."""

    SHORTHAND: ClassVar[str | None] = None  # A bare value stands for this key.
    PARTS: ClassVar[Mapping[str, type["Section"]]] = {}  # These keys hold a section, or a list of them.


def _part(value: Any) -> Any:
    return value  # `build` has made and checked it.


@dataclass(frozen=True, kw_only=True)
class Input(Section):
    """Data to copy to each node"""

    source: str = setting(REQUIRED, "A file, a folder, or an fsspec URL such as s3://bucket/data.", parse=_source)
    destination: str = setting(REQUIRED, "A folder on the node; a relative one lies under LOCAL_SCRATCH.", parse=_line)
    mask: str = setting("*", "Copy only files that match; without a slash it matches names at any depth.", parse=_line)
    created_after: str | None = setting(None, "Copy again what was copied before this date (UTC).", parse=_moment)

    def check(self) -> None:
        if without_secrets(self.source) != self.source:
            raise UserError("the source holds a secret, which would be saved; give credentials in the environment")


@dataclass(frozen=True, kw_only=True)
class Environment(Section):
    """Environment variables"""

    set: Mapping[str, str] = setting((), "Variables to set, those of config.sh too.", parse=_variables)
    keep: tuple[str, ...] = setting((), "Variables to pass on from your shell.", parse=_list_of(_variable, "[, ]+"))

    def check(self) -> None:
        for name, value in self.set.items():
            is_harmless = str(value).startswith(("/", "~/")) or str(value).lower() in ("0", "1", "true", "false")
            if is_secret_name(name) and not is_harmless:  # A path or a switch is no secret, whatever its name.
                raise UserError(
                    f"{name} would be written into the job script; export it, and list it under job.env.keep"
                )


@dataclass(frozen=True, kw_only=True)
class Container(Section):
    """A container for the ranks"""

    SHORTHAND = "image"
    image: str = setting(REQUIRED, "A SIF file, a folder, or an image's name.", parse=_line)
    runtime: str | None = setting(
        None, "Default: the first that is installed.", choices=("apptainer", "singularity", "podman", "docker")
    )
    binds: tuple[str, ...] = setting((), "More folders to show: HOST[:INSIDE[:ro]].", parse=_list_of(_line))
    gpus: bool | None = setting(None, "Show the GPUs. Default: where the node has an NVIDIA driver.")
    shm_size: str | None = setting(None, "Size of a private /dev/shm. Default: share the host's.", parse=_mebibytes)
    python: str | None = setting(None, "The Python in the image. Default: python3.", parse=_line)
    args: tuple[str, ...] = setting((), "More arguments for the runtime.", parse=_list_of(_line))


@dataclass(frozen=True, kw_only=True)
class Gateway(Section):
    """A login node to submit from"""

    SHORTHAND = "host"
    host: str = setting(REQUIRED, "[USER@]HOST, as for ssh.", parse=_matching(r"\w[\w.@:%-]*", "use HOST or USER@HOST"))
    root: str | None = setting(None, "The clone on that host. Default: the same path as here.", parse=_line)
    ssh_args: tuple[str, ...] = setting((), "More arguments for ssh.", parse=_list_of(_line))


@dataclass(frozen=True, kw_only=True)
class Mail(Section):
    """Notification"""

    SHORTHAND = "to"
    to: str = setting(REQUIRED, "The address.", parse=_matching(r"\w[\w.@+,'-]*", "use a mail address"))
    events: tuple[str, ...] = setting(
        ("end", "fail"),
        f"Any of {', '.join(MAIL_EVENTS)}.",
        parse=_list_of(_matching("|".join(MAIL_EVENTS), f"use any of {', '.join(MAIL_EVENTS)}"), "[, ]+"),
    )


@dataclass(frozen=True, kw_only=True)
class QueueRule(Section):
    """What one queue of a site offers"""

    queue: str = setting(REQUIRED, "The partition or queue.", parse=_line)
    max_time: float | None = setting(None, "Its longest time limit.", parse=_time, above=0)
    gpu_memory: str | None = setting(None, "Memory of its GPUs.", parse=_mebibytes)


@dataclass(frozen=True, kw_only=True)
class Job(Section):
    """The job"""

    PARTS: ClassVar[Mapping[str, type[Section]]] = {
        "env": Environment,
        "container": Container,
        "gateway": Gateway,
        "mail": Mail,
        "inputs": Input,
        "rules": QueueRule,
    }
    scheduler: str | None = setting(None, "Default: the one that is installed.", choices=SCHEDULERS)
    name: str | None = setting(
        None, "Name of the job and its run folder. Default: RUN_NAME, else the recipe's.",
        parse=_matching(r"(?!\.\.?$)[^\x00-\x1f/]+", "use one line of text without a slash"),
    )  # fmt: skip
    account: str | None = setting(None, "Account to charge.", parse=_line)
    queue: str | None = setting(None, "Partition or queue. Default: by the rules.", parse=_line)
    qos: str | None = setting(None, "Slurm's quality of service.", parse=_line)
    priority: int | None = setting(None, "Higher runs sooner; users may only go below 0 at most sites.")
    nodes: int = setting(1, "Number of nodes.", at_least=1)
    ranks_per_node: int | None = setting(None, "Ranks on each node. Default: one for each GPU, else 1.", at_least=1)
    gpus: int = setting(0, "GPUs on each node.", at_least=0)
    gpu_type: str | None = setting(None, "Their type, as the scheduler names it.", parse=_word)
    gpu_memory: str | None = setting(
        None, "Memory that each GPU needs; the site's rules choose a queue by it.", parse=_mebibytes
    )
    cpus: int | None = setting(None, "CPUs for each rank.", at_least=1)
    memory: str | None = setting(None, "Memory on each node, such as 64G.", parse=_mebibytes)
    time_limit: float | None = setting(None, "Length of one allocation: 12h, 12:00:00.", parse=_time, above=0)
    max_time: float | None = setting(None, "The site's cap on the time limit.", parse=_time, above=0)
    constraints: tuple[str, ...] = setting((), "Features or resources that every node needs.", parse=_list_of(_line))
    exclude: tuple[str, ...] = setting((), "Nodes to avoid.", parse=_list_of(_host, r"[, ]+(?![^\[]*\])"))
    after: str | None = setting(
        None, "Id of a job that must end first.", parse=_matching(r"\w[\w.\[\]-]*", "use a job's id")
    )
    retries: int | None = setting(None, "Tries after a crash. Default: MAX_RETRIES.", at_least=0)
    parallel_environment: str = setting("mpi", "Grid Engine's parallel environment.", parse=_word)
    scheduler_args: tuple[str, ...] = setting((), "More arguments for sbatch or qsub.", parse=_list_of(_line))
    workdir: str | None = setting(None, "Where the job starts. Default: here, or the gateway's clone.", parse=_line)
    env: Environment | None = setting(None, "Environment variables.", parse=_part)
    container: Container | None = setting(None, "A container for the ranks.", parse=_part)
    gateway: Gateway | None = setting(None, "A login node to submit from.", parse=_part)
    mail: Mail | None = setting(None, "Notification.", parse=_part)
    inputs: tuple[Input, ...] = setting((), "Data to copy to each node.", parse=_part)
    rules: tuple[QueueRule, ...] = setting((), "The site's queues, in order of preference.", parse=_part)

    def check(self) -> None:
        if self.gpu_type and not self.gpus:
            raise UserError("gpu_type is set, but no GPUs are asked for; set job.gpus")
        destinations = [entry.destination.rstrip("/") for entry in self.inputs]
        if len(set(destinations)) < len(destinations):
            raise UserError("two inputs have the same destination; give each its own folder")


def normalised(section: type[Section], value: Any, key: tuple[Any, ...]) -> Any:
    """Check the keys of a section, and spell out shorthands so that recipes merge key by key."""
    if section.SHORTHAND and isinstance(value, str):
        return {section.SHORTHAND: value} if value else None
    if not isinstance(value, Mapping):
        raise BadKeyError(key, f"use keys such as `{next(iter(declarations(section)))}:` here")
    result = dict(value)
    for name, item in value.items():
        if name not in declarations(section):
            hint = suggestion(name, declarations(section)) or f"; use one of {', '.join(declarations(section))}"
            raise BadKeyError((*key, name), f"unknown key{hint}")
        part = section.PARTS.get(name)
        if part and item is not None and declarations(section)[name].default == ():
            items = item if isinstance(item, list) else [item]
            result[name] = [normalised(part, entry, (*key, name, index)) for index, entry in enumerate(items)]
        elif part and item is not None:
            result[name] = normalised(part, item, (*key, name))
    return result


def build(section: type[Section], values: Mapping[str, Any], key: tuple[Any, ...]) -> Any:
    """Make a section from normalised values. An empty value means the default."""
    given = {}
    for name, declared in declarations(section).items():
        value, part = values.get(name), section.PARTS.get(name)
        if value is None:
            if declared.default is REQUIRED:
                raise BadKeyError(key, f"`{name}` is needed: {declared.rule.help}")
        elif part and isinstance(value, list):
            given[name] = tuple(build(part, entry, (*key, name, index)) for index, entry in enumerate(value))
        elif part:
            given[name] = build(part, value, (*key, name))
        else:
            try:
                given[name] = checked(declared, value)
            except BadValueError as error:
                raise BadKeyError((*key, name), error.problem) from None
    try:
        return section(**given)
    except UserError as error:
        raise BadKeyError(key, str(error)) from None
