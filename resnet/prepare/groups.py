"""The patient or scene of each image: from --group_column, or from an identifier that repeats in the input."""

import collections
import functools
import itertools
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from resnet.config.build import AUTO, NONE, BuildSettings
from resnet.config.labels import is_present
from resnet.errors import UserError
from resnet.images.paths import is_image_name
from resnet.prepare.importers.headings import PERSONS, SUBJECT_HEADINGS, SUBJECTS
from resnet.prepare.importers.splits import Annotations
from resnet.prepare.importers.values import MISSING, plain
from resnet.prepare.spool import Entry, Shuffled, Spool
from resnet.records.catalog import key_of

log = logging.getLogger(__name__)
_SAMPLE = 20_000
# An identifier is surest if its name means a person, then if it means another subject, and least sure without a name.
_PERSON, _SUBJECT, _UNNAMED = 0, 1, 2
# Fewer groups than this are sites or kinds, and not identifiers.
_LEAST_GROUPS = {_PERSON: 2, _SUBJECT: 5, _UNNAMED: 10}
_MOST_UNNAMED_SIZE = 50  # If the user's splits share groups larger than this, those are only storage folders.
_NO_GROUP = re.compile(r"(annot|label|class|categor|tag|rater|worker|review|updated|created|licen|project|task).*")
_LIKE_GROUPS = re.compile(
    r".*id|(group|scene|individual|person|animal|mouse|plant|speaker|accession)(no|num|number|name)?"
)
_NAMED = r"(?<![a-z])({})([-_ ]?id)?([-_ ][a-z]{{0,4}})?\d[a-z0-9]*"
_FILE = r"(?:^|(?<=/))"
_IN_PATHS = [
    (_PERSON, _NAMED.format(f"{PERSONS}|person")),
    (_SUBJECT, _NAMED.format(f"{SUBJECTS}|vid|seq|scene")),
    # These match the first folder or one of the last two, such as p1032 in p1032/s5/a.jpg.
    *(
        (_UNNAMED, rf"{start}[^/]+(?=/{rest})")
        for start, rest in (("^", ""), (_FILE, "[^/]*/[^/]*$"), (_FILE, "[^/]*$"))
    ),
    # These match the first words of a file's name (0013 in 0013_005.png), or its number (001 in 001R.jpg).
    *((_UNNAMED, rf"{_FILE}([^/\-_. ]*[-_. ]){{{n}}}[^/\-_. ]+(?=[-_. ][^/]*\.\w+$)") for n in range(6)),
    (_UNNAMED, rf"{_FILE}[^/\d]*\d+(?=[a-z]{{1,5}}\.\w+$)"),
]
_HASHED_NAME = re.compile(r"[0-9a-f]{20,}\.\w+$")  # The folder and the start of such a name are only bits of the hash.


class Groups(NamedTuple):
    keys: list[np.ndarray]  # Each split of the input has an array, with each entry's group or 0.
    source: str | None = None  # It tells the user where the groups come from.
    is_named: bool = True  # If so, a group of the same name in another build is the same group.


class _Candidate(NamedTuple):
    priority: int
    source: str
    sample: np.ndarray  # These are the groups of the first training entries.
    keys_of: Callable[[Shuffled], np.ndarray]


def find_groups(
    spool: Spool,
    sources: Sequence[Shuffled],
    splits: Mapping[str, Annotations],
    settings: BuildSettings,
    added: Iterable[str] = (),
) -> Groups:
    """The pictures that corrections have `added` get groups too, but have no say in what a group is."""
    nothing = Groups([np.zeros(len(each.keys), np.uint64) for each in sources])
    if (heading := settings.group_column) == NONE or (settings.indexs and not heading):
        return nothing
    if heading and heading != AUTO:
        found = Groups([_of_column(spool, splits, heading, each) for each in sources], f"the column {heading!r}")
    elif candidate := _detect(spool, sources[0].without(map(spool.key_of, added)), splits):
        keys = list(map(candidate.keys_of, sources))
        found = Groups(keys, candidate.source, candidate.priority != _UNNAMED)
        if not (heading or _hold_beside_own_splits(found, settings)):
            return nothing
    else:
        return nothing
    grouped = np.concatenate([each[each != 0] for each in found.keys])
    alone = sum(map(len, found.keys)) - len(grouped)
    log.info(
        "Grouping by %s: %d images in %d groups%s. A group stays in one split; --group_column=none declines.",
        *(found.source, len(grouped), len(np.unique(grouped)), f", and {alone} in none" if alone else ""),
    )
    return found


