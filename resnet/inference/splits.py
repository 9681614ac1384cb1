"""Which records a model is scored on, and where each split's results go."""

import contextlib
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from resnet.comm.world import World
from resnet.config.inference import ScoringSettings
from resnet.errors import UserError
from resnet.files import read_json
from resnet.inference.outputs import default_place
from resnet.inputs.selection import at_most
from resnet.records import Dataset, Source
from resnet.records.sources import find_all, split_named_by
from resnet.splits.runs import Origin, divide

log = logging.getLogger(__name__)
OTHER = "other"  # Records get this split if their names tell none.


@dataclass(frozen=True)
class Split:
    name: str
    source: Source
    val_fraction: float = 0.0  # It is set if the run drew its validation set from these records.

    def part_of(self, dataset: Dataset, weights: str, saved: Mapping[str, Any], world: World) -> Dataset:
        """Return this split's part of records that the run itself divided. All ranks call it."""
        if not self.val_fraction:
            return dataset
        trained_on = world.on_root(lambda: origin.trained_on if (origin := Origin.of(weights)) else None)
        parts = divide({"train": dataset}, saved, world, trained_on)
        world.together(lambda: self._check(parts["train"], saved, trained_on))
        log.info("Of these records, %d are the run's %s split", len(parts[self.name]), self.name)
        return parts[self.name]

    def _check(self, train: Dataset, saved: Mapping[str, Any], trained_on: str | None) -> None:
        if trained_on not in (None, at_most(train, saved.get("max_train_records")).fingerprint):
            raise UserError(
                f"{self.source} has changed since the run, so the part that it held out is not known; "
                "restore those records, or give others as --data_dir"
            )


def is_own_data(config: ScoringSettings, saved: Mapping[str, Any]) -> bool:
    return not config.data_dir or Path(config.data_dir).resolve() == Path(saved.get("data_dir") or "").resolve()


def find_split(config: ScoringSettings, saved: Mapping[str, Any]) -> Split:
    """Training records are scored only where --data_dir or --split asks for them."""
    data_dir = _data_dir(config, saved, "score")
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
    return splits["train"]


def train_and_val(config: ScoringSettings, saved: Mapping[str, Any]) -> tuple[Split, Split | None]:
    """The records to calibrate on, and those to check the result on. A test set is neither."""
    data_dir = _data_dir(config, saved, "calibrate on")
    splits = _splits_in(data_dir, saved, is_own_data(config, saved))
    if train := splits.get("train") or splits.get(OTHER):
        return train, splits.get("val")
    raise UserError(
        f"{data_dir} has no training records to calibrate on, only {' and '.join(splits)}; "
        "give a --data_dir that holds train/"
    )


def labelled_splits(config: ScoringSettings, saved: Mapping[str, Any]) -> list[Split]:
    return list(_splits_in(_data_dir(config, saved, "review"), saved, is_own_data(config, saved)).values())


def _data_dir(config: ScoringSettings, saved: Mapping[str, Any], purpose: str) -> str:
    data_dir = config.data_dir or saved.get("data_dir")
    if not data_dir and not config.model_dir.startswith("hf:") and not Path(config.model_dir).expanduser().exists():
        raise UserError(f"{config.model_dir} does not exist; check --model_dir")
    if not data_dir:
        raise UserError(f"{config.model_dir} does not tell which records to {purpose}; give --data_dir")
    if not config.data_dir and not Path(data_dir).exists():
        raise UserError(f"the run's records, {data_dir}, are not there now; give --data_dir")
    return data_dir


def _splits_in(data_dir: str, saved: Mapping[str, Any], is_own: bool) -> dict[str, Split]:
    sources = find_all(data_dir)
    train = sources.get("train")
    if train and len(sources) == 1 and not is_own and Path(data_dir) in (train.folder, train.path(0)):
        name = split_named_by(train) or OTHER
        return {name: Split(name, train)}
    splits = {name: Split(name, source) for name, source in sources.items()}
    if train and saved.get("fold") is not None and (is_own or train.folds):  # A copy has the same folds.
        parts = zip(("train", "val"), train.split_at(saved["fold"]), strict=True)
        splits |= {name: Split(name, source) for name, source in parts}
    elif train and is_own and saved.get("val_fraction"):
        splits |= {name: Split(name, train, saved["val_fraction"]) for name in ("train", "val")}
    return splits


def subfolder(split: Split, config: ScoringSettings, saved: Mapping[str, Any]) -> str:
    """Name the results' folder below evaluation/. The top one is for validation's results, if there are any."""
    there = _validated_on(default_place(config.model_dir, "evaluation"))
    if split.name == "val":
        is_other = (
            there and not is_own_data(config, saved) and Path(there).resolve() != Path(str(split.source)).resolve()
        )
        return OTHER if is_other else ""
    with contextlib.suppress(UserError):
        there = there or (saved.get("data_dir") and _splits_in(saved["data_dir"], saved, is_own=True).get("val"))
    return split.name if config.split or there else ""


def _validated_on(top: Path) -> Any:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        there = read_json(top / "metrics.json")
        if there["split"] == "val" if "split" in there else "val" in Path(there["records"]).name:
            return str(there["records"])
    return None
