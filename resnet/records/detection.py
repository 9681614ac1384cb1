"""Telling a schema from a sample of records."""

import collections
import dataclasses
from collections.abc import Sequence

from resnet.config.records import RecordSettings
from resnet.errors import UserError, suggestion
from resnet.records import example
from resnet.records.example import BYTES, FLOATS, INTEGERS, Features
from resnet.records.schema import INDEX_KEY, Layout, Schema, image_file, is_image_file

_OBJECTS_KEY = "image/object/class/label"
_IMAGE_KEYS = ("image", "image/encoded", "image_raw", "img")
_LABEL_KEYS = (INDEX_KEY, "label", "image/class/label", "labels", _OBJECTS_KEY, "objects/label")


def detect_schema(sample: Sequence[Features], settings: RecordSettings, where: str) -> Schema:
    keys = sorted({key for features in sample for key in features})
    image_key = _choose(settings.image_key, _IMAGE_KEYS, keys, "image", where)
    images = [image_file(features, image_key) for features in sample]
    if not any(map(is_image_file, images)):
        holds = "is neither an image file nor raw pixels of a stated size" if any(images) else "is empty"
        raise UserError(
            f"{where} holds no usable image: {image_key!r} {holds} in all {len(sample)} records tried; "
            "export the records with their images, or name the right feature with --image_key"
        )
    label_key = _choose(settings.label_key, _LABEL_KEYS, keys, "label", where)
    schema = Schema(image_key, label_key, _layout(sample, label_key, where))
    if schema.layout in (Layout.SPARSE, Layout.DENSE):
        if settings.label_offset:
            raise UserError(f"--label_offset does not fit {where}, whose labels are {schema.layout.value}; drop it")
        return schema
    default_offset = 1 if label_key == _OBJECTS_KEY else 0
    return dataclasses.replace(
        schema, offset=default_offset if settings.label_offset is None else settings.label_offset
    )


def _choose(given: str | None, usual: Sequence[str], keys: Sequence[str], what: str, where: str) -> str:
    for key in [given] if given else usual:
        if key in keys:
            return key
    listing = f"its features are {', '.join(keys) or 'none'}"
    if given:
        raise UserError(f"--{what}_key={given}: {where} has no such feature ({listing}){suggestion(given, keys)}")
    raise UserError(f"{where} holds no usable {what} under a known key ({listing}); name one with --{what}_key")


def _layout(sample: Sequence[Features], key: str, where: str) -> Layout:
    if key == INDEX_KEY:
        return Layout.SPARSE
    if key.startswith(("image/object/", "objects/")):
        return Layout.OBJECTS
    kinds = collections.Counter(filter(None, (example.kind_of(features, key) for features in sample)))
    kind = max(kinds, key=kinds.__getitem__, default=INTEGERS)
    labels = [example.values(features, key, kind) for features in sample if example.kind_of(features, key) == kind]
    if kind == BYTES and all(len(label) != 1 or len(label[0]) % 4 or _is_text(label[0]) for label in labels):
        raise UserError(
            f"{where}: {key!r} holds neither class numbers nor float32 values; name another feature with --label_key"
        )
    if kind in (BYTES, FLOATS):
        return Layout.DENSE
    lengths = {len(label) for label in labels}
    if lengths == {1} and not key.endswith("labels"):
        return Layout.SINGLE
    # A list of class numbers repeats none; a row of zeros and ones must, from three classes on.
    is_multi_hot = len(lengths) == 1 and min(lengths) > 1 and all(set(label) <= {-1, 0, 1} for label in labels)
    return Layout.DENSE if is_multi_hot else Layout.SEVERAL


def _is_text(raw: bytes) -> bool:
    return all(byte >= 32 for byte in raw) and raw.isascii()
