"""What features depend on. A cached one is found by the key of its backbone and the key of its picture.

Labels, order, splits and heads are in neither. Nor is the device, which changes only the last bits of float32.
It does count for a lower precision, whose rounding differs between instruction sets.
"""

import dataclasses
import functools
import hashlib
import importlib.metadata
from collections.abc import Mapping
from typing import cast

import google_crc32c
import numpy as np
import tensorflow as tf

from resnet.config.model import ModelSpec
from resnet.config.pictures import RgbConversion
from resnet.images.views import MIRRORS
from resnet.model.architectures import part_of
from resnet.model.frozen import kept_for
from resnet.model.structure import structure_of
from resnet.parts.backbones import BACKBONES
from resnet.parts.plugins import plugin_digests
from resnet.parts.sources import PACKAGE
from resnet.parts.views import VIEWS

# This code, and these libraries with TensorFlow, lie between a file's bytes and its features.
_CODE = (
    *("comm/runtime.py", "config/model.py", "config/pictures.py", "evaluation/cache/*.py"),
    *("images/**/*.py", "inputs/**/*.py", "model/**/*.py", "model/kernels/source/*.*", "parts/**/*.py"),
)
_LIBRARIES = ("imagecodecs", "numpy", "opencv-python-headless", "pillow", "pillow-heif", "tifffile")
# Every other field of a spec counts, so a new one is safe without a thought.
_OF_HEAD = (
    *("head", "class_num", "class_names", "activation", "questions"),
    *("head_dropout", "prototypes", "random_features"),
)


def picture_digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def entry_keys(digests: list[bytes], eval_flips: str) -> list[bytes]:
    """Return the key of each mirror image of each picture."""
    mirrors = [bytes([sum(1 << axis for axis in axes)]) for axes in MIRRORS[eval_flips]]
    return [mirror + digest for digest in digests for mirror in mirrors]


def backbone_key(
    spec: ModelSpec, weights: Mapping[str, np.ndarray], conversion: RgbConversion, rounding: str = ""
) -> str:
    """`conversion` is what the pictures' bytes still need. The spec's own may have been done by a build."""
    structure, (shape, kind) = structure_of(spec), kept_for(spec)
    # A checksum for each tensor is many times quicker than a hash, and other weights differ in many tensors.
    tensors = [
        (name, value.shape, value.dtype.str, google_crc32c.value(value))
        for name in structure.shapes
        if name not in structure.head
        for value in [np.ascontiguousarray(weights[name])]
    ]
    fields = {each.name: getattr(spec, each.name) for each in dataclasses.fields(spec) if each.name not in _OF_HEAD}
    fields |= {"image_size": spec.eval_shape, "eval_size": None, "eval_flips": None, "conversion": conversion}
    asked = cast(functools.partial, part_of(spec, BACKBONES, spec.architecture)).keywords  # It may want class_num.
    users_code = plugin_digests(), BACKBONES.digests.get(spec.architecture), VIEWS.digests.get(spec.view)
    described = fields, asked, shape[1:], np.dtype(kind).str, tensors, users_code, code_digest(), rounding
    return hashlib.sha256(ascii(described).encode()).hexdigest()[:32]


@functools.cache
def code_digest() -> str:
    """Our own code changes more often than its version."""
    sources = [path.read_bytes() for pattern in _CODE for path in sorted(PACKAGE.glob(pattern)) if path.is_file()]
    versions = [tf.__version__, *map(_version_of, _LIBRARIES)]
    return hashlib.sha256(b"\0".join([*sources, ascii(versions).encode()])).hexdigest()


def _version_of(library: str) -> str | None:
    try:
        return importlib.metadata.version(library)
    except importlib.metadata.PackageNotFoundError:
        return None
