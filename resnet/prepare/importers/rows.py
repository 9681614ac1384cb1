"""What every importer gives: rows of an image and its labels, in the source's own terms."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

from resnet.records.schema import IGNORE, stronger
from resnet.records.text import plain_digits

Key = TypeVar("Key")
Label = tuple[int | str, float]  # a class index or name, and its confidence
MISSING = frozenset(("NA", "nan", "NaN", "<NA>", "NULL", "null", "#N/A"))  # as R, pandas, SQL and Excel write it
_NUMBER = re.compile(r"[-+]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][-+]?[0-9]+)?")
_WORDS = {
    **dict.fromkeys(("", "false", "no", "n", "falsch", "faux", "falso"), 0.0),
    **dict.fromkeys(("true", "yes", "y", "x", "wahr", "vrai", "verdadero"), 1.0),
}
# In a table of one column these are rather the names of two classes.
SIGNS = {
    **dict.fromkeys(("-", "\N{EN DASH}", "absent", "negative", "nein", "non", "\N{BALLOT X}"), 0.0),
    **dict.fromkeys(("+", "present", "positive", "ja", "oui", "\N{CHECK MARK}", "\N{HEAVY CHECK MARK}"), 1.0),
    **dict.fromkeys(("f", "rejected", "\N{CROSS MARK}"), 0.0),
    **dict.fromkeys(("t", "accepted", "\N{WHITE HEAVY CHECK MARK}", "\N{HEAVY CHECK MARK}\ufe0f"), 1.0),
    **dict.fromkeys(("?", "n/a", "uncertain", "unknown", *map(str.lower, MISSING)), IGNORE),
}


class Row(NamedTuple):
    file: str
    line: int  # 0 where the source has no lines
    image: str
    labels: list[Label]
    problem: str | None = None  # why the row is rejected
    split: str | None = None  # train, val or test, where the source is asked for it
    repeats: int = 0  # later rows of this image that were joined to it


@dataclass(frozen=True)
class Annotations:
    rows: Callable[[], Iterator[Row]]  # may be called again
    images: Path
    understood: str  # the file, its format and the parts of it that are used
    names: list[str] | None = None  # classes that the source declares, in its order
    by_name: bool = True  # else labels are indices
    single_label: bool = False
    class_num: int | None = None  # the length of the source's vectors
    is_partial: bool = False  # a class that an image's rows do not mention is unknown
    advice: str = ""  # where else the images may be
    column: Callable[[str, str], Iterator[tuple[str, str]]] | None = None  # (heading, flag) to each image and its cell
    left_out: tuple[str, ...] = ()  # the headings of the columns that hold no labels
    marks: tuple[str, ...] = ()  # those of them that seem to mark the splits


def is_number(text: str) -> bool:
    return _NUMBER.fullmatch(plain_digits(text)) is not None


def confidence(text: str) -> float:
    """Raises ValueError with the reason."""
    text = plain_digits(text).strip()
    number = text.removesuffix("%").rstrip()
    if not _NUMBER.fullmatch(number):
        raise ValueError(f"confidence {text[:40]!r} is not a number")
    value = float(number.replace(",", ".")) / (1 if number == text else 100)
    if not (0 <= value <= 1 or value == -1):
        raise ValueError(f"confidence {text[:40]} is neither within 0 to 1 nor -1")
    return value


@functools.lru_cache(maxsize=4096)
def class_value(text: str, minus_one: str | None = None) -> float:
    """A confidence, or a word or sign for one. Raises ValueError with the reason."""
    if (word := _WORDS.get(text.lower(), SIGNS.get(text.lower()))) is not None:
        return word
    return max(confidence(text), 0.0 if minus_one == "absent" else IGNORE)


def is_flag(text: str) -> bool:
    """A word or sign for present or absent that is short enough to stand in a vector."""
    return text.lower() in ("true", "false", "yes", "no", "y", "n", "t", "f", "+", "-")


def is_class_value(text: str) -> bool:
    try:
        class_value(text)
    except ValueError:
        return False
    return True


def merged(labels: Iterable[tuple[Key, float]]) -> list[tuple[Key, float]]:
    """One label for several objects or rows of a class."""
    best: dict[Key, float] = {}
    for key, value in labels:
        best[key] = stronger(best.get(key, 0.0), value)
    return list(best.items())
