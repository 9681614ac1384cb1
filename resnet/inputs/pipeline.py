"""The loaders turn records into batches, in threads.

A batch is the unit of work: one thread reads its records and decodes them. Only one thread at a time can run Python,
so whatever takes long is a call that lets go of its lock and copies nothing. A picture that fails in the decoder costs
only its own batch, which is read again, verifying each picture, to find and replace it.
"""

import contextlib
import itertools
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from resnet.comm.world import World
from resnet.config.inputs import InputConfig
from resnet.config.model import ModelSpec
from resnet.images import BadImage
from resnet.images.views import ODD_AXIS, may_lie_on_side, on_side
from resnet.inputs import decoding
from resnet.inputs.augmentation import augment, batched_draws, draw_crops, lay_out, unite
from resnet.inputs.decoding import PictureCache, Prepare, Read, Samples, read_or_skip, read_or_substitute, read_picture
from resnet.inputs.sampling import Order, sample_order
from resnet.inputs.viewing import evaluation_view
from resnet.records import BadRecord, Dataset

READY_BATCHES = 3  # These come on top of one for each thread, since some wait for the disk or a GPU.
_GROUP_SAMPLES = 4096  # Shuffling so many at once takes hardly longer than one.


@dataclass(frozen=True)
class Batch:
    images: Any  # They are uint8, on the rank's device for training and in an array for evaluation.
    labels: np.ndarray
    records: np.ndarray
    bad: dict[int, str]  # This says why each skipped record could not be read.
    position: int = 0  # The first sample has this position in the training stream.
    draws: np.ndarray | None = None  # These drive the augmentations that run on the device.
    sideways: dict[int, np.ndarray] = field(default_factory=dict)  # Evaluation passes these to `over_turns`.


@dataclass(frozen=True)
class Sampler:
    """In each forward pass, every rank in turn takes the next `batch_size` samples of the stream."""

    start: int
    batch_size: int
    rank: int = 0
    ranks: int = 1
    order: Order | None = None  # Without one from `sample_order`, this rank works one out alone.
    steps_before: int = 0  # Skipped steps count too.
    accumulation_steps: int = 1

    def step(self, number: int) -> int:
        return self.steps_before + number // self.accumulation_steps

    def positions(self, number: int) -> np.ndarray:
        return self.start + (number * self.ranks + self.rank) * self.batch_size + np.arange(self.batch_size)


