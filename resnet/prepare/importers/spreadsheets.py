"""Tables with a column per class, with columns of tags, or in Open Images' form."""

import collections
import contextlib
import dataclasses
import itertools
import json
import logging
import re
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Mapping

from resnet.config.build import BuildSettings
from resnet.config.labels import is_present
from resnet.errors import UserError
from resnet.images.paths import find_image, normalized
from resnet.prepare.importers import vectors
from resnet.prepare.importers.columns import Roles, assign_roles, split_in
from resnet.prepare.importers.literals import Tag, is_structured, plain, tags_in
from resnet.prepare.importers.rows import MISSING, Annotations, Label, Row, class_value, merged
from resnet.prepare.importers.tables import Table, cell
from resnet.prepare.importers.tags import tag_splitter
from resnet.records.checks import listing
from resnet.records.dictionary import Dictionary, clean_name
from resnet.records.schema import IGNORE

log = logging.getLogger(__name__)
ReadLabels = Callable[[list[str]], list[Label]]
_WHOLE = re.compile(r"-?[0-9]+(\.0*)?")


def read_table(table: Table, settings: BuildSettings, dictionary: Dictionary | None) -> Annotations:
    def column(heading: str, flag: str) -> Iterator[tuple[str, str]]:
        place = table.named_column(heading, flag)
        return ((normalized(cell(cells, table.image_column)), cell(cells, place)) for _, cells in table.rows())

    found = _read_labels(table, settings, dictionary)
    if settings.unlisted is None and (settings.format == "openimages" or _is_open_images(table)):
        found = _partly_labelled(found, table, settings)
    return dataclasses.replace(found, column=column)


def _is_open_images(table: Table) -> bool:
    """`image_id,label_name` alone may be anyone's table. Labelling tools write boxes in its form, with every class."""
    if (name := table.column("LabelName")) is not None and table.column("XMin") is not None:
        return any(cell(cells, name).startswith(("/m/", "/g/")) for cells in table.sample())
    is_qualified = all(table.column(name) is not None for name in ("ImageID", "LabelName", "Confidence"))
    return is_qualified or {"ImageID", "LabelName"} <= set(table.header or ())


def _partly_labelled(found: Annotations, table: Table, settings: BuildSettings) -> Annotations:
    start = f"{table.file} has the form of Open Images, where a class that an image does not list is unknown"
    if settings.wants_dense or settings.wants_single_label:
        raise UserError(f"{start}; drop --dense and --single_label, which cannot say so, or give --unlisted=absent")
    if not any(value >= 0 and not is_present(value) for row in found.rows() for _, value in row.labels):
        raise UserError(
            f"{start}, but it gives no class as absent, so any model would be right; "
            "give --unlisted=absent if the list is complete, or else --unlisted=ignore"
        )
    understood = f"{found.understood}; unlisted classes are unknown, as in Open Images (see --unlisted)"
    return dataclasses.replace(found, is_partial=True, understood=understood)


def _read_labels(table: Table, settings: BuildSettings, dictionary: Dictionary | None) -> Annotations:
    label_name = None if settings.tag_column else table.column("LabelName")
    if settings.format == "openimages":
        label_name = table.named_column("LabelName", "format=openimages")
    _note_comments(table)
    roles = assign_roles(table, settings, dictionary, label_name)
    if roles.classes:
        found = _read_class_columns(table, roles, settings)
    else:
        found = _read_named(table, roles, label_name, settings, dictionary)

    def headings(columns: Iterable[int]) -> tuple[str, ...]:
        return tuple(cell(table.header or [], column) or str(column + 1) for column in columns)

    marks = headings(column for column in roles.marks if _marks_splits(table, column))
    return dataclasses.replace(found, left_out=headings(roles.left_out), marks=marks)


def _marks_splits(table: Table, column: int) -> bool:
    """Unlike a column of fold numbers, or a scan's `phase`."""
    heading, texts = table.title(column), (cell(cells, column) for cells in table.sample())
    return bool(re.search("split|partition", plain(heading))) or any(split_in(heading, text) for text in texts)


def _read_named(
    table: Table, roles: Roles, label_name: int | None, settings: BuildSettings, dictionary: Dictionary | None
) -> Annotations:
    if label_name is None:
        return _read_tags(table, roles, settings, dictionary)

    def labels(cells: list[str]) -> list[Label]:
        if not cell(cells, label_name):
            raise ValueError("LabelName is empty")
        return list(_qualified([(clean_name(cells[label_name]), 1.0)], cells, roles, settings))

    return Annotations(_joined_rows(table, roles, labels, settings), table.images, _describe(table, roles, "names"))


def _note_comments(table: Table) -> None:
    for number, cells in itertools.islice(table.grid.rows(), 1000):
        if table.image_column and table.is_comment(cells) and find_image(table.images, cell(cells, table.image_column)):
            log.warning(
                "%s:%d: rows that begin with # are comments; quote or move the first column", table.file, number
            )
            return


