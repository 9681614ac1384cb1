"""`resnet compare`: the settings and scores of several runs, side by side.

Runs that repeat one experiment with other seeds or folds share a row. A warning says when the rows were not scored on
the same pictures and labels.
"""

import contextlib
import logging
import math
import os
import statistics
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from html import escape
from pathlib import Path
from typing import Any

from resnet.checkpoints.history import CHANGES, METRICS_FILE, History, read_history
from resnet.config.declare import declarations
from resnet.config.inference import CompareConfig
from resnet.config.inputs import ML_IMAGES
from resnet.config.train import TrainConfig
from resnet.errors import UserError
from resnet.evaluation import DIGESTS
from resnet.evaluation.intervals import paired_interval
from resnet.files import read_json
from resnet.guard import Outputs
from resnet.inference.outputs import aligned, as_files, one_line, open_output
from resnet.inference.results import JACKKNIFE_FILE
from resnet.inference.scoring import saved_settings
from resnet.report import charts, html
from resnet.report.html import some
from resnet.report.settings import effective

log = logging.getLogger(__name__)
FIGURES = ("mAP", "top1", "micro_f1", "macro_f1")
SPLITS = {"val": "validation", "test": "test"}
_MOST_NAMED = 6
_REPEATS = ("random_seed", "fold")
# These change where a run's files are, how it is watched or how fast it goes.
_INCIDENTAL = {
    *("model_dir", "log_dir", "log_interval", "log_system", "trackers", "profile_steps", "check_only"),
    *("snapshot", "snapshot_time", "max_to_keep", "keep_top_k", "time_limit", "stall_timeout"),
    *("num_preprocess_threads", "device", "data_format", "cpu_kernels", "comm"),
}
# These follow from the number of records, which differs a little among folds.
_BY_COUNT = {
    *("max_iter", "warmup", "lr_decay_step", "lr_warmup_decay_step", "resize_length", "test_interval"),
    *("early_stopping", "prototypes", "max_train_records", "max_val_records"),
}
_TOLERANCE = 0.25


@dataclass(frozen=True)
class ScoredSet:
    images: int
    source: str
    fold: int | None
    pictures: str | None  # These two are digests, which the results of earlier releases lack.
    labels: str | None


@dataclass(frozen=True, eq=False)
class Run:
    name: str
    settings: dict[str, Any]
    history: History
    scores: dict[str, float]  # The keys are like "val/mAP".
    sets: dict[str, ScoredSet]  # The keys are splits.
    resamples: dict[str, dict[str, Any]] = field(default_factory=dict)  # Each is the summary of a split's jackknife.


Sets = list[list[Run]]  # Each set is the list of the runs that were scored on it.


def read_run(name: str, checkpoint: str) -> Run | None:
    folder = Path(name).expanduser()
    if not os.path.exists(folder):  # noqa: PTH110 (false, not an error, for any odd path)
        raise UserError(f"{name} does not exist; give the --model_dir of each run")
    if not folder.is_dir() or not (saved := saved_settings(name)):
        log.warning("WARNING: leaving out %s, which is no run's folder", name)
        return None
    history = read_history(folder / METRICS_FILE)
    # A release that lacked a setting behaved as its default does.
    settings = {key: each.default for key, each in declarations(TrainConfig).items()} | dict(ML_IMAGES) | saved
    settings.setdefault(CHANGES, None)
    by_step = history.comparable_scores()
    step = (max(by_step, key=by_step.__getitem__) if checkpoint == "best" else max(by_step)) if by_step else None
    scores = {
        f"val/{figure}": value
        for figure in FIGURES
        for at, value in zip(*history.series(f"val/{figure}"), strict=True)
        if at == step
    }
    reached = max((line["step"] for line in (*history.training, *history.validation)), default=0)
    if reached < settings["max_iter"] and not settings["early_stopping"]:
        log.warning("WARNING: %s has made only %d of its %d steps", name, reached, settings["max_iter"])
    sets = {} if step is None else {"val": _validation_set(folder, settings, history, step)}
    if test := _evaluated(folder, "test", checkpoint):
        if step not in (None, test["step"]):
            log.warning("WARNING: %s has test scores of step %s, but validation's of %d", name, test["step"], step)
        scores |= {f"test/{figure}": float(test[figure]) for figure in FIGURES if figure in test}
        sets["test"] = ScoredSet(test.get("images", 0), test.get("records", "?"), None, *map(test.get, DIGESTS))
    evaluated = {"val": _evaluated(folder, "val", checkpoint), "test": test}
    resamples = {
        split: found["jackknife"]
        for split, found in evaluated.items()
        if found.get("jackknife") and math.isclose(found["mAP"], scores.get(f"{split}/mAP", -1), abs_tol=1e-3)
    }
    return Run(name, dict.fromkeys(settings) | effective(settings), history, scores, sets, resamples)


