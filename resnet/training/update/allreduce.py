"""Sum a step's gradients over ranks, bucket by bucket, while the backward pass goes on."""

import math
import time
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import tensorflow as tf

from resnet.comm import buckets
from resnet.comm.buckets import Bucket, ColumnBucket, Columns, Shapes, Tensors
from resnet.comm.collectives import Collectives
from resnet.config.resolved import Run
from resnet.model.packing import Packing

_LEAST_CLASSES_FOR_COLUMNS = 512
_MOST_NEGATIVES_FOR_COLUMNS = 0.5


def sends_columns(run: Run, class_num: int) -> bool:
    """Return whether most of the head's gradient is zero. The ML-Images loss gives most classes no weight in a step."""
    # This holds for that loss only, since another's cost for one class may depend on the logits of others.
    is_sparse = run.loss.name == "mlimages" and run.settings.neg_select <= _MOST_NEGATIVES_FOR_COLUMNS
    return is_sparse and class_num >= _LEAST_CLASSES_FOR_COLUMNS


class Allreduce:
    def __init__(
        self,
        run: Run,
        packing: Packing,
        trainable: Sequence[str],
        classifier: str | None,
        small: Shapes,
        ranks: int,
    ) -> None:
        """`small` is what the forward pass gives: the loss and batch statistics. It travels first, in float32."""
        self._on_gpu = bool(tf.config.get_visible_devices("GPU"))
        # A rank that computes on its CPU calls this once it has its own gradients, and only waits for the others.
        self.on_computed: Callable[[], None] = lambda: None
        shapes, in_half = packing.shapes, run.settings.compression == "fp16"
        self.buckets = [Bucket(small, ranks, in_half=False)]
        kernel = f"{classifier}/kernel"
        self._has_columns = bool(classifier) and sends_columns(run, shapes[kernel][1])
        if classifier:
            kind = ColumnBucket if self._has_columns else Bucket
            self.buckets.append(kind({kernel: shapes[kernel]}, ranks, in_half))
        for names in buckets.fill({name: math.prod(shapes[name]) for name in trainable if name != kernel}):
            # Neighbours in a flat variable stay neighbours here, so that XLA moves them with one copy.
            in_order = sorted(names, key=packing.group_of.__getitem__)
            self.buckets.append(Bucket({name: shapes[name] for name in in_order}, ranks, in_half))

    def columns_for(self, class_weights: np.ndarray) -> Columns | None:
        return Columns.of(class_weights != 0) if self._has_columns else None

    def calls_on_computed(self, ranks: Collectives) -> bool:
        return not self._on_gpu and ranks.overlaps and ranks.size > 1

    def pack(self, tensors: Tensors, scale: tf.Tensor) -> list[tf.Tensor]:
        return [bucket.pack(tensors, scale) for bucket in self.buckets]

    def sum(
        self, packed: Iterable[tf.Tensor], columns: Columns | None, ranks: Collectives
    ) -> tuple[list[tf.Tensor], tf.Tensor]:
        """Return the totals, and the time at which this rank's last message was ready.

        Where `packed` computes each item as it is asked for, that waits until the one before is on its way.
        """
        # Each sum must start before the next segment does, or a GPU's would wait for that segment too. TensorFlow
        # runs what follows a compiled program in any order, but what follows a cheap op on the same thread, nearest
        # first. On a GPU every op is cheap, so the segment is put one op further away than the sum.
        messages: list[tf.Tensor] = []
        pending, flat = iter(packed), tf.constant([-1])
        turn = flat  # Even a constant may be left until last.
        for bucket in self.buckets:
            with tf.control_dependencies([turn]):
                messages.append(_cheap_op(bucket.before_sum(next(pending), columns)))
            turn = _cheap_op(messages[-1]) if self._on_gpu else messages[-1]
        with tf.control_dependencies(messages):
            probe = messages[-1][:1]
        with tf.device("CPU"), tf.control_dependencies([tf.identity(probe)]):  # Only a copy waits for a GPU.
            computed_at = tf.numpy_function(time.time, [], tf.float64)  # --deterministic refuses tf.timestamp.

        totals = []
        with tf.control_dependencies([] if ranks.overlaps else [computed_at]):
            for number, (bucket, message) in enumerate(zip(self.buckets, messages, strict=True)):
                # On a CPU, a costly op is queued if a cheap one is ready too, so a reshape puts the sum first.
                own = message if self._on_gpu else tf.reshape(message, flat)
                total = ranks.sum(own, f"gradients_{number}" if number else "statistics")
                totals.append(bucket.after_sum(total, columns))
        if self.calls_on_computed(ranks):
            with tf.control_dependencies([computed_at]):
                tf.numpy_function(lambda: self.on_computed(), [], [])
        return totals, computed_at

    def unpack(self, totals: Sequence[tf.Tensor], scale: tf.Tensor) -> Tensors:
        parts = (bucket.unpack(total, scale) for bucket, total in zip(self.buckets, totals, strict=True))
        return {name: tensor for part in parts for name, tensor in part.items()}


def _cheap_op(tensor: tf.Tensor) -> tf.Tensor:
    """It changes nothing, but unlike an identity it is not optimised away."""
    return tf.ensure_shape(tensor, tensor.shape)
