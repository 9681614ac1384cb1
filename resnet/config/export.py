"""Settings of `resnet export`."""

from dataclasses import dataclass
from pathlib import Path

from resnet.config.declare import REQUIRED, declarations, setting
from resnet.config.inference import ScoringSettings, WeightsSettings
from resnet.config.records import RecordSettings
from resnet.config.shared import overwrite_setting
from resnet.errors import UserError

FILE_ENDINGS = {"onnx": (".onnx",), "litert": (".tflite", ".lite", ".litert")}
_TITLES = {"savedmodel": "a SavedModel", "onnx": "ONNX", "litert": "LiteRT", "torch": "a folder for PyTorch"}
# Endings that promise a format. A SavedModel's folder may have any other, as in `model.v2`.
_FORMAT_ENDINGS = {
    *(".onnx", ".ort", ".tflite", ".lite", ".litert", ".pb", ".pbtxt", ".h5", ".hdf5", ".keras", ".ckpt", ".tfjs"),
    *(".pt", ".pth", ".pt2", ".pte", ".ptl", ".torchscript", ".safetensors", ".bin", ".gguf", ".npz", ".npy"),
    *(".mlmodel", ".mlpackage", ".engine", ".plan", ".trt", ".xml", ".json", ".pkl", ".pickle", ".joblib"),
    *(".zip", ".tar", ".gz", ".tgz"),
}


@dataclass(frozen=True, kw_only=True)
class _QuantizeSettings(RecordSettings, WeightsSettings):
    """Quantisation"""

    quantize: str | None = setting(
        None, "ONNX: put the backbone in integers, and report the mAP that this loses.", choices=("int8",)
    )
    data_dir: str | None = setting(
        None, "Folder with train/ to calibrate on and val/ to check on. Default: the one that the model was trained on."
    )
    calibration_records: int = setting(
        64, "Calibrate on a fixed random sample of this many training records.", at_least=1, at_most=1024
    )
    max_records: int = setting(5000, "Score a fixed random sample of at most this many validation records.", at_least=1)
    mask_thres: float | None = setting(
        None,
        "A label of at least this confidence counts as present. Default: as trained, else 0.7.",
        above=0,
        at_most=1,
    )


@dataclass(frozen=True, kw_only=True)
class ExportConfig(_QuantizeSettings):
    """Export"""

    output: str = setting(REQUIRED, "The file for ONNX or LiteRT, or else the folder.")
    overwrite: bool = overwrite_setting()
    format: str | None = setting(
        None,
        "Default: onnx for a name that ends in .onnx, litert for .tflite, else savedmodel.",
        choices=tuple(_TITLES),
    )
    resize: bool = setting(True, "ONNX: crop and resize inside the model. False: it takes images of --image_size.")
    thresholds: str | None = setting(
        None, "The thresholds.json for the decisions, or none. Default: the model's own, from `resnet evaluate`."
    )

    def check(self) -> None:
        if not self.output:
            raise UserError("--output is empty; name a folder, or a file that ends in .onnx")
        if not self.resize and self.kind not in FILE_ENDINGS:
            raise UserError("--resize=false is for ONNX only; drop it, or add --format=onnx")
        if self.quantize and self.kind != "onnx":
            raise UserError("--quantize is for ONNX only; drop it, or give an --output that ends in .onnx")
        ending = Path(self.output).suffix.lower()
        if ending in _FORMAT_ENDINGS and ending not in FILE_ENDINGS.get(self.kind, ()):
            raise UserError(
                f"--output={self.output} promises a {ending} file, but {_TITLES[self.kind]} would be written; name a "
                "file that ends in .onnx or .tflite, or a folder for a SavedModel or for --format=torch"
            )
        for name, declared in declarations(_QuantizeSettings).items():
            is_unused = not self.quantize and name not in (*declarations(WeightsSettings), "data_dir")
            if is_unused and getattr(self, name) != declared.default:
                raise UserError(f"--{name} is only for quantising; drop it, or add --quantize=int8")

    @property
    def kind(self) -> str:
        by_ending = (kind for kind, endings in FILE_ENDINGS.items() if self.output.lower().endswith(endings))
        return self.format or next(by_ending, "savedmodel")

    def scoring_settings(self) -> ScoringSettings:
        shared = declarations(ScoringSettings).keys() & vars(self).keys()
        return ScoringSettings(**{name: getattr(self, name) for name in shared})
