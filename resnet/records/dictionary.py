"""Files of class names: `name`, `index name`, `id name`, or ML-Images' `index id parent name`.

A table whose heading has `description` may also describe the classes.
"""

import csv
import dataclasses
import functools
import itertools
import json
import logging
import re
import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from resnet.config.records import MAX_CLASSES
from resnet.errors import UserError, suggestion
from resnet.records.text import plain_digits, read_lines, read_pieces, unescape_formula

log = logging.getLogger(__name__)
_KEY = r"n\d{8}|/[mg]/\w+"  # This matches the ids of WordNet and Open Images.
_START = re.compile(rf'"?(\d{{1,9}}|{_KEY})"?\s*?([\t,;|]|:\s*| +)(?=.*\S)')
_CELL = re.compile(r"(?<![^\t,;])\S[^\t,; ]*(?=[\t,;])|^\S+(?= )")
_HIERARCHY = re.compile(r"(\S+) (-1|\d{1,9}) (.+)")
_HEADINGS = {"name", "names", "class", "classes", "label", "labels", "category", "class name", "class_name"}
_DESCRIPTION_HEADINGS, _INDEX_HEADINGS = {"description", "descriptions"}, {"index", "id", "idx"}
_MOST_HEADING_LINES = 5
_MOST_JSON_PIECES = 1024


@dataclass(frozen=True)
class Dictionary:
    names: list[str]
    ids: list[str] | None = None
    parents: list[int] | None = None  # A root's parent is -1.
    descriptions: list[str] | None = None  # A class without one has empty text.

    def index_of(self, word: str) -> int:
        """Look up an id or name, then the same in any case. Raises ValueError with the reason."""
        found = self._indices.get(word) or self._indices.get(loose_name(word), [])
        if len(found) > 1:
            raise ValueError(f"{word!r} names classes {found[0]} and {found[1]}; use its id or index")
        if found:
            return found[0]
        if word.isascii() and word.isdigit():
            return int(word)
        hint = suggestion(word, self.names) if len(self.names) <= 100 else ""
        raise ValueError(f"{word!r} is not in the dictionary{hint}")

    def has(self, word: str) -> bool:
        return word in self._indices or loose_name(word) in self._indices

    def has_question(self, title: str) -> bool:
        """Whether some classes are its answers, as `grade=2` is one to `grade`."""
        return bool(self._answers and self.answers_to(title)) and not self.has(title)

    def answers_to(self, title: str) -> list[int]:
        return self._answers.get(loose_name(title), [])

    @functools.cached_property
    def _answers(self) -> dict[str, list[int]]:
        return classes_by_question(self.names, loose_name)

    def ancestors(self, index: int) -> list[int]:
        found = []
        while self.parents and (index := self.parents[index]) >= 0:
            found.append(index)
        return found

    @functools.cached_property
    def _indices(self) -> dict[str, list[int]]:
        indices: dict[str, list[int]] = {}
        for index, name in enumerate(self.names):
            for word in {name, loose_name(name), *([self.ids[index]] if self.ids else [])}:
                indices.setdefault(word, []).append(index)
        return indices


def classes_by_question(names: Iterable[str], key: Callable[[str], str] = str) -> dict[str, list[int]]:
    """Group the classes whose names have the form `question=answer`."""
    found: dict[str, list[int]] = {}
    for index, name in enumerate(names):
        if "=" in name[1:]:
            found.setdefault(key(name.partition("=")[0]), []).append(index)
    return found


def clean_name(name: str) -> str:
    return unicodedata.normalize("NFC", " ".join(unescape_formula(name).split()))


def loose_name(name: str) -> str:
    """The same for `Hot dog`, `hot_dog.` and their full-width forms, and never equal to a real name."""
    name = clean_name(unicodedata.normalize("NFKC", name).replace("_", " ")).casefold()
    return "\0" + (name.rstrip(" .,;:!\N{IDEOGRAPHIC FULL STOP}").strip("\u201c\u201d") or name)


