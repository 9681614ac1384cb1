"""Score a network on a data set, with the records shared among the ranks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from resnet.comm.watchdog import watched
from resnet.comm.world import World
from resnet.config.labels import PRESENT_FROM
from resnet.evaluation import Digester, Scorer, Scores
from resnet.evaluation.activation import with_answer_odds
from resnet.evaluation.cache.features import Features
from resnet.evaluation.table import label_codes
from resnet.inputs.pipeline import Batch, evaluation_batches
from resnet.inputs.viewing import over_turns
from resnet.model.network import Network
from resnet.records import Dataset
from resnet.records.schema import IGNORE


@dataclass(frozen=True)
class Evaluation:
    scores: Scores
    bad: dict[int, str]  # This says why each skipped record of any rank could not be read.


def evaluate(
    network: Network,
    dataset: Dataset,
    world: World,
    batch_size: int,
    positive_from: float = PRESENT_FROM,
    threads: int | None = None,
    on_batch: Callable[[np.ndarray, Batch], bool | None] | None = None,
    features: Features | None = None,
    cuts: np.ndarray | None = None,
    digests: dict[str, str] | None = None,
    known_logits: Mapping[int, np.ndarray] | None = None,
) -> Evaluation:
    """All ranks call this. `on_batch(logits, batch)` sees this rank's batches, and may return True to stop early.

    With the data set's `features`, the network is only a head. The `digests` of an earlier call save reading each
    record a second time. `known_logits` take the place of the network's, by record.
    """
    spec = network.spec
    scorer = Scorer(spec.class_num, spec.activation, positive_from, cuts)
    digester = Digester(dataset)
    bad: dict[int, str] = {}
    if features:
        batches = features.evaluation_batches(world, batch_size)
    else:
        batches = evaluation_batches(dataset, world, spec, batch_size, threads)
    for batch in watched(batches, "reading the records"):
        bad |= batch.bad
        logits = np.empty((0, spec.class_num), np.float32)
        if len(batch.records):
            logits = over_turns(network.infer, batch.images, batch.sideways)[1]
        if known_logits:
            for row, record in enumerate(batch.records.tolist()):
                logits[row] = known_logits.get(record, logits[row])
        logits = with_answer_odds(logits, spec)
        for question in spec.competing:  # One answer holds, so a picture that lacks it was not asked.
            answers = batch.labels[:, question.classes]
            batch.labels[:, question.classes] = np.where((answers > 0).any(axis=1, keepdims=True), answers, IGNORE)
        scorer.add(logits, batch.labels)
        if not digests:
            digester.add(batch.records, label_codes(batch.labels, positive_from))
        if on_batch and on_batch(logits, batch):
            break
    everyones_bad = sorted(item for part in world.allgather(bad) for item in part.items())
    scores = replace(scorer.finish(world), digests=digests or digester.finish(world))
    return Evaluation(scores, dict(everyones_bad))
