"""The splits of an earlier build, which a new one keeps: that of --splits_from, or the one in its own folder."""

import contextlib
import logging
from pathlib import Path
from typing import Any

import numpy as np

from resnet.comm.world import World
from resnet.config.build import BuildSettings
from resnet.config.records import RecordSettings
from resnet.errors import UserError
from resnet.records import folds, open_dataset
from resnet.records.arrays import read_arrays
from resnet.records.catalog import CATALOG_NAME, Catalog
from resnet.records.sources import find_all
from resnet.splits.cataloguing import catalog_of
from resnet.splits.copies import places_in
from resnet.splits.drawing import FREE, Draw

log = logging.getLogger(__name__)


def choose_draw(settings: BuildSettings) -> Draw:
    asked = Draw(settings.val_fraction, settings.test_fraction, settings.folds, settings.stratify, settings.seed)
    if not settings.splits_from:
        return asked
    earlier = _draw_of(Path(settings.splits_from))
    if earlier is None and not settings.draws:
        raise UserError(
            f"{settings.splits_from} does not tell how its splits were drawn; "
            "give the records of a build, and its --val_fraction, --test_fraction or --folds"
        )
    if earlier and settings.draws and asked.parts != earlier.parts:
        raise UserError(f"{settings.splits_from} was built with {earlier}, not {asked}; drop those flags")
    return asked if settings.draws or not earlier else earlier


def read_earlier(how: Draw, settings: BuildSettings) -> dict[str, Any] | None:
    """What `earlier_places` needs. Call it before the new build removes anything."""
    records = Path(settings.splits_from or settings.output)
    if len(how.parts) == 1 or not (settings.splits_from or _draw_of(records) == how):
        return None
    sources, catalogs = find_all(records), []
    for part in how.parts:
        if not (source := sources.get(part.split)):
            raise UserError(f"{records} has no {part.split} split; drop the flag that asks for one, or --splits_from")
        source = source if part.fold is None else folds.split_at(source, part.fold)[1]
        with contextlib.closing(open_dataset(source, RecordSettings(), World())) as dataset:
            catalogs.append(catalog_of(dataset, World()).rows)
    rows, places = np.concatenate(catalogs), np.repeat(np.arange(len(catalogs)), list(map(len, catalogs)))
    return {"files": rows["file"], "names": rows["name"], "places": places, "draw": repr(how)}


def earlier_places(catalog: Catalog, how: Draw, settings: BuildSettings, path: Path) -> np.ndarray | None:
    """Each row's earlier place in `how.parts`. An image is known by its bytes, or else by its path."""
    saved = read_arrays(path)
    if not saved or saved["draw"] != repr(how):
        if how.stratify:
            log.info("To keep these splits as labels change, build here again, or give this folder as --splits_from")
        return None
    by_file, by_name = (places_in(saved[f"{key}s"], catalog.rows[key]) for key in ("file", "name"))
    known = np.where(by_file >= 0, by_file, by_name)
    if settings.splits_from and (known < 0).all():
        raise UserError(f"none of these images is in {settings.splits_from}; check --splits_from")
    where = settings.splits_from or "the build before"
    log.info("%d of the %d images keep their split from %s", np.count_nonzero(known >= 0), len(known), where)
    return np.where(known >= 0, saved["places"][known], FREE)


def _draw_of(records: Path) -> Draw | None:
    catalog = Catalog.read(records / "train" / CATALOG_NAME)
    found = Draw(**catalog.about["draw"]) if catalog else Draw()
    return found if len(found.parts) > 1 else None
