"""Write the three programs of a one-rank step as StableHLO, with the numbers that the step gives on a CPU."""

import argparse
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from step_files import CHECK_BATCH, Manifest, make_batch, make_weights, program_name, sample
from tensorflow.python.eager.polymorphic_function import compiler_ir

from resnet.checkpoints.file import MODEL
from resnet.comm.collectives import SingleRank
from resnet.comm.runtime import Runtime
from resnet.config.resolved import DataFacts
from resnet.config.train import TrainConfig
from resnet.training.setup.resolve import resolve
from resnet.training.state import TrainState
from resnet.training.update.learner import Learner
from resnet.training.update.step import MicroBatch, Scalars, StepInputs


def export_step(options: argparse.Namespace) -> None:
    folder = options.folder
    folder.mkdir(parents=True, exist_ok=True)
    for precision, layout in itertools.product(options.precisions, options.layouts):
        learner = _learner(options, precision=precision, data_format=layout)
        for batch in options.batches:
            (folder / program_name(precision, layout, batch)).write_text(_gradient_program(learner, batch))
        # A GPU rounds float32 products to TF32, as in training. The check does without, and can be strict.
        tf.config.experimental.enable_tensor_float_32_execution(False)
        (folder / program_name(precision, layout, "check")).write_text(_gradient_program(learner, CHECK_BATCH))
        tf.config.experimental.enable_tensor_float_32_execution(True)
    _export_update(options, _learner(options, data_format="NHWC"))
    print(f"Wrote {folder}")


def _learner(options: argparse.Namespace, **settings: Any) -> Learner:
    network = {name: getattr(options, name) for name in ("resnet_size", "width", "image_size")}
    config = TrainConfig(**network, **settings, xla=True, warmup=0, lr=1.0, batch_size=CHECK_BATCH)
    run = resolve(config, DataFacts(1, options.class_num), 1, Runtime(threads=1, gpu="GPU:0"))  # a CPU runs only NHWC
    return Learner(
        run.update,
        run.spec,
        {MODEL + name: value for name, value in make_weights(run.spec).items()},
        TrainState(),
        SingleRank(),
    )


def _inputs(learner: Learner) -> StepInputs:
    return learner.step_inputs(np.ones(learner.network.spec.class_num, np.float32))


def _traced(function: Callable[..., Any], *arguments: Any) -> Any:
    arguments = tf.nest.map_structure(tf.constant, arguments)
    return tf.function(function, jit_compile=True, autograph=False).get_concrete_function(*arguments)


def _text(traced: Any, platform: str | None = None) -> str:
    return str(compiler_ir.from_concrete_function(traced)(stage="stablehlo", platform_name=platform))


def _gradient_program(learner: Learner, batch: int) -> str:
    def gradients(weights: dict[str, tf.Tensor], images: tf.Tensor, labels: tf.Tensor, *inputs: tf.Tensor) -> Any:
        return learner.step.gradients(weights, MicroBatch(images, labels), StepInputs(inputs[0], inputs[1], None))

    arguments = learner.step.weights(), *make_batch(learner.network.spec, batch), *_inputs(learner)[:2]
    return _text(_traced(gradients, *arguments), "GPU")


def _export_update(options: argparse.Namespace, learner: Learner) -> None:
    step, network, inputs = learner.step, learner.network, _inputs(learner)
    means = step.weights() | {"loss": np.float32(0), "plain_loss": np.float32(0)}
    (options.folder / "figures.mlir").write_text(_text(_traced(step.figures, means)))
    update = _traced(
        lambda means, figures, scalars: step.update(means, figures, StepInputs(None, scalars, None)),
        *(means, step.figures(means).numpy(), inputs.scalar_vector),
    )
    (options.folder / "update.mlir").write_text(_text(update))

    slots = {"weights": network.variables, **step.optimizer.slots}
    names = {id(variable.handle): (slot, group) for slot in slots for group, variable in slots[slot].items()}
    state = [names[id(handle)] for handle in update.captured_inputs]
    before = [slots[slot][group].numpy() for slot, group in state]
    result = step([MicroBatch(*make_batch(network.spec, CHECK_BATCH))], inputs)
    changes = [sample(slots[slot][group].numpy() - old) for (slot, group), old in zip(state, before, strict=True)]
    figures = [result.loss, result.norm, result.plain_loss]
    np.savez(options.folder / "expected.npz", figures=figures, changes=changes)

    group_of, spec = network.packing.group_of, network.spec
    Manifest(
        network={name: getattr(spec, name) for name in ("depth", "width", "image_size", "class_num")},
        groups={group: [name for name in group_of if group_of[name] == group] for group in sorted(network.variables)},
        state=state,
        scalars=dict(zip(Scalars._fields, inputs.scalar_vector.tolist(), strict=True)),
    ).write(options.folder)
