"""Runs that repeat one experiment with other seeds or folds, and their table."""

import math
import os
import statistics
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from resnet.report.compare.runs import FIGURES, SPLITS, Run
from resnet.report.compare.sets import Sets, set_column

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
