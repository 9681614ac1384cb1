"""The `resnet` command: pick a subcommand, and turn its outcome into an exit status."""

import atexit
import gc
import io
import logging
import os
import pkgutil
import re
import signal
import sys
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

from resnet.comm import launcher, world
from resnet.config.secrets import WithoutSecrets
from resnet.errors import EXIT_MISTAKE, UserError, suggestion
from resnet.version import VERSION


class Command(NamedTuple):
    summary: str
    function: str | None = None  # It is `module:name` in this package, and is imported on use. A group has none.


COMMANDS = {
    "demo": Command("train a small network on generated pictures", "install:demo_command"),
    "doctor": Command("check the install, also under a launcher", "install:doctor_command"),
    "compile": Command("compile the faster CPU kernels", "install:compile_command"),
    "data": Command("build, download, convert, verify and inspect records"),
    "data download": Command("fetch the images of a URL list", "data:download_command"),
    "data build": Command("turn images and labels into records", "data:build_command"),
    "data convert": Command("unpack compressed records", "data:convert_command"),
    "data verify": Command("check every checksum and decode every image", "data:verify_command"),
    "data stats": Command("count labels, find duplicates, draw a contact sheet", "data:stats_command"),
    "fit": Command("train the best model that the time allows, from labels to report", "fit:main"),
    "train": Command("train or resume", "train:main"),
    "submit": Command("send a recipe to a scheduler", "jobs:submit_command"),
    "stage": Command("copy a job's inputs to this node", "jobs:stage_command"),
    "evaluate": Command("score a model on records", "models:evaluate_command"),
    "predict": Command("label images", "models:predict_command"),
    "explain": Command("draw where a model sees each class", "models:explain_command"),
    "features": Command("write pooled features", "models:features_command"),
    "export": Command("write a SavedModel, ONNX, LiteRT or PyTorch model", "models:export_command"),
    "report": Command("write an HTML page about a run", "models:report_command"),
    "review": Command("find wrong labels, and the pictures to label next", "models:review_command"),
    "compare": Command("set the settings, scores and curves of runs side by side", "models:compare_command"),
    "bench": Command("measure input, compute and allreduce on this cluster", "train:bench_command"),
}


def program(*command: str) -> NoReturn:
    """This is `main` for a process that does nothing else, and so can be started again."""
    leave_ascii()
    atexit.register(gc.freeze)  # This spares the exit several searches for garbage among TensorFlow's objects.
    main([*command, *sys.argv[1:]])


def main(argv: Sequence[str] | None = None) -> NoReturn:
    _set_up_logging()
    print_any_text()
    try:
        status = dispatch(list(sys.argv[1:] if argv is None else argv))
    except BrokenPipeError:  # This happens after `| head`, for example.
        world.current().abort(128 + signal.SIGPIPE)
    except (Exception, KeyboardInterrupt) as error:
        world.fail(error)
    world.leave()
    sys.exit(status)


def dispatch(argv: Sequence[str], group: str = "") -> int:
    """Run the command that `argv` names, and return its exit status."""
    members = {name.removeprefix(group): COMMANDS[name] for name in COMMANDS if re.fullmatch(rf"{group}\w+", name)}
    if not group and argv and argv[0] == "--version":
        print(f"resnet-horovod {VERSION}")
        return 0
    if not argv or argv[0] in ("-h", "--help", "help"):
        print(f"usage: resnet {group}COMMAND [flags]    (resnet {group}COMMAND --help lists the flags)\n")
        print("\n".join(f"  {name:10}{command.summary}" for name, command in members.items()))
        return 0 if argv else EXIT_MISTAKE
    name, *words = argv
    if name not in members:
        raise UserError(f"unknown command {group + name!r}{suggestion(name, members) or f'; see resnet {group}--help'}")
    if not (function := members[name].function):
        return dispatch(words, f"{name} ")
    return int(pkgutil.resolve_name(f"resnet.cli.{function}")(words))


def _set_up_logging() -> None:
    """Progress comes from rank 0 alone; any rank may warn."""
    logger = logging.getLogger("resnet")
    logger.handlers = [logging.StreamHandler(sys.stderr)]
    logger.handlers[0].setFormatter(WithoutSecrets())
    logger.setLevel(logging.INFO if launcher.detect().rank == 0 else logging.WARNING)
    logger.propagate = False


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
