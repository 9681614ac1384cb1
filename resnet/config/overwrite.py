"""The flag that lets a command replace what it did not write."""

from typing import Any

from resnet.config.declare import setting

OVERWRITE_HELP = "Replace outputs that this command did not write, or that have changed since; but never an input."


def overwrite_setting() -> Any:
    return setting(False, OVERWRITE_HELP)
