"""Rounded weights shift the mean of each output. Take that shift out of its bias (Nagel et al., 2019)."""

from collections.abc import Mapping

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from onnx import NodeProto

from resnet.export.int8.editing import Editor, attribute
from resnet.export.int8.region import Region


def correct_biases(
    editor: Editor, region: Region, trial: Editor, means: Mapping[str, np.ndarray], factors: Mapping[str, np.ndarray]
) -> None:
    """`trial` is the model, quantised. The `means` of its values are from before they were divided by `factors`."""
    nodes = {node.name: node for node in trial.nodes}
    writers = {node.output[0]: node for node in trial.nodes}
    for layer in region.layers:
        levels, scales, _ = map(trial.get, writers[nodes[layer.name].input[1]].input)
        kernel, mean, factor = editor.get(layer.input[1]), means[layer.input[0]], factors[layer.input[0]]
        if layer.op_type == "Conv":
            taps = editor.along_inputs(layer, _tap_means(layer, mean) / factor[:, None, None])
            bias, shift = layer.input[2], ((levels * scales.reshape(-1, 1, 1, 1) - kernel) * taps).sum(axis=(1, 2, 3))
        else:
            [reader, *others] = editor.readers(layer.output[0])
            if others or reader.op_type != "Add" or not editor.is_constant(reader.input[1]):
                continue
            bias, shift = reader.input[1], (np.atleast_2d(mean).mean(axis=0) / factor) @ (levels * scales - kernel)
        editor.set(bias, editor.get(bias) - shift)


def _tap_means(conv: NodeProto, planes: np.ndarray) -> np.ndarray:
    """[channels, size, size]: what each weight meets on average, which on a small map is largely padding."""
    [size, _], [stride, _] = attribute(conv, "kernel_shape", [1, 1]), attribute(conv, "strides", [1, 1])
    margin = attribute(conv, "pads", [0])[0]
    windows = sliding_window_view(np.pad(planes, [(0, 0), (margin,) * 2, (margin,) * 2]), (size, size), axis=(1, 2))
    return windows[:, ::stride, ::stride].mean(axis=(1, 2))
