"""Whether a row of numbers lists class indices, or has a value for every class."""

import collections
import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

from resnet.config.build import BuildSettings
from resnet.errors import UserError
from resnet.prepare.importers.rows import MISSING, Label, class_value, confidence, is_class_value, is_flag, is_number

log = logging.getLogger(__name__)


def vector_length(
    rows: Sequence[Sequence[str]], class_num: int | None, file: Path, settings: BuildSettings, must_ask: bool = False
) -> int | None:
    """None for indices or names. `must_ask`: vectors are refused unless the classes or a flag confirm them."""
    rows = [row for row in rows if row]
    if settings.label_kind == "indices" or not rows:
        return None
    length, count = collections.Counter(map(len, rows)).most_common(1)[0]
    if settings.label_kind != "vector":
        usual = [row for row in rows if len(row) == length and all(map(_is_numeric, row))]
        repeating = [row for row in rows if len(set(row)) < len(row)]
        are_flags = class_num and class_num > 2 and all(set(row) <= {"0", "1"} for row in rows)
        if are_flags and 2 * len(repeating) > len(rows) and len(usual) < 0.5 * len(rows):
            raise _unclear(file, repeating[0], " (the rows differ in length)")
        if length < 2 or len(usual) < (0.5 if length == class_num and length > 2 else 0.9) * len(rows):
            return None
        are_values = sum(all(map(is_class_value, row)) for row in usual) >= 0.9 * len(usual)
        if not are_values:
            # Indices seldom repeat in a row; counts and padding do.
            if length > 2 and 2 * sum(len(set(row)) < length for row in usual) > count and _has_zeros(usual):
                raise _unclear(file, usual[0])
            return None
        could_be_indices = all(sorted(row) == ["0", "1"] for row in usual)
        if could_be_indices and (class_num not in (None, 2) or (count == 1 and class_num is None)):
            return None
        if could_be_indices or class_num not in (None, length) or (must_ask and class_num is None):
            raise _unclear(file, usual[0], f" (it has {length} numbers for {class_num} classes)" if class_num else "")
    if class_num not in (None, length):
        raise UserError(f"{file} has vectors of {length} values for {class_num} classes; check the dictionary")
    check_signs((text for row in rows for text in row), file, settings)
    return length


def vector_labels(texts: Sequence[str], length: int, settings: BuildSettings) -> list[Label]:
    """Raises ValueError with the reason."""
    if len(texts) != length:
        raise ValueError(f"{len(texts)} values for {length} classes")
    # The offset is taken off every index later, and a position has none.
    values = enumerate((class_value(text, settings.minus_one) for text in texts), settings.label_offset or 0)
    return [(index, value) for index, value in values if value or settings.unlisted == "ignore"]


def check_signs(texts: Iterable[str], file: Path, settings: BuildSettings) -> None:
    """-1 means absent in CelebA and uncertain in CheXpert. Only zeros beside it tell which."""
    counts = collections.Counter(texts)
    blanks = counts.pop("", 0)
    values = {class_value(text) for text in counts if is_class_value(text) and text not in MISSING}
    has_minus_one = any(is_number(text) and is_class_value(text) and confidence(text) == -1 for text in counts)
    if has_minus_one and settings.minus_one is None:
        if values <= {1, -1} and 20 * blanks <= counts.total():
            raise UserError(f"{file} has only 1 and -1; say what -1 means with --minus_one=absent or =ignore")
        log.log(
            logging.INFO if 0 in values else logging.WARNING,
            "%s: -1 means that the class is ignored for that image; --minus_one=absent says otherwise",
            file,
        )
    if blanks and 0 in values and settings.unlisted is None:
        log.warning("%s has zeros and empty cells. Both count as absent; --unlisted=ignore leaves out the empty.", file)
    if unknown := sorted(
        text for text in counts if not is_number(text) and is_class_value(text) and class_value(text) < 0
    ):
        log.warning("%s: %r means that the class is ignored for that image", file, unknown[0])


def _is_numeric(text: str) -> bool:
    return is_number(text) or is_flag(text) or text in MISSING


def _has_zeros(rows: Sequence[Sequence[str]]) -> bool:
    return 2 * sum(row.count("0") > 1 for row in rows) > len(rows)


def _unclear(file: Path, row: Sequence[str], detail: str = "") -> UserError:
    return UserError(
        f"{file}: {' '.join(row[:12])!r} could be class indices or a column per class{detail}; "
        "say which with --label_kind=indices or =vector"
    )
