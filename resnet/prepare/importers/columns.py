"""What each column of a source is for. It is used, or left out for a stated reason, or the build stops."""

import collections
import itertools
import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NoReturn

from resnet.config.build import AUTO, NONE, BuildSettings
from resnet.errors import UserError
from resnet.images.paths import is_image_name
from resnet.prepare.importers.facts import Column, Source, cell, named_columns
from resnet.prepare.importers.headings import SUBJECT_HEADINGS, TAG_HEADINGS, is_about_splits, split_in
from resnet.prepare.importers.literals import CONFIDENCE, DIFFICULT, NO_QUALIFIER
from resnet.prepare.importers.values import class_value, is_class_value, is_number, words_of
from resnet.records.checks import listing, split_of
from resnet.records.dictionary import Dictionary

SPLITS, _IDENTIFIERS = "splits", "identifiers"
_COUNTERS = re.compile(r"(unnamed:[\d.]+|index|idx|level0|indexlevel0|x|\.\.\.1|v1|row|rowid|no\.?)?")
_OF_THE_FILE = re.compile(r"(image|img)?(width|height)|annotator|(created|updated)at|leadtime|agreement")
_LIKE_TAGS = re.compile(
    r"(?!num|total|n(label|tag|class))(.*(label|tag|class|categor|genre|choice|keyword|attribute|finding|concept)"
    r"(s|es|y|ies)?(names?|list|ids?|idx|indices|str|vector|vec)?"
    r"|.*(annotation|object|variable|shape|flag)s|annotation|object|variable|(one|multi)hot|regions|targets?)"
)
_ORDINALS = re.compile(r"primary|secondary|main|first|second|third|other|extra|additional|s?$")
_QUALIFYING = re.compile(
    r"\w*weight(s|ed)?|scores?|conf(idence)?|prob(ability)?|(un)?certain(ty)?|difficult|excluded?|included?|ignored?"
    r"|skip(ped)?|keep|usable|verified|reviewed|checked|labell?ed|annotated|status|polarity|assertion|deleted"
)
_ABOUT_THE_ROW = re.compile(
    rf"{_QUALIFYING.pattern}|quality|duplicate|corrupt(ed)?|augmented|image|label|sex|gender|count|num|total|sum|id"
)
_VERDICT = re.compile(r"accepted|rejected|present|absent|\[(true|false|[, ])+\]", re.IGNORECASE)


@dataclass
class Roles:
    columns: list[Column]
    questions: list[list[Column]] = field(default_factory=list)  # each with the columns that hold its answers
    classes: list[Column] = field(default_factory=list)  # a column for each
    qualifiers: dict[int, bool] = field(default_factory=dict)  # by column: whether it marks difficult labels
    left_out: dict[int, str] = field(default_factory=dict)  # by column: the reason

    @property
    def marks(self) -> list[Column]:
        return [self.columns[index] for index, reason in self.left_out.items() if reason == SPLITS]


def assign_roles(source: Source, columns: list[Column], settings: BuildSettings, known: Dictionary | None) -> Roles:
    """There are neither questions nor classes if the source only lists pictures."""
    roles = Roles(columns)
    free = [column for column in columns if column.index != source.picture]
    if not any(column.filled for column in free) and all(len(fact.cells) <= len(columns) for fact in source.facts()):
        return roles
    named = [] if source.separator else named_columns(source, settings.tag_column, "tag_column")
    chosen = list(dict.fromkeys(named or source.questions))
    roles.qualifiers = dict.fromkeys(named_columns(source, settings.confidence_column, "confidence_column"), False)
    asked, taken = _set_aside_by_flags(source, free, settings), {*chosen, *roles.qualifiers}
    free = [column for column in free if column.index not in taken]
    for column in free:
        # The only column beside the pictures has their labels, whatever its heading is, unless it just counts them.
        counts = column.key == "id" and len(column.texts) == column.texts.total() and "".join(column.texts).isdecimal()
        is_last = not (chosen or free[1:] or counts or SUBJECT_HEADINGS.fullmatch(column.key))
        may_go = not (is_last or (known and known.has(column.heading)))
        if reason := asked.get(column.index) or (may_go and _reason_to_leave_out(column, source)):
            roles.left_out[column.index] = str(reason)
    rest = [column for column in free if column.index not in roles.left_out]
    if chosen:
        roles.questions, roles.classes = _as_questions([columns[index] for index in chosen], source, settings, known)
    elif rest:
        _detect(roles, rest, source, settings, known)
    if roles.qualifiers and len(roles.questions) != 1:
        raise UserError(f"--confidence_column qualifies one column of tags; name that of {source.path} by --tag_column")
    settled = {column.index for group in (*roles.questions, roles.classes) for column in group} | roles.left_out.keys()
    for column in rest:
        if column.index not in settled:
            _place_beside_labels(column, roles, source, is_declined=bool(named) or column.index in source.spare)
    return roles


