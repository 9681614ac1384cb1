"""How many classes a set of records has, and what they are called."""

import collections
import contextlib
import json
import logging
import re
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass, field

import numpy as np

from resnet.comm.world import SharedError, World
from resnet.config.records import MAX_CLASSES, RecordSettings
from resnet.errors import UserError
from resnet.records import cache, sidecars
from resnet.records.dataset import Reader
from resnet.records.example import Features
from resnet.records.framing import BadRecord
from resnet.records.meaning import TFDS_LABEL_KEYS
from resnet.records.schema import Schema

log = logging.getLogger(__name__)
_SURVEYED_RECORDS = 2048
_IMAGENET_CLASSES = 1000
_BACKGROUND = re.compile(r"[\W_]*(background|dummy|unused)[\W_]*", re.IGNORECASE)
# A few labels out of range are bad records, which training skips. More mean that a flag is wrong.
_STRAY_LABELS, _STRAY_SHARE = 2, 0.02


class ClassCountError(SharedError):
    """The records do not fit the number of classes that was asked for. `fact` says what they have."""

    def __init__(self, message: str, fact: str = "") -> None:
        super().__init__(message)
        self.fact = fact


@dataclass(frozen=True)
class Classes:
    count: int
    is_exact: bool  # If it is false, there are at least `count` classes.
    names: dict[int, str] = field(default_factory=dict)  # The keys are class indices, and some may be missing.
    numbers: frozenset[int] | None = None  # The labels use these numbers. It is None if their first number is known.


def stated_classes(sample: Sequence[Features], schema: Schema) -> Classes | None:
    """The count that the records themselves carry."""
    counts: collections.Counter[int] = collections.Counter()
    for features in sample:
        with contextlib.suppress(BadRecord):
            counts[schema.stated_class_num(features) or 0] += 1
    count = max(counts, key=counts.__getitem__, default=0)
    names = {index: key.removeprefix(f"{schema.label_key}/") for index, key in enumerate(schema.class_keys)}
    return Classes(count, True, names) if 0 < count <= MAX_CLASSES else None


def observed_classes(reader: Reader, schema: Schema, settings: RecordSettings, world: World) -> Classes:
    """Find the classes of records with bare class numbers. All records are read only if nothing else tells."""
    listed, listed_names = world.on_root(lambda: sidecars.listed_classes(reader.source.folder, schema))
    class_num, is_offset_open = settings.class_num, settings.label_offset is None and not schema.offset
    seen, names = world.on_root(lambda: _survey(reader, schema, reader.sample(_SURVEYED_RECORDS)))
    # A sample may miss both 0 and the highest number, and then cannot tell whether the numbers count from 1.
    is_told = (class_num or listed) and (0 in seen or not (is_offset_open or 0 in listed_names))
    if len(reader) > _SURVEYED_RECORDS and not is_told:
        seen, names = _survey_all(reader, schema, world)
    highest = max((number for number in seen if number < MAX_CLASSES), default=0)
    if schema.offset == 1 and 0 in listed_names and highest == max(listed_names) + 1:  # The names count from 0.
        listed_names = {number + 1: name for number, name in listed_names.items()}
    count = class_num or max(listed, highest + 1 - schema.offset, 1)
    world.on_root(lambda: _check_range(seen, count, schema.offset, str(reader.source)))
    by_index = {number - schema.offset: name for number, name in (names | listed_names).items()}
    is_listed = highest < listed and not _BACKGROUND.fullmatch(listed_names.get(0, ""))
    is_known = not is_offset_open or class_num or is_listed or schema.label_key in TFDS_LABEL_KEYS
    return Classes(count, False, by_index, None if is_known else frozenset(seen))


def check_first_class(found: dict[str, Classes]) -> None:
    """Check all splits together, since a small one may lack a class by chance."""
    numbers = [one.numbers for one in found.values() if one.numbers is not None]
    if len(numbers) == len(found) and counts_from_one(used := frozenset().union(*numbers)):
        raise UserError(
            f"the class numbers of {next(iter(found))} go up to {max(used)}, and none is 0; give --label_offset=1 "
            "if they count from 1, as ImageNet's do, or --label_offset=0 to keep an empty class 0"
        )


