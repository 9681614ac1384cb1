"""`resnet explain`."""

from collections.abc import Sequence

from resnet.cli import flags
from resnet.config.inference import ExplainConfig

USAGE = """usage: resnet explain --model_dir=M [flags] [IMAGE | FOLDER | LIST.txt]...

Draw where the model sees each class that it predicts, in one PNG file for each image."""


def main(argv: Sequence[str]) -> int:
    given, arguments = flags.read_flags(ExplainConfig, argv, USAGE)
    config = flags.build(ExplainConfig, given)
    from resnet.inference.explain import explain

    explain(config, arguments)
    return 0
