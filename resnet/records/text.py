"""Text files as people save them, and tables that a spreadsheet opens safely."""

import codecs
import contextlib
import csv
import functools
import io
import logging
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TextIO

from resnet.errors import UserError
from resnet.files import atomic_writer

log = logging.getLogger(__name__)
MAX_LINE = 4 << 20
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or ZIP archive; save it as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "an Excel workbook; save it as CSV",
    b"\x1f\x8b": "compressed; unpack it with gunzip",
}
_UNDECODED = re.compile("[\udc80-\udcff]")
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f"))


@contextlib.contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[TextIO]:
    try:
        if path.exists() and not path.is_file():
            raise UserError(f"{path} is not a regular file, and must be read more than once; save it as one")
        with path.open("rb") as file:
            detected = _detect_encoding(path, file.read(4096))
        with path.open(encoding=detected or encoding or "utf-8", errors="surrogateescape") as text:
            yield text
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError as error:
        raise UserError(f"{path} is cut or in another encoding ({error}); save it as UTF-8") from None


def read_lines(path: Path, encoding: str | None = None) -> Iterator[tuple[int, str]]:
    """Stream (number from 1, line without its end)."""
    with open_text(path, encoding) as text:
        for number, line in enumerate(iter(lambda: text.readline(MAX_LINE), ""), 1):
            if len(line) == MAX_LINE:
                raise UserError(f"{path}:{number}: a line of over {MAX_LINE:,} characters; is this the right file?")
            if line.startswith("```"):  # the fence of a pasted block
                line = ""
            yield number, (line if line.isascii() else repaired(line, path)).rstrip("\n\x1a")


def repaired(text: str, path: Path) -> str:
    """Read bytes that were not UTF-8 as Windows-1252, and drop the marks that pasting leaves behind."""
    if _UNDECODED.search(text):
        _warn_of_legacy_encoding(path)
        text = _UNDECODED.sub(lambda byte: bytes([ord(byte[0]) & 0xFF]).decode("cp1252", "replace"), text)
    return text.translate(_INVISIBLE)


@functools.cache
def _warn_of_legacy_encoding(path: Path) -> None:
    log.warning("%s is not UTF-8: reading it as Windows-1252. If that is wrong, give --encoding.", path)


def _detect_encoding(path: Path, start: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    for mark, what in _NOT_TEXT.items():
        if start.startswith(mark):
            raise UserError(f"{path} is {what}")
    if b"\0" not in start:
        return None
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if max(even, odd) > max(len(start) / 8, 10 * min(even, odd)):
        return "utf-16-be" if even > odd else "utf-16-le"
    raise UserError(f"{path} is not a text file; is it the right one?")


def plain_digits(text: str) -> str:
    """Turn full-width digits and the typographic minus into those of ASCII."""
    return text if text.isascii() else unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-")


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write CSV in which no cell is taken for a formula."""
    with atomic_writer(path) as file:
        text = io.TextIOWrapper(file, "utf-8", errors="backslashreplace", newline="")
        writer = csv.writer(text)
        writer.writerow(header)
        writer.writerows([inert(cell) for cell in row] for row in rows)
        text.detach()


def inert(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


def printable(text: str) -> str:
    """Keep control characters in users' text away from the terminal."""
    return text if text.isprintable() else repr(text)[1:-1]
