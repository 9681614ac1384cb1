"""Every setting of a training run. A default of None is worked out at the start; its help says how."""

import logging
import os
import re
from collections.abc import Mapping
from dataclasses import FrozenInstanceError, dataclass
from typing import Any, ClassVar

from resnet.config.declare import Alias, OnResume, Settings, checked, declarations, setting
from resnet.config.durations import Duration, parse_duration, parse_positive_duration, parse_run_length, parse_seconds
from resnet.config.execution import CPU_KERNELS, FEATURE_PRECISIONS, PRECISIONS
from resnet.config.inputs import AugmentSettings, GrowthSettings
from resnet.config.labels import mask_thres_setting
from resnet.config.recipes import Recipe
from resnet.config.records import RecordSettings, keep_copies_setting
from resnet.config.shared import checkpoint_setting, max_rejects_setting, plugins_setting
from resnet.errors import UserError
from resnet.parts.backbones import BACKBONES
from resnet.parts.backbones.blocks import BLOCKS
from resnet.parts.heads import HEADS
from resnet.parts.losses import LOSSES
from resnet.parts.optimizers import OPTIMIZERS
from resnet.parts.schedules import SCHEDULES

log = logging.getLogger(__name__)
_FIXED, _LENGTH, _QUIET = OnResume.REFUSE, OnResume.KEEP_STEPS, OnResume.IGNORE
_DEPTHS = ", ".join(map(str, BLOCKS))
TRACKERS = ("mlflow", "wandb")


def _parse_trackers(value: Any) -> str:
    names = [name.strip() for name in str(value).split(",") if name.strip()]
    if not set(names) <= set(TRACKERS):
        raise ValueError(f"use any of {', '.join(TRACKERS)}, split by commas")
    return ",".join(names)


def _parse_step_range(value: Any) -> str:
    first, _, last = str(value).replace("-", ",").partition(",")
    last = last or first
    if not (first.isdecimal() and last.isdecimal() and 1 <= int(first) <= int(last)):
        raise ValueError("use FIRST,LAST, such as 10,15")
    return f"{int(first)},{int(last)}"


def _parse_stages(value: Any) -> int | str:
    if str(value).strip().lower() == "all":
        return "all"
    if not (match := re.fullmatch(r"\+?(\d{1,9})(\.0*)?", str(value).strip(), re.ASCII)):
        raise ValueError("use a whole number of at least 0, or all")
    return int(match[1])


@dataclass(frozen=True, kw_only=True)
class DataSettings(Settings):
    """Data and batches"""

    data_dir: str | None = setting(
        None, "Folder that holds train/ and perhaps val/, or the training shards themselves."
    )
    val_fraction: float = setting(
        0.0,
        "Share of the records to hold out for validation, where there is no val/.",
        at_least=0,
        below=1,
        on_resume=_FIXED,
    )
    fold: int | None = setting(
        None,
        "Validate on this fold, counted from 0, and train on the others. The records need `data build --folds`.",
        at_least=0,
        on_resume=_FIXED,
    )
    keep_copies: bool = keep_copies_setting()
    max_train_records: int | None = setting(
        None, "Train on a fixed random sample of at most this many records.", at_least=1, on_resume=_FIXED
    )
    max_val_records: int | None = setting(
        None, "Validate on a fixed random sample of at most this many records.", at_least=1
    )
    batch_size: int = setting(
        32, "Images per rank in one forward pass. With --global_batch_size, it is an upper limit.", at_least=1
    )
    global_batch_size: int | None = setting(
        None,
        "Images per update over all ranks; gradients accumulate as needed. Default: batch_size x ranks.",
        at_least=1,
    )
    random_seed: int = setting(
        1234, "Seed of weights, sample order and augmentation.", at_least=0, below=2**63, on_resume=_FIXED
    )
    max_bad_records: int = setting(100, "Save and stop once more records than this have proved unreadable.", at_least=0)
    max_rejects: float = max_rejects_setting("training or validation records cannot be read")
    num_preprocess_threads: int | None = setting(None, "Input threads per rank. Default: the rank's cores.", at_least=1)


