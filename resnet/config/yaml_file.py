"""Reading YAML with every value left as text.

YAML's own guesses do harm here: `010` becomes 8, `no` false, `30:00` 1800. Each setting converts its own text.
"""

from pathlib import Path
from typing import Any

import yaml

from resnet.errors import UserError

MAX_BYTES = 1 << 18
MAX_VALUES = 10_000  # counted after aliases are expanded


def read_mapping(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise UserError(f"{path} is over {MAX_BYTES // 1024} KiB; is it really a recipe?")
        root = yaml.compose(content, yaml.SafeLoader)
        values = _Reader(path).plain(root) if root else None
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{path}{line}: {error.problem}; indent with spaces, and quote odd values") from None
    except yaml.YAMLError:
        raise UserError(f"{path} is not text in UTF-8 or UTF-16; save it as UTF-8") from None
    except RecursionError:
        raise UserError(f"{path} is nested too deeply, or an alias contains itself") from None
    if not isinstance(values, dict):
        raise UserError(f"{path} is {'not a recipe' if values else 'empty'}; write `key: value`, one a line")
    return values


class _Reader:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._count = 0

    def plain(self, node: yaml.Node) -> Any:
        self._count += 1
        if self._count > MAX_VALUES:
            raise UserError(f"{self._path} holds over {MAX_VALUES} values; use fewer aliases")
        if not node.tag.startswith("tag:yaml.org,2002:") or "python" in node.tag:
            raise self._mistake(node, f"the tag {node.tag} is not supported; quote a value that starts with !")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node)
        if isinstance(node, yaml.SequenceNode):
            return [self.plain(item) for item in node.value]
        return None if node.tag.endswith(":null") else node.value

    def _mapping(self, node: yaml.MappingNode) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self._mistake(key, "a key must be a word; quote a value that starts with {")
            if key.value in values:
                raise self._mistake(key, f"{key.value} is set twice; keep one")
            values[key.value] = self.plain(value)
        merged = values.pop("<<", [])
        for base in merged if isinstance(merged, list) else [merged]:
            if not isinstance(base, dict):
                raise self._mistake(node, "<< needs a mapping")
            values = base | values
        return values

    def _mistake(self, node: yaml.Node, problem: str) -> UserError:
        return UserError(f"{self._path}, line {node.start_mark.line + 1}: {problem}")
