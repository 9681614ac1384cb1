"""`resnet train`, and `resnet bench`, which takes the same flags."""

import json
import signal
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from resnet.cli import flags
from resnet.comm import outcome, world
from resnet.comm.joining import watching_mpi_start
from resnet.comm.outcome import Kind
from resnet.comm.runtime import start_for_training
from resnet.comm.self_check import Trial
from resnet.comm.watchdog import Watchdog
from resnet.comm.world import join
from resnet.config.declare import Settings, declarations, setting
from resnet.config.resolved import DataFacts
from resnet.config.shared import overwrite_setting
from resnet.config.train import TrainConfig, TrainSettings
from resnet.errors import EXIT_RESUMABLE
from resnet.guard import Outputs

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


_BENCH_USAGE = """usage: [LAUNCHER] resnet bench [--data_dir=DIR] [train flags]

Time input, compute and allreduce apart, and say which limits a run with these flags. Nothing is trained or saved.
Without --data_dir, input is left out and the model has --class_num classes (default 11166)."""
_LOADING_SECONDS = 900


@dataclass(frozen=True, kw_only=True)
class BenchSettings(Settings):
    """Measurement"""

    steps: int = setting(5, "Timed repeats of each part.", at_least=1)
    json: str | None = setting(None, "Also write the figures to this file.")
    overwrite: bool = overwrite_setting()


@dataclass(frozen=True, kw_only=True)
class BenchFlags(BenchSettings, TrainSettings):
    pass


def bench_command(argv: Sequence[str]) -> int:
    given = flags.read_only_flags(BenchFlags, argv, _BENCH_USAGE, flags.RECIPE)
    own = BenchSettings(**{name: given.pop(name) for name in declarations(BenchSettings) if name in given})
    config = TrainConfig(**given)
    from resnet.inference.outputs import as_files, writing
    from resnet.records import open_splits
    from resnet.training.setup.plugins import load_parts, try_parts
    from resnet.training.setup.resolve import facts_of, resolve

    with watching_mpi_start(config.stall_timeout):
        world = join()
    paths, overwrite = as_files(own.json, "json"), own.overwrite
    output = Outputs("bench", paths, overwrite=overwrite, cure="choose another --json, or add --overwrite")
    world.on_root(output.guard)
    dataset = open_splits(config.data_dir, config, world)[0] if config.data_dir else None
    facts = facts_of(dataset) if dataset else DataFacts(1, config.class_num or 11166)
    with Watchdog(world, config.stall_timeout) as watchdog:
        watchdog.enter("loading", _LOADING_SECONDS)
        runtime = start_for_training(world, config.device, Trial.of(config))
        world.together(lambda: load_parts(config))
        run = world.together(lambda: resolve(config, facts, world.size, runtime))
        world.together(lambda: try_parts(run))
        from resnet.training.bench import Bench

        figures = Bench(run, dataset, world, runtime, watchdog, own.steps).measure()
    if world.is_root:
        print(_bench_table(figures))
        if own.json:
            with output.replacing(), writing(own.json, "choose another --json"):
                Path(own.json).write_text(json.dumps(figures, indent=1) + "\n")
    return 0


def _bench_table(figures: Mapping[str, Any]) -> str:
    lines = [f"{figures['world_size']} rank(s), each with {figures['device']}; {figures['averaging']}"]
    for part, seconds in figures["seconds"].items():
        lines.append(
            f"{part.replace('_', ' '):24}{seconds:9.4f} s a step{figures['global_batch'] / seconds:12.1f} images/s"
        )
    messages = figures["message_bytes"]
    lines.append(f"{'gradients':24}{sum(messages) / 1e6:9.1f} MB in {len(messages)} message(s)")
    lines.append(f"{'scaling efficiency':24}{figures['scaling_efficiency']:9.0%} of as many independent ranks")
    batch = figures["batch_size_for_90_percent"]
    if batch > figures["batch_size"]:
        lines.append(f"Efficiency would reach 90% at about --batch_size={batch}, if that fits in memory.")
    elif figures["world_size"] > 1:
        lines.append(f"Efficiency reaches 90% at this --batch_size={batch}.")
    if cores := figures["cores_for_a_gpu"]:
        lines.append(f"Each GPU needs {cores} cores to keep it busy, and fewer if the decoded pictures fit in memory.")
    lines.append(f"The run is limited by {figures['limited_by']}.")
    return "\n".join(lines)
