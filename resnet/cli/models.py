"""The commands that use a trained model. Each imports its work only after its flags are read, so help is quick."""

from collections.abc import Sequence

from resnet.cli import flags
from resnet.comm.joining import joined
from resnet.config.export import ExportConfig
from resnet.config.inference import CompareConfig, EvaluateConfig, ExplainConfig, ReportConfig
from resnet.config.predict import FeaturesConfig, PredictConfig
from resnet.config.review import ReviewConfig

_EVALUATE_USAGE = """usage: resnet evaluate --model_dir=M [--data_dir=D] [flags]

Print a model's metrics as JSON, and write them with a table per class and thresholds for `resnet predict`.
Start it under horovodrun, mpiexec or srun for several ranks."""


def evaluate_command(argv: Sequence[str]) -> int:
    config = flags.parse(EvaluateConfig, argv, _EVALUATE_USAGE)
    from resnet.inference.evaluate import evaluate_model

    with joined(config.stall_timeout) as world:
        evaluate_model(config, world)
    return 0


_PREDICT_USAGE = """usage: resnet predict --model_dir=M [flags] [IMAGE | FOLDER | LIST.txt]...

Name the classes of each image, with scores. An unreadable image is reported, and the rest go on.
With an output file, the same command resumes. Under mpirun or srun the ranks share the images."""


def predict_command(argv: Sequence[str]) -> int:
    config, arguments = flags.parse_with_arguments(PredictConfig, argv, _PREDICT_USAGE)
    from resnet.predict import predict
    from resnet.predict.sharing import world_for

    with joined(config.stall_timeout, lambda: world_for(config.share_work)) as world:
        predict(config, arguments, world)
    return 0


_EXPLAIN_USAGE = """usage: resnet explain --model_dir=M [flags] [IMAGE | FOLDER | LIST.txt]...

Draw where the model sees each class that it predicts, in one PNG file for each image."""


def explain_command(argv: Sequence[str]) -> int:
    config, arguments = flags.parse_with_arguments(ExplainConfig, argv, _EXPLAIN_USAGE)
    from resnet.inference.explain import explain

    explain(config, arguments)
    return 0


_FEATURES_USAGE = """usage: resnet features --model_dir=M [flags] [IMAGE | FOLDER | LIST.txt]...

Write the pooled features of each image, as text or NumPy. An unreadable image is reported, and the rest go on.
With an output file, the same command resumes. Under mpirun or srun the ranks share the images."""


def features_command(argv: Sequence[str]) -> int:
    config, arguments = flags.parse_with_arguments(FeaturesConfig, argv, _FEATURES_USAGE)
    from resnet.predict import predict
    from resnet.predict.sharing import world_for

    with joined(config.stall_timeout, lambda: world_for(config.share_work)) as world:
        predict(config, arguments, world)
    return 0


_EXPORT_USAGE = """usage: resnet export --model_dir=M --output=FOLDER | FILE.onnx | FILE.tflite [--format=torch] [flags]

Write a SavedModel, ONNX, LiteRT, or a folder for PyTorch and timm. Each holds the class names and the thresholds, and
is checked against `predict`. With --quantize=int8 the ONNX file is calibrated on the run's records, and the mAP that
it loses is reported."""


def export_command(argv: Sequence[str]) -> int:
    config = flags.parse(ExportConfig, argv, _EXPORT_USAGE)
    from resnet.export import export

    export(config)
    return 0


_REPORT_USAGE = """usage: resnet report --model_dir=M [flags]

Write one self-contained HTML page: the run's curves, AP per class, and the most confident mistakes.
It scores the validation records, on several ranks if started under horovodrun, mpiexec or srun."""


def report_command(argv: Sequence[str]) -> int:
    config = flags.parse(ReportConfig, argv, _REPORT_USAGE)
    from resnet.report import write_report

    with joined(config.stall_timeout) as world:
        write_report(config, world)
    return 0


_REVIEW_USAGE = """usage: resnet review --model_dir=M [--unlabelled=DIR] [flags]

Rank the likely wrong labels of the training and validation pictures, and write them to review.csv and review.html.
On that page you accept or reject each, and save a file for the --corrections of `fit` and `data build`."""


def review_command(argv: Sequence[str]) -> int:
    config = flags.parse(ReviewConfig, argv, _REVIEW_USAGE)
    from resnet.comm.runtime import start_tensorflow

    with joined(config.stall_timeout) as world:
        start_tensorflow(world)  # It must be set up before the package imports it.
        from resnet.review import review

        review(config, world)
    return 0


_COMPARE_USAGE = """usage: resnet compare [flags] RUN...

Print the settings in which runs differ, and their scores. Runs that differ only in seed or fold share a row, with the
mean and the standard deviation. An HTML page has the same table, and the curves of all runs together."""


def compare_command(argv: Sequence[str]) -> int:
    config, arguments = flags.parse_with_arguments(CompareConfig, argv, _COMPARE_USAGE)
    from resnet.report.compare import compare

    compare(config, arguments)
    return 0
