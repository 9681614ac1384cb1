"""The four inputs of everything.py. Labels are drawn at random, since only time is measured."""

import functools
import json
import random
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from data_build import CLASSES, draw_picture

from resnet.comm.pool import own_cores
from resnet.comm.world import World

_CAMERA, _SMALL_SIDE, _GRAIN, _LABELS_PER_PICTURE = (4000, 3000), 64, 4, 3
_WORDS = ("boat", "dog", "cat", "chair", "horse", "tree", "car", "bird", "bottle", "person")


@dataclass(frozen=True)
class Input:
    name: str
    title: str
    pictures: int
    classes: int
    is_small: bool  # Small pictures go with a small network, so that a row shows what is not the network.

    @property
    def size(self) -> int:
        return 32 if self.is_small else 224

    @property
    def batch(self) -> int:
        return 128 if self.is_small else min(self.pictures, 8)


def inputs(scale: float) -> list[Input]:
    many, large = max(round(100_000 * scale), 256), max(round(24 * scale), 8)
    return [
        Input("one", "1 picture", 8, 3, False),  # Commands that learn get all of these, and the others the first.
        Input("many", f"{many:,} pictures", many, len(_WORDS), True),
        Input("large", f"{large} of 12 MP", large, 3, False),
        Input("classes", f"{CLASSES:,} classes", 2000, CLASSES, True),  # With fewer, no picture could be held out.
    ]


def write_input(given: Input, photos: Sequence[Path], folder: Path) -> None:
    """Both sides read pictures/, labels.csv, names.txt and input.json."""
    (pictures := folder / "pictures").mkdir(parents=True)
    if given.is_small:
        draw = functools.partial(draw_picture, pictures, _SMALL_SIDE)
    else:
        draw = functools.partial(_photograph, pictures, photos, given.name == "large")
    with ProcessPoolExecutor(own_cores(World())) as pool:
        list(pool.map(draw, range(given.pictures), chunksize=500 if given.is_small else 1))
    names = _WORDS[: given.classes] if given.classes <= len(_WORDS) else [f"c{n}" for n in range(given.classes)]
    chance, lines = random.Random(0), ["image,tags\n"]
    for number in range(given.pictures):
        others = chance.sample(names, min(_LABELS_PER_PICTURE - 1, given.classes // 3))
        lines.append(f"{number}.jpg,{' '.join(sorted({names[number % len(names)], *others}))}\n")
    (folder / "labels.csv").write_text("".join(lines))
    (folder / "first.csv").write_text("".join(lines[:2]))
    (folder / "names.txt").write_text("".join(f"{name}\n" for name in names))
    (folder / "input.json").write_text(json.dumps({"size": given.size, "batch": given.batch, "small": given.is_small}))


def _photograph(folder: Path, photos: Sequence[Path], enlarges: bool, number: int) -> None:
    photo, target = photos[number % len(photos)], folder / f"{number}.jpg"
    if not enlarges:
        target.write_bytes(photo.read_bytes())
        return
    # Without a sensor's grain the file would be a third of a camera's, and quicker to decode.
    pixels = cv2.resize(cv2.imread(str(photo)), _CAMERA, interpolation=cv2.INTER_CUBIC)
    grain = np.random.default_rng(number).integers(0, 4 * _GRAIN, (*pixels.shape[:2], 1), np.uint8)
    cv2.imwrite(str(target), cv2.add(pixels, grain.repeat(3, axis=2)), [cv2.IMWRITE_JPEG_QUALITY, 92])
