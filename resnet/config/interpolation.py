"""`${...}` in recipes, by OmegaConf, with errors that name the key at fault."""

import math
import re
from collections.abc import Iterator
from decimal import Decimal, InvalidOperation
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from resnet.config.job import BadKeyError
from resnet.config.secrets import is_secret_name

MISSING = "???"
MAX_REFERENCES = 1000  # behind one value; references that double at each level would take for ever
_REFERENCE = re.compile(r"(?<!\\)\$\{\s*([\w.]+)\s*\}")
_VARIABLE = re.compile(r"\$\{\s*oc\.env\s*:\s*['\"]?(\w+)")
Key = tuple[Any, ...]


def literal(value: Any) -> Any:
    """Protect a value from interpolation."""
    if isinstance(value, list):
        return [literal(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


class Resolver:
    def __init__(self, values: dict[str, Any]) -> None:
        self._values = values
        self._texts = {".".join(map(str, key)): (key, text) for key, text in _texts(values, ())}
        for key, text in self._texts.values():
            for name in filter(is_secret_name, _VARIABLE.findall(text)):
                raise BadKeyError(key, f"the secret {name} would be saved; list it under job.env.keep instead")
        self._config = OmegaConf.create({})
        for name, value in values.items():
            self._config[name] = _parsable(value)

    def get(self, name: str) -> Any:
        return self._resolved(self._values[name], (name,))

    def _resolved(self, value: Any, key: Key) -> Any:
        if isinstance(value, dict):
            return {name: self._resolved(item, (*key, name)) for name, item in value.items()}
        if isinstance(value, list):
            return [self._resolved(item, (*key, index)) for index, item in enumerate(value)]
        if not isinstance(value, str) or not ("${" in value or value == MISSING):
            return value
        self._follow([".".join(map(str, key))])
        try:
            node: Any = self._config
            for part in key:
                node = node[part]
            return OmegaConf.to_container(node, resolve=True) if OmegaConf.is_config(node) else node
        except (OmegaConfBaseException, RecursionError) as error:
            problem = str(error).splitlines()[0].rpartition("while resolving interpolation: ")[2]
            raise BadKeyError(key, f"cannot resolve {value!r}: {problem}") from None

    def _follow(self, chain: list[str]) -> int:
        """Refuse cycles, gaps and bad syntax behind the last key of `chain`; return the number of references."""
        key, text = self._texts[chain[-1]]
        if text == MISSING:
            raise BadKeyError(key, f"a value is needed; give --{chain[-1]}")
        if _parsable(text) != text:
            raise BadKeyError(key, f"cannot parse {text!r}; write \\${{ for a plain ${{")
        count = 1
        for name in _REFERENCE.findall(text):
            if name in chain:
                raise BadKeyError(key, f"a cycle, {' -> '.join([*chain, name])}; give one of them a value")
            count += self._follow([*chain, name]) if name in self._texts and len(chain) < 50 else 1
            if count > MAX_REFERENCES:
                raise BadKeyError(key, f"over {MAX_REFERENCES} references lie behind it; use fewer")
        return count


def _parsable(value: Any) -> Any:
    """Blank what OmegaConf cannot parse: it is reported, with its key, only if it is used."""
    if isinstance(value, dict):
        return {name: _parsable(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_parsable(item) for item in value]
    if isinstance(value, str) and "${" in value:
        try:
            OmegaConf.create({"value": value})
        except (OmegaConfBaseException, RecursionError):
            return MISSING
    return value


def _texts(value: Any, key: Key) -> Iterator[tuple[Key, str]]:
    if isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _texts(item, (*key, name))
    elif isinstance(value, str):
        yield key, value


def _multiply(*factors: Any) -> int | float:
    """In decimal, so that 0.1 times 30 is the whole number 3."""
    try:
        product = math.prod((Decimal(str(factor)) for factor in factors), start=Decimal(1))
    except InvalidOperation:
        product = Decimal("nan")
    if len(factors) < 2 or not math.isfinite(product):
        raise ValueError(f"mul needs two or more numbers, not {', '.join(map(str, factors))}")
    return int(product) if product == int(product) else float(product)


OmegaConf.register_resolver("mul", _multiply, replace=True)
