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
from resnet.fitting.choices import Choices
from resnet.images.views import MIRRORS

SMALL, SIGLIP, BASE = "hf:facebook/dinov2-small", "hf:google/siglip-base-patch16-224", "hf:facebook/dinov2-base"
_TEXT_TOKENS = 64


class Candidate(NamedTuple):
    """What the plan must know of a backbone before it decides to download it."""

    architecture: str
    patch: int
    width: int
    cost: float  # One position takes so many times as long as in the small backbone.
    least_side: int  # Below this size, the small backbone does more with the same time.


CANDIDATES = {
    SMALL: Candidate("dinov2", 14, 384, 1, 98),
    SIGLIP: Candidate("siglip", 16, 768, 3.7, 147),
    BASE: Candidate("dinov2", 14, 768, 3.7, 224),
}


class Extractor(NamedTuple):
    """The choices that decide what a picture's features cost."""

    weights: str
    size: Size
    flips: str
    second: str | None = None  # These are the weights of a second backbone.

    @classmethod
    def of(cls, choices: Choices) -> Self:
        size = choices.settings.get("eval_size") or choices["image_size"]
        return cls(choices["pretrain_ckpt"], size, choices["eval_flips"], choices.settings.get("second_backbone"))

    @property
    def sources(self) -> tuple[str, ...]:
        return (self.weights, self.second) if self.second else (self.weights,)

    @property
    def parts(self) -> list[Self]:
        """Return the extractor of each backbone alone."""
        return [self._replace(weights=weights, second=None) for weights in self.sources]

    @property
    def settings(self) -> dict[str, Any]:
        sources = {"pretrain_ckpt": self.weights, "second_backbone": self.second}
        return sources | {"image_size": self.size, "eval_flips": self.flips}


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
    seconds_per_work: float = 0  # This is the backbone's pace on one rank, in float32.
    inverse_seconds: float = math.inf  # This is the time to invert a matrix, over the cube of its side.
    load: float = 1  # Other processes make the host so many times slower.
    view: str = "squash"  # This view suits the pictures' shapes.
    names: int = 0  # So many classes have a name or a description in words.
    are_names_cached: bool = False
    train_time_share: float = 1  # --feature_precision takes this share of float32's time.

    @property
    def has_gpu(self) -> bool:
        return self.gpu_architecture is not None

    def pass_seconds(self, extractor: Extractor, passes: float = 1) -> float:
        """Estimate one picture's pass through the backbone, with all ranks at work."""
        return (self.decoding_seconds + passes * self.seconds_per_work * self.work(extractor)) / self.ranks

    def feature_seconds(self, extractor: Extractor) -> float:
        """The same for an average picture's features. Only the training pictures' have a precision of their own."""
        passes = (self.train_time_share * self.train_count + self.val_count) / (self.train_count + self.val_count)
        return self.pass_seconds(extractor, passes)

    def in_float32(self, timing: tuple[float, float, float], precision: str) -> tuple[float, float, float]:
        """Return what a batch's pictures, seconds of input and seconds in all would have been in float32."""
        (pictures, waited, seconds), share = timing, 1 if precision == "float32" else self.train_time_share
        return pictures, waited, waited + (seconds - waited) / share

    def with_timing(self, extractor: Extractor, pictures: float, input_seconds: float, seconds: float) -> Self:
        per_work = (seconds - input_seconds) / pictures / self.work(extractor)
        return replace(self, decoding_seconds=input_seconds / pictures, seconds_per_work=per_work)

    def work(self, extractor: Extractor) -> float:
        """This is in proportion to the backbone's time. Attention grows with the square of the positions."""
        work = 0.0
        for weights in extractor.sources:
            positions = math.prod(shape_of(extractor.size)) / self.cell_of(weights) ** 2
            if known := CANDIDATES.get(weights):
                work += known.cost * positions * (1 + positions / (3 * known.width))
            else:
                work += positions * (1 + positions / (3 * self.spec.width)) if self.spec.transformer else positions
        return work * len(MIRRORS[extractor.flips])

    def text_seconds(self, weights: str) -> float:
        """Estimate one class name's pass through the text tower, which is as wide and deep as the backbone."""
        return self.seconds_per_work * _TEXT_TOKENS * (CANDIDATES[weights].cost if weights in CANDIDATES else 1)

    def cell_of(self, weights: str) -> int:
        return CANDIDATES[weights].patch if weights in CANDIDATES else cell_of(self.spec)

    def architecture_of(self, weights: str) -> str:
        return CANDIDATES[weights].architecture if weights in CANDIDATES else self.spec.architecture


def cell_of(spec: ModelSpec) -> int:
    """Return the side in pixels of one position of the feature map."""
    patches = (each.transformer.patch if each.transformer else 32 for each in (spec, spec.second) if each)
    return math.lcm(*patches)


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
