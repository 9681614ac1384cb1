"""Load a model and records on every rank, and score one on the other. Shared by evaluate and report."""

import dataclasses
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from resnet.comm.runtime import start_tensorflow
from resnet.comm.world import World
from resnet.config.inference import ScoringSettings
from resnet.config.model import ModelSpec
from resnet.config.records import RecordSettings
from resnet.errors import UserError
from resnet.files import as_system_text, read_json
from resnet.inference.weights import classifier, read_model
from resnet.inputs.selection import at_most, hold_out
from resnet.model.inventory import inventory_of
from resnet.model.pretrained import Pretrained
from resnet.parts.plugins import load_plugins
from resnet.progress import ProgressBar
from resnet.records import Dataset, Source, open_dataset
from resnet.records.sources import find_all

if TYPE_CHECKING:
    from resnet.evaluation.cache.features import Features
    from resnet.evaluation.run import Evaluation
    from resnet.inputs.pipeline import Batch

log = logging.getLogger(__name__)
_RECORD_FLAGS = ("image_key", "label_key", "label_offset")
_MOST_NAMED = 20


@dataclass(frozen=True)
class Task:
    model: Pretrained
    dataset: Dataset
    positive_from: float
    cache_in: Path | None = None  # the run's folder, if it cached features


def run_folder(model_dir: str) -> Path:
    """The folder in which the run of a checkpoint keeps its settings and metrics."""
    path = Path(model_dir).expanduser()
    return path.parent if path.is_file() else path


def saved_settings(model_dir: str) -> dict[str, Any]:
    path = run_folder(model_dir) / "settings.json"
    try:
        saved = dict(read_json(path))
        return {name: as_system_text(value) if isinstance(value, str) else value for name, value in saved.items()}
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, TypeError) as error:
        log.warning("%s cannot be read, so the run's settings are not used: %s", path, error)
        return {}


def find_records(config: ScoringSettings, saved: Mapping[str, Any]) -> Source:
    """Training records are scored only where --data_dir asks for them."""
    data_dir = config.data_dir or saved.get("data_dir")
    if not data_dir:
        raise UserError(f"{config.model_dir} does not tell which records to score; give --data_dir")
    if not config.data_dir and not Path(data_dir).exists():
        raise UserError(f"the run's records, {data_dir}, are not there now; give --data_dir")
    splits = find_all(data_dir)
    if held_out := splits.get("val") or splits.get("test"):
        return held_out
    if saved.get("val_fraction") and _is_own_data(config, saved):
        return splits["train"]
    if not config.data_dir:
        raise UserError(f"the run's records, {data_dir}, have no val/; give --data_dir")
    if splits["train"].folder != Path(data_dir) and Path(data_dir).is_dir():
        log.warning("%s has no val/, so these figures are for the training records", data_dir)
    return splits["train"]


def prepare(config: ScoringSettings, saved: Mapping[str, Any], source: Source, world: World) -> Task:
    """Collective. Only rank 0 needs to see the model."""
    start_tensorflow(world)
    world.together(lambda: load_plugins(config.plugins))
    model = world.on_root(lambda: classifier(read_model(config)))
    is_own_data = _is_own_data(config, saved)
    inherited = {name: saved.get(name) for name in _RECORD_FLAGS if is_own_data}
    given = {name: value for name in _RECORD_FLAGS if (value := getattr(config, name)) is not None}
    world.together(lambda: _check_class_flag(config.class_num, model.spec))
    dataset = _open_for(model.spec, source, RecordSettings(**inherited | given), world)
    if is_own_data and saved.get("val_fraction"):
        dataset = hold_out(dataset, saved["val_fraction"])[1]
        log.info("Of these records, only the %d that the run held out are scored", len(dataset))
    dataset = at_most(dataset, config.max_records)
    if not config.dictionary:
        world.together(lambda: _check_names(model.spec, dataset))
    spec = dataclasses.replace(model.spec, class_names=model.spec.class_names or dataset.class_names)
    positive_from = config.mask_thres or saved.get("mask_thres") or 0.7
    cache_in = run_folder(config.model_dir) if saved.get("cache_features") else None
    return Task(dataclasses.replace(model, spec=spec), dataset, positive_from, cache_in)


def score(
    task: Task, batch_size: int, world: World, on_batch: Callable[[np.ndarray, "Batch"], None] | None = None
) -> "Evaluation":
    """Collective."""
    from resnet.evaluation.run import evaluate
    from resnet.model.frozen import HeadNetwork
    from resnet.model.network import Network

    dataset, features = task.dataset, _cached_features(task, world)
    network = (HeadNetwork if features else Network)(task.model.spec, task.model.weights)
    log.info("Scoring %d records of %s on %d rank(s)", len(dataset), dataset.source, world.size)
    with ProgressBar("Scoring", "images", len(dataset)) as progress:

        def follow(logits: np.ndarray, batch: "Batch") -> None:
            progress.advance(min(batch_size * world.size, len(dataset) - progress.done))
            if on_batch:
                on_batch(logits, batch)

        threads = start_tensorflow(world).threads
        evaluation = evaluate(network, dataset, world, batch_size, task.positive_from, threads, follow, features)
    world.on_root(lambda: _report_bad(evaluation.bad, dataset))
    return evaluation


def _is_own_data(config: ScoringSettings, saved: Mapping[str, Any]) -> bool:
    return not config.data_dir or Path(config.data_dir).resolve() == Path(saved.get("data_dir") or "").resolve()


def _cached_features(task: Task, world: World) -> "Features | None":
    """Only pooled ones, since whole maps are kept in half precision."""
    from resnet.evaluation.cache import filling

    spec = task.model.spec
    if not task.cache_in or not inventory_of(spec).head_only_pools:
        return None
    if len(task.dataset) > min(world.allgather(filling.most_records(spec, world))) // 2:
        return None
    features, _ = filling.load(task.cache_in, task.dataset, spec, task.model.weights, world)
    return features if features.is_complete else None


def _open_for(spec: ModelSpec, source: Source, settings: RecordSettings, world: World) -> Dataset:
    try:
        return open_dataset(source, dataclasses.replace(settings, class_num=spec.class_num), world, spec.rendering)
    except UserError as error:
        if "--class_num" not in str(error):
            raise
        # The reader blames a flag, but here the count is the model's. All ranks raise this together.
        cause = str(error).rpartition(";")[0].removeprefix(f"--class_num={spec.class_num}, but ")
        raise type(error)(f"the model has {spec.class_num} classes, but {cause}; give records of its classes") from None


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


def _report_bad(bad: Mapping[int, str], dataset: Dataset) -> None:
    for record, reason in list(bad.items())[:_MOST_NAMED]:
        log.warning("%s is left out: %s", dataset.locate(record), reason)
    if len(bad) == len(dataset):
        raise UserError(f"no record of {dataset.source} could be read; `resnet data verify` tells what is wrong")
    if bad:
        log.warning("%d of %d records could not be read; `resnet data verify` lists them all", len(bad), len(dataset))
