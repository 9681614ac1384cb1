"""What the network is shown: the settings as asked, and as resolved."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self, TypedDict

from resnet.config.declare import OnResume, Settings, or_default, setting
from resnet.config.durations import Duration, parse_duration
from resnet.config.labels import PRESENT_FROM
from resnet.config.model import Size, parse_size, shape_of
from resnet.config.shared import parse_names
from resnet.errors import UserError
from resnet.parts.augmentations import AUGMENTATIONS
from resnet.parts.mosaics import MOSAICS
from resnet.parts.registry import Choice
from resnet.parts.resize_schedules import RESIZE_SCHEDULES
from resnet.parts.samplers import SAMPLERS, UNIFORM
from resnet.parts.tables import table_from
from resnet.parts.views import VIEWS

_FIXED, _LENGTH = OnResume.REFUSE, OnResume.KEEP_STEPS
INTERPOLATIONS, EVAL_FLIPS = ("bilinear", "bilinear-antialias", "bicubic"), ("none", "horizontal", "both")
MANY_CLASSES = 500
_SOFTMAX_MIN_AREA = 0.05  # The original's fine-tuning uses this.
_MOST_TILES = 16  # The graph that decodes a batch has an output for each.

Stages = tuple[tuple[int, Size], ...]  # Each has the step before which an earlier size holds, and that size.
Tiles = list[list[int]]  # Each has a top, left, bottom and right.


@dataclass(frozen=True, kw_only=True)
class AugmentSettings(Settings):
    """Augmentation"""

    image_size: Size = setting(
        224, "What the network sees: the side of a square, or WIDTHxHEIGHT.", parse=parse_size, on_resume=_FIXED
    )
    view: str | None = setting(
        None,
        "How a picture is fitted to that size. Default: crop for 500 classes or more, or with --eval_crop; else "
        "squash.",
        registry=VIEWS,
        on_resume=_FIXED,
    )
    interpolation: str = setting("bilinear", "How pictures are resized.", choices=INTERPOLATIONS)
    sampler: str = setting(UNIFORM, "How often each picture is drawn.", registry=SAMPLERS, on_resume=_FIXED)
    balance_power: float = setting(
        0.5,
        "--sampler=balanced draws a picture in proportion to (1 / the count of its rarest class) to this power.",
        above=0,
        at_most=1,
        on_resume=_FIXED,
    )
    random_crop: bool | None = setting(
        None,
        "Crop at random; otherwise use the whole picture. Default: on for 500 classes or more, with --view=crop, or "
        "with --crop_min_area.",
    )
    crop_min_area: float | None = setting(
        None, "Least share of the picture in a crop. Default: 0.7, or 0.05 with softmax.", above=0, at_most=1
    )
    zoom_out: bool | None = setting(
        None,
        "Shrink each image by up to a fifth and move it about, which cuts nothing off. Default: on, unless random "
        "crops are on or you give --norandom_crop.",
    )
    flip_horizontal: bool | None = setting(
        None,
        "Mirror half of the images left to right. Default: true. If class names differ only by words such as left and "
        "right, you must give it.",
    )
    flip_vertical: bool = setting(False, "Mirror half of the images top to bottom.")
    quarter_turns: bool = setting(False, "Turn by a random multiple of 90 degrees.")
    rotate: bool | None = setting(
        None, "Rotate one image in three by up to 45 degrees. Default: on for 500 classes or more."
    )
    color_jitter: bool | None = setting(
        None,
        "Change brightness, saturation, hue and contrast of two images in three. Default: on for 500 classes or more.",
    )
    randaugment: bool = setting(False, "Apply RandAugment.")
    randaugment_ops: int = setting(2, "RandAugment's operations on each image.", at_least=1, at_most=16)
    randaugment_magnitude: float = setting(5.0, "RandAugment's strength, from 0 to 10.", at_least=0, at_most=10)
    augmentations: str = setting(
        "",
        "Augmentations to run after those above, in this order, split by commas.",
        parse=parse_names,
        registry=AUGMENTATIONS,
    )
    mosaic: float = setting(
        0.0, "Share of samples that show several pictures, with all their labels.", at_least=0, at_most=1
    )
    mosaic_layout: str = setting("grid", "Where the pictures of a mosaic lie; grid is two by two.", registry=MOSAICS)
    mixup: float = setting(0.0, "Alpha of mixup's Beta distribution; 0 is off. Needs an even batch.", at_least=0)
    eval_crop: float | None = setting(
        None, "With --view=crop, the share of the short side to keep. Default: 0.875.", above=0, at_most=1
    )
    eval_size: Size | None = setting(
        None, "Size in evaluation and prediction. Default: --image_size.", parse=parse_size
    )
    eval_flips: str = setting("none", "Mirror images over which evaluation and prediction average.", choices=EVAL_FLIPS)


@dataclass(frozen=True, kw_only=True)
class GrowthSettings(Settings):
    """Progressive resizing"""

    start_size: Size | None = setting(None, "Train at this size first, and grow to --image_size.", parse=parse_size)
    resize_length: Duration = setting(
        0, "Steps or epochs over which --start_size grows to --image_size.", parse=parse_duration, on_resume=_LENGTH
    )
    resize_schedule: str = setting(
        "linear", "How the size grows from --start_size to --image_size.", registry=RESIZE_SCHEDULES
    )


class InputDefaults(TypedDict):
    """The settings whose defaults depend on the data."""

    view: str
    eval_crop: float
    random_crop: bool
    crop_min_area: float
    zoom_out: bool
    flip_horizontal: bool
    rotate: bool
    color_jitter: bool


_ML_IMAGES_INPUTS = InputDefaults(
    view="crop",
    eval_crop=0.875,
    random_crop=True,
    crop_min_area=0.7,
    zoom_out=False,
    flip_horizontal=True,
    rotate=True,
    color_jitter=True,
)
# The ML-Images job's settings were once the defaults for all data, so a stored run that lacks one had this value.
ML_IMAGES: Mapping[str, Any] = {"loss": "mlimages", **_ML_IMAGES_INPUTS}


def data_defaults(asked: AugmentSettings, class_num: int, is_softmax: bool) -> InputDefaults:
    """Return a new run's values: those asked for, or else those that suit the data."""
    defaults = _ML_IMAGES_INPUTS.copy()
    if class_num < MANY_CLASSES:
        # A crop or a turn can cut off what a label names, and colour jitter can turn a red apple green.
        # But whoever gives a flag that shapes a crop wants one, and training should see what evaluation sees.
        view = asked.view or ("crop" if asked.eval_crop else "squash")
        crops = view == "crop" or asked.crop_min_area is not None
        defaults |= {"view": view, "random_crop": crops, "rotate": False, "color_jitter": False}
        defaults["zoom_out"] = asked.random_crop is None and not crops
    if is_softmax:
        defaults["crop_min_area"] = _SOFTMAX_MIN_AREA
    return filled(asked, defaults)


