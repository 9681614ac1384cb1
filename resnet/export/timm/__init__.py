"""`--format=torch`: a folder that timm loads, and a PyTorch module for what timm lacks. It needs no PyTorch."""

import json
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from resnet.config.model import ModelSpec
from resnet.errors import UserError
from resnet.export.description import TORCH_DESCRIPTION, description
from resnet.export.timm.card import model_card
from resnet.export.timm.networks import Network, as_timm
from resnet.inference.weights import class_names
from resnet.model.architectures import describe_network
from resnet.model.frozen import single_backbones
from resnet.model.pretrained import Pretrained, hub
from resnet.model.structure import structure_of
from resnet.model.variables import Weights
from resnet.parts.backbones.transformers import TRANSFORMERS, usual_shape
from resnet.parts.heads import HEADS
from resnet.parts.heads.kernel import layout
from resnet.parts.views import VIEWS

_CROP_MODES = {"crop": "center", "pad": "border"}


def write_timm_folder(model: Pretrained, model_dir: str, folder: Path) -> None:
    spec, structure = model.spec, structure_of(model.spec)
    if spec.head not in HEADS.built_in() or spec.view not in VIEWS.built_in():
        raise UserError(f"{describe_network(spec)} has a head or view of your own, which PyTorch lacks; export ONNX")
    backbones = single_backbones(spec, model.weights)
    networks = [as_timm(*each, with_head=model.classifies and not spec.second) for each in backbones]
    for (own, _), network, place in zip(backbones, networks, (folder, folder / "second"), strict=False):
        place.mkdir(exist_ok=True)
        _save(network.tensors, place / hub.WEIGHTS_FILE)
        (place / hub.CONFIG_FILE).write_text(json.dumps(_config(own, network), indent=2) + "\n")
    _save(
        {name: model.weights[name] for name in structure.head} | (model.unfamiliar or {}), folder / "head.safetensors"
    )
    of_module = {
        "head": spec.head,
        "size": spec.eval_shape,
        "epsilons": [_epsilon(each) for each, _ in backbones],
        "pairs": layout(2 * structure.feature_count, spec.prototypes)[1] if spec.random_features else [],
    }
    (folder / TORCH_DESCRIPTION).write_text(json.dumps(description(model) | of_module) + "\n")
    (folder / "model.py").write_bytes(resources.files(__package__).joinpath("classifier.py").read_bytes())
    card = model_card(model, model_dir, has_head=networks[0].has_head)
    (folder / "README.md").write_bytes(card.encode(errors="replace"))


def _epsilon(spec: ModelSpec) -> float | None:
    """No argument of timm sets that of a transformer's layer norms."""
    is_transformer = spec.architecture in TRANSFORMERS
    return (spec.transformer or usual_shape(spec.architecture, spec.width)).epsilon if is_transformer else None


def _save(tensors: Weights, path: Path) -> None:
    laid_out = {name: np.ascontiguousarray(value, np.float32) for name, value in tensors.items()}
    path.write_bytes(safetensors.numpy.save(laid_out, {"format": "pt"}))


def _config(spec: ModelSpec, network: Network) -> dict[str, Any]:
    classes = spec.class_num if network.has_head else 0
    preprocessing = {
        "input_size": [3, *spec.eval_shape],
        "fixed_input_size": spec.architecture in TRANSFORMERS,
        "interpolation": spec.interpolation.removesuffix("-antialias"),
        "crop_pct": spec.eval_crop if spec.view.endswith("crop") else 1.0,
        "crop_mode": _CROP_MODES.get(spec.view, "squash"),
        "mean": spec.mean,
        "std": spec.std,
    }
    return {
        "architecture": network.name,
        "num_classes": classes,
        "model_args": network.arguments,
        "label_names": class_names(spec),
        "problem_type": "single_label_classification" if spec.activation == "softmax" else "multi_label_classification",
        "pretrained_cfg": preprocessing | {"num_classes": classes, **network.ends},
    }
