"""From the flags to the settings of one or two runs. Imports TensorFlow.

A brief timing gives the first choices, and a trial on a sample the backbone. The frozen run's features are computed
here, and their real rate revises the choices.
"""

import contextlib
import dataclasses
import functools
import logging
import math
import sys
import threading
from collections.abc import Collection, Mapping
from typing import Any

from resnet.checkpoints import folder as checkpoints
from resnet.clock import elapsed
from resnet.comm.runtime import Runtime
from resnet.comm.watchdog import Watchdog
from resnet.comm.world import World
from resnet.config.execution import InferenceSettings
from resnet.config.fit import FitRequest, for_frozen_run, wants_unfreezing
from resnet.config.model import ModelSpec
from resnet.config.resolved import DataFacts
from resnet.config.train import TrainConfig
from resnet.errors import UserError
from resnet.evaluation.cache import filling, store
from resnet.evaluation.cache.features import Features
from resnet.fitting import arithmetic, backbones, costs, earlier, measuring, rules
from resnet.fitting.choices import RECIPE_FILE, Choices
from resnet.fitting.folders import FROZEN, UNFROZEN, saved_unfrozen
from resnet.fitting.stages import DEADLINE, REVISE, FeaturePace, Stage
from resnet.fitting.survey import CANDIDATES, Extractor, Survey, record_counts
from resnet.fitting.trial import Pass, Results, from_first_at_hand, is_at_hand, try_backbones, try_precision
from resnet.model.frozen import pooled
from resnet.records import find_splits, open_splits
from resnet.records.catalog import Catalog
from resnet.splits.cataloguing import stored_catalog
from resnet.splits.runs import choose_records
from resnet.training.run import limited
from resnet.training.setup.features import AfterBatch, cache_features, speed_for
from resnet.training.setup.interrupts import InterruptibleWorld
from resnet.training.setup.resolve import facts_of, model_spec, resolve
from resnet.training.setup.start import Start, broadcast_start, find_start
from resnet.training.setup.weights import read_pretrained
from resnet.training.solving.mirrors import judge_mirrors
from resnet.training.stopping import STOP_FILE, StopRequests
from resnet.training.update import footprint

log = logging.getLogger(__name__)
_FEW_TO_VALIDATE = 50


