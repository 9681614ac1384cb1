"""Rank 0 deals batches out in rounds, and gets their results back in the input's order."""

import contextlib
import itertools
import pickle
import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from resnet.comm.world import World
from resnet.errors import UserError
from resnet.images import BadImage
from resnet.images.paths import read_file
from resnet.inference.listing import Listed, located
from resnet.inference.outputs import one_line
from resnet.predict.batches import Batch, Result, fingerprint

_IMAGES_A_ROUND = 128  # for each rank. Ranks wait for one another between rounds, and more images even out their times.
Finish = Callable[[Result], None]
Work = Callable[[Iterable[Batch], Finish], None]
_SAMPLES = 8  # of each rank's first images, which rank 0 reads too
_Sights = list[tuple[Listed, str]]  # images, and what a rank finds there


def share(world: World, batches: Iterator[Batch], batch_size: int, work: Work, receive: Finish) -> None:
    """Collective. Every rank does `work` on its part of rank 0's `batches`, and rank 0 `receive`s the results."""
    if world.size == 1:
        work(batches, receive)
        return
    clerk = ThreadPoolExecutor(1)
    try:
        rounds = _Rounds(world, batches, batch_size, receive, clerk)
        work(rounds.own_batches(), rounds.finished.append)
        rounds.close()
    finally:
        clerk.shutdown(wait=False)  # after a failure it may be waiting for a pipe


def skip_known(
    world: World, batches: Iterator[Batch], batch_size: int, is_known: Callable[[str], bool]
) -> Iterator[Batch]:
    """Collective. Rank 0's `batches`, from the first whose fingerprint is not known to it."""
    dealt: list[Batch] = []

    def deal() -> list[bytes]:
        dealt[:] = _next_round(batches, batch_size, world.size)
        return _hands(dealt, world.size)

    def drop_known(found: list[dict[int, str]]) -> bool:
        prints = {number: value for each in found for number, value in each.items()}
        dealt[:] = itertools.dropwhile(lambda batch: is_known(prints[batch.number]), dealt)
        return not dealt

    while hands := world.on_root(deal):
        own = {number: fingerprint(map(located, images)) for number, images in pickle.loads(hands[world.rank])}
        found = world.gather(own)
        if not world.on_root(lambda: drop_known(found)):  # noqa: B023 (called at once)
            break
    return itertools.chain(dealt, batches)


class _Rounds:
    """Rank 0 reads and writes in the thread `clerk`, during a round, so that the others need not wait for that."""

    def __init__(
        self, world: World, batches: Iterator[Batch], batch_size: int, receive: Finish, clerk: ThreadPoolExecutor
    ) -> None:
        self._world, self._batches, self._batch_size = world, batches, batch_size
        self._receive, self._clerk = receive, clerk
        self.finished: list[Result] = []
        self._numbers: list[int] = []  # dealt, and not yet received
        self._early: dict[int, Result] = {}
        self._next: Future[list[bytes]] = clerk.submit(self._deal)

    def own_batches(self) -> Iterator[Batch]:
        """All collectives happen here, so their order does not depend on how far a rank decodes ahead."""
        hands = self._exchange()
        first = pickle.loads(hands[self._world.rank]) if hands and not self._world.is_root else []
        samples = [listed for batch in first for listed in batch.images][:_SAMPLES]
        while hands:
            yield from pickle.loads(hands[self._world.rank])
            hands, samples = self._exchange(samples), []

    def close(self) -> None:
        self._exchange()
        self._world.on_root(self._next.result)

    def _exchange(self, samples: Iterable[Listed] = ()) -> list[bytes]:
        world, results = self._world, self.finished.copy()
        self.finished.clear()
        skipped = [listed for result in results for listed, _ in result.skipped]
        sights = [(listed, _sight_of(listed)) for listed in (*skipped, *samples)]
        hands, sights_of_root = world.on_root(lambda: (self._next.result(), sights))
        if sights_of_root:
            world.together(lambda: self._look_again(0, sights_of_root))
        reports = world.gather((results, sights))
        if world.is_root:
            self._next = self._clerk.submit(self._receive_and_deal, reports)
        return hands

    def _receive_and_deal(self, reports: list[tuple[list[Result], _Sights]]) -> list[bytes]:
        for rank, (results, sights) in enumerate(reports):
            self._look_again(rank, sights)
            self._early.update((result.number, result) for result in results)
        while self._numbers and self._numbers[0] in self._early:
            self._receive(self._early.pop(self._numbers.pop(0)))
        return self._deal()

    def _deal(self) -> list[bytes]:
        dealt = _next_round(self._batches, self._batch_size, self._world.size)
        self._numbers += [batch.number for batch in dealt]
        return _hands(dealt, self._world.size)

    def _look_again(self, rank: int, sights: _Sights) -> None:
        """A node's own disk may lack an image, or hold another under its name."""
        world = self._world
        for listed, theirs in sights if rank != world.rank else ():
            if (own := _sight_of(listed)) != theirs:
                raise UserError(
                    f"the ranks differ on {one_line(located(listed).name)}: {world.describe(rank)} {theirs}, but "
                    f"{world.describe(world.rank)} {own}; put the images where every rank sees them, or let each "
                    "label its own with --share_work=false"
                )


def _next_round(batches: Iterator[Batch], batch_size: int, ranks: int) -> list[Batch]:
    return list(itertools.islice(batches, ranks * max(1, _IMAGES_A_ROUND // batch_size)))


def _hands(dealt: list[Batch], ranks: int) -> list[bytes]:
    """Pickled one by one, so that a rank unpacks only its own. Empty at the end of the input."""
    return [pickle.dumps(dealt[rank::ranks]) for rank in range(ranks)] if dealt else []


def _sight_of(listed: Listed) -> str:
    path = located(listed).path
    with contextlib.suppress(BadImage, OSError):
        if path.is_file():
            data = read_file(path)
            return f"reads {len(data):,} bytes with checksum {zlib.crc32(data):08x}"
    return "cannot read it"
