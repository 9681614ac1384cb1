"""`resnet export`: a model that runs without this package."""

import dataclasses
import logging
from pathlib import Path

from resnet.comm.runtime import start_tensorflow
from resnet.config.export import FILE_ENDINGS, ExportConfig
from resnet.errors import import_extra
from resnet.export.decisions import thresholds_for
from resnet.export.description import check_replaceable, replacing_export
from resnet.guard import Outputs
from resnet.inference.outputs import as_files, check_output_folder, inputs_of, is_stream, open_output, writing
from resnet.inference.selection import Thresholds
from resnet.inference.unfamiliar import LACKING
from resnet.inference.weights import read_model
from resnet.model.pretrained import Pretrained

log = logging.getLogger(__name__)


def export(config: ExportConfig, model: Pretrained | None = None, thresholds: Thresholds = None) -> None:
    """A `model` and `thresholds` take the place of those that `config` names."""
    is_file = config.kind in FILE_ENDINGS
    if not is_file:
        with writing(config.output):
            check_replaceable(Path(config.output))
    output = Outputs("export", as_files(config.output, config.kind), inputs_of(config), config.overwrite).guard()
    for module in ["onnx"] * (config.kind == "onnx") + ["onnxruntime"] * bool(config.quantize):
        import_extra(module, "onnx")
    if not (is_file and is_stream(config.output)):
        check_output_folder(Path(config.output).parent)
    model = model or read_model(config)
    model = dataclasses.replace(model, cuts=thresholds_for(model, config.model_dir, thresholds or config.thresholds))
    if not model.unfamiliar:
        log.info(LACKING)
    threads = start_tensorflow().threads
    from resnet.export.checking import check_export

    if is_file:
        check_export(config, model, content := _as_bytes(config, model, threads))
        with output.replacing(), open_output(config.output) as file:
            file.write(content)
    else:
        with output.replacing(), replacing_export(Path(config.output)) as folder:
            _write_folder(config, model, folder)
            check_export(config, model, folder)
    log.info("Wrote %s", config.output)


def _as_bytes(config: ExportConfig, model: Pretrained, threads: int) -> bytes:
    if config.kind == "litert":
        from resnet.export.litert import build_litert

        return build_litert(model)
    if config.quantize:
        from resnet.export.int8 import build_int8

        return build_int8(config, model, threads).SerializeToString()
    from resnet.export.onnx_model import build_onnx

    return build_onnx(model, config.resize).SerializeToString()


def _write_folder(config: ExportConfig, model: Pretrained, folder: Path) -> None:
    from resnet.export.saved_model import write_saved_model
    from resnet.export.timm import write_timm_folder

    if config.kind == "torch":
        write_timm_folder(model, config.model_dir, folder)
    else:
        write_saved_model(model, folder)
