"""Reading YAML with every value left as text.

YAML's own guesses do harm here: `010` becomes 8, `no` false, `30:00` 1800. Each setting converts its own text.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from resnet.errors import UserError
from resnet.files import as_system_text, read_at_most

MAX_BYTES = 1 << 18  # This limits each file.
MAX_DEPTH = 20
MAX_VALUES = 10_000
MAX_TEXT = 1 << 20


@dataclass
class Usage:
    """What the files of one recipe hold together, with their aliases written out."""

    values: int = 0
    text: int = 0


def read_mapping(path: Path, usage: Usage | None = None) -> dict[str, Any]:
    try:
        values = _Reader(path, read_at_most(path, MAX_BYTES), usage or Usage()).read()
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}; is it really a recipe?") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{path}{line}: {error.problem}; indent with spaces, and quote odd values") from None
    except (yaml.YAMLError, ValueError, OverflowError):  # The last two come from escapes that are no character.
        raise UserError(f"{path} is not text in UTF-8 or UTF-16; save it as UTF-8") from None
    if not isinstance(values, dict):
        raise UserError(f"{path} is {'not a recipe' if values else 'empty'}; write `key: value`, one a line")
    return values


class _Reader:
    def __init__(self, path: Path, content: bytes, usage: Usage) -> None:
        self._path, self._content, self._usage = path, content, usage
        self._seen: set[yaml.Node] = set()

    def read(self) -> Any:
        self._usage.text += len(self._content)
        self._check_usage()
        # The parser streams, so this ends at a limit. Composing would recurse, and take in the whole file first.
        depth = values = 0
        for event in yaml.parse(self._content, yaml.SafeLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            values += isinstance(event, yaml.NodeEvent)
            self._check_usage(depth, values // 2)  # Half may be keys.
        root = yaml.compose(self._content, yaml.SafeLoader)
        return self._plain(root, 1) if root else None

    def _check_usage(self, depth: int = 0, more_values: int = 0) -> None:
        if depth > MAX_DEPTH:
            raise UserError(f"{self._path} is nested over {MAX_DEPTH} deep, or an alias contains itself; flatten it")
        if self._usage.values + more_values > MAX_VALUES or self._usage.text > MAX_TEXT:
            raise UserError(
                f"{self._path} takes the recipe over {MAX_VALUES:,} values or {MAX_TEXT >> 20} MiB of text; "
                "shorten it, or use fewer aliases"
            )

    def _plain(self, node: yaml.Node, depth: int) -> Any:
        self._usage.values += 1
        self._check_usage(depth if isinstance(node, yaml.CollectionNode) else 0)
        if not node.tag.startswith("tag:yaml.org,2002:") or "python" in node.tag:
            raise self._mistake(node, f"the tag {node.tag} is not supported; quote a value that starts with !")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, depth)
        if isinstance(node, yaml.SequenceNode):
            return [self._plain(item, depth + 1) for item in node.value]
        return None if node.tag.endswith(":null") else self._text(node)

    def _text(self, node: yaml.Node) -> str:
        if node in self._seen:
            self._usage.text += len(node.value)
            self._check_usage()
        self._seen.add(node)
        if "\0" in node.value:
            raise self._mistake(node, "\\0 cannot be part of a value; put text with backslashes in single quotes")
        return as_system_text(node.value)

    def _mapping(self, node: yaml.MappingNode, depth: int) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self._mistake(key, "a key must be a word; quote a value that starts with {")
            if (name := self._text(key)) in values:
                raise self._mistake(key, f"{name} is set twice; keep one")
            values[name] = self._plain(value, depth + 1)
        merged = values.pop("<<", [])
        for base in merged if isinstance(merged, list) else [merged]:
            if not isinstance(base, dict):
                raise self._mistake(node, "<< needs a mapping")
            values = base | values
        return values

    def _mistake(self, node: yaml.Node, problem: str) -> UserError:
        return UserError(f"{self._path}, line {node.start_mark.line + 1}: {problem}")
