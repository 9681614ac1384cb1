"""Finding the file that a list means."""

import contextlib
import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

IMAGE_SUFFIX = r"\.(?i:jpe?g|jpe|jfif|mpo|a?png|gif|bmp|webp|tiff?|p[bgpn]m|jp2|avif|heic)"
_IMAGE_NAME = re.compile(IMAGE_SUFFIX + "$")
_LEFT_OUT_SUFFIXES = (".jpg", ".jpeg", ".png", ".JPEG", ".JPG", ".PNG", ".tif", ".tiff", ".bmp", ".webp", ".gif")


def is_image_name(name: str) -> bool:
    return _IMAGE_NAME.search(name) is not None


def normalized(name: str) -> str:
    """One spelling of a path, however the list was saved."""
    name = name.strip().replace("\\", "/").removeprefix("./")
    return name if name.isascii() else unicodedata.normalize("NFC", name)


def find_image(root: str | Path, name: str) -> str | None:
    """Tables often leave the suffix out, and file systems spell accents in several ways."""
    for spelling in _spellings(name):
        path = os.path.join(root, spelling)  # noqa: PTH118 (runs for every image)
        for suffix in ("",) if is_image_name(name) else ("", *_LEFT_OUT_SUFFIXES):
            if os.path.isfile(path + suffix):  # noqa: PTH113
                return path + suffix
    return None


def _spellings(name: str) -> Iterator[str]:
    yield name
    if not name.isascii():
        yield unicodedata.normalize("NFD", name)
        yield name.replace("\N{NO-BREAK SPACE}", " ")
        with contextlib.suppress(UnicodeError):
            yield os.fsdecode(name.encode("cp1252"))
