"""PyTorch's tensors in our names and layouts."""

from collections.abc import Callable, Container, Mapping
from pathlib import Path

import numpy as np

from resnet.config.model import ModelSpec
from resnet.errors import UserError
from resnet.model.pretrained import hub
from resnet.model.pretrained.fitting import Pretrained, misfits
from resnet.model.structure import structure_of
from resnet.model.variables import Weights
from resnet.parts.backbones import BACKBONES

NORM_NAMES = {"weight": "gamma", "bias": "beta", "running_mean": "moving_mean", "running_var": "moving_variance"}
_ROWS_AT_A_TIME = 32


def converted(
    tensors: Mapping[str, np.ndarray], layer_of: Callable[[str], str | None], parameters: Container[str] = ()
) -> Weights:
    """Convolutions, linear layers and norms; `parameters` stay as they are."""
    arrays = {}
    for name, tensor in tensors.items():
        module, _, kind = name.removeprefix("module.").rpartition(".")
        if (layer := layer_of(module)) is None:
            continue
        array = tensor.astype(np.float32, copy=False)
        if (parameter := f"{layer}.{kind}/value".lstrip(".")) in parameters:
            arrays[parameter] = array
        elif array.ndim in (2, 4):
            arrays[f"{layer}/kernel"] = _transposed(array) if array.ndim == 2 else array.transpose(2, 3, 1, 0)
        else:
            is_norm = tensors.get(f"{name.removesuffix(kind)}weight", array).ndim == 1
            arrays[f"{layer}/{NORM_NAMES.get(kind, kind) if is_norm else kind}"] = array
    return arrays


def _transposed(matrix: np.ndarray) -> np.ndarray:
    """A few rows at a time stay in the processor's cache, which is three times as fast as NumPy's own copy."""
    result = np.empty(matrix.shape[::-1], matrix.dtype)
    for start in range(0, len(matrix), _ROWS_AT_A_TIME):
        result[:, start : start + _ROWS_AT_A_TIME] = matrix[start : start + _ROWS_AT_A_TIME].T
    return result


def read_backbone(path: Path, spec: ModelSpec) -> Pretrained:
    """For a backbone that is plugged in."""
    structure = structure_of(spec)
    arrays = converted(hub.read_tensors(path), BACKBONES[spec.architecture].weight_names, structure.distributions)
    shapes = {name: shape for name, shape in structure.shapes.items() if name not in structure.head}
    if problems := misfits(shapes, arrays):
        raise UserError(
            f"{path} does not fit the backbone {spec.architecture}: {problems}; let its weight_names give the layer "
            "for each module, and None for one to leave out, such as the classifier"
        )
    return Pretrained(spec, {name: np.ascontiguousarray(arrays[name]) for name in shapes}, "timm")
