"""The report's charts. `kind` is their format: svg or pdf."""

import io
import itertools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
from matplotlib import rc_context, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from resnet.checkpoints.history import History
from resnet.evaluation.reliability import Reliability
from resnet.inference.outputs import one_line
from resnet.inference.results import ClassRow

CURVES = {
    "Loss": {"mean_loss": "training", "val/loss": "validation"},
    "Validation": {
        "val/mAP": "mAP",
        "val/micro_f1": "micro F1",
        "val/macro_f1": "macro F1",
        "val/top1": "top 1",
        "val/top5": "top 5",
    },
    "Learning rate": {"lr": "rate"},
    "Images per second": {"images_per_second": "all ranks"},
}
_LOSS_OF_OLD_RUNS = {"Loss": {"loss": "training, with all weights", "val/loss": "validation"}}
_COMPARED = {
    "val/mAP": "Validation mAP",
    "val/loss": "Validation loss",
    "mean_loss": "Training loss",
    "lr": "Learning rate",
}
# Colour-blind readers can tell these apart.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#555555", "#d55e00")
_MOST_POINTS, _MOST_WITH_ZEROS = 1500, 20


def curve_charts(history: History, kind: str = "svg") -> dict[str, bytes]:
    """A chart for each title of CURVES that the run has figures for."""
    curves = CURVES if history.series("mean_loss")[0] else CURVES | _LOSS_OF_OLD_RUNS
    drawn = {title: keys for title, keys in curves.items() if any(history.series(key)[0] for key in keys)}
    return {title: _curves(history, keys, kind) for title, keys in drawn.items()}


def ranked_ap_chart(average_precision: np.ndarray, kind: str = "svg") -> bytes:
    values = np.sort(average_precision[~np.isnan(average_precision)])[::-1]
    axes = _new_axes("classes, best first", width=9)
    axes.fill_between(*_thinned(np.arange(1, len(values) + 1), values), color=_COLOURS[0], linewidth=0)
    axes.set(ylim=(0, 1), xlim=(1, max(2, len(values))), ylabel="AP")
    return _saved(axes, kind)


def named_ap_chart(rows: Sequence[ClassRow], kind: str = "svg") -> bytes:
    """Each class has its name and its interval."""
    axes, ranked = _new_axes("AP", height=0.9 + 0.2 * len(rows)), sorted(rows, key=lambda row: row.ap)
    places = np.arange(len(ranked))
    axes.hlines(places, *np.transpose([row.intervals[:2] for row in ranked]), color=_COLOURS[0], lw=1.2)
    axes.plot([row.ap for row in ranked], places, "o", color=_COLOURS[0], ms=4, clip_on=False)
    axes.set_yticks(places, [_shortened(row.name) for row in ranked], fontsize=9, parse_math=False)
    _from_zero_to_one(axes)
    axes.set(ylim=(-0.6, len(ranked) - 0.4))
    return _saved(axes, kind)


def precision_recall_charts(
    curves: Sequence[tuple[str, np.ndarray, np.ndarray]], kind: str = "svg"
) -> dict[str, bytes]:
    """Draw each class's curve from its name, precision and recall. A chart has as many as there are colours."""
    drawn = {}
    for first in range(0, len(curves), len(_COLOURS)):
        axes, own = _new_axes("recall", height=3.6), curves[first : first + len(_COLOURS)]
        for (_, precision, recall), colour in zip(own, _COLOURS, strict=False):
            points = _thinned(np.append(0, recall), np.append(precision[0], precision))
            axes.step(*points, where="pre", color=colour, lw=1.4)
        _from_zero_to_one(axes)
        axes.set(ylim=(0, 1.03), ylabel="precision")
        _name_lines(axes, axes.lines, [name for name, _, _ in own])
        drawn[f"Classes {first + 1} to {first + len(own)}, by their positives"] = _saved(axes, kind)
    return drawn


def reliability_chart(found: Reliability, kind: str = "svg") -> bytes:
    axes = _new_axes("mean score", height=3.6)
    axes.plot([0, 1], [0, 1], color="#888888", ls="--", lw=0.8)
    axes.plot(found.mean_score, found.share_present, color=_COLOURS[0], marker="o", ms=4, lw=1.4, clip_on=False)
    for cases, score in zip(found[0], found.mean_score, strict=True):
        axes.text(score, 1.04, f"{cases:,.0f}", ha="center", va="bottom", rotation=90, fontsize=7)
    _from_zero_to_one(axes)
    axes.set(ylim=(0, 1.02), ylabel="share that is present")
    return _saved(axes, kind)