def _validation_set(folder: Path, settings: dict[str, Any], history: History, step: int) -> ScoredSet:
    line = next(line for line in history.validation if line["step"] == step)
    digests = [line.get(key) for key in DIGESTS]
    again = _evaluated(folder, "val")
    if (
        not any(digests)
        and again
        and again["step"] == step
        and math.isclose(again["mAP"], line["val/mAP"], rel_tol=1e-4)
    ):
        digests = [again.get(key) for key in DIGESTS]
    return ScoredSet(line.get("val/images", 0), settings["data_dir"], settings["fold"], *digests)


def _evaluated(folder: Path, split: str, checkpoint: str = "last") -> dict[str, Any]:
    """Return what `resnet evaluate` wrote, if it has run."""
    for below in (f"{split}/checkpoint={checkpoint}", f"checkpoint={checkpoint}", split, ""):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            if (found := read_json(folder / "evaluation" / below / "metrics.json"))["split"] == split:
                if (path := folder / "evaluation" / below / JACKKNIFE_FILE).is_file():
                    found["jackknife"] = read_json(path)
                return {**found, "step": found["step"], "mAP": float(found["mAP"])}
    return {}


def sets_of(runs: Sequence[Run], split: str, ignored: Collection[str]) -> Sets:
    """The folds of one cross-validation count as one set."""
    sets: Sets = []
    for run in sorted((run for run in runs if split in run.sets), key=lambda run: run.sets[split].fold or 0):
        for members in sets:
            if _belongs(run.sets[split], [member.sets[split] for member in members], "data_dir" in ignored):
                members.append(run)
                break
        else:
            sets.append([run])
    return sets


def _belongs(one: ScoredSet, members: Sequence[ScoredSet], is_anywhere: bool) -> bool:
    def has_same_source(other: ScoredSet) -> bool:
        return is_anywhere or one.source == other.source

    def is_same(other: ScoredSet) -> bool:
        if one.pictures and other.pictures:
            return (one.pictures, one.labels) == (other.pictures, other.labels)
        return one.images == other.images and has_same_source(other)

    if rivals := [other for other in members if other.fold == one.fold]:
        return all(map(is_same, rivals))
    return one.fold is not None and any(other.fold is not None and has_same_source(other) for other in members)


def set_column(groups: Sequence[Sequence[Run]], sets: Sets) -> list[str]:
    """The numbers of the sets that each group was scored on."""
    return [
        ",".join(f"#{number}" for number, members in enumerate(sets, 1) if any(run in members for run in group)) or "-"
        for group in groups
    ]


def set_warnings(sets: Sets, split: str) -> Iterator[str]:
    if len(sets) > 1:
        first = sets[0][0].sets[split]
        described = [
            f"#{number} ({_names(members)}) has {_described(members[0].sets[split], first)}"
            for number, members in enumerate(sets, 1)
        ]
        verdict = "differ, so their scores cannot be compared" if _surely_differ(sets, split) else "may differ"
        yield f"The {SPLITS[split]} sets {verdict}: {some(described, _MOST_NAMED, '; ')}."
    runs = [run for members in sets for run in members]
    folds = [run.sets[split].fold for run in runs]
    if unknown := [run for run in runs if not run.sets[split].pictures and folds.count(run.sets[split].fold) > 1]:
        yield (
            f"The {SPLITS[split]} scores of {_names(unknown)} have no digest of their pictures and labels, so only "
            f"the records' path and number were checked; `resnet evaluate --split={split}` records one."
        )


def _surely_differ(sets: Sets, split: str) -> bool:
    """Without digests, records in two places may be copies."""
    found = [members[0].sets[split] for members in sets]
    return sum(bool(one.pictures) for one in found) > 1 or len({(one.images, one.fold) for one in found}) > 1


def _described(one: ScoredSet, first: ScoredSet) -> str:
    if one is not first and one.pictures and first.pictures:
        if one.pictures == first.pictures:
            return "the pictures of #1 with other labels"
        return f"{one.images:,} pictures, not the same as those of #1"
    return f"{one.images:,} pictures from {one.source}"


def _names(runs: Sequence[Run]) -> str:
    return some([run.name for run in runs], _MOST_NAMED)


def differences(sets: Sets, split: str) -> Iterator[str]:
    """Pair each run with the first that was scored on the same pictures and labels."""
    for members in sets:
        firsts: dict[int | None, Run] = {}
        for run in members:
            if (first := firsts.setdefault(run.sets[split].fold, run)) is run:
                continue
            start, summaries = f"{split}/mAP of {run.name} minus {first.name}", (first.resamples, run.resamples)
            if all(split in each for each in summaries) and (found := paired_interval(*(s[split] for s in summaries))):
                gain, low, high = found
                verdict = (
                    "chance could explain it" if low <= 0 <= high else "more than chance in the choice of pictures"
                )
                yield f"{start}: {gain:+.4f}, with a paired 95% interval of {low:+.4f} to {high:+.4f}; {verdict}."
            else:
                yield f"{start}: for a paired interval, run `resnet evaluate --split={split}` on both."


def group_runs(runs: Sequence[Run], ignored: Collection[str]) -> list[list[Run]]:
    """A run joins the nearest group that it repeats in every member."""
    groups: list[list[Run]] = []
    for run in runs:
        fitting = [group for group in groups if all(_repeats(run, other, ignored) for other in group)]
        if fitting:
            min(fitting, key=lambda group: abs(group[0].settings["max_iter"] - run.settings["max_iter"])).append(run)
        else:
            groups.append([run])
    return groups


