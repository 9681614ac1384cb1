"""Settings of `resnet stage`."""

from dataclasses import dataclass

from resnet.config.declare import Settings, setting
from resnet.errors import UserError


@dataclass(frozen=True, kw_only=True)
class StageConfig(Settings):
    """Staging"""

    source: str | None = setting(None, "A file, a folder, or an fsspec URL such as s3://bucket/data.")
    destination: str | None = setting(None, "The folder to fill.")
    mask: str | None = setting(None, "Copy only files that match; without a slash it matches names at any depth.")
    created_after: str | None = setting(None, "Copy again what was copied before this date (UTC).")
    inputs: str | None = setting(None, "Several inputs at once: a recipe's job.inputs as JSON.")
    root: str = setting(".", "Relative destinations lie in this folder.")

    def check(self) -> None:
        if bool(self.source) == bool(self.inputs) or bool(self.source) != bool(self.destination):
            raise UserError("give --source and --destination, or --inputs")
