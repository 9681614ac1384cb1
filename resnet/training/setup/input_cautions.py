"""Catch flags for sampling, augmentation and resizing that would not do what their user expects."""

from collections.abc import Iterator

from resnet.config.inputs import ML_IMAGES
from resnet.config.model import ModelSpec
from resnet.config.resolved import DataFacts, Run
from resnet.config.train import TrainConfig
from resnet.errors import UserError
from resnet.records.mirrors import UP_DOWN, mirror_pairs


def check_flips(asked: TrainConfig, data: DataFacts) -> None:
    """Refuse a new run whose default flips would turn one class into another."""
    if pair := _flipped_unasked(asked, data):
        raise UserError(
            f"the classes {pair[0]!r} and {pair[1]!r} are named like mirror images, and a flip would turn one into "
            "the other; give --flip_horizontal=false, or --flip_horizontal=true if a mirrored picture keeps its labels"
        )


def _flipped_unasked(asked: TrainConfig, data: DataFacts) -> tuple[str, str] | None:
    """Only the horizontal flip is on by default, and a flag or a recipe that names it is obeyed."""
    is_default = asked.flip_horizontal is None and asked.max_iter != 0 and not asked.cache_features
    return next(mirror_pairs(data.class_names), None) if is_default else None


def check_unlisted(asked: TrainConfig, data: DataFacts) -> None:
    """A new run must say what an unlisted class means, and its settings then tell `evaluate`."""
    if data.is_partly_labelled and asked.unlisted is None:
        raise UserError(
            "the records are laid out as those of Open Images or LVIS, where a class that a picture does not list is "
            "unknown; give --unlisted=ignore, or --unlisted=absent to count such classes as absent"
        )


def unsuited_view(theirs: ModelSpec, data: DataFacts) -> set[str]:
    """Name the settings that a new run must not take from its starting model, as they would spoil these labels."""
    names = set()
    is_ml_images = (theirs.view, theirs.eval_crop) == (ML_IMAGES["view"], ML_IMAGES["eval_crop"])
    if is_ml_images and theirs.class_num != data.class_num:
        names.add("view")
    if theirs.view != "crop" or "view" in names:
        names.add("eval_crop")
    if any(mirror_pairs(data.class_names)) or (
        theirs.eval_flips == "both" and any(mirror_pairs(data.class_names, UP_DOWN))
    ):
        names.add("eval_flips")
    return names


def input_cautions(asked: TrainConfig, run: Run) -> Iterator[str]:
    read = {
        name for part in (run.inputs.sampler, *run.inputs.augmentations, *run.inputs.batched) for name in part.settings
    }
    for flag, switch, is_used in (
        ("balance_power", "--sampler=balanced", "balance_power" in read),
        ("randaugment_ops", "--randaugment", "randaugment_ops" in read),
        ("randaugment_magnitude", "--randaugment", "randaugment_magnitude" in read),
        ("crop_min_area", "--random_crop", run.inputs.random_crop or asked.cache_features),
        ("mosaic_layout", "--mosaic", asked.mosaic),
        ("resize_schedule", "--start_size", asked.start_size),
    ):
        if not is_used and getattr(asked, flag) != getattr(TrainConfig, flag):
            yield f"--{flag} has no effect without {switch}"
    if run.settings.flip_horizontal and (pair := _flipped_unasked(asked, run.data)):
        yield f"this run began with flips, which may swap {pair[0]!r} and {pair[1]!r}; see --flip_horizontal"
    if asked.cache_features:
        for flag in ("randaugment", "augmentations", "mosaic", "start_size"):
            if getattr(asked, flag):
                yield f"--{flag} has no effect with --cache_features, which shows each picture as evaluation does"
    elif 0 < run.settings.max_iter <= run.settings.resize_length:
        yield "the run ends before its images have grown to --image_size; shorten --resize_length"
