"""Scaling efficiency across a slow link between two separate hosts, beside PyTorch's DistributedDataParallel.

Each contender first runs as two independent processes. The link is then limited so that a float32 allreduce of all
gradients lasts 1.2 of its steps, and it runs as two ranks. It needs root, iproute2, sshd and `scripts/setup.sh --test`.
docs/scaling.md has the method.
"""

import argparse
import contextlib
import functools
import json
import math
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from contenders import HERE, ONE_THREAD, time_together, torch_settings
from run import build_records, parse_with_common_flags, report

from resnet.config.model import ModelSpec
from resnet.model.structure import MOVING_STATISTICS
from resnet.model.variables import kind_of, variable_shapes

sys.path.append(str(HERE.parent))
from tests.gpu import null_gpu

SPEC, BATCH = ModelSpec(depth=50, width=32, image_size=96, class_num=4000), 64
SHAPES = variable_shapes(SPEC)
GRADIENTS = sum(math.prod(shape) for name, shape in SHAPES.items() if kind_of(name) not in MOVING_STATISTICS)
STEPS_PER_ALLREDUCE = 1.2
WARM_UP = 4  # steps that are not timed
PAYLOAD_SHARE = 1448 / 1514  # of an Ethernet frame that carries TCP
HOSTS = ("h1", "h2")
CONTENDERS = {
    "ours": "a GPU's step, on a stand-in card that leaves the cores to the link",
    "serial": "the same with overlap switched off",
    "xla": "our step on the CPU, with XLA",
    "noxla": "the same without",
    "ddp": "PyTorch on the CPU",
}
Times = dict[str, float]


@dataclass(frozen=True)
class Link:
    tool: Sequence[str]

    def on(self, host: str, *command: str) -> list[str]:
        return [*self.tool, "on", host, *command]

    def on_both(self, *command: str) -> list[str]:
        """As two ranks."""
        places = "-np", str(len(HOSTS)), "-H", ",".join(f"{host}:1" for host in HOSTS), "--network-interface=eth0"
        return self.on(HOSTS[0], "horovodrun", *places, *command)

    @contextlib.contextmanager
    def limited(self, allreduce_seconds: float) -> Iterator[None]:
        """Between two ranks, each sends as many bytes as the message has."""
        self._set_rate(f"{round(32 * GRADIENTS / PAYLOAD_SHARE / allreduce_seconds)}bit")
        yield
        self._set_rate("off")

    def offload(self) -> None:
        """Keep TCP's large packets below the limiter's burst. Else the host's CPU cuts them up, as a card would."""
        for host in HOSTS:
            subprocess.run(self.on(host, "ip", "link", "set", "eth0", "gso_max_size", "32768"), check=True)

    def _set_rate(self, rate: str) -> None:
        for host in HOSTS:
            subprocess.run([*self.tool, "rate", host, rate], check=True)


@contextlib.contextmanager
def two_hosts(folder: Path) -> Iterator[Link]:
    script = HERE.parent / "tests/cluster/tools/mini_hosts.sh"
    tool = ["env", f"HOSTS_STATE={folder / 'hosts'}", f"HOSTS_PREFIX={folder.name}", str(script)]
    try:
        subprocess.run([*tool, "up", str(len(HOSTS))], check=True)
        yield Link(tool)
    finally:
        subprocess.run([*tool, "down"], check=True)


def summing_seconds(timeline: Path) -> float:
    """Of one step: each message's median time in an allreduce, by Horovod's timeline."""
    open_events, times = defaultdict(list), defaultdict(list)
    for event in json.loads(timeline.read_text().rstrip().rstrip(",]") + "]"):
        if event.get("ph") == "B":
            open_events[event["pid"]].append(event)
        elif event.get("ph") == "E" and (began := open_events[event["pid"]].pop())["name"] == "ALLREDUCE":
            times[event["pid"]].append((event["ts"] - began["ts"]) / 1e6)
    return sum(statistics.median(each) for each in times.values() if len(each) > 1)  # the test sums come only once