def read_dictionary(path: Path, encoding: str | None = None, offset: int = 0) -> Dictionary:
    """Numbered lines may count from `offset` instead of 0."""
    if re.match(r'\s*(\[\s*"|\{\s*")', next(read_pieces(path, encoding), "")):
        return _from_json(path, encoding, offset)
    lines, whole = [], []
    for number, line in read_lines(path, encoding):
        if line.strip(' \t,;"\xa0') and not line.lstrip().startswith("#"):
            lines.append((number, _CELL.sub(_as_whole_number, line.strip())))
            whole.append((number, line))
        if len(lines) > MAX_CLASSES + _MOST_HEADING_LINES:
            raise UserError(f"{path} has more than {MAX_CLASSES:,} classes; is it the dictionary?")
    if not lines:
        raise UserError(f"{path} names no class; write one a line")
    if described := _described(path, whole, offset):
        return described
    keyed = [_START.match(line) for _, line in lines]
    first = next((place for place, start in enumerate(keyed) if start), len(lines))
    is_numbered = first < len(lines) and keyed[first][1] in ("0", str(offset))  # type: ignore[index]
    if first > _MOST_HEADING_LINES or (not is_numbered and 2 * sum(map(bool, keyed)) <= len(lines)):
        return _plain(path, lines)
    rows = []
    for (number, line), start in zip(lines[first:], keyed[first:], strict=True):
        if start is None:
            raise UserError(f"{path}:{number}: {line[:60]!r} lacks the index and name that other lines have; mend it")
        rows.append((number, start[1], _joined(line[start.end() :], start[2])))
    return _keyed(path, rows, offset)


def _keyed(path: Path, rows: list[tuple[int, str, str]], offset: int) -> Dictionary:
    """A row has its line's number, an index or id, and the rest."""
    if not any(key.isdigit() for _, key, _ in rows):
        return Dictionary([name for _, _, name in rows], ids=[key for _, key, _ in rows])
    return _numbered(path, rows, offset)


def _described(path: Path, lines: list[tuple[int, str]], offset: int) -> Dictionary | None:
    """None unless a heading has `description` and there are names besides. Open Images calls its names that."""
    if not (table := _table(path, lines)):
        return None
    heading, numbers, rows = table
    if not rows:
        raise UserError(f"{path} names no class; write one a line below the heading")
    columns = dict(enumerate(zip(*rows, strict=True)))
    descriptions = columns.pop(next(place for place, title in enumerate(heading) if title in _DESCRIPTION_HEADINGS))
    keys = {place: [_CELL.sub(_as_whole_number, f"{cell},")[:-1] for cell in cells] for place, cells in columns.items()}
    keys = {
        place: cells for place, cells in keys.items() if all(re.fullmatch(rf"-?\d{{1,9}}|{_KEY}", c) for c in cells)
    }
    worded = [place for place, cells in columns.items() if place not in keys and any(cells)]
    titled = [place for place in columns if heading[place].endswith("name") and place not in keys]
    titled = titled or [place for place in worded if heading[place] in _HEADINGS] or worded
    titled = titled or [place for place in columns if heading[place] in ("name", "class name")]  # The names are digits.
    if not titled:
        return None
    if len(titled) > 1 and "name" not in heading:
        raise UserError(f"{path}: cannot tell which column has the class names; head it `name`")
    named = heading.index("name") if len(titled) > 1 else titled[0]
    if "" in (names := columns[named]):
        raise UserError(f"{path}:{numbers[names.index('')]}: the class has no name; give it one, or remove the line")
    if odd := [place for place in worded if heading[place] == "index"]:
        raise UserError(f"{path}: column {odd[0] + 1} has cells that are no index; number every class, or none")
    is_tree = any("parent" in title for title in heading[:named]) and named >= 3
    keys |= {place: list(columns[place]) for place in range(named) if is_tree and place in worded}
    before = [keys[place] for place in sorted(keys) if place < named or heading[place] in _INDEX_HEADINGS]
    if not before:
        return Dictionary(list(names), descriptions=list(descriptions))
    rests = map(" ".join, zip(*before[1:], names, strict=True))
    dictionary = _keyed(path, list(zip(numbers, before[0], rests, strict=True)), offset)
    if before[0][0].isdigit():
        descriptions = tuple(text for _, text in sorted(zip(map(int, before[0]), descriptions, strict=True)))
    return dataclasses.replace(dictionary, descriptions=list(descriptions))


def _table(path: Path, lines: list[tuple[int, str]]) -> tuple[list[str], list[int], list[list[str]]] | None:
    """The heading that has `description`, and the line number and the cells of each row below it."""
    for start, delimiter in itertools.product(range(min(len(lines) - 1, _MOST_HEADING_LINES) or 1), "\t;,|"):
        heading = [loose_name(cell.strip(' "'))[1:] for cell in lines[start][1].split(delimiter)]
        is_class = re.fullmatch(rf"\d+|{_KEY}", heading[0])  # A class may be called `description`.
        if _DESCRIPTION_HEADINGS.intersection(heading) and sum(map(bool, heading)) > 1 and not is_class:
            break
    else:
        return None
    below, numbers, rows = lines[start + 1 :], [], []
    reader = csv.reader((f"{line}\n" for _, line in below), delimiter=delimiter, skipinitialspace=True, strict=True)
    while reader.line_num < len(below):
        numbers.append(below[reader.line_num][0])
        try:
            cells = next(reader)
        except csv.Error:
            raise UserError(f'{path}:{numbers[-1]}: a quote is out of place; put all of a cell between two "') from None
        if heading[-1] in _DESCRIPTION_HEADINGS:  # People do not quote the commas of a sentence.
            cells[len(heading) - 1 :] = [f"{delimiter} ".join(filter(None, cells[len(heading) - 1 :]))]
        if any(cell.strip() for cell in cells[len(heading) :]):
            raise UserError(f"{path}:{numbers[-1]}: more cells than the heading has; put the description in quotes")
        rows.append([clean_name(cell) for cell in (cells + [""] * len(heading))[: len(heading)]])
    return heading, numbers, rows


