"""Hands NumPy arrays to TensorFlow. `tf.constant` copies them twice, and runs an op."""

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework import ops


def adopted(array: np.ndarray) -> tf.Tensor:
    """A tensor that may share the memory of this array of numbers, which must then not change."""
    if not tf.executing_eagerly():
        return tf.constant(array)
    context.ensure_initialized()
    return ops.EagerTensor(array, None, None)
