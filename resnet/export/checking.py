"""Score a few pictures with an export, in its own runtime, and compare with `predict`. Imports TensorFlow."""

import contextlib
import dataclasses
import importlib.util
import io
import logging
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf
from PIL import Image

from resnet.comm.runtime import start_tensorflow
from resnet.comm.world import World
from resnet.config.export import ExportConfig
from resnet.errors import UserError
from resnet.evaluation.activation import probabilities
from resnet.images import BadImage
from resnet.inference import scoring, splits
from resnet.inference.engine import Engine
from resnet.inputs.decoding import decode_image
from resnet.inputs.selection import at_most
from resnet.inputs.viewing import evaluation_view
from resnet.model.pretrained import Pretrained
from resnet.records import BadRecord, Dataset

log = logging.getLogger(__name__)
_PICTURES = 3
# Runtimes that resize a picture themselves round a few pixels otherwise. Int8 has a measure of its own, in mAP.
_SAME_PIXELS, _OWN_RESIZING, _INT8 = 1e-3, 0.02, 0.3
_RUNTIMES = {"onnx": ["onnxruntime"], "torch": ["torch", "timm"]}
_IN_TORCH = """
import sys, numpy, torch
sys.path.insert(0, sys.argv[1])
from model import Classifier
classifier, pictures = Classifier(), numpy.load(sys.argv[2])
numpy.save(sys.argv[3], torch.cat([classifier.predict(each)["scores"] for each in pictures.values()]).numpy())
"""
Pixels = Sequence[np.ndarray]


def check_export(config: ExportConfig, model: Pretrained, export: bytes | Path) -> None:
    """Raise UserError if the export's scores are not those of `predict`."""
    if missing := [name for name in _RUNTIMES.get(config.kind, ()) if not importlib.util.find_spec(name)]:
        log.info("The export is not checked against `predict`, since %s is not installed", missing[0])
        return
    pictures, origin = _pictures(config, model)
    inputs: Sequence[object] = pictures
    spec, tolerance = model.spec, _OWN_RESIZING
    if config.kind == "litert" or not config.resize:
        pictures = inputs = [evaluation_view(tf.constant(each), spec).numpy() for each in pictures]
        spec, tolerance = dataclasses.replace(spec, view="squash"), _SAME_PIXELS
    elif config.kind == "savedmodel":
        if spec.conversion.picked_bands:
            log.info("The export is not checked against `predict`, since that needs files with the model's bands")
            return
        inputs, tolerance = list(map(_as_png, pictures)), _SAME_PIXELS
    engine = Engine(dataclasses.replace(model, spec=spec), start_tensorflow().threads)
    logits = np.concatenate([each for *_, each in engine.run(inputs, lambda each: each, _PICTURES, _refuse)])
    difference = np.abs(_RUNNERS[config.kind](export, pictures) - probabilities(logits, spec.activation)).max()
    if not difference <= (_INT8 if config.quantize else tolerance):
        cure = "drop --quantize" if config.quantize else "upgrade its runtime, or choose another --format"
        raise UserError(
            f"the export's scores differ from `predict`'s by {difference:.3g} on {origin}, "
            f"so nothing is written; {cure}"
        )
    log.info("Checked on %d %s: scores differ from `predict`'s by at most %.1g", len(pictures), origin, difference)


def _refuse(item: object, reason: str) -> None:
    raise UserError(f"cannot check the export: {reason}")


def _pictures(config: ExportConfig, model: Pretrained) -> tuple[list[np.ndarray], str]:
    with contextlib.suppress(UserError):  # The records may have moved, or the weights are other people's.
        settings, saved = config.scoring_settings(), scoring.saved_settings(config.model_dir)
        train, val = splits.train_and_val(settings, saved)
        if split := val or train:
            dataset = at_most(scoring.open_split(settings, saved, split, model.spec, World()), _PICTURES)
            if found := list(_readable(dataset)):
                return found, "validation pictures" if val else "training pictures"
    colours = np.random.default_rng(0).integers(0, 256, (_PICTURES, 6, 6, 3), np.uint8)
    return [np.asarray(Image.fromarray(each).resize((320, 240))) for each in colours], "generated pictures"


def _readable(dataset: Dataset) -> Iterator[np.ndarray]:
    with contextlib.closing(dataset):
        for number in range(len(dataset)):
            with contextlib.suppress(BadRecord, BadImage):
                yield decode_image(dataset.read(number).image, dataset.pending_conversion)


def _as_png(pixels: np.ndarray) -> bytes:
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG", compress_level=0)
    return file.getvalue()


def _in_tensorflow(folder: Path, pictures: Pixels) -> np.ndarray:
    return tf.saved_model.load(str(folder))(list(map(_as_png, pictures)))["scores"].numpy()


def _in_onnx_runtime(content: bytes, pictures: Pixels) -> np.ndarray:
    from resnet.export.int8.backbone import open_session

    session = open_session(content, start_tensorflow().threads)
    return np.concatenate([session.run(["scores"], {"images": each[None]})[0] for each in pictures])


def _in_litert(content: bytes, pictures: Pixels) -> np.ndarray:
    with warnings.catch_warnings(action="ignore"):  # It advises the package ai-edge-litert, which has the same code.
        run = tf.lite.Interpreter(model_content=content).get_signature_runner()
    return np.concatenate([run(images=each[None])["scores"] for each in pictures])


def _in_torch(folder: Path, pictures: Pixels) -> np.ndarray:
    """PyTorch and TensorFlow can crash in one process."""
    with tempfile.TemporaryDirectory() as work:
        given, scores = Path(work, "pictures.npz"), Path(work, "scores.npy")
        np.savez(given, *pictures)
        done = subprocess.run([sys.executable, "-B", "-c", _IN_TORCH, folder, given, scores], capture_output=True)
        if done.returncode:
            reason = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise UserError(f"timm cannot run the export ({reason}), so nothing is written; upgrade torch and timm")
        return np.load(scores)


_RUNNERS: dict[str, Callable[..., np.ndarray]] = {
    "savedmodel": _in_tensorflow,
    "onnx": _in_onnx_runtime,
    "litert": _in_litert,
    "torch": _in_torch,
}
