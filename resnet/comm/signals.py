"""Hearing of a signal at once. Python runs no handler until TensorFlow or MPI returns to it."""

import contextlib
import signal
import socket
import threading
from collections.abc import Callable, Collection, Iterator

STOP_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM, signal.SIGINT)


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
