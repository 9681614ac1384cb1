"""Every setting of a training run. A default of None is worked out at the start; its help says how."""

import logging
import os
from collections.abc import Mapping
from dataclasses import FrozenInstanceError, dataclass
from typing import Any, ClassVar

from resnet.config.declare import Alias, OnResume, Settings, checked, declarations, setting
from resnet.config.durations import Duration, parse_duration, parse_seconds
from resnet.config.execution import CPU_KERNELS, PRECISIONS
from resnet.config.inputs import AugmentSettings, GrowthSettings
from resnet.config.network import ModelSettings
from resnet.config.objective import LossSettings, OptimizerSettings
from resnet.config.plugins import plugins_setting
from resnet.config.recipes import Recipe
from resnet.config.records import RecordSettings, keep_copies_setting
from resnet.config.rejects import max_rejects_setting
from resnet.errors import UserError
from resnet.parts.schedules import SCHEDULES

log = logging.getLogger(__name__)
_FIXED, _QUIET = OnResume.REFUSE, OnResume.IGNORE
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
    max_val_records: int | None = setting(None, "The same for validation.", at_least=1)
    batch_size: int = setting(32, "Images per rank in one pass; with --global_batch_size, the most.", at_least=1)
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
class OutputSettings(Settings):
    """Checkpoints, evaluation and logs"""

    model_dir: str = setting("./out/checkpoint/", "Folder for checkpoints, settings and metrics.")
    log_dir: str | None = setting(None, "Folder for TensorBoard events and profiles. Default: --model_dir.")
    snapshot: Duration = setting(
        1000, "Length between checkpoints; 0 leaves them to --snapshot_time and the end.", parse=parse_duration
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
        "Length between evaluations; 0 is only at the end. Default: an epoch, at least 100 steps.",
        parse=parse_duration,
    )
    early_stopping: Duration = setting(
        0, "End the run once validation mAP has not risen for this length; 0 is never.", parse=parse_duration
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
        "What to train on; auto takes a GPU if there is one, and insists on it if the scheduler gave the job GPUs.",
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
        "float32", "Type of activations. From the A100 on, float32 trains the backbone in TF32.", choices=PRECISIONS
    )
    xla: bool | None = setting(
        None, "Compile the computation with XLA. Default: on a GPU, unless --sync_bn.", on_resume=_QUIET
    )
    deterministic: bool = setting(
        False, "On a GPU, give the same bits in every run and resume, at a cost in speed. A CPU always does."
    )
    cpu_kernels: str = setting(
        "auto",
        "What runs on a CPU in float32 without XLA; auto prefers the kernels from `resnet compile`.",
        choices=CPU_KERNELS,
    )
    comm: str = setting("auto", "What averages gradients; auto prefers Horovod.", choices=("auto", "horovod", "mpi4py"))
    compression: str | None = setting(
        None,
        "Type in which gradients travel. Default: what a resumed run had, else fp16 on a GPU and none on a CPU.",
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
        for name in ("data_dir", "model_dir", "log_dir"):  # no shell expands the ~ of --flag=~/folder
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
