"""Work out every setting that was left open, from the data, the starting weights, the ranks and their device."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, cast

import numpy as np

from resnet.comm.runtime import Runtime
from resnet.config import resolved
from resnet.config.declare import or_default
from resnet.config.durations import Duration, in_steps
from resnet.config.execution import PLAIN, FastPaths
from resnet.config.inputs import MANY_CLASSES, InputConfig, InputDefaults, Stages, data_defaults, filled
from resnet.config.model import ModelSpec, parse_size, shape_of
from resnet.config.resolved import BatchConfig, DataFacts, ResolvedSettings, Run
from resnet.config.train import TrainConfig
from resnet.errors import UserError
from resnet.model.architectures import last_stage
from resnet.objective.loss import positive_weights
from resnet.objective.schedules import learning_rate
from resnet.parts.backbones import BACKBONES
from resnet.parts.heads.kernel import KERNEL, LEAST_PROTOTYPES, usual_prototypes
from resnet.parts.losses import LOSSES, MASK
from resnet.parts.optimizers import OPTIMIZERS
from resnet.parts.resize_schedules import RESIZE_SCHEDULES
from resnet.parts.samplers import UNIFORM
from resnet.parts.schedules import SCHEDULES
from resnet.parts.tables import table_from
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
    settings = _resolve_settings(asked, spec, batch, data.count / batch.global_batch_size, runtime, begun)
    positives: tuple[float, ...] = ()
    if settings.class_weights != "none" and label_counts:
        positives = positive_weights(settings.class_weights, label_counts(settings.counted_from))
    return _by_component(settings, spec, data, batch, runtime, positives)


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


def _by_component(
    settings: ResolvedSettings,
    spec: ModelSpec,
    data: DataFacts,
    batch: BatchConfig,
    runtime: Runtime,
    positives: tuple[float, ...],
) -> Run:
    threads = settings.num_preprocess_threads or runtime.threads
    inputs = InputConfig.of(
        settings, settings.random_seed, threads, settings.xla, _growth(settings), settings.counted_from
    )
    loss = resolved.LossConfig(
        loss=LOSSES.choose(settings.loss, {**vars(settings), MASK: None}),
        label_smoothing=settings.label_smoothing,
        mask_thres=settings.mask_thres,
        neg_select=settings.neg_select,
        positive_weights=(),
    )
    update = resolved.UpdateConfig(
        batch=batch,
        loss=dataclasses.replace(loss, positive_weights=positives),
        optimizer=_optimizer(settings),
        schedule=_schedule(settings),
        execution=_execution(settings, runtime),
        freeze_stages=settings.freeze_stages,
        freeze_bn=settings.freeze_bn,
        cache_features=settings.cache_features,
        recompute_bn=_batches_to_measure(settings),
        batch_norm_decay=or_default(settings.batch_norm_decay, _FINAL_BATCH_NORM_DECAY),
        batch_norm_decay_warms_up=settings.batch_norm_decay is None,
        ema_decay=settings.ema_decay,
        augmentations=inputs.batched,
        mixup=settings.mixup,
        random_seed=settings.random_seed,
    )
    checkpoints = resolved.CheckpointConfig(
        model_dir=settings.model_dir,
        snapshot=settings.snapshot,
        snapshot_time=settings.snapshot_time,
        max_to_keep=settings.max_to_keep,
        keep_top_k=settings.keep_top_k,
    )
    evaluation = resolved.EvaluationConfig(
        loss=loss,
        test_interval=settings.test_interval,
        eval_at_start=settings.eval_at_start,
        batch_size=max(batch.batch_size, _LEAST_EVALUATION_BATCH),
        num_preprocess_threads=threads,
    )
    return Run(spec, data, inputs, update, checkpoints, evaluation, _logs(settings), _limits(settings), settings)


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


def _optimizer(settings: ResolvedSettings) -> resolved.OptimizerConfig:
    return resolved.OptimizerConfig(
        optimizer=OPTIMIZERS.choose(settings.optimizer, vars(settings)),
        weight_decay=settings.weight_decay,
        bn_weight_decay=settings.bn_weight_decay,
        clip_grad_norm=settings.clip_grad_norm,
        head_lr_factor=settings.head_lr_factor,
        layer_decay=settings.layer_decay,
    )


def _schedule(settings: ResolvedSettings) -> resolved.ScheduleConfig:
    scale = settings.global_batch_size / settings.lr_base_batch if settings.lr_base_batch else 1
    schedule = resolved.ScheduleConfig(
        lr_schedule=SCHEDULES.choose(settings.lr_schedule, vars(settings)),
        lr=settings.lr * scale,
        lr_warmup=settings.lr_warmup * scale,
        warmup=settings.warmup,
        lr_warmup_decay_step=settings.lr_warmup_decay_step or 0,
        lr_warmup_decay_factor=settings.lr_warmup_decay_factor or 0,
    )
    if schedule.warmup and schedule.lr_warmup_decay_factor and not schedule.lr_warmup_decay_step:
        raise UserError("--lr_warmup_decay_factor is the factor of each stair; give --lr_warmup_decay_step too")
    if schedule.warmup and schedule.lr_warmup_decay_step and schedule.lr and not schedule.lr_warmup:
        raise UserError("stairs cannot rise from --lr_warmup=0; start higher, or drop --lr_warmup_decay_step")
    return schedule


def _execution(settings: ResolvedSettings, runtime: Runtime) -> resolved.ExecutionConfig:
    allowed = runtime.paths if runtime.gpu else PLAIN
    paths = FastPaths(
        xla=settings.xla,
        cuda_graphs=allowed.cuda_graphs and settings.xla,
        fused_attention=allowed.fused_attention and settings.xla and not settings.deterministic,
        tf32=allowed.tf32 and not settings.cache_features,
    )
    return resolved.ExecutionConfig(
        precision=settings.precision,
        data_format=settings.data_format,
        paths=paths,
        cpu_kernels=settings.cpu_kernels,
        comm=settings.comm,
        compression=settings.compression,
        sync_bn=settings.sync_bn,
    )


def _batches_to_measure(settings: ResolvedSettings) -> int:
    if settings.freeze_bn or settings.cache_features:
        return 0
    # A forward pass costs about a third of a step, so this adds under a tenth to the run.
    steps = settings.max_iter if 0 < settings.max_iter <= _LONGEST_SHORT_RUN else 0
    return or_default(settings.recompute_bn, min(math.ceil(steps / 4), _MOST_BATCHES_TO_MEASURE))


def _logs(settings: ResolvedSettings) -> resolved.LogConfig:
    first, last = map(int, (settings.profile_steps or "1,0").split(","))
    return resolved.LogConfig(
        model_dir=settings.model_dir,
        log_dir=settings.log_dir,
        log_interval=settings.log_interval,
        log_system=settings.log_system,
        trackers=tuple(filter(None, settings.trackers.split(","))),
        profile_steps=range(first, last + 1),
    )


def _limits(settings: ResolvedSettings) -> resolved.Limits:
    return resolved.Limits(
        max_iter=settings.max_iter,
        early_stopping=settings.early_stopping,
        max_bad_records=settings.max_bad_records,
        max_rejects=settings.max_rejects,
        max_skipped_steps=settings.max_skipped_steps,
        time_limit=settings.time_limit or math.inf,
    )
