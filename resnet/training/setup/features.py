"""Before the first step: the frozen backbone's features, and a head that is solved from them. Imports TensorFlow."""

import logging
from collections.abc import Mapping
from pathlib import Path

from resnet.checkpoints.file import MODEL
from resnet.comm.watchdog import Watchdog
from resnet.comm.world import SharedError, World
from resnet.evaluation.cache import filling
from resnet.evaluation.cache.features import Features
from resnet.model.frozen import BackboneNetwork, pooled
from resnet.records import Dataset
from resnet.training.control.activities import TRACING_SECONDS
from resnet.training.control.stopping import StopRequests
from resnet.training.setup.interrupts import Interrupted, StoppedAtFeatures
from resnet.training.setup.start import Start
from resnet.training.solving import solve_head

log = logging.getLogger(__name__)
_SOLVING_SECONDS = 2 * 3600


def prepare_features(
    start: Start, datasets: Mapping[str, Dataset], world: World, requests: StopRequests, watchdog: Watchdog
) -> dict[str, Features]:
    """Collective. Puts a solved head in `start.tensors`, and returns the features that the run uses, by split."""
    run = start.run
    splits = ("val", "train") if run.update.cache_features else ("train",) if start.solves_head else ()
    weights = {name.removeprefix(MODEL): value for name, value in start.tensors.items() if name.startswith(MODEL)}
    network, found = None, {}

    def after_batch(seconds: float) -> str | None:
        watchdog.enter("computing features", TRACING_SECONDS)
        requests.note_step(seconds)
        return requests.reason()

    for split in filter(datasets.__contains__, splits):
        dataset = datasets[split]
        watchdog.enter("computing features", TRACING_SECONDS)
        features, store = filling.load(Path(run.checkpoints.model_dir), dataset, run.spec, weights, world)
        found[split] = features
        if features.is_complete:
            continue
        log.info("Computing features of %d of the %d records in %s", len(dataset) - features.done, len(dataset), split)
        network = network or BackboneNetwork(run.spec, weights, run.update.execution.cpu_kernels)
        threads = run.inputs.num_preprocess_threads
        if reason := filling.fill(features, store, dataset, network, world, threads, after_batch):
            log.info("Stopping with the features of %d records in %s, which are saved", features.done, split)
            raise StoppedAtFeatures(reason, {name: each.done for name, each in found.items()})
    if (training := found.get("train")) and not len(training.readable()):
        raise SharedError(f"no record of {datasets['train'].source} could be read; see `resnet data verify`")
    if start.solves_head:
        watchdog.enter("solving the head", _SOLVING_SECONDS)
        rows = found["train"].rows(0, found["train"].done if world.is_root else 0)
        threshold = run.update.loss.mask_thres
        try:
            head = world.on_root(lambda: solve_head(pooled(rows.images), rows.labels, run.spec, threshold))
        except Interrupted:
            raise StoppedAtFeatures("signal", {name: each.done for name, each in found.items()}) from None
        start.tensors.update({MODEL + name: value for name, value in head.items()})
    return found if run.update.cache_features else {}
