"""Near duplicates across splits: copies that were resized or encoded again, found by a perceptual hash."""

import contextlib
import itertools
from collections.abc import Mapping
from typing import Any

import cv2
import numpy as np

from resnet.comm.world import World
from resnet.images import BadImage, pictures
from resnet.records import BadRecord, Dataset

_SIDE, _FREQUENCIES = 32, 8
_MOST_BITS, _MOST_DIFFERENCE = 12, 0.15  # of the hashes; of the thumbnails, over their own spread
_LEAST_SPREAD = 2.0  # grey levels. Blank pictures are all alike.
_PAIRS_LISTED = 1000


def thumbnail(data: bytes, dataset: Dataset) -> np.ndarray | None:
    with contextlib.suppress(BadImage):
        pixels = np.asarray(pictures.load(data, 4 * _SIDE, dataset.pending_rendering), np.float32)
        small = cv2.resize(pixels, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA)
        return small if small.std(axis=(0, 1)).mean() >= _LEAST_SPREAD else None
    return None


def perceptual_hash(small: np.ndarray | None) -> int:
    """Which of the 64 lowest frequencies are above their median. 0 for no picture."""
    if small is None:
        return 0
    low = cv2.dct(small.mean(axis=2))[:_FREQUENCIES, :_FREQUENCIES]
    return int.from_bytes(np.packbits(low > np.median(low)).tobytes())


def near_duplicates(datasets: Mapping[str, Dataset], hashes: Mapping[str, np.ndarray], world: World) -> dict[str, Any]:
    """Collective. For each record, the likest one in each earlier split, unless that is the very same file."""
    pairs = []
    for (first, theirs), (second, own) in itertools.combinations(hashes.items(), 2):
        for number in np.flatnonzero(own)[world.rank :: world.size].tolist():
            distances = np.bitwise_count(theirs ^ own[number])
            near = np.flatnonzero(distances <= _MOST_BITS)
            for other in near[np.argsort(distances[near], kind="stable")[:3]].tolist():
                if names := _copies((datasets[first], other), (datasets[second], number)):
                    pairs.append({"splits": [first, second], "records": names})
                    break
    everyones = sorted((pair for part in world.allgather(pairs) for pair in part), key=str)
    return {"count": len(everyones), "pairs": everyones[:_PAIRS_LISTED]}


def _copies(*places: tuple[Dataset, int]) -> list[str] | None:
    """The names of two records, if their pictures are alike but their files are not."""
    try:
        records = [dataset.read(number) for dataset, number in places]
    except BadRecord:
        return None
    one, other = (thumbnail(record.image, dataset) for record, (dataset, _) in zip(records, places, strict=True))
    if one is None or other is None or records[0].image == records[1].image:
        return None
    if (one - other).std() > _MOST_DIFFERENCE * one.std(axis=(0, 1)).mean():
        return None
    return [record.name or dataset.locate(number) for record, (dataset, number) in zip(records, places, strict=True)]
