"""absl flags made from declared settings."""

import dataclasses
import itertools
import logging
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from absl import flags

from resnet.cli import flagfile
from resnet.config.declare import REQUIRED, Declared, OnResume, Settings, checked, declarations
from resnet.errors import UserError, suggestion

log = logging.getLogger(__name__)
S = TypeVar("S", bound=Settings)
RECIPE = {"config": "A recipe's name or file. Flags override it."}
_LONGEST_NAME = 80
_HELP_FLAGS = {"-h", "-?", "-help", "--help", "--helpshort", "--helpfull"}


class HelpShown(SystemExit):
    """This ends the command with status 0. It carries what the help was made from, for the reference page."""

    def __init__(self, settings: type[Settings], usage: str, extra: Mapping[str, str]) -> None:
        super().__init__(0)
        self.settings, self.usage, self.extra = settings, usage, extra


class _RecordingFlag(flags.Flag):
    """It notes its text in a shared list, so that the last value wins across aliases too."""

    def __init__(self, name: str, given: list[tuple[str, str]], boolean: bool, short: str | None = None) -> None:
        super().__init__(flags.ArgumentParser(), flags.ArgumentSerializer(), name, None, name, short, boolean)
        self._given = given

    def parse(self, argument: Any) -> None:
        self._given.append((self.name, argument))


class _FlagValues(flags.FlagValues):
    def read_flags_from_files(self, argv: Sequence[str], force_gnu: bool = True) -> list[str]:
        words = flagfile.expand(argv)
        for word in itertools.takewhile("--".__ne__, words):
            # absl's search for a similar name recurses once for each letter.
            if word.startswith("-") and len(word.partition("=")[0]) > _LONGEST_NAME:
                raise UserError(f"unknown flag {word[:_LONGEST_NAME]}...; write flags as --name=value, one a line")
        return words


def parse(settings: type[S], argv: Sequence[str], usage: str) -> S:
    """Build `settings` from a command line that has flags only."""
    return build(settings, read_only_flags(settings, argv, usage))


def read_only_flags(
    settings: type[Settings], argv: Sequence[str], usage: str, extra: Mapping[str, str] | None = None
) -> dict[str, Any]:
    """This is `read_flags` for a command that takes no arguments."""
    given, arguments = read_flags(settings, argv, usage, extra)
    refuse_arguments(arguments)
    return given


def parse_with_arguments(settings: type[S], argv: Sequence[str], usage: str) -> tuple[S, list[str]]:
    given, arguments = read_flags(settings, argv, usage)
    return build(settings, given), arguments


def read_flags(
    settings: type[Settings], argv: Sequence[str], usage: str, extra: Mapping[str, str] | None = None
) -> tuple[dict[str, Any], list[str]]:
    """Return the checked values of the flags given, and the positional arguments.

    `extra` maps further text flags to their help. `--help` prints and exits.
    """
    extra = extra or {}
    if _HELP_FLAGS.intersection(argv):
        print(help_text(settings, usage, extra))
        raise HelpShown(settings, usage, extra)
    declared = declarations(settings)
    recorded: list[tuple[str, str]] = []
    values = _FlagValues()
    for name, entry in declared.items():
        values[name] = _RecordingFlag(name, recorded, entry.kind is bool, entry.rule.short)
    for name in (*settings.ALIASES, *settings.IGNORED, *extra):
        values[name] = _RecordingFlag(name, recorded, boolean=name == "with_bbox")
    try:
        arguments = values(["resnet", *argv])[1:]
    except flags.UnrecognizedFlagError as error:
        hint = suggestion(error.flagname, values, "--") or "; see --help"
        raise UserError(f"unknown flag --{error.flagname}{hint}") from None
    except flags.Error as error:
        raise UserError(f"{str(error).splitlines()[0]}; see --help") from None

    given: dict[str, Any] = {}
    for name, text in recorded:
        alias = settings.ALIASES.get(name)
        given[alias.target if alias else name] = alias.convert(text) if alias else text
    for name in [name for name in given if name in settings.IGNORED]:
        log.info("--%s has no effect: %s", name, settings.IGNORED[name])
        del given[name]
    return {
        name: checked(declared[name], text) if name in declared else text for name, text in given.items()
    }, arguments


def refuse_arguments(arguments: Sequence[str]) -> None:
    if arguments:
        raise UserError(f"unexpected argument {arguments[0]!r}; write flags as --name=value, true and false too")


def build(settings: type[S], given: Mapping[str, Any]) -> S:
    for name, declared in declarations(settings).items():
        if declared.default is REQUIRED and name not in given:
            raise UserError(f"--{name} is needed: {declared.rule.help}")
    return settings(**given)


def sections(settings: type[Settings]) -> dict[str, list[Declared]]:
    """Group the settings under the first docstring line of the class that declares each."""
    declared = declarations(settings)
    grouped = {}
    for group in reversed(settings.__mro__):
        own = [declared[name] for name in vars(group).get("__annotations__", {}) if name in declared]
        if own and dataclasses.is_dataclass(group):
            grouped[(group.__doc__ or "Flags").splitlines()[0].rstrip(".")] = own
    return grouped


def describe(declared: Declared) -> str:
    rule = declared.rule
    sentences = [
        rule.help,
        rule.choices and f"One of {', '.join(map(str, rule.choices))}.",
        rule.registry and f"Built in: {', '.join(rule.registry.built_in())}.",
        rule.on_resume == OnResume.REFUSE and "Fixed once a run has begun.",
    ]
    return " ".join(str(sentence) for sentence in sentences if sentence)


def help_text(settings: type[Settings], usage: str, extra: Mapping[str, str]) -> str:
    def entry(flag: str, text: str) -> str:
        return f"  --{flag}\n" + textwrap.fill(text, 100, initial_indent=" " * 6, subsequent_indent=" " * 6)

    lines = [usage.strip()]
    for title, group in sections(settings).items():
        lines.append(f"\n{title}:")
        for declared in group:
            default = "" if declared.default in (None, REQUIRED) else f"={declared.default}"
            lines.append(entry(declared.name + default, describe(declared)))
    lines.append("\nAlso:")
    others = {**extra, **{name: alias.help for name, alias in settings.ALIASES.items()}}
    lines += [
        entry(name, text) for name, text in {**others, "flagfile": "Read flags from this file, one a line."}.items()
    ]
    if settings.IGNORED:
        lines.append(textwrap.fill(f"Accepted without effect: {', '.join(settings.IGNORED)}.", 100))
    return "\n".join(lines)
