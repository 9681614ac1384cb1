"""Write the two programs of a one-rank step as StableHLO, with the numbers that the step gives on a CPU."""

import argparse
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
from resnet.model.matmul import tensor_float_32
from resnet.training.setup.resolve import resolve
from resnet.training.state import TrainState
from resnet.training.trainer import MicroBatch, Scalars, StepInputs, Trainer


def export_step(options: argparse.Namespace) -> None:
    folder = options.folder
    folder.mkdir(parents=True, exist_ok=True)
    for precision in options.precisions:
        trainer = _trainer(options, precision)
        for batch in options.batches:
            (folder / program_name(precision, batch)).write_text(_gradient_program(trainer, batch))
        # The check does without TF32, and can be strict.
        (folder / program_name(precision, "check")).write_text(_gradient_program(trainer, CHECK_BATCH, tf32=False))
    _export_update(options, _trainer(options, "float32"))
    print(f"Wrote {folder}")


def _trainer(options: argparse.Namespace, precision: str) -> Trainer:
    network = {name: getattr(options, name) for name in ("resnet_size", "width", "image_size")}
    config = TrainConfig(**network, precision=precision, warmup=0, lr=1.0, batch_size=CHECK_BATCH)
    run = resolve(config, DataFacts(1, options.class_num), 1, Runtime(threads=1, gpu="GPU:0"))
    weights = {MODEL + name: value for name, value in make_weights(run.spec).items()}
    return Trainer(run, weights, TrainState(), SingleRank())


def _inputs(trainer: Trainer) -> StepInputs:
    return trainer.step_inputs(np.ones(trainer.network.spec.class_num, np.float32))


def _traced(function: Callable[..., Any], *arguments: Any) -> Any:
    arguments = tf.nest.map_structure(tf.constant, arguments)
    return tf.function(function, jit_compile=True, autograph=False).get_concrete_function(*arguments)


def _text(traced: Any, platform: str | None = None) -> str:
    return str(compiler_ir.from_concrete_function(traced)(stage="stablehlo", platform_name=platform))


def _gradient_program(trainer: Trainer, batch: int, tf32: bool = True) -> str:
    def gradients(weights: dict[str, tf.Tensor], images: tf.Tensor, labels: tf.Tensor, *inputs: tf.Tensor) -> Any:
        by_name = trainer.forward_backward(weights, MicroBatch(images, labels), StepInputs(*inputs))
        return trainer.network.packing.pack(by_name)

    arguments = trainer.weights(), *make_batch(trainer.network.spec, batch), *_inputs(trainer)
    with tensor_float_32(tf32 and trainer.run.paths.tf32):
        return _text(_traced(gradients, *arguments), "GPU")


def _export_update(options: argparse.Namespace, trainer: Trainer) -> None:
    network, inputs = trainer.network, _inputs(trainer)
    means = trainer.weights() | {"loss": np.float32(0), "plain_loss": np.float32(0)}
    update = _traced(
        lambda means, scalars: trainer.update(means, StepInputs(None, scalars)), means, inputs.scalar_vector
    )
    (options.folder / "update.mlir").write_text(_text(update))

    slots = {"weights": network.variables, "norm": {"": trainer.last_norm}, **trainer.optimizer.slots}
    names = {id(variable.handle): (slot, group) for slot in slots for group, variable in slots[slot].items()}
    state = [names[id(handle)] for handle in update.captured_inputs]
    before = [slots[slot][group].numpy() for slot, group in state]
    figures, _ = trainer.enqueue([MicroBatch(*make_batch(network.spec, CHECK_BATCH))], inputs, None)
    changes = [sample(slots[slot][group].numpy() - old) for (slot, group), old in zip(state, before, strict=True)]
    np.savez(options.folder / "expected.npz", figures=figures, changes=changes)

    group_of, spec = network.packing.group_of, network.spec
    Manifest(
        network={name: getattr(spec, name) for name in ("depth", "width", "image_size", "class_num")},
        groups={group: [name for name in group_of if group_of[name] == group] for group in sorted(network.variables)},
        state=state,
        scalars=dict(zip(Scalars._fields, inputs.scalar_vector.tolist(), strict=True)),
    ).write(options.folder)
