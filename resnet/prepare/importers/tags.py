"""The tags in a cell, and what stands between them."""

import collections
import contextlib
import functools
import logging
import re
import shlex
from collections.abc import Callable

from resnet.config.build import NONE
from resnet.errors import UserError
from resnet.prepare.importers.facts import Question
from resnet.prepare.importers.literals import Phrase, Tag, is_structured, tags_in
from resnet.prepare.importers.values import (
    WHOLE,
    confidence,
    is_class_value,
    is_flag,
    is_number,
    plain,
)
from resnet.records.checks import joined_names, listing
from resnet.records.dictionary import clean_name

log = logging.getLogger(__name__)
_PAIR = re.compile(r"(.+?) ?([:=]) ?([-0-9.]+%?)")
_SEPARATORS = "|;,\N{FULLWIDTH SEMICOLON}\N{FULLWIDTH COMMA}\N{IDEOGRAPHIC COMMA}\n"
_PROSE = frozenset(("a", "an", "the", "of", "and", "with", "in", "on"))
CACHED_TAGS = 1 << 17


def splitter(question: Question, texts: set[str]) -> tuple[Callable[[str], list[Tag]], bool]:
    """From a cell to its tags, and whether they are written as `dog:0.8`."""
    given = question.settings.tag_separator or question.source.separator
    skipped = frozenset(map(plain, (question.settings.skip_columns or "").split(",")))
    if question.source.are_objects:  # an attribute that is read as a question is no unknown key
        skipped |= {plain(name) for name in (question.settings.tag_column or "").split(",")}
    is_literal = question.source.separator == NONE  # the name of a folder, say
    structured = {text for text in texts if not is_literal and is_structured(text) and not question.knows(text)}
    typed, has_phrases = texts - structured, not any("," in text for text in structured)
    listed: set[str] = set()
    for text in structured:
        with contextlib.suppress(ValueError):
            listed.update(tag for tag, _ in tags_in(text, skipped))
    typed |= {tag for tag in listed if has_phrases and isinstance(tag, Phrase)}
    # Label Studio writes a lone choice as plain text, and several as an object.
    given = given or (NONE if any(re.search(r'\{"choices":|[a-z]labels":', text) for text in structured) else None)
    unknown = sorted(text for text in typed if not question.knows(text))
    separator = {"space": " ", NONE: None}.get(given, given) if given else _separator(question, unknown)

    def parts(text: str) -> list[str]:
        if separator is None or question.knows(text):
            return [text]
        return text.split() if separator == " " else text.replace("\n", separator).split(separator)

    names = {name for text in typed for part in parts(text) if (name := clean_name(part)) and not question.knows(name)}
    pairs = [pair for name in names if not is_literal and (pair := _PAIR.fullmatch(name))]
    are_values = sum(is_class_value(pair[3]) for pair in pairs) >= 0.9 * len(pairs)
    has_pairs = any(pair[2] == ":" and WHOLE.fullmatch(pair[1]) for pair in pairs) and separator == " "
    has_pairs |= 2 * len(pairs) > len(names) and (are_values or all(pair[2] == ":" for pair in pairs))
    if not (question.settings.tag_separator or has_pairs):
        _check_names(names, set() if question.source.are_objects else listed - typed, separator, question)
    splits_items = question.settings.tag_separator not in (None, "space", " ")

    @functools.lru_cache(maxsize=CACHED_TAGS)
    def tag_of(part: str) -> Tag:
        name, mark, value = part.replace("=", ":").rpartition(":")
        is_pair = has_pairs and mark and not question.knows(part)
        return (clean_name(part[: len(name)]), confidence(value)) if is_pair else (clean_name(part), 1.0)

    def split(text: str) -> list[Tag]:
        if is_literal or not is_structured(text) or question.knows(text):
            return [tag for tag in map(tag_of, parts(text)) if tag[0]]
        return [
            (name, value)
            for tag, value in tags_in(text, skipped)
            for name in map(
                clean_name, parts(tag) if splits_items or (has_phrases and isinstance(tag, Phrase)) else [tag]
            )
            if name
        ]

    return split, has_pairs


def _check_names(typed: set[str], listed: set[str], separator: str | None, question: Question) -> None:
    """Stop at names that are probably several, or sentences. In a list, a space is certainly a part of the name."""
    names = [name for name in typed | listed if not (is_number(name) or question.knows(name))]
    joined = [name for name in joined_names(names) if name in typed or re.search(r"[^\w\s-]", name)]
    prose = sorted(name for name in typed if len(name.split()) > 2 and _PROSE.intersection(name.lower().split()))
    if joined or 2 * len(prose) > len(typed):
        word = {None: NONE, " ": "space", "\n": "|"}.get(separator, separator) if typed else NONE
        keep = shlex.quote(f"--tag_separator={word}")
        raise UserError(
            f"{question.source.path}: the names {listing(joined or prose)} seem to "
            f"{'join other classes' if joined else 'be sentences'}; give what stands between classes as "
            f"--tag_separator, such as space or /, or give {keep} if each is one class"
        )


def _separator(question: Question, texts: list[str]) -> str | None:
    # Names may hold commas where bars divide them, but a rare mark is a part of a name, as in the tag `;d`.
    counts = {mark: sum(text.count(mark) for text in texts) for mark in _SEPARATORS}
    if found := next((mark for mark in _SEPARATORS if 5 * counts[mark] > max(counts.values())), None):
        return found
    for mark in "/+&\t":  # rarer ones, which the dictionary must prove
        if (joined := [part for text in texts if mark in text for part in text.split(mark)]) and all(
            map(question.knows, joined)
        ):
            return mark
    spaced = [text for text in texts if len(text.split()) > 1]
    words = {word for text in spaced for word in text.split()}
    if not spaced or question.known or all(is_number(word) or is_flag(word) or _PAIR.fullmatch(word) for word in words):
        return " "
    if any(len(row) > 1 for row in question.rows):  # each tag has a cell of its own
        return None
    # "cat dog" is two tags and "traffic light" is one. Go ahead only where the heading and the words agree.
    uses = collections.Counter(word for text in texts for word in set(text.split()))
    heading, path = question.columns[0].key or "tags", question.source.path
    is_plural = heading.endswith("s") and not heading.endswith(("class", "is", "us"))
    if is_plural and 2 * sum(uses[word] > 1 for word in words) >= len(words) and not words & _PROSE:
        log.info("%s: taking %r for several tags; --tag_separator=none says otherwise", path, spaced[0])
        return " "
    if not is_plural and words.isdisjoint(texts):
        log.info("%s: taking %r for one tag; --tag_separator=space says otherwise", path, spaced[0])
        return None
    line = next((fact.line for fact in question.source.facts() if spaced[0] in fact.cells), 0)
    raise UserError(
        f"{path}{f':{line}' if line else ''}: {spaced[0][:60]!r} could be one tag or several; "
        "say which with --tag_separator=none or =space"
    )
