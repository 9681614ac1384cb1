"""Writing one rank's shards. Each leaves a receipt, from which an interrupted build resumes."""

import dataclasses
import functools
import hashlib
import io
import itertools
import json
import logging
import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from resnet import images
from resnet.comm.pool import Pool, start_pool
from resnet.comm.watchdog import watched
from resnet.comm.world import World
from resnet.config.build import BuildSettings
from resnet.config.labels import is_present
from resnet.config.pictures import AS_FILES_SAY, RgbConversion
from resnet.files import atomic_writer, write_atomically
from resnet.images import BadImage
from resnet.images.faults import Ambiguity, OnAmbiguity
from resnet.images.jpeg import plain_jpeg_size
from resnet.images.paths import files_of, find_image, read_file
from resnet.images.perceptual import HASHED_SIDE, Thumbnail, thumbnail, thumbnail_of
from resnet.prepare.plan import BuildPlan, PlannedShard
from resnet.prepare.spool import Entry, read_entries
from resnet.progress import ProgressBar
from resnet.records import framing
from resnet.records.catalog import Catalog, Described
from resnet.records.manifest import UNFINISHED_PREFIX
from resnet.records.schema import Layout, Record, write_record

log = logging.getLogger(__name__)
_CHUNK = 16
_SMALL_PIXELS = 128 * 128  # Smaller pictures are stored as PNG, since JPEG would save little and blur their detail.


@dataclass
class Receipt:
    identity: str
    stamp: str = ""  # This hashes the entries' lines, and the sizes and times of their images.
    digest: int = 0
    lengths: list[int] = field(default_factory=list)
    rejects: list[tuple[int, int, str, str]] = field(default_factory=list)  # Each has a file, line, image and reason.
    doubts: dict[str, int] = field(default_factory=dict)  # It counts each Ambiguity. Its name is a stored key.

    @property
    def size(self) -> int:
        return sum(self.lengths) + framing.OVERHEAD * len(self.lengths)


@dataclass(frozen=True)
class _Recipe:
    """What a worker needs to know. It is small, since it is sent with every chunk."""

    scratch: Path
    class_num: int
    layout: Layout
    max_side: int | None
    lossless: bool
    conversion: RgbConversion


class _Outcome(NamedTuple):
    entry: Entry
    stamp: bytes
    result: bytes | str  # This is the framed record, or the reason why there is none.
    ambiguities: list[Ambiguity]


class _Converted(NamedTuple):
    outcomes: list[_Outcome]
    catalog: Catalog  # It has a row for each entry, even a rejected one.


def receipts_folder(folder: Path, settings: BuildSettings) -> Path:
    return folder / f"{UNFINISHED_PREFIX}-{settings.start_index}"


def read_receipt(shard: PlannedShard, settings: BuildSettings) -> Receipt:
    return Receipt(**json.loads(_receipt_path(shard, settings).read_bytes()))


def read_catalog(shard: PlannedShard, settings: BuildSettings) -> Catalog:
    """Raises ValueError if it is missing or damaged."""
    if not (catalog := Catalog.read(path := _receipt_path(shard, settings).with_suffix(".npz"))):
        raise ValueError(f"{path} cannot be read")
    return catalog


def remove_shard(shard: PlannedShard, settings: BuildSettings) -> None:
    _receipt_path(shard, settings).unlink()
    shard.path.unlink()


def earlier_file(plan: BuildPlan, settings: BuildSettings) -> Path:
    """The earlier splits are kept among the receipts, so that they outlast an interruption."""
    return receipts_folder(plan.shards[0].folder, settings) / "earlier-splits.npz"


def write_shards(plan: BuildPlan, settings: BuildSettings, workers: int, world: World) -> int:
    """Write this rank's shards, and return how many of them an earlier run had finished."""
    if len(plan.shards) < world.size:
        log.info("%d shards keep only as many of the %d ranks busy; see --shards", len(plan.shards), world.size)
    shards = plan.shards[world.rank :: world.size]
    total = sum(shard.stop - shard.start for shard in shards)
    recipe = _Recipe(plan.scratch, plan.class_num, plan.layout, settings.max_side, settings.lossless, plan.conversion)
    with start_pool(workers, total) as pool, ProgressBar("Writing shards", "images", total) as progress:
        to_do = []
        for shard in shards:
            if _is_finished(shard, plan, settings, pool):
                progress.advance(shard.stop - shard.start)
            else:
                to_do.append(shard)
        # All shards share one stream, so that the workers go on while a shard is synced.
        chunks = pool.map(functools.partial(_convert, recipe), (chunk for shard in to_do for chunk in _chunks(shard)))
        chunks = watched(chunks, "converting the pictures")
        for shard in to_do:
            _receipt_path(shard, settings).unlink(missing_ok=True)
            own = itertools.islice(chunks, math.ceil((shard.stop - shard.start) / _CHUNK))
            receipt, catalog = _write(shard, own, _identity(plan), progress)
            catalog.write(_receipt_path(shard, settings).with_suffix(".npz"))
            write_atomically(_receipt_path(shard, settings), json.dumps(dataclasses.asdict(receipt)))
    return len(shards) - len(to_do)


def _receipt_path(shard: PlannedShard, settings: BuildSettings) -> Path:
    return receipts_folder(shard.folder, settings) / f"{shard.name}.json"


def _identity(plan: BuildPlan) -> str:
    """A change to any picture can change the scale of all, so the scale is part of a receipt's identity."""
    return plan.labels + ("" if plan.conversion == AS_FILES_SAY else json.dumps(plan.conversion.to_json()))


