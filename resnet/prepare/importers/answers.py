"""What the cells of labels mean: names, indices or vectors, and what stands between them.

Each choice is made once for all rows of a question, whatever format they came in.
"""

import collections
import contextlib
import functools
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from resnet.config.build import BuildSettings
from resnet.errors import UserError
from resnet.prepare.importers.facts import SPILT, Column, Question, Rows, Source, cell
from resnet.prepare.importers.literals import Tag, is_structured, qualified, tags_in
from resnet.prepare.importers.tags import CACHED_TAGS, splitter
from resnet.prepare.importers.values import (
    MISSING,
    WHOLE,
    class_value,
    is_class_value,
    is_number,
)
from resnet.prepare.importers.vectors import vector_length
from resnet.records.checks import listing
from resnet.records.dictionary import clean_name
from resnet.records.schema import IGNORE
from resnet.records.text import plain_digits

log = logging.getLogger(__name__)
Label = tuple[int | str, float]  # a class index or name, and its confidence


@dataclass(frozen=True)
class Reading:
    labels: Callable[[list[str]], list[Label]]  # of a row's cells; raises ValueError with the reason
    kind: str
    names: list[str] | None = None  # the classes, if the input declares them
    by_name: bool = True
    length: int | None = None  # of vectors
    is_single: bool = False
    choices: tuple[str, ...] = ()  # the questions that have one answer a picture, as in `grade=2`


def read_classes(columns: Sequence[Column], source: Source, settings: BuildSettings) -> Reading:
    """A column for each class."""
    names = [clean_name(column.heading) for column in columns]
    if unclear := [name for name, times in collections.Counter(names).items() if times > 1 or not name]:
        raise UserError(f"{source.path}: the heading {unclear[0]!r} is empty or repeated; mend it")
    texts: collections.Counter[str] = collections.Counter()
    # In a labelling tool's form, a question that offers No and was left open has no answer.
    is_form, blanks = (source.questions or "annotation_id" in source.headings) and settings.unlisted is None, []
    for column in columns:
        texts.update(column.texts)
        blanks.append(IGNORE if is_form and any(text.lower() in ("no", "false") for text in column.texts) else 0.0)
    _check_signs(texts if not is_form else collections.Counter(), source, settings)
    value_of, places = _value_reader(settings), [column.index for column in columns]
    keeps_zeros, width = settings.unlisted == "ignore", len(source.headings)

    def labels(cells: list[str]) -> list[Label]:
        if len(cells) > width:
            raise ValueError(SPILT)
        found: list[Label] = []
        cells = cells + [""] * (width - len(cells))
        try:
            for name, place, blank in zip(names, places, blanks, strict=True):
                if (value := value_of(text) if (text := cells[place]) else blank) or (keeps_zeros and text):
                    found.append((name, value))
        except ValueError as error:
            raise ValueError(f"column {name!r}: {error}") from None
        return found

    return Reading(labels, "a class each", names)


def read_question(question: Question, qualifiers: Mapping[int, bool], others: Iterable[Rows], among: int) -> Reading:
    """`others` are the same question's rows in the other splits. `among` counts the source's questions and classes."""
    source, settings = question.source, question.settings
    split, has_pairs = splitter(question, {text for rows in (question.rows, *others) for row in rows for text in row})
    rows: collections.Counter[tuple[str, ...]] = collections.Counter()
    is_hard = not (has_pairs or qualifiers)
    for row, count in question.rows.items():
        with contextlib.suppress(ValueError):
            tags = [tag for text in row for tag in split(text)]
            rows[tuple(name for name, _ in tags)] += count
            is_hard = is_hard and all(value == 1 for _, value in tags)
    if length := None if has_pairs or among > 1 else vector_length(rows, question):
        if qualifiers:
            raise UserError(f"{source.path} has confidences beside vectors of them; name those in --skip_columns")
        _check_signs(collections.Counter(word for row in rows.elements() for word in row), source, settings)
        return _read_vectors(question, split, length)
    has_lists = among == 1 and any(text.startswith("[") for row in question.rows for text in row)
    blanks = {text for text in (*MISSING, *["None"] * has_lists) if not question.knows(text)}
    words = {word for row in rows for word in row}
    if found := sorted(blanks & words):
        log.warning("%s: taking %s for no label; a --dictionary could name it a class", source.path, listing(found))
    negatives = {word for word in words if word.startswith("-") and is_number(word)}
    if any(len(row) > 1 and row[-1] == "-1" for row in rows) or (among > 1 and negatives <= {"-1", "-1.0"}):
        blanks |= {"-1", "-1.0"}  # padding, or a grade that is unknown
    # pandas writes 2 as 2.0 in a column that has gaps. Alone, such numbers may also be the names of classes.
    expects_indices = question.known or settings.class_num or settings.label_offset is not None or settings.label_kind
    expects_indices = expects_indices or among > 1 or source.separator == " " or any(len(row) != 1 for row in rows)
    answers = [(word, count) for row, count in rows.items() for word in row if word not in blanks]
    numbers = sum(n for word, n in answers if WHOLE.fullmatch(word) and (expects_indices or "." not in word))
    are_numbers = 2 * numbers > sum(count for _, count in answers) and not source.names
    name_of = _namer(question, words - blanks, are_numbers, among)
    lowest = 0.0 if settings.minus_one == "absent" else IGNORE

    @functools.lru_cache(maxsize=CACHED_TAGS)
    def label_of(tag: Tag) -> Label | None:
        return None if tag[0] in blanks else (name_of(tag[0]), max(tag[1], lowest))

    def labels(cells: list[str]) -> list[Label]:
        tags = [tag for text in question.cells(cells) for tag in split(text)]
        for index, is_difficulty in sorted(qualifiers.items(), key=lambda item: item[1]):
            if text := cell(cells, index):  # an empty confidence counts as 1
                texts = [each for each, _ in tags_in(text)] if is_structured(text) else [text] * len(tags)
                tags = qualified(tags, texts, is_difficulty)
        return [label for label in map(label_of, tags) if label]

    sizes = collections.Counter[int]()
    for row, count in rows.items():
        sizes[len(set(row) - blanks)] += count
    is_choice = is_hard and not source.are_objects and max(sizes, default=0) == 1
    names = (
        list(dict.fromkeys(question.ids.values()))
        or (list(source.names) if question.columns[0].index == 0 else None)
        or None
    )
    if among > 1:
        choices = sorted({name for word in words - blanks if "=" in (name := str(name_of(word))) and is_choice})
        may_lack = sizes[0] and settings.unlisted == "absent"
        titles = (clean_name(question.columns[0].title),) if choices and not may_lack else ()
        return Reading(_with_choices(labels, question, choices, sizes[0] > 0, are_numbers), "answers", choices=titles)
    kind = f"class indices from {settings.label_offset or 0}" if are_numbers else "class names"
    return Reading(labels, kind, names, bool(names) or not are_numbers, is_single=is_choice and not sizes[0])


