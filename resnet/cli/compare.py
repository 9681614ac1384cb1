"""`resnet compare`."""

from collections.abc import Sequence

from resnet.cli import flags
from resnet.config.inference import CompareConfig

USAGE = """usage: resnet compare [flags] RUN...

Print the settings in which runs differ, and their scores. Runs that differ only in seed or fold share a row, with the
mean and the standard deviation. An HTML page has the same table, and the curves of all runs together."""


def main(argv: Sequence[str]) -> int:
    given, arguments = flags.read_flags(CompareConfig, argv, USAGE)
    config = flags.build(CompareConfig, given)
    from resnet.report.compare import compare

    compare(config, arguments)
    return 0
