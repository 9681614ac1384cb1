"""Stochastic gradient descent with momentum."""

from resnet.parts.lazy import tf
from resnet.parts.optimizers import Update, register_optimizer

_LEAST_MOMENTUM_TO_DIVIDE_BY = 0.1


@register_optimizer("mom", default_lr=0.01, slots=("momentum",))
def momentum(update: Update, opt_momentum: float) -> None:
    if not update.weight_decay or opt_momentum < _LEAST_MOMENTUM_TO_DIVIDE_BY:
        update.apply_momentum(update.decayed_gradient(), update.lr, opt_momentum)
        return
    # Adding decay / momentum * w to the velocity, before momentum scales that, saves a pass over the weights.
    velocity, alpha = update.slots["momentum"], -update.weight_decay / opt_momentum
    if update.kernels:
        update.kernels.apply_momentum(update.variable, velocity, update.gradient, update.lr, alpha, opt_momentum)
    else:
        tf.raw_ops.ResourceApplyGradientDescent(var=velocity.handle, alpha=alpha, delta=update.variable)
        update.apply_momentum(update.gradient, update.lr, opt_momentum)
