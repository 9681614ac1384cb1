"""Import the files and modules that --plugins names. Importing them registers their parts."""

import hashlib
import importlib
import importlib.util
import os
import re
import shutil
import sys
import sysconfig
import traceback
from pathlib import Path

from resnet.errors import UserError
from resnet.parts.sources import digest_of, find_module

_importing: list[str] = []
_digests: dict[Path, str] = {}


def load_plugins(plugins: str) -> None:
    """Start TensorFlow first, since a plugin may use it at once. Each plugin is imported once in a process."""
    for plugin in filter(None, plugins.split(",")):
        path = _locate(plugin)
        _importing.append(plugin)
        try:
            _import_file(path) if _is_file(plugin) else importlib.import_module(plugin)
        except UserError:
            raise
        except Exception as error:
            raise UserError(f"--plugins={plugin} fails to import: {describe_failure(error)}") from error
        finally:
            _importing.pop()
        if path not in _digests:  # a later edit changes the file, but not the code that this process runs
            _digests[path] = digest_of(path)


def plugin_digests(plugins: str | None = None) -> list[str]:
    """Of the code of these plugins, or else of all that have been loaded."""
    paths = _digests if plugins is None else map(_locate, filter(None, plugins.split(",")))
    return sorted({_digests.get(path) or digest_of(path) for path in paths})


def refuse_inside_plugin() -> None:
    """A training script that serves as a plugin must not train again whenever its model is used."""
    if _importing:
        raise UserError(f'{_importing[-1]} trains when imported; put that under `if __name__ == "__main__":`')


def copy_plugins(plugins: str, code: Path) -> str:
    """Put plugins in a job's copy of the code, which is first on its ranks' path. Returns the new --plugins."""
    copies = []
    for number, plugin in enumerate(filter(None, plugins.split(","))):
        source = _locate(plugin)
        if _is_file(plugin):
            copies.append(str(code / "plugins" / str(number) / source.name))
            if "," in copies[-1]:
                raise UserError(f"--plugins cannot be kept in {code}; choose a RUN_NAME and SCRATCH without a comma")
            _copy(source, Path(copies[-1]))
            continue
        copies.append(plugin)
        if not any(source.is_relative_to(Path(sysconfig.get_path(key)).resolve()) for key in ("purelib", "platlib")):
            for file in list(source.rglob("*.py")) if source.is_dir() else [source]:
                _copy(file, code / file.relative_to(source.parent))
    return ",".join(copies)


def describe_failure(error: Exception) -> str:
    """One line, with the innermost place that is neither in this package nor in a library."""
    others = (str(Path(__file__).parents[1]), sysconfig.get_path("purelib"), sysconfig.get_path("stdlib"), "<")
    own = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(others)]
    summary = f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}".rstrip(": ")
    return summary + (f" ({own[-1].filename}, line {own[-1].lineno})" if own else "")


def _is_file(plugin: str) -> bool:
    return plugin.endswith(".py") or not all(word.isidentifier() for word in plugin.split("."))


def _locate(plugin: str) -> Path:
    """The file, or the top-level package of a module. This runs none of its code."""
    if _is_file(plugin):
        path = Path(os.path.expanduser(plugin)).resolve()  # noqa: PTH111 (Path's raises for ~nobody)
        if path.suffix != ".py" or not path.is_file():
            raise UserError(f"--plugins={plugin}: {path} is not a Python file; name a .py file or a module")
        return path
    if (here := str(Path.cwd())) not in sys.path:  # as under `python -m`, but it shadows nothing
        sys.path.append(here)
    if not (found := find_module(plugin)):
        raise UserError(f"--plugins={plugin}: there is no such module here or on PYTHONPATH; or name a .py file")
    return found


def _import_file(path: Path) -> None:
    name = re.sub(r"\W", "_", f"{path.stem}_{hashlib.sha256(os.fsencode(path)).hexdigest()[:8]}")
    if any(getattr(sys.modules.get(each), "__file__", None) == str(path) for each in (name, path.stem, "__main__")):
        return
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise


def _copy(source: Path, target: Path) -> None:
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        if source != target.resolve():
            shutil.copyfile(source, target)
    except OSError as error:
        raise UserError(f"cannot copy {source} for the job: {error.strerror}; check it and SCRATCH") from error
