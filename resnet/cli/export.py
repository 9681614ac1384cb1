"""`resnet export`."""

from collections.abc import Sequence

from resnet.cli import flags
from resnet.config.export import ExportConfig

USAGE = """usage: resnet export --model_dir=M --output=FOLDER | FILE.onnx [flags]

Write a SavedModel that takes encoded images, or ONNX that takes pixels. Each holds the class names.
With --quantize=int8 the ONNX file is calibrated on the run's records, and the mAP that it loses is reported."""


def main(argv: Sequence[str]) -> int:
    config = flags.parse(ExportConfig, argv, USAGE)
    from resnet.export import export

    export(config)
    return 0
