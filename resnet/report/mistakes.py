"""The images on which a model is most surely wrong."""

import dataclasses
import io
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from PIL import Image

from resnet.comm.world import World
from resnet.evaluation.activation import ranking_scores, to_probability
from resnet.images import BadImage, pictures
from resnet.records import BadRecord, Dataset

_THUMBNAIL = 256


@dataclass(frozen=True)
class Mistake:
    sureness: float
    record: int
    index: int  # the class that is wrong
    score: float
    labels: tuple[int, ...]  # the classes that are present
    place: str = ""
    jpeg: bytes = b""
    heat: bytes = b""  # a JPEG too


class MistakeFinder:
    """Keeps each image's worst mistake of either kind, for the `count` worst images."""

    def __init__(self, activation: str, positive_from: float, count: int) -> None:
        self._activation, self._positive_from, self._count = activation, np.float32(positive_from), count
        self._found: dict[str, list[Mistake]] = {"false": [], "missed": []}

    def add(self, logits: np.ndarray, labels: np.ndarray, records: np.ndarray) -> None:
        scores, present = ranking_scores(logits, self._activation), labels >= self._positive_from
        # A label between 0 and the threshold is unsure itself, so predicting it is no clear mistake.
        if self._activation == "softmax":
            kinds = {"false": ((scores == scores.max(axis=1, keepdims=True)) & (labels == 0), scores)}
        else:
            kinds = {"false": ((scores >= 0) & (labels == 0), scores), "missed": ((scores < 0) & present, -scores)}
        for kind, (is_wrong, sureness) in kinds.items():
            for row in np.flatnonzero(is_wrong.any(axis=1)):
                index = int(np.where(is_wrong[row], sureness[row], -np.inf).argmax())
                score = float(to_probability(scores[row, index], self._activation))
                known = tuple(np.flatnonzero(present[row]).tolist())
                self._found[kind].append(Mistake(float(sureness[row, index]), int(records[row]), index, score, known))
            self._found[kind] = self._worst(self._found[kind])

    def finish(self, world: World) -> dict[str, list[Mistake]]:
        """Collective."""
        parts = world.allgather(self._found)
        return {kind: self._worst(one for part in parts for one in part[kind]) for kind in self._found}

    def _worst(self, mistakes: Iterable[Mistake]) -> list[Mistake]:
        return sorted(mistakes, key=lambda mistake: (-mistake.sureness, mistake.record))[: self._count]


def with_pictures(mistakes: Iterable[Mistake], dataset: Dataset, side: int = _THUMBNAIL) -> list[Mistake]:
    return [_with_picture(mistake, dataset, side) for mistake in mistakes]


def _with_picture(mistake: Mistake, dataset: Dataset, side: int) -> Mistake:
    place = dataset.locate(mistake.record)
    try:
        record = dataset.read(mistake.record)
        picture = pictures.load(record.image, side, dataset.pending_rendering)
    except (BadImage, BadRecord):  # TensorFlow decodes a few damaged JPEGs that Pillow refuses
        return dataclasses.replace(mistake, place=place)
    picture.thumbnail((side, side))
    return dataclasses.replace(mistake, place=record.name or place, jpeg=as_jpeg(picture))


def as_jpeg(picture: Image.Image) -> bytes:
    jpeg = io.BytesIO()
    picture.save(jpeg, "JPEG", quality=80)
    return jpeg.getvalue()
