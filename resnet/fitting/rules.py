"""One set of rules for every data set. docs/accuracy.md has the measurements behind them."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from resnet.config.fit import STEP_FLAGS, for_frozen_run, for_unfrozen_run, keeps_frozen, wants_unfreezing
from resnet.errors import UserError
from resnet.fitting import backbones, costs
from resnet.fitting.choices import Choices
from resnet.fitting.survey import SIGLIP, SMALL, Extractor, Survey, record_counts, step_precision
from resnet.parts.heads.kernel import KERNEL

log = logging.getLogger(__name__)
WEIGHTS = {"dinov2": SMALL, "siglip": SIGLIP, "vit": "hf:google/vit-base-patch16-224"}
_LEAST_RECORDS = 32
_PLANNED_SHARE = 0.92  # Only this share of the time left is planned, since a machine may slow down.
_CLEARLY = 1.25  # A smaller gain in size or in pictures is not worth starting again for.
_LEAST_EPOCHS, _MOST_EPOCHS = 3, 10
_MOST_GPU_BATCH, _LEAST_STEPS_PER_EPOCH = 128, 16
_FEW_PICTURES = 500
_LEAST_TO_UNFREEZE_NAMES = 1000


def choose_network(given: Mapping[str, Any]) -> Choices:
    """Choose what can be settled before anything is measured."""
    choices = Choices(for_frozen_run(given))
    if not given.get("pretrain_ckpt") and given.get("architecture", "dinov2") not in WEIGHTS:
        raise UserError(
            "fit starts from pretrained weights; give that backbone's as --pretrain_ckpt, or use `resnet train`"
        )
    if given.get("restore") is False:
        raise UserError("fit starts from pretrained weights; drop --restore=false, or use `resnet train`")
    weights = WEIGHTS.get(given.get("architecture", "dinov2"))
    choices.choose("its features give the best mAP for their time", pretrain_ckpt=weights)
    choices.choose("the backbone runs once for each picture", freeze_stages="all", cache_features=True)
    if keeps_frozen(given) and given.keys() & STEP_FLAGS - {"freeze_stages", "cache_features"}:
        choices.choose("your flags ask for gradient steps", head="linear")
    else:
        choices.choose("solved in closed form, it beats trained heads and has no rate to tune", head=KERNEL)
    choices.choose("labels lie at the edges too, so the whole picture is seen", view="squash", interpolation="bicubic")
    choices.choose("not unless mirrored pictures are seen to keep their labels", flip_horizontal=False)
    return choices


def choose_validation(choices: Choices, count: int) -> None:
    """A score's error falls with the root of its pictures, so a large set can spare a smaller share.

    The share falls in few steps, so that adding pictures seldom changes it.
    """
    share = 0.2 if count < _FEW_PICTURES else 0.1 / 2 ** max(0, math.ceil(math.log(count / 5000, 4)))
    choices.choose("there is no validation set", val_fraction=share)


def choose_frozen_run(
    choices: Choices, given: Mapping[str, Any], survey: Survey, capacity: Callable[[Extractor], int]
) -> list[Extractor]:
    """Add the choices that rest on no timing. Returns the first backbone's extractors, the best last.

    `capacity` is how many pictures' features fit in memory.
    """
    train, val = record_counts(choices, survey)
    _choose_loss(choices, survey)
    if survey.view != "squash":
        choices.choose("the whole picture; one of the other shape is also seen on either side", view=survey.view)
    backbone = Extractor(choices["pretrain_ckpt"], backbones.LEAST_SIDE, "none", given.get("second_backbone"))
    extractors = backbones.ladder(backbone, backbones.LEAST_SIDE, choices, survey)
    share = 0.8 * capacity(extractors[0]) / (train + val)
    reason = "all, as far as the time lasts" if share >= 1 else f"only {share:.0%} fit in the memory"
    train, val = (min(count, max(_LEAST_RECORDS, int(share * count))) for count in (train, val))
    choices.choose(reason, max_train_records=train, max_val_records=val)
    if choices["head"] == KERNEL:
        choices.choose("as many as there is time to solve for", prototypes=costs.wanted_prototypes(train, survey))
        choices.choose("the solved head needs no steps", max_iter=0)
    else:
        _choose_schedule(choices, "a head on cached features", 1e-3, costs.HEAD_STEPS)
        _choose_batch(choices, "a head on cached features", max(128 // survey.ranks, 2), survey.ranks)
        choices.choose("a head on cached features", head_dropout=0.2)
        choices.choose("a head on cached features", head_bias="frequency" if survey.spec.head == "linear" else "zero")
    return extractors[:1] + [each for each in extractors[1:] if 0.9 * capacity(each) >= train + val]


def best_extractor(
    extractors: list[Extractor],
    cached: Mapping[Extractor, int],
    choices: Choices,
    given: Mapping[str, Any],
    survey: Survey,
    seconds: float,
) -> Extractor:
    """Return the best that sees every picture in `seconds`, or else the one that sees most.

    `cached` counts the features so far. If there are any, the extractor in `choices` stays unless it is clearly worse.
    """
    count, current = sum(record_counts(choices, survey)), Extractor.of(choices) if cached else None

    def reach_of(extractor: Extractor) -> float:
        left = seconds if extractor == current else _planned_seconds(seconds, survey, has_begun=extractor in cached)
        return pictures_in_time(extractor, cached.get(extractor, 0), choices, given, survey, left)

    reach = {each: reach_of(each) for each in extractors}
    fitting = [each for each in extractors if reach[each] >= count]
    best = fitting[-1] if fitting else max(extractors, key=reach.__getitem__)
    if not current:
        return best
    if not fitting:
        is_better = reach[best] > _CLEARLY * reach[current]
    elif extractors.index(best) > extractors.index(current):
        is_better = best.sources != current.sources or survey.work(best) >= _CLEARLY * survey.work(current)
    else:  # Late in a pass, the last few pictures are worth less than the size that the others would lose.
        is_better = count - reach[current] > 0.1 * cached[current]
    return best if is_better else current


def sees_all(extractor: Extractor, choices: Choices, given: Mapping[str, Any], survey: Survey, seconds: float) -> bool:
    reach = pictures_in_time(extractor, 0, choices, given, survey, _planned_seconds(seconds, survey))
    return reach >= sum(record_counts(choices, survey))


def _planned_seconds(seconds: float, survey: Survey, has_begun: bool = False) -> float:
    """Return what a plan may count on for an extractor that is not the one at work."""
    starting = costs.STARTING_SECONDS + survey.has_gpu * costs.PASS_COMPILING_SECONDS
    return _PLANNED_SHARE * seconds - (0 if has_begun else starting)


def pictures_in_time(
    extractor: Extractor, cached: int, choices: Choices, given: Mapping[str, Any], survey: Survey, seconds: float
) -> float:
    """Count the pictures that can have features, the `cached` too, if all that follows must end in `seconds`."""
    (train, val), each = record_counts(choices, survey), survey.feature_seconds(extractor)
    seconds += cached * each - costs.naming_seconds(extractor, survey) - costs.closing_seconds(survey, 0)
    each += (costs.closing_seconds(survey, val) - costs.closing_seconds(survey, 0)) / (train + val)
    if wants_unfreezing(given):
        each += _LEAST_EPOCHS * costs.step_seconds(extractor, given, survey)
        seconds -= costs.unfreezing_seconds(survey) + costs.closing_seconds(survey, 0)
    return max((seconds - costs.head_seconds(choices, survey, max(seconds, 0) / each)) / each, cached)


def choose_extractor(choices: Choices, extractor: Extractor, survey: Survey, reason: str | None = None) -> None:
    if extractor.sources != (choices["pretrain_ckpt"], *filter(None, [choices.settings.get("second_backbone")])):
        choices.choose(reason or "of those tried, the best that there is time for", pretrain_ckpt=extractor.weights)
        choices.drop("second_backbone")
        if extractor.second:
            choices.choose(reason or "the two together did better than either", second_backbone=extractor.second)
    choices.drop("name_prior", "max_names")
    if choices["head"] == KERNEL and (names := costs.affordable_names(extractor.weights, survey)):
        choices.choose("the class names count as far as leave-one-out scores say that they help", name_prior=True)
        if names < survey.names:
            choices.choose("as many names as there is time to read, the rarest first", max_names=names)
    rate = 1 / survey.feature_seconds(extractor)
    reason = reason or (
        f"the most that pays and fits: {sum(record_counts(choices, survey)):,} pictures of about {survey.side:.0f} px, "
        f"{survey.aspect:.2f} times as wide as high, at a measured {rate:,.1f} a second"
    )
    choices.choose(reason, image_size=extractor.size, eval_flips=extractor.flips)


def choose_flips(choices: Choices, changed: Sequence[str], is_proven: bool) -> None:
    """`changed` names the classes that a mirrored picture may not keep.

    A class that the frozen run cannot recognise loses nothing by averaged flips. But steps might learn to tell it from
    its mirror image, so they flip only if all classes are proven.
    """
    if changed:
        names = ", ".join(map(repr, changed[:3])) + (f" and {len(changed) - 3} more" if changed[3:] else "")
        choices.choose(f"mirrored pictures were not seen to keep {names}", eval_flips="none")
        if choices["eval_flips"] != "none":
            log.warning("WARNING: mirrored pictures were not seen to keep %s; consider dropping --eval_flips", names)
    elif is_proven:
        choices.choose("every class is recognised in mirrored pictures too", flip_horizontal=True)


def keep_to(cached: Mapping[str, int], choices: Choices) -> None:
    """Leave out the pictures that have no features."""
    for split, count in cached.items():
        if max(count, _LEAST_RECORDS) < choices[flag := f"max_{split}_records"]:
            choices.choose("all that there was time for", **{flag: max(count, _LEAST_RECORDS)})


def choose_prototypes(
    choices: Choices, given: Mapping[str, Any], survey: Survey, seconds: float, time_inverse: Callable[[int], float]
) -> None:
    """Call this once the features are there. `time_inverse(side)` gives an inversion's seconds, over the side cubed.

    One good timing is enough to keep all prototypes. To drop any, a tenth of the time must have gone into timings.
    """
    count, val = record_counts(choices, survey)
    most, classes = costs.wanted_prototypes(count, survey), survey.spec.class_num
    seconds -= costs.closing_seconds(survey, val) + costs.calibrating_seconds(survey, count)
    seconds = max(min(seconds, costs.SOLVING_SHARE * survey.budget) if wants_unfreezing(given) else seconds, 1)
    rate, side, spent = survey.inverse_seconds, 500, 0.0
    while (
        prototypes := costs.solvable_prototypes(most, count, classes, rate, seconds - spent)
    ) < most and spent < seconds / 10:
        took = time_inverse(side) * side**3
        rate, spent = min(rate, took / side**3) if spent else took / side**3, spent + took
        side *= 2 if 8 * took < seconds / 10 - spent else 1  # Large matrices use the cores better.
    if prototypes != choices["prototypes"]:
        choices.choose("as many as there was time to solve for", prototypes=prototypes)


def choose_unfrozen_run(
    frozen: Choices,
    given: Mapping[str, Any],
    survey: Survey,
    seconds: float,
    weights: str,
    fits: Callable[[Choices], bool],
) -> tuple[Choices | None, str]:
    """Plan a second run of at most `seconds` from the first one's `weights`, or say why there is none.

    `fits` tells whether a step fits in the GPU's memory.
    """
    if keeps_frozen(given):
        return None, "your flags keep the backbone frozen"
    is_few = record_counts(frozen, survey)[0] < _LEAST_TO_UNFREEZE_NAMES
    if frozen.settings.get("name_prior") and is_few and not wants_unfreezing(given):
        return None, "steps on so few labels would pull the backbone away from the class names"
    choices = Choices(for_unfrozen_run(given))
    kept = for_unfrozen_run(frozen.settings)
    choices.choose("as in the frozen run", **{name: kept[name] for name in kept if name not in STEP_FLAGS})
    choices.choose("the frozen run's model, head and all", pretrain_ckpt=weights)
    _choose_loss(choices, survey)
    count = record_counts(frozen, survey)[0]
    step = costs.step_seconds(Extractor.of(frozen)._replace(size=choices["image_size"]), given, survey)
    seconds = _PLANNED_SHARE * seconds - costs.unfreezing_seconds(survey)
    epochs = (seconds - costs.scoring_seconds(frozen, survey)) / (step * count)
    if epochs < _LEAST_EPOCHS and not wants_unfreezing(given):
        return None, f"the time left allows {max(epochs, 0):.1f} epochs, and it takes {_LEAST_EPOCHS} to pay"
    if (precision := step_precision(given, survey.gpu_architecture)) != "float32":
        choices.choose("the card's tensor cores take it", precision=precision)
    choices.choose("the last third of the backbone learns", freeze_stages=costs.frozen_stages(survey), freeze_bn=True)
    reason, crops = "a crop, a zoom, a turn or a tint can change a label", "crop_min_area" in given
    choices.choose(reason, random_crop=crops, zoom_out=False, rotate=False, color_jitter=False)
    if frozen.settings.get("flip_horizontal"):
        choices.choose("every class is recognised in mirrored pictures too", flip_horizontal=True)
    else:
        choices.choose("mirrored pictures were not seen to keep every label", flip_horizontal=False, eval_flips="none")
    reason, usual = "small steps keep what the backbone knows", 16 if survey.ranks < 4 else 8
    choices.choose(reason, layer_decay=0.8, clip_grad_norm=1.0)
    for batch, why in _batches(usual, count, survey):
        _choose_batch(choices, why, batch, survey.ranks)
        # Adam's rate should follow the root of the batch.
        growth = max(choices["global_batch_size"] / survey.ranks / usual, 1) if survey.has_gpu else 1
        lr = float(f"{(2e-5 if survey.spec.transformer else 1e-4) * math.sqrt(growth):.2g}")
        steps = math.ceil(min(max(epochs, 1), _MOST_EPOCHS) * count / choices["global_batch_size"])
        _choose_schedule(choices, reason, lr, steps)
        if not survey.has_gpu or fits(choices):
            return choices, ""
    return (choices, "") if wants_unfreezing(given) else (None, "a step does not fit in the GPU's memory")


def warmup_for(steps: int) -> int:
    return min(steps // 10, 200)


def _choose_loss(choices: Choices, survey: Survey) -> None:
    if survey.single_label:
        choices.choose("each picture has one class", loss="softmax")
    else:
        choices.choose("a picture may have several classes", loss="bce")


def _choose_batch(choices: Choices, reason: str, per_rank: int, ranks: int) -> None:
    """With the global batch named, the run resumes on another number of ranks."""
    choices.choose(reason, batch_size=per_rank)
    choices.choose(reason, global_batch_size=choices["batch_size"] * ranks)


def _choose_schedule(choices: Choices, reason: str, lr: float, steps: int) -> None:
    choices.choose(reason, optimizer="adamw", lr=lr, weight_decay=0.01, lr_schedule="cosine")
    choices.choose("what fits in the time, corrected by the pace of the steps", max_iter=steps)
    choices.choose("a short run", warmup=warmup_for(steps), test_interval=0, log_interval=max(1, min(steps // 20, 100)))


def _batches(usual: int, count: int, survey: Survey) -> Iterator[tuple[int, str]]:
    """Yield batch sizes for one rank, in the order in which to try them."""
    if not survey.has_gpu:
        yield usual, "small batches give more steps"
    batch = _MOST_GPU_BATCH
    while survey.has_gpu and batch > 1:
        if batch <= usual or batch * survey.ranks * _LEAST_STEPS_PER_EPOCH <= count:
            yield batch, "the largest that fits the card and leaves enough steps"
        batch //= 2
