"""`resnet train`."""

import signal
from collections.abc import Callable, Sequence

from resnet.cli import flags
from resnet.comm import outcome, world
from resnet.comm.outcome import Kind
from resnet.config.train import TrainConfig
from resnet.errors import EXIT_RESUMABLE

USAGE = """usage: resnet train --data_dir=DIR [flags]

Train, or resume the run in --model_dir. Start it under horovodrun, mpiexec or srun for several ranks.
Exit status: 0 finished, 75 stopped and resumable, 2 a mistake to correct, others a crash."""


def read_config(argv: Sequence[str]) -> TrainConfig:
    return TrainConfig(**flags.read_only_flags(TrainConfig, argv, USAGE, flags.RECIPE))


def main(argv: Sequence[str]) -> int:
    config = read_config(argv)
    from resnet.training.run import train

    return run_stoppable(lambda: train(config).stopped_by)


def run_stoppable(action: Callable[[], str | None]) -> int:
    """Run an action that catches signals and returns why it stopped early, and return the exit status."""
    # The action restores these on return. A late repeat of the signal must not replace the exit status.
    for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    stopped_by = action()
    if world.current().is_root:
        outcome.write(Kind.STOPPED if stopped_by else Kind.FINISHED, reason=stopped_by)
    return EXIT_RESUMABLE if stopped_by else 0
