"""`resnet features`."""

from collections.abc import Sequence

from resnet.cli import flags
from resnet.cli.ranks import joined
from resnet.config.predict import FeaturesConfig

USAGE = """usage: resnet features --model_dir=M [flags] [IMAGE | FOLDER | LIST.txt]...

Write the pooled features of each image, as text or NumPy. An unreadable image is reported, and the rest go on.
With an output file, the same command resumes. Under mpirun or srun the ranks share the images."""


def main(argv: Sequence[str]) -> int:
    given, arguments = flags.read_flags(FeaturesConfig, argv, USAGE)
    config = flags.build(FeaturesConfig, given)
    from resnet.predict import extract_features
    from resnet.predict.sharing import world_for

    with joined(config.stall_timeout, lambda: world_for(config.share_work)) as world:
        extract_features(config, arguments, world)
    return 0
