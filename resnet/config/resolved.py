"""A run with nothing left open. `resnet.training.setup.resolve` makes it from the settings as asked for."""

from dataclasses import dataclass

from resnet.config.execution import FastPaths
from resnet.config.inputs import InputConfig
from resnet.config.model import ModelSpec, Question
from resnet.config.pictures import AS_FILES_SAY, RgbConversion
from resnet.config.train import TrainSettings
from resnet.parts.registry import Choice


@dataclass(frozen=True, kw_only=True)
class ResolvedSettings(TrainSettings):
    """Every setting by its flag's name, as parts ask for them, and as settings.json and checkpoints record them.

    The fields below have narrower types than they have as asked for, and lengths are in steps.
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
    max_iter: int  # With -1, there is no end.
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
    questions: tuple[Question, ...] = ()


@dataclass(frozen=True)
class BatchConfig:
    batch_size: int  # This is for one rank and one forward pass.
    accumulation_steps: int
    global_batch_size: int


@dataclass(frozen=True, kw_only=True)
class Run:
    """The settings, and what follows from them and the data. Every component of training reads this."""

    settings: ResolvedSettings
    data: DataFacts
    spec: ModelSpec
    inputs: InputConfig
    batch: BatchConfig
    paths: FastPaths  # This run takes these.
    loss: Choice
    optimizer: Choice
    schedule: Choice
    positive_weights: tuple[float, ...]  # There is one for each class, or none at all.
    recompute_bn: int  # This counts global batches, and 0 is off.

    def is_last(self, step: int) -> bool:
        return 0 <= self.settings.max_iter <= step
