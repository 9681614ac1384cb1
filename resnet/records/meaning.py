"""Work out a schema from a sample of records: which features hold the image and the labels, and what they mean."""

import collections
import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from resnet.config.records import RecordSettings
from resnet.errors import UserError, suggestion
from resnet.records import example, sidecars
from resnet.records.example import BYTES, FLOATS, INTEGERS, Features
from resnet.records.schema import (
    IGNORE,
    INDEX_KEY,
    KNOWN_KEY,
    STATING_LAYOUTS,
    Layout,
    Schema,
    image_file,
    is_image_file,
)
from resnet.records.sources import Source

OBJECTS_KEY = "image/object/class/label"
_IMAGE_KEYS = ("image", "image/encoded", "image_raw", "img")
TFDS_LABEL_KEYS = ("objects/label", "panoptic_objects/label", "correct_multi_labels", "real_label", "attributes")
_LABEL_KEYS = (INDEX_KEY, KNOWN_KEY, "label", "image/class/label", "labels", OBJECTS_KEY, *TFDS_LABEL_KEYS)
_OF_OBJECTS = re.compile(r"image/object/|\w*objects\w*/")
# Open Images and LVIS have these.
_OF_PARTLY_LABELLED = {"objects/confidence", "image/class/confidence", "neg_category_ids"}
_CHEXPERT_STATES = ("uncertain", "positive", "negative", "unmentioned")  # They are in the order of TFDS's codes.
# Wide integers come first, since their bytes also fit the narrow types.
_RAW_TYPES = ("<f4", "<f8", "<f2", "<i8", "<i4", "<i2", "i1")
_CONFIDENCES = r"confidences?|conf|scores?|probs?|probabilit(y|ies)|values?|(is_)?present"


@dataclass(frozen=True)
class Evidence:
    sample: Sequence[Features]
    keys: Sequence[str]
    label_key: str
    source: Source
    is_ours: bool  # The builder has settled what the labels mean.

    def refusal(self, text: str) -> UserError:
        return UserError(f"{self.source}: {self.label_key!r} {text}")


def detect_schema(sample: Sequence[Features], settings: RecordSettings, source: Source, is_ours: bool) -> Schema:
    where = str(source)
    keys = sorted({key for features in sample for key in features})
    image_key = _choose(settings.image_key, _IMAGE_KEYS, keys, "image", where)
    images = [image_file(features, image_key) for features in sample]
    if not any(map(is_image_file, images)):
        holds = "is neither an image file nor raw pixels of a stated size" if any(images) else "is empty"
        raise UserError(
            f"{where} holds no usable image: {image_key!r} {holds} in all {len(sample)} records tried; "
            "export the records with their images, or name the right feature with --image_key"
        )
    groups = sorted({key.rpartition("/")[0] for key in keys} & {settings.label_key or "attributes"} - {"", *keys})
    label_key = _choose(settings.label_key, _LABEL_KEYS, keys + groups, "label", where)
    return _with_meaning(image_key, Evidence(sample, keys, label_key, source, is_ours), settings)


def _choose(given: str | None, usual: Sequence[str], keys: Sequence[str], what: str, where: str) -> str:
    for key in [given] if given else usual:
        if key in keys:
            return key
    listing = f"its features are {', '.join(keys) or 'none'}"
    if given:
        raise UserError(f"--{what}_key={given}: {where} has no such feature ({listing}){suggestion(given, keys)}")
    raise UserError(f"{where} holds no usable {what} under a known key ({listing}); name one with --{what}_key")


def _with_meaning(image_key: str, evidence: Evidence, settings: RecordSettings) -> Schema:
    schema = _shape(Schema(image_key, evidence.label_key, Layout.DENSE), evidence, settings)
    ignores = settings.unlisted == "ignore" and not schema.states
    if ignores and schema.layout in (Layout.SPARSE, Layout.DENSE, Layout.SINGLE):
        raise evidence.refusal(
            f"holds {schema.layout.value}; give --unlisted=ignore to `resnet data build`, or drop it"
        )
    is_absent = settings.minus_one == "absent" and not schema.states
    is_partly_labelled = bool(_OF_PARTLY_LABELLED & schema.qualifier_keys() & set(evidence.keys))
    schema = dataclasses.replace(
        schema, ignores_unlisted=ignores, minus_one_is_absent=is_absent, is_partly_labelled=is_partly_labelled
    )
    if schema.layout not in STATING_LAYOUTS:
        default = 1 if schema.label_key == OBJECTS_KEY else 0
        return dataclasses.replace(schema, offset=default if settings.label_offset is None else settings.label_offset)
    if settings.label_offset:
        raise UserError(
            f"--label_offset does not fit {evidence.source}, whose labels are {schema.layout.value}; drop it"
        )
    return schema