def counts_from_one(numbers: Set[int]) -> bool:
    """Whether these class numbers seem to. Where few of the classes occur, only ImageNet's highest number tells."""
    if 0 in numbers or len(numbers) < 2:
        return False
    return max(numbers) == _IMAGENET_CLASSES or (1 in numbers and 10 * len(numbers) >= max(numbers))


def settle(found: dict[str, Classes], class_num: int | None) -> tuple[int, tuple[str, ...] | None]:
    """Agree on one count and one list of names for all splits, each given under its description."""
    counts = {f"{where} has {one.count} classes": one.count for where, one in found.items() if one.is_exact}
    if len(set(counts.values())) > 1:
        raise UserError(f"{' but '.join(counts)}; build both with the same --dictionary or --class_num")
    for statement, count in counts.items():
        if class_num not in (None, count):
            raise ClassCountError(
                f"--class_num={class_num}, but {statement}; drop the flag or use other records", statement
            )
    count = class_num or max(counts.values(), default=0) or max(one.count for one in found.values())
    names: dict[int, str] = {}
    for where, one in found.items():
        if one.count > count:
            raise UserError(f"{where} has labels of {one.count} classes, but {next(iter(counts))}; build them alike")
        for index, name in one.names.items():
            if names.setdefault(index, name) != name:
                raise UserError(
                    f"class {index} is {names[index]!r} in {next(iter(found))} but {name!r} in {where}; "
                    "build both with the same --dictionary"
                )
    return count, tuple(names.get(index, str(index)) for index in range(count)) if names else None


def _survey(reader: Reader, schema: Schema, numbers: Iterable[int]) -> tuple[dict[int, int], dict[int, str]]:
    """Return how often each stored class number occurs, and the names that go with one number only."""
    seen: collections.Counter[int] = collections.Counter()
    names: dict[int, set[bytes]] = collections.defaultdict(set)
    for features in reader.examples(numbers):
        with contextlib.suppress(BadRecord):
            for number, name, _ in schema.numbered(features):
                seen[number] += 1
                if name and len(names[number]) < 2:
                    names[number].add(name)
    return seen, {number: min(texts).decode(errors="replace") for number, texts in names.items() if len(texts) == 1}


def _survey_all(reader: Reader, schema: Schema, world: World) -> tuple[dict[int, int], dict[int, str]]:
    name = cache.key(reader.source.resolved_folder(), reader.source.names, schema)
    if saved := world.on_root(lambda: cache.load(name, reader.index.stamp)):
        counts, texts = json.loads(saved["survey"].item())
        return dict(counts), dict(texts)
    log.info("Reading the labels of %s to count its classes; --class_num with --label_offset saves this", reader.source)
    share = range(len(reader) * world.rank // world.size, len(reader) * (world.rank + 1) // world.size)
    seen: collections.Counter[int] = collections.Counter()
    names: dict[int, str] = {}
    for own_seen, own_names in world.allgather(world.together(lambda: _survey(reader, schema, share))):
        seen.update(own_seen)
        names |= own_names
    if world.is_root:
        cache.save(name, reader.index.stamp, survey=np.array(json.dumps([list(seen.items()), list(names.items())])))
    return seen, names


def _check_range(seen: dict[int, int], count: int, offset: int, where: str) -> None:
    outside = sum(times for number, times in seen.items() if not 0 <= number - offset < count)
    if not outside:
        return
    low, high, total = min(seen), max(seen), sum(seen.values())
    is_shifted = abs(low - offset) == 1 and low >= 0 and high - low < count
    if is_shifted or outside == total or outside > max(_STRAY_LABELS, _STRAY_SHARE * total):
        if high < 0:
            raise UserError(f"{where} has no labels (its class numbers are negative); use another split")
        fact = f"{where} has class numbers from {low} to {high}, which do not fit {count} classes counted from {offset}"
        if is_shifted or 0 <= low < offset:
            raise UserError(f"{fact}; use --label_offset={low}")
        raise ClassCountError(f"{fact}; use --class_num={high + 1 - offset}", fact)
