"""Where a record keeps its image and labels, and how to get them out."""

import base64
import binascii
import enum
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from resnet.config.labels import PRESENT_FROM, is_present
from resnet.config.pictures import AS_FILES_SAY, RgbConversion
from resnet.records import example
from resnet.records.example import BYTES, FLOATS, INTEGERS, Features
from resnet.records.framing import BadRecord

INDEX_KEY, VALUE_KEY, CLASS_NUM_KEY = "label/index", "label/value", "class_num"
KNOWN_KEY = "label/known"  # It replaces INDEX_KEY, so that no reader takes the unknown classes for absent.
IGNORE = -1.0
CONVERSION_KEY = "rendering"  # It holds the bands and scale by which the image was made, as JSON.
# Features that list classes beside the labels, in TFDS's voc, lvis and imagenet2012_multilabel.
_NOT_DIFFICULT_KEY = "labels_no_difficult"
_OTHER_LISTS = {
    "objects/label": {"neg_category_ids": 0.0},
    "correct_multi_labels": {"wrong_multi_labels": 0.0, "unclear_multi_labels": IGNORE},
}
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
    image: bytes  # These are the bytes of an image file.
    indices: np.ndarray  # These classes have a label. The type is int64.
    values: np.ndarray  # These are their confidences, as float32. -1 means ignore.
    name: str

    def present(self, threshold: float = PRESENT_FROM) -> np.ndarray:
        """The classes that the picture counts as having."""
        return self.indices[is_present(self.values, threshold)]


class Layout(enum.Enum):
    SPARSE = "indices with confidences"
    PARTIAL = "indices with confidences, the other classes being unknown"
    DENSE = "a value for every class"
    SINGLE = "one class number"
    SEVERAL = "a list of class numbers"
    OBJECTS = "a class number for each object"


# Records of these layouts state their number of classes, and a confidence with each class.
STATING_LAYOUTS = (Layout.SPARSE, Layout.PARTIAL, Layout.DENSE)


