"""Settings of `resnet fit`, and which of them go to the build and which to the trainer."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

from resnet.config.build import BuildSettings
from resnet.config.declare import Alias, Settings, declarations, setting
from resnet.config.durations import parse_seconds
from resnet.config.inputs import AugmentSettings, GrowthSettings
from resnet.config.shared import overwrite_setting
from resnet.config.train import LossSettings, OptimizerSettings, TrainConfig, TrainSettings, load_recipe
from resnet.errors import UserError

_LEAST_BUDGET, _VAL_FRACTION = 30, 0.15
_VAL_FLAGS = ("val_list", "val_images", "val_sheet", "split_column", "folds", "splits_from")
_VIEW_FLAGS = {"image_size", "view", "interpolation", "eval_crop", "eval_size", "eval_flips"}
# These matter only to gradient steps, so whoever gives one wants some.
STEP_FLAGS = {
    *declarations(LossSettings).keys() - {"mask_thres"},
    *declarations(OptimizerSettings),
    *{*declarations(AugmentSettings), *declarations(GrowthSettings)} - _VIEW_FLAGS,
    *("freeze_stages", "FixBlock2", "freeze_bn", "cache_features", "head_dropout", "recompute_bn", "early_stopping"),
}
_OF_FIRST_WEIGHTS = (
    *("pretrain_ckpt", "checkpoint", "second_backbone", "restore"),
    *("head_bias", "prototypes", "name_prior", "max_names", "feature_precision"),
)
_OF_PICTURES = ("list", "images", "indexs", "corrections", "data_dir", "config")  # A recipe may name records.
_ZERO_SHOT_VIEW = _VIEW_FLAGS - {"eval_size"}
_OF_ZERO_SHOT = {
    *("dictionary", "encoding", "label_offset", "single_label", "pretrain_ckpt", *_ZERO_SHOT_VIEW),
    *("model_dir", "overwrite", "budget", "stall_timeout"),
}


@dataclass(frozen=True, kw_only=True)
class BudgetSettings(Settings):
    """Budget"""

    budget: float = setting(
        600.0, "Time from the command's start to its end: 600, 10m, 2h.", parse=parse_seconds, at_least=_LEAST_BUDGET
    )
    output: str | None = setting(None, "Folder for the records. Default: records/ in --model_dir.", short="tfs")
    overwrite: bool = overwrite_setting()


@dataclass(frozen=True, kw_only=True)
class FitFlags(BudgetSettings, BuildSettings, TrainSettings):
    """This only names the flags, and is never built."""

    ALIASES: ClassVar[Mapping[str, Alias]] = {**BuildSettings.ALIASES, **TrainConfig.ALIASES}
    IGNORED: ClassVar[Mapping[str, str]] = TrainConfig.IGNORED


@dataclass(frozen=True)
class FitRequest:
    budget: float
    build: BuildSettings | None
    given: Mapping[str, Any]  # These settings of training override every choice.
    model_dir: Path
    overwrite: bool = False
    recipe: str | None = None  # This is the value of --config.

    @classmethod
    def of(cls, flags: Mapping[str, Any]) -> Self:
        given = dict(flags)
        if recipe := given.pop("config", None):
            own = {name: given[name] for name in given.keys() & declarations(TrainConfig).keys()}
            given = load_recipe(recipe, own).settings | given
        budget, build = given.pop("budget", BudgetSettings.budget), None
        overwrite = given.pop("overwrite", False)
        for_build = [name for name in given if name in declarations(BuildSettings)]
        only_for_build = [name for name in for_build if name not in declarations(TrainConfig)]
        model_dir = Path(TrainConfig(model_dir=given.pop("model_dir", TrainConfig.model_dir)).model_dir)
        if given.get("data_dir"):
            if only_for_build:
                raise UserError(f"--{only_for_build[0]} is for building records, but --data_dir has some; drop one")
        elif not only_for_build:
            raise UserError(
                "give --list=LABELS, --images=DIR with a folder per class, --data_dir=RECORDS, "
                "or only the class names as --dictionary=FILE"
            )
        else:
            settings = {name: given.pop(name) for name in for_build}
            settings["output"] = settings.get("output") or str(model_dir / "records")
            if settings.get("stratify") and not any(map(settings.get, _VAL_FLAGS)):
                settings.setdefault("val_fraction", _VAL_FRACTION)  # The trainer's own split is not stratified.
            build = BuildSettings(**settings, overwrite=overwrite)
            given["data_dir"] = build.output
        # Making a TrainConfig also checks the flags.
        given["data_dir"] = str(Path(TrainConfig(**given).data_dir or "").absolute())
        return cls(budget, build, given, model_dir, overwrite, recipe)


@dataclass(frozen=True)
class ZeroShotRequest:
    """A fit from class names alone."""

    dictionary: Path
    encoding: str | None
    label_offset: int
    single_label: bool
    weights: str | None
    view: Mapping[str, Any]  # These fields of the model's description were given.
    model_dir: Path
    overwrite: bool
    stall_timeout: float

    @classmethod
    def of(cls, flags: Mapping[str, Any]) -> Self:
        if unused := sorted(flags.keys() - _OF_ZERO_SHOT):
            raise UserError(
                f"--{unused[0]} does not apply to a fit from class names alone; drop it, or give labels as --list"
            )
        asked = TrainConfig(**{name: flags[name] for name in flags.keys() & declarations(TrainConfig).keys()})
        return cls(
            dictionary=Path(flags["dictionary"]),
            encoding=flags.get("encoding"),
            label_offset=flags.get("label_offset") or 0,
            single_label=bool(flags.get("single_label")),
            weights=asked.pretrain_ckpt,
            view={name: value for name in flags.keys() & _ZERO_SHOT_VIEW if (value := getattr(asked, name))},
            model_dir=Path(asked.model_dir),
            overwrite=flags.get("overwrite", False),
            stall_timeout=asked.stall_timeout,
        )


def is_zero_shot(flags: Mapping[str, Any]) -> bool:
    """An empty --list, as from a variable that is not set, is a mistake and no wish for a model without labels."""
    return bool(flags.get("dictionary")) and flags.keys().isdisjoint(_OF_PICTURES)


def keeps_frozen(given: Mapping[str, Any]) -> bool:
    return given.get("freeze_stages") == "all" or given.get("cache_features") is True


def wants_unfreezing(given: Mapping[str, Any]) -> bool:
    return not keeps_frozen(given) and not STEP_FLAGS.isdisjoint(given)


def for_frozen_run(given: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in given.items() if keeps_frozen(given) or name not in STEP_FLAGS}


def for_unfrozen_run(given: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in given.items() if name not in _OF_FIRST_WEIGHTS}