def create_loader(
    dataset: Dataset,
    config: InputConfig,
    sampler: Sampler,
    device: str | None = None,
    spare_memory: Callable[[], float] = lambda: 0,
) -> Generator[Batch, None, None]:
    """Yield training batches without end. An unreadable record is replaced by one that its position chooses.

    The pictures are decoded only once if all fit in the bytes that `spare_memory` gives.
    """
    seed, order = config.random_seed, sampler.order or sample_order(dataset, config, World())
    cache, cores = PictureCache(dataset, spare_memory), threading.Semaphore(config.num_preprocess_threads)
    group_batches = max(_GROUP_SAMPLES // sampler.batch_size, 1)

    def with_records() -> Iterable[tuple[int, np.ndarray]]:
        for first in itertools.count(0, group_batches):
            positions = [sampler.positions(number) for number in range(first, first + group_batches)]
            yield from enumerate(order(np.concatenate(positions)).reshape(group_batches, -1), first)

    def make(number: int, records: np.ndarray, read: Read) -> Batch:
        positions, shape, count = sampler.positions(number), config.shape_at(sampler.step(number)), len(records)
        layout = lay_out(config, positions, shape)
        if len(layout.positions) > count:
            records = np.append(records, order(layout.positions[count:]))
        found = read_or_substitute(dataset, layout.positions, records, seed, read)
        ratios, boxes = draw_crops(config, layout.positions, found.sizes, layout.shapes)
        with cores:
            crops = map(cache.crop, found.records.tolist(), found.pictures, ratios.tolist(), boxes)
            images = augment(config, crops, boxes[:, 2:], positions, shape)
        with tf.device(device or "CPU"):
            on_device = tf.raw_ops.Identity(input=images)  # tf.identity would first copy it on the host.
        labels, draws = unite(found.labels, layout, count), batched_draws(config, positions)
        return Batch(on_device, labels, found.records[:count], found.bad, int(positions[0]), draws)

    def attempt(number: int, records: np.ndarray) -> Batch:
        with tf.device("CPU"):
            try:
                return make(number, records, cache.read)
            except tf.errors.InvalidArgumentError:
                return make(number, records, lambda each: read_picture(dataset, each, decoding.prepare_verified))

    window = config.num_preprocess_threads + READY_BATCHES
    pool = ThreadPoolExecutor(window, "input")
    started = (pool.submit(attempt, *job) for job in with_records())
    try:
        pending = deque(itertools.islice(started, window))
        while True:
            batch = pending.popleft().result()
            pending.append(next(started))
            yield batch
    finally:
        pool.shutdown(cancel_futures=True)


def evaluation_batches(
    dataset: Dataset,
    world: World,
    spec: ModelSpec,
    batch_size: int,
    threads: int | None = None,
    records: Sequence[int] | None = None,
) -> Generator[Batch, None, None]:
    """Yield batches of `records`, or else of this rank's share of all. Unreadable ones are left out.

    The view is a graph, which prediction and the exports share, so tf.data's threads run it.
    """
    own, types = share_of(dataset, world) if records is None else records, (tf.string, tf.int32, tf.bool)
    waiting: dict[int, Samples] = {}  # Only pictures pass through the graph.

    def read(number: int, prepare: Prepare = decoding.prepare) -> Sequence[np.ndarray]:
        numbers = own[int(number) * batch_size : (int(number) + 1) * batch_size]
        found = waiting[int(number)] = read_or_skip(dataset, numbers, lambda each: read_picture(dataset, each, prepare))
        data = np.array([picture.data for picture in found.pictures], object)
        return data, found.sizes, np.array([picture.is_jpeg for picture in found.pictures], bool)

    def view(picture: Sequence[tf.Tensor]) -> tf.Tensor:
        return evaluation_view(decoding.decode_whole(*picture), spec)

    @tf.function(input_signature=[tf.TensorSpec(None, kind) for kind in types], autograph=False)
    def render(data: tf.Tensor, sizes: tf.Tensor, is_jpeg: tf.Tensor) -> tf.Tensor:
        with tf.device("CPU"):
            rows = tf.reshape(data, [-1]), tf.reshape(sizes, [-1, 2]), tf.reshape(is_jpeg, [-1])
            image = tf.TensorSpec([*spec.eval_shape, 3], tf.uint8)
            return tf.map_fn(view, rows, parallel_iterations=1, fn_output_signature=image)

    def view_on_side(picture: decoding.Picture) -> np.ndarray:
        with tf.device("CPU"):
            return evaluation_view(decoding.decode_whole(*picture), on_side(spec)).numpy()

    @tf.autograph.experimental.do_not_convert
    def load(number: tf.Tensor) -> tf.Tensor:
        return render(*tf.numpy_function(read, [number], types))

    count, options = -(-len(own) // batch_size), _options(threads or 2)
    pipeline = tf.data.Dataset.range(count).map(load, options.threading.private_threadpool_size)
    iterator = iter(pipeline.with_options(options).prefetch(READY_BATCHES))
    for number in range(count):
        try:
            images = next(iterator)
        except tf.errors.OpError:
            images = render(*read(number, decoding.prepare_verified))
        found = waiting.pop(number)
        sideways = {
            row: view_on_side(picture)
            for row, picture in enumerate(found.pictures)
            if may_lie_on_side(spec.view, np.array(picture.size, np.float32))
        }
        yield Batch(images.numpy(), found.labels, found.records, found.bad, sideways=sideways)


def picture_sizes(dataset: Dataset, numbers: Iterable[int]) -> Iterator[tuple[int, int]]:
    """Yield the height and width of each readable picture. Of a plain JPEG, only the header is decoded."""
    for number in numbers:
        with contextlib.suppress(BadRecord, BadImage):
            yield read_picture(dataset, number, decoding.prepare).picture.size


def sideways_records(dataset: Dataset, numbers: Iterable[int], view: str) -> list[int]:
    """Return those of the records that evaluation would also turn."""
    sizes = ((number, size) for number in numbers if view in ODD_AXIS for size in picture_sizes(dataset, [number]))
    return [number for number, size in sizes if may_lie_on_side(view, np.array(size, np.float32))]


def share_of(dataset: Dataset, world: World) -> range:
    return range(len(dataset) * world.rank // world.size, len(dataset) * (world.rank + 1) // world.size)


def preview(dataset: Dataset, count: int, config: InputConfig) -> tuple[np.ndarray, np.ndarray]:
    """Return the first images and labels that training would see."""
    with contextlib.closing(create_loader(dataset, config, Sampler(0, count))) as batches:
        batch = next(batches)
    return batch.images.numpy(), batch.labels


def _options(threads: int) -> tf.data.Options:
    options = tf.data.Options()
    options.deterministic = True
    options.autotune.enabled = False
    options.threading.private_threadpool_size = threads + 1  # One thread may be waiting for the disk.
    options.threading.max_intra_op_parallelism = 1
    return options
