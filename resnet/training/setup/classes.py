"""Carry a trained head over to other classes, by their names."""

import collections
import dataclasses
from collections.abc import Callable, Sequence

from resnet.config.model import ModelSpec
from resnet.model.structure import structure_of


def match_classes(theirs: Sequence[str], ours: Sequence[str]) -> dict[int, int]:
    """Our index to theirs. A name matches exactly, or else apart from case and spacing; never if it stands twice."""
    matches: dict[int, int] = {}
    for form in (str, lambda name: " ".join(name.replace("_", " ").casefold().split())):
        old = _unique(dict(enumerate(theirs)), form, set(matches.values()))
        new = _unique(dict(enumerate(ours)), form, set(matches))
        matches |= {index: old[name] for name, index in new.items() if name in old}
    return matches


def _unique(names: dict[int, str], form: Callable[[str], str], taken: set[int]) -> dict[str, int]:
    forms = {index: form(name) for index, name in names.items() if index not in taken}
    counts = collections.Counter(forms.values())
    return {name: index for index, name in forms.items() if counts[name] == 1}


def class_variables(spec: ModelSpec) -> list[str]:
    """Those with a last axis of one entry for each class. Empty if the head depends on the classes in another way."""
    structure, larger = structure_of(spec), structure_of(dataclasses.replace(spec, class_num=spec.class_num + 1))
    changed = [name for name, shape in structure.shapes.items() if larger.shapes.get(name) != shape]
    own = {f"{structure.classifier}/kernel", f"{structure.classifier}/bias"}
    return changed if set(changed) == own and larger.shapes.keys() == structure.shapes.keys() else []
