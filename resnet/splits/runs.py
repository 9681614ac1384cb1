"""The records that a run trains and validates on, and those that a trained model may be scored on."""

import contextlib
import dataclasses
import functools
import logging
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from resnet.checkpoints import folder
from resnet.comm.world import SharedError, World
from resnet.config.records import RECORD_FLAGS, RecordSettings
from resnet.config.train import TrainConfig
from resnet.errors import UserError
from resnet.files import as_system_text
from resnet.images.perceptual import Thumbnail
from resnet.inputs.selection import Sample, Subset, at_most
from resnet.records import Dataset, open_splits
from resnet.records.catalog import CATALOG_NAME, Catalog
from resnet.splits import Draw, draw
from resnet.splits.cataloguing import catalog_of, look_in, stored_catalog
from resnet.splits.copies import Look, matches, places_in
from resnet.splits.seen import Seen

log = logging.getLogger(__name__)
# A fixed seed lets runs with different seeds share a validation set. It differs from a build's seed, since the
# pictures that a build left for training would otherwise never be drawn.
_SEED = "trainer"
_QUICK_TO_CATALOG = 20_000


@dataclass(frozen=True)
class Origin:
    """What a checkpoint of ours tells of its training."""

    folder: Path
    settings: Mapping[str, Any]
    trained_on: str  # This is the fingerprint of its training set.

    @classmethod
    def of(cls, weights: str | Path | None) -> Self | None:
        path = Path(weights or "").expanduser()
        with contextlib.suppress(OSError, UserError, KeyError):  # Whoever reads the weights will say what is wrong.
            state, home = folder.newest_state(path) if weights else {}, path if path.is_dir() else path.parent
            return cls(home, as_found(state["settings"], home), state["data_fingerprint"])
        return None

    def lineage(self) -> list[Self]:
        """Return this run, the one that it started from, and so on, as far as their weights are still there."""
        runs = [self]
        while (parent := self.of(runs[-1].settings.get("pretrain_ckpt"))) and parent not in runs:
            runs.append(parent)
        return runs

    def stored_seen(self) -> Seen | None:
        """A checkpoint that was copied by itself still names its run's folder."""
        found = (Seen.read(Path(each)) for each in (self.folder, self.settings.get("model_dir") or self.folder))
        return next((seen for seen in found if seen and seen.trained_on == self.trained_on), None)


def as_found(settings: Mapping[str, Any], run: Path) -> dict[str, Any]:
    """Return a run's settings. If its folder was moved with its records, `data_dir` says where they are now."""
    found = {name: as_system_text(value) if isinstance(value, str) else value for name, value in settings.items()}
    if data_dir := found.get("data_dir"):
        was, now = Path(data_dir), run.absolute()
        # fit keeps the records in the model folder, and may keep a run one folder below that.
        parts = Path(found.get("model_dir") or "").parts[::-1]
        is_promoted = parts and (now / parts[0]).is_dir()  # Then the top folder has a copy of that run's settings.
        tops = zip((now, now if is_promoted else now.parent), parts, strict=False)
        inside = (top / was.name for top, name in tops if name == was.parent.name)
        found["data_dir"] = str(next(filter(Path.exists, inside), was))
    return found


class Chosen(NamedTuple):
    datasets: dict[str, Dataset]  # The keys are "train", and perhaps "val".
    seen: Seen | None  # Rank 0 has it, if a new run is to store it.


def choose_records(config: TrainConfig, opened: Mapping[str, Dataset], world: World) -> Chosen:
    """All ranks call this. It keeps out of validation whatever this run or its starting weights train on."""
    if config.val_fraction and "val" in opened:
        raise SharedError(f"{config.data_dir} has a val/ of its own; drop --val_fraction")
    own = world.on_root(lambda: Origin.of(config.model_dir))
    parent = None if own or config.restore is False else world.on_root(lambda: Origin.of(config.pretrain_ckpt))
    model = own or parent
    # A run that goes on from another keeps its split, whichever release drew that.
    began_with = model.trained_on if model and (own or config.val_fraction) else None
    datasets = divide(opened, vars(config), world, began_with)
    train, val = datasets["train"], datasets.get("val")
    used = at_most(train, config.max_train_records)
    stored = world.together(lambda: own.stored_seen() if own and world.is_root else None)
    if own and (used.fingerprint != own.trained_on or world.broadcast(stored is None)):
        return Chosen(datasets, None)  # Resuming will refuse it, or it began in a release that left nothing out.
    seen = seen_by(parent, world) if parent else stored or Seen()
    left_out = Seen().left_out
    if val and model and not config.keep_copies:
        left_out = _seen_in(val, seen, model, world)
        what = f"validation pictures were among those that {model.folder} was trained on"
        datasets["val"] = _without(val, left_out, what)
    is_at_hand = parent or len(train) <= _QUICK_TO_CATALOG or world.on_root(lambda: bool(stored_catalog(train)))
    if own or not is_at_hand:  # The first `evaluate` can work out from the records what the run saw.
        return Chosen(datasets, None)
    seen = dataclasses.replace(seen, validation=val.fingerprint if val else "", left_out=left_out)
    return Chosen(datasets, seen.with_training_set(catalog_of(used, world), used.fingerprint))