def _set_aside_by_flags(source: Source, columns: list[Column], settings: BuildSettings) -> dict[int, str]:
    # Where cells hold objects, --skip_columns may name their keys instead.
    has_objects = source.questions or any(text.endswith(("}", "}]")) for column in columns for text in column.filled)
    skipped = named_columns(source, settings.skip_columns, "" if has_objects else "skip_columns")
    groups = named_columns(source, settings.group_column, "") if settings.group_column != AUTO else []
    splits = named_columns(source, settings.split_column, "")
    return dict.fromkeys(skipped, "skipped") | dict.fromkeys(groups, "groups") | dict.fromkeys(splits, SPLITS)


def _reason_to_leave_out(column: Column, source: Source) -> str | None:
    filled, key = column.filled, column.key
    if TAG_HEADINGS.fullmatch(key):
        return None
    if not filled and (not key or key.startswith("unnamed:")):
        return "empty"
    if filled and all(is_image_name(text) or text.startswith(("http://", "https://")) for text in filled):
        return "other files"
    # A train is a class of Pascal VOC and COCO, unless validation or test stands beside it or it precedes the picture.
    splits = {split_in("", text) for text in filled}
    if is_about_splits(column.heading) or (key == "train" and {"val", "test"} & set(map(split_of, source.headings))):
        return SPLITS
    if None not in splits and len(splits) >= (1 if column.index < (source.picture or 0) else 2):
        return SPLITS
    is_counter = _COUNTERS.fullmatch(key) and all(map(str.isdecimal, filled))
    if is_counter and (len(filled) == column.texts.total() if column.index == 0 else key and not column.holds_values):
        return "row numbers"
    ends_in_id = re.search(r"[\W_](?i:id)$|[a-z]I[dD]$", column.heading) and not _LIKE_TAGS.fullmatch(key)
    is_id = ends_in_id and (not column.holds_values or NO_QUALIFIER.fullmatch(key) or SUBJECT_HEADINGS.fullmatch(key))
    is_subject = SUBJECT_HEADINGS.fullmatch(key) and not column.holds_values and len(filled) > 5
    if is_id or is_subject or key == "id" or column.heading.endswith(" #"):
        return _IDENTIFIERS
    if _OF_THE_FILE.fullmatch(key) and (not column.holds_values or "annotation_id" in source.headings):
        return "about the file"
    return None


def _as_questions(
    columns: list[Column], source: Source, settings: BuildSettings, known: Dictionary | None
) -> tuple[list[list[Column]], list[Column]]:
    """Divide columns of labels into questions and classes. `label` and `label2` answer one question."""

    def is_class(column: Column) -> bool:
        if (
            not column.heading
            or not column.holds_values
            or settings.label_kind == "indices"
            or column.heading in source.ids
        ):
            return False
        # Alone, a column of 0 and 1 may also be the index of one of two classes.
        are_two = settings.single_label or (len(known.names) if known else settings.class_num) == 2
        is_index = column.holds_tags or _LIKE_TAGS.fullmatch(column.key) or are_two
        return len(columns) > 1 or not is_index or bool(known and known.has(column.heading))

    series = collections.defaultdict(list)
    for column in columns:
        series[_ORDINALS.sub("", column.stem)].append(column)
    questions = [group for group in series.values() if not all(map(is_class, group))]
    answering = {column.index for group in questions for column in group}
    return questions, [column for column in columns if column.index not in answering]


