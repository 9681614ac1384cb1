"""The flag that chooses one of a run's checkpoints."""

from typing import Any

from resnet.config.declare import OnResume, setting


def _parse(value: Any) -> str:
    text = str(value).strip().lower()
    if text not in ("best", "last") and not (text.isascii() and text.isdecimal() and len(text) < 20):
        raise ValueError("use best, last, or the number of a step")
    return text


def checkpoint_setting(folder_flag: str) -> Any:
    meaning = f"Which checkpoint in {folder_flag}: best, by validation mAP; last, the default; or a step's number."
    return setting(None, meaning, parse=_parse, on_resume=OnResume.IGNORE)
