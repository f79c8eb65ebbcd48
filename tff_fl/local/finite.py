"""Tells a usable result from one that would poison the server's model."""

from typing import Any

import tensorflow as tf


def all_finite(values: Any) -> tf.Tensor:
    """Also false for values so large that the server would overflow in squaring them."""
    return tf.math.is_finite(norm_of(values))


def norm_of(values: Any) -> tf.Tensor:
    halves = [tf.nn.l2_loss(tf.cast(value, tf.float32)) for value in tf.nest.flatten(values)]
    return tf.sqrt(tf.add_n(halves or [tf.zeros([])])) * 2**0.5


def has_no_nan(values: Any) -> tf.Tensor:
    reals = [value for value in tf.nest.flatten(values) if value.dtype.is_floating]
    return ~tf.reduce_any([False, *(tf.reduce_any(tf.math.is_nan(value)) for value in reals)])


def zeros_unless(condition: tf.Tensor, values: Any) -> Any:
    return tf.cond(condition, lambda: values, lambda: tf.nest.map_structure(tf.zeros_like, values))


def chosen(condition: tf.Tensor, new: Any, old: Any) -> Any:
    """`new` or `old`, in the containers of `old`."""
    flat = tf.cond(condition, lambda: tf.nest.flatten(new), lambda: tf.nest.flatten(old))
    return tf.nest.pack_sequence_as(old, flat)
