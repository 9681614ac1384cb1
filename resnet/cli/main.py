"""The `resnet` command: pick a subcommand, and turn its outcome into an exit status."""

import atexit
import gc
import importlib
import logging
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from resnet.cli import locales
from resnet.comm import launcher, world
from resnet.config.secrets import without_secrets
from resnet.errors import EXIT_MISTAKE, UserError, suggestion
from resnet.version import VERSION

# Each names a module of this package with `main(argv) -> int`, imported only when asked for.
COMMANDS = {
    "demo": "train a small network on generated pictures",
    "doctor": "check the install, also under a launcher",
    "compile": "compile the faster CPU kernels",
    "data": "build, download, convert, verify and inspect records",
    "fit": "train the best model that the time allows, from labels to report",
    "train": "train or resume",
    "submit": "send a recipe to a scheduler",
    "stage": "copy a job's inputs to this node",
    "evaluate": "score a model on records",
    "predict": "label images",
    "explain": "draw where a model sees each class",
    "features": "write pooled features",
    "export": "write a SavedModel or ONNX",
    "report": "write an HTML page about a run",
    "compare": "set the settings, scores and curves of runs side by side",
    "bench": "measure input, compute and allreduce on this cluster",
}


def program(*command: str) -> NoReturn:
    """This is `main` for a process that does nothing else, and so can be started again."""
    locales.leave_ascii()
    atexit.register(gc.freeze)  # This spares the exit several searches for garbage among TensorFlow's objects.
    main([*command, *sys.argv[1:]])


def main(argv: Sequence[str] | None = None) -> NoReturn:
    _set_up_logging()
    locales.print_any_text()
    try:
        status = _dispatch(list(sys.argv[1:] if argv is None else argv))
    except BrokenPipeError:  # This happens after `| head`, for example.
        world.current().abort(128 + signal.SIGPIPE)
    except (Exception, KeyboardInterrupt) as error:
        world.fail(error)
    world.leave()
    sys.exit(status)


def _dispatch(argv: list[str]) -> int:
    if argv[:1] == ["--version"]:
        print(f"resnet-horovod {VERSION}")
        return 0
    if not argv or argv[0] in ("-h", "--help", "help"):
        print("usage: resnet COMMAND [flags]    (resnet COMMAND --help lists the flags)\n")
        print("\n".join(f"  {name:10}{summary}" for name, summary in COMMANDS.items()))
        return 0 if argv else EXIT_MISTAKE
    if argv[0] not in COMMANDS:
        raise UserError(f"unknown command {argv[0]!r}{suggestion(argv[0], COMMANDS) or '; see resnet --help'}")
    return int(importlib.import_module(f"resnet.cli.{argv[0]}").main(argv[1:]))


class _WithoutSecrets(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return without_secrets(super().format(record))


def _set_up_logging() -> None:
    """Progress comes from rank 0 alone; any rank may warn."""
    logger = logging.getLogger("resnet")
    logger.handlers = [logging.StreamHandler(sys.stderr)]
    logger.handlers[0].setFormatter(_WithoutSecrets())
    logger.setLevel(logging.INFO if launcher.detect().rank == 0 else logging.WARNING)
    logger.propagate = False
