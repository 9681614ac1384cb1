"""Where `evaluate` and `report` write, so that results with other settings never replace those with the model's own."""

import dataclasses
import hashlib
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from resnet.checkpoints import folder as checkpoints
from resnet.checkpoints.choosing import choose
from resnet.checkpoints.file import read_state
from resnet.config.declare import declarations
from resnet.config.inference import EvaluateConfig, ReportConfig, ScoringSettings
from resnet.files import read_json
from resnet.guard import Outputs, starts_with
from resnet.inference.outputs import as_files, default_place, inputs_of
from resnet.inference.results import JACKKNIFE_FILE, SCORE_FILES
from resnet.inference.splits import Split, subfolder

_CURVES = "curves_only"
# These change no score, or have a rule of their own. Any other setting counts, a new one too.
_NOT_COMPARED = {
    *("model_dir", "checkpoint", "data_dir", "split", "thresholds", "dictionary", "plugins", "encoding"),
    *("batch_size", "xla", "cpu_kernels", "max_rejects", "class_num", "overwrite", "stall_timeout"),
}
_SAVED_AS = {"image_size": "eval_size", "max_records": "max_val_records"}


def evaluation_files(config: EvaluateConfig, saved: Mapping[str, Any], split: Split) -> Outputs:
    """The guarded files of an evaluation, all in one folder."""
    subject = _subject(config, saved, split)
    if config.output:
        return evaluation_in(Path(config.output), config, subject).guard()
    folder = default_place(config.model_dir, "evaluation") / subfolder(split, config, saved)
    return _usual_or_own(evaluation_in(folder, config, subject), lambda path: folder / subject / path.name)


def evaluation_in(folder: Path, config: EvaluateConfig, subject: str = "") -> Outputs:
    names = ["metrics.json", "classes.csv", "suspects.csv", JACKKNIFE_FILE]
    names += [name for name in SCORE_FILES if not config.output or name.endswith(config.scores or "csv")]
    if not config.thresholds and config.split != "test":
        names.append("thresholds.json")
    outputs = Outputs("evaluate", [folder / name for name in names], inputs_of(config), config.overwrite, subject)
    return outputs if config.output or subject else dataclasses.replace(outputs, looks_like_ours=_is_in_evaluation)


def report_file(config: ReportConfig, saved: Mapping[str, Any], split: Split | None) -> Outputs:
    """The guarded page. Without a split it has only the curves."""
    subject = _subject(config, saved, split) if split else _CURVES
    if config.output:
        named = report_at(Path(config.output), config, subject)
        return dataclasses.replace(named, paths=as_files(config.output, "html")).guard()
    which = subfolder(split, config, saved) if split else ""
    usual = default_place(config.model_dir, f"report-{which}.html" if which else "report.html")
    return _usual_or_own(report_at(usual, config, subject), lambda path: path.with_stem(f"{path.stem}-{subject}"))


def report_at(path: Path, config: ReportConfig, subject: str = "") -> Outputs:
    outputs = Outputs("report", [path], inputs_of(config), config.overwrite, subject, outdates=[_CURVES])
    return outputs if config.output or subject else dataclasses.replace(outputs, looks_like_ours=_is_report)


def _usual_or_own(usual: Outputs, own_place: Callable[[Path], Path]) -> Outputs:
    """Results with other settings get a place named after them, if the usual one is taken."""
    if usual.subject and usual.refusal():
        # As a place of the command's own, it gets marks that survive a copy of the model's folder.
        paths = list(map(own_place, usual.paths))
        return dataclasses.replace(usual, paths=paths, looks_like_ours=lambda _: False).guard()
    return usual.guard()


def _subject(config: EvaluateConfig | ReportConfig, saved: Mapping[str, Any], split: Split) -> str:
    """Say how these scores differ from the model's own, as in "image_size=96", in a form fit for a file's name."""
    differing = {}
    for name, declared in declarations(ScoringSettings).items():
        value, own = getattr(config, name), saved.get(_SAVED_AS.get(name, name)) or saved.get(name)
        is_own = value == declared.default or (declared.default is None and str(value) == str(own))
        if name not in _NOT_COMPARED and not is_own:
            differing[name] = value
    if not _is_newest(config):
        differing["checkpoint"] = config.checkpoint
    own_data = Path(saved["data_dir"]).resolve() if saved.get("data_dir") else None
    if config.data_dir and not (own_data and Path(config.data_dir).resolve().is_relative_to(own_data)):
        differing["data_dir"] = _short_name(str(config.data_dir))
    if config.output and split.name != "val":
        differing["split"] = split.name
    # Several models may be given one --output, and those without a folder share the current one.
    if config.output or (default_place(config.model_dir, "any") == Path("any") and config.model_dir != "."):
        differing["model_dir"] = _short_name(config.model_dir)
    return re.sub(r"[^\w=,.+-]", "_", ",".join(f"{name}={value}" for name, value in differing.items()))


def _is_newest(config: ScoringSettings) -> bool:
    chosen = choose(config.model_dir, config.checkpoint)
    newest = checkpoints.newest(Path(config.model_dir).expanduser()) if chosen != config.model_dir else None
    return not newest or read_state(Path(chosen))["step"] == checkpoints.step_of(newest)


def _short_name(path: str) -> str:
    whole = Path(path).expanduser().resolve()
    return f"{whole.name[:20]}-{hashlib.sha256(os.fsencode(whole)).hexdigest()[:6]}"


def _is_in_evaluation(path: Path) -> bool:
    return {"mAP", "records", "unreadable"} <= set(read_json(path.with_name("metrics.json")))


def _is_report(path: Path) -> bool:
    return starts_with(path, rb'<!DOCTYPE html>\n<html lang="en">\n.*"Content-Security-Policy" content="default-src')