def _shape(schema: Schema, evidence: Evidence, settings: RecordSettings) -> Schema:
    key, sample = evidence.label_key, evidence.sample
    if key in (INDEX_KEY, KNOWN_KEY):
        return dataclasses.replace(schema, layout=Layout.SPARSE if key == INDEX_KEY else Layout.PARTIAL)
    if key not in evidence.keys:  # Each class has its own feature, as in TFDS's celeb_a.
        members = tuple(name for name in evidence.keys if name.startswith(f"{key}/"))
        _check_vectors(
            [[v for name in members for v in example.numbers(one, name)] for one in sample], evidence, settings
        )
        return dataclasses.replace(schema, class_keys=members)
    kinds = collections.Counter(filter(None, (example.kind_of(features, key) for features in sample)))
    kind = max(kinds, key=kinds.__getitem__, default=INTEGERS)
    labels = [list(example.values(one, key, kind)) for one in sample if example.kind_of(one, key) == kind]
    if _OF_OBJECTS.match(key) and kind != BYTES:
        return _qualified(dataclasses.replace(schema, layout=Layout.OBJECTS), evidence)
    if evidence.is_ours:
        return schema if kind == BYTES else dataclasses.replace(schema, layout=Layout.SINGLE)
    if kind == BYTES:
        return dataclasses.replace(schema, dtype=_raw_type(labels, evidence, settings))
    if states := _states(labels, evidence, settings):
        return dataclasses.replace(schema, states=states)
    is_list = settings.label_kind == "indices" or sidecars.is_class_list(evidence.source.folder, key)
    if settings.label_kind == "vector" or (not is_list and _are_vectors(labels, kind, evidence)):
        _check_vectors(labels, evidence, settings)
        return schema
    is_single = {len(label) for label in labels} == {1} and not (is_list or key.endswith("labels"))
    is_padded = any(len(label) > 1 and label[-1] == -1 for label in labels)
    layout = Layout.SINGLE if is_single else Layout.SEVERAL
    return _qualified(dataclasses.replace(schema, layout=layout, is_padded=is_padded), evidence)


def _are_vectors(labels: list[list[Any]], kind: str, evidence: Evidence) -> bool:
    lengths = collections.Counter(map(len, labels))
    length, count = lengths.most_common(1)[0] if lengths else (0, 0)
    is_even = count >= 0.9 * len(labels)
    values = {value for label in labels for value in label}
    if not all(float(value).is_integer() for value in values):
        return True
    if length < 2 or not is_even:
        return kind == FLOATS and is_even and length == 1 and values <= {-1, 0, 1}
    if sum(set(label) <= {-1, 0, 1} for label in labels) >= 0.9 * len(labels):
        return True
    # A list of class numbers repeats none.
    unpadded = ([value for value in label if value != -1] for label in labels)
    if 2 * sum(len(set(label)) < len(label) for label in unpadded) > len(labels):
        raise evidence.refusal(
            f"holds rows such as {labels[0][:14]}, which repeat numbers and so may be codes, counts or padded lists; "
            "give --label_kind=indices if each is a class number, or name another feature with --label_key"
        )
    return False


def _check_vectors(vectors: Sequence[Any], evidence: Evidence, settings: RecordSettings) -> None:
    odd = [vector for vector in vectors if not _are_confidences(np.asarray(vector))]
    if 2 * len(odd) > len(vectors):
        raise evidence.refusal(
            f"holds values such as {list(odd[0][:8])}, which are neither class numbers nor confidences from 0 to 1; "
            "name another feature with --label_key"
        )
    if settings.minus_one is None and set(np.unique(np.concatenate(vectors)).tolist()) == {1, -1}:
        raise evidence.refusal("has only 1 and -1; say what -1 means with --minus_one=absent or =ignore")


def _are_confidences(values: np.ndarray, least: float = 0.0) -> bool:
    with np.errstate(invalid="ignore"):
        wide = values.astype(np.float64)
        return bool(((wide == 0) | (wide == IGNORE) | ((least <= wide) & (wide <= 1))).all())


