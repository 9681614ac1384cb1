"""What every importer gives: rows of an image and its labels, in the source's own terms."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from resnet.records.text import plain_digits

Label = tuple[int | str, float]  # a class index or name, and its confidence
_NUMBER = re.compile(r"[-+]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][-+]?[0-9]+)?")


class Row(NamedTuple):
    file: str
    line: int  # 0 where the source has no lines
    image: str
    labels: list[Label]
    problem: str | None = None  # why the row is rejected


@dataclass(frozen=True)
class Annotations:
    rows: Callable[[], Iterator[Row]]  # may be called again
    images: Path
    names: list[str] | None = None  # classes that the source declares, in its order
    by_name: bool = True  # else labels are indices
    single_label: bool = False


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


def merged(labels: list[Label]) -> list[Label]:
    """One label for several objects of a class: present beats ignored, which beats absent."""
    best: dict[int | str, float] = {}
    for key, value in labels:
        best[key] = max(best.get(key, 0.0), value, key=lambda v: (v > 0, abs(v)))
    return list(best.items())
