"""Load a model and records on every rank, and score one on the other. Shared by evaluate and report."""

import dataclasses
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from resnet.comm.runtime import start_tensorflow
from resnet.comm.watchdog import watched
from resnet.comm.world import SharedError, World
from resnet.config.execution import InferenceSettings
from resnet.config.inference import ScoringSettings
from resnet.config.labels import PRESENT_FROM
from resnet.config.model import ModelSpec
from resnet.config.records import RECORD_FLAGS, RecordSettings
from resnet.errors import UserError
from resnet.evaluation import Scores
from resnet.evaluation.table import ScoreTable, TableMaker, roc_auc
from resnet.evaluation.thresholds import Tuned, tune
from resnet.files import read_json
from resnet.inference.selection import read_thresholds
from resnet.inference.splits import Split, is_own_data, subfolder
from resnet.inference.weights import classifier, read_model, run_folder
from resnet.inputs.selection import at_most
from resnet.model.pretrained import Pretrained
from resnet.model.structure import structure_of
from resnet.parts.plugins import load_plugins
from resnet.progress import ProgressBar
from resnet.records import Dataset, Source, open_dataset
from resnet.records.classes import ClassCountError
from resnet.splits.cataloguing import catalog_of
from resnet.splits.runs import as_found, unseen

if TYPE_CHECKING:
    from resnet.evaluation.cache.features import Features
    from resnet.inputs.pipeline import Batch

log = logging.getLogger(__name__)
_MOST_NAMED = 20


@dataclass(frozen=True)
class Task:
    model: Pretrained
    split: Split
    dataset: Dataset
    positive_from: float
    cuts: np.ndarray | None  # These are the logits of --thresholds.
    prior: float | None  # It is None if no thresholds are to be tuned.
    cache_in: Path | None  # This is the run's folder, if the run cached features.
    speed: InferenceSettings

    @property
    def decision(self) -> np.ndarray:
        """The logit from which each class is taken for present."""
        return np.zeros(self.model.spec.class_num) if self.cuts is None else self.cuts

    def counting(self) -> str:
        """Say what a table's figures mean."""
        if self.cuts is not None:
            return "Precision, recall and F1 are counted at the thresholds of --thresholds."
        at = "for each image's best class" if self.model.spec.activation == "softmax" else "at a score of 0.5"
        if self.prior is None:
            return f"Precision, recall and F1 are counted {at}. Nothing is tuned on a test set; see --thresholds."
        return f"Precision, recall and F1 are counted {at}, not at the thresholds, which are tuned on these images."


@dataclass(frozen=True)
class Outcome:
    scores: Scores
    table: ScoreTable
    unreadable: int
    auc: np.ndarray  # Each class has one.
    thresholds: np.ndarray  # They are tuned or given logits, or else NaN.
    tuned: Tuned | None = None

    @property
    def summary(self) -> dict[str, Any]:
        known = self.auc[~np.isnan(self.auc)]
        return {**self.scores.summary, "roc_auc": float(known.mean()) if len(known) else None}


def saved_settings(model_dir: str) -> dict[str, Any]:
    path = run_folder(model_dir) / "settings.json"
    try:
        return as_found(dict(read_json(path)), path.parent)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, TypeError) as error:
        log.warning("%s cannot be read, so the run's settings are not used: %s", path, error)
        return {}


def open_split(
    config: ScoringSettings, saved: Mapping[str, Any], split: Split, spec: ModelSpec, world: World
) -> Dataset:
    """Open the split's records as the run read them, and check their classes. All ranks call it."""
    inherited = {name: saved.get(name) for name in RECORD_FLAGS if is_own_data(config, saved)}
    given = {name: value for name in RECORD_FLAGS if (value := getattr(config, name)) is not None}
    world.together(lambda: _check_class_flag(config.class_num, spec))
    whole = _open_for(spec, split.source, RecordSettings(**inherited | given), world)
    dataset = split.part_of(whole, config.model_dir, saved, world)
    if not config.dictionary:
        world.together(lambda: _check_names(spec, dataset))
    return dataset


def load_model(config: ScoringSettings, world: World) -> Pretrained:
    """All ranks call this, but only rank 0 needs to see the model."""
    start_tensorflow(world)
    world.together(lambda: load_plugins(config.plugins))
    return world.on_root(lambda: classifier(read_model(config)))


def prepare(
    config: ScoringSettings, saved: Mapping[str, Any], split: Split, world: World, model: Pretrained | None = None
) -> Task:
    """All ranks call this. A `model` from `load_model` spares reading it again."""
    model = model or load_model(config, world)
    dataset = open_split(config, saved, split, model.spec, world)
    if not (config.split == "train" or config.keep_copies or (saved.get("keep_copies") and is_own_data(config, saved))):
        dataset = unseen(dataset, config.model_dir, world)
    dataset = at_most(dataset, config.max_records)
    spec = dataclasses.replace(model.spec, class_names=model.spec.class_names or dataset.class_names)
    positive_from = config.mask_thres or saved.get("mask_thres") or PRESENT_FROM
    cache_in = run_folder(config.model_dir) if saved.get("cache_features") else None
    model, path = dataclasses.replace(model, spec=spec), config.thresholds
    cuts = world.on_root(lambda: read_thresholds(Path(path), model)) if path else None
    # Before there were splits, a test set's thresholds went to the top, or to --output.
    goes_below = not getattr(config, "output", None) and world.on_root(lambda: subfolder(split, config, saved))
    prior = None if path or (split.name == "test" and (config.split or goes_below)) else config.threshold_prior
    return Task(model, split, dataset, positive_from, cuts, prior, cache_in, config)


