"""What each column of a table is for."""

import logging
import re
import shlex
from dataclasses import dataclass, field

from resnet.config.build import AUTO, NONE, TableSettings
from resnet.errors import UserError
from resnet.images.paths import is_image_name
from resnet.prepare.importers.literals import CONFIDENCE_FIELDS, DIFFICULT_FIELDS, is_structured, plain
from resnet.prepare.importers.rows import MISSING, SIGNS, class_value, is_class_value, is_number
from resnet.prepare.importers.tables import SUBJECT_HEADINGS, TAG_HEADINGS, Table, cell
from resnet.records.checks import listing, split_of
from resnet.records.dictionary import Dictionary

log = logging.getLogger(__name__)
_SPLITS = re.compile(r"(data|dataset)?(split|set|subset|partition|phase|usage)(name|type|id)?|(k|cv)?fold(id)?\d?")
_COUNTERS = re.compile(r"unnamed:[\d.]+|index|idx|level0|indexlevel0|x|\.\.\.1|v1|row|rowid|no\.?|id")
_BOOKKEEPING = re.compile(r".*id|(image|img)?(width|height)|annotator|(created|updated)at|leadtime|agreement")
_LIKE_TAGS = re.compile(
    r"(?!num|n(label|tag|class))"
    r".*(label|tag|class|categor|genre|choice|keyword|attribute|finding|annotation|object|concept|variable)"
    r"(s|es|y|ies)?(names?|list|ids?|idx|indices|str|vector|vec)?|(one|multi)hot|y"
)
_NUMBERED_TAGS = re.compile(r"(tag|label|class|category|genre|keyword)s?(\.?\d+)?")
_WEIGHTS = re.compile(r"confidence|(sample|image|loss)?weights?|difficult|(is)?(excluded?|ignored?|skip(ped)?)")
_VERDICTS = frozenset(("accepted", "rejected", "present", "absent"))
_CELEBA_PARTITIONS = {"0": "train", "1": "val", "2": "test"}
_FLAG_LIST = re.compile(r"\[(true|false|[, ])*\]", re.IGNORECASE)
_AROUND_SPLITS = re.compile(r"is|in|for|use|used|or|vs|set|flag|mask|idx|index|id|num|no|strat|stratified|cv|k|random")


@dataclass
class Roles:
    tags: list[int] = field(default_factory=list)
    classes: list[int] = field(default_factory=list)
    confidence: int | None = None
    difficult: int | None = None
    split: int | None = None
    left_out: list[int] = field(default_factory=list)
    marks: list[int] = field(default_factory=list)  # left out, but they seem to tell the splits


def assign_roles(table: Table, settings: TableSettings, dictionary: Dictionary | None, tags: int | None) -> Roles:
    """`tags` is the column of tags, where the format fixes it."""
    columns = _Columns(table, dictionary)
    roles = Roles(tags=table.named_columns(settings.tag_column, "tag_column") or ([] if tags is None else [tags]))
    if settings.split_column and settings.split_column != NONE:
        roles.split = table.named_column(settings.split_column, "split_column")
    if settings.confidence_column:
        roles.confidence = table.named_column(settings.confidence_column, "confidence_column")
    skipped = table.named_columns(settings.skip_columns, "skip_columns")
    if settings.group_column and settings.group_column not in (AUTO, NONE):
        skipped.append(table.named_column(settings.group_column, "group_column"))
    taken = {table.image_column, roles.split, roles.confidence, *roles.tags, *skipped}
    free = [column for column in range(columns.width) if column not in taken and not columns.is_filler(column)]
    splits = columns.of_splits(free)
    rest = [column for column in free if column not in splits]
    if not roles.tags:
        rest = [column for column in rest if not columns.is_bookkeeping(column)] or rest
        if not rest:
            raise UserError(
                f"{table.file} has no column of labels beside the images; "
                "check its delimiter and header, or give --tag_column"
            )
        roles.tags = columns.of_tags(rest)
    if roles.tags:
        others = [column for column in rest if column not in roles.tags]
        _add_qualifiers(roles, columns, others)
        if not settings.tag_column:
            _refuse_more_tags(roles, columns, others)
    elif settings.confidence_column:
        raise UserError(f"--confidence_column qualifies a column of tags, and {table.file} has none; add --tag_column")
    else:
        roles.classes = columns.of_classes(rest, settings.skip_columns)
    used = {table.image_column, roles.split, roles.confidence, roles.difficult, *roles.tags, *roles.classes}
    roles.left_out = [column for column in sorted({*free, *skipped}) if column not in used]
    roles.marks = [column for column in splits if column not in used]
    return roles


