"""Accents in any locale. Batch jobs often run in an ASCII one, where a class name or a path would crash a command."""

import io
import os
import sys


def leave_ascii() -> None:
    """Start this program again in Python's UTF-8 mode, the only way to change how it spells file names.

    Call it before the program has done anything.
    """
    if sys.getfilesystemencoding() == "ascii" and "utf8" not in sys._xoptions:
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])


def print_any_text() -> None:
    """A path is printed as its own bytes, and a letter that the terminal lacks as an escape."""
    if not isinstance(sys.stdout, io.TextIOWrapper):
        return
    if sys.stdout.encoding.lower() in ("ascii", "utf-8"):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    else:
        sys.stdout.reconfigure(errors="backslashreplace")
