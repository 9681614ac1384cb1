"""Which records a model is scored on, and where each split's results go."""

import contextlib
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from resnet.config.inference import ScoringSettings
from resnet.errors import UserError
from resnet.files import read_json
from resnet.inputs.selection import hold_out
from resnet.records import Dataset, Source, folds
from resnet.records.sources import find_all, split_named_by

log = logging.getLogger(__name__)
OTHER = "other"  # records whose names tell no split


@dataclass(frozen=True)
class Split:
    name: str
    source: Source
    val_fraction: float = 0.0  # if the run drew its validation set from these records

    def part_of(self, dataset: Dataset) -> Dataset:
        if not self.val_fraction:
            return dataset
        part = hold_out(dataset, self.val_fraction)[self.name == "val"]
        log.info("Of these records, only the %d of the run's %s split are scored", len(part), self.name)
        return part


def is_own_data(config: ScoringSettings, saved: Mapping[str, Any]) -> bool:
    return not config.data_dir or Path(config.data_dir).resolve() == Path(saved.get("data_dir") or "").resolve()


def find_split(config: ScoringSettings, saved: Mapping[str, Any]) -> Split:
    """Training records are scored only where --data_dir or --split asks for them."""
    data_dir = config.data_dir or saved.get("data_dir")
    if not data_dir:
        raise UserError(f"{config.model_dir} does not tell which records to score; give --data_dir")
    if not config.data_dir and not Path(data_dir).exists():
        raise UserError(f"the run's records, {data_dir}, are not there now; give --data_dir")
    splits = _splits_in(data_dir, saved, is_own_data(config, saved))
    if config.split:
        if found := splits.get(config.split) or (OTHER in splits and Split(config.split, splits[OTHER].source)):
            return found
        cure = "give another --data_dir, or build one with `resnet data build`"
        raise UserError(f"{data_dir} has no {config.split} split, only {' and '.join(splits)}; {cure}")
    if held_out := splits.get("val") or splits.get("test") or splits.get(OTHER):
        return held_out
    if not config.data_dir:
        raise UserError(f"the run's records, {data_dir}, have no val/; give --data_dir")
    log.warning("%s has no val/, so these figures are for the training records", data_dir)
    return splits["train"]


def _splits_in(data_dir: str, saved: Mapping[str, Any], is_own: bool) -> dict[str, Split]:
    sources = find_all(data_dir)
    train = sources.get("train")
    if train and len(sources) == 1 and not is_own and Path(data_dir) in (train.folder, train.path(0)):
        name = split_named_by(train) or OTHER
        return {name: Split(name, train)}
    splits = {name: Split(name, source) for name, source in sources.items()}
    if train and saved.get("fold") is not None and (is_own or folds.numbers_in(train)):  # a copy has the same folds
        parts = zip(("train", "val"), folds.split_at(train, saved["fold"]), strict=True)
        splits |= {name: Split(name, source) for name, source in parts}
    elif train and is_own and saved.get("val_fraction"):
        splits |= {name: Split(name, train, saved["val_fraction"]) for name in ("train", "val")}
    return splits


def results_folder(top: Path, split: Split, config: ScoringSettings, saved: Mapping[str, Any]) -> Path:
    """The top is validation's. Without --split, a model that has no validation keeps any results there."""
    if split.name == "val" or not (config.split or _has_validation(top, saved)):
        return top
    return top / split.name


def _has_validation(top: Path, saved: Mapping[str, Any]) -> bool:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        there = read_json(top / "metrics.json")
        if there["split"] == "val" if "split" in there else "val" in Path(there["records"]).name:
            return True
    with contextlib.suppress(UserError):
        return bool(saved.get("data_dir")) and "val" in _splits_in(saved["data_dir"], saved, is_own=True)
    return False
