"""The weights of a new run are pretrained where they fit, and otherwise new."""

import collections
import contextlib
import dataclasses
import logging
from collections.abc import Callable, Hashable, Iterator, Sequence

import numpy as np

from resnet.checkpoints.choosing import choose
from resnet.config.model import BACKBONE_FIELDS, SECOND, ModelSpec
from resnet.config.resolved import DataFacts, Run
from resnet.config.train import TrainConfig
from resnet.errors import UserError
from resnet.model.architectures import describe_network
from resnet.model.pretrained import Pretrained, load_weights
from resnet.model.structure import structure_of
from resnet.model.variables import Weights, initial_value
from resnet.parts.backbones import BACKBONES
from resnet.parts.backbones.transformers import TRANSFORMERS
from resnet.parts.heads.kernel import KERNEL
from resnet.training.setup.resolve import model_spec

log = logging.getLogger(__name__)
_BACKBONE_FLAGS = {"architecture": "architecture", "depth": "resnet_size", "width": "width"}
_latest: dict[Hashable, Pretrained] | None = None  # Within `reading_once`, it holds the model that was read last.


@contextlib.contextmanager
def reading_once() -> Iterator[None]:
    """Within this, asking for the same pretrained weights again gives the same arrays, which nobody may change."""
    global _latest
    _latest = {}
    try:
        yield
    finally:
        _latest = None


def release_pretrained() -> None:
    if _latest:
        _latest.clear()


def read_pretrained(asked: TrainConfig, data: DataFacts) -> Pretrained | None:
    if asked.restore and not asked.pretrain_ckpt:
        raise UserError(
            f"--restore is set, but {asked.model_dir} has no checkpoint; give --pretrain_ckpt, or drop --restore"
        )
    if asked.second_backbone and (not asked.pretrain_ckpt or asked.restore is False):
        raise UserError("--second_backbone joins a pretrained first one; start from that with --pretrain_ckpt")
    if not asked.pretrain_ckpt:
        return None
    if asked.restore is False:
        log.warning("--restore=False, so --pretrain_ckpt is not read and training starts from new weights")
        return None
    is_plugged_in = asked.architecture not in (None, *BACKBONES.built_in())
    source = choose(asked.pretrain_ckpt, asked.checkpoint)
    plugged_in, latest = model_spec(asked, data) if is_plugged_in else None, {} if _latest is None else _latest
    if (key := (source, plugged_in, asked.second_backbone)) not in latest:
        latest.clear()
        first = load_weights(source, plugged_in)
        latest[key] = with_second(first, load_weights(asked.second_backbone)) if asked.second_backbone else first
    return latest[key]


def with_second(first: Pretrained, second: Pretrained) -> Pretrained:
    """Return the pair. It keeps the first one's head only if that was trained with this very second backbone."""
    for model, flag in ((first, "pretrain_ckpt"), (second, "second_backbone")):
        if model.spec.architecture not in TRANSFORMERS:
            raise UserError(
                f"two backbones must both be transformers, but --{flag} is {describe_network(model.spec)}; "
                f"give a model of type {', '.join(TRANSFORMERS)}, or drop --second_backbone"
            )
    if second.is_ours:  # Only the first one's training pictures are kept out of later scores.
        raise UserError("--second_backbone takes a model of transformers; give a checkpoint as --pretrain_ckpt instead")
    spec = ModelSpec(class_num=1, **{name: getattr(second.spec, name) for name in BACKBONE_FIELDS})
    added = {SECOND + name: value for name, value in _backbone_weights(second).items()}
    if first.spec.second == spec and all(np.array_equal(first.weights[name], added[name]) for name in added):
        return first
    kept = {name: value for name, value in _backbone_weights(first).items() if not name.startswith(SECOND)}
    pair = dataclasses.replace(first.spec, second=spec)
    return dataclasses.replace(first, spec=pair, weights=added | kept, classifies=False)


def _backbone_weights(model: Pretrained) -> Weights:
    head = structure_of(model.spec).head
    return {name: value for name, value in model.weights.items() if name not in head}


def first_weights(
    asked: TrainConfig, run: Run, pretrained: Pretrained | None, label_counts: Callable[[float], np.ndarray]
) -> Weights:
    structure = structure_of(run.spec)
    weights, kept_classes = _kept_weights(asked, run.spec, pretrained) if pretrained else ({}, {})
    if not pretrained and (run.settings.freeze_stages or asked.freeze_bn):
        log.warning("WARNING: without --pretrain_ckpt, the frozen variables keep their random starting values")
    if asked.zero_init_residual and not pretrained:
        weights = {name: np.zeros(structure.shapes[name], np.float32) for name in structure.branch_ends}
        if structure.has_open_branches or not weights:
            log.warning(
                "WARNING: --zero_init_residual reaches only branches of layers.add that end in conv, norm or dense"
            )
    if asked.head_bias == "frequency" and not all(name in weights for name in structure.head):
        if not structure.classifier:
            raise UserError(
                f"--head_bias=frequency needs a head that ends in layers.dense, unlike {run.spec.head}; drop it"
            )
        counts = label_counts(run.inputs.counted_from)
        weights[f"{structure.classifier}/bias"] = frequency_bias(counts, run.data.count, run.spec.activation)
    weights = {
        name: weights[name] if name in weights else initial_value(name, structure, asked.random_seed)
        for name in structure.shapes
    }
    if pretrained and kept_classes:
        for name in class_variables(run.spec):
            weights[name][..., list(kept_classes)] = pretrained.weights[name][..., list(kept_classes.values())]
    return weights