@dataclass(frozen=True, kw_only=True)
class ModelSettings(Settings):
    """Network"""

    resnet_size: int | None = setting(
        None,
        f"A ResNet's layers ({_DEPTHS}), or a transformer's blocks. Default: that of the weights, else 101 or 12.",
        at_least=1,
        at_most=1000,
        on_resume=_FIXED,
    )
    architecture: str | None = setting(
        None, "The backbone. Default: that of the weights, else mlimages.", registry=BACKBONES, on_resume=_FIXED
    )
    ordinal: str = setting(
        "",
        "Questions whose answers have an order, split by commas. Words need their order: size=small:medium:large.",
        on_resume=_FIXED,
    )
    head: str | None = setting(
        None,
        "What turns features into logits. Default: that of the weights, else linear.",
        registry=HEADS,
        on_resume=_FIXED,
    )
    width: int | None = setting(
        None,
        "Channels of a ResNet's stem, or of a transformer's tokens. Default: that of the weights, else 64; 768 for "
        "vit and siglip, and 384 for dinov2.",
        at_least=1,
        at_most=2048,
        on_resume=_FIXED,
    )
    batch_norm_decay: float | None = setting(
        None, "Decay of the moving statistics. Default: grows from 0 to 0.997, so short runs work.", at_least=0, below=1
    )
    batch_norm_epsilon: float | None = setting(
        None, "Added to the variance. Default: that of the weights, else 1e-5.", above=0, on_resume=_FIXED
    )
    zero_init_residual: bool = setting(
        False, "Initialise each new residual branch to give zero, which speeds up short runs."
    )
    sync_bn: bool = setting(False, "Normalise with the statistics of all ranks.")
    pretrain_ckpt: str | None = setting(
        None, "Weights to start from: our checkpoint or folder, a TensorFlow 1 checkpoint, safetensors, hf:NAME."
    )
    checkpoint: str | None = checkpoint_setting("--pretrain_ckpt")
    second_backbone: str | None = setting(
        None, "Another pretrained transformer, as hf:NAME or a folder. It stays frozen, and the head reads both."
    )
    restore: bool | None = setting(
        None, "True: start from --pretrain_ckpt with a new head. False: ignore it. Default: keep a head that fits."
    )
    freeze_stages: int | str = setting(
        0,
        "Train neither the stem nor this many stages after it; `all` trains the head alone.",
        parse=_parse_stages,
        on_resume=_FIXED,
    )
    FixBlock2: bool = setting(False, "The same as --freeze_stages=2.")
    freeze_bn: bool = setting(False, "Keep every batch norm as it is: statistics, scale and offset.", on_resume=_FIXED)
    head_bias: str = setting("zero", "A new head's bias: zero, or from class frequency.", choices=("zero", "frequency"))
    head_dropout: float = setting(0.0, "Share of the head's inputs that training drops.", at_least=0, below=1)
    prototypes: int | None = setting(
        None,
        "Number of random features of --head=kernel; fewer than 2048 count as 2048. Default: as the weights have, "
        "else up to 65536.",
        at_least=1,
        at_most=131072,
        on_resume=_FIXED,
    )
    name_prior: bool = setting(
        False,
        "Add to a new --head=kernel what the class names say of a picture, as far as that raises leave-one-out "
        "scores. --pretrain_ckpt needs a text tower, as SigLIP has.",
    )
    max_names: int | None = setting(
        None, "Most class names that --name_prior embeds, which takes time. Default: all.", at_least=1
    )
    cache_features: bool = setting(
        False,
        "Freeze the backbone, run it once for each picture without augmentation, and train the head on its output.",
        on_resume=_FIXED,
    )
    feature_precision: str = setting(
        "float32",
        "Arithmetic of a CPU's pass over the training pictures, for --cache_features or a new --head=kernel. "
        "Validation pictures always get float32, and so do all on a GPU.",
        choices=FEATURE_PRECISIONS,
    )
    recompute_bn: int | None = setting(
        None,
        "Batches over which batch norm's statistics are measured anew at the end; 0 is off. "
        "Default: what a resumed run had, else up to 32 in a run of at most 1000 steps.",
        at_least=0,
    )

    def check(self) -> None:
        if self.checkpoint and not self.pretrain_ckpt:
            raise UserError(
                "--checkpoint chooses within --pretrain_ckpt; a run always resumes from its last, so drop it"
            )
        if self.cache_features and (self.freeze_stages not in (0, "all") or self.FixBlock2):
            raise UserError("--cache_features freezes the whole backbone; drop it, or use --freeze_stages=all")

    def check_parts(self) -> None:
        super().check_parts()
        has_own_depths = self.architecture and BACKBONES[self.architecture].depth
        if not has_own_depths and self.resnet_size not in (None, *BLOCKS):
            raise UserError(f"--resnet_size={self.resnet_size}: use one of {_DEPTHS}")


