"""Settings of `resnet submit`."""

from dataclasses import dataclass

from resnet.config.declare import setting
from resnet.config.train import TrainSettings


@dataclass(frozen=True, kw_only=True)
class SubmitConfig(TrainSettings):
    """Submission"""

    dry_run: bool = setting(False, "Print exactly what would be run, and run nothing.")
