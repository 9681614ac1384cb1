"""`resnet data build`."""

from collections.abc import Sequence

from resnet.cli import flags
from resnet.comm.world import join
from resnet.config.build import BuildSettings

USAGE = """usage: resnet data build --list=LABELS [--images=DIR] --output=DIR [flags]
       resnet data build --images=FOLDER_PER_CLASS --output=DIR [flags]

Write shuffled shards of TFRecords. The same command resumes an interrupted build.
Under mpirun or srun the ranks share the shards."""


def main(argv: Sequence[str]) -> int:
    settings = flags.parse(BuildSettings, argv, USAGE)
    from resnet.prepare.build import build

    world = join()
    summary = build(settings, world)
    if world.is_root:
        print(summary)
    return 0
