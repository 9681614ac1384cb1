"""`resnet data`: one module for each of its commands."""

import importlib
from collections.abc import Sequence

from resnet.errors import EXIT_MISTAKE, UserError, suggestion

COMMANDS = {
    "download": "fetch the images of a URL list",
    "build": "turn images and labels into records",
    "convert": "unpack compressed records",
    "verify": "check every checksum and decode every image",
    "stats": "count labels, find duplicates, draw a contact sheet",
}


def main(argv: Sequence[str]) -> int:
    if not argv or argv[0] in ("-h", "--help", "help"):
        print("usage: resnet data COMMAND [flags]    (resnet data COMMAND --help lists the flags)\n")
        print("\n".join(f"  {name:10}{summary}" for name, summary in COMMANDS.items()))
        return 0 if argv else EXIT_MISTAKE
    if argv[0] not in COMMANDS:
        raise UserError(
            f"unknown command 'data {argv[0]}'{suggestion(argv[0], COMMANDS) or '; see resnet data --help'}"
        )
    return int(importlib.import_module(f"{__name__}.{argv[0]}").main(argv[1:]))
