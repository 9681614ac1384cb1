"""A numbered set of labelled images."""

import contextlib
import hashlib

import numpy as np

from resnet.config.labels import PRESENT_FROM
from resnet.config.pictures import AS_FILES_SAY, Rendering
from resnet.records import framing
from resnet.records.manifest import Manifest
from resnet.records.reader import Reader
from resnet.records.schema import Layout, Record, Schema

_COUNTED_RECORDS = 4096


class Dataset:
    """Records are numbered through the files in natural order of their names. See `open_dataset`."""

    def __init__(
        self,
        reader: Reader,
        schema: Schema,
        class_num: int,
        class_names: tuple[str, ...] | None,
        manifest: Manifest | None,  # if it describes exactly these records
    ) -> None:
        self.source = reader.source
        self.schema = schema
        self.class_num = class_num
        self.class_names = class_names
        self.single_label = schema.layout is Layout.SINGLE
        self.fingerprint = _fingerprint(reader, schema)
        self.rendering = AS_FILES_SAY
        self.is_rendered = False  # our builder has applied it
        self._reader = reader
        self._manifest = manifest

    def __len__(self) -> int:
        return len(self._reader)

    @property
    def pending_rendering(self) -> Rendering:
        """What to decode the records' images with."""
        return AS_FILES_SAY if self.is_rendered else self.rendering

    def read(self, number: int) -> Record:
        """Safe from any thread. Raises BadRecord."""
        return self.schema.record(self._reader.payload(int(number)), self.class_num)

    def locate(self, number: int) -> str:
        return self._reader.locate(int(number))

    def name_of(self, number: int) -> str:
        with contextlib.suppress(framing.BadRecord):
            return self.read(number).name or self.locate(number)
        return self.locate(number)

    def shard_digests(self) -> list[int]:
        return self._reader.index.digests

    def label_counts(self, threshold: float = PRESENT_FROM, most: int = _COUNTED_RECORDS) -> np.ndarray:
        """Images that have each class. Unless the manifest has counted so, estimated from `most` records."""
        manifest = self._manifest
        if manifest and (manifest.counted_from == threshold or self.single_label):
            return np.array(manifest.label_counts, np.int64)
        counts, as_in_manifest = np.zeros((2, self.class_num), np.int64)
        sample = self._reader.sample(most)
        for number in sample:
            with contextlib.suppress(framing.BadRecord):
                record = self.read(number)
                counts[record.present(threshold)] += 1
                as_in_manifest[record.present(manifest.counted_from if manifest else threshold)] += 1
        estimate = counts * (len(self) / len(sample))
        if manifest:  # the sample only corrects its counts, so that they stay exact for labels of 0 and 1
            stored = np.array(manifest.label_counts)
            estimate = np.where(as_in_manifest, stored * counts / np.maximum(as_in_manifest, 1), stored + estimate)
        return np.round(estimate).astype(np.int64)

    def close(self) -> None:
        self._reader.close()


def _fingerprint(reader: Reader, schema: Schema) -> str:
    """Checkpoints keep this to know their data again, so it must never change for the same records."""
    content = framing.join_digests(zip(reader.index.counts, reader.index.digests, strict=True))
    described = f"{len(reader)} {content} {schema.image_key} {schema.label_key} {schema.offset}"
    return hashlib.sha256(described.encode()).hexdigest()[:16]
