"""Which files of a folder are taken for copies, and how many planted copies are found.

    python benchmarks/copies.py FOLDER [--sheet=pairs.png]

Look at the sheet to count false pairs: each column is a pair of different files that were taken for copies.
"""

import argparse
import io
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from resnet import images
from resnet.images import perceptual
from resnet.images.paths import is_image_name
from resnet.records.catalog import Catalog, Described
from resnet.splits.copies import originals

PLANTED, TILE, MOST_SHOWN = 50, 128, 16
KINDS: dict[str, Callable[[Image.Image], tuple[Image.Image, int]]] = {
    "half the size": lambda image: (image.resize((image.width // 2, image.height // 2)), 85),
    "224 x 224": lambda image: (image.resize((224, 224)), 75),
    "quality 40": lambda image: (image, 40),
    "mirrored": lambda image: (image.transpose(Image.Transpose.FLIP_LEFT_RIGHT), 75),
    "turned": lambda image: (image.transpose(Image.Transpose.ROTATE_90), 75),
}


def originals_of(files: Sequence[bytes]) -> np.ndarray:
    described = [
        Described.of("", data, perceptual.thumbnail(data, perceptual.HASHED_SIDE).pixels, ()) for data in files
    ]
    return originals(Catalog.of(described).rows, lambda n, side: perceptual.thumbnail(files[n], side))


def copy_of(data: bytes, kind: str) -> bytes:
    (image, quality), file = KINDS[kind](images.load(data)), io.BytesIO()
    image.save(file, "JPEG", quality=quality)
    return file.getvalue()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sheet", type=Path)
    options = parser.parse_args()
    paths = sorted(path for path in options.folder.rglob("*") if is_image_name(path.name))
    files = list(dict.fromkeys(path.read_bytes() for path in paths))
    pairs = [(number, other) for number, other in enumerate(originals_of(files)) if number != other]
    print(f"{len(paths)} files, {len(files)} with other bytes; {len(pairs)} of those are taken for copies")
    if options.sheet and pairs:
        sheet = Image.new("RGB", (TILE * len(pairs[:MOST_SHOWN]), 2 * TILE))
        for column, row in np.ndindex(len(pairs[:MOST_SHOWN]), 2):
            sheet.paste(images.load(files[pairs[column][row]]).resize((TILE, TILE)), (column * TILE, row * TILE))
        sheet.save(options.sheet)
    chosen = np.random.default_rng(0).choice(len(files), (len(KINDS), min(PLANTED, len(files) // len(KINDS))), False)
    found = originals_of(
        [*files, *(copy_of(files[n], kind) for kind, own in zip(KINDS, chosen, strict=True) for n in own)]
    )
    for kind, are_found in zip(KINDS, found[len(files) :].reshape(chosen.shape) == found[chosen], strict=True):
        print(f"{kind}: {are_found.sum()} of {len(are_found)} found")


if __name__ == "__main__":
    main()
