"""Settings of `resnet predict` and `resnet features`."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from resnet.config.declare import setting
from resnet.config.inference import FROM_WEIGHTS, BatchSettings, ListingSettings, WeightsSettings
from resnet.config.shared import overwrite_setting
from resnet.errors import UserError


@dataclass(frozen=True, kw_only=True)
class ImageSettings(ListingSettings, BatchSettings):
    """Results"""

    output: str | None = setting(None, "File for the results. Default: standard output.")
    overwrite: bool = overwrite_setting()
    result: str | None = setting(None, "As --output, and selects --format=original.")
    share_work: bool | None = setting(
        None,
        "Share the images among a launcher's ranks. Default: yes, unless the launcher starts a script that runs the "
        "command.",
    )

    IGNORED: ClassVar[Mapping[str, str]] = {**WeightsSettings.IGNORED, "class_num": FROM_WEIGHTS}

    def check(self) -> None:
        if self.output and self.result:
            raise UserError("--output and --result both name the file for the results; give one of them")

    def chosen_format(self, by_suffix: Mapping[str, str], is_original: bool) -> str:
        suffix = Path(self.output or self.result or "").suffix.lower()
        return by_suffix.get(suffix) or ("original" if is_original else "text")


@dataclass(frozen=True, kw_only=True)
class PredictConfig(ImageSettings):
    """Predictions"""

    format: str | None = setting(
        None,
        "Default: by the suffix of the output, else text. original has the output and the preprocessing of Tencent's "
        "scripts.",
        choices=("text", "jsonl", "csv", "original"),
    )
    top_k: int | None = setting(None, "The most classes for an image. Default: 5; all with a threshold.", at_least=1)
    top_k_pred: int | None = setting(None, "As --top_k, and selects --format=original.", at_least=1)
    threshold: float | None = setting(None, "Keep only classes that score at least this.", at_least=0, at_most=1)
    thresholds: str | None = setting(None, "The thresholds.json of `resnet evaluate`: a threshold for each class.")


@dataclass(frozen=True, kw_only=True)
class FeaturesConfig(ImageSettings):
    """Features"""

    format: str | None = setting(
        None,
        "Default: by the suffix of the output, else text. original has the output and the preprocessing of Tencent's "
        "scripts.",
        choices=("text", "npy", "npz", "original"),
    )