def confusion_chart(answers: Sequence[str], matrix: Sequence[Sequence[int]], kind: str = "svg") -> bytes:
    """A cell's shade is its share of the row."""
    counts, side = np.array(matrix), min(2.6 + 0.25 * len(answers), 16)
    axes, shares = _new_axes("predicted", side, side), counts / counts.sum(axis=1, keepdims=True).clip(1)
    axes.pcolormesh(shares, cmap="Blues", vmin=0, vmax=1)
    for row, column in np.argwhere((counts > 0) | (len(answers) <= _MOST_WITH_ZEROS)):
        colour = "white" if shares[row, column] > 0.6 else "black"
        axes.text(column + 0.5, row + 0.5, counts[row, column], ha="center", va="center", color=colour, fontsize=8)
    places, names = np.arange(len(answers)) + 0.5, list(map(_shortened, answers))
    axes.set_xticks(places, names, rotation=90 * (max(map(len, names)) > 3), fontsize=9, parse_math=False)
    axes.set_yticks(places, names, fontsize=9, parse_math=False)
    axes.set(ylabel="labelled", ylim=(len(answers), 0), aspect="equal")
    return _saved(axes, kind)


def comparison_charts(groups: Mapping[str, Sequence[History]], kind: str = "svg") -> dict[str, bytes]:
    """A line for each run, in the colour of its group."""
    drawn = {}
    for key, title in _COMPARED.items():
        axes, lines = _new_axes("step", height=3 + 0.1 * min(len(groups), 24)), {}
        styles = itertools.cycle(itertools.product(("-", "--", ":", "-."), _COLOURS))
        for (name, histories), (dashes, colour) in zip(groups.items(), styles, strict=False):
            for steps, values in (_thinned(*map(np.array, each.series(key))) for each in histories):
                if len(steps):
                    marker = "o" if len(steps) < 30 else ""
                    [lines[name]] = axes.plot(steps, values, color=colour, ls=dashes, lw=1.2, marker=marker, ms=3)
        if lines:
            last_step = max(1, axes.dataLim.x1)
            axes.set_xlim(-0.02 * last_step, 1.02 * last_step)
            _name_lines(axes, list(lines.values())[:24], list(lines)[:24])
            drawn[title] = _saved(axes, kind)
    return drawn


def _from_zero_to_one(axes: Axes) -> None:
    axes.xaxis.set(major_locator=ticker.MultipleLocator(0.25), major_formatter=ticker.StrMethodFormatter("{x:g}"))
    axes.set_xlim(0, 1.01)


def _shortened(name: str) -> str:
    name = one_line(name)
    return name if len(name) <= 16 else f"{name[:9]}…{name[-6:]}"


def _name_lines(axes: Axes, lines: Sequence[Any], names: Sequence[str]) -> None:
    short = list(map(_shortened, names))
    legend = axes.legend(lines, short, frameon=False, fontsize=9, loc="lower left", bbox_to_anchor=(0, 1), ncols=2)
    for text in legend.get_texts():
        text.set_parse_math(False)


def _curves(history: History, keys: Mapping[str, str], kind: str) -> bytes:
    axes = _new_axes("step")
    for (key, label), colour in zip(keys.items(), _COLOURS, strict=False):
        steps, values = _thinned(*map(np.array, history.series(key)))
        if len(steps):
            axes.plot(steps, values, color=colour, label=label, lw=1.4, marker="o" if len(steps) < 30 else "", ms=3)
    for number, step in enumerate(history.restarts):
        label = "_" if number else "restart"
        axes.axvline(step, color="#888888", ls="--", lw=0.8, zorder=1, label=label, gid=f"restart-{step}")
    low, high = axes.dataLim.intervaly
    if "val/mAP" in keys:
        axes.set_ylim(0, min(1.03, max(0.01, 1.1 * high)))
    elif low > 0 and high > 200 * low and "val/loss" in keys:
        axes.set_yscale("log")
    else:
        axes.set_ylim(min(0, low), 1.08 * high if high > 0 else 1)
    last_step = max(lines[-1]["step"] for lines in (history.training, history.validation) if lines)
    axes.set_xlim(-0.02 * max(1, last_step), 1.02 * max(1, last_step))
    axes.legend(frameon=False, fontsize=9, loc="lower left", bbox_to_anchor=(0, 1), ncols=3, borderpad=0)
    return _saved(axes, kind)


def _thinned(steps: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Average neighbours until few enough points are left."""
    if len(steps) <= _MOST_POINTS:
        return steps, values
    starts = np.linspace(0, len(steps), _MOST_POINTS, endpoint=False).astype(int)
    sizes = np.diff(starts, append=len(steps))
    return np.add.reduceat(steps, starts) / sizes, np.add.reduceat(values, starts) / sizes


def _new_axes(x_label: str, width: float = 3.9, height: float = 2.7) -> Axes:
    axes = Figure(figsize=(width, height), layout="constrained").subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#e6e6e6")
    axes.set_axisbelow(True)
    axes.set_xlabel(x_label)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:,.0f}"))
    return axes


def _saved(axes: Axes, kind: str) -> bytes:
    file = io.BytesIO()
    # The same run gives the same bytes. Text stays text, since a browser has letters that our font lacks.
    # Publishers refuse matplotlib's usual Type 3 fonts.
    style = {"svg.hashsalt": "resnet", "svg.fonttype": "none", "pdf.fonttype": 42}
    with rc_context(style), warnings.catch_warnings(action="ignore", category=UserWarning):
        undated = {"Date" if kind == "svg" else "CreationDate": None}
        cast(Figure, axes.figure).savefig(file, format=kind, metadata=undated)
    return file.getvalue()
