"""Signs that labels were misread, whatever format they came in."""

import collections
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from resnet.config.labels import PRESENT_FROM, is_present
from resnet.records.text import printable

_SPLITS = {
    "train": "train|training|trainval|trn",
    "val": "val|valid|validation|validate|validating|eval|evaluation|dev",
    "test": "test|testing|tst|holdout",
}
_AROUND_SPLIT = r"seg|data|dataset|set|split|images?|imgs?|jpe?g|png|is|v|obj"
_BRACKETS = (("[", "]"), ("{", "}"), ("(", ")"))
_QUOTED = re.compile(r"""^['"]\S.*['"]$|['"][\s,]+['"]|^[\[{]""")
_NO_NAME = re.compile(
    r"nan?|n/a|<na>|null|none|unlabell?ed|no_label|true|false|#[a-z/0]+[!?]?|unnamed: \d+"
    r"|-?\d*[.,]\d+|-1|\d{4}-\d\d-\d\d.*|.*\.(jpe?g|png|tiff?)|.*:[01](\.\d+)?"
    r"|.*\(([01]\.\d+|[\d.]+ ?%)\)|[01]([-_/][01]){2,}|and|[-+&/]",
    re.IGNORECASE,
)
_MARKS = re.compile(r"\s*[|;,/+&\\]\s*")
_JOINERS = re.compile(rf"{_MARKS.pattern}|[ _](?:-|and)[ _]|[ _-]")
_PARTS_OF_A_SET = re.compile(r"(jpeg|png)?(images|imgs)|masks|labels|annotations|thumbnails", re.IGNORECASE)
_FAINT = 1e-6
_SURE_COUNT = 10  # A class that should be this often in a sample does not miss it by chance.
_MANY_CLASSES = 20
_SHOWN = 5


@dataclass(frozen=True)
class Tally:
    """What is known of one split's labels."""

    records: int
    positives: np.ndarray  # This many of the `records` have each class.
    is_sample: bool = False
    values: frozenset[float] | None = None  # These confidences were seen, with 0 for an absent class.


def split_of(name: str) -> str | None:
    """The split that a name such as Train, validation_set, seg_test or val2017 stands for."""
    words = re.findall(r"[^\W\d_]+", name.casefold())
    core = [word for word in words if not re.fullmatch(_AROUND_SPLIT, word)]
    for split, spellings in _SPLITS.items():
        if len(core) == 1 and re.fullmatch(f"({spellings})({_AROUND_SPLIT})?", core[0]):
            return split
    return None


def listing(names: Sequence[str], most: int = _SHOWN) -> str:
    shown = ", ".join(repr(name[:40]) for name in names[:most])
    return shown + (f" and {len(names) - most} more" if len(names) > most else "")


def describe_labels(image: str, labels: Sequence[tuple[int, float]], names: Sequence[str] | None) -> str:
    """One record as it was read, such as `b.jpg: dog, owl 0.5; ignored: cat`."""

    def some(texts: list[str]) -> str:
        return ", ".join(texts[:12]) + (f" and {len(texts) - 12} more" if texts[12:] else "")

    named = [(names[index] if names else f"class {index}", value) for index, value in labels]
    parts = [some([name if value == 1 else f"{name} {value:.3g}" for name, value in named if value > 0]) or "no label"]
    for title, wanted in (("absent", 0), ("ignored", -1)):
        if found := [name for name, value in named if value == wanted]:
            parts.append(f"{title}: {some(found)}")
    return printable(f"{image}: {'; '.join(parts)}")


def scraps(names: Sequence[str]) -> list[str]:
    """Names that look like pieces of a list that was cut in the wrong places."""
    return [
        name
        for name in names
        if any(name.count(left) != name.count(right) for left, right in _BRACKETS)
        or _QUOTED.search(name)
        or (name[:1] in ("'", '"') and name.count(name[0]) == 1 and any(n.endswith(name[0]) for n in names))
    ]


def split_names(names: Sequence[str]) -> list[str]:
    """Names of splits among the classes. A train alone is a vehicle."""
    found = {name: split for name in names if (split := split_of(name))}
    return list(found) if set(found.values()) - {"train"} or len(names) == 1 else []


