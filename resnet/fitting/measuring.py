"""Look at some pictures, and time the backbone and the host for a first guess. Imports TensorFlow."""

import contextlib
import functools
import math
import statistics
import time
import timeit
from collections.abc import Sequence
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
from resnet.model.backend import inference_kernels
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


def with_backbone_timing(
    survey: Survey, weights: str, precisions: Sequence[str], world: World
) -> tuple[Survey, dict[str, float]]:
    """Every rank must call this. `weights` are those of the survey's own backbone.

    It also returns the time that each of the other `precisions` takes, as a share of float32's.
    """
    side, decoding = cell_of(survey.spec) * round(_REFERENCE_SIDE / cell_of(survey.spec)), survey.decoding_seconds
    spec = replace(survey.spec, image_size=side, eval_size=None, eval_flips="none", head="linear")
    seconds, *others = np.max(world.allgather(_time_backbone(spec, ["float32", *precisions])), axis=0).tolist()
    timed = survey.with_timing(Extractor(weights, side, "none"), 1, decoding, decoding + seconds)
    return timed, {name: each / seconds for name, each in zip(precisions, others, strict=True)}


def quick_precisions(spec: ModelSpec, cpu_kernels: str, world: World) -> list[str]:
    """Every rank must call this. It lists the precisions that may be faster than float32 on all of them."""
    kernels = world.together(lambda: inference_kernels(InferenceSettings(cpu_kernels=cpu_kernels)))
    has_kernels, has_bfloat16 = np.all(world.allgather((bool(kernels), bool(kernels and kernels.has_bfloat16))), axis=0)
    return ["int8"] * bool(has_kernels and spec.transformer) + ["bfloat16"] * bool(has_bfloat16)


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


def _time_backbone(spec: ModelSpec, precisions: Sequence[str]) -> list[float]:
    """The precisions take turns, so that a passing load does not decide between them."""
    weights, seconds = initial_weights(spec, 0), list[list[float]]()
    # Compiling would take longer than the timing itself.
    networks = [Network.frozen(spec, weights, InferenceSettings(precision=each, xla=False)) for each in precisions]
    shape = batch_size(spec, not networks[0].is_on_cpu), *spec.eval_shape, 3
    pixels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    for network in networks:  # This loads the libraries, and packs the weights or traces the graph.
        network.maps(pixels[:1] if network.kernels else pixels)
    while len(seconds) < 2 or (np.sum(seconds) < _SECONDS_TO_MEASURE and len(seconds) < 20):
        seconds.append([timeit.timeit(functools.partial(network.maps, pixels), number=1) for network in networks])
    return [statistics.median_low(each) / len(pixels) for each in zip(*seconds, strict=True)]
