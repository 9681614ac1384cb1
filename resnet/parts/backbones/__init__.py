"""Backbones, which turn normalised images into a feature map."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from resnet.errors import UserError
from resnet.parts.registry import F, Part, Registry

Colour = tuple[float, float, float]
Stages = Sequence[str | Sequence[str]]
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Backbone(Part):
    stages: Stages | Callable[[int], Stages]
    mean: Colour
    std: Colour
    weight_names: Callable[[str], str | None]
    depth: int | None = None
    width: int | None = None

    def stages_at(self, depth: int) -> list[tuple[str, ...]]:
        stages = self.stages(depth) if callable(self.stages) else self.stages
        return [(given,) if isinstance(given, str) else tuple(given) for given in stages]


BACKBONES: Registry[Backbone] = Registry("backbone", __name__, ("layers", "images"))


def register_backbone(
    name: str,
    *,
    stages: Stages | Callable[[int], Stages],
    mean: Sequence[float] = (0.5, 0.5, 0.5),
    std: Sequence[float] = (0.5, 0.5, 0.5),
    weight_names: Callable[[str], str | None] = lambda module: module,
    depth: int | None = None,
    width: int | None = None,
) -> Callable[[F], F]:
    """Make `function(layers, images)` the backbone `--backbone=name`. It returns a feature map.

    `stages` has a pattern of variable names, or several, for each stage from the stem on: ["stem/*", "block1/*"].
    It may be a function of --resnet_size. `depth` and `width` are the defaults of that flag and of --width.
    The images are (RGB / 255 - `mean`) / `std`.
    `weight_names` gives the layer for a module in a PyTorch safetensors file, or None to leave the module out.
    """
    if not stages or isinstance(stages, str):
        raise UserError(f'the backbone {name} needs a list of stages, such as stages=["stem/*", "block1/*"]')
    if len(mean) != 3 or len(std) != 3 or min(std) <= 0 or max(*mean, *std) > 1:
        raise UserError(f"the backbone {name} needs a mean and a std of three numbers each, for RGB from 0 to 1")
    declared = stages, _colour(mean), _colour(std), weight_names, depth, width
    return BACKBONES.register(name, lambda function: Backbone(function, *declared))


def _colour(given: Sequence[float]) -> Colour:
    return float(given[0]), float(given[1]), float(given[2])
