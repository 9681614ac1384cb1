"""Settings of the commands that use a trained model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from resnet.config.declare import REQUIRED, Alias, Settings, declarations, setting
from resnet.config.execution import InferenceSettings, RankSettings
from resnet.config.inputs import EVAL_FLIPS, INTERPOLATIONS
from resnet.config.model import Size, parse_size
from resnet.config.pictures import PictureSettings, channels_setting
from resnet.config.records import RecordSettings, keep_copies_setting
from resnet.config.shared import (
    checkpoint_setting,
    encoding_setting,
    max_rejects_setting,
    overwrite_setting,
    plugins_setting,
)
from resnet.config.train import TrainConfig
from resnet.errors import UserError, suggestion
from resnet.parts.views import VIEWS

FROM_WEIGHTS = "the weights tell it"


@dataclass(frozen=True, kw_only=True)
class _ModelSettings(Settings):
    """Model"""

    model_dir: str = setting(
        REQUIRED, "A model folder or checkpoint of ours, a TensorFlow 1 checkpoint, timm safetensors, or hf:NAME."
    )
    checkpoint: str | None = checkpoint_setting("that folder")
    dictionary: str | None = setting(None, "File of class names. Default: those in the checkpoint, else numbers.")
    plugins: str = plugins_setting()
    encoding: str | None = encoding_setting("the dictionary and lists")
    activation: str | None = setting(
        None, "What turns logits into scores. Default: as trained.", choices=("sigmoid", "softmax")
    )
    image_size: Size | None = setting(
        None, "What the network sees: the side of a square, or WIDTHxHEIGHT. Default: as trained.", parse=parse_size
    )
    view: str | None = setting(None, "How a picture is fitted to that size. Default: as trained.", registry=VIEWS)
    eval_crop: float | None = setting(
        None, "With --view=crop, the share of the short side to keep. Default: as trained.", above=0, at_most=1
    )
    interpolation: str | None = setting(None, "How pictures are resized. Default: as trained.", choices=INTERPOLATIONS)
    eval_flips: str | None = setting(None, "Mirror images to average over. Default: as trained.", choices=EVAL_FLIPS)

    ALIASES: ClassVar[Mapping[str, Alias]] = {
        "pretrain_ckpt": Alias("model_dir", "The same as --model_dir."),
        "eval_size": Alias("image_size", "The same as --image_size."),
    }
    IGNORED: ClassVar[Mapping[str, str]] = {
        "resnet_size": FROM_WEIGHTS,
        "data_format": "the layout changes no result",
        "visiable_gpu": "set CUDA_VISIBLE_DEVICES instead",
    }


@dataclass(frozen=True, kw_only=True)
class WeightsSettings(PictureSettings, _ModelSettings):
    pass


@dataclass(frozen=True, kw_only=True)
class BatchSettings(RankSettings, InferenceSettings, WeightsSettings):
    """Batches"""

    batch_size: int = setting(32, "Images in one pass of the network.", at_least=1, at_most=65536)


@dataclass(frozen=True, kw_only=True)
class ScoringSettings(RecordSettings, BatchSettings):
    """Data"""

    data_dir: str | None = setting(
        None, "Folder that holds val/, or the shards themselves. Default: the one that the model was trained on."
    )
    split: str | None = setting(
        None, "The split to score. Default: val, or else test.", choices=("val", "test", "train")
    )
    keep_copies: bool = keep_copies_setting()
    thresholds: str | None = setting(
        None, "A thresholds.json at which to compute precision, recall and F1. No new ones are tuned. Default: 0.5."
    )
    threshold_prior: float = setting(
        100.0,
        "How strongly each class's tuned threshold is pulled towards a shared one: with this many positives, halfway. "
        "0 is off.",
        at_least=0,
    )
    max_records: int | None = setting(None, "Score a fixed random sample of at most this many records.", at_least=1)
    max_rejects: float = max_rejects_setting()
    mask_thres: float | None = setting(
        None,
        "A label of at least this confidence counts as present. Default: as trained, else 0.7.",
        above=0,
        at_most=1,
    )


@dataclass(frozen=True, kw_only=True)
class EvaluateConfig(ScoringSettings):
    """Results"""

    output: str | None = setting(
        None,
        "Folder for the results. Default: evaluation/ in the model folder, or here if there is none to write in; "
        "other splits than val, and other settings than the model's, go to a folder below it.",
    )
    overwrite: bool = overwrite_setting()
    scores: str | None = setting(
        None,
        "File of each image's scores. Default: csv, for up to five million scores.",
        choices=("csv", "npz", "none"),
    )
    min_recall: str | None = setting(
        None,
        "Tune thresholds that keep this recall on new pictures: 0.95 for all classes, or dog:0.95,cat:0.9 for some. "
        "Default: the targets of the earlier thresholds; 0 drops those.",
    )
    min_precision: str | None = setting(None, "As --min_recall, for precision.")
    bootstrap: int = setting(
        200,
        "Most jackknife resamples for the 95% intervals; 0 is off. At most 1000 are used.",
        at_least=0,
        at_most=100_000,
    )


@dataclass(frozen=True, kw_only=True)
class ReportConfig(ScoringSettings):
    """Page"""

    output: str | None = setting(
        None, "The HTML file. Default: report.html in the model folder, or here if there is none to write in."
    )
    overwrite: bool = overwrite_setting()
    mistakes: int = setting(
        12, "Pictures of each kind of mistake, and heat maps; 0 leaves out all pictures.", at_least=0, at_most=500
    )
    curves_only: bool = setting(False, "Leave out what needs the model to be run: AP per class and mistakes.")
    figures: str | None = setting(
        None, "Also write each figure as PDF and SVG, each table as CSV and LaTeX, and methods.md to this folder."
    )


@dataclass(frozen=True, kw_only=True)
class CompareConfig(Settings):
    """Comparison"""

    output: str = setting("compare.html", "The HTML file.")
    overwrite: bool = overwrite_setting()
    checkpoint: str = setting("last", "Which evaluation of each run to show.", choices=("last", "best"))
    ignore: str = setting("", "Settings whose differences do not count, split by commas, such as data_dir.")

    @property
    def ignored(self) -> list[str]:
        return [name.strip() for name in self.ignore.split(",") if name.strip()]

    def check(self) -> None:
        for name in self.ignored:
            if name not in (known := declarations(TrainConfig)):
                raise UserError(f"--ignore: {name!r} is no setting of training{suggestion(name, known)}")


@dataclass(frozen=True, kw_only=True)
class ListingSettings(Settings):
    """Images"""

    list: str | None = setting(None, "File with an image's path at the start of each line; - is standard input.")
    images: str | None = setting(
        None,
        "A folder of images, or the folder that the paths in --list start from. A list file here selects "
        "--format=original.",
    )
    channels: str | None = channels_setting()
    max_rejects: float = max_rejects_setting()


@dataclass(frozen=True, kw_only=True)
class ExplainConfig(ListingSettings, WeightsSettings):
    """Heat maps"""

    output: str = setting("explanations", "Folder for the drawings.")
    overwrite: bool = overwrite_setting()
    top_k: int | None = setting(None, "The most classes for an image. Default: 12.", at_least=1, at_most=100)
    threshold: float | None = setting(
        None, "Explain the classes that score at least this. Default: 0.5, unless --top_k.", at_least=0, at_most=1
    )
    thresholds: str | None = setting(None, "The thresholds.json of `resnet evaluate`: a threshold for each class.")
    classes: str | None = setting(None, "Explain these, predicted or not: names or numbers, split by commas.")
