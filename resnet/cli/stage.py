"""`resnet stage`."""

import socket
from collections.abc import Sequence
from pathlib import Path

from resnet.cli import flags
from resnet.config.job import Input
from resnet.config.stage import StageConfig
from resnet.launch.plan import inputs_from_json

USAGE = """usage: resnet stage --source=PATH_OR_URL --destination=DIR [flags]

Copy data to this node, keeping the copies that are still fresh. A job does this on each node for its job.inputs."""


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