def _detect(
    roles: Roles, rest: list[Column], source: Source, settings: BuildSettings, known: Dictionary | None
) -> None:
    if not any(source.headings):
        roles.questions = [_without_header(rest, source, known)]
        return
    named = [column for column in rest if known and known.has(column.heading)]
    if known and (asked := [column for column in rest if known.has_question(column.heading)]):
        roles.questions, roles.classes = _as_questions([*asked, *named], source, settings, known)
        return
    if known and len(named) == len(known.names) and all(column.holds_values for column in named):
        roles.classes = named
        roles.left_out |= {column.index: "not in the dictionary" for column in rest if not known.has(column.heading)}
        return
    positives = {column.heading.casefold(): _count_present(column) for column in rest if column.holds_values}
    roles.left_out |= {column.index: "repeats the classes" for column in rest if _repeats(column, positives)}
    rest = [column for column in rest if column.index not in roles.left_out]
    others = [column for column in rest if not _qualifies(column)] or rest
    worded = [column for column in others if column.holds_tags]
    tags = (
        [column for column in worded if TAG_HEADINGS.fullmatch(column.stem)]
        or [column for column in worded if any(text.startswith('{"choices":') for text in column.filled)]
        or [column for column in worded if _LIKE_TAGS.fullmatch(column.stem)]
    )
    # `species_id` may be the class, and then the one other column is not.
    identifiers = (roles.columns[index] for index, reason in roles.left_out.items() if reason == _IDENTIFIERS)
    rivals = [
        column
        for column in identifiers
        if len(column.texts) < column.texts.total() and not column.holds_values
        if not (SUBJECT_HEADINGS.fullmatch(column.key) or NO_QUALIFIER.fullmatch(column.key))
    ]
    if len(others) == 1 and worded and rivals and not tags:
        _refuse(source, rivals[0], others)
    if len(others) == 1 and (len(rest) == 1 or worded or _LIKE_TAGS.fullmatch(others[0].key)):
        roles.questions, roles.classes = _as_questions(others, source, settings, known)
    elif tags:
        series = [column for column in rest if column.stem == tags[0].stem]
        roles.questions = [tags[:1] if any(is_number(text) for each in series for text in each.filled) else series]
    else:
        _check_classes(rest, source, settings, known)
        roles.classes = rest


def _without_header(columns: list[Column], source: Source, known: Dictionary | None) -> list[Column]:
    texts = [text for column in columns for text in column.filled]
    are_values = all(map(is_class_value, texts))
    is_ragged = "" in columns[-1].texts and not are_values and len(set(map(is_number, texts))) == 1
    are_known = known and (all(map(known.has, texts)) or (are_values and len(known.names) == len(columns)))
    if len(columns) == 1 or is_ragged or are_known:
        return columns
    raise UserError(
        f"{source.path} has several columns of labels but no header; add a row of their names, "
        f"or give their numbers, as in --tag_column={','.join(str(column.index + 1) for column in columns[:3])}"
    )


def _repeats(column: Column, positives: dict[str, int]) -> bool:
    """Whether this column names each class as often as the class's own column has it, and says nothing else."""
    if column.holds_values or len(positives) < 2:
        return False
    mentions: collections.Counter[str] = collections.Counter()
    for text in column.filled:
        for part in map(str.strip, re.split(r"""[][|;,'"{}]""", text.casefold())):
            mentions.update(dict.fromkeys([part] if part in positives else part.split(), column.texts[text]))
    return mentions == +collections.Counter(positives)


def _count_present(column: Column) -> int:
    return sum(count for text, count in column.texts.items() if is_class_value(text) and class_value(text) == 1)


def _check_classes(columns: list[Column], source: Source, settings: BuildSettings, known: Dictionary | None) -> None:
    def spelling(column: Column) -> str | None:
        """pandas writes 1.0 for 1 in a column that has gaps, so those tell nothing."""
        kinds = {"decimal" if "." in text else "whole" if is_number(text) else "word" for text in column.texts}
        return kinds.pop() if len(kinds) == 1 and len(column.filled) == len(column.texts) else None

    def is_doubtful(column: Column) -> bool:
        if NONE in (settings.skip_columns or "").split(",") or (known and known.has(column.heading)):
            return False
        own = [word for word in words_of(column.heading) if uses[word] < len(columns)]  # not `label` in `label_cat`
        is_named_so = any(map(_ABOUT_THE_ROW.fullmatch, own)) or TAG_HEADINGS.fullmatch(column.key)
        return bool(is_named_so or (usual and 2 * count > len(columns) and spelling(column) not in (usual, None)))

    uses = collections.Counter(word for column in columns for word in set(words_of(column.heading)))
    usual, count = collections.Counter(map(spelling, columns)).most_common(1)[0]
    if faulty := [column for column in columns if not column.holds_values or is_doubtful(column)]:
        fault, cure = "may describe the rows, and not be classes", "keep them with --skip_columns=none"
        if odd := next((text for column in faulty for text in column.filled if not is_class_value(text)), None):
            fault = f"hold something other than a class's 0 to 1, such as {odd[:20]!r}"
            cure = "name all columns of labels, grades too, by --tag_column"
        if odd and len(faulty) == len(columns):
            raise UserError(
                f"{source.path}: any of the columns {listing([column.title for column in faulty], 20)} may hold the "
                "labels; name one or several by --tag_column"
            )
        raise UserError(
            f"{source.path}: the columns {listing([column.title for column in faulty], 100)} {fault}; leave them out "
            f"with {_flag('skip_columns', faulty[:100], settings.skip_columns)}, {cure}, or give a --dictionary"
        )


