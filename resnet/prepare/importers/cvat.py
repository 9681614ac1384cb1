"""CVAT for images: one XML file, in which every tag and shape of an image has a label."""

import re
from collections.abc import Iterator
from pathlib import Path
from xml.etree.ElementTree import Element

from defusedxml import ElementTree

from resnet.errors import UserError
from resnet.images.paths import normalized
from resnet.prepare.importers.rows import Annotations, Label, Row, merged
from resnet.records.checks import split_of
from resnet.records.dictionary import clean_name
from resnet.records.text import read_pieces

_MAX_BYTES = 512 << 20


def is_cvat(file: Path, encoding: str | None) -> bool:
    return re.search(r"<annotations[\s>]", next(read_pieces(file, encoding), "")[:1000]) is not None


def read_cvat(file: Path, images: Path, encoding: str | None, by_subset: bool) -> Annotations:
    if file.stat().st_size > _MAX_BYTES:
        raise UserError(f"{file} is over {_MAX_BYTES >> 20} MB; export it as COCO JSON, which is read in pieces")
    try:
        root: Element = ElementTree.fromstring("".join(read_pieces(file, encoding)).strip())
    except (ValueError, ElementTree.ParseError) as error:
        raise UserError(f"{file} is not valid XML ({error}); export it again") from None
    if root.find("track") is not None or root.find("image") is None:
        raise UserError(f"{file} lists no images, or holds tracks; export it as CVAT for images")
    labels = (label for label in root.iterfind("meta//labels/label") if not label.findtext("parent"))
    names = list(dict.fromkeys(clean_name(label.findtext("name") or "") for label in labels))
    rows = [
        Row(str(file), 0, normalized(image.get("name", "")), merged(_labels(image)), split=_subset(image, by_subset))
        for image in root.iterfind("image")
    ]
    subsets = sorted({image.get("subset", "") for image in root.iterfind("image")})
    marks = ("subset",) if len(set(map(split_of, subsets))) > 1 else ()
    unused = f" and the subsets {', '.join(subsets)}" if subsets[1:] and not by_subset else ""
    understood = f"{file}: CVAT for images; the labels of all tags and shapes; left out: attributes{unused}"
    return Annotations(lambda: iter(rows), images, understood, names or None, marks=marks)


def _labels(image: Element) -> Iterator[Label]:
    for shape in image.iterfind("*[@label]"):
        is_difficult = (shape.findtext("attribute[@name='difficult']") or "").strip().lower() in ("true", "1")
        yield clean_name(shape.get("label", "")), -1.0 if is_difficult else 1.0


def _subset(image: Element, is_wanted: bool) -> str | None:
    if is_wanted and not split_of(image.get("subset", "")):
        raise UserError(
            f"the subset of {image.get('name')} is not train, val or test; rename it, or give --split_column=none"
        )
    return split_of(image.get("subset", "")) if is_wanted else None
