"""What labels mean. `resnet data build` has these flags for label files, and other commands for records."""

from typing import Any

import numpy as np

from resnet.config.declare import setting

PRESENT_FROM = 0.7
ABOVE_ZERO = 1e-37  # Up to release 7b828c4, manifests and runs counted labels from this threshold.


def is_present(confidence: Any, threshold: float = PRESENT_FROM) -> Any:
    """This is the one rule by which labels are counted, for a number or an array. Records hold float32."""
    return np.float32(confidence) >= np.float32(threshold)


def mask_thres_setting() -> Any:
    return setting(PRESENT_FROM, "A label of at least this confidence counts as present.", above=0, at_most=1)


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
        "Meaning of a class that an image's labels do not mention, or of an empty cell. "
        "Default: absent, but ignore in Open Images' CSV.",
        choices=("absent", "ignore"),
    )
