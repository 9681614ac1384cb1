"""What the network is shown: the settings as asked, and as resolved."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from resnet.config.declare import OnResume, Resolved, Settings, setting
from resnet.config.defaults import ML_IMAGES, filled
from resnet.config.durations import Duration, parse_duration
from resnet.config.growth import Stages, growth_stages
from resnet.config.labels import PRESENT_FROM
from resnet.config.model import Size, parse_size, shape_of
from resnet.config.plugins import parse_names
from resnet.config.tiles import Tiles, tiles_for
from resnet.errors import UserError
from resnet.parts.augmentations import AUGMENTATIONS
from resnet.parts.mosaics import MOSAICS
from resnet.parts.registry import Choice
from resnet.parts.resize_schedules import RESIZE_SCHEDULES
from resnet.parts.samplers import SAMPLERS, UNIFORM
from resnet.parts.views import VIEWS

_FIXED, _LENGTH = OnResume.REFUSE, OnResume.KEEP_STEPS
INTERPOLATIONS, EVAL_FLIPS = ("bilinear", "bilinear-antialias", "bicubic"), ("none", "horizontal", "both")
_SWITCHES = {  # our augmentations in their order, and the flags that turn each on
    "zoom_out": ("zoom_out",),
    "flips": ("flip_horizontal", "flip_vertical", "quarter_turns"),
    "rotate": ("rotate",),
    "color_jitter": ("color_jitter",),
    "randaugment": ("randaugment",),
}


@dataclass(frozen=True, kw_only=True)
class AugmentSettings(Settings):
    """Augmentation"""

    image_size: Size = setting(
        224, "What the network sees: the side of a square, or WIDTHxHEIGHT.", parse=parse_size, on_resume=_FIXED
    )
    view: str | None = setting(
        None,
        "How a picture is fitted to that size. Default: squash; crop from 500 classes on, or with --eval_crop.",
        registry=VIEWS,
        on_resume=_FIXED,
    )
    interpolation: str = setting("bilinear", "How pictures are resized.", choices=INTERPOLATIONS)
    sampler: str = setting(UNIFORM, "How often each picture is drawn.", registry=SAMPLERS, on_resume=_FIXED)
    balance_power: float = setting(
        0.5,
        "The sampler balanced draws a picture as 1 / count of its rarest class, to this power.",
        above=0,
        at_most=1,
        on_resume=_FIXED,
    )
    random_crop: bool | None = setting(
        None,
        "Crop at random; otherwise use the whole picture. "
        "Default: from 500 classes on, with the view crop, or with --crop_min_area.",
    )
    crop_min_area: float | None = setting(
        None, "Least share of the picture in a crop. Default: 0.7, or 0.05 with softmax.", above=0, at_most=1
    )
    zoom_out: bool | None = setting(
        None,
        "Shrink each image by up to a fifth and move it about, which cuts nothing off. "
        "Default: where --random_crop is left open and is off.",
    )
    flip_horizontal: bool | None = setting(
        None,
        "Mirror half of the images left to right. Default: true; needed if classes are named left and right.",
    )
    flip_vertical: bool = setting(False, "Mirror half of the images top to bottom.")
    quarter_turns: bool = setting(False, "Turn by a random multiple of 90 degrees.")
    rotate: bool | None = setting(None, "Rotate one image in three by up to 45 degrees. Default: from 500 classes on.")
    color_jitter: bool | None = setting(
        None, "Change brightness, saturation, hue and contrast of two images in three. Default: from 500 classes on."
    )
    randaugment: bool = setting(False, "Apply RandAugment.")
    randaugment_ops: int = setting(2, "RandAugment's operations on each image.", at_least=1, at_most=16)
    randaugment_magnitude: float = setting(5.0, "Their strength, from 0 to 10.", at_least=0, at_most=10)
    augmentations: str = setting(
        "",
        "Augmentations to run after those above, in this order, split by commas.",
        parse=parse_names,
        registry=AUGMENTATIONS,
    )
    mosaic: float = setting(
        0.0, "Share of samples that show several pictures, with all their labels.", at_least=0, at_most=1
    )
    mosaic_layout: str = setting("grid", "Where those pictures lie; grid is two by two.", registry=MOSAICS)
    mixup: float = setting(0.0, "Alpha of mixup's Beta distribution; 0 is off. Needs an even batch.", at_least=0)
    eval_crop: float | None = setting(
        None, "Share of the short side that the view crop keeps. Default: 0.875.", above=0, at_most=1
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
        0, "Length after which --start_size has grown to --image_size.", parse=parse_duration, on_resume=_LENGTH
    )
    resize_schedule: str = setting("linear", "The sizes on the way.", registry=RESIZE_SCHEDULES)


@dataclass(frozen=True)
class InputConfig(Resolved):
    image_size: Size
    growth: Stages
    view: Choice
    sampler: Choice
    counted_from: float  # the confidence from which a label adds to its class's count
    mosaic: float
    tiles: Mapping[tuple[int, int], Tiles]  # for each shape of the input; empty without mosaics
    interpolation: str
    random_crop: bool
    crop_min_area: float
    augmentations: tuple[Choice, ...]  # those that run on the host
    batched: tuple[Choice, ...]  # those that follow in the compiled step
    random_seed: int
    num_preprocess_threads: int

    @property
    def shape(self) -> tuple[int, int]:
        return shape_of(self.image_size)

    def shape_at(self, step: int) -> tuple[int, int]:
        """After so many steps."""
        return shape_of(next((size for end, size in self.growth if step < end), self.image_size))

    @classmethod
    def of(cls, settings: Mapping[str, Any], seed: int, threads: int, is_compiled: bool = False) -> Self:
        """Also from the flags of `resnet data stats`, whose contact sheet shows what training would see."""
        settings = {**settings, **filled(settings, ML_IMAGES)}  # for a caller that has no data to go by
        growth = growth_stages(settings)
        sizes = [settings["image_size"], *(size for _, size in growth)]
        for size in sizes:
            if settings["quarter_turns"] and len(set(shape_of(size))) > 1:
                raise UserError(f"--quarter_turns needs a square, not {size}; use --flip_vertical instead")
        named = list(filter(None, settings["augmentations"].split(",")))
        switched = [name for name, flags in _SWITCHES.items() if any(map(settings.get, flags)) and name not in named]
        chain = tuple(AUGMENTATIONS.choose(name, settings) for name in (*switched, *named))
        # Their order holds, so the step takes only those that come after the last one that needs the host.
        needs_host = [not (is_compiled and AUGMENTATIONS[each.name].batched) for each in chain]
        on_host = max((number for number, needs in enumerate(needs_host, 1) if needs), default=0)
        return cls.pick(
            settings,
            growth=growth,
            tiles={shape: tiles_for(settings, shape) for shape in map(shape_of, sizes) if settings["mosaic"]},
            sampler=SAMPLERS.choose(settings["sampler"], settings),
            counted_from=settings.get("counted_from", PRESENT_FROM),
            view=VIEWS.choose(settings["view"], {"eval_crop": settings["eval_crop"]}),
            augmentations=chain[:on_host],
            batched=chain[on_host:],
            random_seed=seed,
            num_preprocess_threads=threads,
        )
