"""What a rank of `predict` or `features` does under a launcher, so that its job neither hangs nor loses a share."""

import contextlib
import logging
import os
import signal
import stat
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from resnet.comm import launcher
from resnet.comm.runtime import prepare_tensorflow
from resnet.comm.signals import STOP_SIGNALS, listening
from resnet.comm.world import SharedError, World, join, say
from resnet.config.predict import ImageSettings
from resnet.errors import UserError

log = logging.getLogger(__name__)
C = TypeVar("C", bound=ImageSettings)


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
