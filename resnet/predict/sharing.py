"""`predict` and `features` on several ranks.

Ranks that have the same command share one input: rank 0 deals batches out in rounds, and gets their results back in
the input's order. Ranks that have different commands work alone.
"""

import contextlib
import itertools
import logging
import os
import pickle
import signal
import stat
import sys
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from resnet.comm import launcher
from resnet.comm.runtime import prepare_tensorflow
from resnet.comm.signals import STOP_SIGNALS, listening
from resnet.comm.world import SharedError, World, join, say
from resnet.config.predict import ImageSettings
from resnet.errors import UserError
from resnet.images import BadImage
from resnet.images.paths import read_file
from resnet.inference.listing import Listed, located
from resnet.inference.outputs import one_line
from resnet.predict.batches import Batch, Result, fingerprint

log = logging.getLogger(__name__)
C = TypeVar("C", bound=ImageSettings)
_IMAGES_A_ROUND = 128  # for each rank. Ranks wait for one another between rounds, and more images even out their times.
Finish = Callable[[Result], None]
Work = Callable[[Iterable[Batch], Finish], None]
_SAMPLES = 8  # of each rank's first images, which rank 0 reads too
_Sights = list[tuple[Listed, str]]  # images, and what a rank finds there


def world_for(share_work: bool | None) -> World:
    """Joining MPI waits for every rank, which a script that labels its own pictures on each must not do."""
    if share_work is not None:
        return join() if share_work else World()
    if launcher.detect().size != 1 and launcher.is_inside_a_ranks_script():
        log.info("A script started this command, so each rank works alone; to share one list, add --share_work")
        return World()
    try:
        return join()
    except UserError as error:
        log.warning("WARNING: this rank works alone, since %s", error)
        return World()


def run(command: Callable[[C, Sequence[str], World], None], config: C, arguments: Sequence[str], world: World) -> None:
    """Collective. Ranks that have their own lists and outputs work as one process each."""
    prepare_tensorflow(world)  # shares out the cores and GPUs, before reading a model may start TensorFlow
    own = config, list(arguments), config.share_work or (_folder(), _redirected_list(config))
    is_shared = all(world.allgather(world.broadcast(own) == own))
    with _signals_end_all(world):
        if is_shared:
            world.on_root(lambda: _refuse_forwarded_list(config, world))
            _discard_copied_input(world)
            command(config, arguments, world)
            return
        log.info("The ranks differ in their command lines, folders or input, so each works alone")
        try:
            command(config, arguments, World())
        except SharedError as error:  # the other ranks know nothing of it
            raise UserError(str(error)) from None


def _folder() -> str | None:
    with contextlib.suppress(OSError):
        return str(Path.cwd())
    return None


def _reads_input(config: ImageSettings) -> bool:
    return "-" in (config.list, config.images) and sys.__stdin__ is not None


def _redirected_list(config: ImageSettings) -> Path | None:
    """The file that the shell gave this rank as standard input."""
    return Path("/dev/stdin").resolve() if _reads_input(config) and stat.S_ISREG(os.fstat(0).st_mode) else None


def _refuse_forwarded_list(config: ImageSettings, world: World) -> None:
    is_forwarded = world.size > 1 and "OMPI_COMM_WORLD_RANK" in os.environ
    if is_forwarded and _reads_input(config) and not _redirected_list(config):
        raise UserError(
            "Open MPI's mpirun may repeat parts of standard input, or never end it; "
            "give the list as a file or a named pipe"
        )


def _discard_copied_input(world: World) -> None:
    """srun copies standard input to every rank, and stalls once one leaves its copy unread, or even closes it."""

    def discard() -> None:
        with contextlib.suppress(OSError):
            while os.read(0, 1 << 16):
                pass

    is_slurm_task = os.environ.get("SLURM_PROCID") == str(world.rank)
    if is_slurm_task and not world.is_root and sys.__stdin__ and stat.S_ISFIFO(os.fstat(0).st_mode):
        threading.Thread(target=discard, name="input", daemon=True).start()


def _signals_end_all(world: World) -> contextlib.AbstractContextManager[None]:
    """By default srun lets the others wait for a rank that died. Results are already saved as they come."""

    def end_job(number: int) -> None:
        with contextlib.suppress(OSError):  # the launcher may have gone
            say(f"{world.describe(world.rank)} got {signal.Signals(number).name}, which ends the job")
        world.abort(128 + number)

    return listening(STOP_SIGNALS, end_job) if world.size > 1 and world.is_thread_safe else contextlib.nullcontext()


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
