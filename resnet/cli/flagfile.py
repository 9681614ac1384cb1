"""`--flagfile`, in absl's format. absl's own reader has no limits, and reads in the locale's encoding."""

import logging
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from resnet import charsets
from resnet.errors import UserError
from resnet.files import as_system_text, read_at_most

log = logging.getLogger(__name__)
MAX_BYTES = 1 << 20  # of all the files of a command together
MAX_FILES = 100
_DIRECTIVE = re.compile(r"--?flagfile(?:=(.*))?", re.DOTALL)


def expand(argv: Iterable[str]) -> list[str]:
    """Put each file's lines in the place of its flag."""
    return list(_Expander().words(iter(argv), ()))


class _Expander:
    def __init__(self) -> None:
        self._bytes = self._files = 0

    def words(self, words: Iterator[str], including: tuple[str, ...]) -> Iterator[str]:
        for word in words:
            if not (directive := _DIRECTIVE.fullmatch(word)):
                yield word
                if word == "--":
                    yield from words
                continue
            name = next(words, None) if directive[1] is None else directive[1].strip()
            if name is None:
                raise UserError("--flagfile needs a file; write --flagfile=FILE")
            if name in including:
                log.warning("WARNING: --flagfile=%s includes itself, and is read only once", name)
            elif name:
                yield from self.words(self._lines(name), (*including, name))

    def _lines(self, name: str) -> Iterator[str]:
        try:
            content = read_at_most(Path(os.path.expanduser(name)), MAX_BYTES)  # noqa: PTH111 (keeps an unknown ~user)
        except OSError as error:
            raise UserError(f"cannot read --flagfile={name}: {error.strerror}; is it the right file?") from None
        self._bytes, self._files = self._bytes + len(content), self._files + 1
        if self._bytes > MAX_BYTES or self._files > MAX_FILES:
            raise UserError(f"--flagfile={name} makes over {MAX_FILES} files or 1 MiB of flags; include fewer")
        match = charsets.decode(content)
        if not match or "\0" in (text := str(match)):
            raise UserError(f"--flagfile={name} is not a text file in a known encoding; save it as UTF-8")
        lines = (line.strip() for line in re.split(r"[\r\n]", as_system_text(text)))
        return (line for line in lines if line and not line.startswith(("#", "//")))
