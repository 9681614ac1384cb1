"""tf.data pipelines from records to batches.

A batch is the unit of work: Python reads its records, then one graph call decodes them. A picture that
fails in the graph costs only its own batch, which is read again, verifying each picture, to find and replace it.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from resnet.comm.world import World
from resnet.config.inputs import InputConfig
from resnet.config.model import ModelSpec
from resnet.errors import UserError
from resnet.inputs import decoding, mosaic
from resnet.inputs.augmentation import augment
from resnet.inputs.crops import draw_crops
from resnet.inputs.reading import Prepare, Samples, read_or_skip, read_or_substitute
from resnet.inputs.sampling import Order, sample_order
from resnet.inputs.viewing import evaluation_view
from resnet.records import Dataset

_READY_BATCHES = 2
_GROUP_BATCHES = 32  # shuffling so many at once takes hardly longer than one
_FOREVER = 1 << 62


@dataclass(frozen=True)
class Batch:
    images: Any  # uint8; a tensor on the rank's device for training, an array for evaluation
    labels: np.ndarray
    records: np.ndarray
    bad: dict[int, str]  # records met on the way that could not be read, and why
    position: int = 0  # of the first sample in the training stream


@dataclass(frozen=True)
class Sampler:
    """A rank's part of the stream: each forward pass takes `batch_size` samples for every rank, in rank order."""

    start: int
    batch_size: int
    rank: int = 0
    ranks: int = 1
    order: Order | None = None  # from `sample_order`; without it, this rank works one out alone
    steps_before: int = 0  # skipped ones too
    accumulation_steps: int = 1

    def step(self, number: int) -> int:
        return self.steps_before + number // self.accumulation_steps

    def positions(self, number: int) -> np.ndarray:
        return self.start + (number * self.ranks + self.rank) * self.batch_size + np.arange(self.batch_size)


def training_batches(
    dataset: Dataset, config: InputConfig, sampler: Sampler, device: str | None = None
) -> Generator[Batch, None, None]:
    """Endless. An unreadable record gives way to another that depends on its position alone."""
    seed, order = config.random_seed, sampler.order or sample_order(dataset, config, World())
    # The most that a batch can have, since a graph has a fixed number of outputs.
    rows = sampler.batch_size * max(map(len, config.tiles.values()), default=1)
    mistakes: list[UserError] = []  # TensorFlow turns what is raised inside its graph into an error of its own

    @functools.lru_cache(2)
    def records_of(group: int) -> np.ndarray:
        positions = [sampler.positions(group * _GROUP_BATCHES + index) for index in range(_GROUP_BATCHES)]
        return order(np.concatenate(positions)).reshape(_GROUP_BATCHES, -1)

    def read(number: int, prepare: Prepare) -> tuple[Samples, Sequence[np.ndarray]]:
        positions, (group, index) = sampler.positions(number), divmod(number, _GROUP_BATCHES)
        records, count = records_of(group)[index], len(positions)
        layout = mosaic.lay_out(config, positions, config.shape_at(sampler.step(number)))
        if len(layout.positions) > count:
            records = np.append(records, order(layout.positions[count:]))
        found = read_or_substitute(dataset, layout.positions, records, seed, prepare)
        crops = draw_crops(config, layout.positions, found.sizes, layout.shapes)
        samples = dataclasses.replace(
            found, labels=mosaic.unite(found.labels, layout, count), records=found.records[:count]
        )
        return samples, [*decoding.choose_decoders(found.pictures, *crops, rows), np.array(number, np.int64)]

    def finish(boxes: np.ndarray, number: np.ndarray, *flat: np.ndarray) -> np.ndarray:
        crops = [crop.reshape(*box[2:], 3) for crop, box in zip(flat, boxes, strict=True) if crop.size]
        try:
            return augment(config, crops, sampler.positions(int(number)), config.shape_at(sampler.step(int(number))))
        except UserError as error:
            mistakes.append(error)
            raise

    def render(data: tf.Tensor, decoders: tf.Tensor, boxes: tf.Tensor, number: tf.Tensor) -> tf.Tensor:
        crops = decoding.decode_boxes(data, decoders, boxes, rows)
        return tf.numpy_function(finish, [boxes, number, *crops], tf.uint8)

    types = tf.string, tf.int32, tf.int32, tf.int64
    with contextlib.closing(_batches(_FOREVER, read, types, render, config.num_preprocess_threads, device)) as batches:
        try:
            for number, batch in enumerate(batches):
                yield dataclasses.replace(batch, position=int(sampler.positions(number)[0]))
        except tf.errors.OpError:
            if mistakes:
                raise mistakes[0] from mistakes[0].__cause__
            raise


