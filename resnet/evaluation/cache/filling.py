"""Fill a cache of features. The ranks share the work, and each ends with all of it."""

import contextlib
import itertools
import math
import time
from collections.abc import Generator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from resnet.comm.memory import spare_on_host
from resnet.comm.world import World
from resnet.config.model import ModelSpec
from resnet.errors import UserError
from resnet.evaluation.cache.features import Features, Part
from resnet.evaluation.cache.labels import SparseLabels
from resnet.evaluation.cache.store import Store
from resnet.inputs.pipeline import evaluation_batches
from resnet.model.frozen import kept_for
from resnet.model.network import Network
from resnet.records import Dataset

_LEAST_BATCH, _MOST_BATCH, _PIXELS_ON_GPU = 16, 128, 64 * 224 * 224
_SECONDS_BETWEEN_FILES = 30
_SHARE_OF_MEMORY = 0.5
_LABEL_BYTES = 512  # A record with some dozens of labels takes this much.


class Timing(NamedTuple):
    """It describes one batch on every rank."""

    pictures: int  # The busiest rank had this many.
    input_seconds: float  # This rank spent this long waiting for pictures.
    seconds: float


def batch_size(spec: ModelSpec, has_gpu: bool) -> int:
    """The same on any number of ranks, since a picture's features depend on its batch in their last bits."""
    return min(max(has_gpu * _PIXELS_ON_GPU // math.prod(spec.eval_shape), _LEAST_BATCH), _MOST_BATCH)


def most_records(spec: ModelSpec, world: World) -> int:
    """Return how many records fit in this rank's share of the memory that the job may take."""
    shape, kind = kept_for(spec)
    record_bytes = math.prod(shape) * np.dtype(kind).itemsize + _LABEL_BYTES
    return int(_SHARE_OF_MEMORY * spare_on_host(world.local_size) / record_bytes)


def load(
    model_dir: Path, dataset: Dataset, spec: ModelSpec, weights: Mapping[str, np.ndarray], world: World
) -> tuple[Features, Store | None]:
    """Collective. What an earlier run left in `model_dir`, and on rank 0 the place for the rest."""
    features = world.together(lambda: _blank(len(dataset), spec, world))
    store = Store(model_dir, dataset, spec, weights) if world.is_root else None

    def is_current(part: Part) -> bool:
        """Records that could not be read then may have been mended since."""
        retried = evaluation_batches(dataset, world, spec, _LEAST_BATCH, records=list(part.bad)) if part.bad else ()
        return not any(len(batch.records) for batch in retried)

    parts = itertools.takewhile(is_current, store.read() if store else ())
    while part := world.broadcast(next(parts, None)):
        features.add(part)
    return features, store


def fill(
    features: Features, store: Store | None, dataset: Dataset, network: Network, world: World, threads: int
) -> Generator[Timing, None, None]:
    """Collective. Each item adds one batch from every rank. Closing it saves what is new."""
    size = batch_size(network.spec, not any(world.allgather(network.is_on_cpu)))
    saved, saved_at = features.done, time.monotonic()
    missing = np.arange(saved, len(dataset))
    own = missing[(missing - saved) // size % world.size == world.rank].tolist()

    def save() -> None:
        nonlocal saved, saved_at
        if store and saved < features.done:
            store.write(saved, features.rows(saved, features.done))
        saved, saved_at = features.done, time.monotonic()

    batches = evaluation_batches(dataset, world, network.spec, size, threads, own)
    with contextlib.closing(batches), contextlib.suppress(GeneratorExit):
        while not features.is_complete:
            began, pictures = time.monotonic(), min(size, len(dataset) - features.done)
            batch = next(batches, None)
            input_seconds = time.monotonic() - began
            computed = None
            if batch:
                maps = network.maps(batch.images) if len(batch.records) else features.maps[:0]
                computed = Part(maps, SparseLabels.from_dense(batch.labels), batch.records, batch.bad)
            for part in filter(None, world.allgather(computed)):
                features.add(part)
            if features.is_complete or time.monotonic() - saved_at > _SECONDS_BETWEEN_FILES:
                save()
            yield Timing(pictures, input_seconds, time.monotonic() - began)
    save()


def _blank(count: int, spec: ModelSpec, world: World) -> Features:
    if count > (most := most_records(spec, world)):
        raise UserError(
            f"the features of {count:,} records do not fit in half of the free memory, which holds {most:,} for each "
            "rank; lower --max_train_records or --max_val_records, use a head that only pools, or drop --cache_features"
        )
    shape, kind = kept_for(spec)
    return Features(np.zeros((count, *shape), kind), SparseLabels.blank(count, spec.class_num), {})
