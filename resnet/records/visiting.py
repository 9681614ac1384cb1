"""Reading every record of a data set once, shared among ranks and threads."""

from collections.abc import Callable, Iterator
from typing import TypeVar

from resnet.comm.pool import own_cores, start_pool
from resnet.comm.watchdog import watched
from resnet.comm.world import World
from resnet.progress import ProgressBar
from resnet.records.dataset import Dataset
from resnet.records.framing import BadRecord
from resnet.records.schema import Record

T = TypeVar("T")
_CHUNK = 32


def visit(dataset: Dataset, action: Callable[[Record], T], world: World) -> Iterator[tuple[int, T | BadRecord]]:
    """The call is collective. Give (number, what `action` made of the record, or its fault) for this rank's share."""

    def one(number: int) -> T | BadRecord:
        try:
            return action(dataset.read(number))
        except BadRecord as error:
            return error
        except OSError as error:
            return BadRecord(f"cannot be read: {error.strerror}")

    share = range(len(dataset) * world.rank // world.size, len(dataset) * (world.rank + 1) // world.size)
    chunks = (share[start : start + _CHUNK] for start in range(0, len(share), _CHUNK))

    def results(cores: int) -> Iterator[tuple[int, T | BadRecord]]:
        with start_pool(cores) as pool, ProgressBar(str(dataset.source), "records", len(share)) as progress:
            done = pool.map(lambda chunk: [(number, one(number)) for number in chunk], chunks)
            for some in watched(done, "reading the records"):
                yield from some
                progress.advance(len(some))

    return results(own_cores(world))
