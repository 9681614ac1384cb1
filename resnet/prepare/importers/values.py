"""The words and numbers that say how present a class is."""

import functools
import re
from collections.abc import Iterable
from typing import TypeVar

from resnet.records.schema import IGNORE, stronger
from resnet.records.text import plain_digits

Key = TypeVar("Key")
MISSING = frozenset(("NA", "nan", "NaN", "<NA>", "NULL", "null", "#N/A"))  # as R, pandas, SQL and Excel write it
WHOLE = re.compile(r"[-+]?[0-9]{1,18}(\.0*)?")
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


@functools.lru_cache(maxsize=4096)
def plain(heading: str) -> str:
    return re.sub(r"[\s_#-]", "", heading).casefold()


def words_of(heading: str) -> list[str]:
    return re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", heading).lower())


def is_number(text: str) -> bool:
    return _NUMBER.fullmatch(plain_digits(text)) is not None


@functools.lru_cache(maxsize=4096)
def class_value(text: str) -> float:
    """A confidence, or a word or sign for one. Raises ValueError with the reason."""
    if (word := _WORDS.get(text.lower(), SIGNS.get(text.lower()))) is not None:
        return word
    return confidence(text)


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
