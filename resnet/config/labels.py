"""Flags that say what labels mean. `resnet data build` has them for label files, and other commands for records."""

from typing import Any

from resnet.config.declare import setting


def label_kind_setting() -> Any:
    return setting(
        None,
        "Whether a row of numbers lists class indices, or is a vector with a value for every class. Default: detected.",
        choices=("indices", "vector"),
    )


def minus_one_setting() -> Any:
    return setting(None, "Meaning of -1 as the value of a class. Default: ignore.", choices=("ignore", "absent"))


def unlisted_setting() -> Any:
    return setting(
        None,
        "Meaning of a class that an image's labels do not mention, or of an empty cell. Default: absent.",
        choices=("absent", "ignore"),
    )
