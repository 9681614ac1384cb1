"""The defaults that depend on the data: the loss, the view and the augmentation."""

from collections.abc import Mapping
from typing import Any

MANY_CLASSES = 500
# The ML-Images job's. They were the defaults for all data once, so a stored run that lacks one of them had this value.
ML_IMAGES: Mapping[str, Any] = {
    "loss": "mlimages",
    "view": "crop",
    "eval_crop": 0.875,
    "random_crop": True,
    "crop_min_area": 0.7,
    "zoom_out": False,
    "flip_horizontal": True,
    "rotate": True,
    "color_jitter": True,
}
_SOFTMAX_MIN_AREA = 0.05  # as in the original's fine-tuning


def data_defaults(asked: Mapping[str, Any], class_num: int, is_softmax: bool) -> dict[str, Any]:
    """The settings of ML_IMAGES for a new run: as asked, or else as suits the data."""
    defaults = dict(ML_IMAGES)
    if class_num < MANY_CLASSES:
        # A crop or a turn can cut off what a label names, and colour jitter can turn a red apple green.
        # But whoever gives a flag that shapes a crop wants one, and training should see what evaluation sees.
        view = asked["view"] or ("crop" if asked["eval_crop"] else "squash")
        crops = view == "crop" or asked["crop_min_area"] is not None
        defaults |= {"loss": "bce", "view": view, "random_crop": crops, "rotate": False, "color_jitter": False}
        defaults["zoom_out"] = asked["random_crop"] is None and not crops
    if is_softmax:
        defaults |= {"loss": "softmax", "crop_min_area": _SOFTMAX_MIN_AREA}
    return filled(asked, defaults)


def filled(asked: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of ML_IMAGES, from `defaults` where `asked` leaves them open."""
    return {name: defaults[name] if asked.get(name) is None else asked[name] for name in ML_IMAGES}
