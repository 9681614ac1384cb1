"""`resnet export`: a model that runs without this package."""

import logging
from pathlib import Path

from resnet.comm.runtime import start_tensorflow
from resnet.config.export import ExportConfig
from resnet.errors import import_extra
from resnet.export.description import check_replaceable, replacing_export
from resnet.guard import Outputs
from resnet.inference.outputs import as_files, check_output_folder, inputs_of, is_stream, open_output, writing
from resnet.inference.weights import read_model

log = logging.getLogger(__name__)


def export(config: ExportConfig) -> None:
    if not config.is_onnx:
        with writing(config.output):
            check_replaceable(Path(config.output))
    output = Outputs("export", as_files(config.output, "onnx"), inputs_of(config), config.overwrite).guard()
    if config.is_onnx:
        import_extra("onnx", "onnx")
        if not is_stream(config.output):
            check_output_folder(Path(config.output).parent)
        content = _int8_onnx(config) if config.quantize else _float_onnx(config)
        with output.replacing(), open_output(config.output) as file:
            file.write(content)
    else:
        with output.replacing(), replacing_export(Path(config.output)) as folder:
            model = read_model(config)
            start_tensorflow()
            from resnet.export.saved_model import write_saved_model

            write_saved_model(model, folder)
    log.info("Wrote %s", config.output)


def _float_onnx(config: ExportConfig) -> bytes:
    from resnet.export.onnx_model import build_onnx

    return build_onnx(read_model(config), config.resize).SerializeToString()


def _int8_onnx(config: ExportConfig) -> bytes:
    import_extra("onnxruntime", "onnx")
    model = read_model(config)
    threads = start_tensorflow().threads  # TensorFlow decodes the records.
    from resnet.export.int8 import build_int8

    return build_int8(config, model, threads).SerializeToString()
