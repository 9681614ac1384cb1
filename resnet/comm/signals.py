"""Hear of a signal at once, in a thread. Python runs no handler until TensorFlow or MPI returns to it."""

import contextlib
import os
import signal
import socket
import threading
from collections.abc import Callable, Collection, Iterator

from resnet.comm.world import say
from resnet.errors import EXIT_INTERRUPTED

STOP_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM, signal.SIGINT)


class Caught(threading.Event):
    """Any of STOP_SIGNALS sets this event. A second SIGINT exits at once."""

    def __init__(self) -> None:
        super().__init__()
        self.continued = threading.Event()  # A launcher sends SIGCONT before it ends its ranks.
        self.terminated = threading.Event()
        self._was_interrupted = False

    def note(self, number: int) -> None:
        if number == signal.SIGCONT:
            self.continued.set()
            return
        self.set()
        if number == signal.SIGTERM:
            self.terminated.set()
        elif number == signal.SIGINT:
            with contextlib.suppress(OSError):  # Ctrl-C also ends the `tee` that reads our output.
                if self._was_interrupted:
                    say("interrupted again: quitting without saving")
                else:
                    say("interrupted: saving after this step; press Ctrl-C again to quit at once")
            if self._was_interrupted:
                os._exit(EXIT_INTERRUPTED)
            self._was_interrupted = True


@contextlib.contextmanager
def catching_signals() -> Iterator[Caught]:
    caught = Caught()
    with listening((*STOP_SIGNALS, signal.SIGCONT), caught.note):
        yield caught


@contextlib.contextmanager
def listening(numbers: Collection[int], on_signal: Callable[[int], None]) -> Iterator[None]:
    """Call `on_signal` in a thread of its own, in place of the handlers. Only the main thread can arrange that."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def listen() -> None:
        with reader:
            while received := reader.recv(1):
                if received[0] in numbers:
                    on_signal(received[0])

    reader, writer = socket.socketpair()
    writer.setblocking(False)
    old_socket = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
    old_handlers = {number: signal.signal(number, lambda *_: None) for number in numbers}
    if signal.SIGCONT in numbers:
        signal.siginterrupt(signal.SIGCONT, False)
    listener = threading.Thread(target=listen, name="signals", daemon=True)
    listener.start()
    try:
        yield
    finally:
        for number, handler in old_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        signal.set_wakeup_fd(old_socket)
        writer.shutdown(socket.SHUT_WR)
        listener.join()
        writer.close()
