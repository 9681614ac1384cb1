"""Flags that mean the same in several commands."""

import codecs
import os
from typing import Any

from resnet.config.declare import OnResume, setting
from resnet.errors import UserError


def overwrite_setting() -> Any:
    return setting(
        False, "Also replace files that this command did not write, or that were edited. Its inputs are never replaced."
    )


def _parse_checkpoint(value: Any) -> str:
    text = str(value).strip().lower()
    if text not in ("best", "last") and not (text.isascii() and text.isdecimal() and len(text) < 20):
        raise ValueError("use best, last, or the number of a step")
    return text


def checkpoint_setting(folder_flag: str) -> Any:
    meaning = f"Which checkpoint in {folder_flag}: best, by validation mAP; last, the default; or a step's number."
    return setting(None, meaning, parse=_parse_checkpoint, on_resume=OnResume.IGNORE)


def plugins_setting() -> Any:
    return setting(
        "",
        "Python files or modules that register your own parts, split by commas.",
        parse=parse_names,
        on_resume=OnResume.IGNORE,  # Every job has its own copy of the files.
    )


def parse_names(value: Any) -> str:
    """Accept text with commas, or a list as in a recipe."""
    entries = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(entry, str | os.PathLike) for entry in entries):
        raise ValueError("use names split by commas, or a list of them")
    names = [name.strip() for entry in entries for name in str(entry).split(",") if name.strip()]
    if len(set(names)) < len(names):
        raise ValueError("name each only once")
    return ",".join(names)


def encoding_setting(of_what: str) -> Any:
    return setting(None, f"Encoding of {of_what}. Default: UTF-8, UTF-16 or else Windows-1252.", parse=_parse_encoding)


def _parse_encoding(name: Any) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError("use an encoding that Python knows, such as utf-8, cp1251 or gbk") from None
    return codecs.lookup(name).name


def max_rejects_setting(failures: str = "images cannot be read") -> Any:
    """A command that goes on past unusable images fails above a share of them, and keeps the rest."""
    return setting(0.05, f"Fail if a larger share of the {failures}.", at_least=0, at_most=1)


def over_limit(failed: int, total: int, limit: float) -> str | None:
    """Return the end of an error's message, if too many have failed."""
    if not total or failed / total <= limit:
        return None
    return f"that is {failed / total:.1%}, over --max_rejects={limit:g}: mend the input, or raise the limit"


def check_readable(unreadable: int, readable: int, limit: float) -> None:
    """Call it once the results are written."""
    total = unreadable + readable
    if excess := over_limit(unreadable, total, limit):
        raise UserError(f"{unreadable} of {total} images cannot be read, so the results are of the rest; {excess}")