def evaluation_batches(
    dataset: Dataset,
    world: World,
    spec: ModelSpec,
    batch_size: int,
    threads: int | None = None,
    records: Sequence[int] | None = None,
) -> Generator[Batch, None, None]:
    """`records`, or else this rank's share of all. Unreadable ones are left out."""
    share = range(len(dataset) * world.rank // world.size, len(dataset) * (world.rank + 1) // world.size)
    own = share if records is None else records

    def read(number: int, prepare: Prepare) -> tuple[Samples, Sequence[np.ndarray]]:
        samples = read_or_skip(dataset, own[number * batch_size : (number + 1) * batch_size], prepare)
        data = np.array([picture.data for picture in samples.pictures], object)
        return samples, [data, samples.sizes, np.array([picture.is_jpeg for picture in samples.pictures], bool)]

    def view(picture: Sequence[tf.Tensor]) -> tf.Tensor:
        return evaluation_view(decoding.decode_whole(*picture), spec)

    def render(data: tf.Tensor, sizes: tf.Tensor, is_jpeg: tf.Tensor) -> tf.Tensor:
        rows = tf.reshape(data, [-1]), tf.reshape(sizes, [-1, 2]), tf.reshape(is_jpeg, [-1])
        image = tf.TensorSpec([*spec.eval_shape, 3], tf.uint8)
        return tf.map_fn(view, rows, parallel_iterations=1, fn_output_signature=image)

    batches = _batches(-(-len(own) // batch_size), read, (tf.string, tf.int32, tf.bool), render, threads or 2)
    with contextlib.closing(batches):
        for batch in batches:
            yield Batch(batch.images.numpy(), batch.labels, batch.records, batch.bad)


def preview(dataset: Dataset, count: int, config: InputConfig) -> tuple[np.ndarray, np.ndarray]:
    """The first images and labels that training would see."""
    with contextlib.closing(training_batches(dataset, config, Sampler(0, count))) as batches:
        batch = next(batches)
    return batch.images.numpy(), batch.labels


def _batches(
    count: int,
    read: Callable[[int, Prepare], tuple[Samples, Sequence[np.ndarray]]],
    types: Sequence[tf.DType],
    render: Callable[..., tf.Tensor],
    threads: int,
    device: str | None = None,
) -> Generator[Batch, None, None]:
    """`read` gives arrays of `types` in Python, and `render` makes images of them in the graph."""
    # Labels stay in Python, where the loss weights are worked out; only pictures pass through the graph.
    waiting: dict[int, Samples] = {}

    def arrays(number: int, prepare: Prepare = decoding.prepare) -> Sequence[np.ndarray]:
        waiting[int(number)], found = read(int(number), prepare)
        return found

    @tf.function(input_signature=[tf.TensorSpec(None, kind) for kind in types], autograph=False)
    def render_on_cpu(*columns: tf.Tensor) -> tf.Tensor:
        with tf.device("CPU"):
            return tf.ensure_shape(render(*columns), [None, None, None, 3])

    @tf.autograph.experimental.do_not_convert
    def load(number: tf.Tensor) -> tf.Tensor:
        return render_on_cpu(*tf.numpy_function(arrays, [number], types))

    pipeline = tf.data.Dataset.range(count).map(load, num_parallel_calls=threads + 1).with_options(_options(threads))
    ahead = tf.data.experimental.prefetch_to_device(device, _READY_BATCHES) if device else None
    iterator = iter(pipeline.apply(ahead) if ahead else pipeline.prefetch(_READY_BATCHES))
    for number in range(count):
        try:
            images = next(iterator)
        except tf.errors.OpError:
            images = render_on_cpu(*arrays(number, decoding.prepare_verified))
        samples = waiting.pop(number)
        yield Batch(images, samples.labels, samples.records, samples.bad)


def _options(threads: int) -> tf.data.Options:
    options = tf.data.Options()
    options.deterministic = True
    options.autotune.enabled = False
    options.threading.private_threadpool_size = threads + 1  # one may be waiting for the disk
    options.threading.max_intra_op_parallelism = 1
    return options
