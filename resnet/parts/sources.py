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
from collections.abc import Callable
from pathlib import Path
from typing import Any

PACKAGE = Path(__file__).resolve().parents[1]
_LIBRARIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
_INSTALLED = (PACKAGE, *(Path(folder).resolve() for folder in _LIBRARIES))


def digest_of(path: Path) -> str:
    """Of a file or package, with all that it imports but installed libraries. Moving the files does not change it."""
    sources: dict[Path, bytes] = {}
    waiting, seen = [path], set()
    while waiting:
        if (place := waiting.pop()) in seen:
            continue
        seen.add(place)
        for file in place.rglob("*.py") if place.is_dir() else [place]:
            with contextlib.suppress(OSError, SyntaxError, ValueError):  # a package may hold files that never run
                sources[file] = file.read_bytes()
                found = filter(None, map(find_module, _imports_of(sources[file])))
                waiting += [each for each in found if not any(map(each.is_relative_to, _INSTALLED))]
    return hashlib.sha256(b"\0".join(sorted(sources.values()))).hexdigest()


def digest_of_function(function: Callable[..., Any]) -> str:
    """One without a file, as in a notebook, equals no function of another process."""
    module = inspect.getmodule(function.func if isinstance(function, functools.partial) else function)
    path = Path(getattr(module, "__file__", None) or "")
    if not (module and path.is_file()):
        return uuid.uuid4().hex
    return digest_of((module.__package__ and find_module(module.__package__)) or path)


def find_module(name: str) -> Path | None:
    """Its file, or the folder of its top-level package. This runs none of its code."""
    found = importlib.util.find_spec(name.partition(".")[0])
    if not found or not (found.submodule_search_locations or found.has_location):
        return None
    return Path(next(iter(found.submodule_search_locations or [str(found.origin)]))).resolve()


@functools.cache
def _imports_of(source: bytes) -> set[str]:
    """Relative ones stay within a package, which counts whole."""
    nodes = list(ast.walk(ast.parse(source)))
    plain = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    named = {str(node.module) for node in nodes if isinstance(node, ast.ImportFrom) and not node.level}
    return (plain | named) - {"__main__"}
