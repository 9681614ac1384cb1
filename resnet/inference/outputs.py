"""Where results go, and keeping users' text harmless on the way."""

import contextlib
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from resnet.errors import UserError
from resnet.files import atomic_writer, check_writable

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")
_STANDARD_OUTPUT = (None, "-", "/dev/stdout")


@contextlib.contextmanager
def open_output(path: str | Path | None) -> Iterator[BinaryIO]:
    """Standard output for None or "-". A file appears whole or not at all."""
    if path in _STANDARD_OUTPUT:
        with writing("standard output"):
            yield sys.stdout.buffer
            sys.stdout.buffer.flush()
        return
    target = Path(str(path))
    with writing(target):
        if is_stream(target):
            with target.open("wb") as file:
                yield file
        else:
            target.parent.mkdir(parents=True, exist_ok=True)
            with atomic_writer(target.resolve()) as file:
                yield file


def is_stream(path: str | Path | None) -> bool:
    """Standard output, a pipe or a device, which must not be replaced."""
    name = str(path)
    return path in _STANDARD_OUTPUT or (os.path.exists(name) and not os.path.isfile(name))  # noqa: PTH110, PTH113


@contextlib.contextmanager
def writing(path: Path | str, cure: str = "choose another --output") -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise UserError(f"cannot write {path} ({error.strerror}); {cure}") from None


def check_output_folder(folder: Path) -> None:
    with writing(folder):
        check_writable(folder)


def refuse_overwriting(output: str | Path | None, inputs: Iterable[str | Path | None]) -> None:
    if not output or not os.path.isfile(output):  # noqa: PTH113 (false, not an error, for any odd path)
        return
    for source in inputs:
        if source and os.path.isfile(source) and Path(output).samefile(source):  # noqa: PTH113
            raise UserError(f"{output} is also an input; choose another file for the results")


def default_place(model_dir: str, name: str) -> Path:
    """In the model's folder if that can be written, else in the current one."""
    folder = Path(model_dir).expanduser()
    with contextlib.suppress(OSError):
        if model_dir and folder.is_dir():
            check_writable(folder)
            return folder / name
    return Path(name)


def encode(text: str) -> bytes:
    """UTF-8; a file name that is not UTF-8 keeps its own bytes."""
    return text.encode(errors="surrogateescape")


def one_line(text: str) -> str:
    """Spell out tabs, line ends and terminal controls."""
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """A table for a terminal: the first column to the left, and the others to the right."""
    rows = [list(map(one_line, row)) for row in rows]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("  ".join([title.ljust(first), *map(str.rjust, cells, widths)]) for title, *cells in rows)
