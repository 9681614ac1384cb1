"""The report's HTML."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

import numpy as np

from resnet.checkpoints.history import History
from resnet.evaluation.reliability import Reliability
from resnet.inference.results import ClassRow, interval_text
from resnet.inference.weights import class_names, describe
from resnet.model.pretrained import Pretrained
from resnet.report import charts, html
from resnet.report.findings import Findings, Mistake
from resnet.report.settings import effective

_HEADLINES = {
    **{"mAP": "mAP", "roc_auc": "ROC AUC", "top1": "Top 1", "top5": "Top 5"},
    **{"micro_f1": "Micro F1", "macro_f1": "Macro F1"},
}
_OF_QUESTIONS = {
    "accuracy": "Accuracy",
    "mean_absolute_error": "Mean absolute error",
    "quadratic_kappa": "Quadratic kappa",
}
_MISTAKES = {"false": "Predicted, but not labelled", "missed": "Labelled, but not predicted"}
_MOST_CLASSES, _CLASSES_AT_EACH_END, _MOST_LABELS, _MOST_RESTARTS = 100, 20, 6, 20


@dataclass(frozen=True)
class Scored:
    model: Pretrained
    records: str
    summary: Mapping[str, Any]
    unreadable: int
    counting: str  # It says at which thresholds precision and recall were counted.
    findings: Findings
    reliability: Reliability | None = None


def render(title: str, history: History, settings: Mapping[str, Any], scored: Scored | None, why_unscored: str) -> str:
    parts = [f"<h1>Run report: {escape(title)}</h1>", _headlines(history, scored), _curves(history)]
    if scored:
        found, names = scored.findings, class_names(scored.model.spec)
        parts += [_questions(scored.summary), _classes(found.rows, scored.counting), _reliability(scored)]
        parts += [part(found, names) for part in (_precision_recall, _confusions, _heat_maps, _mistakes, _own_mistakes)]
    else:
        parts.append(f"<p>AP per class and mistakes are left out: {escape(why_unscored)}.</p>")
    if settings:
        table = html.table((), effective(settings).items(), "settings")
        parts.append(f"<details><summary>Settings that took effect</summary>{table}</details>")
    return html.document(f"{title}: run report", parts)


def _headlines(history: History, scored: Scored | None) -> str:
    if scored:
        summary = scored.summary
        left_out = f"; {scored.unreadable:,} more could not be read" if scored.unreadable else ""
        about = f"{describe(scored.model)}. Scored on {summary['images']:,} images of {scored.records}{left_out}."
    else:
        summary = {key: values[-1] for key in _HEADLINES if (values := history.series(f"val/{key}")[1])}
        about = f"Validation figures are those of step {history.validation[-1]['step']:,}." if summary else ""
    figures = {name: f"{summary[key]:.3f}" for key, name in _HEADLINES.items() if summary.get(key) is not None}
    if speeds := sorted(history.series("images_per_second")[1]):
        figures["Median images/s"] = f"{speeds[len(speeds) // 2]:,.1f}"
    if history.training:
        figures |= {"Steps": f"{history.training[-1]['step']:,}", "Restarts": str(len(history.restarts))}
    cells = "".join(f"<div><dt>{name}</dt><dd>{value}</dd></div>" for name, value in figures.items())
    return f'<p>{escape(about)}</p><dl class="figures">{cells}</dl><p>{interval_text(summary)}</p>'


def _curves(history: History) -> str:
    if not history.training and len(history.validation) == 1:
        return "<p>There are no curves: this run took no steps.</p>"
    drawn = charts.curve_charts(history)
    if not drawn:
        return "<p>There are no curves: this model has no metrics.jsonl.</p>"
    steps = html.some([f"{step:,}" for step in history.restarts], _MOST_RESTARTS, "; ")
    note = f"<p>Dashed lines mark restarts, from step {steps}.</p>" if steps else ""
    return f"<h2>Training</h2>{html.figures(drawn)}{note}"


def question_table(summary: Mapping[str, Any]) -> tuple[list[str], list[list[Any]]]:
    questions = summary["questions"]
    keys = [key for key in _OF_QUESTIONS if any(key in figures for figures in questions.values())]
    rows = [
        [name, figures["images"], *("" if figures.get(key) is None else f"{figures[key]:.3f}" for key in keys)]
        for name, figures in questions.items()
    ]
    return ["Question", "Images", *(_OF_QUESTIONS[key] for key in keys)], rows


def confusion_charts(summary: Mapping[str, Any], kind: str = "svg") -> dict[str, bytes]:
    return {
        f"Confusion matrix of {name}": charts.confusion_chart(figures["answers"], figures["confusion_matrix"], kind)
        for name, figures in summary.get("questions", {}).items()
        if len(figures["answers"]) <= _MOST_CLASSES
    }


def _questions(summary: Mapping[str, Any]) -> str:
    if "questions" not in summary:
        return ""
    note = "<p>The model's answer is the one that it scores highest.</p>"
    return f"<h2>Questions</h2>{note}{html.table(*question_table(summary))}{html.figures(confusion_charts(summary))}"


def _reliability(scored: Scored) -> str:
    if not scored.reliability:
        return ""
    note = (
        f"<p>The calibration error is {scored.reliability.error:.4f}. Points on the dashed line mean that scores can "
        "be read as probabilities. The number of cases stands above each point.</p>"
    )
    return f"<h2>Calibration</h2>{note}{html.figures({'Reliability': charts.reliability_chart(scored.reliability)})}"


def _classes(rows: Sequence[ClassRow], counting: str) -> str:
    ranked = sorted((row for row in rows if row.positives), key=lambda row: -row.ap)
    parts = [f"<h2>Average precision per class</h2><p>{escape(counting)} Brackets hold 95% intervals.</p>"]
    if len(ranked) <= _MOST_CLASSES:
        parts.append(_class_table(ranked))
    else:
        parts += [
            html.figures({"All classes": charts.ranked_ap_chart(np.array([row.ap for row in ranked]))}),
            f"<h3>Best {_CLASSES_AT_EACH_END}</h3>{_class_table(ranked[:_CLASSES_AT_EACH_END])}",
            f"<h3>Worst {_CLASSES_AT_EACH_END}</h3>{_class_table(ranked[-_CLASSES_AT_EACH_END:])}",
            f"<details><summary>All {len(ranked):,} classes</summary>{_class_table(ranked)}</details>",
        ]
    if absent := [row.name for row in rows if not row.positives]:
        parts.append(f"<p>Without a positive image, so left out of the means: {escape(html.some(absent, 20))}.</p>")
    return "\n".join(parts)


def _class_table(rows: Sequence[ClassRow]) -> str:
    titles = ("Class", "Positives", "", "AP", "AUC", "Precision", "Recall", "F1", "Threshold")
    lines = [
        f"<tr><th>{escape(row.name)}</th><td>{row.positives:,}</td>"
        f'<td class="bar"><div style="width:{row.ap:.1%}"></div></td>'
        + "".join(f"<td>{cell}</td>" for cell in row.with_intervals())
        + "</tr>\n"
        for row in rows
    ]
    return html.card("".join(f"<th>{title}</th>" for title in titles), "".join(lines))


def _precision_recall(found: Findings, names: Sequence[str]) -> str:
    if not found.curves:
        return ""
    is_all = len(found.curves) == sum(bool(row.positives) for row in found.rows)
    note = "" if is_all else f"<p>Of the {len(found.curves)} commonest classes.</p>"
    drawn = charts.precision_recall_charts([(names[index], *curve) for index, curve in found.curves.items()])
    return f"<h2>Precision and recall</h2>{note}{html.figures(drawn)}"


def _confusions(found: Findings, names: Sequence[str]) -> str:
    rows = [
        (names[missed], names[predicted], f"{images:,}", f"{images / found.rows[missed].positives:.0%}")
        for missed, predicted, images in found.confusions
    ]
    table = html.table(("Missed", "Predicted in its place", "Images", "Of its positives"), rows, "pairs")
    return f"<h2>Classes mistaken for each other</h2>{table if rows else '<p>None.</p>'}"


def _heat_maps(found: Findings, names: Sequence[str]) -> str:
    note = "<p>The surest hits of the commonest classes, and then the surest false predictions.</p>"
    return f"<h2>Where the model looks</h2>{note}{_gallery(found.heat_maps, names)}" if found.heat_maps else ""


def _mistakes(found: Findings, names: Sequence[str]) -> str:
    groups = [f"<h3>{_MISTAKES[kind]}</h3>{_gallery(each, names)}" for kind, each in found.mistakes.items() if each]
    return "<h2>Most confident mistakes</h2>" + ("\n".join(groups) or "<p>None to show.</p>")


def _own_mistakes(found: Findings, names: Sequence[str]) -> str:
    parts = [
        f'<details class="own"><summary>{escape(names[index])} (AP {found.rows[index].ap:.3f})</summary>'
        f"{_gallery(mistakes, names)}</details>"
        for index, mistakes in found.own_mistakes.items()
    ]
    note = f"<p>The {len(parts)} classes with mistakes and the lowest AP, worst first.</p>"
    return f"<h2>Each class's mistakes</h2>{note}{''.join(parts)}" if parts else ""


def _gallery(cases: Sequence[Mistake], names: Sequence[str]) -> str:
    return f'<div class="mistakes">{"".join(_case(one, names) for one in cases)}</div>'


def _case(case: Mistake, names: Sequence[str]) -> str:
    labels = html.some([names[index] for index in case.labels], _MOST_LABELS) or "none"
    pictures = {case.place: case.jpeg, f"Heat map: {case.place}": case.heat}
    verdict = "labelled" if case.index in case.labels else "not labelled"
    return (
        f"<figure>{''.join(html.image(jpeg, 'jpeg', text) for text, jpeg in pictures.items() if jpeg)}"
        f"<figcaption><b>{escape(names[case.index])}</b> scored {case.score:.3f}, {verdict}<br>"
        f"Labels: {escape(labels)}<small>{escape(case.place)}</small></figcaption></figure>"
    )
