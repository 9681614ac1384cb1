"""Finding the file that a list means, and reading it."""

import functools
import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from resnet import charsets
from resnet.images import channels
from resnet.images.faults import BadImage

IMAGE_SUFFIX = r"\.(?i:jpe?g|jpe|jfif|mpo|a?png|gif|bmp|webp|tiff?|p[bgpn]m|jp2|avif|hei[cf]|hif)"
_IMAGE_NAME = re.compile(IMAGE_SUFFIX + "$")
_LEFT_OUT_SUFFIXES = (
    *(".jpg", ".jpeg", ".png", ".JPEG", ".JPG", ".PNG", ".tif", ".tiff", ".bmp", ".webp", ".gif"),
    *(".TIF", ".jp2", ".heic", ".HEIC"),
)
MAX_FILE_BYTES = 1 << 30


def is_image_name(name: str) -> bool:
    return _IMAGE_NAME.search(name) is not None


def normalized(name: str) -> str:
    """One spelling of a path, however the list was saved."""
    name = name.strip().replace("\\", "/").removeprefix("./")
    return name if name.isascii() else unicodedata.normalize("NFC", name)


def find_image(root: str | Path, name: str) -> str | None:
    """Tables often leave the suffix out, and file systems spell accents in several ways."""
    for spelling in _spellings(root, name):
        path = os.path.join(root, spelling)  # noqa: PTH118 (runs for every image)
        for suffix in ("",) if is_image_name(name) else ("", *_LEFT_OUT_SUFFIXES):
            if os.path.isfile(path + suffix) or _has_channels(path + suffix):  # noqa: PTH113
                return path + suffix
    return None


def _has_channels(path: str) -> bool:
    return "}" in path and all(map(os.path.isfile, channels.files_of(path)))


def files_of(path: str | Path) -> list[str]:
    """The picture's file, or those of its channels."""
    return channels.files_of(str(path)) if _has_channels(str(path)) else [str(path)]


def read_file(path: str | Path) -> bytes:
    if len(files := files_of(path)) > 1:
        return channels.stacked(list(map(read_file, files)))
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            if os.fstat(file.fileno()).st_size > MAX_FILE_BYTES:
                raise BadImage(f"the file is larger than the limit of {MAX_FILE_BYTES >> 30} GiB")
            return file.read()
    except (OSError, ValueError) as error:  # A path with a NUL gives ValueError.
        raise BadImage(getattr(error, "strerror", None) or str(error)) from None


def _spellings(root: str | Path, name: str) -> Iterator[str]:
    yield name
    if not name.isascii():
        yield unicodedata.normalize("NFD", name)
        yield name.replace("\N{NO-BREAK SPACE}", " ")
        yield _as_on_disk(root, name)


def _as_on_disk(root: str | Path, name: str) -> str:
    """An archive from Windows unpacks to names that are not UTF-8. They are read as the list's text is."""
    path = Path()
    for part in Path(name).parts:
        folder = Path(root, path)
        try:
            names = {} if part.isascii() else _legacy_names(folder.absolute(), folder.stat().st_mtime_ns)
        except (OSError, ValueError):
            return name
        path /= names.get(part, part)
    return str(path)


@functools.lru_cache(maxsize=4096)
def _legacy_names(folder: Path, modified: int) -> dict[str, str]:
    """Map text to the name on disk, without and with its suffix. `modified` keeps the cache fresh."""
    with os.scandir(folder) as entries:
        odd = [entry.name for entry in entries if not entry.name.isprintable()]
    forms = (form for name in odd for form in (Path(name).stem, name))
    return {str(match): form for form in forms if (match := charsets.decode(os.fsencode(form)))}
