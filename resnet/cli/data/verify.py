"""`resnet data verify`."""

from collections.abc import Sequence

from resnet.cli.data.folder import parse_with_folder
from resnet.cli.ranks import joined
from resnet.comm.world import SharedError
from resnet.config.inspection import VerifySettings

USAGE = """usage: resnet data verify DIR [flags]

Check every checksum and label, and decode every image as training does. Exit status 2 if anything is wrong."""


def main(argv: Sequence[str]) -> int:
    settings = parse_with_folder(VerifySettings, argv, USAGE)
    from resnet.prepare.verify import verify
    from resnet.records.text import printable

    with joined(settings.stall_timeout) as world:
        findings = verify(settings, world)
    if world.is_root:
        print("\n".join(map(printable, findings.problems)) or f"{findings.records} records checked: all are good")
    if findings.count:
        listed = (
            "listed above" if findings.count == len(findings.problems) else f"the first {len(findings.problems)} listed"
        )
        raise SharedError(
            f"problems in {settings.data_dir}: {findings.count} ({listed}); {findings.records} records were read"
        )
    return 0
