"""Keep the splits of an earlier build: that of --splits_from, or the one in the output folder.

Stratified splits depend on the labels, so each correction would move them. They are also kept in the user's cache.
"""

import contextlib
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from resnet.comm.world import World
from resnet.config.build import BuildSettings
from resnet.config.records import RecordSettings
from resnet.errors import UserError
from resnet.records import cache, open_dataset
from resnet.records.cache import read_arrays
from resnet.records.catalog import CATALOG_NAME, Catalog
from resnet.records.sources import find_all
from resnet.splits import FREE, Draw, draw
from resnet.splits.cataloguing import catalog_of
from resnet.splits.copies import places_in

log = logging.getLogger(__name__)


def choose_draw(settings: BuildSettings) -> Draw:
    asked = Draw(settings.val_fraction, settings.test_fraction, settings.folds, settings.stratify, settings.seed)
    if not settings.splits_from:
        return asked
    earlier = _draw_of(Path(settings.splits_from))
    if earlier is None and not settings.draws:
        raise UserError(
            f"the build of {settings.splits_from} drew no split. If `fit` or `train` did, drop --splits_from: they "
            "draw it again. For records of an earlier release, add their --val_fraction, --test_fraction or --folds"
        )
    if earlier and settings.draws and asked.parts != earlier.parts:
        raise UserError(f"{settings.splits_from} was built with {earlier}, not {asked}; drop those flags")
    return asked if settings.draws or not earlier else earlier


def read_earlier(how: Draw, settings: BuildSettings) -> dict[str, Any] | None:
    """Return the split of each picture in the earlier build. Call it before the new build removes anything."""
    records = Path(settings.splits_from or settings.output)
    if len(how.parts) == 1 or not (settings.splits_from or _draw_of(records) == how):
        return None
    sources, catalogs = find_all(records), []
    for part in how.parts:
        if not (source := sources.get(part.split)):
            raise UserError(f"{records} has no {part.split} split; drop the flag that asks for one, or --splits_from")
        source = source if part.fold is None else source.split_at(part.fold)[1]
        with contextlib.closing(open_dataset(source, RecordSettings(), World())) as dataset:
            catalogs.append(catalog_of(dataset, World()).rows)
    rows, places = np.concatenate(catalogs), np.repeat(np.arange(len(catalogs)), list(map(len, catalogs)))
    return {"files": rows["file"], "names": rows["name"], "places": places, "draw": repr(how)}


def draw_as_before(
    catalog: Catalog, how: Draw, settings: BuildSettings, path: Path, tasks: Sequence[object]
) -> np.ndarray:
    """Return each row's index in `how.parts`. `path` holds what `read_earlier` found, and `tasks` key the cache."""
    saved, rows = read_arrays(path), catalog.rows
    names = [cache.key("splits", how, task) for task in tasks if how.stratify]
    where = settings.splits_from or "the build before"
    if not saved or saved["draw"] != repr(how):
        saved, where = (
            next(filter(None, map(cache.load, names, names)), None),
            "your last build of them; --seed draws anew",
        )
    places = draw(catalog, how, _earlier_places(rows, saved, where, settings) if saved else None)
    if how.stratify:
        own = {"files": rows["file"], "names": rows["name"], "places": places}
        if saved:  # A build of only some images must not forget the splits of the others.
            is_other = ~np.isin(saved["files"], rows["file"])
            own = {key: np.append(each, saved[key][is_other]) for key, each in own.items()}
        for name in names:
            cache.save(name, name, **own)
    return places


def _earlier_places(rows: np.ndarray, saved: dict[str, Any], where: str, settings: BuildSettings) -> np.ndarray | None:
    """Return each row's earlier part. An image is recognised by its bytes, or else by its path."""
    by_file, by_name = (places_in(saved[f"{key}s"], rows[key]) for key in ("file", "name"))
    known = np.where(by_file >= 0, by_file, by_name)
    if settings.splits_from and (known < 0).all():
        raise UserError(f"none of these images is in {settings.splits_from}; check --splits_from")
    places = np.where(known >= 0, saved["places"][known], FREE)
    units = rows["unit"][known >= 0]
    if len(np.unique(units + places[known >= 0].astype(np.uint64))) > 1.05 * len(np.unique(units)):
        if settings.splits_from:
            raise UserError(f"the splits of {where} divide groups or copies, which flatters scores; drop --splits_from")
        log.info("The earlier splits divide what belongs together now, so they are drawn anew")
        return None
    log.info("%d of the %d images keep their split from %s", np.count_nonzero(known >= 0), len(known), where)
    return places


def _draw_of(records: Path) -> Draw | None:
    catalog = Catalog.read(records / "train" / CATALOG_NAME)
    found = Draw(**catalog.about["draw"]) if catalog else Draw()
    return found if len(found.parts) > 1 else None
