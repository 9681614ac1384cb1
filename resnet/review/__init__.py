"""`resnet review`: likely wrong labels and the pictures to label next, as tables and as a page to decide on."""

import contextlib
import functools
import hashlib
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from resnet import images
from resnet.comm.world import World
from resnet.config.labels import is_present
from resnet.config.review import ReviewConfig
from resnet.errors import UserError
from resnet.guard import Outputs
from resnet.images.paths import read_file
from resnet.inference.outputs import check_output_folder, default_place, inputs_of, open_output, writing
from resnet.inference.weights import class_names
from resnet.prepare.corrections import COLUMNS, Correction
from resnet.records import Dataset
from resnet.records.catalog import key_of
from resnet.records.dictionary import Dictionary
from resnet.records.text import write_table
from resnet.review import page
from resnet.review.neighbours import Neighbours
from resnet.review.subject import Labelled, Subject, frozen_run, open_subject
from resnet.review.suspects import Doubt, doubted_classes, doubted_labels, left_out_spec
from resnet.review.unlabelled import Proposal, new_pictures, propose
from resnet.training.solving import left_out_logits

log = logging.getLogger(__name__)
_LEFT_OUT = "Each picture is scored by a head that was fitted without it, its copies and its group."
_FLATTERED = (
    "This model's backbone was fine-tuned, so its features may have learnt wrong training labels, and those are then "
    "missed. Only the head leaves each picture out. A run of `resnet fit` has no such bias."
)
_MOST_OTHER_LABELS = 30


def review(config: ReviewConfig, world: World) -> None:
    """Collective. The ranks share the backbone's work, and rank 0 does the rest."""
    run, outputs = world.on_root(lambda: (frozen_run(config.model_dir), _outputs(config)))
    subject = open_subject(config, run, world)
    earlier = world.on_root(lambda: subject.corrections(config.corrections, config.encoding))
    folder, decided = config.unlabelled, {each.image for each in earlier}
    paths = world.on_root(lambda: new_pictures(folder, subject, decided)) if folder else []
    labelled = subject.labelled(world)
    proposals = propose(paths, subject, labelled, config.to_label, world) if paths else []

    def finish() -> None:
        doubts = find_doubts(subject, labelled, config.suspects, earlier) if labelled and config.suspects else []
        questions = list(_about_doubts(doubts, subject, labelled)) if labelled else []
        _write(outputs, config, subject, earlier, questions, proposals)

    world.on_root(finish)


def find_doubts(subject: Subject, labelled: Labelled, count: int, earlier: Sequence[Correction]) -> list[Doubt]:
    """The likeliest first. What the `earlier` corrections have settled is not asked again."""
    if len(np.unique(units := labelled.rows["unit"])) < 2:
        raise UserError("all pictures are copies of one, or of one group, so no other can judge their labels")
    classes: dict[int, list[int]] = {}
    for each in earlier:
        if each.class_index is not None:
            classes.setdefault(key_of(each.image.encode(errors="surrogateescape")), []).append(each.class_index)
    keys, labels = labelled.rows["name"], labelled.labels
    rows = np.flatnonzero(np.isin(keys, np.array(list(classes), keys.dtype))).tolist()
    decided = [(row, index) for row in rows for index in classes[keys.item(row)]]
    spec = left_out_spec(subject.model.spec, len(labels), subject.is_single_label)
    blocks = left_out_logits(labelled.pooled, labels, spec, subject.positive_from, units, subject.texts(labels))
    if subject.is_single_label:
        return doubted_classes(blocks, labels, count, decided)
    return doubted_labels(blocks, Neighbours(labelled.pooled, labels, subject.positive_from, units), count, decided)


def _outputs(config: ReviewConfig) -> Outputs:
    if config.unlabelled and not Path(config.unlabelled).is_dir():
        raise UserError(f"--unlabelled={config.unlabelled} is not a folder; check the path")
    folder = Path(config.output) if config.output else default_place(config.model_dir, "review.csv").parent
    check_output_folder(folder)
    names = ["review.csv", "review.html", *["to_label.csv"] * bool(config.unlabelled)]
    inputs = inputs_of(config.scoring(config.model_dir), list(filter(None, [config.corrections])))
    return Outputs("review", [folder / name for name in names], inputs, config.overwrite).guard()


