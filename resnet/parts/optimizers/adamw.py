"""AdamW (Loshchilov and Hutter, 2019), with the decay multiplied by the rate as in PyTorch."""

from resnet.parts.lazy import tf
from resnet.parts.optimizers import Update, register_optimizer

BETA2 = 0.999
EPSILON = 1e-8


@register_optimizer("adamw", default_lr=0.001, slots=("mean", "square"), decouples_decay=True)
def adamw(update: Update, opt_momentum: float) -> None:
    variable, mean, square = update.variable, update.slots["mean"], update.slots["square"]
    kept, beta2_power = 1 - update.lr * update.weight_decay, BETA2**update.number
    numbers = {
        "lr": update.lr,
        "beta1": opt_momentum,
        "beta2": BETA2,
        "beta1_power": opt_momentum**update.number,
        "beta2_power": beta2_power,
        "epsilon": EPSILON * tf.sqrt(1 - beta2_power),  # the kernels add it before the bias correction
    }
    if update.kernels:
        update.kernels.apply_adamw([variable, mean, square], update.gradient, kept=kept, **numbers)
        return
    if update.weight_decay:
        variable.assign(variable * kept, read_value=False)
    tf.raw_ops.ResourceApplyAdam(var=variable.handle, m=mean.handle, v=square.handle, grad=update.gradient, **numbers)
