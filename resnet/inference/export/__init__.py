"""`resnet export`: a model that runs without this package."""

import logging
from pathlib import Path

from resnet.comm.runtime import start_tensorflow
from resnet.config.export import ExportConfig
from resnet.errors import import_extra
from resnet.inference.export.folder import replacing_export
from resnet.inference.outputs import open_output, refuse_overwriting
from resnet.inference.weights import read_model

log = logging.getLogger(__name__)


def export(config: ExportConfig) -> None:
    refuse_overwriting(config.output, [config.model_dir, config.dictionary])
    if config.is_onnx:
        import_extra("onnx", "onnx")
        from resnet.inference.export.onnx_model import build_onnx

        with open_output(config.output) as file:
            file.write(build_onnx(read_model(config), config.resize).SerializeToString())
    else:
        with replacing_export(Path(config.output)) as folder:
            model = read_model(config)
            start_tensorflow()
            from resnet.inference.export.saved_model import write_saved_model

            write_saved_model(model, folder)
    log.info("Wrote %s", config.output)
