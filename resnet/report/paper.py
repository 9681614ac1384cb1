"""`report --figures`: the report's figures and tables as files for a paper."""

import io
import logging
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from resnet.checkpoints.history import History
from resnet.config.inference import ReportConfig
from resnet.files import write_atomically
from resnet.guard import Outputs
from resnet.inference.outputs import inputs_of, one_line, writing
from resnet.inference.splits import Split
from resnet.inference.weights import class_names
from resnet.records.text import write_rows
from resnet.report import charts
from resnet.report.methods import methods
from resnet.report.page import Scored, confusion_charts, question_table

log = logging.getLogger(__name__)
Table = tuple[Sequence[str], Sequence[Sequence[Any]]]
_MOST_NAMED = 40
_IN_WORDS = {
    "mAP": "mAP",
    "mAP_low": "mAP, 95% interval from",
    "mAP_high": "mAP, 95% interval to",
    "roc_auc": "ROC AUC",
}
_IN_LATEX = str.maketrans(
    {sign: f"\\{sign}" for sign in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "\N{EN DASH}": "--"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}
)


def write_paper_files(
    config: ReportConfig, history: History, saved: Mapping[str, Any], split: Split | None, scored: Scored | None
) -> None:
    folder, files = Path(str(config.figures)), dict[str, bytes]()
    for kind in ("pdf", "svg"):
        for title, content in _charts(history, scored, kind).items():
            files[_free_name(title, kind, files)] = content
    if scored and split:
        for title, exact, shown in _tables(scored, has_cuts=bool(config.thresholds)):
            files[_free_name(title, "csv", files)] = _as_csv(exact)
            files[_free_name(title, "tex", files)] = _as_latex(shown or exact)
        files["methods.md"] = methods(config, history, saved, split, scored).encode(errors="replace")
    paths, cure = [folder / name for name in files], "choose another --figures, or add --overwrite"
    outputs = Outputs("report", paths, inputs_of(config), config.overwrite, split.name if split else "", cure=cure)
    with writing(folder, "choose another --figures"), outputs.replacing():
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            write_atomically(folder / name, content)
    log.info("Wrote %d files of figures and tables in %s", len(files), folder)


def _free_name(title: str, ending: str, taken: Mapping[str, bytes]) -> str:
    stem = re.sub(r"[\W_]+", "_", title.lower()).strip("_")[:60]
    return f"{stem}.{ending}" if f"{stem}.{ending}" not in taken else f"{stem}_{len(taken)}.{ending}"


def _charts(history: History, scored: Scored | None, kind: str) -> dict[str, bytes]:
    drawn = charts.curve_charts(history, kind) if history.training else {}
    if scored:
        found, names = scored.findings, class_names(scored.model.spec)
        curves = charts.precision_recall_charts([(names[index], *curve) for index, curve in found.curves.items()], kind)
        drawn |= {f"Precision recall {number}": each for number, each in enumerate(curves.values(), 1)}
        if len(present := [row for row in found.rows if row.positives]) > _MOST_NAMED:
            drawn["Average precision"] = charts.ranked_ap_chart(np.array([row.ap for row in present]), kind)
        elif present:
            drawn["Average precision"] = charts.named_ap_chart(present, kind)
        drawn |= confusion_charts(scored.summary, kind)
        if scored.reliability:
            drawn["Reliability"] = charts.reliability_chart(scored.reliability, kind)
    return drawn


def _tables(scored: Scored, has_cuts: bool) -> Iterator[tuple[str, Table, Table | None]]:
    """Yield each table's title, its exact form, and any form that suits print better."""
    summary, rows = scored.summary, scored.findings.rows
    figures = [item for item in summary.items() if isinstance(item[1], int | float)]
    printed = [
        (_IN_WORDS.get(key) or key.replace("_", " ").replace("f1", "F1").replace(key[0], key[0].upper(), 1), value)
        for key, value in figures
        if key != "bootstrap" and not re.match(r"top\d+_", key)
    ]
    yield "Metrics", (["metric", "value"], figures), (["Metric", "Value"], printed)
    header = ["Class", "Positives", "AP", "AUC", "Precision", "Recall", "F1", "Threshold"]
    header = header if has_cuts else header[:-1]  # Otherwise the figures are not counted at the thresholds.
    shown = [[row.name, row.positives, *row.with_intervals()][: len(header)] for row in rows if row.positives]
    yield "Classes", (list(rows[0].as_mapping()), [list(row.as_mapping().values()) for row in rows]), (header, shown)
    if "questions" in summary:
        yield "Questions", question_table(summary), None
    for name, each in summary.get("questions", {}).items():
        counts = [[answer, *row] for answer, row in zip(each["answers"], each["confusion_matrix"], strict=True)]
        yield f"Confusion matrix of {name}", (["labelled / predicted", *each["answers"]], counts), None
    if scored.reliability:
        bins = [
            [int(cases), float(score), float(share)] for cases, score, share in zip(*scored.reliability, strict=True)
        ]
        yield "Reliability", (["cases", "mean_score", "share_present"], bins), None


def _as_csv(table: Table) -> bytes:
    text, (header, rows) = io.StringIO(newline=""), table
    write_rows(text, [header, *(["" if isinstance(c, float) and math.isnan(c) else c for c in row] for row in rows)])
    return text.getvalue().encode(errors="backslashreplace")


def _as_latex(table: Table) -> bytes:
    """It needs no package."""

    def line(cells: Sequence[Any]) -> str:
        texts = (f"{cell:.3f}" if isinstance(cell, float) else one_line(str(cell)) for cell in cells)
        return " & ".join(text.translate(_IN_LATEX) for text in texts) + r" \\"

    header, rows = table
    lines = [rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}", r"\hline", line(header), r"\hline", *map(line, rows)]
    return "\n".join([*lines, r"\hline", r"\end{tabular}", ""]).encode(errors="replace")
