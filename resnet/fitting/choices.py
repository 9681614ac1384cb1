"""Settings with their reasons, as a table to print and as a recipe."""

import dataclasses
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import yaml

from resnet.checkpoints import folder as checkpoints
from resnet.checkpoints.history import CHANGES
from resnet.checkpoints.lock import write_in
from resnet.config import interpolation
from resnet.config.train import TrainConfig, load_recipe
from resnet.errors import UserError
from resnet.files import write_atomically
from resnet.guard import Outputs, starts_with
from resnet.training.setup.record import OF_FIRST_WEIGHTS

RECIPE_FILE = "recipe.yaml"
_HEADING = "# Written by resnet fit."
_GIVEN, _SAVED = "you gave it", "as chosen when the run began"
_OF_FEATURES = ("pretrain_ckpt", "second_backbone", "checkpoint")  # The other choices were made to suit these weights.
_NOT_SAVED = ("time_limit", "check_only", "log_dir")  # They belong to one command.


def is_recipe_of_fit(path: Path) -> bool:
    return path.is_file() and starts_with(path, _HEADING.encode())


def recipe_in(folder: Path) -> Outputs:
    return Outputs("fit", [folder / RECIPE_FILE], looks_like_ours=is_recipe_of_fit)


@dataclass
class Choices:
    given: Mapping[str, Any]
    settings: dict[str, Any] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.settings, self.reasons = dict(self.given), dict.fromkeys(self.given, _GIVEN)
        if "data_dir" in self.given:  # They may have been built just now.
            self.reasons["data_dir"] = "the records"

    @classmethod
    def saved_in(cls, folder: Path, given: Mapping[str, Any]) -> Self:
        choices, saved = cls(given), load_recipe(str(folder / RECIPE_FILE), {}).settings
        fixed = OF_FIRST_WEIGHTS if checkpoints.newest(folder) else _OF_FEATURES
        for name in given.keys() & fixed:
            if given[name] != (began := saved.get(name, getattr(TrainConfig, name))):
                raise UserError(f"{folder} began with --{name}={began}; keep to that, or use another --model_dir")
        choices.choose(_SAVED, **saved)
        return choices

    def choose(self, reason: str, **settings: Any) -> None:
        """What the user gave stays."""
        for name in (name for name in settings if name not in self.given):
            self.settings[name], self.reasons[name] = settings[name], reason

    def drop(self, *names: str) -> None:
        for name in self.settings.keys() & names - self.given.keys():
            del self.settings[name], self.reasons[name]

    def __getitem__(self, name: str) -> Any:
        return self.settings[name]

    def __str__(self) -> str:
        return self.table(self.settings)

    def table(self, shown: Collection[str]) -> str:
        groups = {reason: [name for name in names if name in shown] for reason, names in self._by_reason().items()}
        flags = {reason: " ".join(f"--{name}={self[name]}" for name in names) for reason, names in groups.items()}
        return "\n".join(f"  {text}\n      {reason}" for reason, text in flags.items() if text)

    def save(self, folder: Path) -> None:
        """A recipe that already has these settings keeps its reasons."""
        path = folder / RECIPE_FILE
        kept = {name: value for name, value in self.settings.items() if name not in _NOT_SAVED and value is not None}
        changes = checkpoints.newest_state(folder).get("settings", {}).get(CHANGES)
        note = f"# It has only the last values of what changed midway: {changes}\n" if changes else ""
        is_saved = path.is_file() and kept.items() <= load_recipe(str(path), {}).settings.items()
        if is_saved and note.encode() in path.read_bytes():
            return
        text = f"{_HEADING} To train it again: resnet train --config={RECIPE_FILE} --model_dir=NEW\n"
        text += note
        for reason, names in self._by_reason().items():
            if group := {name: interpolation.literal(kept[name]) for name in names if name in kept}:
                text += f"\n# {reason}\n" + yaml.safe_dump(group, sort_keys=False)

        def write() -> None:
            folder.mkdir(parents=True, exist_ok=True)
            # The settings that the user may have edited into it were read, and are in the new text.
            with dataclasses.replace(recipe_in(folder), overwrite=True).replacing():
                write_atomically(path, text)

        write_in(folder, write)

    def _by_reason(self) -> dict[str, list[str]]:
        groups: dict[str, list[str]] = {}
        for name, reason in self.reasons.items():
            groups.setdefault(reason, []).append(name)
        return groups
