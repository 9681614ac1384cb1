"""What the cells of labels mean: names, indices or vectors, and what stands between them.

Each choice is made once for all rows of a question, whatever format they came in.
"""

import collections
import contextlib
import functools
import logging
import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from resnet.config.build import NONE, BuildSettings
from resnet.errors import UserError
from resnet.prepare.importers.facts import MOST_TEXTS, Column, Source, cell
from resnet.prepare.importers.literals import Phrase, Tag, is_structured, qualified, tags_in
from resnet.prepare.importers.values import MISSING, class_value, confidence, is_class_value, is_flag, is_number, plain
from resnet.records.checks import joined_names, listing
from resnet.records.dictionary import Dictionary, clean_name
from resnet.records.schema import IGNORE
from resnet.records.text import plain_digits

log = logging.getLogger(__name__)
Label = tuple[int | str, float]  # a class index or name, and its confidence
Rows = Mapping[tuple[str, ...], int]  # how many rows have these cells, or these words
_WHOLE = re.compile(r"[-+]?[0-9]{1,18}(\.0*)?")
_PAIR = re.compile(r"(.+?) ?([:=]) ?([-0-9.]+%?)")
_SEPARATORS = "|;,\N{FULLWIDTH SEMICOLON}\N{FULLWIDTH COMMA}\N{IDEOGRAPHIC COMMA}\n"
_PROSE = frozenset(("a", "an", "the", "of", "and", "with", "in", "on"))
_CACHED_TAGS = 1 << 17
_LEAST_VECTORS = 3  # fewer lists of indices may be equally long by chance


@dataclass(frozen=True)
class Reading:
    labels: Callable[[list[str]], list[Label]]  # of a row's cells; raises ValueError with the reason
    kind: str
    names: list[str] | None = None  # the classes, if the input declares them
    by_name: bool = True
    length: int | None = None  # of vectors
    is_single: bool = False


@dataclass(frozen=True)
class Question:
    source: Source
    columns: list[Column]
    settings: BuildSettings
    dictionary: Dictionary | None

    def cells(self, cells: list[str]) -> tuple[str, ...]:
        """A comma that was not quoted spills the last column's tags into further cells."""
        own = [cell(cells, column.index) for column in self.columns]
        if len(cells) > (width := len(self.source.headings)):
            if self.columns[-1].index != width - 1 or len({is_number(text) for text in cells[width - 1 :] if text}) > 1:
                raise UserError(
                    f"{self.source.path}: the row {listing(cells, 8)} has more cells than the table has columns; "
                    "put quotes around a cell that holds the delimiter"
                )
            own += cells[width:]
        return tuple(own)

    @functools.cached_property
    def rows(self) -> Rows:
        if self.source.picture is None and len(self.columns) == 1:  # only a table's cells can spill
            return {(text,): count for text, count in self.columns[0].texts.items()}
        rows: collections.Counter[tuple[str, ...]] = collections.Counter()
        for fact in self.source.facts():
            rows[self.cells(fact.cells)] += not fact.problem
            if len(rows) > MOST_TEXTS:
                break
        return +rows

    @functools.cached_property
    def ids(self) -> Mapping[int, str]:
        return self.source.ids.get(self.columns[0].heading) or self.source.ids.get("", {})

    @functools.cached_property
    def known(self) -> Dictionary | None:
        return Dictionary(list(dict.fromkeys(self.ids.values()))) if self.ids else self.dictionary

    def knows(self, name: str) -> bool:
        return bool(self.known and self.known.has(name))


