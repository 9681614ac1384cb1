"""`resnet compile`."""

from collections.abc import Sequence

from resnet.cli import flags
from resnet.comm.runtime import start_tensorflow
from resnet.config.declare import Settings

USAGE = """usage: resnet compile

Compile the kernels that make training on a CPU faster. It takes under a minute, and scripts/setup.sh does it for you.
$CXX names the compiler. The libraries go into the environment, or into $RESNET_KERNELS_DIR."""


def main(argv: Sequence[str]) -> int:
    flags.parse(Settings, argv, USAGE)
    start_tensorflow()
    from resnet.model.kernels.build import compile_missing

    for path in compile_missing():
        print(path)
    return 0
