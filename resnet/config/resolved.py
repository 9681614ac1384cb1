"""A run with nothing left open, as one small config for each component. Fields have the names of their flags.

Lengths are in steps. `resnet.training.setup.resolve` makes these from a TrainConfig.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from resnet.config.declare import Resolved
from resnet.config.execution import FastPaths
from resnet.config.inputs import InputConfig
from resnet.config.model import ModelSpec
from resnet.config.objective import LossConfig, OptimizerConfig
from resnet.config.pictures import AS_FILES_SAY, RgbConversion
from resnet.parts.registry import Choice


@dataclass(frozen=True)
class DataFacts:
    count: int
    class_num: int
    class_names: tuple[str, ...] = ()
    single_label: bool = False
    fingerprint: str = ""
    conversion: RgbConversion = AS_FILES_SAY
    is_partly_labelled: bool = False  # other people's records, whose unlisted classes are unknown
    validation: str = ""  # the fingerprint of the validation records, if there are any


@dataclass(frozen=True)
class BatchConfig(Resolved):
    batch_size: int  # of one rank in one forward pass
    accumulation_steps: int
    global_batch_size: int


@dataclass(frozen=True)
class ScheduleConfig(Resolved):
    lr_schedule: Choice
    lr: float  # scaled by the batch, as is the next
    lr_warmup: float
    warmup: int
    lr_warmup_decay_step: int  # 0 is a straight line
    lr_warmup_decay_factor: float  # 0 is the one that arrives at the peak


@dataclass(frozen=True)
class ExecutionConfig(Resolved):
    precision: str
    data_format: str
    paths: FastPaths  # those that this run takes
    cpu_kernels: str
    comm: str
    compression: str
    sync_bn: bool


@dataclass(frozen=True)
class UpdateConfig(Resolved):
    batch: BatchConfig
    loss: LossConfig
    optimizer: OptimizerConfig
    schedule: ScheduleConfig
    execution: ExecutionConfig
    freeze_stages: int
    freeze_bn: bool
    cache_features: bool
    recompute_bn: int  # global batches; 0 is off
    batch_norm_decay: float
    batch_norm_decay_warms_up: bool
    ema_decay: float
    augmentations: tuple[Choice, ...]  # those that the input pipeline leaves to the step
    mixup: float
    random_seed: int


@dataclass(frozen=True)
class CheckpointConfig(Resolved):
    model_dir: str
    snapshot: int
    snapshot_time: float
    max_to_keep: int
    keep_top_k: int


@dataclass(frozen=True)
class EvaluationConfig(Resolved):
    loss: LossConfig
    test_interval: int
    eval_at_start: bool
    batch_size: int
    num_preprocess_threads: int


@dataclass(frozen=True)
class LogConfig(Resolved):
    model_dir: str
    log_dir: str
    log_interval: int
    log_system: bool
    trackers: tuple[str, ...]
    profile_steps: range


@dataclass(frozen=True)
class Limits(Resolved):
    max_iter: int  # -1 is no end
    early_stopping: int  # 0 is never
    max_bad_records: int
    max_rejects: float
    max_skipped_steps: int
    time_limit: float  # may be infinite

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
    settings: Mapping[str, Any]  # all of them by flag, as settings.json and checkpoints record them