def _key(text: str) -> int:
    text = text.strip()
    return key_of(text.casefold().removesuffix(".0").encode(errors="replace")) if text and text not in MISSING else 0


def _of_column(spool: Spool, splits: Mapping[str, Annotations], heading: str, entries: Shuffled) -> np.ndarray:
    split, groups = splits[entries.source], dict[int, int]()
    for image, text in split.column(heading, "group_column"):
        if (group := _key(text)) and groups.setdefault(spool.key_of(image), group) != group:
            raise UserError(f"the rows of {image!r} differ in --group_column={heading}; give each image one group")
    return np.array([groups.get(key, 0) for key in entries.keys.tolist()], np.uint64)


def _detect(spool: Spool, train: Shuffled, splits: Mapping[str, Annotations]) -> _Candidate | None:
    """Choose the surest candidate. Among equals take the coarsest, which keeps the finer groups together too."""
    entries = list(map(spool.entry_at, train.offsets[:_SAMPLE].tolist()))
    candidates = (*_in_columns(spool, train, splits), *_in_paths(spool, entries, len(train.keys)))
    likely = [each for each in candidates if _is_identifier(each, entries)]
    likely.sort(
        key=lambda each: (each.priority, 2 * np.count_nonzero(each.sample) < len(entries), len(set(each.sample)))
    )
    if len(likely) < 2 or not (likely[1].sample[likely[0].sample == 0]).any():
        return likely[0] if likely else None
    best, other = likely[:2]

    def keys_of(entries: Shuffled) -> np.ndarray:
        return np.where(keys := best.keys_of(entries), keys, other.keys_of(entries) * np.uint64(3))

    return best._replace(source=f"{best.source}, or else {other.source}", keys_of=keys_of)


def _stem(heading: str) -> str:
    """Return the same word for `Patient ID` and `patient`."""
    return found[1] if (found := SUBJECT_HEADINGS.fullmatch(plain(heading))) else plain(heading)


def _in_columns(spool: Spool, train: Shuffled, splits: Mapping[str, Annotations]) -> Iterator[_Candidate]:
    def keys_of(heading: str, entries: Shuffled) -> np.ndarray:
        same = next((each for each in splits[entries.source].left_out if _stem(each) == _stem(heading)), None)
        same = heading if heading in splits[entries.source].left_out else same
        return _of_column(spool, splits, same, entries) if same else np.zeros(len(entries.keys), np.uint64)

    split = splits[train.source]
    for heading in split.left_out:
        name, texts = plain(heading), [text for _, text in itertools.islice(split.column(heading, ""), 100) if text]
        are_names = all(re.fullmatch(r"[^\W\d]{1,12}[-_ ]?\d+", text) or is_image_name(text) for text in texts)
        if SUBJECT_HEADINGS.fullmatch(name):
            priority = _PERSON if re.fullmatch(f"{PERSONS}|mrn|pid", _stem(heading)) else _SUBJECT
        elif (_LIKE_GROUPS.fullmatch(name) or are_names) and not _NO_GROUP.fullmatch(name):
            priority = _SUBJECT if name.startswith("group") else _UNNAMED
        else:
            continue
        try:
            keys = keys_of(heading, train)
        except UserError:  # The column differs between the rows of one image, so it is no group.
            continue
        # A named column counts even before a value repeats. Otherwise the first repeat would move every image.
        if priority != _UNNAMED or len(np.unique(keys[keys != 0])) < np.count_nonzero(keys):
            yield _Candidate(priority, f"the column {heading!r}", keys[:_SAMPLE], functools.partial(keys_of, heading))


