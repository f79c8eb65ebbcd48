"""Runs a Keras model on tensors in place of its variables, so that gradients reach the tensors."""

import contextlib
from collections.abc import Iterator, Sequence

import tensorflow as tf

from tff_fl import private_api


@contextlib.contextmanager
def substituted(model: tf.keras.Model, tensors: Sequence[tf.Tensor]) -> Iterator[None]:
    """`tensors` stand for the model's trainable variables."""
    variables = model.trainable_variables
    tensor_of = dict(zip(map(id, variables), tensors, strict=True))
    places = [
        (vars(layer), name, value)
        for layer in private_api.all_layers(model)
        for name, value in vars(layer).items()
        if id(value) in tensor_of
    ]
    found = {id(value) for _, _, value in places}
    if hidden := [variable.name for variable in variables if id(variable) not in found]:
        raise ValueError(
            f"The model cannot run with other weights, because {hidden[0]} is not an attribute of "
            "its layer. Keep it as one, as in self.kernel = self.add_weight(...)."
        )
    try:
        for attributes, name, variable in places:
            attributes[name] = tensor_of[id(variable)]
        yield
    finally:
        for attributes, name, variable in places:
            attributes[name] = variable