@dataclass(frozen=True, kw_only=True)
class LossSettings(Settings):
    """Loss"""

    loss: str | None = setting(
        None,
        "The loss. Default: softmax for single-label records; else bce, or mlimages for 500 classes or more.",
        registry=LOSSES,
        on_resume=_FIXED,
    )
    mask_thres: float = mask_thres_setting()
    neg_select: float = setting(
        0.1, "mlimages: chance that an absent class is trained in a step.", at_least=0, at_most=1
    )
    label_smoothing: float = setting(0.0, "Share of each label that is spread evenly.", at_least=0, below=1)
    class_weights: str = setting(
        "none",
        "Weigh each class's positive labels by 1 / its count in train/ (balanced), or by the root of that (sqrt).",
        choices=("none", "sqrt", "balanced"),
    )
    asl_gamma_pos: float = setting(0.0, "asl: focusing exponent of positive labels.", at_least=0)
    asl_gamma_neg: float = setting(4.0, "asl: focusing exponent of negative labels.", at_least=0)
    asl_margin: float = setting(0.05, "asl: a negative scored below this costs nothing.", at_least=0, below=1)


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings(Settings):
    """Optimiser and schedule"""

    optimizer: str = setting("mom", "Momentum, plain SGD, AdamW or LARS.", registry=OPTIMIZERS, on_resume=_FIXED)
    opt_momentum: float = setting(0.9, "Momentum, and AdamW's first beta.", at_least=0, below=1)
    weight_decay: float = setting(1e-4, "Decay of convolution and linear weights, and of the head's bias.", at_least=0)
    bn_weight_decay: float | None = setting(
        None, "Share of the decay that batch norm gets. Default: 0, or 0.1 with softmax.", at_least=0
    )
    lars_eta: float = setting(0.001, "LARS trust coefficient.", above=0)
    clip_grad_norm: float = setting(0.0, "Scale gradients down to this global norm; 0 is off.", at_least=0)
    ema_decay: float = setting(
        0.0, "Evaluate and predict with weights averaged at this decay; 0 is off.", at_least=0, below=1
    )
    max_iter: Duration = setting(
        "100epochs", "Total length in steps or epochs; -1 is no end.", parse=parse_run_length, on_resume=_LENGTH
    )
    lr: float | None = setting(None, "Peak rate. Default: 0.01; 0.001 with adamw; 1 with lars.", at_least=0)
    head_lr_factor: float = setting(1.0, "The head learns at this multiple of the rate.", at_least=0)
    layer_decay: float = setting(
        1.0, "Each stage of the backbone learns at this share of the next one's rate; 1 is off.", above=0, at_most=1
    )
    lr_base_batch: int | None = setting(
        None, "Multiply the learning rates by (global batch / this number).", at_least=1
    )
    lr_schedule: str | None = setting(None, "Default: step, or staircase with softmax.", registry=SCHEDULES)
    lr_decay_step: Duration | None = setting(
        None,
        "Steps or epochs between drops of the rate. Default: 30 epochs, at least 2000 steps.",
        parse=parse_positive_duration,
        on_resume=_LENGTH,
    )
    lr_decay_factor: float = setting(0.1, "Factor of each drop.", above=0, at_most=1)
    warmup: Duration | None = setting(
        None,
        "Length of warm-up. Default: an epoch, at most 500 steps; none with staircase.",
        parse=parse_duration,
        on_resume=_LENGTH,
    )
    lr_warmup: float | None = setting(None, "Rate at the start of warm-up. Default: a tenth of --lr.", at_least=0)
    lr_warmup_decay_step: Duration | None = setting(
        None,
        "Steps or epochs between rises of the rate in warm-up. Default: it rises linearly.",
        parse=parse_positive_duration,
        on_resume=_LENGTH,
    )
    lr_warmup_decay_factor: float | None = setting(
        None, "Factor of each rise. Default: the one that arrives at --lr.", above=0
    )