def _describe(table: Table, roles: Roles, kind: str) -> str:
    def titles(columns: list[int]) -> str:
        return listing(list(map(table.title, columns)), 20)

    parts = [f"{table.file}: {table.grid.kind}", f"images in {titles([table.image_column])}"]
    parts.append(f"{kind} in {titles(roles.tags or roles.classes)}")
    for what, column in (("confidences", roles.confidence), ("ignored if", roles.difficult), ("split", roles.split)):
        if column is not None:
            parts.append(f"{what}: {titles([column])}")
    return "; ".join([*parts, f"left out: {titles(roles.left_out) or 'nothing'}"])


def _read_tags(table: Table, roles: Roles, settings: BuildSettings, dictionary: Dictionary | None) -> Annotations:
    declared = table.grid.class_names.get(table.title(roles.tags[0])) or table.grid.class_names.get("")
    known, ids = Dictionary(declared) if declared else dictionary, table.grid.class_ids
    class_num = len(known.names) if known else settings.class_num
    split = tag_splitter(table, roles.tags, settings.tag_separator, known)

    def listed(cells: list[str]) -> list[Tag]:
        return [tag for column in roles.tags for tag in split(cell(cells, column))]

    sample = []
    for cells in table.sample():
        with contextlib.suppress(ValueError):
            sample.append([name for name, _ in listed(cells)])
    bits = _bits_in_a_cell(sample, known, class_num, settings)
    texts = [list(row[0].zfill(bits)) for row in sample if row] if bits else sample
    length = vectors.vector_length(texts, class_num, table.file, settings, must_ask=bool(bits))
    are_lists = any(cell(cells, roles.tags[0]).startswith("[") for cells in table.sample())
    blanks = {text for text in (*MISSING, *(["None"] if are_lists else [])) if not (known and known.has(text))}
    names = [name for row in sample for name in row if name not in blanks]
    if not length and (found := sorted(blanks.intersection(name for row in sample for name in row))):
        log.warning(
            "%s: taking %s for no label; if it is a class, name it in a --dictionary", table.file, listing(found)
        )
    # pandas writes 2 as 2.0 in a column that has gaps. Alone, such numbers may also be the names of classes.
    expects_indices = class_num or settings.label_offset is not None or settings.label_kind
    expects_indices = expects_indices or any(len(row) != 1 for row in sample)
    are_indices = 2 * sum(bool(_WHOLE.fullmatch(n) and (expects_indices or "." not in n)) for n in names) > len(names)
    is_padded = any(len(row) > 1 and row[-1] == "-1" for row in sample)

    def labels(cells: list[str]) -> list[Label]:
        tags = listed(cells)
        if length and tags:
            values = tags[0][0].zfill(bits) if bits else [name for name, _ in tags]
            found = vectors.vector_labels(values, length, settings)
        else:
            found = [
                (name.partition(".")[0] if are_indices and _WHOLE.fullmatch(name) else name, value)
                for name, value in _qualified(tags, cells, roles, settings)
                if name not in blanks and not (is_padded and name == "-1")
            ]
        return [(_declared_name(key, declared, ids, settings), value) for key, value in found] if declared else found

    if roles.confidence is not None:
        vectors.check_signs((cell(cells, roles.confidence) or "1" for cells in table.sample()), table.file, settings)
    by_name = bool(declared) or not (length or are_indices)
    kind = f"vectors of {length} values" if length else "class indices" if are_indices else "class names"
    rows = _joined_rows(table, roles, labels, settings)
    return Annotations(rows, table.images, _describe(table, roles, kind), declared, by_name, class_num=length)


def _bits_in_a_cell(
    sample: list[list[str]], known: Dictionary | None, class_num: int | None, settings: BuildSettings
) -> int:
    """The length of vectors without separators, such as 011, or else 0."""
    texts = {" ".join(row) for row in sample if row}
    if not texts or not all(re.fullmatch("[01]+", text) and not (known and known.has(text)) for text in texts):
        return 0
    longest = max(texts, key=len)
    if len(longest) <= (1 if settings.label_kind == "vector" else 2):
        return 0
    if all(len(text) == len(longest) for text in texts):
        return len(longest)
    # A spreadsheet takes them for numbers, and drops the zeros in front.
    could_be_indices = class_num and len(longest) < 9 and int(longest) <= class_num
    if any(re.match("0.", text) for text in texts) or (could_be_indices and settings.label_kind != "vector"):
        return 0
    return max(len(longest), class_num or 0)


