"""Gives a Keras classifier the loss that suits its output."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from ..cli.user_code import output_shape_of
from .measures import Measures, Outputs

if TYPE_CHECKING:
    from tff_fl.data import FederatedData


def classifier_fn(
    build: Callable[[], Any], data: "FederatedData", measures: Measures
) -> Callable[[], Any]:
    import tensorflow as tf

    model = build()
    shape, classes = output_shape_of(model, data.input_shape), data.num_classes
    if shape != (classes,) and (shape, classes) != ((1,), 2):
        raise ValueError(
            f"The model's output has shape {shape}, and the data's {classes} classes need "
            f"{(classes,)}. Give its last layer the factory's num_classes units."
        )
    binary = shape != (classes,)
    outputs = _outputs_under_stress(model, data.input_shape)
    logits = bool(((outputs < 0) | (outputs > 1)).any())
    if not (binary or logits or np.allclose(outputs.sum(-1), 1, atol=1e-2)):
        raise ValueError(
            "The model ends in a sigmoid, which suits no choice among classes. End it in a "
            "softmax, or in no activation."
        )

    def loss() -> Any:
        if binary:
            return tf.keras.losses.BinaryCrossentropy(from_logits=logits)
        return tf.keras.losses.SparseCategoricalCrossentropy(from_logits=logits)

    def accuracy() -> Any:
        if binary:
            return tf.keras.metrics.BinaryAccuracy("accuracy", threshold=0 if logits else 0.5)
        return tf.keras.metrics.SparseCategoricalAccuracy("accuracy")

    meaning = Outputs(by_class=not binary, logits=logits)
    return measures.model_fn(build, data.train.element_spec, meaning, loss, [accuracy])


def _outputs_under_stress(model: Any, input_shape: tuple[int, ...]) -> np.ndarray:
    """Outputs for wild inputs and biases, which only a softmax or a sigmoid keeps within 0 and 1.

    There are too many ways to write those to read them from the last layer.
    """
    random, weights, outputs = np.random.default_rng(0), model.get_weights(), []
    for scale in 1, 1, 3, 3, 10, 10:
        for weight in model.trainable_weights:
            if weight.shape.rank < 2:
                weight.assign(scale * random.normal(size=weight.shape).astype(weight.dtype.name))
        inputs = scale**2 * random.normal(size=(4, *input_shape)).astype(np.float32)
        outputs.append(np.asarray(model(inputs, training=False)))
    model.set_weights(weights)
    stacked = np.concatenate(outputs)
    return stacked[np.isfinite(stacked).all(-1)]
