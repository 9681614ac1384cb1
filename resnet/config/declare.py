"""Declare a setting once; flags, recipe keys, checks and the reference page follow from it."""

import dataclasses
import enum
import functools
import math
import os
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeVar

from resnet.errors import UserError, suggestion
from resnet.parts.registry import Registry

T = TypeVar("T")
REQUIRED: Any = dataclasses.MISSING
_BOOLEANS = {"true": True, "t": True, "1": True, "yes": True, "false": False, "f": False, "0": False, "no": False}


class BadValueError(UserError):
    """A setting cannot have this value. The readers of recipes put its parts into messages of their own."""

    def __init__(self, name: str, value: Any, problem: object) -> None:
        super().__init__(name, str(value), str(problem))  # Unpickling calls this with the same arguments.
        self.name, self.value, self.problem = self.args

    def __str__(self) -> str:
        return f"--{self.name}={self.value}: {self.problem}"


class OnResume(enum.Enum):
    """What happens when a run resumes with another value of a setting."""

    LOG = enum.auto()
    IGNORE = enum.auto()
    REFUSE = enum.auto()  # The saved tensors or the data position would mean something else.
    # The change is logged, but another global batch may not move a length that is given in epochs.
    KEEP_STEPS = enum.auto()


@dataclasses.dataclass(frozen=True)
class Rule:
    """What a setting means and which values it takes."""

    help: str
    choices: tuple[Any, ...] = ()
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None
    parse: Callable[[Any], Any] | None = None  # It replaces conversion by type, and raises ValueError.
    short: str | None = None  # This is a second name for the flag.
    registry: Registry[Any] | None = None  # A setting that names parts has their registry here.
    on_resume: OnResume = OnResume.LOG


@dataclasses.dataclass(frozen=True)
class Alias:
    """Another name for a setting, perhaps in another unit."""

    target: str
    help: str
    convert: Callable[[Any], Any] = lambda value: value


@dataclasses.dataclass(frozen=True)
class Declared:
    name: str
    kind: type
    optional: bool
    default: Any
    rule: Rule


def setting(default: Any, help: str, **rule: Any) -> Any:
    """Declare a dataclass field as a setting. The keywords are those of `Rule`."""
    return dataclasses.field(default=default, metadata={"rule": Rule(help, **rule)})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """Every group of settings derives from this. Values are converted and checked on construction."""

    ALIASES: ClassVar[Mapping[str, Alias]] = {}
    IGNORED: ClassVar[Mapping[str, str]] = {}  # For each name that is accepted, this says why it has no effect.

    def __post_init__(self) -> None:
        for name, declared in declarations(type(self)).items():
            object.__setattr__(self, name, checked(declared, getattr(self, name)))
        self.check()
        if not getattr(self, "plugins", ""):  # With plugins, this check waits until they are loaded.
            self.check_parts()

    def check_parts(self) -> None:
        """Raise UserError for a part that is not registered."""
        for name, declared in declarations(type(self)).items():
            check_part_names(declared, getattr(self, name))

    def check(self) -> None:
        """Raise UserError for values that contradict each other."""


def or_default(value: T | None, default: T) -> T:
    """Unlike `or`, this keeps a setting of 0 or False."""
    return default if value is None else value


def _read_declarations(settings: type) -> dict[str, Declared]:
    hints = typing.get_type_hints(settings)
    found = {}
    for field in dataclasses.fields(settings):
        hint = hints[field.name]
        is_union = typing.get_origin(hint) in (types.UnionType, typing.Union)
        kinds = typing.get_args(hint) if is_union else (hint,)
        found[field.name] = Declared(field.name, kinds[0], type(None) in kinds, field.default, field.metadata["rule"])
    return found


declarations: Callable[[type], dict[str, Declared]] = functools.cache(_read_declarations)


def checked(declared: Declared, value: Any) -> Any:
    """Convert text or a Python value to the setting's type, or raise UserError."""
    if declared.optional and (value is None or value == ""):
        return None
    rule = declared.rule
    try:
        converted = rule.parse(value) if rule.parse else _convert(declared.kind, value)
        _check_range(rule, converted)
    except ValueError as error:
        raise BadValueError(declared.name, value, error) from None
    return converted


def check_part_names(declared: Declared, value: str | None) -> None:
    if (registry := declared.rule.registry) and value:
        try:
            for name in value.split(",") if declared.rule.parse else [value]:
                registry[name]
        except UserError as error:
            raise BadValueError(declared.name, value, error) from None


def _convert(kind: type, value: Any) -> Any:
    if kind is bool:
        if str(value).lower() not in _BOOLEANS:
            raise ValueError("use true or false")
        return _BOOLEANS[str(value).lower()]
    if kind is str:
        if not isinstance(value, str | int | float | os.PathLike):
            raise ValueError("use text")
        return str(value)
    try:
        number = float(str(value))
    except ValueError:
        number = math.nan
    if not math.isfinite(number) or (kind is int and not number.is_integer()):
        raise ValueError("use a whole number" if kind is int else "use a finite number, such as 0.1")
    return int(value) if kind is int and str(value).isdecimal() else kind(number)


def _check_range(rule: Rule, value: Any) -> None:
    if rule.choices and value not in rule.choices:
        names = [str(choice) for choice in rule.choices]
        raise ValueError(f"use one of {', '.join(names)}{suggestion(str(value), names)}")
    if rule.at_least is not None and value < rule.at_least:
        raise ValueError(f"use a value of at least {rule.at_least}")
    if rule.above is not None and value <= rule.above:
        raise ValueError(f"use a value above {rule.above}")
    if rule.at_most is not None and value > rule.at_most:
        raise ValueError(f"use a value of at most {rule.at_most}")
    if rule.below is not None and value >= rule.below:
        raise ValueError(f"use a value below {rule.below}")
