"""The weights that a command names, with what its flags add to their description."""

import dataclasses
import hashlib
import logging
from pathlib import Path

import numpy as np

from resnet.checkpoints.choosing import choose
from resnet.comm.runtime import start_tensorflow
from resnet.config.inference import WeightsSettings
from resnet.config.model import ModelSpec
from resnet.errors import UserError
from resnet.inference import unfamiliar
from resnet.model.architectures import describe_network
from resnet.model.pretrained import Pretrained, load_weights
from resnet.model.variables import check_other_size, variable_shapes
from resnet.parts.plugins import load_plugins
from resnet.parts.views import VIEWS
from resnet.records.dictionary import read_dictionary

log = logging.getLogger(__name__)
_OVERRIDES = ("activation", "image_size", "view", "eval_crop", "interpolation", "eval_flips")
UNTUNED = (
    "This model was made from class names alone, so its thresholds are untuned: a score of 0.5 is only a guess. "
    "`resnet evaluate` tunes them on labelled pictures."
)


def read_model(settings: WeightsSettings) -> Pretrained:
    names = tuple(read_dictionary(Path(settings.dictionary), settings.encoding).names) if settings.dictionary else None
    if settings.plugins:
        start_tensorflow()
        load_plugins(settings.plugins)
    model = load_weights(choose(settings.model_dir, settings.checkpoint))
    if unmet := {flag: setting for flag, setting in model.unmet.items() if not getattr(settings, flag)}:
        raise UserError(
            f"{settings.model_dir} has {' and '.join(unmet.values())}, which is not built here, so its scores would "
            f"differ from its library's; choose what to use instead with {' and '.join(f'--{flag}' for flag in unmet)}"
            ", or fine-tune it with --pretrain_ckpt"
        )
    if names and len(names) != model.spec.class_num:
        raise UserError(
            f"{settings.dictionary} names {len(names)} classes, but the model has {model.spec.class_num}; "
            "give the dictionary that it was trained with"
        )
    check_other_size(model.spec, settings.image_size, "image_size")
    spec = dataclasses.replace(
        model.spec,
        class_names=names or model.spec.class_names,
        conversion=settings.conversion.filled_from(model.spec.conversion),
        eval_size=None if settings.image_size else model.spec.eval_size,
        **{name: value for name in _OVERRIDES if (value := getattr(settings, name))},
    )
    VIEWS[spec.view]  # This fails early if the view needs a plugin that is not loaded.
    digest = hashlib.sha256(b"".join(value.tobytes() for value in list(model.weights.values())[-2:])).hexdigest()[:16]
    model = dataclasses.replace(model, spec=spec, digest=digest)
    model = dataclasses.replace(model, unfamiliar=unfamiliar.read(run_folder(settings.model_dir), model))
    if not model.classifies:
        log.warning("%s has no classifier, so only its features mean anything", settings.model_dir)
        shapes = {name: shape for name, shape in variable_shapes(spec).items() if name not in model.weights}
        blank_head = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
        model = dataclasses.replace(model, weights=model.weights | blank_head)
    log.info("%s", describe(model))
    if model.is_zero_shot and not getattr(settings, "thresholds", None):
        log.warning(UNTUNED)
    return model


def run_folder(model_dir: str) -> Path:
    """The folder in which the run of a checkpoint keeps its settings and metrics."""
    path = Path(model_dir).expanduser()
    return path.parent if path.is_file() else path


def classifier(model: Pretrained) -> Pretrained:
    """The model, if it has scores to give."""
    if not model.classifies:
        raise UserError("these weights give features but no scores; train a head on them with --pretrain_ckpt")
    return model


def describe(model: Pretrained) -> str:
    spec, step = model.spec, "" if model.step is None else f", step {model.step:,}"
    size = f"{spec.eval_size or spec.image_size} px" + ("" if spec.view == ModelSpec.view else f" ({spec.view})")
    flags = spec.conversion.flags() and f", {spec.conversion.flags()}"
    return f"{describe_network(spec)}, {spec.class_num:,} classes, {spec.activation}, {size}{flags}{step}"


def class_names(spec: ModelSpec) -> tuple[str, ...]:
    return spec.class_names or tuple(map(str, range(spec.class_num)))
