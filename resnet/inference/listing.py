"""The images that a command line names: files, folders and lists."""

import contextlib
import io
import itertools
import logging
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from resnet.config.inference import ExplainConfig
from resnet.config.predict import ImageSettings
from resnet.errors import UserError
from resnet.images import channels
from resnet.images.paths import IMAGE_SUFFIX, find_image, is_image_name, normalized
from resnet.records.sources import natural_order
from resnet.records.text import read_lines, unescape_formula

log = logging.getLogger(__name__)
LIST_SUFFIXES = (".txt", ".lst", ".list", ".csv", ".tsv")
_QUOTED = re.compile(r'"((?:[^"]|"")*)"(?=[\s,;]|$)')
_AFTER_IMAGE_NAME = re.compile(rf"{IMAGE_SUFFIX}(?=[\s,;]|$)")
_SEPARATOR = re.compile(r"[\s,;]|$")
_MOST_WORDS = 12


@dataclass(frozen=True)
class Entry:
    name: str  # This is the path as the user wrote it.
    path: Path
    label: str = ""  # This follows the path on a list's line.
    place: str = ""  # Messages start with this, as in "LIST, line N: ".


class Line(NamedTuple):
    """A list's line whose file has not been looked for yet. That takes time, so it is left to the rank that gets it."""

    text: str
    roots: Sequence[Path]  # A relative path counts from the first that has such a file.
    place: str
    ends: Sequence[str] = ()  # The names of a picture's channel files end with these.


Listed = Entry | Line


def located(listed: Listed) -> Entry:
    if isinstance(listed, Entry):
        return listed
    name, label, path = _split(listed.text, listed.roots, listed.ends)
    return Entry(name, path or listed.roots[0] / name, label, listed.place)


def is_list(path: str) -> bool:
    return not os.path.isdir(path) and not is_image_name(path)  # noqa: PTH112


def check_listing(settings: ImageSettings | ExplainConfig, arguments: Sequence[str]) -> None:
    images, listed = settings.images, settings.list
    if not (arguments or images or listed):
        raise UserError("no images are named; give files or folders, or --list=FILE")
    for flag, path in (("images", images), ("list", listed)):
        if path not in (None, "-") and not os.path.exists(str(path)):  # noqa: PTH110
            raise UserError(f"--{flag}={path} does not exist; check the path")
    if listed and Path(listed).is_dir():
        raise UserError(f"--list={listed} is a folder; give it without the flag to use the images in it")
    if images and listed and not Path(images).is_dir():
        raise UserError(f"--images={images} is not a folder; beside --list it names the folder that paths count from")


def list_images(settings: ImageSettings | ExplainConfig, arguments: Sequence[str], trained: str) -> Iterator[Listed]:
    """Folders and lists are read as the images are needed. `trained` is the --channels of the model's records."""
    images, listed, encoding = settings.images, settings.list, settings.encoding
    ends = channels.ends_of(settings.channels or trained)
    if ends != (own := channels.ends_of(trained)) and sorted(ends) == sorted(own):
        raise UserError(f"the model was trained with --channels={trained}, in that order; drop --channels")
    parts = [_from_argument(argument, encoding, ends) for argument in arguments]
    if listed:
        parts.append(read_list(listed, [Path(images)] if images else [Path(listed).parent, Path()], encoding, ends))
    elif images and is_list(images):
        parts.append(read_list(images, [Path(), Path(images).parent], encoding, ends))
    elif images:
        parts.append(_from_argument(images, encoding, ends))
    found = (entry for part in parts for entry in part)
    return with_channels(found, ends) if ends else found


def with_channels(found: Iterable[Listed], ends: Sequence[str]) -> Iterator[Listed]:
    """One entry for all files of a picture."""
    seen = set()
    for each in found:
        if isinstance(each, Line):
            yield each
        elif (name := whole_picture(each.name, ends)) not in seen:
            seen.add(name)
            yield Entry(name, Path(name))


def whole_picture(name: str, ends: Sequence[str], roots: Sequence[Path] = (Path(),)) -> str:
    """The name of all channels' files, unless this is an ordinary picture."""
    is_ordinary = not ends or (channels.name_of(name, ends, [""]) == name and _existing(name, roots))
    return name if is_ordinary else channels.name_of(name, ends, ends)


