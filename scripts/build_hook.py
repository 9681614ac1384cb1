"""For hatchling only: note the commit in a wheel or source archive, which has no clone to ask."""

import runpy
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class StampCommit(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        package = Path(self.root, "resnet")
        ours = runpy.run_path(str(package / "version.py"))
        self._folder = tempfile.TemporaryDirectory()
        stamp = Path(self._folder.name, ours["STAMP"])
        if version != "editable" and not (package / stamp.name).exists() and (commit := ours["commit"](package)):
            stamp.write_text(f"{commit}\n")
            build_data["force_include"][str(stamp)] = f"resnet/{stamp.name}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._folder.cleanup()
