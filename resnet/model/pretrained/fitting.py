"""Work out which network a set of named arrays belongs to, and check that they fit it exactly."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from resnet.checkpoints.file import MODEL, Checkpoint
from resnet.config.model import ModelSpec
from resnet.errors import UserError
from resnet.model.architectures import describe_network
from resnet.model.variables import Weights, variable_shapes
from resnet.parts.backbones import BACKBONES
from resnet.parts.backbones.blocks import BLOCKS
from resnet.parts.heads import HEADS
from resnet.parts.heads.linear import CLASSIFIER

_STEMS = {"mlimages": "init/init_conv/conv2d/kernel", "v1.5": "conv1/kernel"}
_DEEP_STEM = "conv1.6/kernel"
_MOST_LISTED = 5
OURS = "resnet-horovod"


@dataclass(frozen=True)
class Pretrained:
    spec: ModelSpec
    weights: Weights  # named and shaped as variable_shapes(spec); those of a backbone alone lack a head
    origin: str  # OURS, "tensorflow1", "timm" or "transformers"
    step: int | None = None  # updates made, where the file tells
    classifies: bool = True  # False for weights that came without a head
    is_zero_shot: bool = False  # True for a head that was made from class names alone
    digest: str = ""  # of the last layer, which tells two models of one step apart
    unfamiliar: Weights | None = None  # the statistics of `model.unfamiliar`, if `fit` made them
    cuts: np.ndarray | None = None  # the thresholds that an export carries, as logits
    # What its configuration asks for and is not built here, under the flag that must be given in its place.
    unmet: Mapping[str, str] = field(default_factory=dict)

    @property
    def is_ours(self) -> bool:
        return self.origin == OURS


def infer_spec(architecture: str, weights: Mapping[str, np.ndarray], source: str) -> ModelSpec:
    """The network whose variable names come closest, so that `fitted` lists only what is really wrong."""
    stem, head = _STEMS[architecture], f"{CLASSIFIER}/kernel"
    stem = _DEEP_STEM if _DEEP_STEM in weights else stem
    for name, rank in ((stem, 4), (head, 2)):
        if name not in weights or weights[name].ndim != rank or not weights[name].size:
            some = ", ".join(sorted(weights)[:3]) or "no variables"
            raise UserError(
                f"{source} is not a whole {architecture} ResNet: it has no usable {name} (it holds {some}); "
                "give a checkpoint of the ML-Images code, a timm ResNet with its head, "
                "or a model of transformers with its config.json"
            )
    mean, std = BACKBONES[architecture].mean, BACKBONES[architecture].std
    width, class_num = weights[stem].shape[-1], weights[head].shape[-1]
    candidates = [
        ModelSpec(architecture=architecture, depth=depth, width=width, class_num=class_num, mean=mean, std=std)
        for depth in BLOCKS
    ]
    return min(candidates, key=lambda spec: len(variable_shapes(spec).keys() ^ weights.keys()))


def fitted(spec: ModelSpec, weights: Mapping[str, np.ndarray], source: str) -> Weights:
    """Return the weights in float32 and in the network's order, or raise a UserError that lists what does not fit."""
    shapes = variable_shapes(spec)
    if problems := misfits(shapes, weights):
        raise UserError(
            f"{source} does not fit the {spec.architecture} ResNet-{spec.depth} that it most resembles: "
            f"{problems}; give the whole weights of a ResNet that docs/models.md lists"
        )
    return {name: np.ascontiguousarray(weights[name], np.float32) for name in shapes}


def check_network(checkpoint: Checkpoint, source: str) -> None:
    """A checkpoint names its backbone and head, and never loads their code by itself."""
    spec, plugins = checkpoint.spec, checkpoint.state.get("settings", {}).get("plugins")
    for registry, name in ((BACKBONES, spec.architecture), (HEADS, spec.head)):
        if name not in registry:
            raise UserError(
                f"{source} needs the {registry.kind} {name}, which is not registered; name its file in --plugins"
                + (f" (the run had --plugins={plugins})" if plugins else "")
            )
    if problems := misfits(variable_shapes(spec), checkpoint.group(MODEL)):
        raise UserError(
            f"{source} does not fit {describe_network(spec)} as it is now defined: {problems}; "
            "use the code that it was trained with"
        )


def misfits(shapes: Mapping[str, tuple[int, ...]], weights: Mapping[str, np.ndarray]) -> str:
    shared = [name for name in shapes if name in weights]
    problems = {
        "missing": [name for name in shapes if name not in weights],
        "unexpected": sorted(weights.keys() - shapes.keys()),
        "of another shape": [
            f"{name} is {list(weights[name].shape)}, not {list(shapes[name])}"
            for name in shared
            if weights[name].shape != shapes[name]
        ],
        "not finite": [name for name in shared if not np.isfinite(weights[name]).all()],
    }
    return "; ".join(_listing(kind, names) for kind, names in problems.items() if names)


def _listing(kind: str, names: list[str]) -> str:
    more = f", and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return re.sub(r"\s", " ", f"{len(names)} {kind} ({', '.join(names[:_MOST_LISTED])}{more})")