class Planner:
    """Its public methods are collective. Rank 0 decides, and the other ranks get its choices."""

    def __init__(self, request: FitRequest, world: World, runtime: Runtime, stack: contextlib.ExitStack) -> None:
        self._request, self._world, self._runtime = request, world, runtime
        self._gpu_memory = min(each or sys.maxsize for each in world.allgather(runtime.gpu_memory))
        saved = world.on_root(lambda: _saved_choices(request))
        frozen = saved or world.together(lambda: rules.choose_network(request.given))
        self._is_open = not saved and backbones.is_open(request.given)
        # These backbones are still to be compared. The first is the one to fall back on.
        self._candidates = list(CANDIDATES) if self._is_open else []
        if not saved and "val_fraction" not in request.given and world.on_root(lambda: _has_folds(request)):
            frozen.choose("the records have folds, which may keep groups together", fold=0)
        config = world.together(lambda: TrainConfig(**frozen.settings))
        train, val = open_splits(request.given["data_dir"], config, world, config.fold, saved is not None)
        splits = (("train", train), ("val", val))
        opened = {name: stack.enter_context(contextlib.closing(each)) for name, each in splits if each}
        if not val and not saved:
            # Pictures that corrections add must not change the share, and with it the split.
            added = world.on_root(lambda: int((stored_catalog(train) or Catalog()).is_added().sum()))
            rules.choose_validation(frozen, len(train) - added or added)
        config = TrainConfig(**frozen.settings | {"model_dir": str(request.model_dir)})
        self._datasets = choose_records(config, opened, world).datasets
        train, val = self._datasets["train"], self._datasets.get("val")
        self._data = facts_of(train)
        frozen, spec = world.on_root(lambda: self._first_network(frozen))
        survey = measuring.survey(spec, train, val, request.budget, world, runtime.threads)
        self._pace = FeaturePace(frozen, request.given, survey, [], measuring.with_host_timing, self._is_trial_due)
        self._is_new, self._is_presented = saved is None, False
        self._refit: earlier.EarlierFit | None = world.on_root(self._first_extractors)
        # These precisions are still in the running, each with its share of float32's time. The first is in use.
        self._shares, self._tried = dict[str, float](), set[tuple[str, ...]]()
        if not self._refit:
            self._time_backbone(frozen, config.cpu_kernels)
        self.frozen = world.on_root(self._first_choices)

    def compute_features(self, signalled: threading.Event, watchdog: Watchdog) -> str | None:
        """Cache the features and settle the frozen run's choices. Return why it stopped early, if it did."""
        world, top, given = self._world, self._request.model_dir, self._request.given
        limit = given.get("time_limit") or math.inf
        requests = StopRequests(signalled, top / STOP_FILE if world.is_root else None, limit, 0)
        obeyed = [split for split in ("train", "val") if f"max_{split}_records" in given]

        def run_pass(settings: Mapping[str, Any], splits: Collection[str], after_batch: AfterBatch) -> Pass:
            # The features do not depend on the prototypes, whose first weights would take long to draw.
            config = TrainConfig(**{**settings, "model_dir": str(top), "prototypes": 1})
            datasets = {split: each for split, each in limited(config, self._datasets).items() if split in splits}
            train, interruptible = datasets["train"], InterruptibleWorld(world, signalled)
            find = functools.partial(find_start, config, facts_of(train), world.size, self._runtime, train.label_counts)
            start = broadcast_start(world, interruptible.together(find if world.is_root else lambda: None))
            after_batch = after_batch if world.is_root else lambda *_: None
            return Pass(start, train, *cache_features(start, datasets, world, requests, watchdog, after_batch, obeyed))

        while True:
            if (trial := world.on_root(self._trial_at_hand)).extractors:
                results = try_backbones(trial, self.frozen, self._pace.survey, run_pass, world, watchdog)
                if results.stopped_by:
                    return results.stopped_by
                self.frozen = world.on_root(functools.partial(self._after_trial, results))
            if candidate := self._untried_precision():
                self._tried.add(candidate)
                keeps_score, stopped_by = try_precision(self.frozen, run_pass, world)
                if stopped_by:
                    return stopped_by
                if not keeps_score:
                    del self._shares[candidate[0]]
                    self.frozen = world.on_root(self._with_next_precision)
                    continue
            world.on_root(self._present)
            start, _, found, stop = run_pass(self.frozen.settings, ("train", "val"), self._pace.after_batch)
            if stop not in (None, REVISE, DEADLINE):
                return stop
            if stop == DEADLINE and not all(found[split].is_complete for split in obeyed):
                return "time_limit"
            self.frozen, is_settled = world.on_root(functools.partial(self._revise, start, found, stop))
            del start, found
            if is_settled:
                return None

    def frozen_stage(self) -> Stage:
        survey = self._world.broadcast(self._pace.survey)
        return Stage(self.frozen, costs.closing_seconds(survey, record_counts(self.frozen, survey)[1]))

    def unfrozen_stage(self) -> Stage | None:
        """Call it after the frozen run, when the real rate and the time left are known."""
        return self._world.on_root(self._unfrozen_stage)

    def _first_network(self, frozen: Choices) -> tuple[Choices, ModelSpec]:
        """Without a network, a fit begins with whichever candidate has been downloaded."""
        if self._candidates:
            self._candidates = from_first_at_hand(self._candidates)
            if self._candidates[0] != frozen["pretrain_ckpt"]:
                frozen.choose("the usual weights cannot be had here", pretrain_ckpt=self._candidates[0])
        return frozen, _network(frozen, self._data)

    def _time_backbone(self, frozen: Choices, cpu_kernels: str) -> None:
        pace, world = self._pace, self._world
        precisions = measuring.quick_precisions(pace.survey.spec, cpu_kernels, world)
        is_open = world.on_root(lambda: self._is_new and arithmetic.is_open(frozen, pace.survey))
        timed = [each for each in precisions if is_open or each == frozen.settings.get("feature_precision")]
        survey, shares = measuring.with_backbone_timing(pace.survey, frozen["pretrain_ckpt"], timed, world)
        if is_open:
            self._shares = arithmetic.worth_trying(shares)
            pace.survey = arithmetic.choose(self._shares, frozen, survey)
        else:
            pace.survey = dataclasses.replace(survey, train_time_share=min(shares.values(), default=1))

    def _untried_precision(self) -> tuple[str, ...] | None:
        """Return the precision in use and the backbones, unless it is float32 or was tried on them."""
        if not self._shares:
            return None
        candidate = next(iter(self._shares)), *Extractor.of(self.frozen).sources
        return None if candidate in self._tried else candidate

    def _with_next_precision(self) -> Choices:
        """The features so far are of no more use."""
        pace, self._is_presented = self._pace, False
        pace.survey, pace.cached = arithmetic.choose(self._shares, pace.choices, pace.survey), {}
        rules.choose_extractor(pace.choices, pace.best(), pace.survey)
        return pace.choices

    def _first_extractors(self) -> earlier.EarlierFit | None:
        """List the extractors to choose from. Return the earlier fit whose features serve again, if there is one."""
        pace, frozen, survey = self._pace, self._pace.choices, self._pace.survey
        if not self._is_new:
            pace.extractors = [Extractor.of(frozen)]
            return None
        pace.extractors = rules.choose_frozen_run(frozen, pace.given, survey, self._capacity)
        allowed = {*pace.extractors, *backbones.every_extractor(self._candidates, frozen, survey)}
        refit = earlier.find(allowed, *self._size_of_job(), self._count_cached)
        if not refit or not (refit.extractor in pace.extractors or self._has_room(refit.extractor)):
            return None
        pace.extractors, self._candidates = [refit.extractor], []
        pace.cached[refit.extractor] = sum(record_counts(frozen, survey))
        pace.survey = survey.with_timing(refit.extractor, 1, 0, refit.picture_seconds)
        return refit

    def _first_choices(self) -> Choices:
        pace, frozen, given = self._pace, self._pace.choices, self._request.given
        if self._refit:
            reason = "as in an earlier fit of these pictures, whose features are cached"
            rules.choose_extractor(frozen, self._refit.extractor, pace.survey, reason)
            if self._refit.precision != "float32":
                frozen.choose(reason, feature_precision=self._refit.precision)
        elif self._is_new:
            rules.choose_extractor(frozen, pace.best(), pace.survey)
        TrainConfig(**frozen.settings)  # This refuses now what would otherwise fail after the trial.
        if self._is_new and not given.get("check_only"):  # A fit that stops during its trial begins anew.
            (self._request.model_dir / RECIPE_FILE).unlink(missing_ok=True)
        if given.get("check_only"):
            self._present()
            if (trial := self._trial()).extractors:
                log.info(
                    "The backbone may change: %d will be compared on %d pictures", len(trial.extractors), trial.pictures
                )
        return frozen

    def _present(self) -> None:
        """Show, check and save the choices with which the pass over all pictures begins."""
        if self._is_presented:
            return
        pace, top, given = self._pace, self._request.model_dir, self._request.given
        frozen, seconds, self._is_presented = pace.choices, self._request.budget - elapsed(), True
        log.info("Choices, with %.0f s of the budget left:\n%s", seconds, frozen)
        unfrozen, why_not = self._choose_unfrozen(frozen, seconds - costs.frozen_seconds(frozen, pace.survey))
        for choices in filter(None, (frozen, unfrozen)):
            TrainConfig(**choices.settings)  # This refuses now what would otherwise fail an hour later.
        if given.get("check_only"):
            reach = rules.pictures_in_time(Extractor.of(frozen), 0, frozen, given, pace.survey, seconds)
            if reach < sum(record_counts(frozen, pace.survey)):
                log.warning("WARNING: at this rate, the budget lasts for only about %d pictures", reach)
            _warn_of_few(frozen, pace.survey)
            _announce(unfrozen, why_not)
        elif not checkpoints.newest(top):
            (top / UNFROZEN / RECIPE_FILE).unlink(missing_ok=True)  # It must follow from the frozen run as that ends.
            frozen.save(top)

    def _trial(self) -> backbones.Trial:
        pace, seconds = self._pace, self._request.budget - elapsed()

        def fits(extractor: Extractor) -> bool:
            is_in_time = rules.sees_all(extractor, pace.choices, pace.given, pace.survey, seconds)
            return is_in_time and self._has_room(extractor)

        return backbones.plan_trial(self._candidates, pace.choices, pace.survey, seconds, fits)

    def _is_trial_due(self) -> bool:
        """A trial for which there seemed to be no time is made once the real rate allows it."""
        return bool(self._trial().extractors)

    def _trial_at_hand(self) -> backbones.Trial:
        """Download what the trial needs. That takes time, so it is planned again afterwards."""
        for weights in {each.weights for each in self._trial().extractors[1:]}:
            if not is_at_hand(weights):
                self._candidates.remove(weights)
        return self._trial()

    def _after_trial(self, results: Results) -> Choices:
        pace, self._candidates, self._is_presented = self._pace, [], False
        pace.survey = results.survey
        if results.scores:
            better = backbones.better_extractors(results.scores, pace.choices, pace.survey)
            pace.extractors += filter(self._has_room, better)
        rules.choose_extractor(pace.choices, pace.best(), pace.survey)
        return pace.choices

    def _size_of_job(self) -> tuple[int, float]:
        return sum(record_counts(self._pace.choices, self._pace.survey)), self._request.budget * self._world.size

    def _count_cached(self, fit: earlier.EarlierFit) -> int:
        settings = {"feature_precision": fit.precision} | self._pace.choices.settings | fit.extractor.settings
        config = TrainConfig(**settings)
        try:
            pretrained = read_pretrained(config, self._data)
        except UserError:  # Those weights are gone.
            return 0
        assert pretrained
        spec, train = model_spec(config, self._data, pretrained.spec), limited(config, self._datasets)["train"]
        speed = speed_for("train", settings, InferenceSettings(cpu_kernels=config.cpu_kernels))
        return round(
            filling.count_cached(train, spec, pretrained.weights, speed=speed) / len(train) * self._size_of_job()[0]
        )

    def _capacity(self, extractor: Extractor) -> int:
        survey = self._pace.survey
        spec = dataclasses.replace(survey.spec, image_size=extractor.size, eval_flips=extractor.flips)
        widths = [CANDIDATES[each].width for each in extractor.sources if each in CANDIDATES and self._is_open]
        return int(filling.most_records(spec, self._world) / max(sum(widths) / spec.width, 1))

    def _has_room(self, extractor: Extractor) -> bool:
        return 0.9 * self._capacity(extractor) >= self._size_of_job()[0]

    def _revise(self, start: Start, found: Mapping[str, Features], stop: str | None) -> tuple[Choices, bool]:
        """Return the choices after a pass over the pictures, and whether they are final."""
        pace, done = self._pace, {split: features.done for split, features in found.items()}
        frozen, before = pace.choices, dict(pace.choices.settings)
        pace.end_pass(sum(done.values()), is_complete=stop is None)
        best, is_settled = pace.best(), stop == DEADLINE or not (stop == REVISE or self._is_trial_due())
        if best != Extractor.of(frozen) and stop != DEADLINE:
            rules.choose_extractor(frozen, best, pace.survey)
            is_settled = False
        elif is_settled:
            if not (stop or self._refit):
                each = pace.survey.pass_seconds(Extractor.of(frozen)) * self._world.size
                earlier.remember(
                    earlier.EarlierFit(
                        Extractor.of(frozen),
                        *self._size_of_job(),
                        elapsed(),
                        each,
                        start.run.settings.feature_precision,
                    )
                )
            rules.keep_to(done if stop else {}, frozen)
            if frozen["eval_flips"] != "none" and len(found["train"].readable()):
                self._judge_flips(start, found)
            if "prototypes" in frozen.settings.keys() - frozen.given.keys():
                seconds = self._request.budget - elapsed()
                rules.choose_prototypes(frozen, pace.given, pace.survey, seconds, measuring.time_inverse)
        if changed := [name for name in before | frozen.settings if frozen.settings.get(name) != before.get(name)]:
            log.info("At the real rate, with %.0f s left:\n%s", self._request.budget - elapsed(), frozen.table(changed))
            frozen.save(self._request.model_dir)
        if is_settled:
            _warn_of_few(frozen, pace.survey)
        return frozen, is_settled

    def _judge_flips(self, start: Start, found: Mapping[str, Features]) -> None:
        """Judge by the mirror images' features."""
        spec, train, rows = start.run.spec, found["train"], found["train"].readable()
        verdict = judge_mirrors(pooled(train.maps)[rows], train.labels[rows], start.run.settings.mask_thres)
        changed = [spec.class_names[each] if spec.class_names else str(each) for each in verdict.changed]
        rules.choose_flips(self._pace.choices, changed, verdict.is_proven)

    def _unfrozen_stage(self) -> Stage | None:
        top, given, frozen, survey = self._request.model_dir, self._request.given, self.frozen, self._pace.survey
        unfrozen, why_not = saved_unfrozen(top, given), "none was planned"
        if not unfrozen and (wants_unfreezing(given) or not (top / "report.html").exists()):
            unfrozen, why_not = self._choose_unfrozen(frozen, self._request.budget - elapsed())
        _announce(unfrozen, why_not)
        if not unfrozen:
            return None
        if not (top / UNFROZEN / RECIPE_FILE).is_file() and not given.get("check_only"):
            unfrozen.save(top / UNFROZEN)
        scoring = costs.scoring_seconds(frozen, survey), costs.scoring_steps(frozen, unfrozen, survey)
        return Stage(unfrozen, costs.evaluation_start_seconds(survey), *scoring, not wants_unfreezing(given))

    def _choose_unfrozen(self, frozen: Choices, seconds: float) -> tuple[Choices | None, str]:
        network = functools.cache(lambda: _network(frozen, self._data))
        # Cached features make a fit quicker. They do not make it spend their time on steps instead.
        seconds -= self._refit.seconds if self._refit and not wants_unfreezing(self._request.given) else 0

        def fits(choices: Choices) -> bool:
            config, train = TrainConfig(**choices.settings), self._datasets["train"]
            run = resolve(config, self._data, self._world.size, self._runtime, network(), None, train.label_counts)
            return footprint.fits(run, run.batch.batch_size, self._gpu_memory)

        weights = str((self._request.model_dir / FROZEN).absolute())
        return rules.choose_unfrozen_run(frozen, self._request.given, self._pace.survey, seconds, weights, fits)


