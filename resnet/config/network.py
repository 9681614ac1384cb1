"""Settings of the network, and of the weights that it starts from."""

from dataclasses import dataclass

from resnet.config.declare import OnResume, Settings, setting
from resnet.parts.backbones import BACKBONES
from resnet.parts.backbones.blocks import BLOCKS
from resnet.parts.heads import HEADS

_FIXED = OnResume.REFUSE


@dataclass(frozen=True, kw_only=True)
class ModelSettings(Settings):
    """Network"""

    resnet_size: int | None = setting(
        None, "Depth. Default: that of the weights, else 101.", choices=tuple(BLOCKS), on_resume=_FIXED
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
        None, "Channels of the stem. Default: that of the weights, else 64.", at_least=1, at_most=512, on_resume=_FIXED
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
        None, "Weights to start from: our checkpoint or folder, a TensorFlow 1 checkpoint, timm safetensors, hf:NAME."
    )
    restore: bool | None = setting(
        None, "True: start from --pretrain_ckpt with a new head. False: ignore it. Default: keep a head that fits."
    )
    freeze_stages: int = setting(
        0, "Train neither the stem nor this many stages after it.", at_least=0, on_resume=_FIXED
    )
    FixBlock2: bool = setting(False, "The same as --freeze_stages=2.")
    freeze_bn: bool = setting(False, "Keep every batch norm as it is: statistics, scale and offset.", on_resume=_FIXED)
    head_bias: str = setting("zero", "A new head's bias: zero, or from class frequency.", choices=("zero", "frequency"))
    head_dropout: float = setting(0.0, "Share of the head's inputs that training drops.", at_least=0, below=1)
    cache_features: bool = setting(
        False,
        "Run the frozen layers once for each picture, in the view of evaluation, and train on their output.",
        on_resume=_FIXED,
    )
    recompute_bn: int | None = setting(
        None, "Batches over which batch norm's statistics are measured anew for the last evaluation.", at_least=0
    )
