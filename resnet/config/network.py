"""Settings of the network, and of the weights that it starts from."""

import re
from dataclasses import dataclass
from typing import Any

from resnet.config.checkpoint import checkpoint_setting
from resnet.config.declare import OnResume, Settings, setting
from resnet.errors import UserError
from resnet.parts.backbones import BACKBONES
from resnet.parts.backbones.blocks import BLOCKS
from resnet.parts.heads import HEADS

_FIXED = OnResume.REFUSE
_DEPTHS = ", ".join(map(str, BLOCKS))


def _parse_stages(value: Any) -> int | str:
    if str(value).strip().lower() == "all":
        return "all"
    if not (match := re.fullmatch(r"\+?(\d{1,9})(\.0*)?", str(value).strip(), re.ASCII)):
        raise ValueError("use a whole number of at least 0, or all")
    return int(match[1])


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
    head: str | None = setting(
        None,
        "What turns features into logits. Default: that of the weights, else linear.",
        registry=HEADS,
        on_resume=_FIXED,
    )
    width: int | None = setting(
        None,
        "Channels of the stem. Default: that of the weights, else 64; 768 for vit and 384 for dinov2.",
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
        False, "Start every new block as its shortcut alone, which speeds up short runs."
    )
    sync_bn: bool = setting(False, "Normalise with the statistics of all ranks.")
    pretrain_ckpt: str | None = setting(
        None, "Weights to start from: our checkpoint or folder, a TensorFlow 1 checkpoint, safetensors, hf:NAME."
    )
    checkpoint: str | None = checkpoint_setting("--pretrain_ckpt")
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
        "kernel: random features; fewer than 2048 count as 2048. Default: as the weights have, else up to 65536.",
        at_least=1,
        at_most=131072,
        on_resume=_FIXED,
    )
    cache_features: bool = setting(
        False,
        "Freeze the backbone, run it once for each picture in the view of evaluation, and train on what it gave.",
        on_resume=_FIXED,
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