def _namer(question: Question, words: set[str], are_numbers: bool, among: int) -> Callable[[str], int | str]:
    """From a word to its class. Beside other questions, the class carries its question's name, as in `grade=2`."""
    ids, offset = question.ids, (question.settings.label_offset or 0) * (0 in question.ids)
    by_id = ids and are_numbers and (words <= set(map(str, ids)) or not words <= set(ids.values()))
    is_bare = among == 1 or (not are_numbers and question.dictionary and all(map(question.dictionary.has, words)))
    prefix = "" if is_bare else f"{clean_name(question.columns[0].title)}="
    if prefix and len(set(map(is_number, words))) > 1:
        odd = min(words, key=lambda word: (is_number(word) == are_numbers, word))
        raise UserError(f"{question.source.path}: {prefix[:-1]!r} has both numbers and words, such as {odd!r}; mend it")

    def name_of(word: str) -> int | str:
        if prefix and not by_id and is_number(word):
            return f"{prefix}{float(plain_digits(word).replace(',', '.')):.12g}"
        if not (are_numbers and WHOLE.fullmatch(word)):
            return prefix + word
        number = int(word.partition(".")[0])
        if by_id and number - offset not in ids:
            raise ValueError(f"class {word} is not among the {len(ids)} that the file names; see --label_offset")
        if by_id:
            return prefix + ids[number - offset]
        return word.partition(".")[0] if question.knows(word) and question.source.separator != " " else number

    return name_of


def _with_choices(
    labels: Callable[[list[str]], list[Label]], question: Question, choices: list[str], has_gaps: bool, is_grade: bool
) -> Callable[[list[str]], list[Label]]:
    """One answer rules out the question's other choices. No answer may mean none of them, or that nobody knows."""
    unlisted = question.settings.unlisted
    if has_gaps and len(choices) > 1 and not (unlisted or is_grade):
        raise UserError(
            f"{question.source.path}: some pictures have no answer to {question.columns[0].title!r}; "
            "give --unlisted=absent if none of the answers holds for them, or --unlisted=ignore if that is unknown"
        )

    def with_choices(cells: list[str]) -> list[Label]:
        if found := labels(cells):
            return [*found, *((name, 0.0) for name in choices if unlisted == "ignore" and name != found[0][0])]
        return [(name, IGNORE) for name in choices if is_grade and not unlisted]

    return with_choices


def _read_vectors(question: Question, split: Callable[[str], list[Tag]], length: int) -> Reading:
    settings, names = question.settings, list(dict.fromkeys(question.ids.values()))
    # The offset is taken off every index later, and a position has none.
    keys: Sequence[int | str] = names or range(offset := settings.label_offset or 0, offset + length)
    value_of = _value_reader(settings)

    def labels(cells: list[str]) -> list[Label]:
        texts = [name for text in question.cells(cells) for name, _ in split(text)]
        texts = list(texts[0].zfill(length)) if len(texts) == 1 < length and texts[0].isdecimal() else texts
        if texts and len(texts) != length:
            raise ValueError(f"{len(texts)} values for {length} classes")
        values = zip(keys, map(value_of, texts), strict=False)
        return [(key, value) for key, value in values if value or settings.unlisted == "ignore"]

    return Reading(labels, f"vectors of {length} values", names or None, bool(names), length)


def _value_reader(settings: BuildSettings) -> Callable[[str], float]:
    if settings.minus_one != "absent":
        return class_value
    return lambda text: max(class_value(text), 0.0) if is_number(text) else class_value(text)


def _check_signs(texts: collections.Counter[str], source: Source, settings: BuildSettings) -> None:
    """-1 means absent in CelebA and uncertain in CheXpert. Only zeros beside it tell which."""
    values = {text: class_value(text) for text in texts if text and is_class_value(text)}
    ignored = sorted(
        text for text, value in values.items() if value < 0 and not (is_number(text) and settings.minus_one)
    )
    if any(map(is_number, ignored)) and set(values.values()) <= {1, -1} and 20 * texts[""] <= texts.total():
        raise UserError(f"{source.path} has only 1 and -1; say what -1 means with --minus_one=absent or =ignore")
    if ignored:
        log.warning(
            "%s: %s means that the class is ignored for that image; see --minus_one", source.path, listing(ignored)
        )
    if texts[""] and 0 in values.values() and settings.unlisted is None:
        log.warning(
            "%s: zeros and empty cells both count as absent; --unlisted=ignore leaves out the empty", source.path
        )