def divide(
    opened: Mapping[str, Dataset], settings: Mapping[str, Any], world: World, began_with: str | None = None
) -> dict[str, Dataset]:
    """Return a run's training and validation sets, before any limit on their size. All ranks call it."""
    whole, fraction = opened["train"], settings.get("val_fraction")
    # Runs up to release 7b828c4 held out by position, and kept every copy.
    kept = len(whole) - max(1, round(fraction * len(whole))) if fraction else 0
    if began_with:
        before = dict(opened)
        if kept:
            before = {"train": Sample(whole, range(kept)), "val": Sample(whole, range(kept, len(whole)))}
        if at_most(before["train"], settings.get("max_train_records")).fingerprint == began_with:
            return before
    if fraction:
        catalog = catalog_of(whole, world)
        is_val = world.on_root(lambda: draw(catalog, Draw(fraction, seed=_SEED)) == 0)
        if groups := catalog.about.get("grouped_by"):
            log.info("Drawing the validation set by the groups of %s", groups)
        return {"train": Subset(whole, np.flatnonzero(~is_val)), "val": Subset(whole, np.flatnonzero(is_val))}
    if "val" not in opened or settings.get("keep_copies"):
        return dict(opened)
    val = opened["val"]
    own, theirs = catalog_of(whole, world), catalog_of(val, world)

    def shared() -> np.ndarray:
        if own.about and own.about["build"] == theirs.about.get("build"):
            return np.empty(0, np.int64)  # The build has already kept the two sets apart.
        is_copy = matches(own.rows, theirs.rows, look_in(whole), look_in(val)) >= 0
        is_copy |= _in_groups_of(own, theirs)
        return np.flatnonzero(np.isin(own.rows["unit"], own.rows["unit"][is_copy]))

    what = "training pictures are in the validation set too, or belong with one that is"
    return {"train": _without(whole, world.on_root(shared), what), "val": val}


def unseen(dataset: Dataset, weights: str, world: World) -> Dataset:
    """Return the data set without the pictures that these weights were trained on. All ranks call it."""
    model = world.on_root(lambda: Origin.of(weights))
    if not model:
        return dataset
    left_out = _seen_in(dataset, seen_by(model, world), model, world)
    what = f"pictures of {dataset.source} were among those that the model was trained on, or belong with one"
    return _without(dataset, left_out, what, "give held-out pictures, or --split=train to score these")


def seen_by(model: Origin, world: World) -> Seen:
    """Return on rank 0 what the model has seen. Without a seen.npz, its records are read. All ranks call it."""
    seen, unknown = Seen(), []
    for each in world.on_root(model.lineage):
        stored = world.together(each.stored_seen if world.is_root else lambda: None)
        if world.broadcast(stored is not None):
            seen = stored or seen
            break
        unknown.append(each)
    for each in unknown:
        seen = dataclasses.replace(seen, validation="")
        if train := _training_set(each, world):
            seen = seen.with_training_set(catalog_of(train, world), train.fingerprint)
        else:
            log.warning(
                "WARNING: %s has no seen.npz and its records are gone, so what it saw is not known", each.folder
            )
    return seen


def _seen_in(dataset: Dataset, seen: Seen, model: Origin, world: World) -> np.ndarray:
    if world.broadcast(seen.validation == dataset.fingerprint):
        return world.broadcast(seen.left_out)
    catalog = catalog_of(dataset, world)
    if world.broadcast(catalog.about.get("keeps_copies")):
        return np.empty(0, np.int64)

    def find() -> np.ndarray:
        copies = seen.among(catalog, look_in(dataset), _look_at(seen, model))
        # Another set may number its patients from 1 too, so names are trusted only beside the run's own records.
        top = Path(model.settings.get("data_dir") or "").resolve()
        beside = dataset.source.resolved_folder().parent == top and Catalog.read(top / "train" / CATALOG_NAME)
        return np.union1d(copies, np.flatnonzero(_in_groups_of(catalog, beside))) if beside else copies

    return world.on_root(find)


def _in_groups_of(own: Catalog, theirs: Catalog) -> np.ndarray:
    """Return whether each row's group is in the other catalog too. That is false if one build wrote both."""
    are_comparable = all(each.about.get("names_groups") for each in (own, theirs))
    if not are_comparable or own.about["build"] == theirs.about["build"]:
        return np.zeros(len(own.rows), bool)
    return np.isin(own.rows["group"], theirs.rows["group"]) & (own.rows["group"] != 0)


def _look_at(seen: Seen, model: Origin) -> Look:
    """Give access to the seen pictures whose records are still there. The records are opened when first needed."""

    @functools.cache
    def sets() -> list[tuple[Look, np.ndarray]]:
        datasets = filter(None, (_training_set(each, World()) for each in model.lineage()))
        catalogs = ((each, stored_catalog(each)) for each in datasets)
        return [(look_in(each), places_in(own.rows["file"], seen.pictures["file"])) for each, own in catalogs if own]

    def look(number: int, side: int) -> Thumbnail | None:
        with opening:
            known = sets()
        return next((look(places[number], side) for look, places in known if places[number] >= 0), None)

    opening = threading.Lock()
    return look


def _training_set(model: Origin, world: World) -> Dataset | None:
    saved = model.settings
    with contextlib.suppress(UserError):
        settings = RecordSettings(**{name: saved.get(name) for name in (*RECORD_FLAGS, "class_num")})
        train, val = open_splits(saved.get("data_dir") or model.folder, settings, world, saved.get("fold"), True)
        divided = divide({"train": train} | ({"val": val} if val else {}), saved, world, model.trained_on)
        used = at_most(divided["train"], saved.get("max_train_records"))
        return used if used.fingerprint == model.trained_on else None
    return None


def _without(dataset: Dataset, numbers: np.ndarray, what: str, cure: str = "give others") -> Dataset:
    """Leave out the records with these `numbers`, which must be the same on every rank."""
    if not len(numbers):
        return dataset
    if len(numbers) == len(dataset):
        raise SharedError(f"all {len(numbers)} {what}; {cure}, or keep them with --keep_copies")
    log.info("%d of the %d %s, so they are left out; --keep_copies keeps them", len(numbers), len(dataset), what)
    return Subset(dataset, np.delete(np.arange(len(dataset)), numbers))
