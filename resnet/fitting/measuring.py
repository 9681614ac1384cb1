"""Look at some pictures, and time the backbone and the host for a first guess. Imports TensorFlow."""

import contextlib
import math
import statistics
import time
from dataclasses import replace

import numpy as np

from resnet.comm.world import World
from resnet.config.execution import InferenceSettings
from resnet.config.model import ModelSpec
from resnet.errors import UserError
from resnet.evaluation.cache.backbones import batch_size
from resnet.fitting.survey import Extractor, Survey, cell_of, oldest_gpu
from resnet.images import BadImage
from resnet.images.views import squash_for
from resnet.inputs.decoding import decode_image
from resnet.inputs.pipeline import picture_sizes
from resnet.model.network import Network
from resnet.model.variables import initial_weights
from resnet.records import BadRecord, Dataset
from resnet.training.solving.names import prompts_of

_PICTURES, _SHAPES, _SECONDS_TO_MEASURE = 64, 200, 1.0
_REFERENCE_SIDE, _MATRIX_SIDE = 160, 800


def survey(spec: ModelSpec, train: Dataset, val: Dataset | None, budget: float, world: World, threads: int) -> Survey:
    """Every rank must call this. They measure at the same time, since that is how they will work."""
    sizes, decoding = world.together(lambda: _look_at_pictures(train))
    shaped = np.random.default_rng(1).choice(len(train), min(_SHAPES, len(train)), replace=False)
    heights, widths = np.log(sizes).T
    found = Survey(
        spec=spec,
        train_count=len(train),
        val_count=len(val) if val else 0,
        single_label=train.single_label,
        side=math.exp(np.median(heights + widths) / 2),
        aspect=math.exp(np.mean(widths - heights)),
        ranks=world.size,
        budget=budget,
        gpu_architecture=oldest_gpu(world),
        view=world.on_root(lambda: squash_for([*sizes, *picture_sizes(train, shaped)])),
        decoding_seconds=max(world.allgather(decoding / threads)),
        names=len(prompts_of(train.class_names or (), train.class_descriptions)),
    )
    return world.on_root(lambda: with_host_timing(found))


def with_backbone_timing(survey: Survey, weights: str, world: World) -> Survey:
    """Every rank must call this. `weights` are those of the survey's own backbone."""
    side, decoding = cell_of(survey.spec) * round(_REFERENCE_SIDE / cell_of(survey.spec)), survey.decoding_seconds
    network = _time_backbone(replace(survey.spec, image_size=side, eval_size=None, eval_flips="none", head="linear"))
    return survey.with_timing(Extractor(weights, side, "none"), 1, decoding, decoding + max(world.allgather(network)))


def with_host_timing(survey: Survey) -> Survey:
    """A thread that waits for a core is not charged for that time, which tells the load.

    One inverse can be far slower than the load explains, so the best so far counts.
    """
    began, charged = time.monotonic(), time.thread_time()
    inverse_seconds = time_inverse(_MATRIX_SIDE)
    while time.thread_time() - charged < 0.02:  # This is long enough for the scheduler to give others their turn.
        pass
    load = max((time.monotonic() - began) / (time.thread_time() - charged), 1)
    return replace(survey, inverse_seconds=min(inverse_seconds, survey.inverse_seconds / survey.load * load), load=load)


def time_inverse(side: int) -> float:
    """Return the seconds of an inversion, over the cube of the matrix's side."""
    matrix, began = np.eye(side) + 1, time.monotonic()
    np.linalg.inv(matrix)
    return (time.monotonic() - began) / side**3


def _look_at_pictures(dataset: Dataset) -> tuple[list[tuple[int, ...]], float]:
    sizes, seconds = [], []
    for number in np.random.default_rng(0).choice(len(dataset), min(_PICTURES, len(dataset)), replace=False):
        began = time.monotonic()
        with contextlib.suppress(BadRecord, BadImage):
            sizes.append(decode_image(dataset.read(number).image, dataset.pending_conversion).shape[:2])
            seconds.append(time.monotonic() - began)
        if sum(seconds[1:]) > _SECONDS_TO_MEASURE:
            break
    if not sizes:
        raise UserError(f"no picture tried in {dataset.source} could be read; `resnet data verify` tells why")
    return sizes, float(np.mean(seconds[1:] or seconds))  # The first picture also loads the decoder.


def _time_backbone(spec: ModelSpec) -> float:
    # Compiling would take longer than the timing itself.
    network = Network.frozen(spec, initial_weights(spec, 0), InferenceSettings(xla=False))
    shape = batch_size(spec, not network.is_on_cpu), *spec.eval_shape, 3
    pixels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    network.maps(pixels)  # This loads the libraries and traces the graph.
    seconds: list[float] = []
    while len(seconds) < 2 or (sum(seconds) < _SECONDS_TO_MEASURE and len(seconds) < 20):
        began = time.monotonic()
        network.maps(pixels)
        seconds.append(time.monotonic() - began)
    return statistics.median_low(seconds) / len(pixels)
