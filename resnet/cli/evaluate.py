"""`resnet evaluate`."""

from collections.abc import Sequence

from resnet.cli import flags
from resnet.cli.ranks import joined
from resnet.config.inference import EvaluateConfig

USAGE = """usage: resnet evaluate --model_dir=M [--data_dir=D] [flags]

Print a model's metrics as JSON, and write them with a table per class and thresholds for `resnet predict`.
Start it under horovodrun, mpiexec or srun for several ranks."""


def main(argv: Sequence[str]) -> int:
    config = flags.parse(EvaluateConfig, argv, USAGE)
    from resnet.inference.evaluate import evaluate_model

    with joined(config.stall_timeout) as world:
        evaluate_model(config, world)
    return 0
