"""The real training step, fed with arrays instead of records."""

import zlib
from dataclasses import replace

import numpy as np
import tensorflow as tf

from resnet.checkpoints.file import MODEL
from resnet.comm.collectives import SingleRank
from resnet.comm.runtime import Runtime
from resnet.config.resolved import DataFacts
from resnet.config.train import TrainConfig
from resnet.inputs.pipeline import Batch
from resnet.model.kernels import library
from resnet.model.variables import kind_of, variable_shapes
from resnet.training.loss import present_classes
from resnet.training.setup.resolve import model_spec, resolve
from resnet.training.state import TrainState
from resnet.training.trainer import Trainer
from tests.support import ROOT

GOLDEN = ROOT / "tests" / "golden"

# In float32, the sets between the best and the least run the same code as the best.
KERNEL_SETS = sorted({*library.runnable_sets()[:1], *library.runnable_sets()[-1:]})


def formula_weights(spec):
    """As golden/README.md defines them."""
    weights = {}
    for name, shape in variable_shapes(spec).items():
        z = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
        if len(shape) == 4:
            value = z * np.sqrt(2 / np.prod(shape[:3])) * (0.2 if "/conv3_b2/" in name else 1)
        elif len(shape) == 2:
            value = z * np.sqrt(1 / shape[0])
        else:
            value = {"gamma": 1 + 0.1 * z, "moving_variance": np.exp(0.2 * z)}.get(kind_of(name), 0.1 * z)
        weights[name] = value.astype(np.float32)
    return weights


def formula_images(seed, count, size):
    return np.random.RandomState(seed).uniform(-1, 1, (count, size, size, 3)).astype(np.float32)


class Clones(SingleRank):
    """Ranks that all have the same batch. `sent` counts the elements of one rank's gradients."""

    def __init__(self, size):
        self.size = size
        self.sent = tf.Variable(0, dtype=tf.int64)

    def sum(self, tensor, name):
        if name.startswith("gradients"):
            self.sent.assign_add(tf.size(tensor, tf.int64))
        return tensor * self.size


def resolved_run(**settings):
    """With the defaults of ML-Images, and the layout as asked for, even on a CPU."""
    settings = {"xla": False, "compression": "none", **settings}
    return resolve(TrainConfig(**settings), DataFacts(100, 11166), 1, Runtime(1, "GPU:0"))


def make_learner(class_num=5, state=None, ranks=None, **settings):
    settings = {"resnet_size": 18, "width": 4, "batch_size": 4, "warmup": 0, **settings}
    spec = model_spec(TrainConfig(**settings), DataFacts(100, class_num))
    tensors = {MODEL + name: value for name, value in formula_weights(spec).items()}
    return Trainer(replace(resolved_run(**settings), spec=spec), tensors, state or TrainState(), ranks or SingleRank())


def random_batch(seed, count=4, class_num=5, position=0):
    generator = np.random.default_rng(seed)
    labels = (generator.random((count, class_num)) < 0.3).astype(np.float32)
    images = generator.integers(0, 256, (count, 48, 48, 3)).astype(np.float32)
    return Batch(images, labels, np.arange(count), {}, position)


def update(learner, *batches):
    present = present_classes(np.concatenate([batch.labels for batch in batches]), 0.7)
    return learner.finish(learner.start(batches, present, with_penalty=True))


def values_of(learner):
    return {name: np.array(value) for name, value in learner.state_dict().items()}