def _repeats(one: Run, other: Run, ignored: Collection[str]) -> bool:
    are_folds = one.settings["fold"] != other.settings["fold"]
    if are_folds and None in (one.settings["fold"], other.settings["fold"]):
        return False
    for name in one.settings.keys() - {*_REPEATS, *_INCIDENTAL, *ignored}:
        own, theirs = one.settings[name], other.settings.get(name)
        is_near = (
            are_folds
            and name in _BY_COUNT
            and own
            and theirs
            and math.isclose(own, theirs, rel_tol=_TOLERANCE, abs_tol=1)
        )
        if own != theirs and not is_near:
            return False
    return True


def table_of(groups: Sequence[Sequence[Run]], sets: Mapping[str, Sets], ignored: Collection[str]) -> list[list[str]]:
    """The header, and a row for each group."""
    runs = [run for group in groups for run in group]
    names = [name for name in runs[0].settings if name not in {*_INCIDENTAL, *ignored}]
    cells = {name: [_values([run.settings.get(name) for run in group]) for group in groups] for name in names}
    varying = [name for name in _REPEATS if len({run.settings[name] for run in runs}) > 1]
    shown = [name for name in names if len(set(cells[name])) > 1 or name in varying]
    figures = {}
    for split in SPLITS:
        if len(sets[split]) > 1:
            figures[f"{split}/set"] = set_column(groups, sets[split])
        for figure in (f"{split}/{name}" for name in FIGURES):
            if any(figure in run.scores for run in runs):
                figures[figure] = [_spread(group, figure) for group in groups]
    titles = [_title(group) for group in groups]
    rows = [
        [
            title if titles.count(title) == 1 else f"{title} ({place + 1})",
            str(len(group)),
            *(column[place] for column in figures.values()),
            *(cells[name][place] for name in shown),
        ]
        for place, (title, group) in enumerate(zip(titles, groups, strict=True))
    ]
    return [["run", "runs", *figures, *shown], *rows]


def _title(group: Sequence[Run]) -> str:
    names = [run.name.rstrip("/") for run in group]
    return names[0] if len(names) == 1 else f"{os.path.commonprefix(names)}*"  # noqa: RUF071


def _values(values: Sequence[Any]) -> str:
    distinct = sorted(
        dict.fromkeys("-" if value in (None, "") else str(value) for value in values), key=lambda t: (len(t), t)
    )
    return ",".join(distinct) if len(distinct) <= 5 else f"{distinct[0]}..{distinct[-1]}"


def _spread(group: Sequence[Run], figure: str) -> str:
    values = [run.scores[figure] for run in group if figure in run.scores]
    if not values:
        return "-"
    text = f"{statistics.mean(values):.4f}" + (f" ± {statistics.stdev(values):.4f}" if values[1:] else "")
    return text if len(values) == len(group) else f"{text} (of {len(values)})"


def compare(config: CompareConfig, folders: Sequence[str]) -> None:
    if not folders:
        raise UserError("no runs are named; give their model folders, as in `resnet compare runs/*`")
    read = [Path(folder, name) for folder in folders for name in (METRICS_FILE, "settings.json")]
    page = Outputs("compare", as_files(config.output, "html"), read, config.overwrite).guard()
    distinct = {Path(folder).resolve(): folder for folder in reversed(folders)}
    runs = [run for folder in reversed(distinct.values()) if (run := read_run(folder, config.checkpoint))]
    if not runs:
        raise UserError("none of these has a settings.json; give the --model_dir of each run")
    groups = group_runs(runs, config.ignored)
    sets = {split: sets_of(runs, split, config.ignored) for split in SPLITS}
    warnings = [warning for split in SPLITS for warning in set_warnings(sets[split], split)]
    header, *rows = table = table_of(groups, sets, config.ignored)
    note = f"Validation scores are those of each run's {config.checkpoint} evaluation. ± is the standard deviation."
    print(aligned(table), flush=True)
    paired = [line for split in SPLITS for line in differences(sets[split], split)]
    log.info("%s", note)
    for line in paired:
        log.info("%s", one_line(line))
    for warning in warnings:
        log.warning("WARNING: %s", warning)
    drawn = charts.comparison_charts(
        {row[0]: [run.history for run in group] for row, group in zip(rows, groups, strict=True)}
    )
    members = [[row[0], ", ".join(run.name for run in group)] for row, group in zip(rows, groups, strict=True)]
    parts = [f"<h1>{len(runs)} runs compared</h1><p>{escape(note)}</p>"]
    parts += [f"<p><b>{escape(warning)}</b></p>" for warning in warnings]
    parts += [html.table(header, rows), *(f"<p>{escape(line)}</p>" for line in paired), html.figures(drawn)]
    parts.append(
        f"<details><summary>The runs of each row</summary>{html.table(['', ''], members, 'settings')}</details>"
    )
    with page.replacing(), open_output(config.output) as file:
        file.write(html.document("Runs compared", parts).encode(errors="replace"))
    log.info("Wrote %s", config.output)
