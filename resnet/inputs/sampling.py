"""The order of the records under a sampler: like the plain order, a pure function of seed and position."""

import functools
import logging
from collections.abc import Callable

import numpy as np

from resnet.comm.world import World
from resnet.config.inputs import InputConfig
from resnet.errors import UserError
from resnet.inputs.order import records_at, weighted_records_at
from resnet.inputs.rarity import Rarity, find_rarity
from resnet.parts.plugins import describe_failure
from resnet.parts.registry import Choice
from resnet.parts.samplers import SAMPLERS, UNIFORM
from resnet.records import Dataset

log = logging.getLogger(__name__)
Order = Callable[[np.ndarray], np.ndarray]  # from positions in the stream to the numbers of records
_MOST_TICKETS = 1 << 24


def sample_order(dataset: Dataset, config: InputConfig, world: World) -> Order:
    """Collective."""
    if config.sampler.name == UNIFORM:
        return functools.partial(records_at, count=len(dataset), seed=config.random_seed)
    rarity = find_rarity(dataset, world, config.counted_from)
    tickets = world.together(lambda: tickets_of(config.sampler, rarity) if rarity else np.empty(len(dataset), np.int64))
    world.broadcast_array(tickets)
    least, most = np.array([tickets.min(), tickets.max()]) / tickets.mean()
    log.info("The sampler %s draws a picture %.3g to %.3g times in an epoch", config.sampler.name, least, most)
    return functools.partial(weighted_records_at, ends=np.cumsum(tickets, out=tickets), seed=config.random_seed)


def tickets_of(sampler: Choice, rarity: Rarity) -> np.ndarray:
    """The weights as whole numbers, so that a machine's rounding does not move the order."""
    try:
        weights = np.asarray(SAMPLERS.bind(sampler)(*rarity), np.float64)
    except Exception as error:
        raise UserError(f"the sampler {sampler.name} fails with {describe_failure(error)}; mend it") from error
    if weights.shape != rarity.rarest.shape:
        raise UserError(
            f"the sampler {sampler.name} returns the shape {list(weights.shape)} for {len(rarity.rarest)} pictures; "
            "return a weight for each picture"
        )
    if not (weights.min() >= 0 and 0 < weights.max() < np.inf):
        raise UserError(
            f"the sampler {sampler.name} returns weights from {weights.min():g} to {weights.max():g}; "
            "return finite ones of at least 0, and not all 0"
        )
    return np.maximum(np.rint(weights / weights.max() * _MOST_TICKETS).astype(np.int64), weights > 0)


def check_sampler(sampler: Choice, count: int, class_num: int) -> None:
    """Try it on made-up labels, before the long pass over the real ones."""
    rarest = np.resize(np.arange(class_num, dtype=np.int32), count)
    rarity = Rarity(rarest, np.maximum(np.bincount(rarest, minlength=class_num), 1))
    if not np.array_equal(tickets_of(sampler, rarity), tickets_of(sampler, rarity)):
        raise UserError(
            f"the sampler {sampler.name} gave two results for the same labels, so a run could not resume exactly; "
            "use no random numbers in it"
        )
