"""Our build of `horovodrun` runs its launcher on several hosts through this module.

Open MPI 5's launcher exits with 0 when it loses a host's daemon. It tells no rank first, so only a parent that reads
its message can fail in its place.
"""

import contextlib
import ctypes
import os
import select
import signal
import subprocess
import sys
import threading
import time

from resnet.errors import EXIT_CRASH

_LOST_HOST = b"has lost communication with a remote daemon"
_FORWARDED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_PR_SET_PDEATHSIG, _SI_KERNEL = 1, 0x80  # These values come from Linux's headers.
_POLL_SECONDS, _FORWARDING_SECONDS = 0.2, 3


def run(command: str) -> int:
    """Return the launcher's exit status, which is never 0 after the loss of a host."""
    launcher = subprocess.Popen(
        f"exec {command}",
        shell=True,
        stderr=subprocess.PIPE,
        close_fds=False,
        preexec_fn=lambda: ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),  # It ends when we do.
    )
    signal.pthread_sigmask(signal.SIG_BLOCK, _FORWARDED)
    threading.Thread(target=_forward_signals, args=(launcher,), daemon=True).start()
    has_lost_host = _relay_messages(launcher)
    status = launcher.wait()
    return 128 - status if status < 0 else status or EXIT_CRASH * has_lost_host


def _relay_messages(launcher: subprocess.Popen[bytes]) -> bool:
    """Relay until the launcher ends, since its ranks may keep the pipe open. Return whether it told of a lost host."""
    assert launcher.stderr
    pipe, recent, has_lost_host = launcher.stderr.fileno(), b"", False
    while True:
        has_ended = launcher.poll() is not None
        if select.select([pipe], [], [], 0 if has_ended else _POLL_SECONDS)[0]:
            if not (text := os.read(pipe, 1 << 16)):
                return has_lost_host
            recent = recent[-len(_LOST_HOST) :] + text
            has_lost_host |= _LOST_HOST in recent
            with contextlib.suppress(OSError):  # Ctrl-C also ends the `tee` that reads our output.
                sys.stderr.buffer.write(text)
                sys.stderr.buffer.flush()
        elif has_ended:
            return has_lost_host


def _forward_signals(launcher: subprocess.Popen[bytes]) -> None:
    """The launcher may have got the same signal, and a second would cut short its ranks' time to pause it and save."""
    while True:
        received = signal.sigwaitinfo(_FORWARDED)
        if received.si_code != _SI_KERNEL:  # A terminal's signals reach the launcher by themselves.
            time.sleep(_FORWARDING_SECONDS)
            launcher.send_signal(received.si_signo)
            signal.sigtimedwait([received.si_signo], 0)  # `timeout` signals both this process and its group.


if __name__ == "__main__":
    sys.exit(run(sys.argv[1]))
