"""How a network is computed. That is chosen once, from the settings and the device, before the network is made."""

import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import tensorflow as tf

from resnet.comm import launcher
from resnet.comm.runtime import may_fuse_attention
from resnet.config.execution import PLAIN, FastPaths, InferenceSettings
from resnet.config.model import ModelSpec
from resnet.config.resolved import Run
from resnet.errors import UserError
from resnet.model.kernels import library
from resnet.model.kernels.ops import Kernels
from resnet.model.structure import structure_of

log = logging.getLogger(__name__)
# /proc/cpuinfo has these names for the instructions, on x86 and on ARM.
_HALF_INSTRUCTIONS = {
    "bfloat16": {"avx512_bf16", "amx_bf16", "bf16"},
    "float16": {"avx512_fp16", "amx_fp16", "asimdhp"},
}


@dataclass(frozen=True, kw_only=True)
class Backend:
    """The default is TensorFlow's plain ops in float32. They have a gradient and can be exported."""

    dtype: tf.DType = tf.float32  # Activations have this type, and weights stay in float32.
    layout: str = "NHWC"
    kernels: Kernels | None = None  # Our CPU kernels need known shapes, so inference on them runs eagerly.
    step_paths: FastPaths = PLAIN  # These apply within a training step only.
    head_only: bool = False  # The network takes cached feature maps in place of pictures.
    folds: bool = False  # The weights are final, so batch norm can be folded into them.
    uses_graph: bool = True  # This and the next three are about inference.
    uses_xla: bool = False
    starts_eagerly: bool = False  # The first batch does not wait for the compiler.
    may_fuse_attention: Callable[[], bool] = lambda: False  # It is asked late, since it may run the self-check.

    @property
    def precision(self) -> str:
        """Our kernels keep activations in float32, and round them on their way into a product."""
        return self.kernels.precision if self.kernels else str(self.dtype.name)

    @classmethod
    def for_training(cls, run: Run) -> Self:
        settings, paths = run.settings, run.paths
        kernels = _kernels(settings.cpu_kernels, settings.precision) if uses_cpu_kernels(run) else None
        if settings.cache_features:  # A head runs on plain ops, but the optimiser still uses the kernels.
            return cls(kernels=kernels, head_only=True)
        return cls(
            dtype=_activation_type(settings.precision, kernels),
            layout="NHWC" if paths.xla or kernels else settings.data_format,  # XLA chooses a layout of its own.
            kernels=kernels,
            step_paths=paths,
            uses_graph=not kernels,
            uses_xla=paths.xla and has_gpu(),
        )

    @classmethod
    def for_inference(cls, spec: ModelSpec, settings: InferenceSettings) -> Self:
        structure = structure_of(spec)
        # A user's own ops may be ones that XLA lacks.
        xla = has_gpu() and not structure.has_tensorflow_ops if settings.xla is None else settings.xla
        if not (has_gpu() or xla):  # The ops are few and large here, and tracing would delay the first result.
            kernels = inference_kernels(settings)
            return cls(
                dtype=_activation_type(settings.precision, kernels), kernels=kernels, folds=True, uses_graph=False
            )
        dtype = _activation_type(settings.precision, None)
        fuses = functools.cache(lambda: xla and structure.has_class_token and may_fuse_attention(dtype.name))
        return cls(dtype=dtype, folds=True, uses_xla=xla, starts_eagerly=settings.xla is None, may_fuse_attention=fuses)


def inference_kernels(settings: InferenceSettings) -> Kernels | None:
    return None if has_gpu() or settings.xla else _kernels(settings.cpu_kernels, settings.precision)


def _kernels(choice: str, precision: str) -> Kernels | None:
    kernels = None if precision == "float16" else library.load(choice)
    return kernels.in_precision(precision) if kernels else None


def _activation_type(precision: str, kernels: Kernels | None) -> tf.DType:
    if precision == "int8" and not kernels:
        raise UserError(
            "int8 needs our CPU kernels, so no GPU, --xla or --cpu_kernels=tensorflow; "
            "run `resnet compile`, or choose another precision"
        )
    if not has_gpu() and (why := _why_slow(precision, kernels)):
        _warn_once(why)
    return tf.float32 if kernels else tf.as_dtype(precision)


def _why_slow(precision: str, kernels: Kernels | None) -> str | None:
    if precision == "float32" or (kernels and kernels.has_bfloat16):
        return None
    features = library.processor_features()
    if precision == "int8":  # AMD's processors before Zen 3 multiply integers at half the rate.
        is_early_amd = "sse4a" in features and "vaes" not in features
        return "this processor is slow at int8, so float32 may be faster; time both" if is_early_amd else None
    if _HALF_INSTRUCTIONS[precision] & features:
        return f"no CPU kernels for {precision} are in use, so float32 is often faster; time both"
    return f"this processor has no instructions for {precision}, so float32 is faster"


@functools.cache
def _warn_once(message: str) -> None:
    if not launcher.detect().rank:
        log.warning("WARNING: %s", message)


def uses_cpu_kernels(run: Run) -> bool:
    """Whether --cpu_kernels has any effect on training."""
    return run.settings.precision != "float16" and not run.paths.xla and not has_gpu()


def has_gpu() -> bool:
    return bool(tf.config.get_visible_devices("GPU"))
