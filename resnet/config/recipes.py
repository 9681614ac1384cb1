"""Recipes: the settings of the flags in YAML, with inheritance, interpolation and a `job:` section."""

import functools
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from resnet.config import interpolation, job
from resnet.config.declare import BadValueError, Settings, check_part_names, checked, declarations
from resnet.config.job import BadKeyError, Job
from resnet.config.yaml_file import Usage, read_mapping
from resnet.errors import UserError, suggestion

log = logging.getLogger(__name__)
SHIPPED = Path(__file__).parent.parent / "recipes"
MAX_FILES = 100
_FLAGS = "the command line"
_OF_FIT = b"# Written by resnet fit."
_SECTIONS = ("defaults", "vars", "job")
Layer = tuple[str, dict[str, Any]]  # It has the name of a source, and the values from there.


class Recipe:
    """A loaded recipe. `settings` holds its checked values by name, and `job` is its job section."""

    def __init__(
        self, kind: type[Settings], name_or_file: str, overrides: Mapping[str, Any], site: str | None = None
    ) -> None:
        """`kind` declares the keys that a recipe may have."""
        self._kind = kind
        self.name, layers = _read_layers((site, name_or_file) if site else (name_or_file,))
        self._layers = [(source, _checked_keys(kind, source, values)) for source, values in layers]
        self._layers.append((_FLAGS, _nested(kind, overrides)))
        self._values: dict[str, Any] = {}
        for _, values in self._layers:
            self._values = _merged(self._values, _with_aliases(kind, values, self._values))
        declared = declarations(kind)
        defaults = {key: entry.default for key, entry in declared.items() if entry.default is not None}
        try:
            self._resolver = interpolation.Resolver(defaults | self._values)
        except BadKeyError as error:
            raise self._located(error) from None
        for key in self._values.keys() & kind.IGNORED.keys():
            log.info("%s in %s has no effect: %s", key, self.name, kind.IGNORED[key])
        self.settings: dict[str, Any] = {
            key: overrides[key] if key in overrides else self._setting(key) for key in self._values if key in declared
        }

    @functools.cached_property
    def job(self) -> Job:
        """It is resolved on demand, so that `resnet train` does without the variables that only a job needs."""
        try:
            return job.build(Job, self._resolver.get("job") if self._values.get("job") else {}, ("job",))
        except BadKeyError as error:
            raise self._located(error) from None

    def _setting(self, key: str) -> Any:
        declared = declarations(self._kind)[key]
        try:
            value = self._resolver.get(key)
            value = declared.default if value is None else checked(declared, value)
            if not self._values.get("plugins"):
                check_part_names(declared, value)
            return value
        except BadKeyError as error:
            raise self._located(error) from None
        except BadValueError as error:
            raise UserError(f"{self._source_of((key,))}: {key}={error.value}: {error.problem}") from None

    def _located(self, error: BadKeyError) -> UserError:
        return UserError(f"{self._source_of(error.key)}: {error}")

    def _source_of(self, key: tuple[Any, ...]) -> str:
        for source, values in reversed(self._layers):
            found: Any = _with_aliases(self._kind, values, {})
            try:
                for part in key:
                    found = found[part]
            except (LookupError, TypeError):
                continue
            return source
        return self.name


def _read_layers(names: Sequence[str]) -> tuple[str, list[Layer]]:
    """Return the last recipe's name, and the layers of all of them, with the weakest first."""
    layers: list[Layer] = []
    usage = Usage()
    for name in names:
        path = _find(name, Path(), None)
        for layer in _layers(path, (), usage):
            layers.append(layer)
            if len(layers) > 2 * MAX_FILES:
                raise UserError(f"{path}: defaults: over {MAX_FILES} files are included; use fewer")
    return path.stem, layers


def shipped_recipes() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("*.yaml"))


