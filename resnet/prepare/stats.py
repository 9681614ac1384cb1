"""What is in a data set: counts, rare and empty classes, and repeated pictures."""

import collections
import contextlib
import hashlib
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from resnet.comm.world import World
from resnet.config.data import StatsSettings
from resnet.config.labels import PRESENT_FROM
from resnet.errors import UserError
from resnet.records import BadRecord, Dataset, Record, open_together
from resnet.records.dataset import visit
from resnet.records.dictionary import read_dictionary
from resnet.records.sources import find_all
from resnet.records.text import printable
from resnet.splits.cataloguing import catalog_of, look_in
from resnet.splits.copies import matches

Report = dict[str, Any]
_GROUPS_LISTED, _COPIES_LISTED, _CLASSES_SHOWN = 20, 5, 12
_PLACEHOLDER_COPIES, _PAIRS_LISTED = 3, 1000


def open_all(settings: StatsSettings, world: World) -> dict[str, Dataset]:
    sources = world.on_root(lambda: find_all(settings.data_dir))
    datasets = dict(zip(sources, open_together(list(sources.values()), settings, world), strict=True))
    if path := settings.dictionary:
        names = world.on_root(lambda: tuple(read_dictionary(Path(path), settings.encoding).names))
        for dataset in datasets.values():
            if len(names) != dataset.class_num:
                raise UserError(f"{path} names {len(names)} classes, not {dataset.class_num}; give another")
            dataset.class_names = names
    return datasets


def collect(
    datasets: dict[str, Dataset], rare: int, world: World, finds_near: bool = True, threshold: float = PRESENT_FROM
) -> Report:
    """All ranks call this. It takes about 40 bytes of memory for each record."""
    first = next(iter(datasets.values()))
    splits, hashes, finds_near = {}, {}, finds_near and len(datasets) > 1
    for name, dataset in datasets.items():
        splits[name], hashes[name] = _count(dataset, rare, world, threshold)
    return {
        "class_num": first.class_num,
        "class_names": first.class_names,
        "splits": splits,
        "duplicates": world.on_root(lambda: _duplicates(datasets, list(hashes.values()))),
        "near_duplicates": _near_duplicates(datasets, world) if finds_near else None,
    }


def _count(dataset: Dataset, rare: int, world: World, threshold: float) -> tuple[Report, np.ndarray]:
    """Return one split's figures, and a hash of each record's picture."""

    def essentials(record: Record) -> tuple[int, int, Record]:
        picture = int.from_bytes(hashlib.sha256(record.image).digest()[:8], "little", signed=True)
        return picture, len(record.image), record._replace(image=b"")

    hashes = np.zeros(len(dataset), np.int64)  # A bad record keeps 0.
    per_class, per_image = np.zeros(dataset.class_num, np.int64), np.zeros(dataset.class_num + 1, np.int64)
    totals: collections.Counter[str] = collections.Counter()
    for number, result in visit(dataset, essentials, world):
        if isinstance(result, BadRecord):
            totals["bad_records"] += 1
            continue
        hashes[number], size, record = result
        present = np.unique(record.present(threshold))
        per_class[present] += 1
        per_image[len(present)] += 1
        totals["image_bytes"] += size
        totals["ignored_labels"] += int(np.count_nonzero(record.values < 0))
    per_class, per_image, totals = (
        world.sum(per_class),
        world.sum(per_image),
        sum(world.allgather(totals), collections.Counter()),
    )
    report = {
        "source": str(dataset.source),
        "shards": len(dataset.source.names),
        "records": len(dataset),
        "single_label": dataset.single_label,
        **{key: totals[key] for key in ("bad_records", "image_bytes", "ignored_labels")},
        "images_by_label_count": np.trim_zeros(per_image, "b").tolist(),
        "images_by_class": per_class.tolist(),
        "rare_classes": np.flatnonzero((per_class > 0) & (per_class < rare)).tolist(),
        "empty_classes": np.flatnonzero(per_class == 0).tolist(),
    }
    return report, world.sum(hashes)


def _near_duplicates(datasets: dict[str, Dataset], world: World) -> Report:
    """Find each record's copy in each earlier split, unless that is the very same file. All ranks call it."""
    rows = {name: catalog_of(dataset, world).rows for name, dataset in datasets.items()}

    def pairs() -> Iterator[Report]:
        for first, second in itertools.combinations(datasets, 2):
            found = matches(rows[second], rows[first], look_in(datasets[second]), look_in(datasets[first]))
            for number in np.flatnonzero((found >= 0) & (rows[first]["file"][found] != rows[second]["file"])).tolist():
                names = [datasets[first].name_of(found[number]), datasets[second].name_of(number)]
                yield {"splits": [first, second], "records": names}

    found = world.on_root(lambda: sorted(pairs(), key=str))
    return {"count": len(found), "pairs": found[:_PAIRS_LISTED]}


