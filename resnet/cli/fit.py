"""`resnet fit`."""

from collections.abc import Sequence

from resnet.cli import flags
from resnet.cli.train import run_stoppable
from resnet.config.fit import FitFlags, FitRequest, ZeroShotRequest, is_zero_shot

USAGE = """usage: resnet fit --list=LABELS [--images=DIR] --model_dir=DIR [--budget=10m] [flags]
       resnet fit --data_dir=RECORDS --model_dir=DIR [--budget=10m] [flags]
       resnet fit --dictionary=NAMES --model_dir=DIR [flags]

Build records, choose settings to suit the data, the machine and the time, train, tune thresholds and write the report.
Any flag overrides a choice. The same command resumes. Start it under horovodrun, mpiexec or srun for several ranks.
With a dictionary and no pictures, the model is made from the class names alone.
Exit status: 0 finished, 75 stopped and resumable, 2 a mistake to correct, others a crash."""


def main(argv: Sequence[str]) -> int:
    given, arguments = flags.read_flags(FitFlags, argv, USAGE, {"config": "A recipe whose settings override choices."})
    flags.refuse_arguments(arguments)
    if is_zero_shot(given):
        names = ZeroShotRequest.of(given)
        from resnet.fitting.zero_shot import fit_zero_shot

        fit_zero_shot(names)
        return 0
    request = FitRequest.of(given)
    from resnet.fitting.run import fit

    return run_stoppable(lambda: fit(request))
