"""The pictures of --unlabelled: which of them are new, and the model's guesses for those to label next."""

import logging
import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from resnet.comm.world import World
from resnet.config.pictures import AS_FILES_SAY, RgbConversion
from resnet.errors import UserError
from resnet.evaluation.activation import probabilities, with_answer_odds
from resnet.evaluation.cache.pictures import Pictures
from resnet.images import BadImage, channels
from resnet.images.paths import normalized, read_file
from resnet.inference.listing import in_folder, located, with_channels
from resnet.model.backend import Backend
from resnet.model.frozen import pooled
from resnet.model.network import Network
from resnet.prepare.shards import for_storage
from resnet.records import BadRecord
from resnet.records.catalog import Described
from resnet.review.choosing import choose, doubt_of
from resnet.review.subject import Labelled, Subject
from resnet.review.suspects import positives_of

log = logging.getLogger(__name__)
_OFFERED, _MOST_GUESSES = 9, 50  # A digit's key ticks each of the first.
_BATCH = 256


class Proposal(NamedTuple):
    path: str
    offered: list[tuple[int, float]]  # These are the likeliest classes, with their scores.
    guessed: list[int]


def new_pictures(folder: str, subject: Subject, decided: Collection[str]) -> list[str]:
    """Absolute paths. A file that the records or the corrections have is left out, and so is a second copy."""
    top, ends = Path(os.path.abspath(folder)), channels.ends_of(subject.model.spec.conversion.channels)  # noqa: PTH100
    paths = [str(located(each).path) for each in with_channels(in_folder(top), ends)]
    known = {key for part in (*subject.parts, *subject.held_back) for key in part.catalog.rows["file"].tolist()}
    new = []
    for path in sorted(paths, key=lambda path: normalized(path) not in decided):
        try:
            key = Described.of(path, read_file(path), None, ()).file
        except BadImage as error:
            log.warning("%s is left out: %s", path, error)
            continue
        if key not in known and normalized(path) not in decided:
            new.append(path)
        known.add(key)
    if not new:
        why = f"all {len(paths)} pictures in {folder} have labels already" if paths else f"{folder} has no pictures"
        raise UserError(f"{why}; give another folder as --unlabelled")
    log.info("%d of the %d pictures in %s are new", len(new), len(paths), folder)
    return new


def as_stored(path: str, conversion: RgbConversion) -> bytes:
    """The bytes that a build would store, so that a refit finds their features in the cache."""
    try:
        return for_storage(read_file(path), conversion=conversion)[0]
    except BadImage as error:
        raise BadRecord(str(error)) from None


def propose(paths: list[str], subject: Subject, labelled: Labelled | None, count: int, world: World) -> list[Proposal]:
    """Collective, and empty but on rank 0."""
    spec = subject.model.spec
    pool = Pictures(len(paths), lambda n: as_stored(paths[n], spec.conversion), AS_FILES_SAY, paths.__getitem__)
    features = subject.features(pool, world)

    def on_root() -> list[Proposal]:
        for number, why in features.bad.items():
            log.warning("%s is left out: %s", paths[number], why)
        if not len(rows := features.readable()):
            raise UserError("no picture of --unlabelled could be read; check the folder")
        head, vectors = Network(spec, subject.model.weights, Backend(head_only=True)), pooled(features.maps)[rows]

        def scores(rows: np.ndarray) -> Iterator[np.ndarray]:
            for start in range(0, len(rows), _BATCH):
                logits = head.infer(features.maps[rows[start : start + _BATCH]])[1]
                yield probabilities(with_answer_odds(logits, spec), spec.activation)

        positives = positives_of(labelled.labels, subject.positive_from) if labelled else np.zeros(spec.class_num)
        doubt = np.concatenate([doubt_of(each, positives) for each in scores(rows)])
        vectors = vectors.astype(np.float32, copy=False)
        chosen = rows[choose(labelled.pooled if labelled else vectors[:0], vectors, doubt, count)]
        own = (row for batch in scores(chosen) for row in batch)
        return [_proposal(paths[row], each, subject.is_single_label) for row, each in zip(chosen, own, strict=True)]

    return world.together(lambda: on_root() if world.is_root else [])


def _proposal(path: str, scores: np.ndarray, is_single_label: bool) -> Proposal:
    order = np.argsort(-scores, kind="stable")[:_MOST_GUESSES]
    guessed = order[:1] if is_single_label else order[scores[order] >= 0.5]
    offered = order[: max(_OFFERED, len(guessed))].tolist()
    return Proposal(path, [(index, scores[index].item()) for index in offered], guessed.tolist())
