"""Papers' models with their authors' pixels and initial weights, on which their figures depend."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tff_fl.models.factories import cnn, cnn_wide, two_nn

initializers, layers = tf.keras.initializers, tf.keras.layers
# A config, so that each layer gets an initializer of its own: a shared one repeats its numbers.
_TUTORIALS_WEIGHTS = {
    "kernel_initializer": {"class_name": "TruncatedNormal", "config": {"stddev": 0.1}}
}


def two_nn_centred(input_shape: Sequence[int], num_classes: int) -> tf.keras.Model:
    """`two_nn`, with the pixels and the initial weights of `cnn_centred`."""
    return _centred(two_nn(input_shape, num_classes), _TUTORIALS_WEIGHTS)


def cnn_centred(input_shape: Sequence[int], num_classes: int) -> tf.keras.Model:
    """`cnn` as in TensorFlow's MNIST tutorial of 2016, from which McMahan et al. took it.

    It maps pixels to -0.5..0.5, and draws its kernels from a truncated normal of deviation 0.1.
    """
    return _centred(cnn(input_shape, num_classes), _TUTORIALS_WEIGHTS)


def cnn_centred_keras(input_shape: Sequence[int], num_classes: int) -> tf.keras.Model:
    """`cnn` with the pixels of `cnn_centred`, and with Keras's initial weights."""
    return _centred(cnn(input_shape, num_classes), {})


def cnn_wide_torch(input_shape: Sequence[int], num_classes: int) -> tf.keras.Model:
    """`cnn_wide` with PyTorch's initial weights and biases: uniform within 1 / sqrt(inputs)."""

    def uniform(inputs: int) -> dict[str, Any]:
        bound = inputs**-0.5
        names = "kernel_initializer", "bias_initializer"
        return {name: initializers.RandomUniform(-bound, bound) for name in names}

    return _redrawn(cnn_wide(input_shape, num_classes), uniform)


def _centred(model: tf.keras.Model, weights: dict[str, Any]) -> tf.keras.Model:
    return _redrawn(model, lambda _: weights, layers.Rescaling(1, -0.5, name="centre"))


def _redrawn(
    model: tf.keras.Model,
    for_inputs: Callable[[int], dict[str, Any]],
    *first: tf.keras.layers.Layer,
) -> tf.keras.Model:
    """Copies a Sequential model, with the initializers that suit the inputs of a layer's units."""
    stack = [layers.Input(model.input_shape[1:], name="x"), *first]
    for layer in model.layers:
        own = for_inputs(math.prod(layer.kernel.shape[:-1])) if layer.weights else {}
        stack.append(type(layer).from_config(layer.get_config() | own))
    return tf.keras.Sequential(stack, name=model.name)
