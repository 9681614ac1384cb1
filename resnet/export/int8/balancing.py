"""Rescale channels so that they suit 8 bits, without changing what the float model computes.

All channels of a value share one range, so a few large ones leave the others a handful of levels. Each channel is
divided by a factor, and the weights that read it are multiplied by the same, as in SmoothQuant (Xiao et al., 2023).
"""

from collections.abc import Mapping

import numpy as np
from onnx import NodeProto

from resnet.export.int8.editing import Editor, Region, attribute

_FLOOR = 0.01  # A channel that is silent in calibration counts as this share of the largest one.


def add_gains(editor: Editor, region: Region) -> None:
    """Put a multiplication wherever a value enters or leaves the region, to hold the factors there."""
    inside, results = {node.name for node in region.nodes}, region.results
    for value in sorted({layer.input[0] for layer in region.layers} - results):
        editor.insert_gain(value, [node for node in editor.readers(value) if node.name in inside])
    [output] = editor.model.graph.output
    for value in sorted(results):
        outside = [node for node in editor.readers(value) if node.name not in inside]
        if value == output.name:
            output.name = editor.insert_gain(value, outside)
        elif outside:
            editor.insert_gain(value, outside)


def rounded_values(editor: Editor, region: Region) -> list[str]:
    """What only a ReLU reads is rounded to the range of that ReLU's result, and so is left out."""
    values = region.results | {layer.input[0] for layer in region.layers}
    return [value for value in sorted(values) if [node.op_type for node in editor.readers(value)] != ["Relu"]]


def balance(editor: Editor, region: Region, peaks: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return what each value is now divided by. Call `add_gains` first. `peaks` has each channel's magnitude."""
    carriers = {node.name for node in region.carriers}
    factors: dict[str, np.ndarray] = {}
    nodes = [node for node in editor.nodes if node.name not in carriers]
    for group in _groups(region):
        writers = [node for node in nodes if node.output[0] in group]
        readers = [node for node in nodes if node.input[0] in group]
        weights = [_weight_peaks(editor, node) for node in readers if node.op_type != "Mul"]
        factor = _relative([peaks[value] for value in group if value in peaks])
        factor = np.sqrt(factor / _relative(weights) if weights else factor)  # Values and weights share the burden.
        per_channel = factor if any(node.op_type == "MatMul" for node in readers) else factor[:, None, None]
        for node in writers:
            if node.op_type == "Conv":
                editor.multiply(node.input[1], 1 / factor[:, None, None, None])
                editor.multiply(node.input[2], 1 / factor)
            else:
                editor.multiply(node.input[1], 1 / per_channel)
        for node in readers:
            laid_out = per_channel if node.op_type == "Mul" else editor.along_inputs(node, per_channel)
            editor.multiply(node.input[1], laid_out)
        factors |= dict.fromkeys(group, factor)
    return factors


def _groups(region: Region) -> list[frozenset[str]]:
    """Values that carriers join, such as a stage's shortcuts, must share their factors."""
    groups = {value: frozenset([value]) for value in region.results | {layer.input[0] for layer in region.layers}}
    for node in region.carriers:
        joined = frozenset[str]().union(*(groups[value] for value in (*node.input, *node.output)))
        groups |= dict.fromkeys(joined, joined)
    return sorted(set(groups.values()), key=min)  # The order is fixed, since it affects rounding.


def _weight_peaks(editor: Editor, layer: NodeProto) -> np.ndarray:
    """For each input channel, return the most that it takes of any output's range."""
    kernel = np.abs(editor.get(layer.input[1]))
    kernel = kernel.T if layer.op_type == "MatMul" else kernel.max(axis=(2, 3))
    shares = kernel / kernel.max(axis=1, keepdims=True).clip(1e-12)
    return shares.reshape(attribute(layer, "group", 1), -1, shares.shape[1]).max(axis=1).ravel()


def _relative(peaks: list[np.ndarray]) -> np.ndarray:
    largest = np.max(peaks, axis=0)
    return (largest / max(largest.max(), 1e-12)).clip(_FLOOR)