def read_list(
    source: str, roots: Sequence[Path], encoding: str | None = None, ends: Sequence[str] = ()
) -> Iterator[Line]:
    has_started = False
    for number, line in _lines(source, encoding):
        line = line.strip()
        if not line.strip(',;"\t '):
            continue
        place = f"{source}, line {number}: "
        if line.startswith("#") or not has_started:  # Only the disk tells a note or a heading from a path.
            name, _, path = _split(line, roots, ends)
            if path is None and line.startswith("#"):
                continue
            if path is None and not is_image_name(name):
                log.warning("%sskipped as a heading, since it names no image: %r", place, line[:60])
                continue
        has_started = True
        yield Line(line, roots, place, ends)


def _lines(source: str, encoding: str | None) -> Iterator[tuple[int, str]]:
    if source != "-" and not Path(source).is_fifo():
        yield from read_lines(Path(source), encoding)
        return
    # A pipe is answered line by line, so nothing can be detected. `find` writes names as the file system has them.
    how = (encoding, "strict") if encoding else (sys.getfilesystemencoding(), sys.getfilesystemencodeerrors())
    with contextlib.nullcontext(sys.stdin.buffer) if source == "-" else Path(source).open("rb") as pipe:
        lines = io.TextIOWrapper(pipe, *how, newline="\n")
        try:
            for number, line in enumerate(lines, start=1):
                yield number, line.removeprefix("\ufeff")
        except UnicodeError:
            raise UserError(f"the list from the pipe is not in {encoding}; check --encoding") from None
        finally:
            lines.detach()  # Otherwise the wrapper would close standard input.


def _split(line: str, roots: Sequence[Path], ends: Sequence[str]) -> tuple[str, str, Path | None]:
    """The path as written, the rest of the line, and the file if it exists."""
    for name, rest in itertools.chain(_leading_paths(line), _later_cells(line)):
        for spelling in dict.fromkeys([name, unescape_formula(name)]):  # The list may be a CSV file of ours.
            if path := _existing(whole_picture(spelling, ends, roots), roots):
                return spelling, _unquoted(rest.strip(" \t,;")), path
    return next(_leading_paths(line))[0], "", None


def _leading_paths(line: str) -> Iterator[tuple[str, str]]:
    """Every reading of the line as a path and a rest, since a path may hold spaces and commas."""
    if quoted := _QUOTED.match(line):
        yield _unquoted(quoted[0]), line[quoted.end() :]
        return
    field = line.partition("\t")[0]
    ends = [found.end() for found in _AFTER_IMAGE_NAME.finditer(field)]
    # Without a suffix to show the end, the longest path that exists is the one meant.
    ends = ends or [found.start() for found in _SEPARATOR.finditer(field) if found.start()][:_MOST_WORDS][::-1]
    yield from ((field[:end], line[end:]) for end in ends[:_MOST_WORDS])


def _later_cells(line: str) -> Iterator[tuple[str, str]]:
    """A table may have an id or the label before the path."""
    for delimiter in "\t;,":
        cells = [_unquoted(cell.strip()) for cell in line.split(delimiter, _MOST_WORDS)]
        for place, cell in enumerate(cells[1:], start=1):
            if is_image_name(cell) and not is_image_name(cells[0]):
                yield cell, delimiter.join(cells[:place] + cells[place + 1 :])
        if len(cells) > 1:
            return


def _unquoted(text: str) -> str:
    quoted = _QUOTED.fullmatch(text)
    return quoted[1].replace('""', '"') if quoted else text


def _existing(name: str, roots: Sequence[Path]) -> Path | None:
    spellings = dict.fromkeys([name, normalized(name), normalized(name).replace("\xa0", " ")])
    paths = (find_image(root, spelling) for spelling in spellings for root in roots)
    return next((Path(path) for path in paths if path), None)


def _from_argument(argument: str, encoding: str | None, ends: Sequence[str]) -> Iterator[Listed]:
    if os.path.isdir(argument):  # noqa: PTH112
        yield from in_folder(Path(argument))
    elif argument.lower().endswith(LIST_SUFFIXES):
        yield from read_list(argument, [Path(argument).parent, Path()], encoding, ends)
    else:
        yield Entry(argument, Path(argument))


def in_folder(top: Path) -> Iterator[Entry]:
    others, visited = 0, set()

    def complain(error: OSError) -> None:
        log.warning("cannot read the folder %s: %s", error.filename, error.strerror)

    for folder, subfolders, names in os.walk(top, onerror=complain, followlinks=True):
        if (real := os.path.realpath(folder)) in visited:
            subfolders.clear()
            continue
        visited.add(real)
        subfolders[:] = natural_order(name for name in subfolders if not name.startswith("."))
        for name in natural_order(name for name in names if not name.startswith(".")):
            if is_image_name(name):
                path = Path(folder, name)
                yield Entry(str(path), path)
            else:
                others += 1
    if others:
        log.info("%s: passed over %d files that have no image suffix", top, others)
