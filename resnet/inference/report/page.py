"""The report's HTML. It has no scripts and loads nothing; every text of the user's is escaped."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape
from importlib import resources
from typing import Any

from resnet.evaluation.metrics import Scores
from resnet.inference.evaluate import ClassRow, class_rows
from resnet.inference.report import charts
from resnet.inference.report.history import History
from resnet.inference.report.mistakes import Mistake
from resnet.inference.weights import class_names, describe
from resnet.model.pretrained import Pretrained

_HEADLINES = {"mAP": "mAP", "top1": "Top 1", "top5": "Top 5", "micro_f1": "Micro F1", "macro_f1": "Macro F1"}
_MISTAKES = {"false": "Predicted, but not labelled", "missed": "Labelled, but not predicted"}
_MOST_CLASSES, _CLASSES_AT_EACH_END, _MOST_LABELS, _MOST_RESTARTS = 100, 20, 6, 20
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


@dataclass(frozen=True)
class Scored:
    model: Pretrained
    records: str
    scores: Scores
    unreadable: int
    mistakes: Mapping[str, Sequence[Mistake]]


def render(title: str, history: History, settings: Mapping[str, Any], scored: Scored | None, why_unscored: str) -> str:
    parts = [f"<h1>Run report: {escape(title)}</h1>", _headlines(history, scored), _curves(history)]
    if scored:
        parts += [_classes(scored), _mistakes(scored)]
    else:
        parts.append(f"<p>AP per class and mistakes are left out: {escape(why_unscored)}.</p>")
    body = "\n".join([*parts, _settings(settings)])
    style = resources.files(__package__).joinpath("style.css").read_text()
    return f"""<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<title>{escape(title)}: run report</title>
<style>{style}</style>
</head>
<body><main>
{body}
</main></body>
</html>
"""


def _headlines(history: History, scored: Scored | None) -> str:
    if scored:
        summary = scored.scores.summary
        left_out = f"; {scored.unreadable:,} more could not be read" if scored.unreadable else ""
        about = f"{describe(scored.model)}. Scored on {summary['images']:,} images of {scored.records}{left_out}."
    else:
        summary = {key: values[-1] for key in _HEADLINES if (values := history.series(f"val/{key}")[1])}
        about = f"Validation figures are those of step {history.validation[-1]['step']:,}." if summary else ""
    figures = {name: f"{summary[key]:.3f}" for key, name in _HEADLINES.items() if key in summary}
    if speeds := sorted(history.series("images_per_second")[1]):
        figures["Median images/s"] = f"{speeds[len(speeds) // 2]:,.1f}"
    if history.training:
        figures |= {"Steps": f"{history.training[-1]['step']:,}", "Restarts": str(len(history.restarts))}
    cells = "".join(f"<div><dt>{name}</dt><dd>{value}</dd></div>" for name, value in figures.items())
    return f'<p>{escape(about)}</p><dl class="figures">{cells}</dl>'


def _curves(history: History) -> str:
    drawn = charts.curve_charts(history)
    if not drawn:
        return "<p>There are no curves: this model has no metrics.jsonl.</p>"
    steps = [f"{step:,}" for step in history.restarts]
    note = f"<p>Dashed lines mark restarts, from step {_some(steps, _MOST_RESTARTS, '; ')}.</p>" if steps else ""
    return f"<h2>Training</h2>{_charts(drawn)}{note}"


def _charts(drawn: Mapping[str, bytes]) -> str:
    figures = [
        f"<figure><figcaption>{title}</figcaption>{_image(svg, 'svg+xml', f'Chart: {title}')}</figure>"
        for title, svg in drawn.items()
    ]
    return f'<div class="charts">{"".join(figures)}</div>'


def _classes(scored: Scored) -> str:
    rows = class_rows(scored.scores, class_names(scored.model.spec))
    ranked = sorted((row for row in rows if row.positives), key=lambda row: -row.figures[0])
    parts = ["<h2>Average precision per class</h2>"]
    if len(ranked) <= _MOST_CLASSES:
        parts.append(_class_table(ranked))
    else:
        parts += [
            _charts({"All classes": charts.ranked_ap_chart(scored.scores.average_precision)}),
            f"<h3>Best {_CLASSES_AT_EACH_END}</h3>{_class_table(ranked[:_CLASSES_AT_EACH_END])}",
            f"<h3>Worst {_CLASSES_AT_EACH_END}</h3>{_class_table(ranked[-_CLASSES_AT_EACH_END:])}",
            f"<details><summary>All {len(ranked):,} classes</summary>{_class_table(ranked)}</details>",
        ]
    if absent := [row.name for row in rows if not row.positives]:
        parts.append(f"<p>Without a positive image, so left out of the means: {escape(_some(absent, 20))}.</p>")
    return "\n".join(parts)


def _class_table(rows: Sequence[ClassRow]) -> str:
    titles = ("Class", "Positives", "", "AP", "Precision", "Recall", "F1", "Best F1", "at threshold")
    lines = [
        f"<tr><th>{escape(row.name)}</th><td>{row.positives:,}</td>"
        f'<td class="bar"><div style="width:{row.figures[0]:.1%}"></div></td>'
        + "".join(f"<td>{cell}</td>" for cell in row.shown(""))
        + "</tr>\n"
        for row in rows
    ]
    head = "".join(f"<th>{title}</th>" for title in titles)
    return f'<div class="card"><table><thead><tr>{head}</tr></thead><tbody>{"".join(lines)}</tbody></table></div>'


def _mistakes(scored: Scored) -> str:
    names = class_names(scored.model.spec)
    groups = [
        f'<h3>{_MISTAKES[kind]}</h3><div class="mistakes">{"".join(_mistake(one, names) for one in found)}</div>'
        for kind, found in scored.mistakes.items()
        if found
    ]
    return "<h2>Most confident mistakes</h2>" + ("\n".join(groups) or "<p>None to show.</p>")


def _mistake(mistake: Mistake, names: Sequence[str]) -> str:
    labels = _some([names[index] for index in mistake.labels], _MOST_LABELS) or "none"
    picture = _image(mistake.jpeg, "jpeg", mistake.place) if mistake.jpeg else ""
    return (
        f"<figure>{picture}<figcaption><b>{escape(names[mistake.index])}</b> scored {mistake.score:.3f}<br>"
        f"Labels: {escape(labels)}<small>{escape(mistake.place)}</small></figcaption></figure>"
    )


def _settings(settings: Mapping[str, Any]) -> str:
    rows = "".join(f"<tr><th>{escape(key)}</th><td>{escape(str(value))}</td></tr>" for key, value in settings.items())
    table = f'<div class="card"><table class="settings"><tbody>{rows}</tbody></table></div>'
    return f"<details><summary>Settings</summary>{table}</details>" if settings else ""


def _image(content: bytes, kind: str, alternative: str) -> str:
    return f'<img alt="{escape(alternative)}" src="data:image/{kind};base64,{base64.b64encode(content).decode()}">'


def _some(texts: Sequence[str], most: int, separator: str = ", ") -> str:
    return separator.join(texts[:most]) + (f" and {len(texts) - most:,} more" if len(texts) > most else "")
