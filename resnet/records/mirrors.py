"""Class names that are each other's mirror image, such as turn_left and turn_right. A flip swaps their labels."""

import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence


def _opposites(pairs: str) -> dict[str, str]:
    words = [pair.split("/") for pair in pairs.split()]
    return {one: other for pair in words for one, other in (pair, pair[::-1])}


_TURNS = "clockwise/anticlockwise cw/ccw"
LEFT_RIGHT = _opposites(
    f"{_TURNS} left/right l/r lt/rt lh/rh lhs/rhs east/west ne/nw se/sw port/starboard od/os "
    "links/rechts gauche/droite izquierda/derecha esquerda/direita sinistra/destra 左/右 ←/→ ↖/↗ ↙/↘"
)
UP_DOWN = _opposites(f"{_TURNS} up/down top/bottom upper/lower north/south ne/se nw/sw 上/下 ↑/↓ ↖/↙ ↗/↘")
_ANTICLOCKWISE = re.compile(r"(counter|anti)[\W_]*clockwise")
# These are found inside a word too, as in leftarm and northeast. A western meadowlark is a species, though.
_STEMS = re.compile(r"((?<!copy)(?:left|right)|(?:east|west|north|south)(?!ern)|(?:anti)?clockwise|[左右上下])")
_CAMEL_CASE = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")


def mirror_pairs(names: Sequence[str], opposites: Mapping[str, str] = LEFT_RIGHT) -> Iterator[tuple[str, str]]:
    """One name alone, such as "right whale", is no sign: its mirror image must be a class too."""
    in_order = {_words(name): name for name in names}
    in_any_order = {tuple(sorted(words)): name for words, name in in_order.items()}
    for words, name in in_order.items():
        mirrored = tuple(opposites.get(word, word) for word in words)
        other = in_order.get(mirrored) or in_any_order.get(tuple(sorted(mirrored)), name)
        with_q = tuple("q" if word in ("l", "r") else word for word in words)
        is_alphabet = with_q != words and with_q in in_order
        if other != name and not is_alphabet:
            yield name, other


def _words(name: str) -> tuple[str, ...]:
    """Numbers are left out, since each class may have its own, as in 0_left and 1_right."""
    text = _CAMEL_CASE.sub(" ", unicodedata.normalize("NFKC", name)).casefold()
    text = _STEMS.sub(r" \1 ", _ANTICLOCKWISE.sub("anticlockwise", text))
    return tuple(re.findall(r"[^\W\d_]+|[←-↙]", text))
