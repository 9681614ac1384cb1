"""The classes of a build, and each row's labels as indices of them."""

import itertools
import logging
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from resnet.config.build import BuildSettings
from resnet.config.records import MAX_CLASSES
from resnet.errors import UserError
from resnet.prepare.importers.answers import Label
from resnet.prepare.importers.readers.folders import in_class_order
from resnet.prepare.importers.splits import Annotations
from resnet.records import checks
from resnet.records.classes import counts_from_one
from resnet.records.dictionary import Dictionary, loose_name
from resnet.records.manifest import Manifest, read_manifest
from resnet.records.schema import IGNORE, Layout

log = logging.getLogger(__name__)
_LABELS_TO_TELL = 3  # With this many labels a class, an unused class 0 is no accident.
_DECORATION = re.compile(r"(?<=[^\W\d])[ -](?=[^\W\d])|(?<=\w)[?*]+$|(?<=\0)#(?=\w)|(?<=[a-z])[\u0300-\u036f]")
_INDEX = re.compile("-?[0-9]{1,18}")


@dataclass(frozen=True)
class Classes:
    count: int
    dictionary: Dictionary | None
    layout: Layout
    add_ancestors: bool
    offset: int = 0
    is_guessed: bool = False  # The set only looked single-label, and a row with several classes disproves that.
    numbers: Counter[int] = field(default_factory=Counter)  # It counts the indices met so far, as they were written.

    @property
    def names(self) -> list[str] | None:
        return self.dictionary.names if self.dictionary else None

    def resolve(self, labels: Sequence[Label]) -> list[tuple[int, float]]:
        """Return sorted labels without needless values, so that equal labels give equal bytes. Raises ValueError."""
        indexed = [(self._index_of(key), value) for key, value in labels]
        values = dict(indexed)
        if values and (min(values) < 0 or max(values) >= self.count):
            wrong = min(values) if min(values) < 0 else max(values)
            hint = " (see --label_offset)" if wrong in (self.count, -self.offset or None) else ""
            span = f"{self.offset} to {self.count - 1 + self.offset}"
            raise ValueError(f"class {wrong + self.offset} is outside {span}{hint}")
        for index, value in indexed if len(values) < len(indexed) else ():
            if values[index] != value:
                raise ValueError(f"class {index} has two confidences, {value:g} and {values[index]:g}")
        if self.add_ancestors and self.dictionary:
            for index, value in list(values.items()):
                for ancestor in self.dictionary.ancestors(index) if value > 0 else ():
                    values[ancestor] = max(values.get(ancestor, 0.0), value)
        unlisted = IGNORE if self.layout is Layout.PARTIAL else 0
        resolved = [(index, values[index]) for index in sorted(values) if values[index] or unlisted]
        if self.layout is Layout.SINGLE and [value for _, value in resolved] != [1]:
            raise ValueError("a single-label set needs exactly one class of confidence 1 (see --single_label)")
        return resolved

    def _index_of(self, key: int | str) -> int:
        if isinstance(key, str):
            if self.dictionary and (self.dictionary.has(key) or not _INDEX.fullmatch(key)):
                return self.dictionary.index_of(key)
            if not _INDEX.fullmatch(key):
                raise ValueError(f"{key[:40]!r} is not index:confidence or an index, as the other labels are")
        if (number := int(key)) < MAX_CLASSES:
            self.numbers[max(number, -1)] += 1
        return number - self.offset

    def check_offset(self, settings: BuildSettings) -> None:
        """Stop if the indices seem to count from 1. Read from 0, each label would silently name the next class."""
        if settings.label_offset is not None or min(self.numbers, default=0) < 1:
            return
        # Where the classes are known, a few labels may lack the first by chance.
        is_known = self.dictionary or settings.class_num or _sibling(Path(settings.output))
        is_telling = not is_known or self.numbers.total() >= _LABELS_TO_TELL * self.count
        if max(self.numbers) == self.count or (is_telling and counts_from_one(self.numbers.keys())):
            raise UserError(
                f"the class indices run from {min(self.numbers)} to {max(self.numbers)}, for {self.count} classes; "
                "give --label_offset=1 if they count from 1, or else --label_offset=0"
            )


def choose_classes(splits: Sequence[Annotations], dictionary: Dictionary | None, settings: BuildSettings) -> Classes:
    sibling = None if dictionary else _sibling(Path(settings.output))
    if dictionary is None and any(split.by_name for split in splits):
        dictionary = Dictionary(_names(splits, sibling, settings))
    if dictionary and settings.class_num not in (None, len(dictionary.names)):
        raise UserError(
            f"--class_num={settings.class_num}, but {settings.dictionary or 'the input'} names "
            f"{len(dictionary.names)} classes; drop the flag or give another --dictionary"
        )
    if settings.add_ancestors and not (dictionary and dictionary.parents):
        raise UserError(f"--add_ancestors: {settings.dictionary} has no hierarchy; use `index id parent name` lines")
    offset = settings.label_offset or 0
    _check_same_columns(splits, dictionary)
    if dictionary:
        _check_names(dictionary.names, splits, settings)
    stated = len(dictionary.names) if dictionary else settings.class_num or splits[0].class_num
    count = stated or _count_from_indices(splits, sibling, offset)
    if odd := [split.class_num for split in splits if split.class_num not in (None, count)]:
        raise UserError(f"some labels are vectors of {odd[0]} values, but there are {count} classes; check the lists")
    layout = _layout(splits, count, settings)
    is_guessed = layout is Layout.SINGLE and not settings.wants_single_label
    return Classes(count, dictionary, layout, settings.add_ancestors, offset, is_guessed)


