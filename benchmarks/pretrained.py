"""The rows of run.py that start from a pretrained network: fine-tuning, scoring, and one picture."""

import functools
import itertools
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from contenders import HERE, Contenders, Figures, best_against_best, in_each_mode, time_together, torch_settings

BATCH, SCORING_STEPS = 16, 10
_OURS = (sys.executable, "-m", "resnet")


@dataclass(frozen=True)
class Pretrained:
    weights: str
    timm_name: str
    run: Contenders  # on records of 1,000 classes
    photos: Sequence[Path]
    folder: Path

    def fine_tuning(self) -> Figures:
        return best_against_best(self.run.ours_in_each(BATCH, self._flags), self._timm("train", self.run.steps))

    def scoring(self, precisions: Sequence[str] = ()) -> Figures:
        """The peers get pictures that fit the network, and so skip the resizing that `Model.scores` does."""
        ours = {each: self._scores(self._model, each) for each in precisions or self.run.precisions}
        peers = {**self._timm("scores", SCORING_STEPS), "ONNX Runtime": self._scores(self._exported)}
        return best_against_best(ours, peers)

    def frozen(self) -> Figures:
        flags = (*self._flags, "--freeze_stages=all", f"--max_iter={SCORING_STEPS}")
        return {
            "ours": self.run.ours(BATCH, flags=(*flags, "--freeze_bn")),
            "without --freeze_bn": self.run.ours(BATCH, flags=flags),
            "Model.scores": self._scores(self._model),
        }

    def one_picture(self) -> Figures:
        """Both have their weights in the hub's cache, and ask the hub nothing."""
        commands = {"ours": [*_OURS, "predict", f"--model_dir={self.weights}", str(self.photos[0])]}
        if python := self.run.torch_python:
            commands["timm"] = [python, str(HERE / "peer_timm_one.py"), self.timm_name, str(self.photos[0])]
        figures = {}
        for name, command in commands.items():
            subprocess.run(command, check=True, capture_output=True)
            began = time.perf_counter()
            subprocess.run(command, check=True, capture_output=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})
            figures[name] = {"s": time.perf_counter() - began}
        return figures

    @property
    def _flags(self) -> tuple[str, ...]:
        network = f"--pretrain_ckpt={self.weights}", "--image_size=224", "--recompute_bn=0"
        return *network, "--optimizer=adamw", "--lr=1e-5", "--loss=bce"

    @functools.cached_property
    def _model(self) -> Path:
        model = self.folder / self.timm_name
        flags = f"--data_dir={self.run.data}", f"--model_dir={model}", "--batch_size=2", "--max_iter=1"
        subprocess.run([*_OURS, "train", *self._flags, *flags], check=True, capture_output=True)
        return model

    @functools.cached_property
    def _exported(self) -> Path:
        flags = f"--model_dir={self._model}", f"--output={self._model}.onnx", "--resize=false", "--overwrite"
        subprocess.run([*_OURS, "export", *flags], check=True, capture_output=True)
        return Path(f"{self._model}.onnx")

    def _scores(self, model: Path, precision: str = "float32") -> dict[str, float]:
        batch = itertools.islice(itertools.cycle(self.photos), BATCH)
        command = [sys.executable, *map(str, (HERE / "scores.py", model, precision, SCORING_STEPS, *batch))]
        return time_together([command], {}, BATCH)

    def _timm(self, work: str, steps: int) -> Figures:
        if not (python := self.run.torch_python):
            return {}
        command = [python, *map(str, (HERE / "peer_timm.py", work, self.timm_name, BATCH, steps))]
        return in_each_mode(
            lambda *flags: time_together([[*command, *flags]], torch_settings("lo"), BATCH), self.run.precisions
        )
