"""`resnet stage`."""

import socket
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from resnet.cli import flags
from resnet.config.declare import Settings, setting
from resnet.config.job import Input
from resnet.errors import UserError
from resnet.launch.plan import inputs_from_json

USAGE = """usage: resnet stage --source=PATH_OR_URL --destination=DIR [flags]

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


def main(argv: Sequence[str]) -> int:
    config = flags.parse(StageConfig, argv, USAGE)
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
