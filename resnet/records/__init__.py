"""Open TFRecord files, ours and other people's, for random access. This package never loads TensorFlow.

The functions here are collective: all ranks call them, and all get their errors.
"""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from resnet.comm.world import World
from resnet.config.pictures import RgbConversion
from resnet.config.records import RecordSettings
from resnet.errors import UserError
from resnet.records import checks, example, sidecars
from resnet.records.classes import Classes, check_first_class, observed_classes, settle, stated_classes
from resnet.records.dataset import Dataset, Reader
from resnet.records.framing import BadRecord
from resnet.records.index import Index, check_counts, load_index, reading
from resnet.records.manifest import Manifest, read_manifest
from resnet.records.meaning import detect_schema
from resnet.records.rgb_conversion import settle_conversion
from resnet.records.schema import STATING_LAYOUTS, Record, Schema
from resnet.records.sources import Source, find_splits, gaps

__all__ = ["BadRecord", "Dataset", "Record", "Source", "find_splits", "open_dataset", "open_splits", "open_together"]

log = logging.getLogger(__name__)
_SCHEMA_RECORDS = 64
_TRIED_RECORDS = 512
_SHOWN_RECORDS = 3


class _Opened(NamedTuple):
    reader: Reader
    schema: Schema
    classes: Classes
    manifest: Manifest | None  # It is None unless it describes exactly these records.


def open_dataset(
    source: Source, settings: RecordSettings, world: World, trained: RgbConversion | None = None
) -> Dataset:
    """`trained` is the conversion of a model that is to see the pictures."""
    return open_together([source], settings, world, trained)[0]


def open_splits(
    data_dir: str | Path, settings: RecordSettings, world: World, fold: int | None = None, has_begun: bool = False
) -> tuple[Dataset, Dataset | None]:
    """Open the training set, and the validation set if there is one."""
    train, val = world.on_root(lambda: find_splits(data_dir))
    if fold is not None:
        train, val = world.on_root(lambda: train.split_at(fold))
    datasets = open_together([train, val] if val else [train], settings, world, has_begun=has_begun)
    return datasets[0], datasets[1] if val else None


def open_together(
    sources: Sequence[Source],
    settings: RecordSettings,
    world: World,
    trained: RgbConversion | None = None,
    has_begun: bool = False,
) -> list[Dataset]:
    """Open several sets with the same classes, bands and scale. A run that `has_begun` has settled its classes."""
    opened = [_open(source, settings, world) for source in sources]
    found = {str(one.reader.source): one.classes for one in opened}
    if not has_begun:
        world.together(lambda: check_first_class(found))
    class_num, names = world.together(lambda: settle(found, settings.class_num))
    datasets = [Dataset(one.reader, one.schema, class_num, names, one.manifest) for one in opened]
    asked = trained or settings.conversion
    conversion, are_converted = world.on_root(
        lambda: settle_conversion(datasets, asked, trained is not None, has_begun)
    )
    for dataset, is_converted in zip(datasets, are_converted, strict=True):
        dataset.conversion, dataset.is_converted = conversion, is_converted
    world.on_root(lambda: _describe(datasets, [one.manifest is not None for one in opened]))
    return datasets


def _open(source: Source, settings: RecordSettings, world: World) -> _Opened:
    manifest = world.on_root(lambda: _manifest_of(source))
    index = load_index(source, manifest, world)
    is_as_built = world.on_root(lambda: _check_shards(source, manifest, index))
    reader = Reader(source, index)
    schema, classes = world.on_root(lambda: _inspect(reader, settings, manifest is not None))
    if manifest:
        classes = Classes(manifest.class_num, True, dict(enumerate(manifest.class_names or ())))
    classes = classes or observed_classes(reader, schema, settings, world)
    return _Opened(reader, schema, classes, manifest if is_as_built else None)


def _manifest_of(source: Source) -> Manifest | None:
    manifest = read_manifest(source.folder)
    if manifest and source.is_whole_folder and (faults := source.name_faults(manifest)):
        raise UserError(faults[0] + (f" (and {len(faults) - 1} more such)" if faults[1:] else ""))
    for gap in gaps(source.folder, source.names) if manifest is None else ():
        log.warning("%s", gap)
    return manifest if manifest and set(source.names) <= {shard.name for shard in manifest.shards} else None


