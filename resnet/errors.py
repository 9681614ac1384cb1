"""A user's mistake is a `UserError`. Job scripts act on these exit statuses."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType

EXIT_CRASH = 1
EXIT_MISTAKE = 2
EXIT_RESUMABLE = 75  # This is EX_TEMPFAIL of sysexits.h.
EXIT_INTERRUPTED = 130


class UserError(Exception):
    """The user can cure this. The message is one line, with the cause and then the cure."""

    def _render_traceback_(self) -> list[str]:
        """A notebook shows this in place of our call stack, which would bury the message."""
        return [f"UserError: {self}"]


def suggestion(word: str, known: Iterable[str], prefix: str = "") -> str:
    """Return "; did you mean X?" for the closest known word, or nothing."""
    by_lower_case = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return f"; did you mean {prefix}{by_lower_case[close[0]]}?" if close else ""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import a module that only an optional extra installs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f"{module} is not installed; in a clone of resnet-horovod run: pip install '.[{extra}]'"
        ) from error