def our_step(
    link: Link, with_timeline: bool, command: Sequence[str], settings: Mapping[str, str], together: bool
) -> Times:
    with tempfile.TemporaryDirectory() as folder:
        if not together:
            return _time([link.on(host, *command, f"--model_dir={folder}/{host}") for host in HOSTS], settings)
        timeline = Path(folder, "timeline.json")
        recording = [f"--timeline-filename={timeline}"] * with_timeline
        times = _time([link.on_both(*recording, *command, f"--model_dir={folder}/run")], settings)
        return times | ({"summing": summing_seconds(timeline)} if with_timeline else {})


def torch_step(link: Link, python: str, flags: Sequence[str], together: bool) -> Times:
    command = [python, str(HERE / "peer_torch.py"), "--bucket_mb=5", *flags]
    with tempfile.TemporaryDirectory() as folder:
        commands = [
            link.on(host, *command, *["--ddp", str(rank), "2", f"{folder}/meet"] * together)
            for rank, host in enumerate(HOSTS)
        ]
        return _time(commands, torch_settings("eth0"))


def _time(commands: Sequence[list[str]], settings: Mapping[str, str]) -> Times:
    rate = time_together(commands, {**settings, **ONE_THREAD}, images_per_step=1, average=_mean_step)["images/s"]
    return {"step": len(commands) / rate}


def _mean_step(seconds: list[float]) -> float:
    """Over half of the run, so that slow steps count. A line may come a step late, so this is the median half."""
    timed = seconds[WARM_UP - 1 :]
    half = math.ceil(len(timed) / 2)
    return statistics.median(statistics.mean(timed[first : first + half]) for first in range(len(timed) - half + 1))


def scaling(link: Link, step: Callable[[bool], Times]) -> dict[str, float]:
    apart = step(False)["step"]
    with link.limited(STEPS_PER_ALLREDUCE * apart):
        together = step(True)
    figures = {"efficiency": apart / together["step"], "s apart": apart, "s together": together["step"]}
    if summing := together.get("summing"):
        figures |= {"s summing": summing, "if none overlaps": apart / (apart + summing)}
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    meanings = "; ".join(f"{name}: {meaning}" for name, meaning in CONTENDERS.items())
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS), help=meanings)
    parser.add_argument("--flags", default="", help="more flags for our runs, such as --flags=--neg_select=0.6")
    parser.add_argument("--timeline", action="store_true", help="time the sums too, which slows a rank on a CPU")
    parser.add_argument("--kernel_ms", type=float, default=0.6, help="the time of each kernel on the stand-in card")
    options, photos = parse_with_common_flags(parser, steps=24)
    if options.steps <= WARM_UP:
        parser.error(f"needs more than {WARM_UP} --steps")
    shared = (
        *(f"--resnet_size={SPEC.depth}", f"--width={SPEC.width}", f"--image_size={SPEC.image_size}"),
        *(f"--class_num={SPEC.class_num}", f"--batch_size={BATCH}", f"--max_iter={options.steps}"),
        "--compression=fp16",
    )
    with tempfile.TemporaryDirectory(prefix="link-") as folder, two_hosts(Path(folder)) as link:
        link.offload()
        records = build_records(photos, Path(folder, "photos"), classes=SPEC.class_num)
        flags = (*shared, f"--data_dir={records}", "--log_interval=1", "--recompute_bn=0", *options.flags.split())
        card = null_gpu.build(Path(folder))
        on_card = sys.executable, str(HERE / "link_rank.py"), str(options.kernel_ms / 1e3)
        on_cpu = sys.executable, "-m", "resnet", "train", "--device=cpu"
        train = functools.partial(our_step, link, options.timeline)
        steps = {
            "ours": functools.partial(train, [*on_card, "overlap", *flags], card),
            "serial": functools.partial(train, [*on_card, "serial", *flags], card),
            "xla": functools.partial(train, [*on_cpu, "--xla", *flags], {}),
            "noxla": functools.partial(train, [*on_cpu, "--noxla", *flags], {}),
            "ddp": functools.partial(torch_step, link, options.torch_python, shared),
        }
        chosen = [name for name in options.only if name != "ddp" or options.torch_python]
        report("link", [{name: scaling(link, steps[name]) for name in chosen} for _ in range(options.rounds)])


if __name__ == "__main__":
    main()