def _chunks(shard: PlannedShard) -> Iterator[PlannedShard]:
    for start in range(shard.start, shard.stop, _CHUNK):
        yield shard._replace(start=start, stop=min(start + _CHUNK, shard.stop))


def _is_finished(shard: PlannedShard, plan: BuildPlan, settings: BuildSettings, pool: Pool) -> bool:
    try:
        receipt, _ = read_receipt(shard, settings), read_catalog(shard, settings)
        if receipt.identity != _identity(plan) or receipt.size != shard.path.stat().st_size:
            return False
    except (OSError, ValueError, TypeError):
        return False
    stamps = pool.map(functools.partial(_stamps, plan.scratch), _chunks(shard))
    return receipt.stamp == hashlib.sha256(b"".join(stamps)).hexdigest()


def _write(
    shard: PlannedShard, chunks: Iterable[_Converted], identity: str, progress: ProgressBar
) -> tuple[Receipt, Catalog]:
    receipt, stamp, checksums, catalogs = Receipt(identity), hashlib.sha256(), [], []
    with atomic_writer(shard.path) as file:
        for outcomes, catalog in chunks:
            catalogs.append(catalog)
            progress.advance(len(outcomes))
            for entry, entry_stamp, result, ambiguities in outcomes:
                stamp.update(entry_stamp)
                if isinstance(result, str):
                    receipt.rejects.append((entry.file, entry.line, entry.image, result))
                    continue
                file.write(result)
                for ambiguity in ambiguities:
                    receipt.doubts[ambiguity.name] = receipt.doubts.get(ambiguity.name, 0) + 1
                receipt.lengths.append(len(result) - framing.OVERHEAD)
                checksums.append(int.from_bytes(result[-framing.FOOTER.size :], "little"))
    receipt.stamp, receipt.digest = stamp.hexdigest(), framing.digest(receipt.lengths, checksums)
    return receipt, Catalog.joined(catalogs)


def _look_up(scratch: Path, chunk: PlannedShard) -> Iterator[tuple[Entry, str | None, bytes]]:
    for entry in read_entries(scratch, chunk.start, chunk.stop):
        path = find_image(chunk.images, entry.image)
        statuses = [(each.st_size, each.st_mtime_ns) for each in map(os.stat, files_of(path))] if path else [None]
        yield entry, path, f"{entry.file} {entry.line} {' '.join(map(str, statuses))};".encode()


def _stamps(scratch: Path, chunk: PlannedShard) -> bytes:
    return b"".join(stamp for _, _, stamp in _look_up(scratch, chunk))


def _convert(recipe: _Recipe, chunk: PlannedShard) -> _Converted:
    outcomes, described = [], []
    for entry, path, stamp in _look_up(recipe.scratch, chunk):
        ambiguities: list[Ambiguity] = []
        try:
            if not path:
                raise BadImage(f"missing: no such file in {chunk.images}")
            framed, description = _record(recipe, entry, read_file(path), ambiguities.append)
            outcomes.append(_Outcome(entry, stamp, framed, ambiguities))
        except BadImage as error:
            description = Described(entry.image)
            outcomes.append(_Outcome(entry, stamp, str(error), ambiguities))
        described.append(description)
    return _Converted(outcomes, Catalog.of(described))


def _record(recipe: _Recipe, entry: Entry, data: bytes, on_ambiguity: OnAmbiguity) -> tuple[bytes, Described]:
    image, size, thumbnail = for_storage(data, recipe.max_side, recipe.lossless, recipe.conversion, on_ambiguity)
    indices = np.array([index for index, _ in entry.labels], np.int64)
    values = np.array([value for _, value in entry.labels], np.float32)
    record = Record(image, indices, values, entry.image)
    payload = write_record(record, size, recipe.class_num, recipe.layout, recipe.conversion)
    if len(payload) > framing.MAX_PAYLOAD:
        raise BadImage("too large for a record; see --max_side")
    present = [index for index, value in entry.labels if is_present(value)]
    return framing.frame(payload), Described.of(entry.image, data, thumbnail.pixels, present)


def for_storage(
    data: bytes,
    max_side: int | None = None,
    lossless: bool = False,
    conversion: RgbConversion = AS_FILES_SAY,
    on_ambiguity: OnAmbiguity | None = None,
) -> tuple[bytes, tuple[int, int], Thumbnail]:
    """Return a file that every decoder reads alike, its (height, width), and the thumbnail to hash. Raises BadImage."""
    size = plain_jpeg_size(data)
    if size and not conversion.changes_jpegs and (max_side is None or max(size) <= max_side):
        return data, size, thumbnail(data, HASHED_SIDE)
    picture = images.load(data, max_side, conversion, on_ambiguity)
    if max_side and max(picture.size) > max_side:
        scale = max_side / max(picture.size)
        width, height = (max(1, round(side * scale)) for side in picture.size)
        picture = picture.resize((width, height), Image.Resampling.LANCZOS)
    picture.info = {}  # The source's colour profile and orientation no longer apply.
    encoded = io.BytesIO()
    if lossless or picture.width * picture.height <= _SMALL_PIXELS or max(picture.size) > 65_500:
        picture.save(encoded, "PNG", compress_level=3)
    else:
        picture.save(encoded, "JPEG", quality=95, subsampling="4:4:4")
    return encoded.getvalue(), (picture.height, picture.width), thumbnail_of(picture, HASHED_SIDE)
