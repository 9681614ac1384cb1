"""Lists and objects in a cell, as JSON, Python, NumPy, R, SQL and annotation tools write them."""

import ast
import functools
import json
import re
import warnings
from typing import Any

from resnet.prepare.importers.values import class_value, is_class_value, is_number, plain
from resnet.records.schema import IGNORE

Tag = tuple[str, float]
_WRAPPER = (
    r"(?:(?:np|numpy|torch)\.)?(?:c|list|List|tuple|set|frozenset|dict_keys|dict_values|array|Array|WrappedArray"
    r"|ArraySeq|tensor|Index|character|integer|numeric|logical)"
)
# Julia puts the type before a list, and TensorFlow the shape after it.
_TYPED_LIST = re.compile(
    r"(?:Any|String\d*|SubString\{String\}|Bool|(?:U?Int|Float)\d+|tf\.Tensor\()(\[.*\])(?:, shape=.*\))?", re.DOTALL
)
_STRUCTURE = re.compile(
    rf"""\[.*\]|\{{.*\}}|{_WRAPPER}\(.*\)|\((?:\s*|.*[,'"].*|[-\d. ]+)\)|[bu]?'.*'|".*\"""", re.DOTALL
)
_EMPTY_IN_R = re.compile(r"(character|integer|numeric|logical)\(0\)")
_STRING = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")(\s+(?=[bu]?['"{\[]))?|([\]}]\s+(?=[\[{]))""", re.DOTALL)
_NEEDS_PARSER = re.compile(r"""(^|[\[({,\s])[bu]?['"]|np\.\w+\(|(array|tensor)\(|\{.*:|^.+\(\d""", re.DOTALL)
_CURLY_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")
_MOST_CHARACTERS = 1 << 20
# The keys of an object that hold its class, the surest first.
_CLASS_KEYS = (
    *("choices", "taxonomy", "labels", "label", "name", "classname", "categoryname", "tagname", "class", "classes"),
    *("category", "categories", "tags", "tag", "classifications", "detections", "title", "categoryid"),
    *("displayname", "labelname", "labelid", "classid", "regionattributes", "value"),
)
CONFIDENCE = re.compile(r"(confidence|conf|score|prob|present|ispresent|presence|ispositive|value)s?|probabilit(y|ies)")
DIFFICULT = re.compile(r"(is)?difficult|ignore|uncertain")
# As a table's columns, these would rather mean "was looked at".
_TICKS = re.compile(r"(is)?(selected|checked)|answer|exists")
# These say where an object is, or who marked it and when. None of them can take its class away.
NO_QUALIFIER = re.compile(
    r"(bbox)?([xy][tb]?[lr]?(min|max|center|\d)?|[cr][xy]|w|h|left|top|right|bottom)|(original|image|img)?(width|height)"
    r"|(is|bounding|bnd)?b?box(es|mode)?|area|segmentation|(num)?(key)?points?|polygon|mask|rle|encodedpixels|coordinates|geometry"
    r"|(image)?rotation|shape(type|attributes)?|pose|part|actions|zorder|(is)?(occluded|truncated|crowd|groupof)"
    r"|is(depiction|inside|closed)|keyframe|(ann|annotation|object|instance|image|group|track|category|class|label|uu)?id"
    r"|supercategory|colou?r|source|cls|annotator|creator|(created|updated)(at|by)?|licen[cs]e|format"
)


class UnknownKey(Exception):
    """An object has a key that might change what its class means."""


class Phrase(str):
    """Unquoted words alone in brackets: `[traffic light]` is one tag, and `[cat dog]` two."""


def is_structured(text: str) -> bool:
    return bool(_STRUCTURE.fullmatch(text) or _TYPED_LIST.fullmatch(text))


@functools.lru_cache(maxsize=4096)
def tags_in(text: str, skipped: frozenset[str] = frozenset()) -> tuple[Tag, ...]:
    """The names or numbers in a structured cell, in order. Raises ValueError with the reason."""
    try:
        tags = tuple(_tags(_parsed(text), skipped))
    except (SyntaxError, RecursionError, MemoryError):
        raise ValueError(f"{text[:40]!r} is not a list that can be read") from None
    if any("..." in tag.split() for tag, _ in tags):
        raise ValueError("NumPy has cut this list short with '...'; write it with .tolist()")
    return tags


def _parsed(text: str) -> Any:
    """Lists and dictionaries whose leaves are all text."""
    text = typed[1] if (typed := _TYPED_LIST.fullmatch(text)) else text
    try:
        return json.loads(text, parse_int=str, parse_float=str, parse_constant=str)
    except ValueError:
        pass
    if _EMPTY_IN_R.fullmatch(text):
        return []
    if re.match("[\\[({]\\s*[\u2018\u201c]", text):  # a word processor has been at it
        text = text.translate(_CURLY_QUOTES)
    text = re.sub(r"(?<=\d)L(?=[,)])", "", text) if text.startswith("c(") and '"' not in text else text
    if not _NEEDS_PARSER.search(text):
        return _unquoted(text)
    if len(text) > _MOST_CHARACTERS:
        raise SyntaxError
    # NumPy leaves out the commas, and Python would join the neighbours.
    source = _STRING.sub(lambda found: found[0] + ("," if found[2] or found[3] else ""), text)
    with warnings.catch_warnings(action="ignore"):
        return _value(ast.parse(f"({source})", mode="eval").body)


def _unquoted(text: str) -> list[str]:
    inner = re.sub(rf"^{_WRAPPER}(?=\()", "", text)[1:-1]
    inner = re.sub(r"[\[\]]", " ", inner) if inner.lstrip().startswith("[") else inner
    words = inner.replace(",", " ").replace(";", " ").split()
    if all(is_number(word) or word.lower() in ("true", "false", "nan") for word in words):
        return words
    if separator := next((mark for mark in ",;|" if mark in inner), None):
        return [part.strip() for part in inner.split(separator)]
    return [Phrase(inner.strip())]


def _value(node: ast.expr) -> Any:
    match node:
        case ast.Constant(value=bytes() as raw):
            return raw.decode(errors="replace")
        case ast.Constant(value=value):
            return None if value is None else "..." if value is Ellipsis else str(value)
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=value)):
            return f"-{value!s}"
        case ast.Name(id=name):
            return name
        case ast.Attribute(attr="True_" | "False_" | "nan" as name):
            return name.rstrip("_")
        case ast.List(elts=items) | ast.Tuple(elts=items) | ast.Set(elts=items):
            return [_value(item) for item in items]
        case ast.Dict(keys=keys, values=values) if all(keys):
            return {str(_value(key)): _value(value) for key, value in zip(keys, values, strict=True) if key}
        case ast.Call(func=ast.Name(id="c" | "list"), args=[], keywords=[_, *_] as named):
            return {str(item.arg): _value(item.value) for item in named}
        case ast.Call(func=function, args=arguments) if re.fullmatch(rf"{_WRAPPER}|np\.\w+", ast.unparse(function)):
            return _value(arguments[0]) if len(arguments) == 1 else [_value(item) for item in arguments]
    raise SyntaxError


def _tags(value: Any, skipped: frozenset[str]) -> list[Tag]:
    if isinstance(value, dict):
        return _tags_of_object(value, skipped)
    if not isinstance(value, list):
        return [(_text(value), 1.0)]
    if value and all(map(_is_pair, value)):
        return [(name, class_value(str(number))) for name, number in value]
    return [tag for item in value for tag in _tags(item, skipped)]


def _is_pair(item: Any) -> bool:
    """Whether this is a class and its confidence, such as ("cat", 0.9) or (3, 0.5)."""
    if not (isinstance(item, list) and len(item) == 2 and all(isinstance(part, str | bool) for part in item)):
        return False
    name, number = map(str, item)
    if is_number(name):
        return name.isdecimal() and "." in number
    return is_number(number) or number in ("True", "False")


def _tags_of_object(members: dict[str, Any], skipped: frozenset[str]) -> list[Tag]:
    if isinstance(members.get("attributes"), dict):  # as CVAT writes COCO
        members = {**members["attributes"], **members, "attributes": None}
    keys = {re.sub(r"^\w+labels$", "labels", plain(key)): key for key in members if plain(key) not in skipped}
    given = {key: members[name] for key, name in keys.items() if members[name] not in (None, "", {}, [])}
    if not (class_keys := [key for key in _CLASS_KEYS if key in keys]):
        if all(isinstance(value, dict) for value in given.values()):
            return _tags(list(given.values()), skipped)
        if all(is_class_value(_text(members[name])) for name in keys.values()):
            return [(name, class_value(_text(members[name]))) for name in keys.values()]
        raise UnknownKey(next(keys[key] for key, value in given.items() if not is_class_value(_text(value))))
    tags = _tags(given.pop(class_keys[0], []), skipped)
    for key, value in sorted(given.items(), key=lambda item: bool(DIFFICULT.fullmatch(item[0]))):
        texts = list(map(_text, value if isinstance(value, list) else [value] * len(tags)))
        if CONFIDENCE.fullmatch(key) or _TICKS.fullmatch(key) or DIFFICULT.fullmatch(key):
            tags = qualified(tags, texts, is_difficulty=bool(DIFFICULT.fullmatch(key)))
        elif not NO_QUALIFIER.fullmatch(key):
            raise UnknownKey(keys[key])
    return tags


def qualified(tags: list[Tag], texts: list[str], is_difficulty: bool) -> list[Tag]:
    """The tags with a confidence each, or with those ignored that are difficult. Raises ValueError with the reason."""
    if len(texts) != len(tags):
        raise ValueError(f"{len(tags)} classes come with {len(texts)} values")
    values = zip(tags, map(class_value, texts), strict=True)
    return [(name, (IGNORE if new > 0 else old) if is_difficulty else new) for (name, old), new in values]


def _text(value: Any) -> str:
    return "nan" if value is None else value if isinstance(value, str) else str(value)
