"""The small CNNs of federated learning papers."""

from collections.abc import Sequence

import tensorflow as tf

from tff_fl.models.shapes import checked_classes, checked_image_shape

layers = tf.keras.layers


def cnn(input_shape: Sequence[int], num_classes: int) -> tf.keras.Model:
    """The CNN of McMahan et al. 2017. Hidden layers: `conv_1`, `conv_2`, `dense`."""
    return tf.keras.Sequential(
        [
            layers.Input(checked_image_shape("cnn", input_shape, smallest=4), name="x"),
            layers.Conv2D(32, 5, padding="same", activation="relu", name="conv_1"),
            layers.MaxPooling2D(name="pool_1"),
            layers.Conv2D(64, 5, padding="same", activation="relu", name="conv_2"),
            layers.MaxPooling2D(name="pool_2"),
            layers.Flatten(name="flatten"),
            layers.Dense(512, activation="relu", name="dense"),
            layers.Dense(checked_classes("cnn", num_classes), name="logits"),
        ],
        name="cnn",
    )


def cnn_dropout(input_shape: Sequence[int], num_classes: int) -> tf.keras.Model:
    """The CNN of Reddi et al. 2021. Hidden layers: `conv_1`, `conv_2`, `dense`."""
    return tf.keras.Sequential(
        [
            layers.Input(checked_image_shape("cnn_dropout", input_shape, smallest=6), name="x"),
            layers.Conv2D(32, 3, activation="relu", name="conv_1"),
            layers.Conv2D(64, 3, activation="relu", name="conv_2"),
            layers.MaxPooling2D(name="pool"),
            layers.Dropout(0.25, name="dropout_1"),
            layers.Flatten(name="flatten"),
            layers.Dense(128, activation="relu", name="dense"),
            layers.Dropout(0.5, name="dropout_2"),
            layers.Dense(checked_classes("cnn_dropout", num_classes), name="logits"),
        ],
        name="cnn_dropout",
    )


def cnn_batch_norm(input_shape: Sequence[int], num_classes: int) -> tf.keras.Model:
    """Three normalised convolutions of 32, 64 and 128 filters: `conv_1`, `conv_2`, `conv_3`."""
    stack = [layers.Input(checked_image_shape("cnn_batch_norm", input_shape, smallest=8), name="x")]
    for n, filters in enumerate((32, 64, 128), 1):
        stack += [
            layers.Conv2D(filters, 3, padding="same", use_bias=False, name=f"conv_{n}"),
            layers.BatchNormalization(momentum=0.9, epsilon=1e-5, name=f"norm_{n}"),
            layers.MaxPooling2D(name=f"pool_{n}"),
            layers.ReLU(name=f"relu_{n}"),
        ]
    head = layers.Dense(checked_classes("cnn_batch_norm", num_classes), name="logits")
    stack += [layers.Flatten(name="flatten"), head]
    return tf.keras.Sequential(stack, name="cnn_batch_norm")


def cnn_wide(input_shape: Sequence[int], num_classes: int) -> tf.keras.Model:
    """FedEcover's CNN, which maps pixels to -1..1. Hidden layers: `conv_1`, `conv_2`, `dense`."""
    return tf.keras.Sequential(
        [
            layers.Input(checked_image_shape("cnn_wide", input_shape, smallest=4), name="x"),
            layers.Rescaling(2, -1, name="centre"),
            layers.Conv2D(64, 3, padding="same", activation="relu", name="conv_1"),
            layers.MaxPooling2D(name="pool_1"),
            layers.Conv2D(128, 3, padding="same", activation="relu", name="conv_2"),
            layers.MaxPooling2D(name="pool_2"),
            layers.Flatten(name="flatten"),
            layers.Dense(2048, activation="relu", name="dense"),
            layers.Dense(checked_classes("cnn_wide", num_classes), name="logits"),
        ],
        name="cnn_wide",
    )
