"""What a Python call needs to behave as its command does, in a notebook too: flags, a log, and errors."""

import contextlib
import io
import logging
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, cast

from resnet import clock
from resnet.config.declare import Settings, checked, declarations
from resnet.config.inference import EvaluateConfig
from resnet.config.secrets import WithoutSecrets
from resnet.errors import UserError, suggestion

# The splits tell of pictures that are left out, which changes what a score means.
_ALWAYS_SHOWN = ("resnet.api", "resnet.progress", "resnet.splits", "resnet.prepare.dealing")
_FLAG = re.compile(r"`[^`]*`|(?<![\w-])--(\w+)(=?)")


def as_flags(settings: type[Settings], keywords: Mapping[str, Any], *extra: str) -> dict[str, Any]:
    """Return the checked values. A list or a mapping becomes the flag's text, with commas between its entries."""
    declared, given = declarations(settings), {}
    for name, value in keywords.items():
        if value is None or name in settings.IGNORED:
            continue
        if isinstance(value, Mapping):
            value = [_entry(key, each) for key, each in value.items()]
        if isinstance(value, list | tuple):
            value = ",".join(map(str, value))
        if alias := settings.ALIASES.get(name):
            name, value = alias.target, alias.convert(value)
        if name not in declared and name not in extra:
            hint = suggestion(name, [*declared, *extra]) or "; see docs/flags.md"
            is_later = name in declarations(EvaluateConfig)
            raise UserError(f"unknown keyword {name}{'; give it to Model.evaluate' if is_later else hint}")
        given[name] = checked(declared[name], value) if name in declared else str(value)
    return given


def _entry(name: object, value: object) -> str:
    """A mapping gives a class its target, or a question the order of its answers."""
    is_order = isinstance(value, Iterable) and not isinstance(value, str)
    return f"{name}={':'.join(map(str, cast(Iterable[object], value)))}" if is_order else f"{name}:{value}"


@contextlib.contextmanager
def running(settings: type[Settings], verbose: bool) -> Iterator[None]:
    """Show progress, warnings and what the API logs, or with `verbose` all that the command shows.

    If the caller has set up logging for us, that holds. Errors name keywords instead of flags.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(clock.counting_from_now())
        if not verbose:
            stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        if not (logger := logging.getLogger("resnet")).handlers and logger.level == logging.NOTSET:
            handler = logging.StreamHandler(sys.stderr)
            handler.setFormatter(WithoutSecrets())
            handler.addFilter(lambda record: verbose or _is_worth_showing(record))
            logger.addHandler(handler)
            logger.setLevel(logging.INFO)
            stack.callback(logger.removeHandler, handler)
            stack.callback(logger.setLevel, logging.NOTSET)
            stack.callback(setattr, logger, "propagate", logger.propagate)
            logger.propagate = False
        try:
            yield
        except UserError as error:
            raise UserError(_with_keywords(str(error), settings)) from None


def _is_worth_showing(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.WARNING or record.name.startswith(_ALWAYS_SHOWN)


def _with_keywords(message: str, settings: type[Settings]) -> str:
    """Commands in backticks keep their flags."""
    declared = declarations(settings)

    def keyword(flag: re.Match[str]) -> str:
        name, equals = flag.groups()
        if name in declared:
            return f"{name}={'True' if declared[name].kind is bool and not equals else ''}"
        return f"{name[2:]}=False" if name and name.removeprefix("no") in declared else flag[0]

    return _FLAG.sub(keyword, message)
