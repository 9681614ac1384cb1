"""Which files of a folder are shards, and of which split."""

import collections
import logging
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from resnet.errors import UserError
from resnet.files import retry
from resnet.records import framing
from resnet.records.manifest import FAILURE_NAME, MANIFEST_NAME, UNFINISHED_PREFIX, Manifest, read_manifest

log = logging.getLogger(__name__)

_SHARD_NAME = re.compile(r"(\.(tfrecords?|tfrec|records?)(-\d+)?|\d+-of-\d+)(\.(gz|z|zlib))?$", re.IGNORECASE)
_LEFT_OVER = re.compile(r"(~|\.(bak|old|orig|tmp|temp|part|partial|incomplete\w*))$|\.tfevents\.", re.IGNORECASE)
_ONE_OF = re.compile(r"(.*?)(\d+)-of-(\d+)")
_SPLIT_WORDS = {"train": ("train", "training"), "val": ("val", "validation", "valid", "eval"), "test": ("test",)}
SPLITS = tuple(_SPLIT_WORDS)
FOLD_PREFIX = r"fold-(\d+)\."  # Each fold of a cross-validation has its own shards in train/.


@dataclass(frozen=True)
class Source:
    """Shards of one folder, in the order in which their records are numbered."""

    folder: Path
    names: tuple[str, ...]
    is_whole_folder: bool = True
    which: str = ""  # It tells messages which of the folder's shards these are.

    def path(self, shard: int) -> Path:
        return self.folder / self.names[shard]

    def resolved_folder(self) -> Path:
        return retry(self.folder.resolve, f"read {self.folder}")

    @property
    def folds(self) -> set[int]:
        return {int(found[1]) for name in self.names if (found := re.match(FOLD_PREFIX, name))}

    def split_at(self, fold: int) -> tuple["Source", "Source"]:
        """Return the other folds, and this one."""
        if (manifest := read_manifest(self.folder)) and (faults := self.name_faults(manifest)):
            raise UserError(faults[0])
        if not self.folds:
            raise UserError(f"{self} has no folds; build the records with --folds=K, or drop --fold")
        if fold not in self.folds:
            raise UserError(f"--fold={fold}, but {self} has the folds 0 to {max(self.folds)}; give one of those")
        own = tuple(name for name in self.names if name.startswith(fold_prefix(fold)))
        others = tuple(name for name in self.names if name not in own)
        rest = Source(self.folder, others, False, f"without fold {fold}")
        return rest, Source(self.folder, own, False, f"fold {fold}")

    def name_faults(self, manifest: Manifest) -> list[str]:
        """Describe the shards that are missing, and those that the manifest does not list."""
        listed, present = {shard.name for shard in manifest.shards}, set(self.names)
        cure = f"or delete {MANIFEST_NAME} to use the shards that are there"
        return [
            *(f"{self.folder / name} is missing; copy it again, {cure}" for name in sorted(listed - present)),
            *(f"{self.folder / name} was not built here; move it away, {cure}" for name in sorted(present - listed)),
        ]

    def __str__(self) -> str:
        if self.which:
            return f"{self.folder} ({self.which})"
        if self.is_whole_folder:
            return str(self.folder)
        return str(self.path(0) if len(self.names) == 1 else self.folder / f"{os.path.commonprefix(self.names)}*")  # noqa: RUF071


def fold_prefix(fold: int | None) -> str:
    return "" if fold is None else f"fold-{fold}."


def split_named_by(source: Source) -> str | None:
    """Name the split of a folder such as records/test, or of a file such as val.tfrecords, that was given by itself."""
    name = source.folder.absolute().name if source.is_whole_folder else source.names[0]
    return _split_in(name)


def find_splits(data_dir: str | Path) -> tuple[Source, Source | None]:
    """Return the records to train on, and those to validate on if there are any."""
    splits = find_all(data_dir)
    if "train" not in splits:
        return splits.get("val") or splits["test"], None
    return splits["train"], splits.get("val")