def _check_names(names: list[str], splits: Sequence[Annotations], settings: BuildSettings) -> None:
    """Stop where the names are surely no classes. A dictionary has the last word."""
    if not settings.dictionary:
        if len(found := checks.split_names(names)) == len(names) and (len(names) > 1 or splits[0].single_label):
            raise UserError(
                f"the classes would be {checks.listing(found)}, which are names of splits; give the labels with "
                "--list or --tag_column, or name the classes in a --dictionary if they really are these"
            )
        if found := checks.scraps(names) if splits[0].names is None else []:
            raise UserError(
                f"the class names {checks.listing(found)} look like pieces of a list; mend those cells, give "
                "--tag_separator, or name the classes in a --dictionary if they really are these"
            )
    for warning in checks.name_warnings(names, bool(settings.dictionary)):
        log.warning("WARNING: %s", warning)


def _check_same_columns(splits: Sequence[Annotations], dictionary: Dictionary | None) -> None:
    def classes(names: Sequence[str]) -> dict[int, str]:
        return {dictionary.index_of(name): name for name in names if dictionary and dictionary.has(name)}

    for split in splits[1:]:
        own = classes(split.class_columns)
        if lacking := [name for index, name in classes(splits[0].class_columns).items() if own and index not in own]:
            log.warning(
                "WARNING: the table of another split lacks the training set's classes %s; none of its images "
                "has them (see --unlisted)",
                checks.listing(lacking),
            )


def _layout(splits: Sequence[Annotations], count: int, settings: BuildSettings) -> Layout:
    if settings.wants_dense:
        return Layout.DENSE
    if len({split.is_partial for split in splits}) > 1:
        raise UserError("only some splits have the form of Open Images; give --unlisted=ignore or =absent for all")
    if settings.unlisted == "ignore" or splits[0].is_partial:
        return Layout.PARTIAL
    is_single = settings.wants_single_label
    if is_single is None:
        is_single = all(split.single_label for split in splits) and count > 1 and not settings.add_ancestors
    return Layout.SINGLE if is_single else Layout.SPARSE


def _sibling(output: Path) -> Manifest | None:
    folder = sibling_folder(output)
    return read_manifest(folder) if folder else None


def sibling_folder(output: Path) -> Path | None:
    """When train/ and val/ are built one after the other, the second takes the classes and the scale of the first."""
    output = output.absolute()
    other = {"train": "val", "val": "train", "validation": "train", "test": "train"}.get(output.name)
    return output.with_name(other) if other and output.with_name(other).is_dir() else None


def _names(splits: Sequence[Annotations], sibling: Manifest | None, settings: BuildSettings) -> list[str]:
    uses: Counter[str] = Counter()
    for split in splits:
        uses.update(split.class_columns)
        uses.update(split.names or {str(key): count for key, count in split.uses().items()})
        if len(uses) > MAX_CLASSES:
            raise UserError(f"the labels name over {MAX_CLASSES:,} classes; is the right column read?")
    if not (found := _one_spelling_each(uses, splits)):
        raise UserError(f"{settings.list} holds no usable label; check the file, or give --format")
    if sibling and sibling.class_names:
        if not (unknown := list(itertools.filterfalse(Dictionary(sibling.class_names).has, found))):
            log.info("Using the classes of the split beside %s", settings.output)
            return sibling.class_names
        if not settings.overwrite:
            raise UserError(
                f"{min(unknown)!r} is not a class of the split beside {settings.output}; "
                "build both at once with --val_list or --val_images, or give both one --dictionary"
            )
    declared = splits[0].names
    return declared if declared and set(declared) == found else in_class_order(found)


def _one_spelling_each(uses: Counter[str], splits: Sequence[Annotations]) -> set[str]:
    """`dog`, `Dog` and `dog.` are one class. `a` and `A` may be two, and so may `hotdog` and `hot-dog`."""
    spellings, declared = defaultdict(list), [set(split.names or ()) for split in splits]
    for name in sorted(uses, key=lambda name: (name not in declared[0], -uses[name], len(name), name.swapcase())):
        spellings[_DECORATION.sub("", unicodedata.normalize("NFD", loose_name(name)))].append(name)
    for names in (names for names in spellings.values() if len(names) > 1):
        is_sure = len(set(map(loose_name, names))) == 1 and len(names[0]) > 2
        if not is_sure or any(len(each.intersection(names)) > 1 for each in declared):
            raise UserError(
                f"the names {checks.listing(names)} may be one class or several; spell them alike, or list each class "
                "in a --dictionary"
            )
        log.info("Taking %s for one class, %r; a --dictionary would keep them apart", checks.listing(names), names[0])
    return {names[0] for names in spellings.values()}


def _count_from_indices(splits: Sequence[Annotations], sibling: Manifest | None, offset: int) -> int:
    keys = (str(key) for split in splits for key in split.uses())
    highest = max((int(key) for key in keys if key.isdecimal() and len(key) < len(str(MAX_CLASSES))), default=-1)
    if highest < 0:
        raise UserError("the labels hold no class index; check the file, or give --class_num")
    count = max(highest + 1 - offset, 1, sibling.class_num if sibling else 0)
    log.info("Taking %d for the number of classes; --class_num or --dictionary would catch a mistyped index", count)
    return count
