"""What the choices rest on: the data's shape, and this machine's speed as it was last measured."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from resnet.comm.devices import AMPERE
from resnet.comm.runtime import find_device
from resnet.comm.world import World
from resnet.config.fit import keeps_frozen
from resnet.config.model import ModelSpec, Size, shape_of
from resnet.fit.choices import Choices
from resnet.images.views import MIRRORS

LARGER_WEIGHTS, _LARGER_COST = "hf:facebook/dinov2-base", 3.4  # It takes so many times as long as the small one.


class Extractor(NamedTuple):
    """The choices that decide what a picture's features cost."""

    weights: str
    size: Size
    flips: str

    @classmethod
    def of(cls, choices: Choices) -> Self:
        size = choices.settings.get("eval_size") or choices["image_size"]
        return cls(choices["pretrain_ckpt"], size, choices["eval_flips"])


@dataclass(frozen=True)
class Survey:
    spec: ModelSpec  # This is the first backbone, with the head that it will have.
    train_count: int
    val_count: int  # It is 0 if there is no val/.
    single_label: bool
    side: float  # A square with this side has the area of a typical picture.
    aspect: float  # This is the width over the height.
    ranks: int
    budget: float
    gpu_architecture: int | None = None  # This is the oldest card's, such as 90 for sm_90.
    decoding_seconds: float = 0  # A rank waits this long for a picture.
    seconds_per_work: float = 0  # This is the backbone's pace on one rank.
    inverse_seconds: float = math.inf  # This is the time to invert a matrix, over the cube of its side.
    load: float = 1  # Other processes make the host so many times slower.
    view: str = "squash"  # This view suits the pictures' shapes.

    @property
    def has_gpu(self) -> bool:
        return self.gpu_architecture is not None

    def pass_seconds(self, extractor: Extractor, passes: float = 1) -> float:
        """Estimate one picture's pass through the backbone, with all ranks at work."""
        return (self.decoding_seconds + passes * self.seconds_per_work * self.work(extractor)) / self.ranks

    def with_timing(self, extractor: Extractor, pictures: float, input_seconds: float, seconds: float) -> Self:
        per_work = (seconds - input_seconds) / pictures / self.work(extractor)
        return replace(self, decoding_seconds=input_seconds / pictures, seconds_per_work=per_work)

    def work(self, extractor: Extractor) -> float:
        """This is in proportion to the backbone's time. Attention grows with the square of the positions."""
        height, width = shape_of(extractor.size)
        positions = height * width / cell_of(self.spec) ** 2
        work = positions * (1 + positions / (3 * self.spec.width)) if self.spec.transformer else positions
        return work * len(MIRRORS[extractor.flips]) * (_LARGER_COST if extractor.weights == LARGER_WEIGHTS else 1)


def cell_of(spec: ModelSpec) -> int:
    """Return the side in pixels of one position of the feature map."""
    return spec.transformer.patch if spec.transformer else 32


def oldest_gpu(world: World) -> int | None:
    """Return the oldest GPU's architecture, if every rank has one. Every rank must call this, and it opens no GPU."""
    gpus = world.allgather(find_device(world, keeps_programs=True).gpu)
    return min(gpu.architecture for gpu in gpus if gpu) if all(gpus) else None


def record_counts(choices: Choices, survey: Survey) -> tuple[int, int]:
    """Count the records that the run trains and validates on. A flag may allow more than there are."""
    train, val = survey.train_count, survey.val_count
    limits = choices.settings
    return min(train, limits.get("max_train_records") or train), min(val, limits.get("max_val_records") or val)


def step_precision(given: Mapping[str, Any], gpu_architecture: int | None) -> str:
    has_bfloat16 = (gpu_architecture or 0) >= AMPERE
    return given.get("precision") or ("bfloat16" if has_bfloat16 and not keeps_frozen(given) else "float32")
