"""Writing bash in which values stay text."""

import os
import shlex
from collections.abc import Iterable, Mapping
from typing import Any


def quote(value: Any) -> str:
    """Quote on one line: a line of its own could pass for a scheduler's directive, or end a here-document."""
    text = str(value)
    if text.isprintable():
        return shlex.quote(text)
    return (
        "$'" + "".join(chr(b) if 32 <= b < 127 and b not in b"'\\" else f"\\x{b:02x}" for b in os.fsencode(text)) + "'"
    )


def join(words: Iterable[Any]) -> str:
    return " ".join(map(quote, words))


def as_flags(settings: Mapping[str, Any]) -> list[str]:
    return [f"--{name}={as_text(value)}" for name, value in settings.items()]


def as_text(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return "" if value is None else str(value)
