"""Find the questions among a data set's classes: groups such as `grade=0` to `grade=4`, with one answer a picture."""

import contextlib
import math
from collections.abc import Sequence

import numpy as np

from resnet.config.model import Question
from resnet.config.resolved import DataFacts
from resnet.errors import UserError, suggestion
from resnet.records.checks import listing
from resnet.records.dataset import Dataset
from resnet.records.dictionary import classes_by_question
from resnet.records.framing import BadRecord

_MOST_ANSWERS, _RECORDS_READ = 1000, 1000


def find_questions(dataset: Dataset) -> tuple[Question, ...]:
    """Names propose the questions, and a sample of the labels decides. A picture's answer may be unknown."""
    by_name = classes_by_question(() if dataset.single_label else dataset.class_names or ())
    found = {name: classes for name, classes in by_name.items() if 1 < len(classes) <= _MOST_ANSWERS}
    for number in np.random.default_rng(0).permutation(len(dataset))[:_RECORDS_READ] if found else ():
        with contextlib.suppress(BadRecord):
            record, labels = dataset.read(number), np.zeros(dataset.class_num)
            labels[record.indices] = record.values
            found = {name: classes for name, classes in found.items() if _is_one_answer(labels[classes])}
    return tuple(Question(name, tuple(classes)) for name, classes in found.items())


def _is_one_answer(labels: np.ndarray) -> bool:
    total = labels.clip(0).sum()
    return bool(abs(total - 1) < 0.01 or (not total and labels.min() < 0))


def questions_of(data: DataFacts, ordinal: str, activation: str) -> tuple[Question, ...]:
    """Return a new model's questions, with the order that --ordinal gives to some."""
    names = data.class_names or tuple(map(str, range(data.class_num)))
    questions = {each.name: each for each in data.questions if activation == "sigmoid"}
    asked = [entry.strip().partition("=") for entry in ordinal.split(",") if entry.strip()]
    if data.single_label and len(asked) == 1:  # Its one question has no name in the records.
        questions = {asked[0][0]: Question(asked[0][0], tuple(range(data.class_num)))}
    for name, _, order in asked:
        if name not in questions:
            known = suggestion(name, questions) or (f"; there are {listing(list(questions))}" if questions else "")
            raise UserError(
                f"--ordinal: {name!r} is no question with one answer a picture"
                f"{known or '; name its column in --tag_column, and use a loss other than softmax'}"
            )
        questions[name] = _ordered(questions[name], questions[name].answers(names), order.split(":") if order else ())
    return tuple(questions.values())


def _ordered(question: Question, answers: Sequence[str], order: Sequence[str]) -> Question:
    places = {answer.strip().casefold(): float(place) for place, answer in enumerate(order)}
    try:
        grades = [places[answer.casefold()] if order else float(answer) for answer in answers]
    except (KeyError, ValueError):
        grades = []
    if len(set(grades)) < len(answers) or not all(map(math.isfinite, grades)):
        raise UserError(
            f"--ordinal needs the order of the answers to {question.name!r}; list them all from the lowest up, "
            f"as in --ordinal={question.name}=LOW:MIDDLE:HIGH; they are {listing(list(answers), 12)}"
        )
    ranked = sorted(zip(grades, question.classes, strict=True))
    return Question(question.name, tuple(index for _, index in ranked), tuple(grade for grade, _ in ranked))