def filled(asked: AugmentSettings, defaults: InputDefaults) -> InputDefaults:
    """Take from `defaults` only what `asked` leaves open."""
    return InputDefaults(
        view=or_default(asked.view, defaults["view"]),
        eval_crop=or_default(asked.eval_crop, defaults["eval_crop"]),
        random_crop=or_default(asked.random_crop, defaults["random_crop"]),
        crop_min_area=or_default(asked.crop_min_area, defaults["crop_min_area"]),
        zoom_out=or_default(asked.zoom_out, defaults["zoom_out"]),
        flip_horizontal=or_default(asked.flip_horizontal, defaults["flip_horizontal"]),
        rotate=or_default(asked.rotate, defaults["rotate"]),
        color_jitter=or_default(asked.color_jitter, defaults["color_jitter"]),
    )


@dataclass(frozen=True)
class InputConfig:
    image_size: Size
    growth: Stages
    view: Choice
    sampler: Choice
    counted_from: float  # From this confidence on, a label adds to its class's count.
    mosaic: float
    tiles: Mapping[tuple[int, int], Tiles]  # With mosaics, each shape of the input has an entry.
    interpolation: str
    random_crop: bool
    crop_min_area: float
    augmentations: tuple[Choice, ...]  # These run on the host.
    batched: tuple[Choice, ...]  # These follow in the compiled step.
    random_seed: int
    num_preprocess_threads: int

    @property
    def shape(self) -> tuple[int, int]:
        return shape_of(self.image_size)

    def shape_at(self, step: int) -> tuple[int, int]:
        """Return the height and width of the input after so many steps."""
        return shape_of(next((size for end, size in self.growth if step < end), self.image_size))

    @classmethod
    def of(
        cls,
        settings: AugmentSettings,
        seed: int,
        threads: int,
        is_compiled: bool = False,
        growth: Stages = (),
        counted_from: float = PRESENT_FROM,
    ) -> Self:
        """`resnet data stats` calls this too, so that its contact sheet shows what training would see."""
        shown = filled(settings, _ML_IMAGES_INPUTS)  # A caller without data leaves these open.
        by_name = {**vars(settings), **shown}  # A part asks for settings by the names of its parameters.
        sizes = [settings.image_size, *(size for _, size in growth)]
        for size in sizes:
            if settings.quarter_turns and len(set(shape_of(size))) > 1:
                raise UserError(f"--quarter_turns needs a square, not {size}; use --flip_vertical instead")
        chain = tuple(AUGMENTATIONS.choose(name, by_name) for name in _augmentation_names(settings, shown))
        # Their order holds, so the step takes only those that come after the last one that needs the host.
        needs_host = [not (is_compiled and AUGMENTATIONS[each.name].batched) for each in chain]
        on_host = max((number for number, needs in enumerate(needs_host, 1) if needs), default=0)
        layout = MOSAICS.choose(settings.mosaic_layout, by_name) if settings.mosaic else None
        return cls(
            image_size=settings.image_size,
            growth=growth,
            mosaic=settings.mosaic,
            tiles={shape: _tiles(layout, *shape) for shape in map(shape_of, sizes) if layout},
            sampler=SAMPLERS.choose(settings.sampler, by_name),
            counted_from=counted_from,
            view=VIEWS.choose(shown["view"], {"eval_crop": shown["eval_crop"]}),
            interpolation=settings.interpolation,
            random_crop=shown["random_crop"],
            crop_min_area=shown["crop_min_area"],
            augmentations=chain[:on_host],
            batched=chain[on_host:],
            random_seed=seed,
            num_preprocess_threads=threads,
        )


