"""Where a record keeps its image and labels, and how to get them out."""

import base64
import binascii
import enum
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from resnet.records import example
from resnet.records.example import BYTES, FLOATS, INTEGERS, Features
from resnet.records.framing import BadRecord

INDEX_KEY, VALUE_KEY, CLASS_NUM_KEY = "label/index", "label/value", "class_num"
IGNORE = -1.0
_NAME_KEYS = ("name", "image/filename", "file_name", "filename", "image_name", "image/source_id")
_HEIGHT_KEYS = ("height", "image/height", "image_height", "rows")
_WIDTH_KEYS = ("width", "image/width", "image_width", "cols")
_IMAGE_FILE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8|BM....\0\0\0\0|RIFF....WEBP|II[*+]\0|MM\0[*+]|P[1-6]\s"
    rb"|....(ftyp|jP  )|\xff\x4f\xff\x51",
    re.DOTALL,
)
_NO_CLASS = (b"", b"background", b"__background__")


class Record(NamedTuple):
    image: bytes  # an encoded image file
    indices: np.ndarray  # int64: the classes that have a label
    values: np.ndarray  # float32: their confidences; -1 means ignore
    name: str


class Layout(enum.Enum):
    SPARSE = "indices with confidences"
    DENSE = "a value for every class"
    SINGLE = "one class number"
    SEVERAL = "a list of class numbers"
    OBJECTS = "a class number for each object"


@dataclass(frozen=True)
class Schema:
    image_key: str
    label_key: str
    layout: Layout
    offset: int = 0  # the number of the first class

    def record(self, payload: bytes, class_num: int) -> Record:
        features = example.parse(payload)
        image = image_file(features, self.image_key)
        if not image:
            raise BadRecord(f"no image under {self.image_key!r}")
        indices, values = self._labels(features, class_num)
        name = example.first(features, _NAME_KEYS, BYTES) or b""
        return Record(image, indices, values, name.decode(errors="replace"))

    def stated_class_num(self, features: Features) -> int | None:
        if self.layout is Layout.DENSE:
            return len(self._dense(features))
        return example.first(features, [CLASS_NUM_KEY], INTEGERS)

    def numbered(self, features: Features) -> list[tuple[int, bytes | None, bool]]:
        """(number as stored, its name if given, whether difficult) for each label, less objects of no class."""
        numbers = example.values(features, self.label_key, INTEGERS)
        names: Sequence[bytes | None] = example.values(features, self.label_key.removesuffix("label") + "text", BYTES)
        if len(names) != len(numbers):
            names = [None] * len(numbers)
        if self.layout is not Layout.OBJECTS:
            return [(number, name, False) for number, name in zip(numbers, names, strict=True)]
        difficult = example.values(features, "image/object/difficult", INTEGERS)
        if len(difficult) != len(numbers):
            difficult = [0] * len(numbers)
        return [
            (number, name, bool(is_difficult))
            for number, name, is_difficult in zip(numbers, names, difficult, strict=True)
            if not (number == 0 < self.offset and name in _NO_CLASS)
        ]

    def _labels(self, features: Features, class_num: int) -> tuple[np.ndarray, np.ndarray]:
        if self.layout is Layout.DENSE:
            dense = self._dense(features)
            if len(dense) != class_num:
                raise BadRecord(f"bad label: {len(dense)} values for {class_num} classes")
            found = np.flatnonzero(dense != 0)
            indices, values = found.tolist(), dense[found].tolist()
        elif self.layout is Layout.SPARSE:
            indices, values = self._sparse(features, class_num)
        else:
            indices, values = self._from_numbers(features)
        if indices and not 0 <= min(indices) <= max(indices) < class_num:
            wrong = (min(indices) if min(indices) < 0 else max(indices)) + self.offset
            raise BadRecord(f"bad label: class {wrong} is outside {self.offset} to {class_num - 1 + self.offset}")
        for value in values:
            if not (0 <= value <= 1 or value == IGNORE):
                raise BadRecord(f"bad label: confidence {value:g} is neither within 0 to 1 nor -1")
        return np.array(indices, np.int64), np.array(values, np.float32)

    def _dense(self, features: Features) -> np.ndarray:
        kind = example.kind_of(features, self.label_key)
        if kind != BYTES:
            return np.array(example.values(features, self.label_key, kind or FLOATS)[:], np.float32)
        raw = example.first(features, [self.label_key], BYTES) or b""
        if len(raw) % 4:
            raise BadRecord(f"bad label: {len(raw)} bytes are not float32 values")
        return np.frombuffer(raw, "<f4")

    def _sparse(self, features: Features, class_num: int) -> tuple[list[int], list[float]]:
        if INDEX_KEY not in features:
            raise BadRecord(f"no label under {INDEX_KEY!r}")
        if (stated := self.stated_class_num(features)) not in (None, class_num):
            raise BadRecord(f"bad label: written for {stated} classes, not {class_num}")
        indices = list(example.values(features, INDEX_KEY, INTEGERS))
        values = list(example.values(features, VALUE_KEY, FLOATS))
        if len(indices) != len(values):
            raise BadRecord(f"bad label: {len(indices)} classes with {len(values)} confidences")
        return indices, values

    def _from_numbers(self, features: Features) -> tuple[list[int], list[float]]:
        allowed = (INTEGERS, None) if self.layout is Layout.OBJECTS else (INTEGERS,)  # None: a picture of no object
        if example.kind_of(features, self.label_key) not in allowed:
            raise BadRecord(f"no class number under {self.label_key!r}")
        numbered = self.numbered(features)
        if self.layout is Layout.SINGLE and len(numbered) != 1:
            raise BadRecord(f"bad label: {len(numbered)} classes, where other records have one")
        labels: dict[int, float] = {}
        for number, _, is_difficult in numbered:
            index = number - self.offset
            labels[index] = max(labels.get(index, IGNORE), IGNORE if is_difficult else 1.0)
        indices = sorted(labels)
        return indices, [labels[index] for index in indices]


