"""Tensors' shapes, with no op where tracing already knows them: each op costs build time."""

from typing import Any

import tensorflow as tf


def with_shape(value: Any, shape: Any) -> tf.Tensor:
    """`tf.ensure_shape`."""
    tensor = tf.convert_to_tensor(value)
    if tensor.shape.is_fully_defined() and tensor.shape.is_compatible_with(shape):
        return tensor
    return tf.ensure_shape(tensor, shape)