@dataclass(frozen=True)
class Schema:
    image_key: str
    label_key: str
    layout: Layout
    offset: int = 0  # The first class has this number.
    dtype: str = "<f4"  # A vector that is stored as raw bytes has this type.
    states: tuple[float, ...] = ()  # If a vector holds codes, they stand for these confidences.
    class_keys: tuple[str, ...] = ()  # They are set if each class has a feature of its own.
    confidence_key: str | None = None
    full_confidence: int = 1
    difficult_key: str | None = None
    is_padded: bool = False  # Lists of class numbers are filled up with -1.
    minus_one_is_absent: bool = False
    ignores_unlisted: bool = False
    is_partly_labelled: bool = False  # Its makers checked only some classes in each picture.

    def meaning(self) -> str:
        details = {
            f"counted from {self.offset}": self.offset,
            f"stored as {np.dtype(self.dtype).name}": self.dtype != "<f4",
            f"where the codes from 0 mean {', '.join(f'{state:g}' for state in self.states)}": self.states,
            f"confidences being out of {self.full_confidence}": self.full_confidence > 1,
        }
        return ", ".join([self.layout.value, *(text for text, applies in details.items() if applies)])

    def qualifier_keys(self) -> set[str]:
        keys = (self.confidence_key, self.difficult_key, *_OTHER_LISTS.get(self.label_key, ()))
        return {*filter(None, keys), VALUE_KEY, *([_NOT_DIFFICULT_KEY] if self.label_key == "labels" else [])}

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

    def numbered(self, features: Features) -> list[tuple[int, bytes | None, float]]:
        """Return each label's stored number, name and confidence. Objects of no class are left out."""
        numbers = example.numbers(features, self.label_key)
        if not all(float(number).is_integer() for number in numbers):
            raise BadRecord(f"bad label: {self.label_key!r} holds a fraction, not a class number")
        names: Sequence[bytes | None] = example.values(features, self.label_key.removesuffix("label") + "text", BYTES)
        if len(names) != len(numbers):
            names = [None] * len(numbers)
        is_objects = self.layout is Layout.OBJECTS
        return [
            (int(number), name, value)
            for number, name, value in zip(numbers, names, self._confidences(features, numbers), strict=True)
            if not (is_objects and number == 0 < self.offset and name in _NO_CLASS)
            and not (self.is_padded and number == -1)
        ]

    def _confidences(self, features: Features, numbers: Sequence[float]) -> list[float]:
        values = [1.0] * len(numbers)
        if stored := example.numbers(features, self.confidence_key):
            if len(stored) != len(numbers):
                raise BadRecord(f"bad label: {len(numbers)} classes with {len(stored)} confidences")
            lowest = 0.0 if self.minus_one_is_absent else IGNORE
            values = [lowest if value == IGNORE else value / self.full_confidence for value in stored]
        difficult = example.numbers(features, self.difficult_key)
        if self.label_key == "labels" and _NOT_DIFFICULT_KEY in features:
            difficult = [number not in example.numbers(features, _NOT_DIFFICULT_KEY) for number in numbers]
        if len(difficult) != len(numbers):
            return values
        return [IGNORE if is_difficult else value for value, is_difficult in zip(values, difficult, strict=True)]

    def _labels(self, features: Features, class_num: int) -> tuple[np.ndarray, np.ndarray]:
        if self.layout is Layout.DENSE:
            dense = self._dense(features)
            if len(dense) != class_num:
                raise BadRecord(f"bad label: {len(dense)} values for {class_num} classes")
            found = np.flatnonzero(dense != 0)
            indices, values = found.tolist(), dense[found].tolist()
        elif self.layout in (Layout.SPARSE, Layout.PARTIAL):
            indices, values = self._sparse(features, class_num)
        else:
            indices, values = self._from_numbers(features)
        if indices and not 0 <= min(indices) <= max(indices) < class_num:
            wrong = (min(indices) if min(indices) < 0 else max(indices)) + self.offset
            raise BadRecord(f"bad label: class {wrong} is outside {self.offset} to {class_num - 1 + self.offset}")
        for value in values:
            if not (0 <= value <= 1 or value == IGNORE):
                raise BadRecord(f"bad label: confidence {value:g} is neither within 0 to 1 nor -1")
        if self.minus_one_is_absent and self.layout in STATING_LAYOUTS:
            values = [max(value, 0.0) for value in values]
        listed, confidences = np.array(indices, np.int64), np.array(values, np.float32)
        if self.ignores_unlisted or self.layout is Layout.PARTIAL:
            every = np.full(class_num, IGNORE, np.float32)
            every[listed] = confidences
            listed, confidences = np.arange(class_num), every
        elif 0 not in values:
            return listed, confidences
        return listed[confidences != 0], confidences[confidences != 0]

    def _dense(self, features: Features) -> np.ndarray:
        if self.class_keys:
            return np.array([value for key in self.class_keys for value in example.numbers(features, key)], np.float32)
        if example.kind_of(features, self.label_key) == BYTES:
            raw = example.first(features, [self.label_key], BYTES) or b""
            if len(raw) % np.dtype(self.dtype).itemsize:
                raise BadRecord(f"bad label: {len(raw)} bytes are not {np.dtype(self.dtype).name} values")
            return np.frombuffer(raw, self.dtype)
        stored = example.numbers(features, self.label_key)[:]
        if self.states and not set(stored) <= set(range(len(self.states))):
            raise BadRecord(f"bad label: a code is outside 0 to {len(self.states) - 1}")
        return np.array([self.states[int(code)] for code in stored] if self.states else stored, np.float32)

    def _sparse(self, features: Features, class_num: int) -> tuple[list[int], list[float]]:
        key = KNOWN_KEY if self.layout is Layout.PARTIAL else INDEX_KEY
        if key not in features:
            raise BadRecord(f"no label under {key!r}")
        if (stated := self.stated_class_num(features)) not in (None, class_num):
            raise BadRecord(f"bad label: written for {stated} classes, not {class_num}")
        indices = list(example.values(features, key, INTEGERS))
        values = list(example.values(features, VALUE_KEY, FLOATS))
        if len(indices) != len(values):
            raise BadRecord(f"bad label: {len(indices)} classes with {len(values)} confidences")
        return indices, values

    def _from_numbers(self, features: Features) -> tuple[list[int], list[float]]:
        kind = example.kind_of(features, self.label_key)
        if kind == BYTES or (kind is None and self.layout is not Layout.OBJECTS):  # A picture may have no object.
            raise BadRecord(f"no class number under {self.label_key!r}")
        numbered = [(number, value) for number, _, value in self.numbered(features)]
        if self.layout is Layout.SINGLE and len(numbered) != 1:
            raise BadRecord(
                f"bad label: {len(numbered)} classes, where other records have one (see --label_kind=indices)"
            )
        for key, value in _OTHER_LISTS.get(self.label_key, {}).items():
            numbered += [(number, value) for number in example.values(features, key, INTEGERS)]
        labels: dict[int, float] = {}
        for number, value in numbered:
            labels[number - self.offset] = stronger(value, labels.get(number - self.offset, 0.0))
        indices = sorted(labels)
        return indices, [labels[index] for index in indices]


def stronger(one: float, other: float) -> float:
    """Choose between two confidences for one class in one image. Present beats ignored, which beats absent."""
    return max(one, other, key=lambda value: (value > 0, abs(value)))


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


def write_record(
    record: Record, size: tuple[int, int], class_num: int, layout: Layout, conversion: RgbConversion = AS_FILES_SAY
) -> bytes:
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
        key = {Layout.SINGLE: "label", Layout.PARTIAL: KNOWN_KEY}.get(layout, INDEX_KEY)
        features[key] = (INTEGERS, record.indices.tolist())
        if layout is not Layout.SINGLE:
            features[VALUE_KEY] = (FLOATS, record.values.tolist())
    if conversion != AS_FILES_SAY:
        features[CONVERSION_KEY] = (BYTES, [json.dumps(conversion.to_json()).encode()])
    return example.serialize({**features, "image": (BYTES, [record.image])})
