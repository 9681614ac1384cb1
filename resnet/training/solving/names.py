"""From class names to directions in a picture's embedding, by the text tower of an image-text model."""

import hashlib
import logging
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from resnet.config.model import ModelSpec
from resnet.errors import UserError
from resnet.evaluation.cache.keys import code_digest
from resnet.evaluation.cache.store import Places, Store
from resnet.model.structure import structure_of
from resnet.model.text import Outline, TextTower
from resnet.parts.heads.linear import CLASSIFIER
from resnet.progress import ProgressBar

log = logging.getLogger(__name__)
# A class is told apart from these as well as from the others, so that a dictionary of one class works too.
_ANYTHING = (
    *("something", "a thing", "an object", "a scene", "a place", "a person", "an animal", "a plant", "a vehicle"),
    *("a building", "a landscape", "a room", "a meal", "a tool", "a texture", "a document"),
)
_WORD = re.compile(r"[^\W\d_]{2}|[^\W\x00-\u024f]")  # In many scripts, one sign is a word.
_CAPTION = re.compile(r"(an? |the )?([\w-]+ ){0,2}(photo|photograph|picture|image) of ")
_MOST_NUMBERED = 50  # More names than this that differ only in their digits are a numbering, as `class 17` is.
_FEW = 0.05  # If at most this share of the names have no word, they are real names, as `f-16` is.
_TEXTS_FOR_UNIT_RIDGE = 130
_TEXTS_AT_A_TIME = 96
_SLOPE, _EVEN_ODDS = 25.0, 0.1  # Without labels, these turn a cosine into a logit.


def class_texts(
    source: str,
    names: Sequence[str],
    descriptions: Sequence[str] | None = None,
    most: int | None = None,
    frequency: np.ndarray | None = None,
) -> np.ndarray | None:
    """Each class's direction, as [classes, width], or None if `source` has no text tower.

    A row has length 1. It is zero for a class that has no word, or that is not among the `most` that are embedded.
    The classes' `frequency` in the labels decides which those are.
    """
    if not (outline := Outline.read(source)):
        return None
    texts = np.zeros((len(names), outline.width), np.float32)
    if prompts := _chosen_prompts(names, descriptions, most, frequency):
        embedded = _embed(source, outline, [*prompts.values(), *map(_prompt, _ANYTHING)])
        if embedded is None:
            return None
        texts[list(prompts)] = _contrasted(embedded)[: len(prompts)]
    return texts


def zero_shot_head(texts: np.ndarray, spec: ModelSpec) -> dict[str, np.ndarray]:
    """The weights of `spec`'s linear head, from the `class_texts` of its first backbone alone."""
    is_blank = ~texts.any(axis=1)
    if is_blank.any():
        example = (spec.class_names or range(len(texts)))[is_blank.argmax()]
        cure = "name the classes in words, or give the dictionary a column `description`"
        if is_blank.all():
            raise UserError(f"class names such as {example!r} say nothing of a picture; {cure}, or give labels")
        log.warning("WARNING: %d class(es), such as %r, will never be predicted; %s", is_blank.sum(), example, cure)
    kernel = np.zeros((structure_of(spec).feature_count, len(texts)), np.float32)
    kernel[: texts.shape[1]] = _SLOPE * texts.T
    bias = -_SLOPE * np.where(is_blank, 1, _EVEN_ODDS)
    return {f"{CLASSIFIER}/kernel": kernel, f"{CLASSIFIER}/bias": bias.astype(np.float32)}


def readable(name: str) -> str:
    """`Tomato___Late_blight` becomes `tomato late blight`, and `colour=red` becomes `red colour`."""
    question, _, answer = name.partition("=")
    if answer.casefold() in ("yes", "true"):
        answer = ""
    words = f"{question} {answer}" if answer[:1].isdigit() else f"{answer} {question}"
    words = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", words)
    return " ".join(re.sub(r"[-_/\\|+.:;,>]", " ", words.replace("&", " and ")).lower().split())


def prompts_of(names: Sequence[str], descriptions: Sequence[str] | None = None) -> dict[int, str]:
    """The text of each class that has words. A description takes the place of its name."""
    plain = [readable(name) for name in names]
    stems = [re.sub(r"\d", "", name) for name in plain]
    numberings = {stem for stem, count in Counter(stems).items() if count > _MOST_NUMBERED}
    has_few_codes = sum(not _WORD.search(name) for name in plain) <= _FEW * len(plain)
    prompts = {}
    for index, (name, stem) in enumerate(zip(plain, stems, strict=True)):
        if descriptions and descriptions[index]:
            # The tokenizer drops punctuation, which would join the words on both sides.
            prompts[index] = _prompt(re.sub(r"[-_/]", " ", descriptions[index]).lower())
        elif (_WORD.search(name) or (has_few_codes and re.search(r"\w", name))) and stem not in numberings:
            prompts[index] = _prompt(name)
    return prompts


def _prompt(words: str) -> str:
    return words if _CAPTION.match(words) else f"a photo of {words}."


def _chosen_prompts(
    names: Sequence[str], descriptions: Sequence[str] | None, most: int | None, frequency: np.ndarray | None
) -> dict[int, str]:
    """The rarest classes gain most from their names. Half are a sample of those that occur, to judge the gain by."""
    prompts = prompts_of(names, descriptions)
    if most is None or len(prompts) <= most:
        return prompts
    frequency = np.ones(len(names)) if frequency is None else frequency
    shuffled = np.random.default_rng(0).permutation(list(prompts))
    sample = shuffled[frequency[shuffled] > 0][: most // 2]
    rarest = shuffled[np.argsort(frequency[shuffled], kind="stable")]
    return {index: prompts[index] for index in list(dict.fromkeys([*sample.tolist(), *rarest.tolist()]))[:most]}


def _contrasted(embedded: np.ndarray) -> np.ndarray:
    """What many texts share says little of any class, so the mean goes and the main directions are damped."""
    centred = embedded.astype(np.float64) - embedded.mean(axis=0)
    ridge = max(len(centred) / _TEXTS_FOR_UNIT_RIDGE, 1) * np.eye(centred.shape[1])
    rows = np.linalg.solve(centred.T @ centred + ridge, centred.T).T
    return rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-12)


def _embed(source: str, outline: Outline, texts: Sequence[str]) -> np.ndarray | None:
    """The tower is loaded only if the cache lacks a text. What it has embedded survives a stop."""
    store = _store(outline)
    found = dict(store.read([_key(text) for text in dict.fromkeys(texts)]))
    if missing := [text for text in dict.fromkeys(texts) if _key(text) not in found]:
        if not (tower := TextTower.load(source)):
            return None
        log.info("Embedding %d texts for the class names", len(missing))
        try:
            with ProgressBar("Class names", "texts", len(missing)) as progress:
                for start in range(0, len(missing), _TEXTS_AT_A_TIME):
                    part = missing[start : start + _TEXTS_AT_A_TIME]
                    for key, row in zip(map(_key, part), tower.embed(part), strict=True):
                        found[key] = row.astype("<f4").tobytes()
                        store.add(key, found[key])
                    store.save_if_due()
                    progress.advance(len(part))
        finally:
            store.save()
    return np.stack([np.frombuffer(found[_key(text)], "<f4") for text in texts])


def _store(outline: Outline) -> Store:
    tower = hashlib.sha256(ascii((outline, code_digest())).encode()).hexdigest()[:32]
    return Store(tower, 4 * outline.width, Places())


def _key(text: str) -> bytes:
    """It has the form of a picture's key, whose first byte tells the mirror image."""
    return b"\0" + hashlib.sha256(ascii(text).encode()).digest()
