"""How to read a folder of records."""

from dataclasses import dataclass
from typing import Any

from resnet.config.declare import OnResume, setting
from resnet.config.labels import label_kind_setting, minus_one_setting, unlisted_setting
from resnet.config.pictures import PictureSettings

MAX_CLASSES = 1_000_000
RECORD_FLAGS = ("image_key", "label_key", "label_offset", "label_kind", "minus_one", "unlisted")


def keep_copies_setting() -> Any:
    return setting(
        False,
        "Keep pictures that your training set shares with your validation or test set, as a benchmark's protocol may "
        "require. Default: they are left out.",
    )


@dataclass(frozen=True, kw_only=True)
class RecordSettings(PictureSettings):
    """Records"""

    class_num: int | None = setting(
        None,
        "Number of classes. Default: read from the records.",
        at_least=1,
        at_most=MAX_CLASSES,
        on_resume=OnResume.REFUSE,
    )
    image_key: str | None = setting(None, "Feature that holds the encoded image. Default: detected.")
    label_key: str | None = setting(None, "Feature that holds the labels. Default: detected.")
    label_offset: int | None = setting(
        None,
        "Number of the first class in the records: 1 for labels counted from 1. Default: depends on the tool that "
        "wrote them.",
        at_least=0,
    )
    label_kind: str | None = label_kind_setting()
    minus_one: str | None = minus_one_setting()
    unlisted: str | None = unlisted_setting()
