"""A generated multi-label data set: coloured shapes on a noisy ground."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from resnet.prepare import BuildSettings, build

COLOURS = {"red": (215, 40, 40), "green": (40, 190, 60), "blue": (50, 80, 230), "yellow": (230, 215, 50)}
SHAPES = ("disc", "cross")
CLASS_NAMES = tuple(f"{colour} {shape}" for colour in COLOURS for shape in SHAPES)
_SIDE = 64


def make_dataset(folder: str | Path, train: int = 64, val: int = 16) -> Path:
    """Write records in train/ and val/ below `folder`, and the pictures that they came from in pictures/."""
    pictures = Path(folder) / "pictures"
    for seed, (split, count) in enumerate({"train": train, "val": val}.items()):
        if count:
            listing = draw_pictures(pictures, split, count, seed)
            names, output = pictures / "dictionary.txt", Path(folder) / split
            build(BuildSettings(list=str(listing), images=str(pictures), dictionary=str(names), output=str(output)))
    return Path(folder)


def draw_pictures(folder: Path, split: str, count: int, seed: int) -> Path:
    """Write pictures, their list and dictionary.txt in `folder`. Returns the list's path."""
    generator = np.random.default_rng(seed)
    (folder / split).mkdir(parents=True, exist_ok=True)
    (folder / "dictionary.txt").write_text("".join(f"{index}\t{name}\n" for index, name in enumerate(CLASS_NAMES)))
    lines = []
    for number in range(count):
        classes = generator.choice(len(CLASS_NAMES), generator.integers(1, 4), replace=False)
        name = f"{split}/{number:05d}.jpg"
        _draw(classes, generator).save(folder / name, quality=90)
        lines.append("\t".join([name, *(f"{index}:1" for index in sorted(classes))]) + "\n")
    path = folder / f"{split}.txt"
    path.write_text("".join(lines))
    return path


def _draw(classes: np.ndarray, generator: np.random.Generator) -> Image.Image:
    ground = generator.integers(40, 140) + generator.integers(0, 30, (_SIDE, _SIDE, 3))
    picture = Image.fromarray(ground.astype(np.uint8))
    pen = ImageDraw.Draw(picture)
    for index, quarter in zip(classes, generator.permutation(4), strict=False):
        colour, shape = CLASS_NAMES[index].split()
        x, y = (20 + 24 * np.array(divmod(quarter, 2)) + generator.integers(-3, 4, 2)).tolist()
        radius = int(generator.integers(8, 12))
        if shape == "disc":
            pen.ellipse([x - radius, y - radius, x + radius, y + radius], COLOURS[colour])
        else:
            pen.line([x - radius, y, x + radius, y], COLOURS[colour], 4)
            pen.line([x, y - radius, x, y + radius], COLOURS[colour], 4)
    return picture
