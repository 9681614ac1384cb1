"""Find the job scripts and config.sh, and write bash for them in which values stay text."""

import os
import re
import shlex
import subprocess
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from resnet.errors import UserError

_PACKAGE = Path(__file__).parent.parent
ROOT = _PACKAGE / "_site" if (_PACKAGE / "_site").is_dir() else _PACKAGE.parent


def setting_names() -> list[str]:
    return [*re.findall(r"^([A-Z_]+)=", os.fsdecode((ROOT / "config.sh").read_bytes()), re.MULTILINE), "RESNET_CONFIG"]


def site_recipe() -> str | None:
    """Return SITE_RECIPE of config.sh. A relative path starts at the folder of that file."""
    config = Path(os.environ.get("RESNET_CONFIG") or ROOT / "config.sh").absolute()
    if not config.is_file():
        raise UserError(f"there is no {config}; set RESNET_CONFIG to a copy of {ROOT / 'config.sh'}")
    script = 'source "$1" >&2; printf %s "$SITE_RECIPE"'
    done = subprocess.run(["bash", "-c", script, "bash", config], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
    if not (name := os.fsdecode(done.stdout)):
        return None
    return name if os.environ.get("SITE_RECIPE") == name else str(config.parent / name)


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
