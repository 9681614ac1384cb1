"""Before the first step: the frozen backbone's features, and a head that is solved from them. Imports TensorFlow."""

import contextlib
import logging
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from resnet.checkpoints.file import MODEL
from resnet.comm.watchdog import BatchLimit, Watchdog
from resnet.comm.world import SharedError, World
from resnet.config.execution import InferenceSettings
from resnet.evaluation.cache import filling
from resnet.evaluation.cache.backbones import Backbones
from resnet.evaluation.cache.features import Features
from resnet.evaluation.cache.labels import SparseLabels
from resnet.evaluation.cache.store import Places
from resnet.model.frozen import pooled
from resnet.parts.heads.kernel import KERNEL
from resnet.parts.heads.linear import CLASSIFIER
from resnet.progress import ProgressBar
from resnet.records import Dataset
from resnet.splits.cataloguing import catalog_of
from resnet.training.setup.interrupts import Interrupted, StoppedAtFeatures
from resnet.training.setup.start import Start
from resnet.training.solving import solve_head
from resnet.training.solving.names import class_texts
from resnet.training.stopping import TRACING_SECONDS, StopRequests

log = logging.getLogger(__name__)
_SOLVING_SECONDS = 2 * 3600
AfterBatch = Callable[[int, filling.Timing, str], str | None]  # It takes the records so far, and the batch's precision.


def prepare_features(
    start: Start, datasets: Mapping[str, Dataset], world: World, requests: StopRequests, watchdog: Watchdog
) -> dict[str, Features]:
    """Collective. Puts a solved head in `start.tensors`, and returns the features that the run uses, by split."""
    run = start.run
    if run.settings.name_prior and run.spec.head != KERNEL and world.is_root:
        log.warning("WARNING: --name_prior does nothing without --head=kernel")
    splits = ("train", "val") if run.settings.cache_features else ("train",) if start.solves_head else ()
    wanted = {split: datasets[split] for split in splits if split in datasets}
    found, reason = cache_features(start, wanted, world, requests, watchdog)
    if reason:
        log.info("Stopping with the features of %d records, which are saved", sum(each.done for each in found.values()))
        raise StoppedAtFeatures(reason)
    if (training := found.get("train")) and not len(training.readable()):
        raise SharedError(f"no record of {datasets['train'].source} could be read; see `resnet data verify`")
    if start.solves_head:
        watchdog.enter("solving the head", _SOLVING_SECONDS)
        del start.tensors[f"{MODEL}{CLASSIFIER}/kernel"]  # With many classes it takes room that solving needs.
        maps, labels, rows = found["train"].maps, found["train"].labels, found["train"].readable()
        threshold = run.settings.mask_thres
        try:
            units = catalog_of(datasets["train"], world).rows["unit"]
            texts = world.on_root(lambda: prior_texts(vars(run.settings), datasets["train"], labels[rows]))
            head = world.on_root(
                lambda: solve_head(pooled(maps)[rows], labels[rows], run.spec, threshold, units[rows], texts)
            )
        except Interrupted:
            raise StoppedAtFeatures("signal") from None
        start.tensors.update({MODEL + name: value for name, value in head.items()})
    return found if run.settings.cache_features else {}


def prior_texts(settings: Mapping[str, Any], dataset: Dataset, labels: SparseLabels) -> np.ndarray | None:
    """The embedded class names that a run with these settings solves its head with."""
    source, names, texts = settings.get("pretrain_ckpt"), dataset.class_names, None
    if not settings.get("name_prior"):
        return None
    if names and source and settings.get("restore") is not False:
        texts = class_texts(source, names, dataset.class_descriptions, settings.get("max_names"), labels.frequencies())
    if names and texts is None:
        log.warning("WARNING: --name_prior does nothing unless --pretrain_ckpt has a text tower, as SigLIP has")
    elif texts is None or not texts.any():
        log.info("The classes have no names in words, so --name_prior does nothing; a dictionary can describe them")
    return texts


def speed_for(split: str, settings: Mapping[str, Any], speed: InferenceSettings | None = None) -> InferenceSettings:
    """How a run computes that split's features. Scores are from float32, which predictions and exports will use."""
    precision = (split == "train" and settings.get("feature_precision")) or "float32"
    speed = speed or InferenceSettings()
    return InferenceSettings(precision=precision, xla=speed.xla, cpu_kernels=speed.cpu_kernels)


def cache_features(
    start: Start,
    datasets: Mapping[str, Dataset],
    world: World,
    requests: StopRequests,
    watchdog: Watchdog,
    after_batch: AfterBatch = lambda done, timing, precision: None,
    first: Collection[str] = (),
) -> tuple[dict[str, Features], str | None]:
    """Collective. The features by split, and why it stopped short of all, which `after_batch` may ask for too.

    Apart from those that come `first`, the splits advance together, so that a stop leaves the same share of each.
    `after_batch` hears only of batches that were computed.
    """
    if not datasets:
        return {}, None
    run, stop = start.run, None
    weights = {name.removeprefix(MODEL): value for name, value in start.tensors.items() if name.startswith(MODEL)}
    watchdog.enter("computing features", TRACING_SECONDS)
    found = {split: filling.blank(dataset, run.spec, world) for split, dataset in datasets.items()}
    settings, threads = run.settings, run.inputs.num_preprocess_threads
    speed = InferenceSettings(cpu_kernels=settings.cpu_kernels, xla=None if run.paths.xla else False)
    places = Places(Path(settings.model_dir), keeps_all=settings.cache_features and settings.max_iter != 0)
    with contextlib.ExitStack() as stack:
        progress = stack.enter_context(ProgressBar("Features", "images", sum(map(len, datasets.values()))))
        backbones, precisions, rounds, limit = {}, {}, {}, BatchLimit()
        for split, dataset in datasets.items():
            conversion, own_speed = kind = dataset.pending_conversion, speed_for(split, vars(settings), speed)
            if kind not in backbones:
                backbones[kind] = Backbones(run.spec, weights, conversion, world, places, own_speed)
                stack.callback(backbones[kind].close)
            batches = filling.fill(found[split], dataset, backbones[kind], world, threads)
            precisions[split] = backbones[kind].precision
            rounds[split] = stack.enter_context(contextlib.closing(batches))
        while (unfinished := [split for split in found if not found[split].is_complete]) and not stop:
            behind = min(unfinished, key=lambda split: (split not in first, found[split].done / len(datasets[split])))
            timing, done = next(rounds[behind]), sum(each.done for each in found.values())
            if world.is_root and not progress.done:
                places.mark_begun()
            progress.advance(done - progress.done)
            if timing.pictures:
                limit.note(timing.seconds)
                requests.note_step(timing.seconds)
            watchdog.enter("computing features", limit.seconds)
            reason = requests.reason() or (after_batch(done, timing, precisions[behind]) if timing.pictures else None)
            stop = next(filter(None, world.allgather(reason)), None)
    watchdog.enter("loading", TRACING_SECONDS)
    if done := sum(each.done for each in found.values()):
        log.info("Features of %d records, of which %d were cached", done, sum(each.cached for each in found.values()))
    return found, stop if unfinished else None