class _Columns:
    def __init__(self, table: Table, dictionary: Dictionary | None) -> None:
        self.table, self._dictionary, self._sample = table, dictionary, table.sample()
        self.width = len(table.header) if table.header else max(map(len, self._sample), default=0)

    def heading(self, column: int) -> str:
        return plain(cell(self.table.header or [], column))

    def values(self, column: int) -> list[str]:
        return [cell(cells, column) for cells in self._sample]

    def filled(self, column: int) -> list[str]:
        return [text for text in self.values(column) if text and text not in MISSING]

    def is_known(self, column: int) -> bool:
        return bool(self._dictionary and self._dictionary.has(self.table.title(column)))

    def holds_confidences(self, column: int) -> bool:
        values = self.values(column)
        is_sex = {"m", "f"} <= set(map(str.lower, values))  # this F is not "false"
        return 2 * sum(map(is_class_value, values)) >= len(self._sample) and not is_sex

    def holds_tags(self, column: int) -> bool:
        """Judged without the empty cells, which may be most."""
        filled = self.filled(column)
        return 2 * sum(is_class_value(text) and text.lower() not in SIGNS for text in filled) < len(filled)

    def is_filler(self, column: int) -> bool:
        """An untitled column that is empty, or that numbers the rows as pandas and R do."""
        if self.heading(column) not in ("", "unnamed:0"):
            return False
        values = self.values(column)
        return not any(values) or (column == 0 and all(map(str.isdigit, values)) and len(set(values)) == len(values))

    def is_bookkeeping(self, column: int) -> bool:
        heading, filled = self.heading(column), self.filled(column)
        if self.is_known(column) or TAG_HEADINGS.fullmatch(heading):
            return False
        if filled and all(is_image_name(text) or text.startswith(("http://", "https://")) for text in filled):
            return True
        are_values = all(map(is_class_value, filled))
        if _COUNTERS.fullmatch(heading) and (not are_values or heading not in ("x", "v1", "no", "row")):
            return all(map(str.isdecimal, filled)) or heading == "id"
        if "annotationid" in map(self.heading, range(self.width)):  # Label Studio
            return bool(_BOOKKEEPING.fullmatch(heading))
        if SUBJECT_HEADINGS.fullmatch(heading) and not are_values and len(set(filled)) > 5:
            return True
        is_id = re.search(r"[\W_](?i:id)$|[a-z]I[dD]$", self.table.title(column))  # not "orchid"
        is_named = _BOOKKEEPING.fullmatch(heading) and (is_id or not heading.endswith("id"))
        return bool(is_named and (is_id or not are_values) and not _LIKE_TAGS.fullmatch(heading))

    def of_splits(self, columns: list[int]) -> list[int]:
        unknown = [column for column in columns if not self.is_known(column)]
        named = {column: split_of(self.table.title(column)) for column in unknown}
        only_train = set(named.values()) <= {None, "train"}

        def is_split(column: int) -> bool:
            if _SPLITS.fullmatch(self.heading(column)) or _speaks_of_splits(self.table.title(column)):
                return True
            if named[column]:
                return not (self.heading(column) == "train" and only_train)  # a class of Pascal VOC and COCO
            splits = {split_in("", text) for text in set(self.filled(column))}
            least = 1 if column < self.table.image_column else 2  # after the image, a train is a vehicle
            return len(columns) > 1 and len(splits) >= least and None not in splits

        return list(filter(is_split, unknown))

    def of_tags(self, columns: list[int]) -> list[int]:
        if not self.table.header:
            return self._untitled_tags(columns)
        titled = [column for column in columns if TAG_HEADINGS.fullmatch(self.heading(column))]
        alike = [column for column in columns if _LIKE_TAGS.fullmatch(self.heading(column))]
        others = [column for column in columns if self.heading(column) not in (*CONFIDENCE_FIELDS, *DIFFICULT_FIELDS)]
        if len(columns) == 1:
            return columns if titled or self.holds_tags(columns[0]) or not self.holds_confidences(columns[0]) else []
        if len(others) == 1 and (others in (titled, alike) or self.holds_tags(others[0])):
            return others
        stems = {column: found[1] for column in columns if (found := _NUMBERED_TAGS.fullmatch(self.heading(column)))}
        stem = next((stems[column] for column in stems if self.heading(column)[-1].isdigit()), None)
        numbered = [column for column in stems if stems[column] == stem]
        titled = list(filter(self.holds_tags, titled))
        is_series = len(numbered) > 1 and set(titled) <= set(numbered)
        if is_series and self.holds_tags(numbered[0]) and not self._has_numbers(numbered):
            return numbered
        if len(titled) == 1:
            return titled
        exported = [c for c in columns if any(text.startswith('{"choices":') for text in self.values(c))]
        alike = exported or [column for column in alike if self.holds_tags(column)]
        has_classes = any(self.filled(column) and not self.holds_tags(column) for column in others)
        return alike if len(alike) == 1 and not has_classes else []

    def _has_numbers(self, columns: list[int]) -> bool:
        return any(is_number(text) for column in columns for text in self.filled(column))

    def _untitled_tags(self, columns: list[int]) -> list[int]:
        texts = [text for column in columns for text in self.filled(column)]
        is_ragged = len(set(map(len, self._sample))) > 1 and not all(map(is_class_value, texts))
        are_known = self._dictionary and texts and all(map(self._dictionary.has, texts))
        are_alike = len(set(map(is_number, texts))) == 1
        are_vectors = (
            self._dictionary and len(self._dictionary.names) == len(columns) and all(map(is_class_value, texts))
        )
        if len(columns) == 1 or are_known or are_vectors or (is_ragged and are_alike):
            return columns
        raise UserError(
            f"{self.table.file} has several columns of labels but no header; add a row of their names, "
            f"or give their numbers, as in --tag_column={','.join(str(column + 1) for column in columns[:3])}"
        )

    def of_classes(self, columns: list[int], skipped: str | None) -> list[int]:
        known = list(filter(self.is_known, columns))
        if self._dictionary and len(known) == len(self._dictionary.names):
            columns = known
        flags = list(filter(self.holds_confidences, columns))
        columns = [column for column in columns if not self._repeats(column, flags)]
        odd = [column for column in columns if column not in flags or self._holds_prose(column)]
        weights = [
            c for c in columns if _WEIGHTS.fullmatch(self.heading(c)) and not self.is_known(c) and len(columns) > 1
        ]
        if names := [self.table.title(column) for column in odd or weights]:
            flag = shlex.quote("--skip_columns=" + ",".join(filter(None, [skipped, *names[:20]])))
            fault = "hold something other than 0 to 1" if odd else "may qualify the labels, and not be classes"
            raise UserError(
                f"{self.table.file}: the columns {listing(names, 8)} {fault}; leave them out with {flag}, "
                "name the one with the labels by --tag_column, or name the classes in a --dictionary"
            )
        return columns

    def _holds_prose(self, column: int) -> bool:
        """Notes, of which most rows have none."""
        filled = self.filled(column)
        return len(filled) > 1 and not any(is_class_value(text) or is_number(text) for text in filled)

    def _repeats(self, column: int, flags: list[int]) -> bool:
        """Whether this column lists in words what the columns of classes say."""
        if column in flags or (not any(map(is_structured, self.values(column))) and not self.holds_tags(column)):
            return False
        marked = [
            self.table.title(flag).casefold() in cell(cells, column).casefold()
            for cells in self._sample[:100]
            for flag in flags
            if cell(cells, flag).lower() in ("1", "1.0", "true")
        ]
        return (
            len(flags) > 1 and bool(marked) and sum(marked) >= 0.95 * len(marked) and self._names_a_class(column, flags)
        )

    def _names_a_class(self, column: int, flags: list[int]) -> bool:
        titles = [re.escape(self.table.title(flag)) for flag in flags]
        rest = re.sub(
            "|".join(sorted(titles, key=len, reverse=True)), "", " ".join(self.filled(column)[:100]), flags=re.I
        )
        return not re.search(r"\w", rest)


