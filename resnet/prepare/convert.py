"""Unpacking GZIP and ZLIB records, which can only be read from their start."""

import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path

from resnet.comm.pool import own_cores, start_pool
from resnet.comm.world import World
from resnet.config.data import ConvertSettings
from resnet.errors import UserError
from resnet.files import atomic_writer
from resnet.guard import Outputs
from resnet.prepare.output import disk_errors
from resnet.progress import ProgressBar
from resnet.records import framing, sidecars
from resnet.records.manifest import UNFINISHED_PREFIX
from resnet.records.sources import find_all, shard_names

_PIECE = 1 << 20


def convert(settings: ConvertSettings, world: World | None = None) -> int:
    """Copy all splits, uncompressed, and return the number of records. All ranks call it."""
    world = world or World()
    output = Path(settings.output)
    pairs = world.on_root(lambda: _prepare(Path(settings.data_dir), output, settings.overwrite))
    workers = own_cores(world)

    def own_share() -> int:
        own, records = pairs[world.rank :: world.size], 0
        with disk_errors(output), start_pool(workers) as pool, ProgressBar("Unpacking", "files", len(own)) as progress:
            for count in pool.map(lambda pair: _unpack(*pair), own):
                records += count
                progress.advance()
        return records

    records = sum(world.allgather(world.together(own_share)))
    world.on_root(_marker(output).rmdir)
    return records


def _marker(output: Path) -> Path:
    return output / f"{UNFINISHED_PREFIX}-convert"


def _prepare(data_dir: Path, output: Path, overwrite: bool) -> list[tuple[Path, Path]]:
    root = data_dir if data_dir.is_dir() else data_dir.parent
    if output.resolve() == root.resolve():
        raise UserError(f"--output={output} is the folder of the input; name another")
    pairs: dict[Path, Path] = {}
    for source in find_all(data_dir).values():
        for path in map(source.path, range(len(source.names))):
            name = path.stem if path.suffix.lower() in (".gz", ".z", ".zlib") else path.name
            if pairs.setdefault(output / path.relative_to(root).with_name(name), path) != path:
                raise UserError(f"{path} is there both packed and unpacked; move one away")
    with disk_errors(output):
        folders = {target.parent: path.parent for target, path in pairs.items()}
        copies = {
            folder / path.name: path
            for folder, origin in folders.items()
            for pattern in sidecars.PATTERNS
            for path in origin.glob(pattern)
        }
        may_replace = overwrite or _marker(output).exists()  # An interrupted run may replace what it left.
        for folder in filter(Path.is_dir, folders):
            if any(not may_replace or folder / name not in pairs for name in shard_names(folder)):
                raise UserError(f"{folder} already holds records; name an empty --output")
        for target, path in (pairs | copies).items():
            Outputs("data convert", [target], [path], may_replace).guard()
        _marker(output).mkdir(parents=True, exist_ok=True)
        for folder in folders:
            folder.mkdir(exist_ok=True)
        for target, path in copies.items():
            shutil.copyfile(path, target)
    return [(path, target) for target, path in pairs.items()]


def _unpack(path: Path, target: Path) -> int:
    with atomic_writer(target) as file:
        file.writelines(_within_limit(_pieces(path), path))
    return len(framing.scan(target).lengths)


def _within_limit(pieces: Iterator[bytes], path: Path) -> Iterator[bytes]:
    """Refuse a huge record at its header: a small packed file can claim gigabytes."""
    to_header, pending = 0, b""
    for piece in pieces:
        pending += piece
        while len(pending) >= to_header + framing.HEADER.size:
            header = pending[to_header : to_header + framing.HEADER.size]
            length = framing.HEADER.unpack(header)[0]
            if not framing.is_header(header):
                raise UserError(f"{path} is corrupt: a record's length fails its checksum; copy it again")
            if length > framing.MAX_PAYLOAD:
                raise UserError(f"{path} holds {framing.too_large(length)}; write it again with smaller images")
            to_header += length + framing.OVERHEAD
        passed = min(to_header, len(pending))
        to_header, pending = to_header - passed, pending[passed:]
        yield piece


def _pieces(path: Path) -> Iterator[bytes]:
    is_compressed = framing.is_compressed(framing.first_bytes(path))
    stream = zlib.decompressobj(wbits=47)  # This reads GZIP or ZLIB, as the header says.
    with path.open("rb") as file:
        try:
            while packed := file.read(_PIECE):
                if not is_compressed:
                    yield packed
                while is_compressed and packed:
                    if stream.eof:  # Several compressed files may be joined end to end.
                        stream = zlib.decompressobj(wbits=47)
                    yield stream.decompress(packed, _PIECE)
                    packed = stream.unused_data if stream.eof else stream.unconsumed_tail
            yield stream.flush()
            if is_compressed and not stream.eof:
                raise zlib.error("it is cut short")
        except zlib.error as error:
            raise UserError(f"{path} is damaged before byte offset {file.tell()} ({error}); copy it again") from None
