"""ZIP and tar archives, WebDataset's shards among them. They are unpacked, and then read as any folder is."""

import hashlib
import re
import shutil
import tarfile
import zipfile
import zlib
from pathlib import Path

from resnet.errors import UserError
from resnet.prepare.importers.readers.folders import subfolders

_ARCHIVE = re.compile(r".*\.(zip|tar|tgz|tar\.(gz|bz2|xz))", re.IGNORECASE)


def unpacked(path: Path, scratch: Path) -> Path:
    """The path itself, unless it is an archive or a folder of nothing but archives."""
    is_shards = path.is_dir() and next(path.glob("*.tar*"), None) and not subfolders(path)
    archives = [file for file in (sorted(path.iterdir()) if is_shards else [path]) if _ARCHIVE.fullmatch(file.name)]
    if not archives or archives[0].is_dir() or (is_shards and any(path.glob("*.[jp][pn]*g"))):
        return path
    folder = scratch / hashlib.sha256(bytes(path.absolute())).hexdigest()[:8] / path.name
    for archive in archives if not folder.exists() else ():
        try:
            _unpack(archive, folder / archive.name.partition(".tar")[0] if is_shards else folder, scratch)
        except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
            raise UserError(f"{archive} cannot be unpacked ({error}); copy it again, or unpack it yourself") from None
    inner = [each for each in folder.iterdir() if each.name != "__MACOSX"]
    return inner[0] if len(inner) == 1 and inner[0].is_dir() else folder


def _unpack(archive: Path, folder: Path, scratch: Path) -> None:
    def check(members: list[tuple[str, int]]) -> None:
        if len(dict(members)) < len(members):
            raise UserError(f"{archive} has several files of one name; give each picture a name of its own")
        if (size := sum(size for _, size in members)) > shutil.disk_usage(scratch).free:
            raise UserError(f"{archive} unpacks to {size >> 20:,} MB, more than is free in --output; choose another")

    folder.mkdir(parents=True)
    if archive.suffix.lower() == ".zip":
        with zipfile.ZipFile(archive) as zipped:
            check([(each.filename, each.file_size) for each in zipped.infolist()])
            zipped.extractall(folder)
    else:
        with tarfile.open(archive) as tarred:
            check([(each.name, each.size) for each in tarred if each.isfile()])
            tarred.extractall(folder, filter="data")
