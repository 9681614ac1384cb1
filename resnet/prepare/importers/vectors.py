"""Whether a row of numbers lists class indices, or has a value for every class."""

import collections
import re

from resnet.errors import UserError
from resnet.prepare.importers.facts import Question, Rows
from resnet.prepare.importers.values import (
    is_class_value,
    is_number,
)

_LEAST_VECTORS = 3  # fewer lists of indices may be equally long by chance


def vector_length(counts: Rows, question: Question) -> int | None:
    """The number of classes if each row has a value for every one, and None if the rows list indices or names."""
    settings, path = question.settings, question.source.path
    class_num = len(question.known.names) if question.known else settings.class_num
    rows = [row for row, count in counts.items() if row for _ in range(min(count, 100))]
    if settings.label_kind == "indices" or not rows or question.source.names:
        return None
    if bits := _bits_in_a_cell(rows, question, class_num):
        rows = [tuple(row[0].zfill(bits)) for row in rows]
    length = collections.Counter(map(len, rows)).most_common(1)[0][0]
    if settings.label_kind != "vector":
        may_be_indices, may_be_vectors = _readings(rows, length, class_num, bool(bits))
        if may_be_indices == may_be_vectors:
            classes = f" for {class_num} classes" if class_num else ""
            sizes = (
                f"it has {length} numbers{classes}"
                if {len(row) for row in rows} == {length}
                else "the rows differ in length"
            )
            raise UserError(
                f"{path}: {' '.join(rows[0][:12])!r} could be class indices or a column per class ({sizes}); say "
                "which with --label_kind=indices or =vector, or give each question a column with a heading"
            )
        if may_be_indices:
            return None
    if class_num not in (None, length):
        raise UserError(f"{path} has vectors of {length} values for {class_num} classes; check the dictionary")
    return length


def _readings(rows: list[tuple[str, ...]], length: int, class_num: int | None, are_bits: bool) -> tuple[bool, bool]:
    """Whether the rows may list indices or names, and whether they may be vectors."""
    vectors = [row for row in rows if len(row) == length > 1 and all(map(is_class_value, row))]
    if len(vectors) >= (0.5 if length == class_num and length > 2 else 0.9) * len(rows):
        if all(sorted(row) == ["0", "1"] for row in vectors):
            return True, class_num == 2 or (class_num is None and len(vectors) > 1)
        is_unproven = not class_num and (are_bits or len(vectors) < _LEAST_VECTORS)
        return is_unproven and all(map(str.isdecimal, vectors[0])), class_num in (None, length)
    # Indices seldom repeat within a row, but the grades of several questions do, and so do damaged vectors.
    repeating = sum(len(set(row)) < len(row) and all(map(is_number, row)) for row in rows)
    are_grades = 10 * repeating > len(rows) and all(len(row) == length and row[-1] != "-1" for row in rows)
    are_damaged = 2 * repeating > len(rows) and (class_num or 0) > 2 and all(set(row) <= {"0", "1"} for row in rows)
    return not (are_grades or are_damaged), False


def _bits_in_a_cell(rows: list[tuple[str, ...]], question: Question, class_num: int | None) -> int:
    """The length of vectors without separators, such as 011, or else 0."""
    texts, is_asked = {" ".join(row) for row in rows}, question.settings.label_kind == "vector"
    longest = max(texts, key=len)
    if len(longest) <= (1 if is_asked else 2) or any(not re.fullmatch("[01]+", t) or question.knows(t) for t in texts):
        return 0
    if all(len(text) == len(longest) for text in texts):
        return len(longest)
    # A spreadsheet takes them for numbers, and drops the zeros in front.
    could_be_indices = class_num and len(longest) < 9 and int(longest) <= class_num
    if any(re.match("0.", text) for text in texts) or (could_be_indices and not is_asked):
        return 0
    return max(len(longest), class_num or 0)
