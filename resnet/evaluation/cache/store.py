"""Cached features on disk, in a folder named after everything that they depend on. All are computed in float32."""

import contextlib
import dataclasses
import hashlib
import logging
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from google_crc32c import Checksum

from resnet.config.model import ModelSpec
from resnet.evaluation.cache.features import Part
from resnet.evaluation.cache.labels import SparseLabels
from resnet.files import StorageError, atomic_writer
from resnet.inputs.selection import order_of
from resnet.model.frozen import kept_for
from resnet.model.structure import structure_of
from resnet.parts.backbones import BACKBONES
from resnet.parts.plugins import plugin_digests
from resnet.parts.sources import digest_of_package
from resnet.parts.views import VIEWS
from resnet.records import Dataset

log = logging.getLogger(__name__)
FOLDER = "features"


class Store:
    """Features can be computed again, so a file that cannot be read or written only costs time."""

    def __init__(self, model_dir: Path, dataset: Dataset, spec: ModelSpec, weights: Mapping[str, np.ndarray]) -> None:
        structure, checksum = structure_of(spec), Checksum()
        for name in structure.shapes:
            if name not in structure.head:
                checksum.update(np.ascontiguousarray(weights[name]))
        without_head = dataclasses.replace(
            spec, head="", prototypes=0, random_features=False, head_dropout=0.0, activation="", class_names=None
        )
        records = order_of(dataset), dataset.schema, dataset.pending_conversion  # The labels are kept too.
        parts = BACKBONES.digests.get(spec.architecture), VIEWS.digests.get(spec.view)  # A script may register them.
        code = digest_of_package(), plugin_digests(), parts
        described = ascii((records, without_head, kept_for(spec), checksum.hexdigest(), code))
        self._folder = model_dir / FOLDER / hashlib.sha256(described.encode()).hexdigest()[:16]
        self._count = len(dataset)

    def read(self) -> Iterator[Part]:
        """The records from the first on, as far as they are there."""
        start = 0
        while start < self._count and (part := self._read_part(start)):
            yield part
            start += len(part.records) + len(part.bad)

    def write(self, start: int, part: Part) -> None:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with atomic_writer(self._path(start)) as file:
                bad, why = np.array(list(part.bad), np.int64), np.array(list(part.bad.values()), str)
                arrays = {"maps": part.maps, "records": part.records, "bad": bad, "why": why} | part.labels.to_arrays()
                np.savez(file, allow_pickle=False, **arrays)
        except (OSError, StorageError) as error:
            log.warning("WARNING: cannot keep features in %s (%s); a restart computes them again", self._folder, error)

    def _read_part(self, start: int) -> Part | None:
        with contextlib.suppress(OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile):
            with self._path(start).open("rb") as file, np.load(file) as arrays:
                part = dict(arrays)
            wanted = part["records"] < self._count
            bad = {int(n): str(why) for n, why in zip(part["bad"], part["why"], strict=True) if n < self._count}
            return Part(part["maps"][wanted], SparseLabels.from_arrays(part)[wanted], part["records"][wanted], bad)
        return None

    def _path(self, start: int) -> Path:
        return self._folder / f"{start:09d}.npz"