def read_classes(columns: Sequence[Column], source: Source, settings: BuildSettings) -> Reading:
    """A column for each class."""
    names = [clean_name(column.heading) for column in columns]
    if unclear := [name for name, times in collections.Counter(names).items() if times > 1 or not name]:
        raise UserError(f"{source.path}: the heading {unclear[0]!r} is empty or repeated; mend it")
    texts: collections.Counter[str] = collections.Counter()
    # In a labelling tool's form, a question that offers No and was left open has no answer.
    is_form, blanks = bool(source.questions) and settings.unlisted is None, []
    for column in columns:
        texts.update(column.texts)
        blanks.append(IGNORE if is_form and any(text.lower() in ("no", "false") for text in column.texts) else 0.0)
    _check_signs(texts if not is_form else collections.Counter(), source, settings)
    value_of, places = _value_reader(settings), [column.index for column in columns]
    keeps_zeros, width = settings.unlisted == "ignore", len(source.headings)

    def labels(cells: list[str]) -> list[Label]:
        if len(cells) > width:
            raise ValueError("more cells than the table has columns; quote a cell that holds ',' or ';'")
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
    split, has_pairs = _splitter(question, {text for rows in (question.rows, *others) for row in rows for text in row})
    rows: collections.Counter[tuple[str, ...]] = collections.Counter()
    is_hard = not (has_pairs or qualifiers)
    for row, count in question.rows.items():
        with contextlib.suppress(ValueError):
            tags = [tag for text in row for tag in split(text)]
            rows[tuple(name for name, _ in tags)] += count
            is_hard = is_hard and all(value == 1 for _, value in tags)
    if length := None if has_pairs or among > 1 else _vector_length(rows, question):
        if qualifiers:
            raise UserError(f"{source.path} has confidences beside vectors of them; name those in --skip_columns")
        return _read_vectors(question, split, length)
    has_lists = any(text.startswith("[") for row in question.rows for text in row)
    blanks = {text for text in (*MISSING, *["None"] * has_lists) if not question.knows(text)}
    words = {word for row in rows for word in row}
    if found := sorted(blanks & words):
        log.warning("%s: taking %s for no label; a --dictionary could name it a class", source.path, listing(found))
    blanks |= {"-1"} if any(len(row) > 1 and row[-1] == "-1" for row in rows) else set()  # padding
    # pandas writes 2 as 2.0 in a column that has gaps. Alone, such numbers may also be the names of classes.
    expects_indices = question.known or settings.class_num or settings.label_offset is not None or settings.label_kind
    expects_indices = expects_indices or among > 1 or source.separator == " " or any(len(row) != 1 for row in rows)
    answers = [(word, count) for row, count in rows.items() for word in row if word not in blanks]
    numbers = sum(n for word, n in answers if _WHOLE.fullmatch(word) and (expects_indices or "." not in word))
    are_numbers = 2 * numbers > sum(count for _, count in answers) and not source.names
    name_of = _namer(question, words - blanks, are_numbers, among)
    lowest = 0.0 if settings.minus_one == "absent" else IGNORE

    @functools.lru_cache(maxsize=_CACHED_TAGS)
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
    names = list(dict.fromkeys(question.ids.values())) or list(source.names) or None
    if among > 1:
        choices = sorted({name for word in words - blanks if "=" in (name := str(name_of(word))) and is_choice})
        return Reading(_with_choices(labels, question, choices, sizes[0] > 0, are_numbers), "answers")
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
        if not (are_numbers and _WHOLE.fullmatch(word)):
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


