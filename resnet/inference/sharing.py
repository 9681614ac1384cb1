"""Rank 0 deals batches out in rounds, and gets their results back in the input's order."""

import contextlib
import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from resnet.comm.world import World
from resnet.errors import UserError
from resnet.images import BadImage
from resnet.images.paths import read_file
from resnet.inference.batches import Batch, Result, fingerprint
from resnet.inference.listing import Listed, located
from resnet.inference.outputs import one_line

_IMAGES_A_ROUND = 128  # for each rank. Ranks wait for one another between rounds, and more images even out their times.
Finish = Callable[[Result], None]
Work = Callable[[Iterable[Batch], Finish], None]
_Unread = list[tuple[Listed, int | None]]  # skipped images, and how many bytes of each the rank could read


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
        while hands := self._exchange():
            yield from pickle.loads(hands[self._world.rank])

    def close(self) -> None:
        self._exchange()
        self._world.on_root(self._next.result)

    def _exchange(self) -> list[bytes]:
        world, results = self._world, self.finished.copy()
        self.finished.clear()
        unread = [(listed, _readable_bytes(listed)) for result in results for listed, _ in result.skipped]
        hands, unread_by_root = world.on_root(lambda: (self._next.result(), unread))
        if unread_by_root:
            world.together(lambda: self._look_again(0, unread_by_root))
        reports = world.gather((results, unread))
        if world.is_root:
            self._next = self._clerk.submit(self._receive_and_deal, reports)
        return hands

    def _receive_and_deal(self, reports: list[tuple[list[Result], _Unread]]) -> list[bytes]:
        for rank, (results, unread) in enumerate(reports):
            self._look_again(rank, unread)
            self._early.update((result.number, result) for result in results)
        while self._numbers and self._numbers[0] in self._early:
            self._receive(self._early.pop(self._numbers.pop(0)))
        return self._deal()

    def _deal(self) -> list[bytes]:
        dealt = _next_round(self._batches, self._batch_size, self._world.size)
        self._numbers += [batch.number for batch in dealt]
        return _hands(dealt, self._world.size)

    def _look_again(self, rank: int, unread: _Unread) -> None:
        """An image may be skipped only if the fault is the file's, not that of the rank that happened to get it."""
        world = self._world
        for listed, theirs in unread if rank != world.rank else ():
            if (own := _readable_bytes(listed)) != theirs:
                sights = ["cannot read it" if size is None else f"reads {size:,} bytes" for size in (theirs, own)]
                raise UserError(
                    f"the ranks differ on {one_line(located(listed).name)}: {world.describe(rank)} {sights[0]}, but "
                    f"{world.describe(world.rank)} {sights[1]}; put the images where every rank sees them"
                )


def _next_round(batches: Iterator[Batch], batch_size: int, ranks: int) -> list[Batch]:
    return list(itertools.islice(batches, ranks * max(1, _IMAGES_A_ROUND // batch_size)))


def _hands(dealt: list[Batch], ranks: int) -> list[bytes]:
    """Pickled one by one, so that a rank unpacks only its own. Empty at the end of the input."""
    return [pickle.dumps(dealt[rank::ranks]) for rank in range(ranks)] if dealt else []


def _readable_bytes(listed: Listed) -> int | None:
    path = located(listed).path
    with contextlib.suppress(BadImage, OSError):
        if path.is_file():
            return len(read_file(path))
    return None
