"""--min_recall and --min_precision: which classes they name, and what the user is told."""

import contextlib
import logging
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from resnet.config.inference import EvaluateConfig
from resnet.errors import UserError
from resnet.evaluation.targets import Cut
from resnet.files import read_json
from resnet.inference.selection import index_of
from resnet.records.checks import listing

log = logging.getLogger(__name__)
FLAGS = ("min_recall", "min_precision")
_ENTRY = re.compile(r"\s*(?:(.+?)[:=]\s*)??(\d*\.?\d+)\s*(%?)\s*(?:,|$)")


def asked_for(config: EvaluateConfig, earlier: Path) -> dict[str, str]:
    """Without a flag, the targets of the `earlier` thresholds hold. Otherwise a later evaluation would undo them."""
    asked = {flag: text for flag in FLAGS if (text := getattr(config, flag)) is not None}
    if not asked:
        with contextlib.suppress(OSError, ValueError, TypeError, AttributeError):
            saved = read_json(earlier)
            asked = {flag: str(saved[flag]) for flag in FLAGS if saved.get(flag)}
        for flag, text in asked.items():
            log.info("Keeping --%s=%s of the earlier thresholds; --%s=0 drops it", flag, text, flag)
    return {flag: text for flag, text in asked.items() if text != "0"}


def per_class(flag: str, text: str | None, names: Sequence[str]) -> np.ndarray:
    """`0.9,dog:0.95` gives every class 0.9, and `dog` more. A class without a target has 0."""
    text, targets, named = text or "", np.zeros(len(names)), {}
    cure = f"write --{flag}=0.95 for all classes, or --{flag}=NAME:0.95,NAME:0.9 for some"
    if _ENTRY.sub("", text):
        raise UserError(f"cannot read --{flag}={text}; {cure}")
    for name, number, percent in _ENTRY.findall(text):
        if (value := float(number) / (100 if percent else 1)) >= 1:
            raise UserError(f"--{flag}: no set of pictures can assure {number}{percent}; use a share below 1; {cure}")
        if name:
            named[index_of(name, names)] = value
        else:
            targets[:] = value
    targets[list(named)] = list(named.values())
    return targets


def report(cuts: Mapping[int, Cut], names: Sequence[str]) -> None:
    by_problem = defaultdict(list)
    for index, cut in cuts.items():
        by_problem[cut.problem].append(names[index])
    if met := by_problem.pop("", None):
        log.info("The thresholds of %d class(es) keep their targets on new pictures nine times in ten", len(met))
    for problem, classes in by_problem.items():
        log.warning(
            "WARNING: the target may not hold for %s (%s); label more validation pictures, or ask for less",
            listing(classes),
            problem,
        )
