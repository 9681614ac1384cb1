"""Where the images of a label file are."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import logging
import os
import re
import urllib.parse
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from resnet.errors import UserError
from resnet.images import channels
from resnet.images.paths import find_image, is_image_name, normalized
from resnet.prepare.importers.facts import Column, Fact, Source, cell
from resnet.prepare.importers.headings import split_in_name
from resnet.records.checks import listing, split_of

log = logging.getLogger(__name__)
_FOR_PICTURES = re.compile(r"image|img|jpe?g|png|tif|photo|picture|original|frames", re.IGNORECASE)
DERIVED = re.compile(r"mask|thumb|segment|label|annot|depth|preview|small|resized|crop", re.IGNORECASE)
_LABEL_STUDIO = re.compile(r"^(?:https?://[^/]+)?/data/(?:upload/\d+/|local-files/?\?d=)")
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")
_TRIED_NAMES, _MOST_ENTRIES, _MOST_LEVELS, _MOST_NAMESAKES = 32, 2_000_000, 4, 50


@dataclass(frozen=True)
class Place:
    folder: Path
    rename: Callable[[str], str] = str  # from the name in the file to the path below `folder`
    advice: str = ""  # where else the pictures may be
    subfolder: Callable[[Fact], str] = lambda _: ""

    def path_of(self, fact: Fact) -> str:
        return fact.picture and self.rename(self.subfolder(fact) + fact.picture)


class _SeveralPlaces(UserError):
    folder: Path


def finder(names: Sequence[str], labels: Path, given: Path | None) -> Callable[[str], str | None]:
    """The picture that a text names, where these names do. Their folder is searched for only on the first call."""

    @functools.cache
    def place() -> Place:
        try:
            return locate(lambda: map(normalized, filter(None, names)), labels, given)
        except _SeveralPlaces as error:  # any of them will do for this
            return Place(error.folder)

    return lambda name: find_image(place().folder, place().rename(normalized(name))) if name else None


def locate_facts(source: Source, marks: Sequence[Column], flag: str | None) -> Place:
    """`flag` is --channels."""
    ends = channels.ends_of(flag)

    def first_file(name: str) -> str:
        return channels.name_of(name, ends, ends[:1]) if ends else name

    found = _by_subset(source, marks, first_file) or locate(
        lambda: (first_file(fact.picture) for fact in source.facts() if fact.picture),
        source.path,
        source.root,
        source.folders,
    )
    if ends:
        return dataclasses.replace(
            found, rename=lambda name: channels.name_of(found.rename(first_file(name)), ends, ends)
        )
    if not flag:
        channels.refuse_lone_channels((fact.picture for fact in source.facts()), source.path)
    return found


def _by_subset(source: Source, marks: Sequence[Column], first_file: Callable[[str], str]) -> Place | None:
    """Each subset may have a folder of its own, and the same names as the others."""
    base = source.root or source.path.parent
    for mark, top in itertools.product(marks, (base, base / "images")):
        names = [folder.name for folder in _subfolders(top)]
        folders = {split_of(name): name for name in names} | {name.casefold(): name for name in names}
        own = {text: folders.get(text.casefold()) or folders.get(split_of(text) or "") for text in mark.texts}
        place = Place(top, subfolder=lambda fact: f"{own.get(cell(fact.cells, mark.index))}/")  # noqa: B023
        first = (first_file(place.path_of(fact)) for fact in itertools.islice(source.facts(), 20))
        if len(own) > 1 and all(own.values()) and _count(top, first):
            return place
    for mark in marks if source.are_objects else ():
        subsets: dict[str, str] = {}
        for fact in (fact for fact in source.facts() if not fact.problem):
            if subsets.setdefault(fact.picture, subset := cell(fact.cells, mark.index)) != subset:
                raise UserError(
                    f"{source.path} has {fact.picture!r} in {subsets[fact.picture]!r} and in {subset!r}; "
                    "give --images the folder that has a folder for each of those"
                )
    return None


def locate(names: Callable[[], Iterable[str]], labels: Path, given: Path | None, usual: Sequence[Path] = ()) -> Place:
    """Try the usual places; then search below `given`, or else beside the labels."""
    first, base = list(itertools.islice(names(), 20)), given or labels.parent
    best = max([*usual, base, base / "images", base / "JPEGImages"], key=lambda place: _count(place, first))
    if not first or _count(best, first):
        return Place(best)
    top, tried = base if given else base.absolute(), _spread_over(names())
    for tidy in (_from_label_studio, _as_uploaded) if any(map(_LABEL_STUDIO.match, tried)) else (str,):
        if place := _search([tidy(name) for name in tried], top, labels, given is not None):
            if place.advice:
                return Place(base, advice=place.advice)
            return Place(place.folder, lambda name: place.rename(tidy(name)))  # noqa: B023
    start = f"{Path(tried[0]).stem}_"
    ends = sorted(Path(file).stem.removeprefix(start) for _, file in _pictures_below([top]) if file.startswith(start))
    if len(ends) > 1:
        return Place(
            base, advice=f"if {listing(ends)} end a file for each channel, name them as in --channels=red,green,blue"
        )
    near = (folder for folder in _subfolders(top.absolute().parent)[:200] if _count(folder, tried[:4]))
    return Place(base, advice=_advice(found) if (found := next(near, None)) else "")


def _advice(folder: Path) -> str:
    return f"images of these names are in {folder}: if they are the right ones, give it as --images or --val_images"


def _count(folder: Path, names: Iterable[str]) -> int:
    return sum(find_image(folder, name) is not None for name in names)


def _spread_over(names: Iterable[str]) -> list[str]:
    """Names from all parts of the file, which may be sorted by folder."""
    kept, stride = [], 1
    for number, name in enumerate(filter(None, names)):
        if number % stride == 0:
            kept.append(name)
            if len(kept) == 2 * _TRIED_NAMES:
                kept, stride = kept[::2], 2 * stride
    return list(dict.fromkeys(kept))


def _from_label_studio(name: str) -> str:
    return normalized(urllib.parse.unquote(_LABEL_STUDIO.sub("", name)))


def _as_uploaded(name: str) -> str:
    return _UPLOAD_PREFIX.sub("", _from_label_studio(name))


def _search(names: list[str], top: Path, labels: Path, is_given: bool) -> Place | None:
    # Paths that start above the folder, or on another machine.
    shared = os.path.commonprefix([name for name in names if is_image_name(name)] or names)  # noqa: RUF071
    for prefix in ("", *(shared[: found.end()] for found in re.finditer("/", shared))):
        if _count(top, (name.removeprefix(prefix) for name in names)) and not _is_other_split(prefix, top):
            return _stripped(top, prefix)
    beside = (
        [] if is_given else [folder for folder in _subfolders(top.parent) if folder != top and _is_for_pictures(folder)]
    )
    for tops in ([top], beside):
        holders = _holders(names, tops, shared)
        found = set().union(*holders.values())
        if 4 * len(found) < len(names):
            continue
        if whole := [key for key, held in holders.items() if held == found]:
            folder, prefix = _likeliest(whole, labels)
            is_meant = not is_given or all(_is_for_pictures(Path(part)) for part in folder.relative_to(top).parts)
            return _stripped(folder, prefix) if is_meant else Place(top, advice=_advice(folder))
        if sum(map(len, holders.values())) == len(found) and not any("/" in name for name in found):
            return _scattered(top if tops == [top] else top.parent, tops)
    return None


def _stripped(folder: Path, prefix: str) -> Place:
    if prefix:
        log.info("Taking %r off the paths of the images", prefix)
    return Place(folder, lambda name: name.removeprefix(prefix))


def _is_other_split(prefix: str, folder: Path) -> bool:
    """val/1.jpg is not train/1.jpg."""
    named = split_of(Path(prefix).name)
    return named is not None and named != split_of(folder.absolute().name)


def _is_for_pictures(folder: Path) -> bool:
    return bool(_FOR_PICTURES.search(folder.name) or split_of(folder.name)) and not DERIVED.search(folder.name)


def _holders(names: list[str], tops: list[Path], shared: str) -> dict[tuple[Path, str], set[str]]:
    """For each folder, and start of the paths to leave out, the names that lead to a file."""
    wanted = {name.rpartition("/")[2] for name in names}
    namesakes: dict[str, list[Path]] = collections.defaultdict(list)
    for folder, file in _pictures_below(tops):
        for form in wanted & {file, file.rpartition(".")[0]}:
            if len(namesakes[form]) < _MOST_NAMESAKES:
                namesakes[form].append(folder)
    holders = collections.defaultdict(set)
    for name in names:
        *above, file = name.split("/")
        for folder in namesakes[file]:
            parts = list(above)
            while parts and parts[-1] == folder.name and any(folder.is_relative_to(top) for top in tops):
                folder, parts = folder.parent, parts[:-1]
            prefix = "".join(f"{part}/" for part in parts)
            if shared.startswith(prefix) and not _is_other_split(prefix, folder):
                holders[folder, prefix].add(name)
    return holders


def _likeliest(choices: list[tuple[Path, str]], labels: Path) -> tuple[Path, str]:
    split = split_in_name(labels.stem)
    tests: list[Callable[[Path], object]] = [
        lambda folder: split and split in map(split_of, folder.parts[-2:]),
        lambda folder: not any(map(DERIVED.search, folder.parts[-2:])),
    ]
    for test in tests:
        choices = [choice for choice in choices if test(choice[0])] or choices
    if len(choices) > 1:
        folders = ", ".join(str(folder) for folder, _ in choices[:5])
        error = _SeveralPlaces(f"the images of {labels} are in each of {folders}; choose one with --images")
        error.folder = choices[0][0]
        raise error
    return choices[0]


def _scattered(root: Path, tops: list[Path]) -> Place:
    """Bare names whose files lie in many folders. A name that two files have is left unfound."""
    paths: dict[str, str] = {}
    twice = set()
    for folder, file in _pictures_below(tops):
        path = normalized(str(folder.relative_to(root) / file))
        twice |= {form for form in (file, file.rpartition(".")[0]) if paths.setdefault(form, path) != path}
    if twice:
        log.warning("Several files below %s are named %s; such names need their folder", root, listing(sorted(twice)))
    return Place(root, lambda name: name if name in twice else paths.get(name, name))


def _pictures_below(tops: list[Path]) -> Iterator[tuple[Path, str]]:
    """Level by level, and bounded: the labels may lie in a home folder."""
    level, left = tops, _MOST_ENTRIES
    for _ in range(_MOST_LEVELS):
        below = []
        for folder in level:
            with contextlib.suppress(OSError), os.scandir(folder) as entries:
                for entry in itertools.islice(entries, left):
                    left -= 1
                    if entry.name.startswith(".") or entry.name == "__MACOSX":
                        continue
                    if is_image_name(entry.name):
                        yield folder, normalized(entry.name)
                    elif entry.is_dir():
                        below.append(folder / entry.name)
        level = sorted(below)


def _subfolders(folder: Path) -> list[Path]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        return sorted(folder / e.name for e in itertools.islice(entries, 10_000) if e.is_dir() and e.name[0] != ".")
    return []
