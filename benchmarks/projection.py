"""Project the ML-Images job on many cards, from our real messages and host time, a card's step and an assumed network.

docs/scaling.md gives the source of each number.
"""

import argparse
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from gpu_counts import HOST_MS, measure
from run import LABELS_PER_IMAGE

from resnet.comm.runtime import start_tensorflow
from resnet.config.model import ModelSpec
from resnet.config.resolved import DataFacts, Run
from resnet.config.train import TrainConfig, load_recipe
from resnet.model.architectures import forward
from resnet.model.structure import MOVING_STATISTICS
from resnet.model.variables import kind_of, trainable_names, variable_shapes
from resnet.parts.heads.linear import CLASSIFIER
from resnet.parts.layers import Layers
from resnet.training.setup.resolve import resolve

SPEC = ModelSpec(class_num=11166)
SHAPES = variable_shapes(SPEC)
WEIGHTS = sum(math.prod(shape) for shape in SHAPES.values())
HOP_SECONDS, PAYLOAD_SHARE = 2e-6, 0.9  # a hop's latency, and the share of a link's rate that an allreduce gets
UPDATE_BYTES, WIRE_BYTES = 24, 12  # of GPU memory traffic for each weight: in the update; in packing and unpacking
CUT_SECONDS = 70 * 5e-6  # for the small kernels that cutting a step into segments adds


class Card(NamedTuple):
    name: str
    step_seconds: dict[tuple[str, int], float]  # by precision and batch, on one card, with the update
    memory_bytes_per_second: float
    links: tuple[int, ...]  # in Gb/s


P100 = Card("P100", {("float32", 4): 0.067}, 0.55e12, (70,))  # all assumed
H100 = Card("H100", {("float32", 4): 0.0078, ("float32", 32): 0.0246, ("bfloat16", 64): 0.0204}, 3e12, (200, 400))
JOBS: tuple[tuple[Card, int, str, dict[str, Any]], ...] = (
    (P100, 256, "ml-images", {}),
    (H100, 256, "ml-images", {}),
    (H100, 32, "ml-images", {"batch_size": 32}),
    (H100, 16, "ml-images-bf16", {}),
    (H100, 8, "ml-images-bf16", {}),
)


class Message(NamedTuple):
    ready: float  # the share of the forward and backward passes that comes before it
    size: int  # in bytes


class _Products(Layers):
    """Counts each kernel's multiplications for one image. A tensor is its side and its channels."""

    def __init__(self) -> None:
        self.counts: dict[str, int] = {}

    def conv(self, name: str, x: tuple[int, int], filters: int, size: int, stride: int = 1) -> tuple[int, int]:
        side = math.ceil(x[0] / stride)
        self.counts[f"{name}/kernel"] = (side * size) ** 2 * x[1] * filters
        return side, filters

    def dense(self, name: str, x: tuple[int, int], units: int) -> tuple[int, int]:
        return self.conv(name, (1, x[1]), units, 1)

    def norm(self, name: str, x: tuple[int, int]) -> tuple[int, int]:
        return x

    def add(self, shortcut: tuple[int, int], branch: tuple[int, int]) -> tuple[int, int]:
        return shortcut

    def relu(self, x: tuple[int, int]) -> tuple[int, int]:
        return x

    def max_pool(self, x: tuple[int, int]) -> tuple[int, int]:
        return math.ceil(x[0] / 2), x[1]

    mean = relu


def messages_of(config: Run, ranks: int) -> Iterator[Message]:
    """The backward pass takes two thirds of the time, shared among layers by their arithmetic."""
    from resnet.model.packing import Packing
    from resnet.training.update.allreduce import Allreduce

    products = _Products()
    forward(SPEC, products, (SPEC.image_size, 3))
    statistics = {name: shape for name, shape in SHAPES.items() if kind_of(name) in MOVING_STATISTICS}
    exchange = Allreduce(config, Packing(SHAPES), trainable_names(SPEC), CLASSIFIER, statistics, ranks)
    # Evenly spread labels touch the most classes, so real ones send less of the head.
    unweighted = (1 - LABELS_PER_IMAGE / SPEC.class_num) ** config.batch.global_batch_size * (
        1 - config.settings.neg_select
    )
    columns = exchange.columns_for(np.arange(SPEC.class_num) >= unweighted * SPEC.class_num)
    done = 0
    for bucket in exchange.buckets:
        done += sum(products.counts.get(name, 0) for name in bucket.shapes)
        yield Message((1 + 2 * done / sum(products.counts.values())) / 3, bucket.blank(columns).nbytes)


def ring_seconds(size: int, ranks: int, gigabits: int) -> float:
    """A ring allreduce has 2 (N - 1) hops. Each costs the latency and moves 1 / N of the message."""
    return 2 * (ranks - 1) * (HOP_SECONDS + 8 * size / ranks / (PAYLOAD_SHARE * gigabits * 1e9))


def update_seconds(
    card: Card, config: Run, messages: Sequence[Message], ranks: int, gigabits: int
) -> tuple[float, float]:
    """The card's time alone, and among `ranks`. Messages travel one at a time, and only during the last pass."""
    update, wire = (WEIGHTS * each / card.memory_bytes_per_second for each in (UPDATE_BYTES, WIRE_BYTES))
    one_pass, sent = card.step_seconds[config.settings.precision, config.batch.batch_size] - update, 0.0
    for message in messages:
        sent = max(sent, message.ready * one_pass) + ring_seconds(message.size, ranks, gigabits)
    alone = config.batch.accumulation_steps * one_pass + update
    return alone, alone + sent - one_pass + wire + CUT_SECONDS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--host_ms", type=float, help="lost in an update; default: the host's whole time at batch 4")
    parser.add_argument("--compression", choices=("fp16", "none"), default="fp16")
    options = parser.parse_args()
    host_ms = measure("mlimages4", 256)[HOST_MS] if options.host_ms is None else options.host_ms
    print(f"The card waits {host_ms:.1f} ms for its host in each update.\n")
    start_tensorflow()
    print("| Recipe | Cards x batch x passes | MB sent | Gb/s | Alone, ms | Together, ms | Efficiency | Images/s |")
    print("|---" * 8 + "|")
    for card, ranks, recipe, flags in JOBS:
        settings = load_recipe(recipe, flags | {"compression": options.compression}).settings
        config = resolve(TrainConfig(**settings), DataFacts(1, SPEC.class_num), ranks)
        batch, messages = config.batch, list(messages_of(config, ranks))
        for gigabits in card.links:
            alone, together = update_seconds(card, config, messages, ranks, gigabits)
            together += host_ms / 1e3
            print(
                f"| `{recipe}` | {ranks} {card.name} x {batch.batch_size} x {batch.accumulation_steps} "
                f"| {sum(message.size for message in messages) / 1e6:.0f} | {gigabits} | {1e3 * alone:.1f} "
                f"| {1e3 * together:.1f} | {alone / together:.0%} | {batch.global_batch_size / together:,.0f} |"
            )


if __name__ == "__main__":
    main()