def _in_paths(spool: Spool, entries: Sequence[Entry], total: int) -> Iterator[_Candidate]:
    def part(pattern: re.Pattern[str], image: str) -> str:
        found = (
            None if _HASHED_NAME.search(image) and patterns[pattern] == _UNNAMED else pattern.search(image.casefold())
        )
        return found[0] if found and re.search(r"\d", found[0]) else ""

    def keys_of(pattern: re.Pattern[str], source: Shuffled) -> np.ndarray:
        images = (spool.entry_at(offset).image for offset in map(int, source.offsets))
        return np.fromiter((_key(part(pattern, image)) for image in images), np.uint64, len(source.offsets))

    patterns = {re.compile(text): priority for priority, text in _IN_PATHS}
    for pattern, priority in patterns.items():
        if priority == _UNNAMED and not any(part(pattern, entry.image) for entry in entries[:100]):
            continue
        parts = [part(pattern, entry.image) for entry in entries]
        counts = collections.Counter(filter(None, parts))
        if len(counts) == counts.total():
            continue
        # Estimate the size of an image's group in the whole set, from the pairs in the sample.
        size = 1 + sum(count * (count - 1) for count in counts.values()) / counts.total() * total / len(entries)
        # Large numbered folders with words of their own, such as 017.Cardinal, are kinds of picture.
        are_kinds = size > 10 and len({re.sub(r"[\da-f]*\d[\da-f]*", "", each) for each in counts}) > 3
        if priority != _UNNAMED or (size >= 1.1 and not are_kinds and 2 * counts.total() > len(entries)):
            example = counts.most_common(1)[0][0]
            source = f"{example!r} in {entries[parts.index(example)].image!r}, and its like in the other paths"
            sample = np.array(list(map(_key, parts)), np.uint64)
            yield _Candidate(priority, source, sample, functools.partial(keys_of, pattern))


def _is_identifier(candidate: _Candidate, entries: Sequence[Entry]) -> bool:
    """Refuse a candidate that only repeats the class, as the start of ImageNet's file names does."""
    sizes = np.unique(candidate.sample[candidate.sample != 0], return_counts=True)[1]
    if len(sizes) < _LEAST_GROUPS[candidate.priority] or (
        candidate.priority != _PERSON and 2 * sizes.max() > len(entries)
    ):
        return False
    groups_of = collections.defaultdict(list)
    for entry, key in zip(entries, candidate.sample.tolist(), strict=True):
        for index in (index for index, value in entry.labels if key and is_present(value)):
            groups_of[index].append(key)
    repeated = [keys for keys in groups_of.values() if len(keys) > 1]
    in_one_group = sum(len(keys) for keys in repeated if len(set(keys)) == 1)
    return in_one_group <= (0.5 if candidate.priority == _UNNAMED else 0.95) * sum(map(len, repeated))


def _hold_beside_own_splits(found: Groups, settings: BuildSettings) -> bool:
    """Decide whether detected groups count if the user's splits share some. Each split may number its own from 1."""
    train, held_out = found.keys[0], np.concatenate([found.keys[0][:0], *found.keys[1:]])
    is_shared = np.isin(train, held_out[held_out != 0])
    if not is_shared.any() or settings.keep_copies:
        return True
    if not found.is_named and len(train) > _MOST_UNNAMED_SIZE * len(np.unique(train)):
        return False
    if not found.is_named or is_shared.mean() > 0.5 or np.isin(held_out, train).all():
        raise UserError(
            f"by {found.source}, {is_shared.sum()} of the {len(train)} training images share a group with held-out "
            "ones, which would flatter the scores; give --group_column=auto to leave them out, --group_column=none "
            "if these are no groups, or --keep_copies to keep your splits as they are"
        )
    return True
