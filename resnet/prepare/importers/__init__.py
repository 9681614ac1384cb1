"""From label files to each picture's labels, by one pipeline for all formats.

1. A module of `readers` yields the `facts` of a file: a picture, the cells that go with it, and where they stand.
2. `columns` decides which cells are labels, qualifiers, groups or splits, and `answers` what the labels mean.
3. `places` finds the pictures, and `splits` divides them.
"""

import collections
import contextlib
import dataclasses
import functools
import itertools
import json
import logging
import shlex
import sqlite3
from collections.abc import Iterator, Mapping
from pathlib import Path

from resnet.config.build import BuildSettings
from resnet.config.labels import is_present
from resnet.errors import UserError
from resnet.prepare.importers import places, readers, splits
from resnet.prepare.importers.answers import Reading, read_classes, read_question
from resnet.prepare.importers.columns import Roles, assign_roles
from resnet.prepare.importers.facts import Column, Question, Source, cell, named_columns, survey
from resnet.prepare.importers.literals import UnknownKey
from resnet.prepare.importers.splits import Annotations, Row
from resnet.prepare.importers.values import is_number, merged
from resnet.records.checks import listing
from resnet.records.dictionary import Dictionary, clean_name

log = logging.getLogger(__name__)


def read_splits(settings: BuildSettings, dictionary: Dictionary | None, scratch: Path) -> dict[str, Annotations]:
    """By the name of the split: the training set, then those of validation and test that the input has."""
    sources = readers.read_sources(settings, scratch, dictionary)
    columns = {split: survey(source) for split, source in sources.items()}
    _decide_alike(columns, dictionary)
    roles = {split: assign_roles(source, columns[split], settings, dictionary) for split, source in sources.items()}
    if not (roles["train"].questions or roles["train"].classes):
        raise UserError(
            f"{sources['train'].path} has no class index, name or column of labels beside its images; check its "
            "delimiter and header, give --tag_column, or give the folder of a label file for each image as --list"
        )
    questions = {split: _questions(sources[split], roles[split], settings, dictionary) for split in sources}
    read, lists = {}, {}
    for split, source in sources.items():
        if not (roles[split].questions or roles[split].classes):
            lists[split] = source
            continue
        others = [each for other in sources if other != split for each in questions[other]]
        with _naming_unknown_keys(source):
            reading = _reading(source, roles[split], questions[split], others, settings)
        place = places.locate_facts(source, roles[split].marks, settings.channels)
        mark = splits.choose_mark(source, roles[split], settings) if split == "train" else None
        read[split] = _annotations(source, roles[split], reading, place, mark, settings)
    return splits.divide(read, lists, settings)


def _decide_alike(columns: Mapping[str, list[Column]], dictionary: Dictionary | None) -> None:
    """A small test set may have only the grades 0 and 1. Its column is a grade all the same."""
    graded = {column.key for each in columns.values() for column in each if column.key and not column.holds_values}
    for column in itertools.chain(*columns.values()):
        is_asked = dictionary and dictionary.has_question(column.heading)
        column.holds_values = column.holds_values and column.key not in graded and not is_asked


def _questions(source: Source, roles: Roles, settings: BuildSettings, dictionary: Dictionary | None) -> list[Question]:
    found = []
    for group in roles.questions:
        question = Question(source, group, settings, dictionary)
        # A row that has one number twice is no set of indices: `grade1` and `grade2` are two questions.
        numbers = ([text for text in row if is_number(text) and text != "-1"] for row in question.rows)
        is_divided = len(group) > 1 and group[0].heading and any(len(set(row)) < len(row) for row in numbers)
        are_untitled = len(group) > 1 and not (group[0].heading or settings.label_kind or dictionary)
        if are_untitled and all(map(str.isdecimal, {*itertools.chain(*question.rows)})) and not group[0].holds_values:
            raise UserError(
                f"{source.path}: columns of numbers may answer several questions; add a row with their names, or "
                "give --label_kind=indices if they list the classes of one"
            )
        found += [dataclasses.replace(question, columns=[column]) for column in group] if is_divided else [question]
    return found


@contextlib.contextmanager
def _naming_unknown_keys(source: Source) -> Iterator[None]:
    try:
        yield
    except UnknownKey as error:
        raise UserError(
            f"{source.path}: some labels have the key {error.args[0][:60]!r}, which may change what they mean; if it "
            f"does not, leave it out with {shlex.quote(f'--skip_columns={error}')}, or else give such labels a "
            "`score`. CVAT's attributes can also be named in --tag_column"
        ) from None


def _reading(
    source: Source, roles: Roles, questions: list[Question], others: list[Question], settings: BuildSettings
) -> Reading:
    readings = [read_classes(roles.classes, source, settings)] if roles.classes else []
    for question in questions:
        key = question.columns[0].key
        same = [other.rows for other in others if key and other.columns[0].key == key and not source.separator]
        # The dictionary may have further questions, which this table leaves out.
        has_others = question.dictionary and question.dictionary.has_question(question.columns[0].heading)
        among = len(questions) + bool(roles.classes or (has_others and settings.label_kind != "indices"))
        readings.append(read_question(question, roles.qualifiers, same, among))
    groups = [roles.classes] * bool(roles.classes) + [question.columns for question in questions]
    kind = "; ".join(f"{each.kind} in {_titles(group)}" for each, group in zip(readings, groups, strict=True))
    if len(readings) == 1:
        return dataclasses.replace(readings[0], kind=kind if source.picture is not None else readings[0].kind)
    choices = tuple(title for each in readings for title in each.choices)
    return Reading(lambda cells: [label for each in readings for label in each.labels(cells)], kind, choices=choices)


