"""XML: Pascal VOC with a file for each image, CVAT for images with one for all, and the keywords of XMP."""

import re
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

from defusedxml import ElementTree

from resnet.errors import UserError
from resnet.images.paths import find_image, normalized
from resnet.prepare.importers.facts import Fact, Source
from resnet.prepare.importers.literals import CONFIDENCE, DIFFICULT, NO_QUALIFIER
from resnet.prepare.importers.places import locate
from resnet.prepare.importers.readers.tables import as_text
from resnet.prepare.importers.values import plain
from resnet.records.dictionary import clean_name
from resnet.records.text import read_lines, read_pieces

_MAX_BYTES = 512 << 20


def annotations_folder(image_set: Path) -> Path | None:
    """For a file such as VOC2012/ImageSets/Main/train.txt."""
    above = image_set.absolute().parents
    is_image_set = len(above) > 2 and above[1].name == "ImageSets" and (above[2] / "Annotations").is_dir()
    return above[2] / "Annotations" if is_image_set else None


def read_voc(path: Path, files: list[Path], root: Path | None, encoding: str | None) -> Source:
    top = annotations_folder(path) or (path if path.is_dir() else path.parent)
    files = _files_of_set(path, top, encoding) if annotations_folder(path) else sorted(files)
    names = [normalized(str(file.relative_to(top).with_suffix(""))) for file in files]
    usual = [] if root else [top.absolute().parent / "JPEGImages", top, top.absolute().parent / "images"]
    place = locate(lambda: (form for name in names for form in {name, Path(name).name}), files[0], root, usual)
    facts, first_file = [], dict[str, Path]()
    for file, name in zip(files, names, strict=True):
        try:
            document = _parse(file, encoding, "annotation")
        except (ValueError, ElementTree.ParseError, UserError, OSError) as error:
            line = error.position[0] if isinstance(error, ElementTree.ParseError) else 0
            facts.append(Fact(str(file), line, file.stem, [], f"bad annotation: {error}"))
            continue
        # <filename> goes stale when files are renamed, so a picture that is named like the XML file comes first.
        stated, folder = normalized(document.findtext("filename") or "") or file.stem, Path(name).parent
        own = [stated] * (Path(stated).stem == file.stem) + [file.stem, stated]
        found = (
            find_image(place.folder, place.rename(str(below / each))) for below in (folder, Path()) for each in own
        )
        picture = next((normalized(str(Path(each).relative_to(place.folder))) for each in found if each), stated)
        if (other := first_file.setdefault(picture, file)).parent != file.parent:
            raise UserError(f"{other} and {file} both lead to {picture}; sort the images into the same folders")
        objects = [_object({each.tag: each.text for each in item}, item) for item in document.findall("object")]
        problem = None if all(item.get("name") for item in objects) else "bad annotation: an object has no name"
        facts.append(Fact(str(file), 0, picture, [as_text(objects)], problem))
    return Source(top, "Pascal VOC", facts.__iter__, ["objects"], place.folder, questions=[0], are_objects=True)


def _files_of_set(image_set: Path, folder: Path, encoding: str | None) -> list[Path]:
    names = [line.strip() for _, line in read_lines(image_set, encoding) if line.strip() and not line.startswith("#")]
    if not names or any(re.search(r"\s-?[01]$", name) for name in names):
        raise UserError(f"{image_set} is empty, or the list of one class; use train.txt, val.txt or the like")
    return [folder / f"{name}.xml" for name in names]


def read_cvat(file: Path, root: Path | None, encoding: str | None) -> Source:
    document = _parsed(file, encoding, "annotations")
    if document.find("track") is not None or document.find("image") is None:
        raise UserError(f"{file} lists no images, or holds tracks; export it as CVAT for images")
    labels = (label for label in document.iterfind("meta//labels/label") if not label.findtext("parent"))
    names = list(dict.fromkeys(clean_name(label.findtext("name") or "") for label in labels))
    # An attribute may also hold the labels, so each is a column that --tag_column can name.
    keys = dict.fromkeys(each.get("name", "") for each in document.iterfind("image/*/attribute"))
    attributes = [key for key in keys if not (CONFIDENCE.fullmatch(plain(key)) or DIFFICULT.fullmatch(plain(key)))]
    facts = []
    for image in document.iterfind("image"):
        shapes = [_object({"label": shape.get("label")}, shape) for shape in image.iterfind("*[@label]")]
        given = [(each.get("name"), each.text) for each in image.iterfind("*/attribute") if each.text]
        values = [sorted({text for name, text in given if name == key}) for key in attributes]
        cells = [as_text(shapes), image.get("subset", ""), *(as_text(v[0] if len(v) == 1 else v) for v in values)]
        facts.append(Fact(str(file), 0, normalized(image.get("name", "")), cells))
    headings, spare = ["shapes", "subset", *attributes], range(2, 2 + len(attributes))
    return Source(
        file,
        "CVAT for images",
        facts.__iter__,
        headings,
        root,
        questions=[0],
        spare=spare,
        names=names,
        are_objects=True,
    )


def keywords(file: Path, encoding: str | None) -> list[str | None]:
    return [item.text for item in _parsed(file, encoding, "xmpmeta").iterfind(".//subject//li")]


def _object(keys: dict[str, str | None], item: Element) -> dict[str, Any]:
    """The object's class, with those of its keys and attributes that may qualify it."""
    for each in item.iterfind("attribute" if "label" in keys else "attributes/attribute"):
        keys[each.get("name") or each.findtext("name") or ""] = each.findtext("value") or each.text
    texts = {key: (text or "").strip() for key, text in keys.items() if not NO_QUALIFIER.fullmatch(plain(key))}
    return {key: text for key, text in texts.items() if text and text.lower() != "unspecified"}


def _parsed(file: Path, encoding: str | None, tag: str) -> Element:
    try:
        return _parse(file, encoding, tag)
    except (ValueError, ElementTree.ParseError) as error:
        raise UserError(f"{file} is not valid XML ({error}); export it again") from None


def _parse(file: Path, encoding: str | None, tag: str) -> Element:
    if file.stat().st_size > _MAX_BYTES:
        raise ValueError(f"it is over {_MAX_BYTES >> 20} MB, where COCO JSON may have any size")
    # As text, since editors change a file's encoding and leave its declaration.
    document: Element = ElementTree.fromstring("".join(read_pieces(file, encoding)).strip())
    for element in document.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    if document.tag != tag:
        raise ValueError(f"its root is <{document.tag}>, not <{tag}>")
    return document