def frequency_bias(positives: np.ndarray, count: int, activation: str) -> np.ndarray:
    """Return the bias with which an untrained head predicts each class's frequency. Half a count keeps it finite."""
    frequency = (np.minimum(positives, count) + 0.5) / (count + 1)
    return np.log(frequency if activation == "softmax" else frequency / (1 - frequency)).astype(np.float32)


def _kept_weights(asked: TrainConfig, spec: ModelSpec, pretrained: Pretrained) -> tuple[Weights, dict[int, int]]:
    """Return the variables that are kept whole, and if the classes differ, the old index of each class of ours."""
    theirs, ours, weights = pretrained.spec, structure_of(spec), dict(pretrained.weights)
    mismatches = [
        f"--{flag} is {getattr(spec, field)} but the weights have {getattr(theirs, field)}"
        for field, flag in _BACKBONE_FLAGS.items()
        if getattr(spec, field) != getattr(theirs, field)
    ]
    if mismatches:
        mismatches = mismatches[:1] if spec.architecture != theirs.architecture else mismatches
        raise UserError(
            f"{asked.pretrain_ckpt} does not fit: {', '.join(mismatches)}; drop those flags to use the weights' own"
        )
    resized = [name for name, shape in ours.shapes.items() if name in weights and weights[name].shape != shape]
    if stuck := [name for name in resized if name not in ours.head]:
        raise UserError(f"{stuck[0]} in {asked.pretrain_ckpt} has another shape; use --image_size={theirs.image_size}")
    log.info("Starting from the weights of %s", asked.pretrain_ckpt)
    backbone = {name: weights[name] for name in ours.shapes if name not in ours.head}
    are_renamed = theirs.class_names and spec.class_names and theirs.class_names != spec.class_names
    by_class = class_variables(spec) if are_renamed and pretrained.is_ours else []
    kept = match_classes(theirs.class_names or (), spec.class_names or ()) if by_class else {}
    if not any(name in weights for name in structure_of(theirs).head):
        reason = "there is a second backbone now" if theirs.second else "the weights have none"
    elif theirs.head != spec.head:
        reason = f"the weights have the head {theirs.head}"
    elif spec.head == KERNEL and (asked.max_iter == 0 or (are_renamed and len(kept) < spec.class_num)):
        reason = "it is solved for these records"
    elif spec.head == KERNEL and not theirs.random_features:
        reason = "theirs holds the features of its training pictures"
    elif theirs.class_num != spec.class_num and not kept:
        reason = f"the weights have {theirs.class_num} classes and the data {spec.class_num}"
    elif are_renamed and not kept:
        reason = "the classes have other names"
    elif set(resized) - set(by_class) or not all(name in weights for name in ours.head):
        reason = "the weights have none that fits"
    elif asked.restore:
        reason = "--restore never keeps it"
    elif kept:
        log.info(
            "Kept the head's weights of %d classes, matched by name; new: %d, left behind: %d",
            *(len(kept), spec.class_num - len(kept), theirs.class_num - len(kept)),
        )
        return {name: weights[name] for name in ours.shapes if name not in by_class}, kept
    else:
        return weights, {}
    log.info("The head is made anew: %s", reason)
    return backbone, {}


def match_classes(theirs: Sequence[str], ours: Sequence[str]) -> dict[int, int]:
    """Map our indices to theirs. A unique name matches exactly, or else apart from case and spacing."""
    matches: dict[int, int] = {}
    for form in (str, lambda name: " ".join(name.replace("_", " ").casefold().split())):
        old = _unique(dict(enumerate(theirs)), form, set(matches.values()))
        new = _unique(dict(enumerate(ours)), form, set(matches))
        matches |= {index: old[name] for name, index in new.items() if name in old}
    return matches


def _unique(names: dict[int, str], form: Callable[[str], str], taken: set[int]) -> dict[str, int]:
    forms = {index: form(name) for index, name in names.items() if index not in taken}
    counts = collections.Counter(forms.values())
    return {name: index for index, name in forms.items() if counts[name] == 1}


def class_variables(spec: ModelSpec) -> list[str]:
    """Name the variables whose last axis is the classes, or none if the head depends on the classes in other ways."""
    structure, larger = structure_of(spec), structure_of(dataclasses.replace(spec, class_num=spec.class_num + 1))
    changed = [name for name, shape in structure.shapes.items() if larger.shapes.get(name) != shape]
    own = {f"{structure.classifier}/kernel", f"{structure.classifier}/bias"}
    return changed if set(changed) == own and larger.shapes.keys() == structure.shapes.keys() else []
