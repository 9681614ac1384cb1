"""The weights that a command names, with what its flags add to their description."""

import dataclasses
import logging
from pathlib import Path

from resnet.config.inference import WeightsSettings
from resnet.config.model import ModelSpec
from resnet.errors import UserError
from resnet.model.pretrained import Pretrained, load_weights
from resnet.records.dictionary import read_dictionary

log = logging.getLogger(__name__)


def read_model(settings: WeightsSettings) -> Pretrained:
    names = tuple(read_dictionary(Path(settings.dictionary), settings.encoding).names) if settings.dictionary else None
    model = load_weights(settings.model_dir)
    if names and len(names) != model.spec.class_num:
        raise UserError(
            f"{settings.dictionary} names {len(names)} classes, but the model has {model.spec.class_num}; "
            "give the dictionary that it was trained with"
        )
    spec = dataclasses.replace(
        model.spec,
        class_names=names or model.spec.class_names,
        activation=settings.activation or model.spec.activation,
        image_size=settings.image_size or model.spec.image_size,
    )
    model = dataclasses.replace(model, spec=spec)
    log.info("%s", describe(model))
    return model


def describe(model: Pretrained) -> str:
    spec, step = model.spec, "" if model.step is None else f", step {model.step:,}"
    return (
        f"ResNet-{spec.depth} ({spec.architecture}), {spec.class_num:,} classes, "
        f"{spec.activation}, {spec.image_size} px{step}"
    )


def class_names(spec: ModelSpec) -> tuple[str, ...]:
    return spec.class_names or tuple(map(str, range(spec.class_num)))