def _splitter(question: Question, texts: set[str]) -> tuple[Callable[[str], list[Tag]], bool]:
    """From a cell to its tags, and whether they are written as `dog:0.8`."""
    given = question.settings.tag_separator or question.source.separator
    skipped = frozenset(map(plain, (question.settings.skip_columns or "").split(",")))
    is_literal = question.source.separator == NONE  # the name of a folder, say
    structured = {text for text in texts if not is_literal and is_structured(text) and not question.knows(text)}
    typed, has_phrases = texts - structured, not any("," in text for text in structured)
    for text in structured:
        with contextlib.suppress(ValueError):
            typed |= {tag for tag, _ in tags_in(text, skipped) if has_phrases and isinstance(tag, Phrase)}
    # Label Studio writes a lone choice as plain text, and several as an object.
    given = given or (NONE if any(re.search(r'\{"choices":|[a-z]labels":', text) for text in structured) else None)
    unknown = sorted(text for text in typed if not question.knows(text))
    separator = {"space": " ", NONE: None}.get(given, given) if given else _separator(question, unknown)

    def parts(text: str) -> list[str]:
        if separator is None or question.knows(text):
            return [text]
        return text.split() if separator == " " else text.replace("\n", separator).split(separator)

    names = {name for text in typed for part in parts(text) if (name := clean_name(part)) and not question.knows(name)}
    pairs = [pair for name in names if not is_literal and (pair := _PAIR.fullmatch(name))]
    are_values = sum(is_class_value(pair[3]) for pair in pairs) >= 0.9 * len(pairs)
    has_pairs = any(pair[2] == ":" and _WHOLE.fullmatch(pair[1]) for pair in pairs) and separator == " "
    has_pairs |= 2 * len(pairs) > len(names) and (are_values or all(pair[2] == ":" for pair in pairs))
    if not (question.settings.tag_separator or has_pairs) and (
        joined := joined_names([name for name in names if not is_number(name)])
    ):
        keep = shlex.quote("--tag_separator=" + {" ": "space", None: NONE}.get(separator, separator or ""))
        raise UserError(
            f"{question.source.path}: the names {listing(joined)} seem to join other classes; give what stands between "
            f"them as --tag_separator, such as space or /, or give {keep} if each is one class"
        )

    @functools.lru_cache(maxsize=_CACHED_TAGS)
    def tag_of(part: str) -> Tag:
        name, mark, value = part.replace("=", ":").rpartition(":")
        is_pair = has_pairs and mark and not question.knows(part)
        return (clean_name(part[: len(name)]), confidence(value)) if is_pair else (clean_name(part), 1.0)

    def split(text: str) -> list[Tag]:
        if is_literal or not is_structured(text) or question.knows(text):
            return [tag for tag in map(tag_of, parts(text)) if tag[0]]
        return [
            (name, value)
            for tag, value in tags_in(text, skipped)
            for name in map(clean_name, parts(tag) if has_phrases and isinstance(tag, Phrase) else [tag])
            if name
        ]

    return split, has_pairs


def _separator(question: Question, texts: list[str]) -> str | None:
    if found := next((mark for mark in _SEPARATORS if any(mark in text for text in texts)), None):
        return found
    for mark in "/+&\t":  # rarer ones, which the dictionary must prove
        if (joined := [part for text in texts if mark in text for part in text.split(mark)]) and all(
            map(question.knows, joined)
        ):
            return mark
    spaced = [text for text in texts if len(text.split()) > 1]
    words = {word for text in spaced for word in text.split()}
    if not spaced or question.known or all(is_number(word) or is_flag(word) or _PAIR.fullmatch(word) for word in words):
        return " "
    if any(len(row) > 1 for row in question.rows):  # each tag has a cell of its own
        return None
    # "cat dog" is two tags and "traffic light" is one. Go ahead only where the heading and the words agree.
    uses = collections.Counter(word for text in texts for word in set(text.split()))
    heading, path = question.columns[0].key or "tags", question.source.path
    is_plural = heading.endswith("s") and not heading.endswith(("class", "is", "us"))
    if is_plural and 2 * sum(uses[word] > 1 for word in words) >= len(words) and not words & _PROSE:
        log.info("%s: taking %r for several tags; --tag_separator=none says otherwise", path, spaced[0])
        return " "
    if not is_plural and words.isdisjoint(texts):
        log.info("%s: taking %r for one tag; --tag_separator=space says otherwise", path, spaced[0])
        return None
    line = next((fact.line for fact in question.source.facts() if spaced[0] in fact.cells), 0)
    raise UserError(
        f"{path}{f':{line}' if line else ''}: {spaced[0][:60]!r} could be one tag or several; "
        "say which with --tag_separator=none or =space"
    )


def _vector_length(counts: Rows, question: Question) -> int | None:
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
    _check_signs(collections.Counter(text for row in rows for text in row), question.source, settings)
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
