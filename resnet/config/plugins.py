"""The --plugins flag of every command that may need a user's parts."""

import os
from typing import Any

from resnet.config.declare import OnResume, setting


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
