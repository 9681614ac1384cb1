"""Name the checkpoints of a run, find the newest sound one, and decide which to keep."""

import contextlib
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from resnet.checkpoints import file
from resnet.checkpoints.file import Checkpoint, DamagedCheckpoint
from resnet.checkpoints.history import SCORED_SINCE
from resnet.errors import UserError
from resnet.files import PARTIAL_SUFFIX, retry

log = logging.getLogger(__name__)
SCORE = "val_mAP"  # This key of a checkpoint's state ranks it.
BEST = "best.safetensors"  # This is a copy from the best evaluation so far. Nothing resumes from it.
_NAME = re.compile(r"step-[0-9]{8,}\.safetensors")


def path_for(folder: Path, step: int) -> Path:
    return folder / f"step-{step:08d}.safetensors"


def step_of(path: Path) -> int:
    return int(path.stem.removeprefix("step-"))


def oldest_first(folder: str | Path) -> list[Path]:
    try:
        paths = retry(lambda: list(Path(folder).iterdir()), f"list {folder}")
    except (FileNotFoundError, NotADirectoryError):
        return []
    return sorted((path for path in paths if _NAME.fullmatch(path.name)), key=step_of)


def newest(folder: str | Path) -> Path | None:
    paths = oldest_first(folder)
    return paths[-1] if paths else None


def read_newest(folder: str | Path) -> Checkpoint | None:
    """Return the newest sound checkpoint, or None if the folder has no checkpoints at all."""
    paths = oldest_first(folder)
    for path in reversed(paths):
        try:
            return file.read(path)
        except DamagedCheckpoint as error:
            log.warning("WARNING: %s; falling back to the checkpoint before it", error.cause)
    if paths:
        raise UserError(
            f"all {len(paths)} checkpoints in {folder} are damaged; restore one from a backup, "
            "or start afresh in another --model_dir"
        )
    return None


def newest_state(path: Path) -> Mapping[str, Any]:
    """Return the state of a checkpoint, or of a folder's newest sound one. It is empty if there is none."""
    for each in [path] if path.is_file() else reversed(oldest_first(path)):
        with contextlib.suppress(DamagedCheckpoint):
            if file.is_checkpoint(each):
                return file.read_state(each)
    return {}


def clean_up_after_crash(folder: Path, resumed_step: int) -> None:
    """Remove half-written files, and rename the damaged checkpoints that a resume passed over."""
    for name in ("step-*.safetensors", BEST):
        for partial in folder.glob(f".{name}.*{PARTIAL_SUFFIX}"):
            partial.unlink(missing_ok=True)
    paths = oldest_first(folder)
    resumed = path_for(folder, resumed_step)
    for path in paths[paths.index(resumed) + 1 :] if resumed in paths else []:
        path.replace(path.with_name(f"{path.name}.damaged"))


def prune(folder: Path, max_to_keep: int, keep_top_k: int) -> None:
    """Remove our checkpoints that are neither among the newest nor among the best of those whose scores compare."""
    if not max_to_keep:
        return
    ours = [path for path in oldest_first(folder) if file.is_checkpoint(path)]
    scores = {path: score for path in ours if keep_top_k and (score := score_of(path)) is not None}
    ranked: dict[int, list[Path]] = {}
    for path in sorted(scores, key=scores.__getitem__, reverse=True):
        ranked.setdefault(scored_since(path), []).append(path)
    for path in ours[:-max_to_keep]:
        if not any(path in paths[:keep_top_k] for paths in ranked.values()):
            path.unlink(missing_ok=True)


def set_aside_best(folder: Path, since: int) -> None:
    """Keep the best checkpoint under another name if its score does not compare with those from step `since` on."""
    best = folder / BEST
    if best.is_file() and scored_since(best) != since:
        with contextlib.suppress(DamagedCheckpoint):
            kept = best.replace(folder / f"best-{path_for(folder, file.read_state(best)['step']).name}")
            log.info("The best checkpoint by the earlier scores is now %s", kept)


def scored_since(path: Path) -> int:
    try:
        return int(file.read_state(path).get(SCORED_SINCE, 0))
    except DamagedCheckpoint:
        return 0


def score_of(path: Path) -> float | None:
    try:
        return file.read_state(path).get(SCORE)
    except DamagedCheckpoint:
        return None
