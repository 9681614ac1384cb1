"""From a model's weights to its backbone in 8-bit integers: measure its values, round them, and correct the biases."""

import copy
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.lib.stride_tricks import sliding_window_view
from onnx import ModelProto, NodeProto, shape_inference
from onnxruntime.quantization import CalibrationDataReader, MinMaxCalibrater, QDQQuantizer, QuantType, TensorsData

from resnet.errors import UserError
from resnet.export.int8.balancing import add_gains, balance, rounded_values
from resnet.export.int8.editing import Editor, Region, attribute, find_region, fold_batch_norms
from resnet.export.onnx_model import PLANES, Backbone, build_backbone
from resnet.model.architectures import describe_network
from resnet.model.pretrained import Pretrained

_LEAST_RANGE = 1e-3  # Without it, a dead filter's scale is so fine that its bias fills the 32 bits of the sum.
Samples = Callable[[], Iterator[np.ndarray]]  # Each call gives the same batches of one picture's normalised planes.


def quantize_backbone(model: Pretrained, samples: Samples, threads: int) -> Backbone:
    backbone = build_backbone(model)
    editor = Editor(backbone.onnx)
    fold_batch_norms(editor)
    region = find_region(editor)
    if not region.layers:
        raise UserError(f"{describe_network(model.spec)} has no layer to quantise after its first; drop --quantize")
    add_gains(editor, region)
    peaks, means = channel_statistics(editor.model, rounded_values(editor, region), samples, threads)
    factors = balance(editor, region, peaks)
    ranges = calibrate(editor.model, _operators(region), samples, threads)
    correct_biases(editor, region, Editor(_quantized(editor.model, region, ranges)), means, factors)
    return Backbone(_quantized(editor.model, region, ranges), backbone.shape)


def _operators(region: Region) -> list[str]:
    return sorted({node.op_type for node in region.nodes})


def _quantized(model: ModelProto, region: Region, ranges: TensorsData) -> ModelProto:
    """Do the second half of `quantize_static`, whose own calibration would take every core of the node."""
    options: dict[str, Any] = {"OpTypesToExcludeOutputQuantization": ["MatMul"]}
    if "Conv" in _operators(region):
        options["MinimumRealRange"] = _LEAST_RANGE
    quantizer = QDQQuantizer(
        shape_inference.infer_shapes(model),
        per_channel=True,
        reduce_range=True,  # Without VNNI, x86 adds pairs of products in 16 bits, which 8-bit weights saturate.
        weight_qType=QuantType.QInt8,
        activation_qType=QuantType.QUInt8,
        tensors_range=copy.deepcopy(ranges),
        nodes_to_quantize=[node.name for node in region.nodes],
        nodes_to_exclude=[],
        op_types_to_quantize=_operators(region),
        extra_options=options,
    )
    quantizer.quantize_model()
    quantizer.model.topological_sort()
    return quantizer.model.model


def open_session(model: bytes | str, threads: int) -> onnxruntime.InferenceSession:
    """Left to itself, ONNX Runtime starts a thread for each core of the node, whatever the job was given."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # Decoding needs the cores too.
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def channel_statistics(
    model: onnx.ModelProto, values: Sequence[str], samples: Samples, threads: int
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """For each value, return its channels' largest magnitudes, and its mean over the pictures."""
    model.graph.output.extend(onnx.ValueInfoProto(name=value) for value in values)
    session = open_session(model.SerializeToString(), threads)
    del model.graph.output[-len(values) :]
    peaks: dict[str, np.ndarray] = {}
    means: dict[str, np.ndarray] = {}
    for count, planes in enumerate(samples(), start=1):
        for value, found in zip(values, session.run(values, {PLANES: planes}), strict=True):
            axes = (0, 2, 3) if found.ndim == 4 else tuple(range(found.ndim - 1))
            peaks[value] = np.maximum(peaks.get(value, 0), np.abs(found).max(axis=axes))
            if not np.isfinite(peaks[value]).all():
                raise UserError("the model computes values that are not finite; export an earlier --checkpoint")
            means[value] = means.get(value, 0) + (found[0] - means.get(value, 0)) / count
    return peaks, means


def calibrate(model: onnx.ModelProto, operators: Sequence[str], samples: Samples, threads: int) -> TensorsData:
    """The least and the greatest of each value. Clipping the rare large ones would cost more than it gains."""

    class Calibrater(MinMaxCalibrater):
        def create_inference_session(self) -> None:
            self.infer_session = open_session(self.augmented_model_path, threads)

    class Reader(CalibrationDataReader):
        feeds = ({PLANES: planes} for planes in samples())

        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(self.feeds, None)

    try:
        with tempfile.TemporaryDirectory(prefix="resnet-int8-") as folder:
            onnx.save(model, path := Path(folder, "float.onnx"))
            calibrater = Calibrater(path, operators, str(Path(folder, "measuring.onnx")))
            calibrater.augment_graph()
            calibrater.create_inference_session()
    except OSError as error:
        raise UserError(
            f"cannot write a temporary copy of the model ({error.strerror}); set TMPDIR to a folder with room"
        ) from None
    calibrater.collect_data(Reader())
    return calibrater.compute_data()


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
    """Return each weight's mean input, as [channels, size, size]. On a small map much of it is padding."""
    [size, _], [stride, _] = attribute(conv, "kernel_shape", [1, 1]), attribute(conv, "strides", [1, 1])
    margin = attribute(conv, "pads", [0])[0]
    windows = sliding_window_view(np.pad(planes, [(0, 0), (margin,) * 2, (margin,) * 2]), (size, size), axis=(1, 2))
    return windows[:, ::stride, ::stride].mean(axis=(1, 2))
