"""Fill a cache of features. The ranks share the work, and each ends with all of it."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import psutil

from resnet.comm.world import World
from resnet.config.model import ModelSpec
from resnet.errors import UserError
from resnet.evaluation.cache.features import Features
from resnet.evaluation.cache.store import Store
from resnet.inputs.pipeline import evaluation_batches
from resnet.model.frozen import BackboneNetwork, kept_for
from resnet.progress import ProgressBar
from resnet.records import Dataset

BATCH_SIZE = 16  # on any number of ranks, since a picture's features depend on its batch in their last bits
_SECONDS_BETWEEN_FILES = 30
_SHARE_OF_MEMORY = 0.5


def most_records(spec: ModelSpec, world: World) -> int:
    """How many fit in this rank's share of the host's memory."""
    shape, kind = kept_for(spec)
    record_bytes = math.prod(shape) * np.dtype(kind).itemsize + 4 * spec.class_num
    return int(_SHARE_OF_MEMORY * psutil.virtual_memory().available / world.local_size / record_bytes)


def load(
    model_dir: Path, dataset: Dataset, spec: ModelSpec, weights: Mapping[str, np.ndarray], world: World
) -> tuple[Features, Store | None]:
    """Collective. What an earlier run left in `model_dir`, and on rank 0 the place for the rest."""
    features = world.together(lambda: _blank(len(dataset), spec, world))
    store = Store(model_dir, dataset, spec, weights) if world.is_root else None
    parts = store.read() if store else iter(())
    while part := world.broadcast(next(parts, None)):
        features.add(part)
    return features, store


def fill(
    features: Features,
    store: Store | None,
    dataset: Dataset,
    network: BackboneNetwork,
    world: World,
    threads: int,
    after_batch: Callable[[float], str | None],
) -> str | None:
    """Collective. `after_batch(seconds)` may give a reason to stop, which every rank then returns."""
    count, saved, saved_at, stop = len(dataset), features.done, time.monotonic(), None
    firsts = range(features.done, count, BATCH_SIZE)[world.rank :: world.size]
    own = [record for first in firsts for record in range(first, min(first + BATCH_SIZE, count))]
    batches = evaluation_batches(dataset, world, network.spec, BATCH_SIZE, threads, own)
    with contextlib.closing(batches), ProgressBar("Features", "images", count - saved) as progress:
        while not (features.is_complete or stop):
            began, before = time.monotonic(), features.done
            if batch := next(batches, None):
                maps = network.maps(batch.images) if len(batch.records) else features.maps[:0]
                batch = dataclasses.replace(batch, images=maps)
            for part, reason in world.allgather((batch, after_batch(time.monotonic() - began))):
                stop = stop or reason
                if part:
                    features.add(part)
            progress.advance(features.done - before)
            if store and (stop or features.is_complete or time.monotonic() - saved_at > _SECONDS_BETWEEN_FILES):
                store.write(saved, features.rows(saved, features.done))
                saved, saved_at = features.done, time.monotonic()
    return None if features.is_complete else stop


def _blank(count: int, spec: ModelSpec, world: World) -> Features:
    if count > (most := most_records(spec, world)):
        raise UserError(
            f"the features of {count:,} records do not fit in half of the free memory, which holds {most:,} for each "
            "rank; lower --max_train_records or --max_val_records, use a head that only pools, or drop --cache_features"
        )
    shape, kind = kept_for(spec)
    return Features(np.zeros((count, *shape), kind), np.zeros((count, spec.class_num), np.float32), {})