def _duplicates(datasets: dict[str, Dataset], hashes: Sequence[np.ndarray]) -> Report:
    everything = np.sort(np.concatenate(hashes))
    repeats = everything[1:][(everything[1:] == everything[:-1]) & (everything[1:] != 0)]
    pictures, extra_copies = np.unique(repeats, return_counts=True)
    is_shared = sum(np.isin(pictures, split).astype(int) for split in hashes) > np.ones(len(pictures))
    # The most repeated come first, and among equals those that leak into another split.
    worst = np.lexsort((~is_shared, -extra_copies))[:_GROUPS_LISTED]
    return {
        "pictures": len(pictures),
        "records": len(pictures) + int(extra_copies.sum()),
        "pictures_in_several_splits": int(is_shared.sum()),
        "most_repeated": [_group(datasets, [np.flatnonzero(split == pictures[p]) for split in hashes]) for p in worst],
    }


def _group(datasets: dict[str, Dataset], numbers: Sequence[np.ndarray]) -> Report:
    places, labels = [], set()
    for dataset, own in zip(datasets.values(), numbers, strict=True):
        for number in own[:_COPIES_LISTED]:
            with contextlib.suppress(BadRecord):
                record = dataset.read(number)
                labels.add(record.indices.tobytes())
                places.append(dataset.locate(number) + (f" ({record.name})" if record.name else ""))
    copies = sum(map(len, numbers))
    return {
        "copies": copies,
        "splits": [name for name, own in zip(datasets, numbers, strict=True) if len(own)],
        "likely_placeholder": copies >= _PLACEHOLDER_COPIES and len(labels) > 1,
        "examples": places,
    }


def as_text(report: Report, rare: int) -> str:
    lines = [line for name, split in report["splits"].items() for line in _split_lines(name, split, report, rare)]
    return "\n".join(map(printable, [*lines, *_duplicate_lines(report), *_near_lines(report)]))


def _split_lines(name: str, split: Report, report: Report, rare: int) -> Iterator[str]:
    def listed(indices: Sequence[int]) -> str:
        names = report["class_names"] or {index: f"class {index}" for index in indices}
        shown = [names[i] + (f" ({counts[i]})" if counts[i] else "") for i in indices[:_CLASSES_SHOWN]]
        return "; ".join(shown + ["..."] * (len(indices) > _CLASSES_SHOWN))

    counts, by_count = split["images_by_class"], split["images_by_label_count"]
    yield f"{name if len(report['splits']) > 1 else 'records'}: {split['source']}"
    yield (
        f"  {split['records']} records in {split['shards']} shard{'s' * (split['shards'] > 1)}, "
        f"{split['image_bytes'] / 1e6:.1f} MB of images, "
        f"{report['class_num']} classes, {'single' if split['single_label'] else 'multi'}-label"
    )
    if split["bad_records"]:
        yield f"  bad records: {split['bad_records']}; `resnet data verify` names them"
    if by_count:
        least = next(count for count, images in enumerate(by_count) if images)
        yield f"  labels per image: mean {sum(counts) / sum(by_count):.2f}, least {least}, most {len(by_count) - 1}"
        yield f"  images with no label: {by_count[0]}; ignored labels: {split['ignored_labels']}"
    yield f"  commonest classes: {listed(sorted(np.flatnonzero(counts).tolist(), key=lambda index: -counts[index]))}"
    for title, key in ((f"rare classes (under {rare} images)", "rare_classes"), ("empty classes", "empty_classes")):
        yield f"  {len(split[key])} {title}{': ' * bool(split[key])}{listed(split[key])}"


def _duplicate_lines(report: Report) -> Iterator[str]:
    found, total = report["duplicates"], sum(split["records"] for split in report["splits"].values())
    if not found["pictures"]:
        yield "duplicates: none"
        return
    yield f"duplicates: {found['records']} of {total} records share their picture with another record"
    if len(report["splits"]) > 1:
        yield f"  pictures in more than one split: {found['pictures_in_several_splits']}"
    for group in found["most_repeated"]:
        where = f" across {' and '.join(group['splits'])}" if len(group["splits"]) > 1 else ""
        verdict = ", under different labels: probably a placeholder" if group["likely_placeholder"] else ""
        yield f"  {group['copies']} copies of the same picture{where}{verdict}"
        yield from (f"    {place}" for place in group["examples"])


def _near_lines(report: Report) -> Iterator[str]:
    if found := report["near_duplicates"]:
        yield f"near duplicates across splits: {found['count'] or 'none'}"
        for pair in found["pairs"][:_GROUPS_LISTED]:
            places = zip(pair["splits"], pair["records"], strict=True)
            yield "  " + " looks like ".join(f"{record} in {split}" for split, record in places)
