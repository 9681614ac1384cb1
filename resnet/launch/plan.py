"""A plan says what a job runs. It is fixed at the job's first start, so later edits of a recipe cannot reach it."""

import dataclasses
import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from resnet.config import job
from resnet.config.job import Input
from resnet.config.secrets import concealed_in, holds_secret
from resnet.errors import UserError
from resnet.files import as_system_text, write_atomically

_READ_PATHS = ("data_dir", "pretrain_ckpt", "second_backbone")


@dataclasses.dataclass(frozen=True)
class JobPlan:
    """Only the snapshot that wrote a plan ever reads it, so its file needs no version."""

    settings: dict[str, Any]
    inputs: Sequence[Input]

    def save(self, path: Path) -> None:
        write_atomically(path, json.dumps({"settings": self.settings, "inputs": inputs_as_json(self.inputs)}, indent=1))

    @classmethod
    def load(cls, path: Path) -> "JobPlan":
        saved = json.loads(path.read_text(), object_hook=_with_system_text)
        return cls(saved["settings"], inputs_from_json(saved["inputs"]))

    def on_nodes(self, local_scratch: Path) -> dict[str, Any]:
        """Return the settings, with the paths of staged inputs pointing at the nodes' own copies."""
        root = stage_root(local_scratch, self.inputs)
        return self.settings | {
            name: str(root / self.settings[name]) for name in _READ_PATHS if self._is_staged(self.settings.get(name))
        }

    def outputs(self) -> list[str]:
        return [self.settings[name] for name in ("model_dir", "log_dir") if self.settings.get(name)]

    def stage_folders(self, local_scratch: Path) -> list[Path]:
        return [stage_root(local_scratch, self.inputs) / entry.destination for entry in self.inputs]

    def paths(self, local_scratch: Path) -> list[str]:
        """Return all that the job reads or writes."""
        sources = [entry.source.removeprefix("file://") for entry in self.inputs]
        read = filter(None, map(self.on_nodes(local_scratch).get, _READ_PATHS))
        return [*self.outputs(), *map(str, self.stage_folders(local_scratch)), *sources, *read]

    def _is_staged(self, path: str | None) -> bool:
        """Return whether this is a relative path that is a destination, lies in one, or holds one."""
        if not path or Path(path).is_absolute():
            return False
        places = [Path(entry.destination) for entry in self.inputs if not Path(entry.destination).is_absolute()]
        here = Path(os.path.normpath(path))
        return any(here.is_relative_to(place) or (here.parts and place.is_relative_to(here)) for place in places)


def stage_root(local_scratch: Path, inputs: Sequence[Input]) -> Path:
    """Jobs with the same inputs share a cache. Others stay apart, even with the same relative destination."""
    identity = [(absolute_source(entry.source), entry.destination, entry.mask) for entry in inputs]
    return local_scratch.absolute() / hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:12]


def absolute_source(source: str) -> str:
    return source if "://" in source else os.path.normpath(Path(source).absolute())


def refuse_secrets(values: Mapping[str, Any]) -> None:
    """Call this on whatever goes into a command line, a job script or a stored file."""
    for name, value in values.items():
        if holds_secret(str(value)):
            raise UserError(
                f"{name} holds a secret, which would be saved; export it and list it under job.env.keep, "
                "or give a signed URL as a source of job.inputs"
            )


def secrets_of(inputs: Sequence[Input]) -> dict[str, str]:
    """Return the variables that hold the queries of the sources."""
    return {name: os.environ[name] for entry in inputs for name in concealed_in(entry.source) if name in os.environ}


def inputs_as_json(inputs: Sequence[Input]) -> str:
    return json.dumps([dataclasses.asdict(entry) for entry in inputs]) if inputs else ""


def inputs_from_json(text: str) -> tuple[Input, ...]:
    try:
        values = {"inputs": json.loads(text or "[]", object_hook=_with_system_text)}
        return tuple(job.build(job.Job, job.normalised(job.Job, values, ("job",)), ("job",)).inputs)
    except (ValueError, RecursionError):
        raise UserError('--inputs takes JSON such as [{"source": "DIR", "destination": "DIR"}]') from None


def _with_system_text(values: dict[str, Any]) -> dict[str, Any]:
    """The JSON may have been written in another locale, as on a login node."""
    return {name: as_system_text(value) if isinstance(value, str) else value for name, value in values.items()}
