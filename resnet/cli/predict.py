"""`resnet predict`."""

from collections.abc import Sequence

from resnet.cli import flags
from resnet.cli.ranks import joined
from resnet.config.predict import PredictConfig

USAGE = """usage: resnet predict --model_dir=M [flags] [IMAGE | FOLDER | LIST.txt]...

Name the classes of each image, with scores. An unreadable image is reported, and the rest go on.
With an output file, the same command resumes. Under mpirun or srun the ranks share the images."""


def main(argv: Sequence[str]) -> int:
    given, arguments = flags.read_flags(PredictConfig, argv, USAGE)
    config = flags.build(PredictConfig, given)
    from resnet.predict import predict
    from resnet.predict.sharing import world_for

    with joined(config.stall_timeout, lambda: world_for(config.share_work)) as world:
        predict(config, arguments, world)
    return 0
