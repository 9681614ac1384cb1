"""Where results go, and keeping users' text harmless on the way."""

import contextlib
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from resnet.checkpoints.history import METRICS_FILE
from resnet.config.inference import WeightsSettings
from resnet.config.predict import ImageSettings, PredictConfig
from resnet.errors import UserError
from resnet.files import atomic_writer, check_writable
from resnet.guard import Outputs, refuse_url
from resnet.images.paths import is_image_name

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")
_STANDARD_OUTPUT = (None, "-", "/dev/stdout", "/dev/fd/1")
_OTHER_FORMATS = {
    *(".npy", ".npz", ".xlsx", ".xls", ".parquet", ".h5", ".pkl", ".pt"),
    *(".pdf", ".docx", ".html", ".svg", ".gz", ".zip"),
}
_OF_RECORDS = ("manifest.json", "catalog.npz", "index.*", "*.tfrecords")
_NAMING_INPUTS = ("model_dir", "dictionary", "thresholds", "list", "images", "data_dir")


@contextlib.contextmanager
def open_output(path: str | Path | None) -> Iterator[BinaryIO]:
    """Standard output for None or "-". A file appears whole or not at all."""
    if path in _STANDARD_OUTPUT:
        with writing("standard output"):
            yield sys.stdout.buffer
            sys.stdout.buffer.flush()
        return
    target = Path(str(path))
    with writing(target):
        if is_stream(target):
            with target.open("wb") as file:
                yield file
        else:
            target.parent.mkdir(parents=True, exist_ok=True)
            with atomic_writer(target.resolve()) as file:
                yield file


def is_stream(path: str | Path | None) -> bool:
    """Standard output, a pipe or a device, which must not be replaced."""
    name = str(path)
    return path in _STANDARD_OUTPUT or (os.path.exists(name) and not os.path.isfile(name))  # noqa: PTH110, PTH113


@contextlib.contextmanager
def writing(path: Path | str, cure: str = "choose another --output") -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise UserError(f"cannot write {path} ({error.strerror}); {cure}") from None


def check_output_folder(folder: Path) -> None:
    refuse_url(folder)
    with writing(folder):
        check_writable(folder)


def as_files(output: str | None, kind: str) -> list[Path]:
    """Return the files to guard, which are none for standard output. The suffix must not contradict `kind`."""
    if output in _STANDARD_OUTPUT:
        return []
    path = Path(str(output))
    promises = (ending := path.suffix.lower()) in _OTHER_FORMATS or (kind == "html" and is_image_name(path.name))
    if promises and ending != f".{kind}":
        raise UserError(f"{output} promises a {ending} file, but {kind} would be written; give it another ending")
    return [path]


def inputs_of(config: WeightsSettings, arguments: Sequence[str] = ()) -> list[str | Path]:
    """The files and folders that a command reads: those that it names, and those of the model's folder."""
    named = [value for name in _NAMING_INPUTS if (value := getattr(config, name, None))]
    run = Path(config.model_dir).expanduser()
    of_run = [run / METRICS_FILE, run / "settings.json", run / "config.json", *run.glob("*.safetensors")]
    records = Path(getattr(config, "data_dir", None) or run / "records")
    of_records = (each for name in _OF_RECORDS for below in ("", "*/") for each in records.glob(below + name))
    named = ["/dev/stdin" if name == "-" else name for name in named]
    return [*named, *of_records, *filter(None, config.plugins.split(",")), *arguments, *of_run]


def results_file(config: ImageSettings, arguments: Sequence[str], output: str | None, kind: str) -> Outputs:
    """The guarded output of `predict` or `features`, with the file of paths that goes with a .npy file."""
    paths = as_files(output, kind)
    if paths and is_image_name(paths[0].name):  # A shell expands `--output photos/*.png` to this.
        raise UserError(f"the output {output} has a picture's name; write --output=FILE, and then the pictures")
    if paths and kind == "npy":
        paths.append(paths[0].with_suffix(".paths.txt"))
    command = "predict" if isinstance(config, PredictConfig) else "features"
    return Outputs(command, paths, inputs_of(config, arguments), config.overwrite).guard()


def default_place(model_dir: str, name: str) -> Path:
    """The place is in the model's folder if that can be written, and otherwise in the current one."""
    folder = Path(model_dir).expanduser()
    with contextlib.suppress(OSError):
        if model_dir and folder.is_dir():
            check_writable(folder)
            return folder / name
    return Path(name)


def encode(text: str) -> bytes:
    """UTF-8; a file name that is not UTF-8 keeps its own bytes."""
    return text.encode(errors="surrogateescape")


def one_line(text: str) -> str:
    """Spell out tabs, line ends and terminal controls."""
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def as_code(text: object) -> str:
    """Keep users' text from becoming Markdown."""
    return "`{}`".format(one_line(str(text)).replace("`", "'"))


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """A table for a terminal: the first column to the left, and the others to the right."""
    rows = [list(map(one_line, row)) for row in rows]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("  ".join([title.ljust(first), *map(str.rjust, cells, widths)]) for title, *cells in rows)
