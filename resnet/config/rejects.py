"""One rule for every command that goes on past unusable images: above a share of them, it fails and keeps the rest."""

from typing import Any

from resnet.config.declare import setting
from resnet.errors import UserError


def max_rejects_setting(failures: str = "images cannot be read") -> Any:
    return setting(0.05, f"Fail if a larger share of the {failures}.", at_least=0, at_most=1)


def over_limit(failed: int, total: int, limit: float) -> str | None:
    """Return the end of an error's message, if too many have failed."""
    if not total or failed / total <= limit:
        return None
    return f"that is {failed / total:.1%}, over --max_rejects={limit:g}: mend the input, or raise the limit"


def check_readable(unreadable: int, readable: int, limit: float) -> None:
    """Call it once the results are written."""
    total = unreadable + readable
    if excess := over_limit(unreadable, total, limit):
        raise UserError(f"{unreadable} of {total} images cannot be read, so the results are of the rest; {excess}")
