"""`resnet report`."""

from collections.abc import Sequence

from resnet.cli import flags
from resnet.cli.ranks import joined
from resnet.config.inference import ReportConfig

USAGE = """usage: resnet report --model_dir=M [flags]

Write one self-contained HTML page: the run's curves, AP per class, and the most confident mistakes.
It scores the validation records, on several ranks if started under horovodrun, mpiexec or srun."""


def main(argv: Sequence[str]) -> int:
    config = flags.parse(ReportConfig, argv, USAGE)
    from resnet.report import write_report

    with joined(config.stall_timeout) as world:
        write_report(config, world)
    return 0
