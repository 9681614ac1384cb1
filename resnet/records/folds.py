"""The folds of a cross-validation. Each has shards of its own in train/, which their names tell apart."""

import dataclasses
import re

from resnet.errors import UserError
from resnet.records.index import name_faults
from resnet.records.manifest import read_manifest
from resnet.records.sources import Source

PREFIX = r"fold-(\d+)\."


def prefix_of(fold: int | None) -> str:
    return "" if fold is None else f"fold-{fold}."


def numbers_in(source: Source) -> set[int]:
    return {int(found[1]) for name in source.names if (found := re.match(PREFIX, name))}


def split_at(source: Source, fold: int) -> tuple[Source, Source]:
    """The other folds, and this one."""
    if (manifest := read_manifest(source.folder)) and (faults := name_faults(source, manifest)):
        raise UserError(faults[0])
    if not (folds := numbers_in(source)):
        raise UserError(f"{source} has no folds; build the records with --folds=K, or drop --fold")
    if fold not in folds:
        raise UserError(f"--fold={fold}, but {source} has the folds 0 to {max(folds)}; give one of those")
    own = tuple(name for name in source.names if name.startswith(prefix_of(fold)))
    others = tuple(name for name in source.names if name not in own)
    part = dataclasses.replace(source, is_whole_folder=False)
    return (
        dataclasses.replace(part, names=others, which=f"without fold {fold}"),
        dataclasses.replace(part, names=own, which=f"fold {fold}"),
    )
