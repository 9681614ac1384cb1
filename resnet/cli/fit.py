"""`resnet fit`."""

from collections.abc import Sequence

from resnet.cli import flags
from resnet.cli.train import run_stoppable
from resnet.config.fit import FitFlags, FitRequest

USAGE = """usage: resnet fit --list=LABELS [--images=DIR] --model_dir=DIR [--budget=10m] [flags]
       resnet fit --data_dir=RECORDS --model_dir=DIR [--budget=10m] [flags]

Build records, choose settings to suit the data, the machine and the time, train, tune thresholds and write the report.
Any flag overrides a choice. The same command resumes. Start it under horovodrun, mpiexec or srun for several ranks.
Exit status: 0 finished, 75 stopped and resumable, 2 a mistake to correct, others a crash."""


def main(argv: Sequence[str]) -> int:
    given, arguments = flags.read_flags(FitFlags, argv, USAGE, {"config": "A recipe whose settings override choices."})
    flags.refuse_arguments(arguments)
    request = FitRequest.of(given)
    from resnet.fit.run import fit

    return run_stoppable(lambda: fit(request))
