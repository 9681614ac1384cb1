"""`resnet data build`."""

from collections.abc import Sequence
from dataclasses import dataclass

from resnet.cli import flags
from resnet.cli.ranks import joined
from resnet.config.build import BuildSettings
from resnet.config.execution import RankSettings

USAGE = """usage: resnet data build --list=LABELS [--images=DIR] --output=DIR [flags]
       resnet data build --images=FOLDER_PER_CLASS --output=DIR [flags]

Write shuffled shards of TFRecords. The same command resumes an interrupted build.
Under mpirun or srun the ranks share the shards."""


@dataclass(frozen=True, kw_only=True)
class BuildFlags(RankSettings, BuildSettings):
    pass


def main(argv: Sequence[str]) -> int:
    settings = flags.parse(BuildFlags, argv, USAGE)
    from resnet.prepare.build import build

    with joined(settings.stall_timeout) as world:
        summary = build(settings, world)
    if world.is_root:
        print(summary)
    return 0
