"""What a rank of `predict` or `features` does so that its job cannot hang under a launcher."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator

from resnet.comm.world import World, say

_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2)


def leave_input_to_root(world: World) -> None:
    """srun copies standard input to every rank, and stalls once one has left too much of it unread."""
    if not world.is_root:
        with open(os.devnull, "rb") as nothing:  # noqa: PTH123
            os.dup2(nothing.fileno(), 0)


@contextlib.contextmanager
def signals_end_all(world: World) -> Iterator[None]:
    """By default srun lets the others wait for a rank that died. Results are already saved as they come."""
    if world.size == 1 or not world.is_thread_safe:
        yield
        return
    # Python runs no handler while the main thread waits in MPI, but it writes the signal's number here at once.
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    old_writer = signal.set_wakeup_fd(writer)
    old_handlers = {number: signal.signal(number, lambda *_: None) for number in _SIGNALS}
    watcher = threading.Thread(target=_watch, args=(world, reader), name="signals", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        for number, handler in old_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        signal.set_wakeup_fd(old_writer)
        os.close(writer)
        watcher.join()
        os.close(reader)


def _watch(world: World, reader: int) -> None:
    while received := os.read(reader, 1):
        if received[0] in _SIGNALS:
            with contextlib.suppress(OSError):  # the launcher may have gone
                say(f"{world.describe(world.rank)} got {signal.Signals(received[0]).name}, which ends the job")
            world.abort(128 + received[0])
