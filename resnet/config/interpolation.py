"""`${...}` in recipes, by OmegaConf, with limits and with errors that name the key at fault."""

import contextlib
import functools
import math
import operator
import re
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from decimal import Decimal, InvalidOperation
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import GrammarParseError, OmegaConfBaseException

from resnet.config.job import BadKeyError
from resnet.config.secrets import is_secret_name
from resnet.config.yaml_file import MAX_TEXT

MISSING = "???"
MAX_REFERENCES = 2000
MAX_CHAIN = 20
MAX_WRITTEN = 16 << 10  # This limits the values that hold a reference, since OmegaConf's parser is slow.
_VARIABLE = re.compile(r"\$\{\s*oc\.env\s*:\s*['\"]?(\w+)")
_CALL = "${resnet.look_up:"
_RESOLVER: ContextVar["Resolver"] = ContextVar("resolver")
Key = tuple[Any, ...]


def literal(value: Any) -> Any:
    """Protect a value from interpolation."""
    if isinstance(value, list):
        return [literal(item) for item in value]
    return re.sub(r"(?<!\\)(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


class Resolver:
    """OmegaConf has no limits. So it gets a call to `look_up` in place of each text, and we see every reference."""

    def __init__(self, values: dict[str, Any]) -> None:
        self._values = values
        self._texts: list[tuple[Key, str]] = []
        self._config = OmegaConf.create(_map_texts(self._call_for, values, ()))
        self._known: dict[Key, Any] = {}
        self._chain: list[Key] = []  # These values are being resolved, and each waits for the next.
        self._references = self._written = self._expanded = 0
        self._mistake: BadKeyError | None = None  # It is kept, since OmegaConf turns it into an error of its own.

    def get(self, name: str) -> Any:
        self._mistake = None
        return _map_texts(self._plain, self._values[name], (name,))

    def look_up(self, index: int) -> Any:
        key, text = self._texts[index]
        try:
            value = self._value(text, key)
            self._count(value, key)
        except BadKeyError as error:
            self._mistake = self._mistake or error
            raise
        return value

    def _count(self, value: Any, key: Key) -> None:
        self._references += 1
        self._expanded += len(value) if isinstance(value, str) else 0
        if self._references > MAX_REFERENCES or self._expanded > MAX_TEXT:
            limits = f"{MAX_REFERENCES:,} references or {MAX_TEXT >> 20} MiB of text"
            raise BadKeyError(self._chain[0] if self._chain else key, f"it leads to over {limits}; use fewer")

    def _call_for(self, value: str, key: Key) -> str:
        for name in filter(is_secret_name, _VARIABLE.findall(value)):
            raise BadKeyError(key, f"the secret {name} would be saved; list it under job.env.keep instead")
        self._texts.append((key, value))
        return f"{_CALL}{len(self._texts) - 1}}}"

    def _plain(self, value: str, key: Key) -> Any:
        with self._blaming(value, key):
            return self._written_out(self._value(value, key), key)

    def _written_out(self, found: Any, key: Key) -> Any:
        """OmegaConf's `to_container` would repeat what it has looked up once, without asking us again."""
        if OmegaConf.is_dict(found):
            return {name: self._item(found, name, key) for name in found}
        if OmegaConf.is_list(found):
            return [self._item(found, index, key) for index in range(len(found))]
        return found

    def _item(self, container: Any, place: Any, key: Key) -> Any:
        self._count(None, key)
        return self._written_out(container[place], key)

    def _value(self, text: str, key: Key) -> Any:
        if text == MISSING:
            raise BadKeyError(key, f"a value is needed; give --{_dotted(key)}")
        if "${" in text and key not in self._known:
            self._check_reachable(text, key)
            self._chain.append(key)
            try:
                with self._blaming(text, key):
                    self._known[key] = self._interpolated(text, key)
            finally:
                self._chain.pop()
        return self._known.get(key, text)

    def _check_reachable(self, text: str, key: Key) -> None:
        if key in self._chain:
            cycle = " -> ".join(map(_dotted, [*self._chain, key]))
            raise BadKeyError(self._chain[-1], f"a cycle, {cycle}; give one of them a value")
        if len(self._chain) == MAX_CHAIN:
            raise BadKeyError(self._chain[0], f"it leads through over {MAX_CHAIN} references in a row; use fewer")
        self._written += len(text)
        if self._written > MAX_WRITTEN:
            raise BadKeyError(key, f"the values that hold ${{ come to over {MAX_WRITTEN >> 10} KiB; shorten them")

    def _interpolated(self, text: str, key: Key) -> Any:
        """The text is put beside its call for a moment, where a relative reference means the same."""
        parent: Any = functools.reduce(operator.getitem, key[:-1], self._config)
        place: int | str = len(parent) if OmegaConf.is_list(parent) else f"\0{key[-1]}"
        if isinstance(place, int):
            parent.append(None)
        try:
            parent[place] = text
            value = parent[place]
        finally:
            with contextlib.suppress(KeyError):
                del parent[place]
        if isinstance(value, str) and _CALL in value:
            raise BadKeyError(key, "a list or section cannot be part of a text; refer to one of its values")
        return value

    @contextlib.contextmanager
    def _blaming(self, text: str, key: Key) -> Iterator[None]:
        token, shown = _RESOLVER.set(self), repr(text[:200])
        try:
            yield
        except GrammarParseError:
            raise self._mistake or BadKeyError(key, f"cannot parse {shown}; write \\${{ for a plain ${{") from None
        except (OmegaConfBaseException, RecursionError) as error:
            problem = str(error).splitlines()[0].rpartition("while resolving interpolation: ")[2]
            raise self._mistake or BadKeyError(key, f"cannot resolve {shown}: {problem[:200]}") from None
        finally:
            _RESOLVER.reset(token)


def _map_texts(function: Callable[[str, Key], Any], value: Any, key: Key) -> Any:
    if isinstance(value, dict):
        return {name: _map_texts(function, item, (*key, name)) for name, item in value.items()}
    if isinstance(value, list):
        return [_map_texts(function, item, (*key, index)) for index, item in enumerate(value)]
    return function(value, key) if isinstance(value, str) else value


def _dotted(key: Key) -> str:
    return ".".join(map(str, key))


def _multiply(*factors: Any) -> int | float:
    """Multiply in decimal, so that 0.1 times 30 is the whole number 3."""
    try:
        product = math.prod((Decimal(str(factor)) for factor in factors), start=Decimal(1))
    except InvalidOperation:
        product = Decimal("nan")
    if len(factors) < 2 or not math.isfinite(product):
        raise ValueError(f"mul needs two or more numbers, not {', '.join(map(str, factors))}")
    return int(product) if product == int(product) else float(product)


OmegaConf.register_resolver("mul", _multiply, replace=True)
OmegaConf.register_resolver("resnet.look_up", lambda index: _RESOLVER.get().look_up(index), replace=True)
