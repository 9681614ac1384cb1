"""What the choices rest on: the data's shape, and this machine's speed."""

from collections.abc import Callable
from dataclasses import dataclass

from resnet.config.model import ModelSpec


@dataclass(frozen=True)
class Survey:
    spec: ModelSpec  # of the backbone, with the head that it will have
    train_count: int
    val_count: int  # 0 if there is no val/
    single_label: bool
    side: float  # of a square with the area of a typical picture
    aspect: float  # width over height
    ranks: int
    decoding_seconds: float  # of a picture on the slowest rank
    seconds_per_work: float  # the same for the backbone
    inverse_seconds: float  # to invert a matrix, over the cube of its side
    cache_capacity: Callable[[ModelSpec], int]

    def pass_seconds(self, height: int, width: int, mirrors: int = 1) -> float:
        """Of one picture through the backbone, with all ranks at work."""
        return (self.decoding_seconds + mirrors * self.seconds_per_work * work(self.spec, height, width)) / self.ranks


def cell_of(spec: ModelSpec) -> int:
    """Pixels to a position of the feature map."""
    return spec.transformer.patch if spec.transformer else 32


def work(spec: ModelSpec, height: int, width: int) -> float:
    """In proportion to the backbone's time. Attention grows with the square of the positions."""
    positions = height * width / cell_of(spec) ** 2
    return positions * (1 + positions / (3 * spec.width)) if spec.transformer else positions