def _from_json(path: Path, encoding: str | None, offset: int) -> Dictionary:
    """A list of names, or an object from index to name or from name to index."""
    try:
        content = json.loads("".join(itertools.islice(read_pieces(path, encoding), _MOST_JSON_PIECES)))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON ({error}); mend it, or write one name a line") from None
    pairs = list(enumerate(content) if isinstance(content, list) else content.items())
    if all(isinstance(value, int) for _, value in pairs):
        pairs = [(value, key) for key, value in pairs]
    if len(pairs) > MAX_CLASSES or not all(isinstance(name, str) and str(key).isdecimal() for key, name in pairs):
        raise UserError(f"{path} is neither a list of names nor an object of indices and names; write one name a line")
    return _numbered(path, [(1, str(key), clean_name(name)) for key, name in pairs], offset)


def _as_whole_number(cell: re.Match[str]) -> str:
    """A spreadsheet may have turned 12 into 12.0 or 1.2E+01."""
    text = plain_digits(cell[0])
    is_whole = re.fullmatch(r"-?[0-9]{1,9}(\.0+|(\.[0-9]+)?E\+0[0-6])?", text) and float(text).is_integer()
    return str(int(float(text))) if is_whole and (text != cell[0] or not text.isdigit()) else cell[0]


def _joined(cells: str, delimiter: str) -> str:
    """Words may stand in cells of their own, as in the ImageNet dictionary of ML-Images."""
    if delimiter not in ("\t", ",", ";", "|"):
        return clean_name(cells)
    return clean_name(" ".join(next(csv.reader([cells], delimiter=delimiter, skipinitialspace=True))))


def _plain(path: Path, lines: list[tuple[int, str]]) -> Dictionary:
    if 2 * sum(bool(re.search(r"[\t,;] *-?\d+$", line)) for _, line in lines) > len(lines):
        raise UserError(f"{path}:{lines[-1][0]}: the number at the end may be an index or a count; put indices first")
    names = [clean_name(line.rstrip(",;").strip('"')) for _, line in lines]
    if names[0].casefold() in _HEADINGS and len(names) > 1:
        log.warning("%s: taking %r for a heading. If it is a class, number the lines from 0.", path, names.pop(0))
    return Dictionary(names)


def _numbered(path: Path, rows: list[tuple[int, str, str]], offset: int) -> Dictionary:
    by_index: dict[int, str] = {}
    for number, key, name in rows:
        if not key.isdigit() or int(key) in by_index:
            raise UserError(f"{path}:{number}: {key} is not a new index; give each class one line")
        by_index[int(key)] = name
    if min(by_index) == offset:
        by_index = {index - offset: name for index, name in by_index.items()}
    if missing := set(range(len(rows))) - set(by_index):
        raise UserError(
            f"{path} has no class {min(missing)}; number the classes from 0 without gaps, list names only, "
            "or give --label_offset=1 if the labels too count from 1"
        )
    names = [by_index[index] for index in range(len(rows))]
    tree = [found for name in names if (found := _HIERARCHY.fullmatch(name))]
    if len(tree) == len(names) and any(found[2] == "-1" for found in tree):
        parents = [int(found[2]) for found in tree]
        _check_tree(path, parents)
        return Dictionary([found[3] for found in tree], [found[1] for found in tree], parents)
    keyed = [found for name in names if (found := re.fullmatch(f"({_KEY}) (.+)", name))]
    if len(keyed) == len(names) and 2 * len(tree) > len(names):
        raise UserError(f"{path} looks like a hierarchy, but has no root or a bad parent; parents are indices or -1")
    if len(keyed) == len(names):
        return Dictionary([found[2] for found in keyed], [found[1] for found in keyed])
    return Dictionary(names)


def _check_tree(path: Path, parents: list[int]) -> None:
    rooted = {-1}
    for start in range(len(parents)):
        chain: set[int] = set()
        index = start
        while index not in rooted:
            if index in chain or index >= len(parents):
                raise UserError(f"{path}: the parents of class {start} do not lead to a root (-1); mend them")
            chain.add(index)
            index = parents[index]
        rooted |= chain
