"""`predict` and `features` on several ranks.

Ranks that have the same command share one input: rank 0 deals batches out in rounds, and gets their results back in
the input's order. Ranks that have different commands work alone.
"""

import contextlib
import functools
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
from resnet.predict.journal import Journal
from resnet.progress import ProgressBar

log = logging.getLogger(__name__)
# Each rank gets this many. Ranks wait for one another between rounds, and more images even out their times.
_IMAGES_A_ROUND = 128
Finish = Callable[[Result], None]
Work = Callable[[Iterable[Batch], Finish], None]
_SAMPLES = 8  # Rank 0 also reads this many of each rank's first images, to compare them.
_Checksums = list[tuple[Listed, str]]  # The text says what size and checksum a rank read.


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


@contextlib.contextmanager
def sharing_ranks(config: ImageSettings, arguments: Sequence[str], world: World) -> Iterator[World]:
    """Yield the ranks that share this rank's images: all of them, or only itself if their commands differ."""
    prepare_tensorflow(world)  # Cores and GPUs are shared out before reading a model starts TensorFlow.
    own = config, list(arguments), config.share_work or (_folder(), _redirected_list(config))
    is_shared = all(world.allgather(world.broadcast(own) == own))
    with _signals_end_all(world):
        if is_shared:
            world.on_root(lambda: _refuse_forwarded_list(config, world))
            _discard_copied_input(world)
            yield world
            return
        log.info("The ranks differ in their command lines, folders or input, so each works alone")
        try:
            yield World()
        except SharedError as error:  # The other ranks know nothing of it.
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
        with contextlib.suppress(OSError):  # The launcher may have gone.
            say(f"{world.describe(world.rank)} got {signal.Signals(number).name}, which ends the job")
        world.abort(128 + number)

    return listening(STOP_SIGNALS, end_job) if world.size > 1 and world.is_thread_safe else contextlib.nullcontext()


def share(world: World, batches: Iterator[Batch], batch_size: int, work: Work, receive: Finish) -> None:
    """Every rank does `work` on its part of rank 0's `batches`, and rank 0 `receive`s the results."""
    if world.size == 1:
        work(batches, receive)
        return
    io_thread = ThreadPoolExecutor(1)
    try:
        rounds = _Rounds(world, batches, batch_size, receive, io_thread)
        work(rounds.own_batches(), rounds.finished.append)
        rounds.close()
    finally:
        io_thread.shutdown(wait=False)  # After a failure it may be waiting for a pipe.


def skip_saved(world: World, batches: Iterator[Batch], batch_size: int, journal: Journal | None) -> Iterator[Batch]:
    """Return rank 0's `batches`, from the first that its `journal` lacks. All ranks help to look at the files."""
    dealt: list[Batch] = []

    def deal() -> list[bytes]:
        dealt[:] = _next_round(batches, batch_size, world.size)
        return _shares(dealt, world.size)

    def drop_saved(found: list[dict[int, str]]) -> bool:
        prints = {number: value for each in found for number, value in each.items()}
        dealt[:] = itertools.dropwhile(lambda batch: journal and journal.follow(prints[batch.number]), dealt)
        progress.advance(batch_size * len(prints))
        return not dealt

    with ProgressBar("Checking saved results", "images") as progress:
        while shares := world.on_root(deal):
            own = {number: fingerprint(map(located, images)) for number, images in pickle.loads(shares[world.rank])}
            if not world.on_root(functools.partial(drop_saved, world.gather(own))):
                break
    return itertools.chain(dealt, batches)


class _Rounds:
    """Rank 0 reads and writes in `io_thread` during a round, so that the others need not wait for that."""

    def __init__(
        self, world: World, batches: Iterator[Batch], batch_size: int, receive: Finish, io_thread: ThreadPoolExecutor
    ) -> None:
        self._world, self._batches, self._batch_size = world, batches, batch_size
        self._receive, self._io_thread = receive, io_thread
        self.finished: list[Result] = []
        self._numbers: list[int] = []  # These batches are dealt out, and not yet received.
        self._early: dict[int, Result] = {}
        self._next: Future[list[bytes]] = io_thread.submit(self._deal)

    def own_batches(self) -> Iterator[Batch]:
        """All collectives happen here, so their order does not depend on how far a rank decodes ahead."""
        shares = self._exchange()
        first = pickle.loads(shares[self._world.rank]) if shares and not self._world.is_root else []
        samples = [listed for batch in first for listed in batch.images][:_SAMPLES]
        while shares:
            yield from pickle.loads(shares[self._world.rank])
            shares, samples = self._exchange(samples), []

    def close(self) -> None:
        self._exchange()
        self._world.on_root(self._next.result)

    def _exchange(self, samples: Iterable[Listed] = ()) -> list[bytes]:
        world, results = self._world, self.finished.copy()
        self.finished.clear()
        skipped = [listed for result in results for listed, _ in result.skipped]
        checksums = [(listed, _checksum_of(listed)) for listed in (*skipped, *samples)]
        shares, checksums_of_root = world.on_root(lambda: (self._next.result(), checksums))
        if checksums_of_root:
            world.together(lambda: self._compare_files(0, checksums_of_root))
        reports = world.gather((results, checksums))
        if world.is_root:
            self._next = self._io_thread.submit(self._receive_and_deal, reports)
        return shares

    def _receive_and_deal(self, reports: list[tuple[list[Result], _Checksums]]) -> list[bytes]:
        for rank, (results, checksums) in enumerate(reports):
            self._compare_files(rank, checksums)
            self._early.update((result.number, result) for result in results)
        while self._numbers and self._numbers[0] in self._early:
            self._receive(self._early.pop(self._numbers.pop(0)))
        return self._deal()

    def _deal(self) -> list[bytes]:
        dealt = _next_round(self._batches, self._batch_size, self._world.size)
        self._numbers += [batch.number for batch in dealt]
        return _shares(dealt, self._world.size)

    def _compare_files(self, rank: int, checksums: _Checksums) -> None:
        """A node's own disk may lack an image, or hold another under its name."""
        world = self._world
        for listed, theirs in checksums if rank != world.rank else ():
            if (own := _checksum_of(listed)) != theirs:
                raise UserError(
                    f"the ranks differ on {one_line(located(listed).name)}: {world.describe(rank)} {theirs}, but "
                    f"{world.describe(world.rank)} {own}; put the images where every rank sees them, or let each "
                    "label its own with --share_work=false"
                )


def _next_round(batches: Iterator[Batch], batch_size: int, ranks: int) -> list[Batch]:
    return list(itertools.islice(batches, ranks * max(1, _IMAGES_A_ROUND // batch_size)))


def _shares(dealt: list[Batch], ranks: int) -> list[bytes]:
    """Pickle each rank's batches apart, so that it unpacks only its own. The list is empty at the input's end."""
    return [pickle.dumps(dealt[rank::ranks]) for rank in range(ranks)] if dealt else []


def _checksum_of(listed: Listed) -> str:
    path = located(listed).path
    with contextlib.suppress(BadImage, OSError):
        if path.is_file():
            data = read_file(path)
            return f"reads {len(data):,} bytes with checksum {zlib.crc32(data):08x}"
    return "cannot read it"
