"""Find a part by its name, and give it the settings that it asks for."""

import functools
import importlib
import inspect
import pkgutil
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from resnet.errors import UserError, suggestion
from resnet.parts.sources import digest_of_function

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Part:
    """Each kind of part adds what it declares."""

    function: Callable[..., Any]


P = TypeVar("P", bound=Part)


@dataclass(frozen=True)
class Choice:
    """A part's name, and the settings that it asked for. It holds no code, so it can be sent to other ranks."""

    name: str
    settings: Mapping[str, Any]


class Registry(Generic[P]):
    def __init__(self, kind: str, package: str, arguments: tuple[str, ...]) -> None:
        """`package` holds our own parts of this kind. Every part takes `arguments` first."""
        self.kind = kind
        self._package = package
        self._arguments = arguments
        self._parts: dict[str, P] = {}
        self.digests: dict[str, str] = {}  # of the code of a user's parts
        self._has_imported = False

    def register(self, name: str, describe: Callable[[Callable[..., Any]], P]) -> Callable[[F], F]:
        if not isinstance(name, str) or not re.fullmatch(r"\w[\w.+-]*", name):
            raise UserError(
                f"{name!r} cannot name a {self.kind}; use letters, digits and _ . + -, "
                f'as in @resnet.register_{self.kind}("mine")'
            )

        def decorate(function: F) -> F:
            if not self._is_ours(function):
                self._import_our_own()  # so that a clash is blamed on the plugin
            # The same module may define it again, as when a notebook's cell is run twice.
            if name in self._parts and (home := _module_of(self._parts[name].function)) != _module_of(function):
                raise UserError(f"{home} already has a {self.kind} called {name}; register yours by another name")
            try:
                inspect.signature(function).bind_partial(*self._arguments)
            except TypeError:
                raise UserError(f"the {self.kind} {name} must take ({', '.join(self._arguments)}) first") from None
            self._parts[name] = describe(function)
            if not self._is_ours(function):  # now, since its file may be edited while this process runs
                self.digests[name] = digest_of_function(function)
            return function

        return decorate

    def __getitem__(self, name: str) -> P:
        self._import_our_own()
        if name not in self._parts:
            hint = suggestion(name, self._parts) or "; or name the file that registers it in --plugins"
            raise UserError(f"there is no {self.kind} called {name}; use one of {', '.join(sorted(self._parts))}{hint}")
        return self._parts[name]

    def __contains__(self, name: str) -> bool:
        self._import_our_own()
        return name in self._parts

    def built_in(self) -> list[str]:
        self._import_our_own()
        return sorted(name for name, part in self._parts.items() if self._is_ours(part.function))

    def choose(self, name: str, settings: Mapping[str, Any]) -> Choice:
        """A part asks for a setting with a parameter of that name. One with a default keeps it."""
        wanted = [each.name for each in self._further_parameters(name) if each.default is each.empty]
        for key in wanted:
            if key not in settings:
                hint = suggestion(key, settings) or "; give that parameter a default"
                raise UserError(f"the {self.kind} {name} asks for {key}, which is no setting that it can have{hint}")
        return Choice(name, {key: settings[key] for key in wanted})

    def defaulted(self, name: str) -> list[str]:
        return [each.name for each in self._further_parameters(name) if each.default is not each.empty]

    def bind(self, choice: Choice) -> Callable[..., Any]:
        return functools.partial(self[choice.name].function, **choice.settings)

    def _further_parameters(self, name: str) -> list[inspect.Parameter]:
        parameters = list(inspect.signature(self[name].function).parameters.values())[len(self._arguments) :]
        return [each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]

    def _is_ours(self, function: Callable[..., Any]) -> bool:
        return _module_of(function).startswith(f"{self._package}.")

    def _import_our_own(self) -> None:
        if not self._has_imported:
            for module in pkgutil.iter_modules(importlib.import_module(self._package).__path__):
                importlib.import_module(f"{self._package}.{module.name}")
            self._has_imported = True


def _module_of(function: Callable[..., Any]) -> str:
    return (function.func if isinstance(function, functools.partial) else function).__module__
