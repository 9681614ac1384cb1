"""What the two halves of gpu_step.py share. Weights and batches are made from seeds, so they need not travel."""

import dataclasses
import json
import sys
from pathlib import Path

import numpy as np

from resnet.config.model import ModelSpec
from resnet.model.structure import structure_of
from resnet.model.variables import initial_weights

CHECK_BATCH = 4
_SAMPLES = 20_000
_BRANCH_GAIN = 0.1


@dataclasses.dataclass(frozen=True)
class Manifest:
    network: dict[str, int]  # arguments of ModelSpec
    groups: dict[str, list[str]]  # the tensors in each flat variable, in the order of the gradient program's inputs
    state: list[tuple[str, str]]  # slot and group of each variable that the update reads and returns
    scalars: dict[str, float]

    @property
    def spec(self) -> ModelSpec:
        return ModelSpec(**self.network)  # type: ignore[arg-type]

    def write(self, folder: Path) -> None:
        (folder / "step.json").write_text(json.dumps(dataclasses.asdict(self)))

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        return cls(**json.loads(read_exported(folder / "step.json")))


def read_exported(path: Path) -> str:
    if not path.exists():
        sys.exit(
            f"{path} is missing; run `gpu_step.py export {path.parent}` with the same choices, and copy the folder"
        )
    return path.read_text()


def program_name(precision: str, batch: int | str) -> str:
    return f"gradients-{precision}-{batch}.mlir"


def make_weights(spec: ModelSpec) -> dict[str, np.ndarray]:
    """Weak branches keep a deep new network from magnifying rounding errors until nothing can be checked."""
    weights, branch_ends = initial_weights(spec, 0), structure_of(spec).branch_ends
    return {name: value * _BRANCH_GAIN if name in branch_ends else value for name, value in weights.items()}


def make_batch(spec: ModelSpec, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Images that differ in brightness and colour, since batch norm would magnify the differences of plain noise."""
    generator = np.random.default_rng(0)
    noise = generator.integers(0, 128, (size, *spec.shape, 3), np.uint8)
    labels = generator.random((size, spec.class_num)) < min(9 / spec.class_num, 0.3)
    return noise + generator.integers(0, 128, (size, 1, 1, 3), np.uint8), labels.astype(np.float32)


def sample(values: np.ndarray) -> np.ndarray:
    return np.ravel(values)[np.random.default_rng(0).integers(0, np.size(values), _SAMPLES)]