def is_image_file(data: bytes) -> bool:
    return _IMAGE_FILE.match(data) is not None


def image_file(features: Features, key: str) -> bytes:
    """The image under `key`. Raw grey or RGB pixels, also in base64, get a Netpbm header."""
    data: bytes = example.first(features, [key], BYTES) or b""
    if not data or is_image_file(data):
        return data
    if wrapped := _with_header(data, features):
        return wrapped
    try:
        decoded = base64.b64decode(data, altchars=b"-_" if b"-" in data or b"_" in data else None, validate=True)
    except binascii.Error:
        return data
    return decoded if is_image_file(decoded) else _with_header(decoded, features) or data


def _with_header(pixels: bytes, features: Features) -> bytes | None:
    height = example.first(features, _HEIGHT_KEYS, INTEGERS) or 0
    width = example.first(features, _WIDTH_KEYS, INTEGERS) or 0
    kind = {height * width: 5, height * width * 3: 6}.get(len(pixels))
    return b"P%d %d %d 255\n%b" % (kind, width, height, pixels) if kind and height > 0 else None


def write_record(record: Record, size: tuple[int, int], class_num: int, layout: Layout) -> bytes:
    """The payload of one of our own records. `size` is (height, width)."""
    features: dict[str, tuple[str, Sequence[object]]] = {
        "name": (BYTES, [record.name.encode(errors="surrogateescape")]),
        "height": (INTEGERS, [size[0]]),
        "width": (INTEGERS, [size[1]]),
    }
    if layout is Layout.DENSE:
        dense = np.zeros(class_num, "<f4")
        dense[record.indices] = record.values
        features["label"] = (BYTES, [dense.tobytes()])
    else:
        features[CLASS_NUM_KEY] = (INTEGERS, [class_num])
        features["label" if layout is Layout.SINGLE else INDEX_KEY] = (INTEGERS, record.indices.tolist())
        if layout is Layout.SPARSE:
            features[VALUE_KEY] = (FLOATS, record.values.tolist())
    return example.serialize({**features, "image": (BYTES, [record.image])})
