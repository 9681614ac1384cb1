"""Estimate a step's GPU memory from shapes alone, since XLA takes minutes to find that a batch is too large."""

import math
from dataclasses import replace

from resnet.config.resolved import Run
from resnet.errors import UserError
from resnet.model.architectures import run_backbone, run_head
from resnet.model.fused.layers import folds_norm
from resnet.model.structure import ShapeLayers, Symbol
from resnet.model.variables import trainable_names, variable_shapes
from resnet.parts.layers import Unit
from resnet.parts.optimizers import OPTIMIZERS

# benchmarks/gpu_counts.py sets the estimate beside the compiler's own figure.
_LEAST_SHARE, _MOST_SHARE = 0.75, 1.3
_LIBRARY_BYTES = 1 << 30  # This covers cuDNN's and cuBLAS's workspaces, and the batches that wait on the card.
_LARGEST_AT_ONCE = 3  # A layer holds its input, its result, and the gradient of one of them.


def step_bytes(run: Run, batch_size: int) -> int:
    """Count the weights, the optimiser's state, and the activations that the backward pass needs."""
    spec, settings = run.spec, run.settings
    shapes, trainable = variable_shapes(spec), set(trainable_names(spec, settings.freeze_stages, settings.freeze_bn))
    slots = len(OPTIMIZERS[run.optimizer.name].slots)
    copies = {name: 1 + bool(settings.ema_decay) + (2 + slots) * (name in trainable) for name in shapes}
    layers = _Counter(run, trainable, batch_size)
    run_head(spec, layers, run_backbone(spec, layers, Symbol((*spec.shape, 3))))
    for_an_image = sum(size for _, size in layers.kept.values()) + _LARGEST_AT_ONCE * layers.largest
    return 4 * sum(math.prod(shapes[name]) * copies[name] for name in shapes) + batch_size * for_an_image


def fits(run: Run, batch_size: int, memory: float) -> bool:
    """Return whether a step fits even if the estimate is low."""
    return _MOST_SHARE * step_bytes(run, batch_size) + _LIBRARY_BYTES <= memory


def check(run: Run, memory: int | None) -> None:
    """Refuse a batch that cannot fit, even if the estimate is high."""
    size = run.batch.batch_size
    if not memory or run.settings.cache_features or run.settings.max_iter == 0:
        return
    if _LEAST_SHARE * (needed := step_bytes(run, size)) > memory:
        fitting = next((each for each in _smaller_batches(run) if fits(run, each, memory)), None)
        cause = f"needs about {needed / 1e9:.0f} GB, and the GPU has {memory / 1e9:.0f} GB free"
        raise _too_large(run, cause, fitting)


def ran_out(run: Run, memory: float = math.inf) -> UserError:
    """On a GPU `check` has let the step through, so half of it is sure to fit. A CPU's `memory` must be given."""
    halves = (each for each in _smaller_batches(run) if 2 * each <= run.batch.batch_size)
    fitting = next((each for each in halves if fits(run, each, memory)), None)
    return _too_large(run, "does not fit in memory", fitting)


def _smaller_batches(run: Run) -> list[int]:
    """List the batch sizes that keep the global batch, from the largest."""
    batch, unit = run.batch, 2 if run.settings.mixup else 1
    per_rank = batch.batch_size * batch.accumulation_steps
    return [size for size in range(batch.batch_size - unit, 0, -unit) if per_rank % size == 0]


def _too_large(run: Run, cause: str, fitting: int | None) -> UserError:
    batch, cure = run.batch, "lower --image_size, freeze stages, or use --precision=bfloat16 or a larger card"
    if fitting:
        passes = batch.batch_size * batch.accumulation_steps // fitting
        flags = f"--batch_size={fitting} --global_batch_size={batch.global_batch_size}"
        cure = f"use {flags}, which accumulates {passes} passes"
    return UserError(f"a step with --batch_size={batch.batch_size} {cause}; {cure}")


class _Counter(ShapeLayers):
    """Notes the bytes of each layer's input for one image, from the first layer that learns."""

    def __init__(self, run: Run, trainable: set[str], batch_size: int) -> None:
        super().__init__()
        self._trainable, self._batch_size, self._paths = trainable, batch_size, run.paths
        self._width = 4 if run.settings.precision == "float32" else 2
        self._folds = self._width == 2 and self._paths.xla and not run.settings.freeze_bn
        self._learns = False
        self.kept: dict[int, tuple[Symbol, int]] = {}  # The key is the identity, since two layers may read one tensor.
        self.largest = 0

    def _keep(self, x: Symbol, width: int | None = None) -> None:
        size = math.prod(x.sides) * (width or self._width)
        self.largest = max(self.largest, size)
        self._learns = self._learns or not self._trainable.isdisjoint(self.found.shapes)
        if self._learns:
            self.kept[id(x)] = x, size

    def grouped_conv(self, name: str, x: Symbol, filters: int, size: int, stride: int, groups: int) -> Symbol:
        self._keep(x)
        return super().grouped_conv(name, x, filters, size, stride, groups)

    def conv_norm(self, unit: Unit, x: Symbol) -> Symbol:
        product = self.conv(unit.conv, x, unit.filters, unit.size, unit.stride)
        if self._folds and folds_norm(unit, (self._batch_size, *x.sides)):
            return super().norm(unit.norm, product)
        return self.norm(unit.norm, product)

    def norm(self, name: str, x: Symbol) -> Symbol:
        self._keep(x)
        return super().norm(name, x)

    def unit_dense(self, name: str, x: Symbol, units: int) -> Symbol:
        self._keep(x)
        return super().unit_dense(name, x, units)

    def scale(self, name: str, x: Symbol) -> Symbol:
        self._keep(x)
        return super().scale(name, x)

    def layer_norm(self, name: str, x: Symbol, epsilon: float = 1e-6) -> Symbol:
        self._keep(x, 4)
        return super().layer_norm(name, x, epsilon)

    def gelu(self, x: Symbol) -> Symbol:
        self._keep(x)
        return super().gelu(x)

    gelu_tanh = gelu

    def attention(self, x: Symbol, heads: int) -> Symbol:
        self._keep(x)
        if not (self._paths.fused_attention and self._width == 2):
            self._keep(replace(x, sides=(heads, x.sides[0], x.sides[0])), 4)
        return super().attention(x, heads)
