"""tf.data pipelines from records to batches.

A batch is the unit of work: Python reads its records, then one graph call decodes them. A picture that
fails in the graph costs only its own batch, which is read again with care to find and replace it.
"""

import contextlib
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from resnet.comm.world import World
from resnet.config.model import ModelSpec
from resnet.config.train import AugmentSettings
from resnet.inputs import decoding, plans
from resnet.inputs.augmentation import augment
from resnet.inputs.reading import Prepare, Samples, read_or_skip, read_or_substitute
from resnet.records import Dataset

_PICTURE_TYPES = (tf.string, tf.int32, tf.bool)
_PLAN_TYPES = (tf.int32, tf.int32, tf.bool, tf.float32, tf.bool, tf.float32, tf.float32, tf.float32)
_READY_BATCHES = 2
_FOREVER = 1 << 62


@dataclass(frozen=True)
class Batch:
    images: Any  # uint8; a tensor on the rank's device for training, an array for evaluation
    labels: np.ndarray
    records: np.ndarray
    bad: dict[int, str]  # records met on the way that could not be read, and why


@dataclass(frozen=True)
class Share:
    """A rank's part of the stream: each pass takes `batch_size` samples for every rank, in rank order."""

    start: int
    batch_size: int
    rank: int = 0
    ranks: int = 1

    def positions(self, number: int) -> np.ndarray:
        return self.start + (number * self.ranks + self.rank) * self.batch_size + np.arange(self.batch_size)


def training_batches(
    dataset: Dataset, settings: AugmentSettings, seed: int, share: Share, threads: int, device: str | None = None
) -> Generator[Batch, None, None]:
    """Endless. An unreadable record gives way to another that depends on its position alone."""

    def read(number: int, prepare: Prepare) -> tuple[Samples, Sequence[np.ndarray]]:
        positions = share.positions(number)
        samples = read_or_substitute(dataset, positions, seed, prepare)
        return samples, plans.draw(settings, seed, positions, samples.sizes)

    def finish(crop: np.ndarray, *row: np.ndarray) -> np.ndarray:
        return augment(crop, plans.Plan(*row), settings.image_size)

    def render(data: tf.Tensor, size: tf.Tensor, is_jpeg: tf.Tensor, *row: tf.Tensor) -> tf.Tensor:
        plan = plans.Plan(*row)
        crop = decoding.decode_box(data, size, is_jpeg, plan.ratio, tf.ensure_shape(plan.box, [4]))
        image = tf.numpy_function(finish, [crop, *row], tf.uint8)
        return tf.ensure_shape(image, [settings.image_size, settings.image_size, 3])

    return _batches(_FOREVER, read, render, _PLAN_TYPES, settings.image_size, threads, device)


def evaluation_batches(
    dataset: Dataset, world: World, spec: ModelSpec, batch_size: int, threads: int | None = None
) -> Generator[Batch, None, None]:
    """This rank's records, each once over all ranks. Unreadable ones are left out."""
    own = range(len(dataset) * world.rank // world.size, len(dataset) * (world.rank + 1) // world.size)

    def read(number: int, prepare: Prepare) -> tuple[Samples, Sequence[np.ndarray]]:
        return read_or_skip(dataset, own[number * batch_size : (number + 1) * batch_size], prepare), ()

    def render(data: tf.Tensor, size: tf.Tensor, is_jpeg: tf.Tensor) -> tf.Tensor:
        return decoding.central_view(decoding.decode_whole(data, size, is_jpeg), spec.image_size, spec.eval_crop)

    batches = _batches(-(-len(own) // batch_size), read, render, (), spec.image_size, threads or 2)
    with contextlib.closing(batches):
        for batch in batches:
            yield Batch(batch.images.numpy(), batch.labels, batch.records, batch.bad)


def preview(dataset: Dataset, count: int, settings: AugmentSettings, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The first images and labels that training would see."""
    with contextlib.closing(training_batches(dataset, settings, seed, Share(0, count), threads=1)) as batches:
        batch = next(batches)
    return batch.images.numpy(), batch.labels


def _batches(
    count: int,
    read: Callable[[int, Prepare], tuple[Samples, Sequence[np.ndarray]]],
    render: Callable[..., tf.Tensor],
    plan_types: Sequence[tf.DType],
    image_size: int,
    threads: int,
    device: str | None = None,
) -> Generator[Batch, None, None]:
    types = [*_PICTURE_TYPES, *plan_types]
    # Labels stay in Python, where the loss weights are worked out; only pictures pass through the graph.
    waiting: dict[int, Samples] = {}

    def columns(number: int, prepare: Prepare = decoding.prepare) -> list[np.ndarray]:
        samples, plan = read(int(number), prepare)
        waiting[int(number)] = samples
        return [samples.data, samples.sizes, samples.is_jpeg, *plan]

    @tf.function(input_signature=[tf.TensorSpec(None, kind) for kind in types], autograph=False)
    def render_all(*inputs: tf.Tensor) -> tf.Tensor:
        data, sizes, is_jpeg, *plan = inputs
        rows = (
            tf.ensure_shape(data, [None]),
            tf.ensure_shape(sizes, [None, 2]),
            tf.ensure_shape(is_jpeg, [None]),
            *plan,
        )
        image = tf.TensorSpec([image_size, image_size, 3], tf.uint8)
        with tf.device("CPU"):
            return tf.map_fn(lambda row: render(*row), rows, parallel_iterations=1, fn_output_signature=image)

    @tf.autograph.experimental.do_not_convert
    def load(number: tf.Tensor) -> tf.Tensor:
        return render_all(*tf.numpy_function(columns, [number], types))

    pipeline = tf.data.Dataset.range(count).map(load, num_parallel_calls=threads + 1).with_options(_options(threads))
    ahead = tf.data.experimental.prefetch_to_device(device, _READY_BATCHES) if device else None
    iterator = iter(pipeline.apply(ahead) if ahead else pipeline.prefetch(_READY_BATCHES))
    for number in range(count):
        try:
            images = next(iterator)
        except tf.errors.OpError:
            images = render_all(*columns(number, decoding.prepare_with_care))
        samples = waiting.pop(number)
        yield Batch(images, samples.labels, samples.records, samples.bad)


def _options(threads: int) -> tf.data.Options:
    options = tf.data.Options()
    options.deterministic = True
    options.autotune.enabled = False
    options.threading.private_threadpool_size = threads + 1  # one may be waiting for the disk
    options.threading.max_intra_op_parallelism = 1
    return options
