"""Telling a schema from a sample of records."""

from collections.abc import Sequence

from resnet.config.records import RecordSettings
from resnet.errors import UserError, suggestion
from resnet.records.example import Features
from resnet.records.meaning import OBJECTS_KEY, Evidence, with_meaning
from resnet.records.schema import INDEX_KEY, KNOWN_KEY, Schema, image_file, is_image_file
from resnet.records.sources import Source

_IMAGE_KEYS = ("image", "image/encoded", "image_raw", "img")
TFDS_LABEL_KEYS = ("objects/label", "panoptic_objects/label", "correct_multi_labels", "real_label", "attributes")
_LABEL_KEYS = (INDEX_KEY, KNOWN_KEY, "label", "image/class/label", "labels", OBJECTS_KEY, *TFDS_LABEL_KEYS)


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
    return with_meaning(image_key, Evidence(sample, keys, label_key, source, is_ours), settings)


def _choose(given: str | None, usual: Sequence[str], keys: Sequence[str], what: str, where: str) -> str:
    for key in [given] if given else usual:
        if key in keys:
            return key
    listing = f"its features are {', '.join(keys) or 'none'}"
    if given:
        raise UserError(f"--{what}_key={given}: {where} has no such feature ({listing}){suggestion(given, keys)}")
    raise UserError(f"{where} holds no usable {what} under a known key ({listing}); name one with --{what}_key")
