"""Keras has a public wrapper for a metric's function, but none for a loss's."""

from collections.abc import Callable

import tensorflow as tf

from tff_fl.autograph import converted


class FunctionLoss(tf.keras.losses.Loss):
    def __init__(self, function: Callable[[tf.Tensor, tf.Tensor], tf.Tensor], name: str) -> None:
        super().__init__(name=name)
        self._function = function

    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
        return converted(self._function)(y_true, y_pred)
