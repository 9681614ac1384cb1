"""Compare a layer's outputs and gradients with another's."""

import numpy as np
import tensorflow as tf


def slope_for(output):
    return np.random.default_rng(1).normal(size=output.shape)


def with_gradients(function, *inputs, dtype="float32"):
    inputs = [tf.constant(value, dtype) for value in inputs]
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        outputs = tf.nest.flatten(function(*inputs))
    return [*outputs, *tape.gradient(outputs[0], inputs, slope_for(outputs[0]).astype(dtype))]


def assert_close(found, exact, tolerance):
    for one, expected in zip(found, exact, strict=True):
        np.testing.assert_allclose(one, expected, atol=tolerance * np.abs(expected).max())