def _find(name: str, folder: Path, parent: Path | None) -> Path:
    """A file wins over a shipped recipe, but `ml-images.yaml` may inherit from the shipped `ml-images`."""
    is_shipped = name in shipped_recipes()
    for suffix in ("", ".yaml", ".yml"):
        try:
            path = folder / Path(name + suffix).expanduser()
            if path.is_file() and not (is_shipped and parent and path.samefile(parent)):
                return path
        except (OSError, RuntimeError, ValueError):
            break
    if is_shipped:
        return SHIPPED / f"{name}.yaml"
    hint = suggestion(name, shipped_recipes()) or f"; give a YAML file, or one of {', '.join(shipped_recipes())}"
    raise UserError(f"{f'{parent}: defaults: ' if parent else ''}there is no recipe {name!r}{hint}")


def _layers(path: Path, including: tuple[Path, ...], usage: Usage) -> Iterator[Layer]:
    chain = (*including, path)
    if any(path.samefile(other) for other in including):
        raise UserError(f"{including[-1]}: defaults: a cycle, {' -> '.join(map(str, chain))}; remove one link")
    if len(chain) > MAX_FILES:
        raise UserError(f"{chain[0]}: defaults: over {MAX_FILES} files are included; use fewer")
    values = upgrade(path, read_mapping(path, usage))
    parents = values.pop("defaults", None) or []
    parents = parents if isinstance(parents, list) else [parents]
    for parent in parents if "_self_" in parents else [*parents, "_self_"]:
        if not isinstance(parent, str):
            raise UserError(f"{path}: defaults: use a list of recipe names or files")
        if parent == "_self_":
            yield str(path), values
        else:
            yield from _layers(_find(parent, path.parent, path), chain, usage)


def upgrade(path: Path, values: dict[str, Any]) -> dict[str, Any]:
    """In release 7b828c4, `fit` wrote its unfrozen run's augmentation without the crops, which were the default."""
    if "rotate" in values and "random_crop" not in values and path.is_file():
        with path.open("rb") as file:
            if file.read(len(_OF_FIT)) == _OF_FIT:
                return values | {"random_crop": True}
    return values


def _checked_keys(kind: type[Settings], source: str, values: dict[str, Any]) -> dict[str, Any]:
    known = [*declarations(kind), *kind.ALIASES, *kind.IGNORED, *_SECTIONS]
    for key in values:
        if key not in known:
            hint = f"; did you mean job.{key}?" if key in declarations(Job) else suggestion(key, known)
            raise UserError(f"{source}: unknown key {key!r}{hint or '; the keys are the flags of resnet train'}")
        if key in kind.ALIASES and (target := kind.ALIASES[key].target) in values:
            raise UserError(f"{source}: {key} and {target} are the same setting; keep one")
    if values.get("job") is None:
        return {key: value for key, value in values.items() if key != "job"}
    try:
        return values | {"job": job.normalised(Job, values["job"], ("job",))}
    except BadKeyError as error:
        raise UserError(f"{source}: {error}") from None


def _with_aliases(kind: type[Settings], values: dict[str, Any], earlier: Mapping[str, Any]) -> dict[str, Any]:
    """Keep an alias and its target in step, so that `${epochs}` follows `--epochs` and `--max_iter=3epochs`."""
    result = dict(values)
    for name, alias in kind.ALIASES.items():
        if name in values:
            result[alias.target] = None if values[name] is None else alias.convert(f"${{{name}}}")
        elif alias.target in values and name in earlier:
            text, unit = str(values[alias.target]), alias.convert("")
            result[name] = text.removesuffix(unit) if text.endswith(unit) else interpolation.MISSING
    return result


def _nested(kind: type[Settings], overrides: Mapping[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in overrides.items():
        value = interpolation.literal(value)
        for part in reversed(key.split(".")):
            value = {part: value}
        nested = _merged(nested, _checked_keys(kind, _FLAGS, value))
    return nested


def _merged(below: Any, above: Any) -> Any:
    """Mappings merge key by key; anything else, a list too, is replaced."""
    if not (isinstance(below, dict) and isinstance(above, dict)):
        return above
    return below | {key: _merged(below.get(key), value) for key, value in above.items()}
