"""Look at some pictures, and time the backbone and the solver. Imports TensorFlow."""

import contextlib
import math
import time
from dataclasses import replace

import numpy as np

from resnet.comm.world import World
from resnet.config.model import ModelSpec
from resnet.errors import UserError
from resnet.evaluation.cache.filling import BATCH_SIZE, most_records
from resnet.fit.survey import Survey, cell_of, work
from resnet.images import BadImage
from resnet.inputs.decoding import decode_image
from resnet.model.frozen import BackboneNetwork
from resnet.model.variables import initial_weights
from resnet.records import BadRecord, Dataset

_PICTURES, _SECONDS_TO_MEASURE = 64, 2.0
_REFERENCE_SIDE, _MATRIX_SIDE = 160, 1000


def survey(spec: ModelSpec, train: Dataset, val: Dataset | None, world: World, threads: int) -> Survey:
    """Collective. The ranks measure at the same time, since that is how they will work."""
    sizes, decoding = world.together(lambda: _look_at_pictures(train))
    side = cell_of(spec) * round(_REFERENCE_SIDE / cell_of(spec))
    network = _time_backbone(replace(spec, image_size=side, eval_size=None, eval_flips="none", head="linear"))
    slowest = np.max(world.allgather((decoding / threads, network / work(spec, side, side))), axis=0)
    heights, widths = np.log(world.broadcast(sizes)).T
    return Survey(
        spec=spec,
        train_count=len(train),
        val_count=len(val) if val else 0,
        single_label=train.single_label,
        side=math.exp(np.median(heights + widths) / 2),
        aspect=math.exp(np.mean(widths - heights)),
        ranks=world.size,
        decoding_seconds=float(slowest[0]),
        seconds_per_work=float(slowest[1]),
        inverse_seconds=world.on_root(_time_inverse),
        cache_capacity=lambda chosen: most_records(chosen, world),
    )


def _look_at_pictures(dataset: Dataset) -> tuple[list[tuple[int, ...]], float]:
    sizes, seconds = [], []
    for number in np.random.default_rng(0).choice(len(dataset), min(_PICTURES, len(dataset)), replace=False):
        began = time.monotonic()
        with contextlib.suppress(BadRecord, BadImage):
            sizes.append(decode_image(dataset.read(number).image).shape[:2])
            seconds.append(time.monotonic() - began)
        if sum(seconds[1:]) > _SECONDS_TO_MEASURE:
            break
    if not sizes:
        raise UserError(f"no picture tried in {dataset.source} could be read; `resnet data verify` tells why")
    return sizes, float(np.mean(seconds[1:] or seconds))  # the first also loads the decoder


def _time_backbone(spec: ModelSpec) -> float:
    network = BackboneNetwork(spec, initial_weights(spec, 0))
    pixels = np.random.default_rng(0).integers(0, 256, (BATCH_SIZE, *spec.eval_shape, 3), np.uint8)
    network.maps(pixels)  # traces
    seconds: list[float] = []
    while len(seconds) < 2 or (sum(seconds) < _SECONDS_TO_MEASURE and len(seconds) < 20):
        began = time.monotonic()
        network.maps(pixels)
        seconds.append(time.monotonic() - began)
    return float(np.median(seconds)) / BATCH_SIZE


def _time_inverse() -> float:
    matrix, began = np.eye(_MATRIX_SIDE) + 1, time.monotonic()
    np.linalg.inv(matrix)
    return (time.monotonic() - began) / _MATRIX_SIDE**3