def _titles(columns: list[Column]) -> str:
    return listing([column.title for column in columns], 20)


def _annotations(
    source: Source, roles: Roles, reading: Reading, place: places.Place, mark: Column | None, settings: BuildSettings
) -> Annotations:
    def rows() -> Iterator[Row]:
        with _naming_unknown_keys(source):
            for fact in source.facts():
                picture, labels, problem = place.path_of(fact), [], fact.problem
                try:
                    labels = [] if problem else reading.labels(fact.cells)
                except ValueError as error:
                    problem = f"bad label: {error}"
                labels = merged(labels) if is_long or source.are_objects or source.picture is not None else labels
                yield Row(
                    fact.file, fact.line, picture, labels, problem, splits.split_of_fact(fact, mark) if mark else None
                )

    def column(heading: str, flag: str) -> Iterator[tuple[str, str]]:
        index = named_columns(source, heading, flag)[0]
        return ((place.path_of(fact), cell(fact.cells, index)) for fact in source.facts())

    is_long = roles.questions and not source.questions  # such a table may have a row for each label
    is_partial = settings.unlisted is None and _is_open_images(source, roles, settings)
    if is_partial:
        _check_partial(source, rows(), settings)
    reasons = collections.defaultdict(list)
    for index, reason in roles.left_out.items():
        reasons[reason].append(roles.columns[index])
    parts = [
        f"{source.path}: {source.kind}",
        reading.kind,
        *(
            f"{'ignored if' if flag else 'confidences in'} {roles.columns[i].title!r}"
            for i, flag in roles.qualifiers.items()
        ),
        *(f"left out: {_titles(columns)} ({reason})" for reason, columns in reasons.items()),
        *["unlisted classes are unknown, as in Open Images (see --unlisted)"] * is_partial,
        f"image paths start from {place.folder}",
    ]
    is_joined = is_long and not settings.keep_repeats
    return Annotations(
        functools.partial(_by_image, rows) if is_joined else rows,
        functools.cache(lambda: collections.Counter(key for row in rows() for key, _ in row.labels)),
        place.folder,
        "; ".join(parts),
        reading.names,
        reading.by_name,
        reading.is_single,
        reading.length,
        is_partial,
        place.advice,
        column,
        tuple(roles.columns[index].heading or str(index + 1) for index in sorted(roles.left_out)),
        f"--split_column={mark.heading or mark.index + 1}" if mark else None,
        [clean_name(column.heading) for column in roles.classes],
        reading.choices,
    )


def _is_open_images(source: Source, roles: Roles, settings: BuildSettings) -> bool:
    """`image_id,label_name` alone may be anyone's table. Labelling tools write boxes in its form, with every class."""
    columns = {column.key: column for column in roles.columns}
    if "labelname" in columns and "xmin" in columns and settings.format != "openimages":
        return any(text.startswith(("/m/", "/g/")) for text in columns["labelname"].texts)
    is_named = {"imageid", "labelname", "confidence"} <= columns.keys() or {"ImageID", "LabelName"} <= {
        *source.headings
    }
    return is_named or settings.format == "openimages"


def _check_partial(source: Source, rows: Iterator[Row], settings: BuildSettings) -> None:
    start = f"{source.path} has the form of Open Images, where a class that an image does not list is unknown"
    if settings.wants_dense or settings.wants_single_label:
        raise UserError(f"{start}; drop --dense and --single_label, which cannot say so, or give --unlisted=absent")
    if not any(value >= 0 and not is_present(value) for row in rows for _, value in row.labels):
        raise UserError(
            f"{start}, but it gives no class as absent, so any model would be right; "
            "give --unlisted=absent if the list is complete, or else --unlisted=ignore"
        )


def _by_image(rows: splits.Rows) -> Iterator[Row]:
    """Join the rows of each image, wherever they stand. On disk: Open Images has tens of millions.

    A row may hold only one of its image's labels, so a bad one rejects the image.
    """
    with contextlib.closing(sqlite3.connect("")) as database:
        database.execute("CREATE TABLE rows (image, row)")
        database.executemany("INSERT INTO rows VALUES (?, ?)", ((row.image, json.dumps(row)) for row in rows()))
        ordered = (Row(*json.loads(text)) for (text,) in database.execute("SELECT row FROM rows ORDER BY image, rowid"))
        for _, same in itertools.groupby(ordered, lambda row: row.image or row.line):
            group = list(same)
            joined = group[0]._replace(labels=merged(label for row in group for label in row.labels))
            if any(row.split != joined.split for row in group):
                joined = joined._replace(problem="its rows name different splits", split="train")
            yield next((row for row in group if row.problem), joined)._replace(repeats=len(group) - 1)
