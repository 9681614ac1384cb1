"""Pascal VOC: one XML file an image."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from xml.etree.ElementTree import Element

from defusedxml import ElementTree

from resnet.errors import UserError
from resnet.images.paths import find_image, normalized
from resnet.prepare.importers.rows import Annotations, Label, Row, merged
from resnet.records.dictionary import clean_name
from resnet.records.text import read_lines, read_pieces

_MAX_BYTES = 16 << 20
_DIFFICULT = {"": 1.0, "0": 1.0, "false": 1.0, "no": 1.0, "unspecified": 1.0, "1": -1.0, "true": -1.0, "yes": -1.0}


def read_voc(files: Sequence[Path], images: Path, encoding: str | None) -> Annotations:
    def rows() -> Iterator[Row]:
        for file in files:
            try:
                root = _parse(file, encoding)
                yield Row(str(file), 0, _image(root, file, images), merged(list(map(_label, root.findall("object")))))
            except (ValueError, ElementTree.ParseError, UserError, OSError) as error:
                line = error.position[0] if isinstance(error, ElementTree.ParseError) else 0
                yield Row(str(file), line, file.stem, [], f"bad annotation: {error}")

    understood = f"{files[0].parent}: Pascal VOC; the names of the objects, of which difficult ones are ignored"
    return Annotations(rows, images, understood)


def annotations_folder(image_set: Path) -> Path | None:
    """For a file such as VOC2012/ImageSets/Main/train.txt."""
    above = image_set.absolute().parents
    is_image_set = len(above) > 2 and above[1].name == "ImageSets" and (above[2] / "Annotations").is_dir()
    return above[2] / "Annotations" if is_image_set else None


def files_of_set(image_set: Path, folder: Path, encoding: str | None) -> list[Path]:
    files = []
    for number, line in read_lines(image_set, encoding):
        if re.search(r"\s-?[01]\s*$", line):
            raise UserError(f"{image_set}:{number}: this is the list of one class; use train.txt, val.txt or the like")
        if line.strip() and not line.startswith("#"):
            files.append(folder / f"{line.strip()}.xml")
    return files


def _parse(file: Path, encoding: str | None) -> Element:
    if file.stat().st_size > _MAX_BYTES:
        raise ValueError(f"larger than {_MAX_BYTES >> 20} MB")
    # As text, since editors change a file's encoding and leave its declaration.
    root: Element = ElementTree.fromstring("".join(read_pieces(file, encoding)).strip())
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    if root.tag != "annotation":
        raise ValueError(f"its root is <{root.tag}>, not <annotation>")
    return root


def _image(root: Element, file: Path, images: Path) -> str:
    """<filename> goes stale when files are renamed, so an image named like the XML file comes first."""
    stated = normalized(root.findtext("filename") or "") or file.stem
    if Path(stated).stem != file.stem or not find_image(images, stated):  # noqa: SIM102
        if namesake := find_image(images, file.stem):
            return normalized(Path(namesake).name)
    return stated


def _label(item: Element) -> Label:
    name = clean_name(item.findtext("name") or "")
    difficult = (item.findtext("difficult") or "").strip().lower()
    if not name:
        raise ValueError("an object has no name")
    if difficult not in _DIFFICULT:
        raise ValueError(f"<difficult> is {difficult[:20]!r}, not 0 or 1")
    return name, _DIFFICULT[difficult]
