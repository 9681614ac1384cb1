"""The patient or scene of each image: from --group_column, or from an identifier that repeats in the input."""

import collections
import functools
import itertools
import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from resnet.config.build import NONE, BuildSettings
from resnet.config.labels import is_present
from resnet.errors import UserError
from resnet.images.paths import is_image_name
from resnet.prepare.importers.literals import plain
from resnet.prepare.importers.rows import MISSING, Annotations
from resnet.prepare.importers.tables import SUBJECT_HEADINGS, SUBJECTS
from resnet.prepare.spool import Entry, Shuffled, Spool
from resnet.records.catalog import key_of

log = logging.getLogger(__name__)
_SAMPLE = 20_000
# How sure a name makes us: it speaks of a person, of something else that is pictured often, or of nothing.
_PERSON, _SUBJECT, _UNNAMED = 0, 1, 2
_LEAST_GROUPS = {_PERSON: 2, _SUBJECT: 5, _UNNAMED: 10}  # fewer are sites or kinds, and no identifiers
_PERSONS = "patient|subject|participant|subj|sub|pat|person"
_NO_GROUP = re.compile(r"(annot|label|class|categor|tag|rater|worker|review|updated|created|licen|project|task).*")
_LIKE_GROUPS = re.compile(r".*id|(group|scene|individual|person|animal|plant|speaker|accession)(no|num|number|name)?")
_IN_PATHS = {
    _PERSON: re.compile(rf"(?<![a-z])({_PERSONS})[-_ ]?(id)?[-_ ]?[a-z]{{0,4}}\d+[a-z0-9]*"),
    _SUBJECT: re.compile(rf"(?<![a-z])({SUBJECTS}|vid|seq|scene)[-_ ]?(id)?[-_ ]?[a-z]{{0,4}}\d+[a-z0-9]*"),
}
# Such as 00000013 in 00000013_005.png, p10000032 in p10000032/s5/a.jpg, and tray_07 in tray_07_b.jpg
_UNNAMED_IN_PATHS = [
    re.compile(pattern)
    for pattern in (
        r"(?<=^)[^/]*\d[^/]*(?=/)",
        r"[^/]*\d[^/]*(?=/[^/]*/[^/]*$)",
        r"[^/]*\d[^/]*(?=/[^/]*$)",
        r"(?:^|(?<=/))[^/\d]*\d[a-z0-9]*(?=[-_ ][^/]*$)",
        r"(?:^|(?<=/))[^/]*\d[^/]*(?=[-_ ][^/]*$)",
    )
]


class Groups(NamedTuple):
    keys: list[np.ndarray]  # for each source, of each entry; 0 for none
    source: str | None = None  # in words


class _Candidate(NamedTuple):
    doubt: int
    source: str
    sample: np.ndarray  # the keys of the first training entries
    keys_of: Callable[[Shuffled], np.ndarray]


def find_groups(
    spool: Spool, sources: Sequence[Shuffled], splits: Mapping[str, Annotations], settings: BuildSettings
) -> Groups:
    nothing = Groups([np.zeros(len(each.keys), np.uint64) for each in sources])
    if (heading := settings.group_column) == NONE or (settings.indexs and not heading):
        return nothing
    if heading:
        found = Groups([_of_column(spool, splits, heading, each) for each in sources], f"the column {heading!r}")
    elif candidate := _detect(spool, sources[0], splits):
        found = Groups(list(map(candidate.keys_of, sources)), candidate.source)
        found = _beside_own_splits(found, candidate.doubt, settings)
    else:
        return nothing
    keys = np.concatenate(found.keys)
    log.info(
        "Grouping by %s: %d images in %d groups%s. A group stays in one split; --group_column=none declines.",
        found.source,
        np.count_nonzero(keys),
        len(np.unique(keys[keys != 0])),
        f", and {alone} in none" if (alone := np.count_nonzero(keys == 0)) else "",
    )
    return found


def _key(text: str) -> int:
    text = text.strip()
    return key_of(text.casefold().removesuffix(".0").encode(errors="replace")) if text and text not in MISSING else 0


def _of_column(spool: Spool, splits: Mapping[str, Annotations], heading: str, entries: Shuffled) -> np.ndarray:
    split, groups = splits[entries.source], dict[int, int]()
    if not split.column:
        raise UserError(f"--group_column needs a table, but this is {split.understood}; put the labels in a CSV file")
    for image, text in split.column(heading, "group_column"):
        if (group := _key(text)) and groups.setdefault(spool.key_of(image), group) != group:
            raise UserError(f"the rows of {image!r} differ in --group_column={heading}; give each image one group")
    return np.array([groups.get(key, 0) for key in entries.keys.tolist()], np.uint64)


def _detect(spool: Spool, train: Shuffled, splits: Mapping[str, Annotations]) -> _Candidate | None:
    """The surest candidate, and among equals the coarsest, which keeps the finer ones together too."""
    entries = list(map(spool.entry_at, train.offsets[:_SAMPLE].tolist()))
    candidates = (*_in_columns(spool, train, splits), *_in_paths(spool, entries, len(train.keys)))
    likely = [each for each in candidates if _is_identifier(each, entries)]
    return min(likely, key=lambda each: (each.doubt, len(np.unique(each.sample))), default=None)


