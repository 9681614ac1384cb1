"""Find the checkpoint that --checkpoint stands for."""

import contextlib
import logging
from pathlib import Path

from resnet.checkpoints import file, folder
from resnet.checkpoints.file import DamagedCheckpoint
from resnet.checkpoints.history import METRICS_FILE, read_history
from resnet.errors import UserError

log = logging.getLogger(__name__)
_STEPS_LISTED = 10


def choose(model_dir: str, which: str | None) -> str:
    """Return the path of the weights. For the last, that is the folder, whose reader passes over damaged files."""
    if which in (None, "last"):
        return model_dir
    run = Path(model_dir).expanduser()
    steps = {folder.step_of(path): path for path in folder.oldest_first(run)}
    scores = {step: score for step, path in steps.items() if (score := folder.score_of(path)) is not None}
    if (run / folder.BEST).is_file():
        with contextlib.suppress(DamagedCheckpoint):
            state = file.read_state(run / folder.BEST)
            if scores.get(state["step"], -1) < state[folder.SCORE]:
                steps[state["step"]], scores[state["step"]] = run / folder.BEST, state[folder.SCORE]
    if not steps:
        raise UserError(f"--checkpoint={which} chooses among a run's checkpoints, but {model_dir} is no folder of them")
    step = _best(run, steps, scores) if which == "best" else int(str(which))
    if step not in steps:
        near = sorted(sorted(steps, key=lambda other: abs(other - step))[:_STEPS_LISTED])
        raise UserError(f"{model_dir} has no checkpoint of step {step}; it has steps {', '.join(map(str, near))}")
    return str(steps[step])


def _best(run: Path, steps: dict[int, Path], scores: dict[int, float]) -> int:
    # A checkpoint that was saved just before its evaluation has its score only in the metrics.
    history = read_history(run / METRICS_FILE)
    since = max([history.scored_since, *(folder.scored_since(steps[step]) for step in sorted(scores)[-1:])])
    logged = {step: score for step, score in history.comparable_scores().items() if step >= since}
    scores = {step: score for step, score in (logged | scores).items() if step in steps and step >= since}
    if not scores:
        raise UserError(f"no checkpoint in {run} has a validation score, so none is best; use --checkpoint=last")
    best = max(sorted(scores), key=scores.__getitem__)
    log.info("The best checkpoint is that of step %d, with a validation mAP of %.4f", best, scores[best])
    if logged and logged[top := max(logged, key=logged.__getitem__)] > scores[best] and top not in steps:
        log.warning("WARNING: step %d scored %.4f, but it has no checkpoint", top, logged[top])
    return best
