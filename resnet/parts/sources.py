"""Digests of a user's code, for the keys of caches whose content it shapes."""

import ast
import contextlib
import functools
import hashlib
import importlib.util
import inspect
import site
import sysconfig
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

PACKAGE = Path(__file__).resolve().parents[1]
_INSTALLED = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages(), PACKAGE)


def digest_of(path: Path) -> str:
    """Of a file or package, with all that it imports but installed libraries. Moving the files does not change it."""
    sources: dict[Path, bytes] = {}
    waiting = [path]
    while waiting:
        place = waiting.pop()
        for file in set(place.rglob("*.py") if place.is_dir() else [place]) - sources.keys():
            with contextlib.suppress(OSError, SyntaxError, ValueError):  # a package may hold files that never run
                sources[file] = file.read_bytes()
                waiting += _imported_by(sources[file])
    return hashlib.sha256(b"\0".join(sorted(sources.values()))).hexdigest()


def digest_of_function(function: Callable[..., Any]) -> str:
    """One without a file, as in a notebook, equals no function of another process."""
    module = inspect.getmodule(function.func if isinstance(function, functools.partial) else function)
    path = Path(getattr(module, "__file__", None) or "")
    if not (module and path.is_file()):
        return uuid.uuid4().hex
    return digest_of((module.__package__ and find_module(module.__package__)) or path)


@functools.cache
def digest_of_package() -> str:
    """Our own code, which changes more often than its version."""
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in sorted(PACKAGE.rglob("*.py")))).hexdigest()


def find_module(name: str) -> Path | None:
    """Its file, or the folder of its top-level package. This runs none of its code."""
    found = importlib.util.find_spec(name.partition(".")[0])
    if not found or not (found.submodule_search_locations or found.has_location):
        return None
    return Path(next(iter(found.submodule_search_locations or [str(found.origin)]))).resolve()


def _imported_by(source: bytes) -> Iterator[Path]:
    for node in ast.walk(ast.parse(source)):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        names += [str(node.module)] if isinstance(node, ast.ImportFrom) and not node.level else []
        for path in filter(None, map(find_module, set(names) - {"__main__"})):
            if not any(path.is_relative_to(Path(folder).resolve()) for folder in _INSTALLED):
                yield path
