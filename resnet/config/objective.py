"""The loss, the optimiser and its schedule: the settings as asked, and as resolved."""

from dataclasses import dataclass

from resnet.config.declare import OnResume, Settings, setting
from resnet.config.durations import Duration, parse_duration, parse_positive_duration, parse_run_length
from resnet.config.labels import mask_thres_setting
from resnet.parts.losses import LOSSES
from resnet.parts.optimizers import OPTIMIZERS
from resnet.parts.schedules import SCHEDULES

_FIXED, _LENGTH = OnResume.REFUSE, OnResume.KEEP_STEPS


@dataclass(frozen=True, kw_only=True)
class LossSettings(Settings):
    """Loss"""

    loss: str | None = setting(
        None,
        "Default: bce; mlimages from 500 classes on; softmax for records with a single integer label.",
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
    weight_decay: float = setting(1e-4, "Decay of kernels and the head's bias.", at_least=0)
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
    lr_base_batch: int | None = setting(None, "Scale the rates by the global batch divided by this.", at_least=1)
    lr_schedule: str | None = setting(None, "Default: step, or staircase with softmax.", registry=SCHEDULES)
    lr_decay_step: Duration | None = setting(
        None,
        "Length between drops of the rate. Default: 30 epochs, at least 2000 steps.",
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
        "Length between rises in warm-up. Default: a straight line.",
        parse=parse_positive_duration,
        on_resume=_LENGTH,
    )
    lr_warmup_decay_factor: float | None = setting(
        None, "Factor of each rise. Default: the one that arrives at --lr.", above=0
    )
