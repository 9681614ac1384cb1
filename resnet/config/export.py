"""Settings of `resnet export`."""

from dataclasses import dataclass

from resnet.config.declare import REQUIRED, setting
from resnet.config.inference import WeightsSettings
from resnet.errors import UserError


@dataclass(frozen=True, kw_only=True)
class ExportConfig(WeightsSettings):
    """Export"""

    output: str = setting(REQUIRED, "The SavedModel's folder, or the ONNX file.")
    format: str | None = setting(
        None, "Default: onnx for a name that ends in .onnx, else savedmodel.", choices=("savedmodel", "onnx")
    )
    resize: bool = setting(True, "ONNX: crop and resize inside the model. False: it takes images of --image_size.")

    def check(self) -> None:
        if not self.output:
            raise UserError("--output is empty; name a folder, or a file that ends in .onnx")
        if not self.resize and not self.is_onnx:
            raise UserError("--resize=false is for ONNX only; drop it, or add --format=onnx")

    @property
    def is_onnx(self) -> bool:
        return self.format == "onnx" if self.format else self.output.lower().endswith(".onnx")