def score(
    task: Task, batch_size: int, world: World, on_batch: Callable[[np.ndarray, "Batch"], None] | None = None
) -> Outcome | None:
    """All ranks call this, and only rank 0 gets the outcome."""
    from resnet.evaluation.run import evaluate
    from resnet.model.backend import Backend
    from resnet.model.network import Network

    dataset, spec, features = task.dataset, task.model.spec, _cached_features(task, world)

    def load_network() -> Network:
        backend = Backend(head_only=True, folds=True) if features else Backend.for_inference(spec, task.speed)
        return Network(spec, task.model.weights, backend)

    threads = start_tensorflow(world).threads
    turned = world.together(lambda: _turned_logits(task, batch_size, world, threads)) if features else {}
    network = world.together(load_network)
    shape = len(dataset), spec.class_num
    maker = world.together(lambda: TableMaker(shape, spec.activation, task.positive_from, world))
    log.info("Scoring %d records of %s on %d rank(s)", len(dataset), dataset.source, world.size)
    with ProgressBar("Scoring", "images", len(dataset)) as progress:

        def follow(logits: np.ndarray, batch: "Batch") -> None:
            progress.advance(min(batch_size * world.size, len(dataset) - progress.done))
            maker.add(batch.records, list(map(dataset.name_of, batch.records)), logits, batch.labels)
            if on_batch:
                on_batch(logits, batch)

        reading = batch_size, task.positive_from, threads
        evaluation = evaluate(network, dataset, world, *reading, follow, features, task.cuts, known_logits=turned)
    world.on_root(lambda: report_bad(evaluation.bad, dataset))
    table, groups = maker.finish(), catalog_of(dataset, world).rows["unit"]
    if not table:
        return None
    return _analysed(task, evaluation.scores, dataclasses.replace(table, groups=groups), len(evaluation.bad))


def _analysed(task: Task, scores: Scores, table: ScoreTable, unreadable: int) -> Outcome:
    auc = np.array([roc_auc(column) for column in table.columns()])
    if task.prior is None:
        return Outcome(scores, table, unreadable, auc, np.full_like(auc, np.nan) if task.cuts is None else task.cuts)
    tuned = tune(table, scores.threshold_logits, scores.positives, task.prior)
    return Outcome(scores, table, unreadable, auc, tuned.logits, tuned)


def _cached_features(task: Task, world: World) -> "Features | None":
    """Use the cache only if it gives the exact scores: it needs pooled features, and scoring in float32."""
    from resnet.evaluation.cache import filling
    from resnet.evaluation.cache.store import Places

    spec = task.model.spec
    if not task.cache_in or task.speed.precision != "float32" or not structure_of(spec).head_only_pools:
        return None
    if len(task.dataset) > min(world.allgather(filling.most_records(spec, world))) // 2:
        return None
    dataset, weights = task.dataset, task.model.weights
    cached = world.on_root(lambda: filling.count_cached(dataset, spec, weights, task.cache_in))
    if 2 * cached < len(dataset):
        return None
    places, threads = Places(task.cache_in, is_own_read_only=True), start_tensorflow(world).threads
    return filling.features_of(dataset, spec, weights, world, threads, places, task.speed).features


def _turned_logits(task: Task, batch_size: int, world: World, threads: int) -> dict[int, np.ndarray]:
    """The cache holds upright views only, so those of this rank's pictures that may lie on a side need the network."""
    from resnet.inputs.pipeline import evaluation_batches, share_of, sideways_records
    from resnet.inputs.viewing import over_turns
    from resnet.model.network import Network

    dataset, spec = task.dataset, task.model.spec
    if not (records := sideways_records(dataset, share_of(dataset, world), spec.view)):
        return {}
    network, logits = Network.frozen(spec, task.model.weights, task.speed), dict[int, np.ndarray]()
    for batch in watched(evaluation_batches(dataset, world, spec, batch_size, threads, records), "reading the records"):
        if len(batch.records):
            rows = over_turns(network.infer, batch.images, batch.sideways)[1]
            logits |= dict(zip(batch.records.tolist(), rows, strict=True))
    return logits


def _open_for(spec: ModelSpec, source: Source, settings: RecordSettings, world: World) -> Dataset:
    try:
        return open_dataset(source, dataclasses.replace(settings, class_num=spec.class_num), world, spec.conversion)
    except ClassCountError as error:  # The reader blames a flag, but here the count is the model's.
        problem = f"the model has {spec.class_num} classes, but {error.fact}"
        raise SharedError(f"{problem}; give records of its classes") from None


def _check_class_flag(class_num: int | None, spec: ModelSpec) -> None:
    if class_num not in (None, spec.class_num):
        raise UserError(f"--class_num={class_num}, but the model has {spec.class_num} classes; drop the flag")


def _check_names(spec: ModelSpec, dataset: Dataset) -> None:
    for index, (own, theirs) in enumerate(zip(spec.class_names or (), dataset.class_names or (), strict=False)):
        if own != theirs and str(index) not in (own, theirs):
            raise UserError(
                f"class {index} is {own!r} in the model but {theirs!r} in {dataset.source}; build the records with "
                "the model's dictionary, or give --dictionary here if only the spelling differs"
            )


def report_bad(bad: Mapping[int, str], dataset: Dataset) -> None:
    for record, reason in list(bad.items())[:_MOST_NAMED]:
        log.warning("%s is left out: %s", dataset.locate(record), reason)
    if len(bad) == len(dataset):
        raise UserError(f"no record of {dataset.source} could be read; `resnet data verify` tells what is wrong")
    if bad:
        log.warning("%d of %d records could not be read; `resnet data verify` lists them all", len(bad), len(dataset))
