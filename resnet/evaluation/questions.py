"""The figures of a question that has one answer a picture. A model's answer is the one that it scores highest."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from resnet.config.model import ModelSpec, Question
from resnet.evaluation.table import PRESENT, ScoreTable

_MOST_IN_MATRIX = 100


def question_metrics(table: ScoreTable, spec: ModelSpec, names: Sequence[str]) -> dict[str, dict[str, Any]]:
    """All classes of a softmax model are one question, called `class`."""
    questions = spec.questions
    if spec.activation == "softmax" and not questions and spec.class_num <= _MOST_IN_MATRIX:
        questions = (Question("class", tuple(range(spec.class_num))),)
    found = {}
    for question in questions:
        scores, given = table.scores[:, question.classes], table.labels[:, question.classes] == PRESENT
        rows, count = given.sum(axis=1) == 1, len(question.classes)
        if rows.any():
            cells = given[rows].argmax(axis=1) * count + scores[rows].argmax(axis=1)
            matrix = np.bincount(cells, minlength=count**2).reshape(count, count)
            about = {"answers": question.answers(names), "confusion_matrix": matrix.tolist()}
            found[question.name] = figures_of(matrix, question.grades) | about
    return found


def figures_of(matrix: np.ndarray, grades: Sequence[float]) -> dict[str, Any]:
    """The matrix has a row for each given answer, and a column for each predicted one."""
    shares = matrix / matrix.sum()
    figures: dict[str, Any] = {"images": int(matrix.sum()), "accuracy": float(shares.trace())}
    if grades:
        distances = np.abs(np.subtract.outer(grades, grades))
        by_chance = shares.sum(axis=1) @ distances**2 @ shares.sum(axis=0)
        figures["mean_absolute_error"] = float((shares * distances).sum())
        figures["quadratic_kappa"] = float(1 - (shares * distances**2).sum() / by_chance) if by_chance else None
    return figures
