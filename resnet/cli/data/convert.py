"""`resnet data convert`."""

from collections.abc import Sequence

from resnet.cli.data.folder import parse_with_folder
from resnet.cli.ranks import joined
from resnet.config.inspection import ConvertSettings

USAGE = """usage: resnet data convert DIR --output=DIR

Copy TFRecords that are compressed with GZIP or ZLIB into plain ones, which training can read in any order."""


def main(argv: Sequence[str]) -> int:
    settings = parse_with_folder(ConvertSettings, argv, USAGE)
    from resnet.prepare.convert import convert

    with joined(settings.stall_timeout) as world:
        records = convert(settings, world)
    if world.is_root:
        print(f"{records} records written to {settings.output}")
    return 0
