"""Flags of the commands that take a folder as their argument."""

from collections.abc import Sequence
from typing import TypeVar

from resnet.cli import flags
from resnet.config.inspection import FolderSettings

S = TypeVar("S", bound=FolderSettings)


def parse_with_folder(settings: type[S], argv: Sequence[str], usage: str) -> S:
    given, arguments = flags.read_flags(settings, argv, usage)
    if arguments and "data_dir" not in given:
        given["data_dir"] = arguments.pop(0)
    flags.refuse_arguments(arguments)
    return flags.build(settings, given)