def _augmentation_names(settings: AugmentSettings, shown: InputDefaults) -> list[str]:
    """Those that flags switch on come first, in this order, unless --augmentations gives them another place."""
    switches = {
        "zoom_out": shown["zoom_out"],
        "flips": shown["flip_horizontal"] or settings.flip_vertical or settings.quarter_turns,
        "rotate": shown["rotate"],
        "color_jitter": shown["color_jitter"],
        "randaugment": settings.randaugment,
    }
    listed = list(filter(None, settings.augmentations.split(",")))
    return [name for name, is_on in switches.items() if is_on and name not in listed] + listed


def _tiles(layout: Choice, height: int, width: int) -> Tiles:
    tiles = table_from(MOSAICS, layout, ("top", "left", "bottom", "right"), height, width)
    if not 2 <= len(tiles) <= _MOST_TILES:
        raise UserError(f"the mosaic {layout.name} returns {len(tiles)} tile(s); return 2 to {_MOST_TILES}")
    for top, left, bottom, right in tiles:
        if not (0 <= top < bottom <= height and 0 <= left < right <= width):
            raise UserError(
                f"the mosaic {layout.name} returns the tile {top, left, bottom, right}, which is empty or leaves the "
                f"input of height {height} and width {width}; return (top, left, bottom, right) within that"
            )
    return tiles