def _refuse_more_tags(roles: Roles, columns: _Columns, others: list[int]) -> None:
    table = columns.table
    for column in others:
        if _LIKE_TAGS.fullmatch(columns.heading(column)) and columns.holds_tags(column):
            one, both = (",".join(map(table.title, each)) for each in (roles.tags, [*roles.tags, column]))
            raise UserError(
                f"{table.file}: the column {table.title(column)!r} may hold labels too; give "
                f"{shlex.quote(f'--tag_column={both}')} to read it, or {shlex.quote(f'--tag_column={one}')} not to"
            )


def split_in(heading: str, text: str) -> str | None:
    """The split that a cell names, or that it marks under a heading such as is_valid."""
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", heading).lower())
    marked = split_of(heading) or split_of(" ".join(word for word in words if not _AROUND_SPLITS.fullmatch(word)))
    if marked and is_class_value(text) and class_value(text) in (0, 1):
        return marked if class_value(text) else "val" if marked == "train" else "train"
    if plain(text) in ("trainval", "unassigned"):  # the latter as Google's Vertex AI writes it
        return "train"
    return split_of(text) or (_CELEBA_PARTITIONS.get(text) if plain(heading) == "partition" else None)


def _speaks_of_splits(title: str) -> bool:
    """As in_train, train_test and strat_fold do, but not train_station or test_tube."""
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", title).lower())
    core = [word for word in words if not _AROUND_SPLITS.fullmatch(word)]
    return len(words) > 1 and bool(core) and all(split_of(word) or word in ("fold", "split") for word in core)


