"""cuDNN's fused attention, whose scores never reach memory. XLA no longer finds it by itself, but keeps its calls."""

import json
from collections.abc import Callable, Mapping, Sequence

import tensorflow as tf
from tensorflow import Tensor
from tensorflow.compiler.tf2xla.python import xla

from resnet.model import functional

_TYPES = {tf.bfloat16: "BF16", tf.float16: "F16"}
_WIDEST_HEAD, _HEAD_MULTIPLE = 128, 8
# For each product, under XLA's name for it, the axes along which its two operands are summed.
_FORWARD = {"bmm1": (3, 3), "bmm2": (3, 2)}
_BACKWARD = {"bmm1_grad_gemm1": (2, 2), "bmm1_grad_gemm2": (3, 2), "bmm2_grad_gemm1": (2, 2), "bmm2_grad_gemm2": (3, 3)}


def suits_cudnn(x: Tensor, heads: int) -> bool:
    width = x.shape[2] // (3 * heads)
    is_compiled = not tf.executing_eagerly() and x.shape.is_fully_defined()
    return is_compiled and x.dtype in _TYPES and width <= _WIDEST_HEAD and width % _HEAD_MULTIPLE == 0


def through_cudnn(x: Tensor, heads: int) -> Tensor:
    return functional.attention(x, heads, _attend)


@tf.custom_gradient
def _attend(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Callable[[Tensor], list[Tensor]]]:
    like = tf.TensorSpec(query.shape, query.dtype)
    y, log_sums = _call("__cudnn$fmhaSoftmax", _FORWARD, [query, key, value], [like, tf.TensorSpec(query.shape[:3])])
    return y, lambda dy: _call(
        "__cudnn$fmhaSoftmaxBackward", _BACKWARD, [query, key, value, log_sums, dy, y], [like] * 3
    )


def _call(
    target: str, products: Mapping[str, tuple[int, int]], operands: Sequence[Tensor], results: Sequence[tf.TensorSpec]
) -> list[Tensor]:
    batch, heads, count, width = operands[0].shape
    config = {
        "algorithm": {"math_type": "TENSOR_OP_MATH", "workspace_size": 0},
        "fmha_scale": width**-0.5,
        "max_seg_per_batch": 1,
        "is_flash_attention": True,
        "mask_type": "NO_MASK",
        "intermediate_tensor_shape": {
            "element_type": _TYPES[operands[0].dtype],
            "dimensions": [batch, heads, count, count],
            "layout": {"minor_to_major": [3, 2, 1, 0]},
            "is_dynamic_dimension": [False] * 4,
        },
    }
    for name, (left, right) in products.items():
        config[f"{name}_dot_dimension_numbers"] = {
            "lhs_contracting_dimensions": [left],
            "rhs_contracting_dimensions": [right],
            "lhs_batch_dimensions": [0, 1],
            "rhs_batch_dimensions": [0, 1],
        }
    workspace = tf.TensorSpec([0], tf.uint8)  # XLA gives it its size
    *found, _ = xla.custom_call_v2(
        target, operands, [*results, workspace], json.dumps({"cudnn_fmha_backend_config": config})
    )
    return [tf.ensure_shape(each, spec.shape) for each, spec in zip(found, results, strict=True)]