def _about_doubts(doubts: Sequence[Doubt], subject: Subject, labelled: Labelled) -> Iterator[page.Question]:
    for picture, index, is_labelled, score, instead in doubts:
        part, record = labelled.places[picture].tolist()
        split, dataset, _ = subject.parts[part]
        _, classes, values = labelled.labels[picture : picture + 1].listed()
        facts = {"class": index, "isLabelled": is_labelled, "score": round(score, 4), "instead": instead}
        present = classes[is_present(values, subject.positive_from)][:_MOST_OTHER_LABELS].tolist()
        load = functools.partial(_picture_in, dataset, record)
        yield page.Question(dataset.name_of(record), load, facts | {"split": split, "labels": present})


def _picture_in(dataset: Dataset, record: int) -> Image.Image:
    return images.load(dataset.read(record).image, page.SIDE, dataset.pending_conversion)


def _about_proposal(proposal: Proposal, subject: Subject) -> page.Question:
    def load() -> Image.Image:
        return images.load(read_file(proposal.path), page.SIDE, subject.model.spec.conversion)

    offered = [(index, round(score, 4)) for index, score in proposal.offered]
    return page.Question(proposal.path, load, {"offered": offered, "guessed": proposal.guessed})


def _write(
    outputs: Outputs,
    config: ReviewConfig,
    subject: Subject,
    earlier: Sequence[Correction],
    questions: Sequence[page.Question],
    proposals: Sequence[Proposal],
) -> None:
    table, html, *to_label = outputs.paths
    names, note = class_names(subject.model.spec), _LEFT_OUT if questions else ""
    if questions and subject.has_learnt_labels():
        log.warning("WARNING: %s", note := _FLATTERED)
    kinds = {"suspect": questions, "unlabelled": [_about_proposal(each, subject) for each in proposals]}
    content = page.render(_about_page(config, subject, earlier) | {"note": note}, kinds)
    rows = (
        [
            rank,
            image,
            names[facts["class"]],
            "present" if facts["isLabelled"] else "absent",
            facts["score"],
            facts["split"],
        ]
        + ([names[facts["instead"]]] if subject.is_single_label else [])
        for rank, (image, _, facts) in enumerate(questions, 1)
    )
    with writing(table.parent), outputs.replacing():
        with open_output(html) as file:
            file.write(content)
        header = ["rank", "image", "class", "label", "score", "split", *["instead"] * subject.is_single_label]
        write_table(table, header, rows)
        for path in to_label:
            guesses = (";".join(names[index] for index in each.guessed) for each in proposals)
            ranks, paths = range(1, len(proposals) + 1), (each.path for each in proposals)
            write_table(path, ["rank", "image", "guesses"], zip(ranks, paths, guesses, strict=True))
    chosen = f", and {len(proposals)} pictures to label to {to_label[0]}" if to_label else ""
    log.info("Wrote %d suspect labels to %s%s", len(questions), table, chosen)
    print(f"Open {html}, decide, and save corrections.csv. {_advice(subject)}")


def _advice(subject: Subject) -> str:
    refit = "with --corrections=corrections.csv and a new --model_dir"
    if subject.parts:
        return f"Then repeat your `resnet fit` {refit}, or your `resnet data build` with that and a new --output."
    return f"Then repeat your `resnet fit --dictionary` {refit}."


def _about_page(config: ReviewConfig, subject: Subject, earlier: Sequence[Correction]) -> dict[str, Any]:
    spec, top, dictionary = subject.model.spec, Path(config.model_dir).expanduser().resolve(), subject.dictionary
    cells = page.cells(_spelling(dictionary, index) for index in range(spec.class_num))
    images = page.cells(each.image for each in earlier)
    # Decisions are kept under this key. They outlast a new page of the same model and labels, and reach no other.
    key = ascii((top, subject.model.digest, [part.dataset.fingerprint for part in subject.parts]))
    return {
        "key": hashlib.sha256(key.encode()).hexdigest()[:32],
        "title": top.name,
        "advice": _advice(subject).replace("`", ""),
        "names": class_names(spec),
        "cells": cells,
        "columns": COLUMNS,
        "isSingleLabel": subject.is_single_label,
        "earlier": [
            [image, each.class_index, each.label, each.is_new] for image, each in zip(images, earlier, strict=True)
        ],
    }


def _spelling(dictionary: Dictionary | None, index: int) -> str:
    """A build must find this very class, so one whose name is another's too goes by its number."""
    with contextlib.suppress(ValueError):
        if dictionary and dictionary.index_of(name := dictionary.names[index]) == index:
            return name
    return str(index)
