"""Training samples as the network sees them, each above its labels."""

import dataclasses
import math
import textwrap
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from resnet.comm.runtime import start_tensorflow
from resnet.config.data import StatsSettings
from resnet.config.inputs import InputConfig, data_defaults
from resnet.config.labels import is_present
from resnet.errors import UserError
from resnet.files import atomic_writer
from resnet.guard import Outputs
from resnet.parts.plugins import load_plugins
from resnet.prepare.output import disk_errors
from resnet.records import Dataset

_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG"}
_LEAST_TILE, _MOST_TILE, _CAPTION, _GAP, _LETTER = 160, 448, 44, 6, 6


def sheet_format(path: str) -> str:
    if Path(path).suffix.lower() not in _FORMATS or not Path(path).parent.is_dir():
        raise UserError(f"--contact_sheet={path}: name a .png or .jpg file in a folder that exists")
    return _FORMATS[Path(path).suffix.lower()]


def guarded(settings: StatsSettings, path: str) -> Outputs:
    sheet_format(path)
    cure = "choose another --contact_sheet, or add --overwrite"
    return Outputs("data stats", [Path(path)], overwrite=settings.overwrite, cure=cure).guard()


def draw(dataset: Dataset, settings: StatsSettings, path: str) -> None:
    start_tensorflow()
    from resnet.inputs.augmentation import check_augmentation
    from resnet.inputs.pipeline import preview

    load_plugins(settings.plugins)
    shown = dataclasses.replace(settings, **data_defaults(settings, dataset.class_num, dataset.single_label))
    config = InputConfig.of(shown, settings.seed, threads=1)
    for choice in config.augmentations:
        check_augmentation(choice, config.shape)
    images, labels = preview(dataset, min(settings.samples, len(dataset)), config)
    scale = min(max(*config.shape, _LEAST_TILE), _MOST_TILE) / max(config.shape)
    tall, wide = (max(round(side * scale), 1) for side in config.shape)
    tile = max(wide, _LEAST_TILE)  # A narrower tile has no room for its caption.
    columns = math.ceil(math.sqrt(1.5 * len(images)))
    width, height = tile + _GAP, tall + _CAPTION + _GAP
    sheet = Image.new("RGB", (columns * width + _GAP, math.ceil(len(images) / columns) * height + _GAP), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(11)
    for place, (image, label) in enumerate(zip(images, labels, strict=True)):
        left, top = _GAP + place % columns * width, _GAP + place // columns * height
        sheet.paste(Image.fromarray(image).resize((wide, tall), Image.Resampling.NEAREST), (left, top))
        caption = textwrap.fill(
            _caption(label, dataset, settings.mask_thres), tile // _LETTER, max_lines=3, placeholder=" ..."
        )
        pen.multiline_text((left, top + tall + 2), caption, "black", font, spacing=2)
    with disk_errors(path), guarded(settings, path).replacing(), atomic_writer(Path(path).resolve()) as file:
        sheet.save(file, sheet_format(path))


def _caption(label: np.ndarray, dataset: Dataset, threshold: float) -> str:
    names = dataset.class_names
    words = [
        (names[index].partition(",")[0] if names else str(index)) + (f" {label[index]:.2g}" if label[index] < 1 else "")
        for index in np.flatnonzero(is_present(label, threshold))
    ]
    return ", ".join(words) or "(no label)"
