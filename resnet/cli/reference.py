"""Write docs/flags.md from the declared settings: python -m resnet.cli.reference > docs/flags.md"""

import contextlib
import io
from collections.abc import Iterable, Iterator, Sequence

from resnet.cli.flags import HelpShown, describe, sections
from resnet.cli.main import COMMANDS, dispatch
from resnet.config.build import BuildSettings
from resnet.config.declare import REQUIRED, Declared, declarations
from resnet.config.train import TrainSettings

_INTRODUCTION = """# Commands and flags

The last value of a flag wins, `--flagfile=FILE` reads flags from a file, and `--noNAME` turns a switch off.
Such a file has one flag or `#` comment a line, and [a limited size](recipes.md#limits-of-settings-files).
`resnet COMMAND --help` prints a command's part of this page, and `python -m resnet.cli.reference` writes all of it.
"""
_ABOUT_TRAINING = """Each setting is also a [recipe](recipes.md) key and a field of `resnet.TrainConfig`.
A length is a number of steps, or of epochs: `--warmup=2.5epochs`.
"""


def commands() -> Iterator[tuple[str, str, HelpShown]]:
    """Yield each command's name, summary and flags. It is asked for `--help`, so the page cannot differ from that."""
    for name, command in COMMANDS.items():
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                dispatch([*name.split(), "--help"])
        except HelpShown as shown:
            yield f"resnet {name}", command.summary, shown


def flags_page() -> str:
    found = list(commands())
    links = ((f"[`{name}`](#{name.replace(' ', '-')})", summary) for name, summary, _ in found)
    parts = [_INTRODUCTION, _table(("Command", "Use it to"), links)]
    for name, _, shown in found:
        parts += _command(name, shown)
    return "\n".join(parts)


def _command(name: str, shown: HelpShown) -> Iterator[str]:
    usage, _, about = shown.usage.partition("\n\n")
    forms = "\n".join(line.removeprefix("usage:").strip() for line in usage.splitlines())
    yield from (f"## {name}\n", f"```\n{forms}\n```\n", f"{about}\n")
    settings, extra = shown.settings, shown.extra
    groups, aliases, ignored = sections(settings), settings.ALIASES, settings.IGNORED
    if name == "resnet train":
        yield _ABOUT_TRAINING
    elif issubclass(settings, TrainSettings):
        builds = issubclass(settings, BuildSettings)
        others = " and [`resnet data build`](#resnet-data-build)" if builds else ""
        yield f"It also takes the settings of [`resnet train`](#resnet-train){others}.\n"
        shared = declarations(TrainSettings) | (declarations(BuildSettings) if builds else {})
        groups = {title: group for title, group in groups.items() if group[0].name not in shared}
        aliases, ignored = {}, {}

    tables = {title: _table(("Flag", "Default", "Meaning"), map(_row, group)) for title, group in groups.items()}
    for title, heading, texts in (
        ("Further flags", "Meaning", extra),
        ("Other names", "Meaning", {flag: alias.help for flag, alias in aliases.items()}),
        ("Accepted without effect", "Why", ignored),
    ):
        if texts:
            tables[title] = _table(("Flag", heading), ((f"`--{flag}`", text) for flag, text in texts.items()))
    for title, table in tables.items():
        yield f"### {title}\n\n{table}" if len(tables) > 1 else table


def _row(declared: Declared) -> tuple[str, str, str]:
    names = f"`--{declared.name}`" + (f", `-{declared.rule.short}`" if declared.rule.short else "")
    default = "" if declared.default in (None, "") else f"`{declared.default}`"
    return names, "required" if declared.default is REQUIRED else default, describe(declared)


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |\n" for row in (headings, *rows)]
    return "".join([lines[0], "|---" * len(headings) + "|\n", *lines[1:]])


if __name__ == "__main__":
    print(flags_page(), end="")
