"""What a review is of: a model, and the labelled pictures with that model's features."""

import dataclasses
import functools
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from resnet.checkpoints import folder as checkpoints
from resnet.comm.runtime import start_tensorflow
from resnet.comm.world import World
from resnet.config.labels import PRESENT_FROM
from resnet.config.review import ReviewConfig
from resnet.errors import UserError
from resnet.evaluation.cache import filling
from resnet.evaluation.cache.features import Features
from resnet.evaluation.cache.labels import SparseLabels
from resnet.evaluation.cache.store import Places
from resnet.fitting.folders import FROZEN
from resnet.inference import scoring
from resnet.inference.splits import labelled_splits
from resnet.inference.weights import classifier, read_model
from resnet.inputs.selection import at_most
from resnet.model.architectures import last_stage
from resnet.model.frozen import pooled
from resnet.model.pretrained import Pretrained
from resnet.parts.plugins import load_plugins
from resnet.prepare.corrections import Correction, read_corrections
from resnet.records import Dataset
from resnet.records.catalog import CORRECTIONS, Catalog
from resnet.records.dictionary import Dictionary
from resnet.splits.cataloguing import catalog_of
from resnet.splits.runs import Origin
from resnet.training.setup.features import prior_texts, speed_for

log = logging.getLogger(__name__)


class Part(NamedTuple):
    split: str
    dataset: Dataset
    catalog: Catalog  # It is empty but on rank 0.


class Labelled(NamedTuple):
    """The readable pictures of all reviewed splits, a row for each."""

    pooled: np.ndarray
    labels: SparseLabels
    rows: np.ndarray  # These are the catalogs' rows.
    places: np.ndarray  # Each has the number of its part, and that of its record there.


@dataclass(frozen=True)
class Subject:
    folder: Path  # This run's weights are used.
    saved: Mapping[str, Any]
    model: Pretrained
    parts: list[Part]  # A model from class names alone has none.
    held_back: list[Part]  # These splits are not reviewed.

    @property
    def positive_from(self) -> float:
        return float(self.saved.get("mask_thres") or PRESENT_FROM)

    @property
    def is_single_label(self) -> bool:
        return self.parts[0].dataset.single_label if self.parts else self.model.spec.activation == "softmax"

    @functools.cached_property
    def dictionary(self) -> Dictionary | None:
        """The names by which a build knows the classes. A model may have been given others since."""
        names = self.parts[0].dataset.class_names if self.parts else self.model.spec.class_names
        return Dictionary(list(names)) if names else None

    def has_learnt_labels(self) -> bool:
        """Whether the backbone itself took gradient steps, in this run or in one that it started from."""
        origin = Origin.of(self.folder)
        runs = [each.settings for each in origin.lineage()] if origin else []
        frozen = ("all", last_stage(self.model.spec))
        return any(run.get("max_iter") != 0 and run.get("freeze_stages") not in frozen for run in runs)

    def corrections(self, path: str | None, encoding: str | None) -> list[Correction]:
        """Those that the records were built with, and over them those of a file."""
        found = [Correction(*row) for part in self.parts for row in part.catalog.about.get(CORRECTIONS, ())]
        if path:
            found += read_corrections(Path(path), self.dictionary, self.model.spec.class_num, encoding)
        return list({each[:2]: each for each in found}.values())

    def texts(self, labels: SparseLabels) -> np.ndarray | None:
        """The embedded class names, if the run had them as a prior."""
        try:
            return prior_texts(self.saved, self.parts[0].dataset, labels)
        except UserError as error:
            log.warning("WARNING: the class names are not used, since %s", error)
            return None

    def features(self, dataset: Dataset, world: World, split: str = "") -> Features:
        """Collective."""
        spec, threads = self.model.spec, start_tensorflow(world).threads
        if len(dataset) > (most := min(world.allgather(filling.most_records(spec, world))) // 2):
            raise UserError(
                f"the features of {len(dataset):,} pictures do not fit in memory, which holds {most:,}; "
                "give --max_records, or fewer pictures as --unlabelled"
            )
        places, speed = Places(self.folder, is_own_read_only=True), speed_for(split, self.saved)
        return filling.features_of(dataset, spec, self.model.weights, world, threads, places, speed).features

    def labelled(self, world: World) -> Labelled | None:
        """Collective. It is None without records, and on the other ranks than 0."""
        vectors, labels, rows, places = [], [], [], []
        for number, (split, dataset, catalog) in enumerate(self.parts):
            log.info("Getting the features of %d %s pictures", len(dataset), split)
            features = self.features(dataset, world, split)
            world.on_root(functools.partial(scoring.report_bad, features.bad, dataset))
            if world.is_root:
                records = features.readable()
                vectors.append(pooled(features.maps)[records].astype(np.float32, copy=False))
                labels.append(features.labels[records])
                rows.append(catalog.rows[records])
                places.append(np.c_[np.full(len(records), number), records])
        if not vectors:
            return None
        return Labelled(np.concatenate(vectors), SparseLabels.joined(labels), np.concatenate(rows), np.vstack(places))


def frozen_run(model_dir: str) -> Path:
    """If a fit went on to train the backbone, this is the run before, whose features know no label."""
    top = Path(model_dir).expanduser()
    if not (top.is_dir() and checkpoints.newest(top)):
        raise UserError(f"{model_dir} is not the folder of a run with a checkpoint; check --model_dir")
    return top / FROZEN if checkpoints.newest(top / FROZEN) else top


def open_subject(config: ReviewConfig, folder: Path, world: World) -> Subject:
    """Collective."""
    settings, saved = config.scoring(str(folder)), world.on_root(lambda: scoring.saved_settings(str(folder)))
    # If the model folder was moved with its records, only the settings at its top tell where those are now.
    saved["data_dir"] = world.on_root(lambda: scoring.saved_settings(config.model_dir).get("data_dir"))
    has_records = config.data_dir or saved.get("data_dir")
    if not (has_records or config.unlabelled):
        raise UserError(
            f"{folder} was made without labelled pictures, so it has no labels to review; "
            "give --unlabelled=DIR to choose pictures to label, or records as --data_dir"
        )
    splits = world.on_root(lambda: labelled_splits(settings, saved)) if has_records else []
    start_tensorflow(world)
    world.together(lambda: load_plugins(config.plugins))
    model = world.on_root(lambda: classifier(read_model(settings)))
    parts, held_back = [], []
    for split in splits:
        dataset = scoring.open_split(settings, saved, split, model.spec, world)
        if split.name != "test" or config.with_test:
            dataset = at_most(dataset, config.max_records) if len(dataset) > (config.max_records or 0) else dataset
            parts.append(Part(split.name, dataset, catalog_of(dataset, world)))
        elif config.unlabelled:
            held_back.append(Part(split.name, dataset, catalog_of(dataset, world)))
    if has_records and not parts:
        raise UserError(f"{has_records} has only a test set; give --with_test to review that")
    names = model.spec.class_names or (parts[0].dataset.class_names if parts else None)
    model = dataclasses.replace(model, spec=dataclasses.replace(model.spec, class_names=names))
    return Subject(folder, saved, model, parts, held_back)