def _saved_choices(request: FitRequest) -> Choices | None:
    """A plan that got nowhere is dropped, since it may hold the very flag that was wrong."""
    top = request.model_dir
    if not checkpoints.newest(top) and not ((top / store.FOLDER).is_dir() and (top / RECIPE_FILE).is_file()):
        return None
    if not (top / RECIPE_FILE).is_file():
        raise UserError(f"{top} holds a run of `resnet train`; resume it with that command, or use another --model_dir")
    log.info("Resuming with the choices saved in %s; for new ones, use another --model_dir", top)
    folder = top / FROZEN if checkpoints.newest(top / FROZEN) else top
    return Choices.saved_in(folder, for_frozen_run(request.given))


def _has_folds(request: FitRequest) -> bool:
    return bool(find_splits(request.given["data_dir"])[0].folds)


def _network(choices: Choices, data: DataFacts) -> ModelSpec:
    config = TrainConfig(**choices.settings)
    pretrained = read_pretrained(config, data)
    return model_spec(config, data, pretrained.spec if pretrained else None)


def _announce(unfrozen: Choices | None, why_not: str) -> None:
    log.info(
        "%s", f"Then, with part of the backbone unfrozen:\n{unfrozen}" if unfrozen else f"No unfreezing: {why_not}"
    )


def _warn_of_few(frozen: Choices, found: Survey) -> None:
    train, val = record_counts(frozen, found)
    is_asked = frozen.given.keys() & {"max_train_records", "max_val_records"}
    if train + val < (total := found.train_count + found.val_count) and not is_asked:
        cure = "for all, start anew in another --model_dir with a longer --budget or more ranks"
        log.warning("WARNING: only %d of the %d pictures are used; %s", train + val, total, cure)
    if val < _FEW_TO_VALIDATE:
        log.warning("WARNING: scores on %d pictures are rough; for better ones, see --folds in docs/tutorial.md", val)
