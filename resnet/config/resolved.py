"""A run with nothing left open: all its settings, and one small config for each component.

Fields have the names of their flags, and lengths are in steps. `resnet.training.setup.resolve` makes these.
"""

from dataclasses import dataclass

from resnet.config.execution import FastPaths
from resnet.config.inputs import InputConfig
from resnet.config.model import ModelSpec
from resnet.config.pictures import AS_FILES_SAY, RgbConversion
from resnet.config.train import TrainSettings
from resnet.parts.registry import Choice


@dataclass(frozen=True, kw_only=True)
class ResolvedSettings(TrainSettings):
    """Every setting by its flag's name, as parts ask for them, and as settings.json and checkpoints record them.

    The fields below have narrower types than they have as asked for.
    """

    class_num: int
    architecture: str
    head: str
    resnet_size: int
    width: int
    batch_norm_epsilon: float
    freeze_stages: int
    global_batch_size: int
    loss: str
    bn_weight_decay: float
    lr: float  # It is not yet scaled by --lr_base_batch.
    lr_warmup: float
    lr_schedule: str
    max_iter: int
    warmup: int
    lr_decay_step: int
    lr_warmup_decay_step: int | None
    resize_length: int
    early_stopping: int
    snapshot: int
    test_interval: int
    log_dir: str
    xla: bool
    compression: str
    counted_from: float  # This one has no flag. From this confidence on, a label adds to its class's count.

    def __post_init__(self) -> None:
        """The values were checked as asked for, and those checks do not hold for what is worked out from them."""


@dataclass(frozen=True)
class DataFacts:
    count: int
    class_num: int
    class_names: tuple[str, ...] = ()
    single_label: bool = False
    fingerprint: str = ""
    conversion: RgbConversion = AS_FILES_SAY
    is_partly_labelled: bool = False  # In some other people's records, unlisted classes are unknown.
    validation: str = ""  # This is the fingerprint of the validation records, if there are any.


@dataclass(frozen=True)
class BatchConfig:
    batch_size: int  # This is for one rank and one forward pass.
    accumulation_steps: int
    global_batch_size: int


@dataclass(frozen=True)
class LossConfig:
    loss: Choice
    label_smoothing: float
    mask_thres: float
    neg_select: float
    positive_weights: tuple[float, ...]  # There is one for each class, or none at all.


@dataclass(frozen=True)
class OptimizerConfig:
    optimizer: Choice
    weight_decay: float
    bn_weight_decay: float
    clip_grad_norm: float
    head_lr_factor: float
    layer_decay: float


@dataclass(frozen=True)
class ScheduleConfig:
    lr_schedule: Choice
    lr: float  # It is scaled by the batch, as is the next.
    lr_warmup: float
    warmup: int
    lr_warmup_decay_step: int  # With 0, the rate rises in a straight line.
    lr_warmup_decay_factor: float  # With 0, the factor is the one that arrives at the peak.


@dataclass(frozen=True)
class ExecutionConfig:
    precision: str
    data_format: str
    paths: FastPaths  # This run takes these.
    cpu_kernels: str
    comm: str
    compression: str
    sync_bn: bool


@dataclass(frozen=True)
class UpdateConfig:
    batch: BatchConfig
    loss: LossConfig
    optimizer: OptimizerConfig
    schedule: ScheduleConfig
    execution: ExecutionConfig
    freeze_stages: int
    freeze_bn: bool
    cache_features: bool
    recompute_bn: int  # This counts global batches, and 0 is off.
    batch_norm_decay: float
    batch_norm_decay_warms_up: bool
    ema_decay: float
    augmentations: tuple[Choice, ...]  # The input pipeline leaves these to the step.
    mixup: float
    random_seed: int


@dataclass(frozen=True)
class CheckpointConfig:
    model_dir: str
    snapshot: int
    snapshot_time: float
    max_to_keep: int
    keep_top_k: int


@dataclass(frozen=True)
class EvaluationConfig:
    loss: LossConfig
    test_interval: int
    eval_at_start: bool
    batch_size: int
    num_preprocess_threads: int


@dataclass(frozen=True)
class LogConfig:
    model_dir: str
    log_dir: str
    log_interval: int
    log_system: bool
    trackers: tuple[str, ...]
    profile_steps: range


@dataclass(frozen=True)
class Limits:
    max_iter: int  # With -1, there is no end.
    early_stopping: int  # With 0, the run never stops early.
    max_bad_records: int
    max_rejects: float
    max_skipped_steps: int
    time_limit: float  # It may be infinite.

    def is_last(self, step: int) -> bool:
        return 0 <= self.max_iter <= step


@dataclass(frozen=True)
class Run:
    spec: ModelSpec
    data: DataFacts
    inputs: InputConfig
    update: UpdateConfig
    checkpoints: CheckpointConfig
    evaluation: EvaluationConfig
    logs: LogConfig
    limits: Limits
    settings: ResolvedSettings