def _check_shards(source: Source, manifest: Manifest | None, index: Index) -> bool:
    """Refuse cut shards. Return whether these are exactly the records that the manifest describes."""
    listed = {shard.name: shard for shard in manifest.shards} if manifest else {}
    expected = [listed[name].records for name in source.names] if listed else sidecars.listed_counts(source)
    check_counts(source, expected, index)
    if index.firsts[-1] == 0:
        raise UserError(f"{source} holds no records; build or copy it again")
    pairs = zip(source.names, index.digests, strict=True)
    changed = [name for name, digest in pairs if listed and int(listed[name].digest, 16) != digest]
    if changed:
        log.warning("%s has changed since it was built (%d shards have)", source.folder / changed[0], len(changed))
    return not changed and len(listed) == len(source.names)


def _inspect(reader: Reader, settings: RecordSettings, is_ours: bool) -> tuple[Schema, Classes | None]:
    numbers = reader.sample(_SCHEMA_RECORDS)
    with reading(reader.source.folder):
        sample = list(reader.examples(numbers))
    if not sample:
        try:
            example.parse(reader.payload(numbers[0]))
        except BadRecord as error:
            raise UserError(
                f"{reader.locate(numbers[0])}: {error}, and no other record tried is usable; copy or build it again"
            ) from None
    schema = detect_schema(sample, settings, reader.source, is_ours)
    classes = stated_classes(sample, schema)
    if classes is None and schema.layout in STATING_LAYOUTS:
        raise UserError(f"{reader.source}: {schema.label_key!r} tells no class count; name the labels with --label_key")
    return schema, classes


def _describe(datasets: Sequence[Dataset], are_ours: Sequence[bool]) -> None:
    """Say how the records were understood, and what is odd about their labels. The training set comes first."""
    tallies = {}
    with reading(datasets[0].source.folder):
        for dataset, is_ours in zip(datasets, are_ours, strict=True):
            if is_ours:  # The manifest has the counts, which saves reading records.
                tallies[str(dataset.source)] = checks.Tally(len(dataset), dataset.label_counts(most=_TRIED_RECORDS))
            elif tally := _tally(dataset, _SHOWN_RECORDS if dataset is datasets[0] else 0):
                tallies[str(dataset.source)] = tally
    names = datasets[0].class_names
    warnings = checks.label_warnings(tallies, names, are_ours[0]) if tallies else ()
    for warning in (*checks.name_warnings(names or (), are_ours[0]), *warnings):
        log.warning("WARNING: %s", warning)


def _tally(dataset: Dataset, shown: int) -> checks.Tally | None:
    numbers, faults = dataset.reader.sample(_TRIED_RECORDS), []
    positives, values = np.zeros(dataset.class_num, np.int64), set[float]()
    if shown:
        _describe_features(dataset)
    for number in numbers:
        try:
            record = dataset.read(number)
        except BadRecord as error:
            faults.append(f"{dataset.locate(number)}: {error}")
            continue
        positives[record.present()] += 1
        values.update(np.unique(record.values).tolist(), [0.0] if len(record.indices) < dataset.class_num else [])
        if shown:
            labels = list(zip(record.indices.tolist(), record.values.tolist(), strict=True))
            log.info("  %s", checks.describe_labels(record.name or f"record {number}", labels, dataset.class_names))
            shown -= 1
    if 20 * len(faults) > len(numbers):
        log.warning("WARNING: %d of %d records tried are bad, such as %s", len(faults), len(numbers), faults[0])
    good = len(numbers) - len(faults)
    return checks.Tally(good, positives, len(numbers) < len(dataset), frozenset(values)) if good else None


def _describe_features(dataset: Dataset) -> None:
    schema, reader = dataset.schema, dataset.reader
    present = {key for features in reader.examples(reader.sample(_SHOWN_RECORDS)) for key in features}
    used = {schema.image_key, schema.label_key, *schema.class_keys}
    qualifiers = sorted(present & schema.qualifier_keys())
    log.info(
        "%s: images from %r; labels of %d classes from %r, read as %s%s; not used for labels: %s",
        dataset.source,
        schema.image_key,
        dataset.class_num,
        schema.label_key,
        schema.meaning(),
        f", with {checks.listing(qualifiers)}" if qualifiers else "",
        checks.listing(sorted(present - used - set(qualifiers)), 20) or "nothing",
    )
    is_partial = "neg_category_ids" in present or schema.confidence_key
    if is_partial and not schema.ignores_unlisted:
        log.info("Classes that a record does not list count as absent; if they are unknown, give --unlisted=ignore")
