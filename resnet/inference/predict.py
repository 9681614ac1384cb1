"""`resnet predict` and `resnet features`: run a model over image files and write what it gives."""

import logging
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from resnet.comm.runtime import start_tensorflow
from resnet.config.predict import FeaturesConfig, ImageSettings, PredictConfig
from resnet.errors import UserError
from resnet.inference import formats
from resnet.inference.listing import Entry, find_images, is_list
from resnet.inference.outputs import encode, one_line, open_output, refuse_overwriting
from resnet.inference.selection import Selector
from resnet.inference.weights import classifier, read_model
from resnet.model.pretrained import Pretrained
from resnet.progress import ProgressBar

log = logging.getLogger(__name__)
Batches = Iterable[tuple[list[Entry], np.ndarray, np.ndarray]]  # entries, features, logits
_ORIGINAL_RESULT = "label_pred.txt"


def predict(config: PredictConfig, arguments: Sequence[str]) -> None:
    is_original = bool(config.top_k_pred) or _has_original_flags(config)
    kind = config.format or config.chosen_format({".jsonl": "jsonl", ".json": "jsonl", ".csv": "csv"}, is_original)
    output = config.output or config.result or (_ORIGINAL_RESULT if is_original and not config.format else None)
    entries = _checked_entries(config, arguments, output, config.thresholds)
    with open_output(output) as file:
        model = classifier(read_model(config))
        selector = Selector(model, config.top_k or config.top_k_pred, config.threshold, config.thresholds)
        file.write(encode(formats.CSV_HEADER if kind == "csv" else ""))
        for batch, _, logits in _run(model, entries, config.batch_size, kind == "original"):
            for entry, labels in zip(batch, selector.labels(logits), strict=True):
                file.write(encode(formats.PREDICTION_FORMATS[kind](entry.name, labels)))
            file.flush()
    _announce(output)


def extract_features(config: FeaturesConfig, arguments: Sequence[str]) -> None:
    kind = config.format or config.chosen_format({".npy": "npy", ".npz": "npz"}, _has_original_flags(config))
    output = config.output or config.result
    if kind in ("npy", "npz") and output in (None, "-"):
        raise UserError(f"--format={kind} needs a file; add --output=features.{kind}")
    entries = _checked_entries(config, arguments, output)
    with open_output(output) as file:
        batches = _run(read_model(config), entries, config.batch_size, kind == "original")
        if kind in ("npy", "npz"):
            _write_array(file, batches, Path(str(output)), kind)
        else:
            for batch, features, _ in batches:
                rows = zip(batch, features, strict=True)
                file.writelines(encode(formats.feature_line(*row, with_label=kind == "original")) for row in rows)
                file.flush()
    _announce(output)


def _has_original_flags(config: ImageSettings) -> bool:
    return bool(config.result or (config.images and not config.list and is_list(config.images)))


def _checked_entries(
    config: ImageSettings, arguments: Sequence[str], output: str | None, *other_inputs: str | None
) -> Iterator[Entry]:
    inputs = [config.model_dir, config.dictionary, config.list, config.images, *arguments, *other_inputs]
    refuse_overwriting(output, inputs)
    return find_images(config, arguments)


def _run(model: Pretrained, entries: Iterable[Entry], batch_size: int, as_original: bool) -> Batches:
    threads = start_tensorflow().threads
    from resnet.inference.engine import Engine

    started, unreadable = time.monotonic(), 0

    def report(entry: Entry, reason: str) -> None:
        nonlocal unreadable
        unreadable += 1
        log.warning("%s", one_line(f"{entry.place}cannot read {entry.name}: {reason}"))

    with ProgressBar("Predicting", "images", beside_results=True) as progress:
        for outputs in Engine(model, threads, as_original).run(entries, lambda entry: entry.path, batch_size, report):
            yield outputs
            progress.advance(len(outputs.items))
    if not progress.done:
        problem = f"none of the {unreadable} images could be read" if unreadable else "no images were found"
        raise UserError(f"{problem}; check the paths (--images=DIR names the folder that those of --list count from)")
    log.info("%d images in %.1f s, %d unreadable", progress.done, time.monotonic() - started, unreadable)


def _write_array(file: BinaryIO, batches: Batches, output: Path, kind: str) -> None:
    """The number of rows is known only at the end, so they wait on disk, not in memory."""
    paths: list[str] = []
    with tempfile.TemporaryFile(dir=output.parent) as rows:
        for batch, features, _ in batches:
            paths += [entry.name for entry in batch]
            rows.write(features.tobytes())
        rows.flush()
        array = np.memmap(rows, np.float32, "r").reshape(len(paths), -1)
        if kind == "npz":
            np.savez(file, features=array, paths=np.array(paths))
            return
        np.save(file, array)
    with open_output(output.with_suffix(".paths.txt")) as beside:
        beside.writelines(encode(f"{one_line(path)}\n") for path in paths)


def _announce(output: str | None) -> None:
    if output not in (None, "-"):
        log.info("Wrote %s", output)