def find_all(data_dir: str | Path) -> dict[str, Source]:
    """Return what there is of "train", "val" and "test"."""
    root = Path(data_dir)
    try:
        if retry(root.is_file, f"read {root}"):
            _refuse_failed(root.parent)
            return {"train": Source(root.parent, (root.name,), is_whole_folder=False)}
        splits, beside = retry(lambda: (_in_subfolders(root), _shards_in(root)), f"read {root}")
    except FileNotFoundError:
        raise UserError(f"{root} does not exist; give the folder that holds the records") from None
    except OSError as error:
        raise UserError(f"cannot read {error.filename or root}: {error.strerror}") from None
    if "train" in splits and beside:
        log.warning("%s: using %s, not the %d shards beside it", root, splits["train"], len(beside))
    elif beside:
        splits = {**_by_name(root, beside), **splits}
    if not splits:
        raise _no_shards(root)
    return splits


def natural_order(names: Iterable[str]) -> list[str]:
    """Sort so that 2.tfrecords comes before 10.tfrecords."""

    def key(name: str) -> tuple[list[int | str], str]:
        return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"([0-9]+)", name))], name

    return sorted(names, key=key)


def _in_subfolders(root: Path) -> dict[str, Source]:
    splits = {}
    for split, words in _SPLIT_WORDS.items():
        folder = next((root / word for word in words if (root / word).is_dir()), None)
        if folder is None:
            continue
        if names := _shards_in(folder):
            splits[split] = Source(folder, names)
        elif split == "train":
            raise _no_shards(folder)
        elif split == "val":
            log.warning("%s holds no TFRecord files, so nothing in it is evaluated", folder)
    return splits


def _refuse_failed(folder: Path) -> None:
    if failure := next(folder.glob(f"{UNFINISHED_PREFIX}*/{FAILURE_NAME}"), None):
        raise UserError(f"the build of {folder} failed: {failure.read_text('utf-8', errors='replace')}")


def _shards_in(folder: Path) -> tuple[str, ...]:
    _refuse_failed(folder)
    if any(folder.glob(f"{UNFINISHED_PREFIX}*")):
        raise UserError(f"{folder} is not finished; run the same `resnet data` command again to complete it")
    return shard_names(folder)


def shard_names(folder: Path) -> tuple[str, ...]:
    """Files are opened only where their names do not tell: there may be ten thousand."""
    shards = []
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith(".") or _LEFT_OVER.search(entry.name) or entry.is_dir():
                continue
            if _SHARD_NAME.search(entry.name) or (entry.is_file() and _holds_records(Path(entry.path))):
                shards.append(entry.name)
    return tuple(natural_order(shards))


def _holds_records(path: Path) -> bool:
    try:
        start = framing.first_bytes(path)
    except PermissionError:
        log.warning("%s is not readable; taking it for something other than a shard", path)
        return False
    return framing.is_header(start) or framing.is_compressed(start)


def gaps(folder: Path, names: Iterable[str]) -> list[str]:
    """Series such as train-00000-of-01024 that are not complete."""
    series = collections.Counter((found[1], int(found[3])) for name in names if (found := _ONE_OF.match(name)))
    return [
        f"{folder}: only {present} of the {total} shards {prefix}* are there"
        for (prefix, total), present in series.items()
        if present < total
    ]


def _by_name(folder: Path, names: tuple[str, ...]) -> dict[str, Source]:
    groups = collections.defaultdict(list)
    for name in names:
        groups[_split_in(name) or "train"].append(name)
    return {split: Source(folder, tuple(group), len(groups) == 1) for split, group in groups.items()}


def _split_in(name: str) -> str | None:
    words = re.findall("[a-z]+", name.lower())
    named = [split for word in words for split, known in _SPLIT_WORDS.items() if word in known]
    return named[-1] if named else None


def _no_shards(folder: Path) -> UserError:
    deeper = (path for pattern in ("*/*", "*/*/*") for path in folder.glob(pattern) if _SHARD_NAME.search(path.name))
    if nearby := next(deeper, None):
        return UserError(f"{folder} holds no TFRecord files; did you mean {nearby.parent}?")
    return UserError(f"{folder} holds no TFRecord files; `resnet data build` makes them from images")
