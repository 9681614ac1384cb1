"""Text files as people save them, and tables that a spreadsheet opens safely."""

import csv
import functools
import io
import itertools
import logging
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, TextIO

from resnet import charsets
from resnet.config.secrets import without_url_secrets
from resnet.errors import UserError
from resnet.files import atomic_writer

log = logging.getLogger(__name__)
MAX_LINE = 4 << 20
_START_BYTES = 4096
_PIECE = 1 << 16
_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or ZIP archive; save it as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "an Excel workbook; save it as CSV",
    b"\x1f\x8b": "compressed; unpack it with gunzip",
}
_INVISIBLE = re.compile("[\ufeff\u200b\u200e\u200f]")  # Pasting leaves these marks behind.
# Spreadsheets skip spaces and accept full-width signs. Text that looks escaped is escaped again, to be reversible.
_FORMULA = re.compile(r"'*(?:[\t\r\n]|\s*[-=+@\uff0b\uff0d\uff1d\uff20])")


def read_pieces(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Stream a file's text in pieces of bounded size, with every line end as a newline."""
    try:
        if path.exists() and not path.is_file():
            raise UserError(f"{path} is not a regular file, and must be read more than once; save it as one")
        with path.open("rb") as file:
            yield from decode_pieces(file, path, encoding)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None


def read_lines(path: Path, encoding: str | None = None) -> Iterator[tuple[int, str]]:
    """Stream (number from 1, line without its end)."""
    number, unfinished = 0, ""
    for piece in read_pieces(path, encoding):
        lines = (unfinished + piece).split("\n")
        if len(lines[0]) >= MAX_LINE:
            raise UserError(f"{path}:{number + 1}: a line of over {MAX_LINE:,} characters; is this the right file?")
        unfinished = lines.pop()
        yield from enumerate(map(_tidied, lines), number + 1)
        number += len(lines)
    if unfinished:
        yield number + 1, _tidied(unfinished)


def _tidied(line: str) -> str:
    """Drop the fence of a pasted block, and the Ctrl-Z that ends a file from DOS."""
    return "" if line.startswith("```") else line.rstrip("\x1a")


def decode_pieces(file: BinaryIO, path: Path, encoding: str | None = None) -> Iterator[str]:
    """Stream an open file's text. A byte-order mark outranks `encoding`, since that flag serves several files."""
    start = _start(file)
    if (match := charsets.decode(start)) and match.bom:
        encoding = match.encoding
    _refuse_binary(start, path, encoding)
    # Latin-1 hands the bytes through unchanged, but for their line ends.
    with io.TextIOWrapper(file, encoding or "latin-1") as text:
        try:
            while piece := text.read(_PIECE):
                if not (encoding or piece.isascii()):
                    while not piece[-1].isascii() and len(piece) < 2 * _PIECE and (more := text.read(1)):
                        piece += more  # A piece must not end inside a character.
                    piece = _decoded(piece.encode("latin-1"), path)
                yield piece if piece.isascii() else _INVISIBLE.sub("", piece)
        except UnicodeError:
            raise UserError(f"{path} is cut, or is not in {encoding}; save it as UTF-8, or check --encoding") from None


def _start(file: BinaryIO) -> bytes:
    """The first bytes, cut after ASCII so that no character of any encoding is split."""
    start = file.read(_START_BYTES)
    file.seek(0)
    return start[: next((end for end in range(_START_BYTES, 0, -4) if start[end - 2 : end].isascii()), 4)]


def _refuse_binary(start: bytes, path: Path, encoding: str | None) -> None:
    for signature, what in _NOT_TEXT.items():
        if start.startswith(signature):
            raise UserError(f"{path} is {what}")
    if "\0" in start.decode(encoding or "latin-1", "replace"):
        raise UserError(
            f"{path} is not a text file, or is cut; if it is UTF-16 without a byte-order mark, save it as UTF-8, "
            "or give --encoding=utf-16-le or utf-16-be"
        )


def _decoded(data: bytes, path: Path) -> str:
    if not (match := charsets.decode(data)):
        raise UserError(
            f"{path} mixes encodings, or is in neither UTF-8 nor Windows-1252; save all of it as UTF-8, "
            "or name its one encoding with --encoding"
        )
    if match.encoding == charsets.WINDOWS:
        _warn_of_legacy_encoding(path)
    return str(match)


@functools.cache
def _warn_of_legacy_encoding(path: Path) -> None:
    log.warning("%s is not UTF-8: reading it as Windows-1252. If that is wrong, give --encoding.", path)


def plain_digits(text: str) -> str:
    """Turn full-width digits and the typographic minus into those of ASCII."""
    return text if text.isascii() else unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-")


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with atomic_writer(path) as file:
        text = io.TextIOWrapper(file, "utf-8", errors="backslashreplace", newline="")
        write_rows(text, itertools.chain([header], rows))
        text.detach()


def write_rows(file: TextIO, rows: Iterable[Sequence[object]]) -> None:
    """The one writer of CSV. No cell is taken for a formula, or shows a URL's secret."""
    csv.writer(file).writerows(map(_as_cell, row) for row in rows)


def _as_cell(value: object) -> object:
    if not isinstance(value, str | os.PathLike):
        return value
    text = without_url_secrets(str(value))
    return f"'{text}" if _FORMULA.match(text) else text


def unescape_formula(cell: str) -> str:
    """The text that `write_rows` was given."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def printable(text: str) -> str:
    """Keep control characters in users' text away from the terminal."""
    return text if text.isprintable() else repr(text)[1:-1]
