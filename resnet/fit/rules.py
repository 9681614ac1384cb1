"""One set of rules for every data set. docs/accuracy.md has the measurements behind them."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from resnet.config.fit import STEP_FLAGS
from resnet.config.model import Size, parse_size, shape_of
from resnet.errors import UserError
from resnet.fit.choices import Choices
from resnet.fit.survey import Survey, cell_of
from resnet.images.views import MIRRORS
from resnet.model.architectures import last_stage
from resnet.parts.heads.kernel import KERNEL

WEIGHTS = {"dinov2": "hf:facebook/dinov2-small", "vit": "hf:google/vit-base-patch16-224"}
LARGER_WEIGHTS, _LARGER_COST = "hf:facebook/dinov2-base", 3.4  # times the time of the small one
_OF_FIRST_WEIGHTS = ("pretrain_ckpt", "checkpoint", "restore", "head_bias", "prototypes")
_LEAST_SIDE, _USUAL_SIDE, _MOST_SIDE = 98, 224, 448
LEAST_RECORDS, _MOST_PROTOTYPES = 32, 12_000
_PLANNED_SHARE = 0.92  # of the time that is left; the rest is for a machine that slows down
_SOLVING_SHARE, _INVERSES = 0.08, 3
_LEAST_EPOCHS, _MOST_EPOCHS, _HEAD_STEPS = 3, 10, 2000
_STARTING_SECONDS, _REPORTING_SECONDS = 8, 12
LEAST_SECONDS = 5  # for features, however short the budget
_FEW_PICTURES = 500


def keeps_frozen(given: Mapping[str, Any]) -> bool:
    return given.get("freeze_stages") == "all" or given.get("cache_features") is True


def wants_unfreezing(given: Mapping[str, Any]) -> bool:
    return not keeps_frozen(given) and not STEP_FLAGS.isdisjoint(given)


def for_frozen_run(given: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in given.items() if keeps_frozen(given) or name not in STEP_FLAGS}


def for_unfrozen_run(given: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in given.items() if name not in _OF_FIRST_WEIGHTS}


def choose_network(given: Mapping[str, Any]) -> Choices:
    """What can be settled before anything is measured."""
    choices = Choices(for_frozen_run(given))
    if not given.get("pretrain_ckpt") and given.get("architecture", "dinov2") not in WEIGHTS:
        raise UserError(
            "fit starts from pretrained weights; give that backbone's as --pretrain_ckpt, or use `resnet train`"
        )
    if given.get("restore") is False:
        raise UserError("fit starts from pretrained weights; drop --restore=false, or use `resnet train`")
    weights = WEIGHTS.get(given.get("architecture", "dinov2"))
    choices.choose("of the backbones measured, its features give the best mAP for their time", pretrain_ckpt=weights)
    choices.choose("the backbone runs once for each picture", freeze_stages="all", cache_features=True)
    if keeps_frozen(given) and given.keys() & STEP_FLAGS - {"freeze_stages", "cache_features"}:
        choices.choose("your flags ask for gradient steps", head="linear")
    else:
        choices.choose("solved in closed form, it beats trained heads and has no rate to tune", head=KERNEL)
    choices.choose("labels lie at the edges too, so the whole picture is seen", view="squash", interpolation="bicubic")
    return choices


def affords_larger(given: Mapping[str, Any], survey: Survey, seconds: float) -> bool:
    """Whether the larger backbone can see every picture at the usual size. Below that, size pays better."""
    if given.keys() & {"pretrain_ckpt", "architecture", "resnet_size", "width"} or wants_unfreezing(given):
        return False
    larger = replace(survey, seconds_per_work=_LARGER_COST * survey.seconds_per_work)
    size = given.get("eval_size") or given.get("image_size") or _USUAL_SIDE
    each = larger.pass_seconds(*shape_of(size), len(MIRRORS[given.get("eval_flips", "none")]))
    left = _PLANNED_SHARE * seconds - 2 * _STARTING_SECONDS - _REPORTING_SECONDS
    return each * (survey.train_count + survey.val_count) <= (1 - _SOLVING_SHARE) * left


def choose_frozen_run(choices: Choices, given: Mapping[str, Any], survey: Survey, seconds: float) -> None:
    """Complete `choose_network`'s choices, for a run of at most `seconds`."""
    train, val = _split(choices, survey)
    _choose_loss(choices, survey)
    is_solved = choices["head"] == KERNEL
    seconds = max(_PLANNED_SHARE * seconds - _STARTING_SECONDS - _REPORTING_SECONDS, LEAST_SECONDS)
    prototypes = min(train, _MOST_PROTOTYPES, _affordable_prototypes(survey, _SOLVING_SHARE * seconds))
    seconds -= _solving_seconds(survey.inverse_seconds, train, prototypes) if is_solved else 0.3 * seconds
    passes = 1.0
    if wants_unfreezing(given):
        passes += _LEAST_EPOCHS * _step_cost(given, survey)
        seconds -= 3 * _STARTING_SECONDS
    per_picture = max(seconds, 0) / passes / (train + val)
    size, flips = _best_view(choices, survey, per_picture)
    took = survey.pass_seconds(*shape_of(size), len(MIRRORS[flips]))
    choices.choose(
        f"the most that pays and fits: {train + val:,} pictures of about {survey.side:.0f} px, {survey.aspect:.2f} "
        f"times as wide as high, at a measured {1 / took:,.1f} a second",
        image_size=size,
        eval_flips=flips,
    )
    capacity = survey.cache_capacity(replace(survey.spec, image_size=size, eval_flips=flips))
    share = min(per_picture / took, 0.8 * capacity / (train + val))
    reason = "all, as far as the time lasts" if share >= 1 else f"only {share:.0%} fit in the time and the memory"
    train, val = (min(count, max(LEAST_RECORDS, int(share * count))) for count in (train, val))
    choices.choose(reason, max_train_records=train, max_val_records=val)
    if is_solved:
        choices.choose("as many as can be solved for in a twelfth of the time", prototypes=min(prototypes, train))
        choices.choose("the solved head needs no steps", max_iter=0)
    else:
        _choose_schedule(choices, "a head on cached features", 1e-3, _HEAD_STEPS)
        _choose_batch(choices, "a head on cached features", max(128 // survey.ranks, 2), survey.ranks)
        choices.choose("a head on cached features", head_dropout=0.2)
        choices.choose("a head on cached features", head_bias="frequency" if survey.spec.head == "linear" else "zero")


def choose_unfrozen_run(
    frozen: Choices, given: Mapping[str, Any], survey: Survey, seconds: float, weights: str
) -> tuple[Choices | None, str]:
    """The second run, which starts from the first one's `weights`, or why there is none. `seconds` is for both."""
    if keeps_frozen(given):
        return None, "your flags keep the backbone frozen"
    choices = Choices(for_unfrozen_run(given))
    kept = for_unfrozen_run(frozen.settings)
    choices.choose("as in the frozen run", **{name: kept[name] for name in kept if name not in STEP_FLAGS})
    choices.choose("the frozen run's model, head and all", pretrain_ckpt=weights)
    _choose_loss(choices, survey)
    seconds = _PLANNED_SHARE * seconds - frozen_seconds(frozen, survey)
    step = survey.pass_seconds(*shape_of(choices["image_size"])) * _step_cost(given, survey)
    count = choices["max_train_records"]
    epochs = (seconds - closing_seconds(choices, survey) - _STARTING_SECONDS) / (step * count)
    if epochs < _LEAST_EPOCHS and not wants_unfreezing(given):
        return None, f"the time left allows {max(epochs, 0):.1f} epochs, and it takes {_LEAST_EPOCHS} to pay"
    _choose_batch(choices, "small batches give more steps", 16 if survey.ranks < 4 else 8, survey.ranks)
    choices.choose("the last third of the backbone learns", freeze_stages=_frozen_stages(survey), freeze_bn=True)
    choices.choose("nearly the whole picture, so that its labels hold", rotate=False, color_jitter=False)
    steps = math.ceil(min(max(epochs, 1), _MOST_EPOCHS) * count / choices["global_batch_size"])
    _choose_schedule(
        choices, "small steps keep what the backbone knows", 2e-5 if survey.spec.transformer else 1e-4, steps
    )
    choices.choose("small steps keep what the backbone knows", layer_decay=0.8, clip_grad_norm=1.0)
    return choices, ""


def closing_seconds(choices: Choices, survey: Survey) -> float:
    """From the last feature or step to the end."""
    if not choices.settings.get("cache_features"):  # the trainer, the thresholds and the report each score val/
        return (
            3.3 * choices["max_val_records"] * _view_seconds(choices, survey) + _REPORTING_SECONDS + _STARTING_SECONDS
        )
    solving = _solving_seconds(
        survey.inverse_seconds, choices["max_train_records"], choices.settings.get("prototypes", 0)
    )
    return solving + _REPORTING_SECONDS + _STARTING_SECONDS


def frozen_seconds(choices: Choices, survey: Survey) -> float:
    pictures = choices["max_train_records"] + choices["max_val_records"]
    return pictures * _view_seconds(choices, survey) + closing_seconds(choices, survey)


def _view_seconds(choices: Choices, survey: Survey) -> float:
    size = choices.settings.get("eval_size") or choices["image_size"]
    return survey.pass_seconds(*shape_of(size), len(MIRRORS[choices["eval_flips"]]))


def _solving_seconds(inverse_seconds: float, count: int, prototypes: int) -> float:
    products = 0 if prototypes >= count else (count / 2 + _INVERSES * 4096) * prototypes**2
    return inverse_seconds * (_INVERSES * prototypes**3 + products)


def _affordable_prototypes(survey: Survey, seconds: float) -> int:
    return max(256, int((max(seconds, 0) / _INVERSES / survey.inverse_seconds) ** (1 / 3)))


def _split(choices: Choices, survey: Survey) -> tuple[int, int]:
    count = survey.train_count
    if survey.val_count and not choices.settings.get("val_fraction"):
        return count, survey.val_count
    # A score's error falls with the root of its pictures, so a large set can spare a smaller share.
    share = 0.2 if count < _FEW_PICTURES else min(0.1, 4 / math.sqrt(count))
    choices.choose("there is no validation set", val_fraction=float(f"{share:.2g}"))
    val = max(1, round(choices["val_fraction"] * count))
    return count - val, val


def _choose_loss(choices: Choices, survey: Survey) -> None:
    if survey.single_label:
        choices.choose("each picture has one class", loss="softmax", crop_min_area=0.7)
    else:
        choices.choose("a picture may have several classes", loss="bce")


def _choose_batch(choices: Choices, reason: str, per_rank: int, ranks: int) -> None:
    """With the global batch named, the run resumes on another number of ranks."""
    choices.choose(reason, batch_size=per_rank)
    choices.choose(reason, global_batch_size=choices["batch_size"] * ranks)


def _choose_schedule(choices: Choices, reason: str, lr: float, steps: int) -> None:
    choices.choose(reason, optimizer="adamw", lr=lr, weight_decay=0.01, lr_schedule="cosine")
    choices.choose("what fits in the time, corrected by the pace of the steps", max_iter=steps)
    choices.choose(
        "a short run", warmup=min(steps // 10, 200), test_interval=0, log_interval=max(1, min(steps // 20, 100))
    )


def _best_view(choices: Choices, survey: Survey, per_picture: float) -> tuple[Size, str]:
    size, flips = (
        choices.settings.get("eval_size") or choices.settings.get("image_size"),
        choices.settings.get("eval_flips"),
    )
    views = [
        (size or each, flips or mirrored) for each, mirrored in _views(survey, choices.settings.get("quarter_turns"))
    ]
    fitting = [view for view in views if survey.pass_seconds(*shape_of(view[0]), len(MIRRORS[view[1]])) <= per_picture]
    return fitting[-1] if fitting else views[0]


def _views(survey: Survey, is_square: bool | None) -> Iterator[tuple[Size, str]]:
    """From the cheapest to the best: size up to the usual one, then a mirror image, then more size."""
    cell, stretch = cell_of(survey.spec), 1 if is_square else math.sqrt(min(max(survey.aspect, 0.25), 4))

    def size(side: int) -> Size:
        width = max(1, round(side * stretch / cell))
        return parse_size(f"{width * cell}x{max(1, round(side**2 / cell**2 / width)) * cell}")

    yield from ((size(side), "none") for side in range(_LEAST_SIDE, _USUAL_SIDE + 1, 7))
    most = min(max(1.4 * survey.side, _USUAL_SIDE), _MOST_SIDE if survey.spec.architecture == "dinov2" else 288)
    yield from ((size(side), "horizontal") for side in range(_USUAL_SIDE, int(most) + 1, 7))


def _frozen_stages(survey: Survey) -> int:
    return round(last_stage(survey.spec) * 2 / 3)


def _step_cost(given: Mapping[str, Any], survey: Survey) -> float:
    """In forward passes. The backward pass costs two and a half where it reaches."""
    frozen = given.get("freeze_stages", _frozen_stages(survey))
    return 1.1 + 2.5 * (1 - frozen / max(last_stage(survey.spec), 1))