@dataclass(frozen=True, kw_only=True)
class OutputSettings(Settings):
    """Checkpoints, evaluation and logs"""

    model_dir: str = setting("./out/checkpoint/", "Folder for checkpoints, settings and metrics.")
    log_dir: str | None = setting(None, "Folder for TensorBoard events and profiles. Default: --model_dir.")
    snapshot: Duration = setting(
        1000,
        "Steps or epochs between checkpoints. With 0, save only by --snapshot_time and at the end.",
        parse=parse_duration,
    )
    snapshot_time: float = setting(
        900.0,
        "Also save before this much time has passed without a checkpoint: 600, 15m; 0 is off.",
        parse=parse_seconds,
    )
    max_to_keep: int = setting(200, "Keep this many newest checkpoints; 0 keeps all.", at_least=0)
    keep_top_k: int = setting(0, "Also keep this many with the best validation mAP.", at_least=0)
    test_interval: Duration | None = setting(
        None,
        "Steps or epochs between evaluations. With 0, evaluate only at the end. Default: an epoch, at least 100 steps.",
        parse=parse_duration,
    )
    early_stopping: Duration = setting(
        0,
        "End the run once validation mAP has not risen for this many steps or epochs; 0 is never.",
        parse=parse_duration,
    )
    eval_at_start: bool = setting(False, "Also evaluate before the first step.")
    log_interval: int = setting(100, "Steps between lines in the log and in metrics.jsonl.", at_least=1)
    trackers: str = setting("", "Also log to these: mlflow, wandb.", parse=_parse_trackers)
    log_system: bool = setting(False, "Add host memory and GPU use to the metrics.")
    profile_steps: str | None = setting(
        None, "Write a TensorBoard profile of steps FIRST,LAST.", parse=_parse_step_range
    )


@dataclass(frozen=True, kw_only=True)
class RuntimeSettings(Settings):
    """Devices, communication and stopping"""

    device: str = setting(
        "auto",
        "What to train on. auto takes a GPU if there is one, and stops if the scheduler's GPUs are unusable.",
        choices=("auto", "gpu", "cpu"),
    )
    data_format: str = setting(
        "NHWC",
        "Layout on a GPU with --noxla. XLA chooses its own, and a CPU runs NHWC.",
        parse=lambda value: str(value).upper(),
        choices=("NHWC", "NCHW"),
        on_resume=_QUIET,
    )
    precision: str = setting(
        "float32",
        "Arithmetic of the network. From the A100 on, float32 trains the backbone in TF32.",
        choices=PRECISIONS,
    )
    xla: bool | None = setting(
        None, "Compile the computation with XLA. Default: on a GPU, unless --sync_bn.", on_resume=_QUIET
    )
    deterministic: bool = setting(
        False, "Make runs on a GPU bit-identical, also after resuming, at a cost in speed. On a CPU they always are."
    )
    cpu_kernels: str = setting(
        "auto",
        "What runs on a CPU without XLA or float16; auto prefers the kernels from `resnet compile`.",
        choices=CPU_KERNELS,
    )
    comm: str = setting("auto", "What averages gradients; auto prefers Horovod.", choices=("auto", "horovod", "mpi4py"))
    compression: str | None = setting(
        None,
        "Data type in which ranks exchange gradients. Default: what a resumed run had, else fp16 on a GPU and none on "
        "a CPU.",
        choices=("none", "fp16"),
    )
    time_limit: float | None = setting(
        None,
        "Save and exit with 75 before this much time has passed: 3600, 90m, 12:00:00.",
        parse=parse_seconds,
        above=0,
        on_resume=_QUIET,
    )
    stall_timeout: float = setting(
        1800.0, "End the job after this long without progress; 0 is never.", parse=parse_seconds
    )
    max_skipped_steps: int = setting(20, "Stop after this many non-finite steps in a row.", at_least=1)
    check_only: bool = setting(False, "Check settings and data, then exit without training.")


@dataclass(frozen=True, kw_only=True)
class PluginSettings(Settings):
    """Your own parts"""

    plugins: str = plugins_setting()


_NO_SHUFFLE_BUFFER = "every epoch is a full shuffle of all records"
_UNUSED = "training has no use for it"