def joined_names(names: Sequence[str]) -> list[str]:
    """Names that probably hold several classes, such as `cat dog` beside `cat` and `dog`.

    A large vocabulary has a few compounds, such as `beach house`, and those do not count.
    """
    parts = {name: _JOINERS.split(name.casefold()) for name in names}
    whole = {name.casefold() for name in names}
    marked = {name: _MARKS.split(name.casefold()) for name in names}
    uses = collections.Counter(part for each in marked.values() for part in set(each))
    words = collections.Counter(part for each in parts.values() for part in set(each))
    compounds = [
        name
        for name, each in parts.items()
        if len(each) > 1 and whole.intersection(each) and all(words[part] > 1 for part in each)
    ]
    lists = [name for name, each in marked.items() if len(each) > 1 and all(each) and any(uses[p] > 1 for p in each)]
    return sorted({*lists, *(compounds if len(names) <= 50 or 20 * len(compounds) >= len(names) else ())})


def name_warnings(names: Sequence[str], are_chosen: bool) -> Iterator[str]:
    """`are_chosen`: they come from a dictionary. WordNet has the classes `nan` and `palace, castle`."""
    if found := sorted({*scraps(names), *(name for name in names if re.search(r'[\[\]{}"]', name))}):
        yield f"the class names {listing(found)} hold brackets or quotes; was a list taken for a name?"
    if found := split_names(names):
        yield f"the classes {listing(found)} are named like splits; are they really classes?"
    if are_chosen:
        return
    if found := [name for name in names if _NO_NAME.fullmatch(name)]:
        yield f"the class names {listing(found)} look like values or blanks; is the right column read?"
    if found := list(filter(_PARTS_OF_A_SET.fullmatch, names)) if len(names) < _MANY_CLASSES else []:
        yield f"the classes {listing(found)} are named like the folders of a data set; are the labels in a file?"
    if found := joined_names(names):
        yield f"the class names {listing(found)} join other classes' names; see --tag_separator of `resnet data build`"


def label_warnings(tallies: Mapping[str, Tally], names: Sequence[str] | None, are_chosen: bool) -> Iterator[str]:
    """`tallies` has each split under its description, the training set first. `are_chosen` is as above."""
    (first, train), *others = tallies.items()
    if len(train.positives) == 1:
        yield f"there is one class only{f', {names[0]!r}' if names else ''}; is the right column or folder read?"
    own_classes = 0 if are_chosen or train.is_sample else np.count_nonzero(train.positives == 1)
    if own_classes >= max(0.9 * train.records, _MANY_CLASSES):
        yield "nearly every image has a class of its own; were ids or captions taken for labels?"
    for where, tally in tallies.items():
        yield from _warnings_of_split(where, tally)
    for where, other in others:
        expected = other.positives * train.records / max(other.records, 1)
        lacking = (train.positives == 0) & (expected >= _SURE_COUNT if train.is_sample else other.positives > 0)
        if found := [names[index] if names else str(index) for index in np.flatnonzero(lacking).tolist()]:
            yield f"{where} has the classes {listing(found)}, which {first} lacks; they cannot be learnt"


def _warnings_of_split(where: str, tally: Tally) -> Iterator[str]:
    images = f"the {tally.records} images tried of {where}" if tally.is_sample else f"the images of {where}"
    values = tally.values or frozenset()
    has_negatives = not values or any(value >= 0 and not is_present(value) for value in values)
    if not tally.positives.any():
        yield f"none of {images} has a positive label, of at least {PRESENT_FROM}; is that what the input says?"
    elif (tally.positives == tally.records).all() or not has_negatives:
        yield f"none of {images} has a negative label, so any model is right; see --minus_one and --unlisted"
    elif tally.records > 1 and np.isin(tally.positives, (0, tally.records)).all():
        yield f"all of {images} have the same classes; is the right column or feature read?"
    if faint := [value for value in values if 0 < value < _FAINT]:
        yield f"{where} has confidences such as {min(faint):g}; are they stored as another type of number?"
