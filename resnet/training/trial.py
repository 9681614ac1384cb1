"""The self-check runs this process. It takes three real steps of a tiny network that has every layer with a fast path.

`resnet.comm.self_check` starts it as `python -m resnet.training.trial REQUEST OUTPUT`.
"""

import json
import sys
from dataclasses import replace
from typing import NoReturn

import numpy as np

from resnet.checkpoints.file import MODEL
from resnet.comm.runtime import Runtime, prepare_tensorflow, start_tensorflow
from resnet.comm.self_check import EXIT_UNAVAILABLE, Numbers, Trial
from resnet.comm.world import World
from resnet.config.execution import FastPaths
from resnet.config.resolved import DataFacts
from resnet.config.train import TrainConfig
from resnet.errors import EXIT_CRASH, UserError
from resnet.model.variables import initial_weights
from resnet.parts.backbones import register_backbone
from resnet.parts.layers import Layers, Tensor, Unit
from resnet.training.setup.resolve import resolve
from resnet.training.state import TrainState

_BATCH, _SIDE, _CLASSES, _STEPS = 8, 64, 8, 3


@register_backbone("trial", stages=["*"])
def _network(layers: Layers, images: Tensor) -> Tensor:
    x = layers.norm_pool("stem_norm", layers.conv("stem", images, 16, 3, 2))
    branch = [Unit("inner_norm", "inner", 16, 3, 1), Unit("outer_norm", "outer", 64, 1, 1)]
    x = layers.residual_block(Unit("shortcut_norm", "shortcut", 64, 1, 1), branch, x, x)
    x = layers.norm_relu("groups_norm", layers.grouped_conv("groups", x, 64, 3, 2, 4))
    sides, x = layers.sides(x), layers.tokens("tokens", layers.patches("patches", x, 128, 1), 8)
    attended = layers.attention(layers.dense("attention", layers.layer_norm("tokens_norm", x), 3 * 128), 2)
    return layers.token_map(layers.add(x, layers.gelu(attended)), *sides)


def numbers(trial: Trial, runtime: Runtime, seed: int = 0) -> Numbers:
    """At a rate of 0 the weights stay, and the optimiser's velocity holds a sum of the gradients."""
    from resnet.comm.collectives import SingleRank
    from resnet.inputs.augmentation import batched_draws
    from resnet.inputs.pipeline import Batch
    from resnet.training.trainer import OPTIMIZER, PendingStep, Trainer

    shape = {"architecture": "trial", "image_size": _SIDE, "batch_size": _BATCH, "data_format": trial.data_format}
    learning = {"loss": "bce", "lr": 0, "warmup": 0, "weight_decay": 0, "batch_norm_decay": 0.5}
    learning |= {"rotate": True, "color_jitter": True}  # The step runs these too.
    config = TrainConfig(**shape, **learning, precision=trial.precision, xla=True, cpu_kernels="tensorflow")
    inputs = resolve(config, DataFacts(1, _CLASSES), 1).inputs  # These leave the augmentations to the step.
    run = resolve(config, DataFacts(1, _CLASSES), 1, runtime)
    weights = {MODEL + name: value for name, value in initial_weights(run.spec, seed).items()}
    state = TrainState(loss_scale=256 if trial.precision == "float16" else 1)
    trainer = Trainer(replace(run, inputs=inputs), weights, state, SingleRank())

    random = np.random.default_rng(seed)
    started: list[PendingStep] = []
    for step in range(_STEPS):  # A CUDA graph is recorded in one step and replayed in the next.
        # The colours tell the labels. A gradient without such a signal would be mostly rounding noise.
        labels = random.random((_BATCH, _CLASSES)) < 0.5
        pixels = random.integers(0, 96, (_BATCH, _SIDE, _SIDE, 3)) + 128 * labels[:, None, None, :3]
        positions = step * _BATCH + np.arange(_BATCH)
        batch = Batch(
            pixels.astype(np.uint8), labels.astype(np.float32), positions, {}, 0, batched_draws(inputs, positions)
        )
        started.append(trainer.start([batch], np.ones(_CLASSES, bool), after=started[-1] if started else None))
    found = {"the loss": np.array([trainer.finish(each).cost for each in started])}
    for name, value in trainer.state_dict().items():
        if name.startswith(OPTIMIZER):
            found[f"the gradient of {name.split('/', 2)[2]}"] = value
        elif "/moving_" in name:
            found[name.removeprefix(MODEL)] = value
    return found


def main(request: str, output: str) -> None:
    device, local_rank, flags, fast = json.loads(request)
    trial, paths, world = Trial(**flags), FastPaths(**fast), World()
    world.local_rank = local_rank
    prepare_tensorflow(world, device)
    try:
        runtime = replace(start_tensorflow(world, paths), paths=paths)
    except Exception as error:  # Another process may have the card to itself.
        _fail(error, EXIT_UNAVAILABLE)
    if device == "gpu" and not runtime.gpu:
        _fail("a second process finds no GPU", EXIT_UNAVAILABLE)
    import tensorflow as tf

    if trial.deterministic:
        tf.config.experimental.enable_op_determinism()
    try:
        np.savez(output, **numbers(trial, runtime))  # type: ignore[arg-type]
    except UserError:
        _fail("the card's memory is full", EXIT_UNAVAILABLE)
    except tf.errors.OpError as error:
        # This leaves out TensorFlow's traceback.
        _fail(error.message.rpartition("\n\n")[2].partition("[[")[0], EXIT_CRASH)


def _fail(why: object, status: int) -> NoReturn:
    print(" ".join(str(why).split()), file=sys.stderr)
    sys.exit(status)


if __name__ == "__main__":
    main(*sys.argv[1:])
