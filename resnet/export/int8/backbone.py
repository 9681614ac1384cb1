"""From a model's weights to its backbone in 8-bit integers."""

import copy
from typing import Any

from onnx import ModelProto, shape_inference
from onnxruntime.quantization import QDQQuantizer, QuantType, TensorsData

from resnet.errors import UserError
from resnet.export.int8.balancing import add_gains, balance, rounded_values
from resnet.export.int8.biases import correct_biases
from resnet.export.int8.calibration import Samples, calibrate, channel_statistics
from resnet.export.int8.editing import Editor, fold_batch_norms
from resnet.export.int8.region import Region, find_region
from resnet.export.onnx_model import Backbone, build_backbone
from resnet.model.architectures import describe_network
from resnet.model.pretrained import Pretrained

_LEAST_RANGE = 1e-3  # else a dead filter's scale is so fine that its bias fills the 32 bits of the sum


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
    """What `quantize_static` does after calibrating, which it would do on every core of the node."""
    options: dict[str, Any] = {"OpTypesToExcludeOutputQuantization": ["MatMul"]}
    if "Conv" in _operators(region):
        options["MinimumRealRange"] = _LEAST_RANGE
    quantizer = QDQQuantizer(
        shape_inference.infer_shapes(model),
        per_channel=True,
        reduce_range=True,  # without VNNI, x86 adds pairs of products in 16 bits, which 8-bit weights saturate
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