def _qualifies(column: Column) -> bool:
    key = re.sub("^(label|tag|class)", "", column.key)
    return bool(CONFIDENCE.fullmatch(key) or DIFFICULT.fullmatch(key))


def _place_beside_labels(column: Column, roles: Roles, source: Source, is_declined: bool) -> None:
    """`is_declined`: the user has named the columns of labels, and this is not among them."""
    start, tags = f"{source.path}: the column {column.title!r}", [each for group in roles.questions for each in group]
    is_difficulty = bool(DIFFICULT.search(column.key))
    if len(roles.questions) == 1 and _qualifies(column) and is_difficulty not in roles.qualifiers.values():
        odd = [text for text in column.filled if not all(map(is_class_value, re.findall(r"[^][\s,'\"()]+", text)))]
        if not odd or column.holds_values:
            roles.qualifiers[column.index] = is_difficulty
            return
        if not is_declined or "conf" in column.key:
            raise UserError(
                f"{start} holds {odd[0][:20]!r}; write confidences from 0 to 1 or with %, or count every label as "
                f"present with {_flag('skip_columns', [column])}"
            )
    if tags and False not in roles.qualifiers.values() and any(map(_VERDICT.fullmatch, column.filled)):
        raise UserError(
            f"{start} seems to say whether a label holds; name it as --confidence_column, or in --skip_columns"
        )
    if is_declined or not column.filled or NO_QUALIFIER.fullmatch(column.key):
        reason = "not in --tag_column" if is_declined else "about the objects" if column.filled else "empty"
        roles.left_out[column.index] = reason
        return
    answers = {text for each in tags for text in each.filled if not is_number(text)}
    is_like_tags = (
        not column.holds_values
        and (
            _LIKE_TAGS.fullmatch(column.stem)
            or all(text.startswith("[") for text in column.filled)
            or "annotation_id" in source.headings  # in Label Studio's tables, any column may be a question
            or any(text.startswith('{"choices":') for each in (column, *tags) for text in each.filled[:20])
        )
    )
    if 2 * len(answers.intersection(column.filled)) >= len(column.filled) and not is_like_tags:
        raise UserError(
            f"{start} holds names of classes; put quotes around a cell that holds several tags, or leave the column "
            f"out with {_flag('skip_columns', [column])}"
        )
    are_flags = column.holds_values and {class_value(t) for t in column.filled if is_class_value(t)} <= {0, 1, -1}
    may_qualify = are_flags or any(map(_QUALIFYING.fullmatch, words_of(column.heading)))
    is_guess = not source.questions and not any(TAG_HEADINGS.fullmatch(each.stem) for each in tags)
    is_kind = not any(map(is_number, column.filled)) and len(column.texts) > 1
    if is_like_tags or (is_guess and is_kind) or (may_qualify and (len(column.texts) > 1 or column.texts.total() == 1)):
        _refuse(source, column, [*tags, *roles.classes])
    # With a row for each label, a severity of 0 or a status may deny it.
    firsts: dict[str, str] = {}
    rows = ((fact.picture, cell(fact.cells, column.index)) for fact in itertools.islice(source.facts(), 1000))
    if not source.questions and any(firsts.setdefault(picture, text) != text for picture, text in rows):
        _refuse(source, column, tags)
    roles.left_out[column.index] = "neither named nor written like labels"


def _refuse(source: Source, column: Column, labels: list[Column]) -> NoReturn:
    raise UserError(
        f"{source.path}: the column {column.title!r} may hold labels too; "
        f"give {_flag('tag_column', [*labels, column])} to read it, or {_flag('tag_column', labels)} not to, "
        "or --confidence_column if it qualifies them"
    )


def _flag(name: str, columns: Iterable[Column], before: str | None = None) -> str:
    titles = [column.heading or str(column.index + 1) for column in columns]
    return shlex.quote(f"--{name}={','.join([before, *titles] if before else titles)}")