@dataclass(frozen=True, kw_only=True)
class TrainSettings(
    PluginSettings,
    RuntimeSettings,
    OutputSettings,
    OptimizerSettings,
    LossSettings,
    ModelSettings,
    GrowthSettings,
    AugmentSettings,
    RecordSettings,
    DataSettings,
):
    """All the settings of training, with their other names and the checks between them."""

    ALIASES: ClassVar[Mapping[str, Alias]] = {
        "epochs": Alias("max_iter", "The same as --max_iter=Nepochs.", lambda value: f"{value}epochs"),
        "warmup_epochs": Alias("warmup", "The same as --warmup=Nepochs.", lambda value: f"{value}epochs"),
        "backbone": Alias("architecture", "The same as --architecture."),
        "weight_decay_rate": Alias("weight_decay", "The same as --weight_decay."),
        "batch_norm_elipson": Alias("batch_norm_epsilon", "The same as --batch_norm_epsilon."),
    }
    IGNORED: ClassVar[Mapping[str, str]] = {
        "with_bbox": "crops never use bounding boxes",
        "image_channels": "images are always read as RGB",
        "shuffle_buffer": _NO_SHUFFLE_BUFFER,
        "file_shuffle_buffer": _NO_SHUFFLE_BUFFER,
        "test_iter": "evaluation reads every image in val/ once",
        "mode": "this command trains; see also `resnet evaluate`",
        "num_gpus": "each rank takes one GPU; start more ranks to use more",
        "visiable_gpu": "set CUDA_VISIBLE_DEVICES instead",
        "prof_interval": "use --profile_steps",
        "tmp_model_dir": "checkpoints are written atomically in --model_dir",
        "epoch_iter": "an epoch's length comes from the records",
        "drop_rate": "the network has no dropout",
        "piclist": _UNUSED,
        "interval": _UNUSED,
        "start": _UNUSED,
    }

    def check(self) -> None:
        for name in ("data_dir", "model_dir", "log_dir"):  # No shell expands the ~ of --flag=~/folder.
            if path := getattr(self, name):
                object.__setattr__(self, name, os.path.expanduser(path))  # noqa: PTH111 (Path's raises for ~nobody)
        super().check()
        if self.xla and self.sync_bn:
            raise UserError("--sync_bn communicates inside the network, which XLA cannot compile; drop --xla")
        if self.fold is not None and self.val_fraction:
            raise UserError("--fold and --val_fraction both choose the validation set; drop one")
        if not self.model_dir:
            raise UserError("--model_dir is empty; name a folder for the checkpoints")

    def check_parts(self) -> None:
        super().check_parts()
        if self.lr_schedule and SCHEDULES[self.lr_schedule].follows_length and self.max_iter == -1:
            raise UserError(f"--lr_schedule={self.lr_schedule} needs an end; give --max_iter or --epochs")


def load_recipe(name_or_file: str, overrides: Mapping[str, Any], site: str | None = None) -> Recipe:
    """Load a recipe, on top of `site` if given.

    `overrides` win over it, and interpolation sees them. They are plain text, and "job.nodes" reaches into a section.
    """
    return Recipe(TrainSettings, name_or_file, overrides, site)


class TrainConfig(TrainSettings):
    """The settings of a training run, as asked for. It takes every flag's name, such as `epochs` or `config`."""

    # A default gives way to a checkpoint's value, but the same value does not if a keyword or the recipe named it.
    named: frozenset[str]
    __slots__ = ("named",)  # This keeps it out of vars(), which holds the settings alone.

    def __init__(self, **keywords: Any) -> None:
        for name in keywords.keys() & self.IGNORED.keys():
            log.info("%s has no effect: %s", name, self.IGNORED[name])
            del keywords[name]
        for name, alias in self.ALIASES.items():
            if (value := keywords.pop(name, None)) is not None:
                if alias.target in keywords:
                    raise UserError(f"{name} and {alias.target} are the same setting; keep one")
                keywords[alias.target] = alias.convert(value)
        if recipe := keywords.pop("config", None):
            declared = declarations(TrainSettings)
            overrides = {
                name: checked(declared[name], value) if name in declared else value for name, value in keywords.items()
            }
            keywords = load_recipe(os.fspath(recipe), overrides).settings
        super().__init__(**keywords)
        self.named = frozenset(keywords)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "named":  # Otherwise `config.epochs = 3` would pass, and do nothing.
            raise FrozenInstanceError(f"cannot assign to field {name!r}")
        super().__setattr__(name, value)