def _declared_name(key: int | str, declared: list[str], ids: Mapping[int, str], settings: BuildSettings) -> str:
    if isinstance(key, str) and (not re.fullmatch("-?[0-9]{1,18}", key) or key in declared):
        return key
    if ids and isinstance(key, str) and not (settings.label_offset and 0 in ids):  # a vector's keys are positions
        if int(key) not in ids:
            raise ValueError(f"class {key} is not among the {len(ids)} that the file names")
        return ids[int(key)]
    if not 0 <= (index := int(key) - (settings.label_offset or 0)) < len(declared):
        raise ValueError(f"class {key} is not among the {len(declared)} that the file names; see --label_offset")
    return declared[index]


def _qualified(tags: list[Tag], cells: list[str], roles: Roles, settings: BuildSettings) -> list[Tag]:
    """A confidence of 0 is a verified absence; an empty one counts as 1."""
    if settings.minus_one == "absent":
        tags = [(name, max(value, 0.0)) for name, value in tags]
    if roles.confidence is not None and (text := cell(cells, roles.confidence)):
        texts = [value for value, _ in tags_in(text)] if is_structured(text) else [text] * len(tags)
        if len(texts) != len(tags):
            raise ValueError(f"{len(tags)} classes come with {len(texts)} confidences")
        tags = [(name, class_value(value, settings.minus_one)) for (name, _), value in zip(tags, texts, strict=True)]
    if roles.difficult is not None and class_value(cell(cells, roles.difficult)) > 0:
        return [(name, IGNORE) for name, _ in tags]
    return tags


def _read_class_columns(table: Table, roles: Roles, settings: BuildSettings) -> Annotations:
    names = [clean_name((table.header or [])[column]) for column in roles.classes]
    if unclear := [name for name, times in collections.Counter(names).items() if times > 1 or not name]:
        raise UserError(f"{table.file}:{table.header_line}: the heading {unclear[0]!r} is empty or repeated; mend it")
    texts = (cell(cells, column) for cells in table.sample() for column in roles.classes)
    vectors.check_signs(texts, table.file, settings)
    keeps_zeros = settings.unlisted == "ignore"

    def labels(cells: list[str]) -> list[Label]:
        found: list[Label] = []
        for name, column in zip(names, roles.classes, strict=True):
            try:
                text = cell(cells, column)
                if (value := class_value(text, settings.minus_one)) or (keeps_zeros and text):
                    found.append((name, value))
            except ValueError as error:
                raise ValueError(f"column {name!r}: {error}") from None
        return found

    return Annotations(
        lambda: _rows(table, roles, labels), table.images, _describe(table, roles, "a class each"), names
    )


def _rows(table: Table, roles: Roles, labels: ReadLabels) -> Iterator[Row]:
    file = str(table.file)
    width = len(table.header) if table.header else max(table.image_column + 1, *roles.tags, *roles.left_out) + 1
    for number, cells in table.rows():
        image = normalized(cell(cells, table.image_column))
        split = None if roles.split is None else _split(table, roles.split, number, cell(cells, roles.split))
        try:
            if len(cells) > width:
                raise ValueError(
                    f"more cells than the table has columns; quote a cell that holds {table.grid.delimiter or ','!r}"
                )
            yield Row(file, number, image, labels(cells), None if image else "no image is named", split)
        except ValueError as error:
            yield Row(file, number, image, [], f"bad label: {error}", split)


def _split(table: Table, column: int, number: int, text: str) -> str:
    if found := split_in(heading := table.title(column), text):
        return found
    raise UserError(
        f"{table.file}:{number}: the column {heading!r} marks the splits, but holds {text[:40]!r}; "
        "write train, val or test, or give --split_column=none"
    )


def _joined_rows(
    table: Table, roles: Roles, labels: ReadLabels, settings: BuildSettings
) -> Callable[[], Iterator[Row]]:
    if settings.keep_repeats:
        return lambda: (row._replace(labels=merged(row.labels)) for row in _rows(table, roles, labels))
    return lambda: _by_image(_rows(table, roles, labels))


def _by_image(rows: Iterator[Row]) -> Iterator[Row]:
    """Join the rows of each image, wherever they stand. On disk: Open Images has tens of millions.

    A row may hold only one of its image's labels, so a bad one rejects the image.
    """
    with contextlib.closing(sqlite3.connect("")) as database:
        database.execute("CREATE TABLE rows (image, row)")
        database.executemany("INSERT INTO rows VALUES (?, ?)", ((row.image, json.dumps(row)) for row in rows))
        ordered = (Row(*json.loads(text)) for (text,) in database.execute("SELECT row FROM rows ORDER BY image, rowid"))
        for _, same in itertools.groupby(ordered, lambda row: row.image or row.line):
            group = list(same)
            joined = group[0]._replace(labels=merged(label for row in group for label in row.labels))
            if any(row.split != joined.split for row in group):
                joined = joined._replace(problem="its rows name different splits", split="train")
            yield next((row for row in group if row.problem), joined)._replace(repeats=len(group) - 1)