def _may_qualify(texts: list[str], are_values: bool) -> bool:
    """Values that differ, or lists of flags."""
    if are_values:
        return len(set(texts)) > 1
    return all(map(_FLAG_LIST.fullmatch, texts)) and set(texts) != {"[]"}


def _add_qualifiers(roles: Roles, columns: _Columns, others: list[int]) -> None:
    table = columns.table
    for column in others:
        heading, filled = re.sub("^(label|tag|class)", "", columns.heading(column)), columns.filled(column)
        are_values = sum(map(is_class_value, filled)) >= 0.9 * len(filled)
        are_lists = any(map(is_structured, filled))
        if (
            re.sub("ies$", "y", heading).removesuffix("s") in CONFIDENCE_FIELDS
            and roles.confidence is None
            and (are_values or are_lists)
        ):
            roles.confidence = column
        elif heading in DIFFICULT_FIELDS and are_values:
            roles.difficult = column
        elif heading in ("confidence", "conf") and roles.confidence is None:
            odd = next(text for text in filled if not is_class_value(text))
            flag = shlex.quote(f"--skip_columns={table.title(column)}")
            raise UserError(
                f"{table.file}: the column {table.title(column)!r} holds {odd[:20]!r}; write confidences from 0 to 1 "
                f"or with %, or count every label as present with {flag}"
            )
        elif roles.confidence is None and _may_qualify(filled, are_values) and not columns.is_bookkeeping(column):
            if not are_values or _VERDICTS.intersection(map(str.lower, filled)):
                raise UserError(
                    f"{table.file}: the column {table.title(column)!r} seems to say whether a label holds; "
                    "name it as --confidence_column, or else in --skip_columns"
                )
            log.warning(
                "%s: the column %r is left out; if it says whether a label is present, give --confidence_column",
                table.file,
                table.title(column),
            )
