"""From the flags to the settings of one or two runs: chosen anew, or as they were saved. Imports TensorFlow."""

import contextlib
import dataclasses
import logging
from dataclasses import dataclass
from pathlib import Path

from resnet.checkpoints import folder as checkpoints
from resnet.comm.world import World
from resnet.config.fit import FitRequest
from resnet.config.model import ModelSpec
from resnet.config.resolved import DataFacts
from resnet.config.train import TrainConfig
from resnet.errors import UserError
from resnet.evaluation.cache import store
from resnet.fit import rules
from resnet.fit.choices import RECIPE_FILE, Choices
from resnet.fit.folders import FROZEN, UNFROZEN
from resnet.fit.measuring import survey
from resnet.fit.stages import elapsed
from resnet.fit.survey import Survey
from resnet.records import find_splits, folds, open_splits
from resnet.training.setup.resolve import facts_of, model_spec
from resnet.training.setup.weights import read_pretrained

log = logging.getLogger(__name__)
_FEW_TO_VALIDATE = 50


@dataclass(frozen=True)
class Stage:
    choices: Choices
    closing_seconds: float


@dataclass(frozen=True)
class Plan:
    frozen: Stage
    unfrozen: Stage | None


def make_plan(request: FitRequest, world: World, threads: int) -> Plan:
    """Collective."""
    saved = world.on_root(lambda: _saved_choices(request))
    frozen = saved or world.together(lambda: rules.choose_network(request.given))
    if not saved and "val_fraction" not in request.given and world.on_root(lambda: _has_folds(request)):
        frozen.choose("the records have folds, which may keep groups together", fold=0)
    config = world.together(lambda: TrainConfig(**frozen.settings))
    with contextlib.ExitStack() as stack:
        train, val = open_splits(request.given["data_dir"], config, world, config.fold)
        for dataset in filter(None, (train, val)):
            stack.callback(dataset.close)
        found = survey(world.on_root(lambda: _network(config, facts_of(train))), train, val, world, threads)
        if not saved and (larger := world.on_root(lambda: _larger_network(request, config, facts_of(train), found))):
            frozen.choose("there is time for the larger backbone at the full size", pretrain_ckpt=rules.LARGER_WEIGHTS)
            found = survey(larger, train, val, world, threads)
    return world.on_root(lambda: _complete(request, frozen, found, is_new=saved is None))


def _saved_choices(request: FitRequest) -> Choices | None:
    """A plan that got nowhere is dropped, since it may hold the very flag that was wrong."""
    top = request.model_dir
    if not checkpoints.newest(top) and not (top / store.FOLDER).is_dir():
        return None
    if not (top / RECIPE_FILE).is_file():
        raise UserError(f"{top} holds a run of `resnet train`; resume it with that command, or use another --model_dir")
    log.info("Resuming with the choices saved in %s; for new ones, use another --model_dir", top)
    folder = top / FROZEN if checkpoints.newest(top / FROZEN) else top
    return Choices.saved_in(folder, rules.for_frozen_run(request.given))


def _has_folds(request: FitRequest) -> bool:
    return bool(folds.numbers_in(find_splits(request.given["data_dir"])[0]))


def _network(config: TrainConfig, data: DataFacts) -> ModelSpec:
    pretrained = read_pretrained(config, data)
    return model_spec(config, data, pretrained.spec if pretrained else None)


def _larger_network(request: FitRequest, config: TrainConfig, data: DataFacts, found: Survey) -> ModelSpec | None:
    if not rules.affords_larger(request.given, found, request.budget - elapsed()):
        return None
    try:
        spec = _network(dataclasses.replace(config, pretrain_ckpt=rules.LARGER_WEIGHTS), data)
    except UserError as error:
        log.warning("Keeping to the small backbone: %s", error)
        return None
    return spec if rules.affords_larger(request.given, found, request.budget - elapsed()) else None  # after a download


def _complete(request: FitRequest, frozen: Choices, found: Survey, is_new: bool) -> Plan:
    top, given, seconds = request.model_dir, request.given, request.budget - elapsed()
    if is_new:
        rules.choose_frozen_run(frozen, given, found, seconds)
    unfrozen, why_not = None, "none was planned"
    if not is_new and (top / UNFROZEN / RECIPE_FILE).is_file():
        unfrozen = Choices.saved_in(top / UNFROZEN, rules.for_unfrozen_run(given))
    elif is_new or rules.wants_unfreezing(given):
        unfrozen, why_not = rules.choose_unfrozen_run(frozen, given, found, seconds, str((top / FROZEN).absolute()))
    log.info("Choices, with %.0f s of the budget left:\n%s", seconds, frozen)
    log.info(
        "%s", f"Then, with part of the backbone unfrozen:\n{unfrozen}" if unfrozen else f"No unfreezing: {why_not}"
    )
    _warn_of_few(frozen, found)
    for choices in filter(None, (frozen, unfrozen)):
        TrainConfig(**choices.settings)  # refuses now what would otherwise fail an hour later
    if not given.get("check_only"):
        _save(top, frozen if is_new else None, unfrozen)
    return Plan(
        Stage(frozen, rules.closing_seconds(frozen, found)),
        Stage(unfrozen, rules.closing_seconds(unfrozen, found)) if unfrozen else None,
    )


def _save(top: Path, frozen: Choices | None, unfrozen: Choices | None) -> None:
    if frozen:
        for folder in (top, top / UNFROZEN):
            (folder / RECIPE_FILE).unlink(missing_ok=True)
        frozen.save(top)
    if unfrozen and not (top / UNFROZEN / RECIPE_FILE).is_file():
        unfrozen.save(top / UNFROZEN)


def _warn_of_few(frozen: Choices, found: Survey) -> None:
    train, val = frozen["max_train_records"], frozen["max_val_records"]
    if train + val < (total := found.train_count + found.val_count) and "max_train_records" not in frozen.given:
        cure = "for all, start anew in another --model_dir with a longer --budget or more ranks"
        log.warning("WARNING: only %d of the %d pictures are used; %s", train + val, total, cure)
    if val < _FEW_TO_VALIDATE:
        log.warning("WARNING: scores on %d pictures are rough; for better ones, see --folds in docs/tutorial.md", val)
