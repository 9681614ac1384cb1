"""Compile a step's programs once: rank 0 hands them to the other ranks, and keeps them for the next start."""

import contextlib
import hmac
import io
import logging
import secrets
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path

from resnet.comm import xla_settings
from resnet.comm.world import World
from resnet.files import atomic_writer

log = logging.getLogger(__name__)
FOLDER = "compiled"


class CompileCache:
    """The run's folder has one archive of XLA's files. It is never needed, so storage that fails is passed over.

    It holds machine code, and a run's folder may come from a stranger. So its name is its signature by `key`, which
    only this user knows and which changes with the device and the libraries.
    """

    def __init__(self, model_dir: Path, key: str, world: World) -> None:
        """Every rank must call this. Without a `key`, no archive is trusted."""
        self._folder, self._key, self._world = model_dir / FOLDER, (key or secrets.token_hex()).encode(), world
        self._scratch = xla_settings.scratch_folder()
        self._is_like_root = world.broadcast(key) == key
        self._names: set[str] = set()  # Only the step's files are worth keeping.
        if world.is_root:
            with contextlib.suppress(OSError):
                for path in self._folder.glob("*.zip"):
                    if self._name_of(archive := path.read_bytes()) == path.name:
                        self._unpack(archive)
                        log.info("Taking the compiled step from %s", self._folder)

    @contextlib.contextmanager
    def compiling_once(self, dry_run: Callable[[], None]) -> Iterator[None]:
        """All ranks take the first step of a new shape within this. `dry_run` compiles it without the others."""
        self._make_scratch()
        world, before, known = self._world, self._listing(), set(self._names)
        if world.size > 1:
            world.together(lambda: dry_run() if world.is_root else None)
            archive = world.broadcast(self._pack(self._names | self._listing() - before) if world.is_root else b"")
            if self._is_like_root and not world.is_root:
                self._unpack(archive)
        yield
        self._names |= self._listing() - before
        if world.is_root and self._names != known:
            with contextlib.suppress(OSError):
                self._save(self._pack(self._names))

    def _make_scratch(self) -> None:
        """This is repeated for each use, since a node may clean its temporary folder under a long job."""
        if self._scratch:
            with contextlib.suppress(OSError):
                self._scratch.mkdir(mode=0o700, exist_ok=True)

    def _listing(self) -> set[str]:
        return {path.name for path in self._scratch.glob("*") if path.is_file()} if self._scratch else set()

    def _name_of(self, archive: bytes) -> str:
        return f"{hmac.new(self._key, archive, 'sha256').hexdigest()}.zip"

    def _pack(self, names: set[str]) -> bytes:
        with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for name in sorted(names):
                with contextlib.suppress(OSError):
                    archive.write(f"{self._scratch}/{name}", name)
        return buffer.getvalue()

    def _unpack(self, content: bytes) -> None:
        self._make_scratch()
        if self._scratch:
            with zipfile.ZipFile(io.BytesIO(content)) as archive, contextlib.suppress(OSError):
                for name in archive.namelist():
                    with atomic_writer(self._scratch / Path(name).name) as file:  # XLA would stop at half a file.
                        file.write(archive.read(name))
                    self._names.add(name)

    def _save(self, archive: bytes) -> None:
        self._folder.mkdir(exist_ok=True)
        for old in self._folder.glob("*.zip"):
            old.unlink()
        with atomic_writer(self._folder / self._name_of(archive)) as file:
            file.write(archive)