def _raw_type(labels: list[list[bytes]], evidence: Evidence, settings: RecordSettings) -> str:
    """`array.tobytes()` keeps no type, but under a wrong one the ones turn into absurd numbers."""
    raws = [label[0] for label in labels if len(label) == 1 and not _is_text(label[0])]
    telling = [raw for raw in raws if any(raw)] or raws
    fitting = {}
    for dtype in map(np.dtype, _RAW_TYPES):
        vectors = [np.frombuffer(raw, dtype) for raw in telling if len(raw) % dtype.itemsize == 0]
        least = 1e-30 if dtype.itemsize > 2 else 1e-3
        vectors = [vector for vector in vectors if _are_confidences(vector, least)]
        if vectors and (
            len(vectors) >= 0.9 * len(telling)
            or (dtype == "<f4" and 2 * len(vectors) > len(telling) and any((vector == 1).any() for vector in vectors))
        ):
            fitting[dtype.str] = vectors
    if not fitting:
        raise evidence.refusal(
            "holds neither class numbers nor float32 values, nor a vector of another type; "
            "name another feature with --label_key"
        )
    are_whole = (name for name, vectors in fitting.items() if np.isin(np.concatenate(vectors), (0, 1, -1)).all())
    is_soft = "<f4" in fitting and "<f2" not in fitting
    chosen = "<f4" if is_soft else next(are_whole, next(iter(fitting)))
    if chosen[1] == "i":
        chosen = next((name for name, vectors in fitting.items() if len(vectors[0]) == settings.class_num), chosen)
    _check_vectors(fitting[chosen], evidence, settings)
    return chosen


def _is_text(raw: bytes) -> bool:
    return all(byte >= 32 for byte in raw) and raw.isascii()


def _states(labels: list[list[Any]], evidence: Evidence, settings: RecordSettings) -> tuple[float, ...]:
    """TFDS's chexpert declares a list of classes, but holds a code for each finding."""
    if len({len(label) for label in labels}) != 1 or len(labels[0]) < 2:
        return ()
    names = sidecars.tfds_names(evidence.source.folder, evidence.label_key)
    if not names and "image_view" in evidence.keys and all(set(label) <= {0, 1, 2, 3} for label in labels):
        names = list(_CHEXPERT_STATES)
    uncertain = 0.0 if settings.minus_one == "absent" else IGNORE
    unmentioned = IGNORE if settings.unlisted == "ignore" else 0.0
    values = dict(zip(_CHEXPERT_STATES, (uncertain, 1.0, 0.0, unmentioned), strict=True))
    return tuple(values[name] for name in names) if values.keys() >= set(names) else ()


def _qualified(schema: Schema, evidence: Evidence) -> Schema:
    difficult = None if schema.layout is Layout.SINGLE else _companion("(is_)?difficult", evidence)
    key = _companion(_CONFIDENCES, evidence)
    values = [value for features in evidence.sample for value in example.numbers(features, key)]
    if schema.layout is Layout.SINGLE:
        if not (key and "conf" in key and 0 in values):  # A single label counts as present, unless its confidence is 0.
            return schema
        schema = dataclasses.replace(schema, layout=Layout.SEVERAL)
    highest = max(values, default=1)
    is_whole = all(float(value).is_integer() for value in values)
    is_scale = highest == 10 or 50 < highest <= 100 or (highest < 10 and schema.layout is Layout.OBJECTS)
    if key and highest > 1 and not (is_whole and is_scale and "conf" in key):
        if "conf" in key:
            raise evidence.refusal(f"comes with {key!r}, which goes up to {highest:g}; write it from 0 to 1")
        key, highest = None, 1
    full = 1 if highest <= 1 else 10 if highest <= 10 else 100  # TFDS's open_images_v4 counts tenths.
    return dataclasses.replace(schema, confidence_key=key, full_confidence=full, difficult_key=difficult)


def _companion(names: str, evidence: Evidence) -> str | None:
    """A feature beside the labels, with such a name and a number for each label."""
    key = evidence.label_key
    parent = key[: key.rfind("/") + 1]
    starts = (parent, parent.removesuffix("class/"), f"{key}/", f"{key}_", f"{key.removesuffix('s')}_")
    pattern = re.compile(f"({'|'.join(map(re.escape, starts))})({names})")
    for other in filter(pattern.fullmatch, evidence.keys):
        pairs = [(example.numbers(one, other), example.numbers(one, key)) for one in evidence.sample]
        fits = [len(values) == len(labels) for values, labels in pairs if values]
        if other != key and 2 * sum(fits) > len(fits):
            return other
    return None
