"""Work out every setting that was left open, from the data, the starting weights, the ranks and their device."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, cast

import numpy as np

from resnet.comm.runtime import Runtime
from resnet.config.declare import or_default
from resnet.config.durations import Duration, in_steps
from resnet.config.execution import PLAIN
from resnet.config.inputs import MANY_CLASSES, InputConfig, InputDefaults, Stages, data_defaults, filled
from resnet.config.model import ModelSpec, parse_size, shape_of
from resnet.config.resolved import BatchConfig, DataFacts, ResolvedSettings, Run
from resnet.config.train import TrainConfig
from resnet.errors import UserError
from resnet.model.architectures import check_both_see_all, last_stage
from resnet.parts.backbones import BACKBONES
from resnet.parts.heads.kernel import KERNEL, LEAST_PROTOTYPES, usual_prototypes
from resnet.parts.losses import LOSSES, MASK
from resnet.parts.optimizers import OPTIMIZERS
from resnet.parts.resize_schedules import RESIZE_SCHEDULES
from resnet.parts.samplers import UNIFORM
from resnet.parts.schedules import SCHEDULES
from resnet.parts.tables import table_from
from resnet.records import Dataset
from resnet.records.questions import find_questions, questions_of
from resnet.training.loss import positive_weights
from resnet.training.schedules import check_warmup, learning_rate, scaled
from resnet.training.setup.input_cautions import check_flips, check_unlisted, input_cautions

_LONGEST_SHORT_RUN = 1000  # This counts steps.
_MOST_BATCHES_TO_MEASURE = 32
_MOST_TO_INVERT = 8192
_ONE_CPU = Runtime(threads=1)


def facts_of(data: Dataset) -> DataFacts:
    names = data.class_names or ()
    facts = DataFacts(len(data), data.class_num, names, data.single_label, data.fingerprint, data.conversion)
    return dataclasses.replace(facts, is_partly_labelled=data.schema.is_partly_labelled, questions=find_questions(data))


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
    for flag in ("image_size", "eval_size"):
        check_both_see_all(spec, getattr(spec, flag), flag)
    settings = _resolve_settings(asked, spec, batch, data.count / batch.global_batch_size, runtime, begun)
    by_name, threads = vars(settings), settings.num_preprocess_threads or runtime.threads
    positives: tuple[float, ...] = ()
    if settings.class_weights != "none" and label_counts:
        positives = positive_weights(settings.class_weights, label_counts(settings.counted_from))
    check_warmup(settings)
    growth, paths = _growth(settings), runtime.paths if runtime.gpu else PLAIN
    return Run(
        settings=settings,
        data=data,
        spec=spec,
        inputs=InputConfig.of(settings, settings.random_seed, threads, settings.xla, growth, settings.counted_from),
        batch=batch,
        paths=dataclasses.replace(
            paths.usable(settings.xla, settings.deterministic), tf32=paths.tf32 and not settings.cache_features
        ),
        loss=LOSSES.choose(settings.loss, {**by_name, MASK: None}),
        optimizer=OPTIMIZERS.choose(settings.optimizer, by_name),
        schedule=SCHEDULES.choose(settings.lr_schedule, by_name),
        positive_weights=positives,
        recompute_bn=_batches_to_measure(settings),
    )


def _with_defaults(asked: TrainConfig, data: DataFacts, begun: Mapping[str, Any] | None) -> TrainConfig:
    """A run that has begun keeps what it began with, whatever the defaults are by now."""
    if begun is not None:
        return dataclasses.replace(asked, loss=asked.loss or begun["loss"], **filled(asked, cast(InputDefaults, begun)))
    loss = asked.loss or ("softmax" if data.single_label else "bce" if data.class_num < MANY_CLASSES else "mlimages")
    is_softmax = LOSSES[loss].activation == "softmax"
    return dataclasses.replace(asked, loss=loss, **data_defaults(asked, data.class_num, is_softmax))


def _resolve_settings(
    asked: TrainConfig,
    spec: ModelSpec,
    batch: BatchConfig,
    steps_per_epoch: float,
    runtime: Runtime,
    begun: Mapping[str, Any] | None,
) -> ResolvedSettings:
    """No default depends on --max_iter, so that making a run longer changes none of its earlier steps."""

    def steps(duration: Duration) -> int:
        return in_steps(duration, steps_per_epoch)

    fine_tunes = spec.activation == "softmax"  # The original's fine-tuning has defaults of its own.
    schedule = asked.lr_schedule or ("staircase" if fine_tunes else "step")
    lr = or_default(asked.lr, OPTIMIZERS[asked.optimizer].default_lr)
    usual_warmup = min(steps("1epochs"), 500) if SCHEDULES[schedule].warms_up else 0
    frozen = last_stage(spec) if asked.freeze_stages == "all" or asked.cache_features else int(asked.freeze_stages)
    return dataclasses.replace(
        ResolvedSettings(**vars(asked), counted_from=_counted_from(asked, begun)),
        class_num=spec.class_num,
        architecture=spec.architecture,
        head=spec.head,
        prototypes=spec.prototypes or None,
        resnet_size=spec.depth,
        width=spec.width,
        batch_norm_epsilon=spec.batch_norm_epsilon,
        freeze_stages=max(frozen, 2 * asked.FixBlock2),
        batch_size=batch.batch_size,
        global_batch_size=batch.global_batch_size,
        bn_weight_decay=or_default(asked.bn_weight_decay, 0.1 if fine_tunes else 0.0),
        lr=lr,
        lr_warmup=or_default(asked.lr_warmup, lr / 10),
        lr_schedule=schedule,
        max_iter=steps(asked.max_iter),
        warmup=usual_warmup if asked.warmup is None else steps(asked.warmup),
        lr_decay_step=steps(asked.lr_decay_step or max(steps("30epochs"), 2000)),
        lr_warmup_decay_step=steps(asked.lr_warmup_decay_step) if asked.lr_warmup_decay_step else None,
        resize_length=steps(asked.resize_length),
        early_stopping=steps(asked.early_stopping),
        snapshot=steps(asked.snapshot),
        test_interval=max(steps("1epochs"), 100) if asked.test_interval is None else steps(asked.test_interval),
        data_dir=asked.data_dir and str(Path(asked.data_dir).absolute()),
        log_dir=asked.log_dir or asked.model_dir,
        precision="float32" if asked.cache_features else asked.precision,  # The cache is in float32.
        data_format=asked.data_format if runtime.gpu else "NHWC",
        xla=or_default(asked.xla, runtime.gpu is not None and not asked.sync_bn) and runtime.paths.xla,
        compression=asked.compression or (begun or {}).get("compression") or ("fp16" if runtime.gpu else "none"),
    )


def _counted_from(asked: TrainConfig, begun: Mapping[str, Any] | None) -> float:
    """A run whose order or class weights rest on counts goes on with the counts that it began with."""
    if begun and (begun["sampler"] != UNIFORM or begun["class_weights"] != "none"):
        return float(begun["counted_from"])
    return asked.mask_thres


def model_spec(
    asked: TrainConfig,
    data: DataFacts,
    weights: ModelSpec | None = None,
    activation: str = "sigmoid",
    resumes: bool = False,
) -> ModelSpec:
    base, shown = weights or ModelSpec(class_num=data.class_num), data_defaults(asked, data.class_num, False)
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
        second=base.second,
        batch_norm_epsilon=asked.batch_norm_epsilon or base.batch_norm_epsilon,
        class_num=data.class_num,
        class_names=data.class_names or None,
        activation=activation,
        questions=base.questions if resumes else questions_of(data, asked.ordinal, activation),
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
    settings, batch, peak = run.settings, run.batch, scaled(run.settings.lr, run.settings)
    if settings.warmup and (last := learning_rate(run, settings.warmup - 1)) > 2 * peak:
        yield f"warm-up ends at a rate of {last:.3g}, far above --lr={peak:g}; lower the warm-up flags"
    per_rank = batch.batch_size * batch.accumulation_steps
    if 2 * batch.batch_size <= min(asked.batch_size, per_rank):
        yield (
            f"batch norm sees only {batch.batch_size} image(s) at a time, since no larger pass divides a rank's "
            f"{per_rank}; choose a rounder --global_batch_size"
        )
    if run.loss.name == "mlimages" and run.data.class_num < MANY_CLASSES:
        yield (
            f"the mlimages loss is made for thousands of classes, and learns {run.data.class_num} badly; "
            "use `resnet fit`, which chooses settings to suit the data, or --loss=bce"
        )
    yield from input_cautions(asked, run)
    if asked.keep_top_k and not has_validation:
        yield "--keep_top_k keeps nothing, since there is no val/ to score checkpoints on"
    if asked.early_stopping and not (has_validation and run.settings.test_interval):
        yield "--early_stopping stops nothing without evaluations; it needs a val/ and a --test_interval above 0"
    if asked.lr_decay_step is None and 2000 <= settings.max_iter <= run.schedule.settings.get("lr_decay_step", 0):
        yield "the rate never drops in this run; consider --lr_schedule=cosine or --lr_decay_step"


def _growth(settings: ResolvedSettings) -> Stages:
    """Progressive resizing trains the first steps on smaller images, in stages of equal length."""
    start_size, image_size, length = settings.start_size, settings.image_size, settings.resize_length
    if start_size is None:
        if length:
            raise UserError("--resize_length is the time in which --start_size grows; give that too")
        return ()
    if not length:
        raise UserError("--start_size needs --resize_length, such as 3epochs, after which it has grown to --image_size")
    start, end = np.array([shape_of(start_size), shape_of(image_size)])
    if (start > end).any():
        raise UserError(f"--start_size={start_size} does not fit inside --image_size={image_size}; start smaller")
    schedule = RESIZE_SCHEDULES.choose(settings.resize_schedule, vars(settings))
    shapes = table_from(RESIZE_SCHEDULES, schedule, ("height", "width"), start, end)
    try:
        sizes = [parse_size(f"{width}x{height}") for height, width in shapes]
    except ValueError as error:
        raise UserError(f"the resize_schedule {schedule.name} returns {shapes}; {error}") from None
    return tuple((-(-length * number // len(sizes)), size) for number, size in enumerate(sizes, 1))


def _batches_to_measure(settings: ResolvedSettings) -> int:
    if settings.freeze_bn or settings.cache_features:
        return 0
    # A forward pass costs about a third of a step, so this adds under a tenth to the run.
    steps = settings.max_iter if 0 < settings.max_iter <= _LONGEST_SHORT_RUN else 0
    return or_default(settings.recompute_bn, min(math.ceil(steps / 4), _MOST_BATCHES_TO_MEASURE))
