"""Which backbones to try on a sample, at which size, and what follows from their scores."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from resnet.config.fit import wants_unfreezing
from resnet.config.model import Size, parse_size, shape_of
from resnet.fitting import costs
from resnet.fitting.choices import Choices
from resnet.fitting.survey import CANDIDATES, SIGLIP, Extractor, Survey, record_counts

LEAST_SIDE, _USUAL_SIDE, _MOST_SIDE = 98, 224, 448
_MOST_SQUARED = 1.6  # Up to this aspect ratio a square scores as well, and far better on pictures of the other shape.
_LEAST_TRIED, _MOST_TRIED, _TRYING_SHARE = 100, 1000, 0.1
_PAIR_GAIN = 0.002  # Two backbones make every later prediction slower, so a tie goes to one.
_NAMES_DECAY = 0.75  # On Corel5k's training set, the names' gain in mAP falls as this power of the pictures.
_CLEAR_LEAD, _SMALLER = 0.02, 0.6  # With such a lead in mAP, a backbone is kept down to this share of its work.


class Trial(NamedTuple):
    extractors: list[Extractor]  # The first is of the first backbone. Pairs come last, and need no pass of their own.
    pictures: int


NO_TRIAL = Trial([], 0)


def is_open(given: Mapping[str, Any]) -> bool:
    """Return whether the flags leave the backbone open. Steps that are asked for need the time of a larger one."""
    named = {"pretrain_ckpt", "second_backbone", "architecture", "resnet_size", "width"}
    return not (given.keys() & named or wants_unfreezing(given))


def ladder(backbone: Extractor, least: int, choices: Choices, survey: Survey) -> list[Extractor]:
    """List a backbone's extractors, the best last: up to the usual size, with a mirror image, and larger still."""
    settings = choices.settings
    cell = math.lcm(*map(survey.cell_of, backbone.sources))
    is_square = settings.get("quarter_turns") or 1 / _MOST_SQUARED < survey.aspect < _MOST_SQUARED
    stretch = 1 if is_square or backbone.second else math.sqrt(min(max(survey.aspect, 0.25), 4))

    def size(side: int) -> Size:
        width = max(1, round(side * stretch / cell))
        chosen = parse_size(f"{width * cell}x{max(1, round(side**2 / cell**2 / width)) * cell}")
        return choices.given.get("eval_size") or choices.given.get("image_size") or chosen

    # SigLIP matches its texts best at the size that it was trained at.
    most = {"dinov2": _MOST_SIDE, "siglip": _USUAL_SIDE}.get(survey.architecture_of(backbone.weights), 288)
    most = _USUAL_SIDE if backbone.second else int(min(max(1.4 * survey.side, _USUAL_SIDE), most))
    mirrored = "none" if choices.given.get("flip_horizontal") is False else "horizontal"
    steps = (
        backbone._replace(size=size(side), flips=choices.given.get("eval_flips") or flips)
        for flips, first, last in (("none", least, _USUAL_SIDE), (mirrored, _USUAL_SIDE, most))
        for side in range(first, last + 1, 7)
    )
    return list(dict.fromkeys(steps))


def every_extractor(candidates: Sequence[str], choices: Choices, survey: Survey) -> list[Extractor]:
    """List all that a trial of these candidates can lead to."""
    pairs = [(one, other) for one in candidates for other in (None, *candidates) if one == SIGLIP or not other]
    backbones = (Extractor(one, _USUAL_SIDE, "none", other) for one, other in pairs)
    return [each for backbone in backbones for each in ladder(backbone, LEAST_SIDE, choices, survey)]


def plan_trial(
    candidates: Sequence[str], choices: Choices, survey: Survey, seconds: float, fits: Callable[[Extractor], bool]
) -> Trial:
    """Each candidate is tried at the largest size, up to the usual one, for which it `fits` in the time and memory."""
    singles: list[Extractor] = []
    for weights in candidates:
        backbone, is_first = Extractor(weights, _USUAL_SIDE, "none"), weights == candidates[0]
        steps = ladder(backbone, LEAST_SIDE if is_first else CANDIDATES[weights].least_side, choices, survey)
        steps = steps[: steps.index(ladder(backbone, _USUAL_SIDE, choices, survey)[0]) + 1]
        is_whole = is_first or not any(side % survey.cell_of(weights) for side in shape_of(steps[0].size))
        singles += [each for each in steps if is_whole and fits(each)][-1:]
    train = record_counts(choices, survey)[0]
    while len(singles) > 1 and singles[0].weights == candidates[0]:
        # What the costliest candidate would leave of the time can go into the trial too.
        each = [survey.pass_seconds(extractor, survey.train_time_share) for extractor in singles]
        spare = seconds - costs.frozen_seconds(choices, survey, singles[each.index(max(each))])
        affordable = (max(_TRYING_SHARE * seconds, spare / 2) - costs.LOADING_SECONDS * len(singles)) / sum(each)
        if affordable >= min(_LEAST_TRIED, train):
            pairs = (
                one._replace(second=other.weights)
                for one, other in itertools.permutations(singles, 2)
                if one.weights == SIGLIP and one.size == other.size
            )
            return Trial([*singles, *filter(fits, pairs)], int(min(affordable, _MOST_TRIED, train)))
        singles.pop()
    return NO_TRIAL


def expected_score(plain: float, with_names: float, tried: int, count: int) -> float:
    """The class names help less as labels grow, so a sample overstates what they will add to all `count` pictures."""
    return plain + (with_names - plain) * (tried / count) ** _NAMES_DECAY


def better_extractors(scores: Mapping[Extractor, float], choices: Choices, survey: Survey) -> list[Extractor]:
    """List the extractors that beat all those of the first backbone, the best last."""
    first, *others = scores
    better = []
    for tried in sorted(others, key=scores.__getitem__):
        lead = scores[tried] - scores[first]
        if lead <= 0 or (tried.second and scores[tried] < _PAIR_GAIN + max(scores[each] for each in tried.parts)):
            continue
        least = survey.work(tried) * (_SMALLER if lead > _CLEAR_LEAD and not tried.second else 1)
        better += [each for each in ladder(tried, LEAST_SIDE, choices, survey) if survey.work(each) >= least]
    return better