def _in_columns(spool: Spool, train: Shuffled, splits: Mapping[str, Annotations]) -> Iterator[_Candidate]:
    def keys_of(heading: str, entries: Shuffled) -> np.ndarray:
        if plain(heading) not in map(plain, splits[entries.source].left_out):
            return np.zeros(len(entries.keys), np.uint64)
        return _of_column(spool, splits, heading, entries)

    split = splits[train.source]
    for heading in split.left_out if split.column else ():
        assert split.column
        name, texts = plain(heading), [text for _, text in itertools.islice(split.column(heading, ""), 100) if text]
        are_names = all(re.fullmatch(r"[^\W\d]{1,12}[-_ ]?\d+", text) or is_image_name(text) for text in texts)
        if SUBJECT_HEADINGS.fullmatch(name):
            doubt = _PERSON if re.match(f"{_PERSONS}|mrn|pid", name) else _SUBJECT
        elif (_LIKE_GROUPS.fullmatch(name) or are_names) and not _NO_GROUP.fullmatch(name):
            doubt = _SUBJECT if name.startswith("group") else _UNNAMED
        else:
            continue
        try:
            keys = keys_of(heading, train)
        except UserError:  # it tells an image's objects apart
            continue
        if doubt == _PERSON or len(np.unique(keys[keys != 0])) < np.count_nonzero(keys):
            yield _Candidate(doubt, f"the column {heading!r}", keys[:_SAMPLE], functools.partial(keys_of, heading))


def _in_paths(spool: Spool, entries: Sequence[Entry], total: int) -> Iterator[_Candidate]:
    def part(pattern: re.Pattern[str], image: str) -> str:
        return found[0] if (found := pattern.search(image.casefold())) else ""

    def keys_of(pattern: re.Pattern[str], source: Shuffled) -> np.ndarray:
        images = (spool.entry_at(offset).image for offset in map(int, source.offsets))
        return np.fromiter((_key(part(pattern, image)) for image in images), np.uint64, len(source.offsets))

    for doubt, pattern in (*_IN_PATHS.items(), *((_UNNAMED, pattern) for pattern in _UNNAMED_IN_PATHS)):
        parts = [part(pattern, entry.image) for entry in entries]
        counts = collections.Counter(filter(None, parts))
        if len(counts) == counts.total():
            continue
        # The size of an image's group in the whole set, from the pairs that the sample shows.
        size = 1 + sum(count * (count - 1) for count in counts.values()) / counts.total() * total / len(entries)
        # Large numbered folders with words of their own, such as 017.Cardinal, are kinds of picture.
        are_kinds = size > 10 and len({re.sub(r"[\da-f]*\d[\da-f]*", "", each) for each in counts}) > 3
        if doubt != _UNNAMED or (size >= 1.1 and not are_kinds and 2 * counts.total() > len(entries)):
            example = counts.most_common(1)[0][0]
            source = f"{example!r} in {entries[parts.index(example)].image!r}, and its like in the other paths"
            sample = np.array(list(map(_key, parts)), np.uint64)
            yield _Candidate(doubt, source, sample, functools.partial(keys_of, pattern))


def _is_identifier(candidate: _Candidate, entries: Sequence[Entry]) -> bool:
    """Not if it is the class by another name, as the start of ImageNet's file names is."""
    sizes = np.unique(candidate.sample[candidate.sample != 0], return_counts=True)[1]
    if len(sizes) < _LEAST_GROUPS[candidate.doubt] or (candidate.doubt != _PERSON and 2 * sizes.max() > len(entries)):
        return False
    groups_of = collections.defaultdict(list)
    for entry, key in zip(entries, candidate.sample.tolist(), strict=True):
        for index in (index for index, value in entry.labels if key and is_present(value)):
            groups_of[index].append(key)
    repeated = [keys for keys in groups_of.values() if len(keys) > 1]
    return 2 * sum(len(keys) for keys in repeated if len(set(keys)) == 1) <= sum(map(len, repeated))


def _beside_own_splits(found: Groups, doubt: int, settings: BuildSettings) -> Groups:
    """Groups that were only detected, and that the user's own splits share."""
    train, held_out = found.keys[0], np.concatenate([found.keys[0][:0], *found.keys[1:]])
    is_shared = np.isin(train, held_out[held_out != 0])
    if not is_shared.any() or settings.keep_copies:
        return found
    if doubt == _UNNAMED:  # so it is numbered anew in each split, or no group in the user's eyes
        return found._replace(keys=[keys * np.uint64(2 * place + 1) for place, keys in enumerate(found.keys)])
    if is_shared.mean() > 0.5 or np.isin(held_out, train).all():
        raise UserError(
            f"by {found.source}, {is_shared.sum()} of the {len(train)} training images share a group with held-out "
            "ones, which would flatter the scores; draw the splits with --val_fraction instead, give "
            "--group_column=none if these are no groups, or keep your splits as they are with --keep_copies"
        )
    return found
