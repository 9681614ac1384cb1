"""Work out every setting that was left open, from the data, the starting weights, the ranks and their device."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from resnet.comm.runtime import Runtime
from resnet.config import resolved
from resnet.config.defaults import MANY_CLASSES, data_defaults, filled
from resnet.config.durations import Duration, in_steps
from resnet.config.execution import PLAIN, FastPaths
from resnet.config.inputs import InputConfig
from resnet.config.model import ModelSpec
from resnet.config.objective import LossConfig, OptimizerConfig
from resnet.config.resolved import BatchConfig, DataFacts, Run
from resnet.config.train import TrainConfig
from resnet.errors import UserError
from resnet.model.architectures import last_stage
from resnet.objective.loss import positive_weights
from resnet.objective.schedules import learning_rate
from resnet.parts.backbones import BACKBONES
from resnet.parts.heads.kernel import KERNEL, LEAST_PROTOTYPES, usual_prototypes
from resnet.parts.losses import LOSSES, MASK
from resnet.parts.optimizers import OPTIMIZERS
from resnet.parts.samplers import UNIFORM
from resnet.parts.schedules import SCHEDULES
from resnet.records import Dataset
from resnet.training.setup.input_cautions import check_flips, check_unlisted, input_cautions

_FINAL_BATCH_NORM_DECAY = 0.997
_LEAST_EVALUATION_BATCH = 16
_LONGEST_SHORT_RUN = 1000  # This counts steps.
_MOST_BATCHES_TO_MEASURE = 32
_MOST_TO_INVERT = 8192
_ONE_CPU = Runtime(threads=1)


def facts_of(data: Dataset) -> DataFacts:
    names = data.class_names or ()
    facts = DataFacts(len(data), data.class_num, names, data.single_label, data.fingerprint, data.conversion)
    return dataclasses.replace(facts, is_partly_labelled=data.schema.is_partly_labelled)


def resolve(
    asked: TrainConfig,
    data: DataFacts,
    ranks: int,
    runtime: Runtime = _ONE_CPU,
    weights: ModelSpec | None = None,
    begun: Mapping[str, Any] | None = None,
    label_counts: Callable[[float], np.ndarray] | None = None,
) -> Run:
    """`weights` describes the model that the run starts from, and `begun` has the settings of a run that resumes."""
    batch = split_batch(asked, ranks)
    if begun is None:
        check_flips(asked, data)
        check_unlisted(asked, data)
    asked = _with_defaults(asked, data, begun)
    spec = model_spec(asked, data, weights, LOSSES[str(asked.loss)].activation, resumes=begun is not None)
    fine_tunes = spec.activation == "softmax"  # The original's fine-tuning has defaults of its own.
    settings: dict[str, Any] = dataclasses.asdict(asked) | {
        "class_num": spec.class_num,
        "architecture": spec.architecture,
        "head": spec.head,
        "prototypes": spec.prototypes or None,
        "resnet_size": spec.depth,
        "width": spec.width,
        "batch_norm_epsilon": spec.batch_norm_epsilon,
        "batch_size": batch.batch_size,
        "global_batch_size": batch.global_batch_size,
        "counted_from": _counted_from(asked, begun),
        "bn_weight_decay": _given(asked.bn_weight_decay, 0.1 if fine_tunes else 0.0),
        "freeze_stages": max(
            last_stage(spec) if asked.freeze_stages == "all" or asked.cache_features else int(asked.freeze_stages),
            2 * asked.FixBlock2,
        ),
        "data_dir": asked.data_dir and str(Path(asked.data_dir).absolute()),
        "precision": "float32" if asked.cache_features else asked.precision,  # The cache is in float32.
        "log_dir": asked.log_dir or asked.model_dir,
        "data_format": asked.data_format if runtime.gpu else "NHWC",
        "xla": _given(asked.xla, runtime.gpu is not None and not asked.sync_bn) and runtime.paths.xla,
        "compression": asked.compression or (begun or {}).get("compression") or ("fp16" if runtime.gpu else "none"),
        **_rates_and_lengths(asked, data.count / batch.global_batch_size, fine_tunes),
    }
    positives: tuple[float, ...] = ()
    if asked.class_weights != "none" and label_counts:
        positives = positive_weights(asked.class_weights, label_counts(settings["counted_from"]))
    return _by_component(settings, spec, data, batch, runtime, positives)


def _with_defaults(asked: TrainConfig, data: DataFacts, begun: Mapping[str, Any] | None = None) -> TrainConfig:
    """A run that has begun keeps what it began with, whatever the defaults are by now."""
    if begun is not None:
        return dataclasses.replace(asked, **filled(vars(asked), begun))
    is_softmax = LOSSES[asked.loss].activation == "softmax" if asked.loss else data.single_label
    return dataclasses.replace(asked, **data_defaults(vars(asked), data.class_num, is_softmax))


def _counted_from(asked: TrainConfig, begun: Mapping[str, Any] | None) -> float:
    """A run whose order or class weights rest on counts goes on with the counts that it began with."""
    if begun and (begun["sampler"] != UNIFORM or begun["class_weights"] != "none"):
        return float(begun["counted_from"])
    return asked.mask_thres


def _paths(settings: Mapping[str, Any], runtime: Runtime) -> FastPaths:
    allowed = runtime.paths if runtime.gpu else PLAIN
    return FastPaths(
        xla=settings["xla"],
        cuda_graphs=allowed.cuda_graphs and settings["xla"],
        fused_attention=allowed.fused_attention and settings["xla"] and not settings["deterministic"],
        tf32=allowed.tf32 and not settings["cache_features"],
    )


def model_spec(
    asked: TrainConfig,
    data: DataFacts,
    weights: ModelSpec | None = None,
    activation: str = "sigmoid",
    resumes: bool = False,
) -> ModelSpec:
    base, shown = weights or ModelSpec(class_num=data.class_num), data_defaults(vars(asked), data.class_num, False)
    architecture = asked.architecture or base.architecture
    own = weights if weights and weights.architecture == architecture else BACKBONES[architecture]
    head = asked.head or base.head
    has_size = resumes or base.random_features
    prototypes = (
        asked.prototypes
        or (has_size and base.prototypes)
        or usual_prototypes(data.count, data.class_num, _MOST_TO_INVERT)
    )
    if not (resumes and prototypes == base.prototypes):
        prototypes = max(prototypes, LEAST_PROTOTYPES)
    return ModelSpec(
        architecture=architecture,
        head=head,
        prototypes=prototypes if head == KERNEL else 0,
        random_features=base.random_features if resumes else head == KERNEL,
        depth=asked.resnet_size or own.depth or ModelSpec.depth,
        width=asked.width or own.width or ModelSpec.width,
        transformer=base.transformer,
        batch_norm_epsilon=asked.batch_norm_epsilon or base.batch_norm_epsilon,
        class_num=data.class_num,
        class_names=data.class_names or None,
        activation=activation,
        head_dropout=asked.head_dropout,
        conversion=data.conversion,
        image_size=asked.image_size,
        eval_size=asked.eval_size,
        view=shown["view"],
        eval_crop=shown["eval_crop"],
        interpolation=asked.interpolation,
        eval_flips=asked.eval_flips,
        mean=own.mean,
        std=own.std,
    )


def split_batch(asked: TrainConfig, ranks: int) -> BatchConfig:
    total = asked.global_batch_size or asked.batch_size * ranks
    per_rank, left_over = divmod(total, ranks)
    if left_over:
        fitting = next(count for count in range(ranks, 0, -1) if total % count == 0)
        raise UserError(
            f"--global_batch_size={total} does not divide among {ranks} ranks; "
            f"start {fitting} rank(s), or use --global_batch_size={(per_rank + 1) * ranks}"
        )
    unit = 2 if asked.mixup else 1
    sizes = [size for size in range(unit, min(asked.batch_size, per_rank) + 1, unit) if per_rank % size == 0]
    if not sizes:
        raise UserError(f"--mixup mixes pairs, so each rank needs an even batch, not {min(asked.batch_size, per_rank)}")
    return BatchConfig(batch_size=sizes[-1], accumulation_steps=per_rank // sizes[-1], global_batch_size=total)


def cautions(asked: TrainConfig, run: Run, has_validation: bool) -> Iterator[str]:
    """Warn of settings that are allowed, but seldom meant."""
    schedule, batch = run.update.schedule, run.update.batch
    if schedule.warmup and (last := learning_rate(schedule, schedule.warmup - 1)) > 2 * schedule.lr:
        yield f"warm-up ends at a rate of {last:.3g}, far above --lr={schedule.lr:g}; lower the warm-up flags"
    per_rank = batch.batch_size * batch.accumulation_steps
    if 2 * batch.batch_size <= min(asked.batch_size, per_rank):
        yield (
            f"batch norm sees only {batch.batch_size} image(s) at a time, since no larger pass divides a rank's "
            f"{per_rank}; choose a rounder --global_batch_size"
        )
    if run.update.loss.loss.name == "mlimages" and run.data.class_num < MANY_CLASSES:
        yield (
            f"the mlimages loss is made for thousands of classes, and learns {run.data.class_num} badly; "
            "use `resnet fit`, which chooses settings to suit the data, or --loss=bce"
        )
    yield from input_cautions(asked, run)
    if asked.keep_top_k and not has_validation:
        yield "--keep_top_k keeps nothing, since there is no val/ to score checkpoints on"
    if asked.early_stopping and not (has_validation and run.evaluation.test_interval):
        yield "--early_stopping stops nothing without evaluations; it needs a val/ and a --test_interval above 0"
    if asked.lr_decay_step is None and 2000 <= run.limits.max_iter <= schedule.lr_schedule.settings.get(
        "lr_decay_step", 0
    ):
        yield "the rate never drops in this run; consider --lr_schedule=cosine or --lr_decay_step"


def _rates_and_lengths(asked: TrainConfig, steps_per_epoch: float, fine_tunes: bool) -> dict[str, Any]:
    """No default depends on --max_iter, so that making a run longer changes none of its earlier steps."""

    def steps(duration: Duration) -> int:
        return in_steps(duration, steps_per_epoch)

    schedule = asked.lr_schedule or ("staircase" if fine_tunes else "step")
    lr = _given(asked.lr, OPTIMIZERS[asked.optimizer].default_lr)
    return {
        "lr": lr,
        "lr_warmup": _given(asked.lr_warmup, lr / 10),
        "lr_schedule": schedule,
        "max_iter": steps(asked.max_iter),
        "lr_decay_step": steps(asked.lr_decay_step or max(steps("30epochs"), 2000)),
        "warmup": steps(_given(asked.warmup, min(steps("1epochs"), 500) if SCHEDULES[schedule].warms_up else 0)),
        "lr_warmup_decay_step": asked.lr_warmup_decay_step and steps(asked.lr_warmup_decay_step),
        "resize_length": steps(asked.resize_length),
        "early_stopping": steps(asked.early_stopping),
        "snapshot": steps(asked.snapshot),
        "test_interval": steps(_given(asked.test_interval, max(steps("1epochs"), 100))),
    }


def _by_component(
    settings: Mapping[str, Any],
    spec: ModelSpec,
    data: DataFacts,
    batch: BatchConfig,
    runtime: Runtime,
    positives: tuple[float, ...],
) -> Run:
    threads = settings["num_preprocess_threads"] or runtime.threads
    inputs = InputConfig.of(settings, settings["random_seed"], threads, is_compiled=settings["xla"])
    loss = LossConfig.pick(
        settings, loss=LOSSES.choose(settings["loss"], {**settings, MASK: None}), positive_weights=()
    )
    update = resolved.UpdateConfig.pick(
        settings,
        batch=batch,
        loss=dataclasses.replace(loss, positive_weights=positives),
        optimizer=OptimizerConfig.pick(settings, optimizer=OPTIMIZERS.choose(settings["optimizer"], settings)),
        schedule=_schedule(settings),
        execution=resolved.ExecutionConfig.pick(settings, paths=_paths(settings, runtime)),
        augmentations=inputs.batched,
        recompute_bn=_batches_to_measure(settings),
        batch_norm_decay=_given(settings["batch_norm_decay"], _FINAL_BATCH_NORM_DECAY),
        batch_norm_decay_warms_up=settings["batch_norm_decay"] is None,
    )
    first, last = map(int, (settings["profile_steps"] or "1,0").split(","))
    trackers = tuple(filter(None, settings["trackers"].split(",")))
    return Run(
        spec=spec,
        data=data,
        inputs=inputs,
        update=update,
        checkpoints=resolved.CheckpointConfig.pick(settings),
        evaluation=resolved.EvaluationConfig.pick(
            settings,
            loss=loss,
            batch_size=max(batch.batch_size, _LEAST_EVALUATION_BATCH),
            num_preprocess_threads=threads,
        ),
        logs=resolved.LogConfig.pick(settings, trackers=trackers, profile_steps=range(first, last + 1)),
        limits=resolved.Limits.pick(settings, time_limit=settings["time_limit"] or math.inf),
        settings=settings,
    )


def _batches_to_measure(settings: Mapping[str, Any]) -> int:
    if settings["freeze_bn"] or settings["cache_features"]:
        return 0
    # A forward pass costs about a third of a step, so this adds under a tenth to the run.
    steps = settings["max_iter"] if 0 < settings["max_iter"] <= _LONGEST_SHORT_RUN else 0
    return int(_given(settings["recompute_bn"], min(math.ceil(steps / 4), _MOST_BATCHES_TO_MEASURE)))


def _schedule(settings: Mapping[str, Any]) -> resolved.ScheduleConfig:
    scale = settings["global_batch_size"] / settings["lr_base_batch"] if settings["lr_base_batch"] else 1
    schedule = resolved.ScheduleConfig.pick(
        settings,
        lr_schedule=SCHEDULES.choose(settings["lr_schedule"], settings),
        lr=settings["lr"] * scale,
        lr_warmup=settings["lr_warmup"] * scale,
        lr_warmup_decay_step=settings["lr_warmup_decay_step"] or 0,
        lr_warmup_decay_factor=settings["lr_warmup_decay_factor"] or 0,
    )
    if schedule.warmup and schedule.lr_warmup_decay_factor and not schedule.lr_warmup_decay_step:
        raise UserError("--lr_warmup_decay_factor is the factor of each stair; give --lr_warmup_decay_step too")
    if schedule.warmup and schedule.lr_warmup_decay_step and schedule.lr and not schedule.lr_warmup:
        raise UserError("stairs cannot rise from --lr_warmup=0; start higher, or drop --lr_warmup_decay_step")
    return schedule


def _given(value: Any, default: Any) -> Any:
    return default if value is None else value
