"""Saying how records were understood, and what is odd about their labels."""

import logging
from collections.abc import Sequence

import numpy as np

from resnet.records import checks
from resnet.records.dataset import Dataset, Reader
from resnet.records.framing import BadRecord

log = logging.getLogger(__name__)
_TRIED_RECORDS = 512
_SHOWN_RECORDS = 3


def review(datasets: Sequence[Dataset], readers: Sequence[Reader], are_ours: Sequence[bool]) -> None:
    """The training set comes first. Our own manifests have the counts, which saves reading records."""
    tallies = {}
    for dataset, reader, is_ours in zip(datasets, readers, are_ours, strict=True):
        if is_ours:
            tallies[str(dataset.source)] = checks.Tally(len(dataset), dataset.label_counts(most=_TRIED_RECORDS))
        elif tally := _tally(dataset, reader, _SHOWN_RECORDS if dataset is datasets[0] else 0):
            tallies[str(dataset.source)] = tally
    names = datasets[0].class_names
    warnings = checks.label_warnings(tallies, names) if tallies else ()
    for warning in (*checks.name_warnings(names or (), are_ours[0]), *warnings):
        log.warning("WARNING: %s", warning)


def _tally(dataset: Dataset, reader: Reader, shown: int) -> checks.Tally | None:
    numbers, faults = reader.sample(_TRIED_RECORDS), []
    positives, values = np.zeros(dataset.class_num, np.int64), set[float]()
    if shown:
        _describe_features(dataset, reader)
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


def _describe_features(dataset: Dataset, reader: Reader) -> None:
    schema = dataset.schema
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
