"""Trains any model's products in bfloat16, and leaves the model itself in float32.

Keras's policy belongs to a layer from its making, so it would not reach a model from a file, and
it would stay in the saved one. On every layer it would also round a table's ids, and break a
user's layer that mixes its input with float32. So we lend it only to the layers that gain from it.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tff_fl._internal import attributes, private_api
from tff_fl._internal.choices import PRECISIONS
from tff_fl.slicing.patches import calls_wrapped

_layers = tf.keras.layers
_PRODUCTS = _layers.Dense, _layers.EinsumDense, _layers.Conv1D, _layers.Conv2D


def require_precision(model: tf.keras.Model, precision: str) -> None:
    """Refuses an unknown precision, and one that would change nothing in this model."""
    if precision not in PRECISIONS:
        raise ValueError(f"precision is {precision!r}; give {' or '.join(map(repr, PRECISIONS))}.")
    if precision != "float32" and not _products(model):
        raise ValueError(
            f"The precision {precision} applies to Keras's Dense, Conv1D, Conv2D and attention "
            "layers in float32, and this model has none. Leave it out."
        )


def products_in(precision: str, model: tf.keras.Model) -> contextlib.AbstractContextManager[None]:
    """Within it, the model's dense and convolutional layers multiply in this precision."""
    return calls_wrapped(_products(model) if precision == "bfloat16" else [], _in_bfloat16)


def _products(model: tf.keras.Model) -> list[tf.keras.layers.Layer]:
    layers = private_api.all_layers(model)
    return [x for x in layers if type(x) in _PRODUCTS and x.dtype_policy.name == "float32"]


def _in_bfloat16(layer: tf.keras.layers.Layer, call: Callable[..., Any], inputs: Any) -> Any:
    """Calls the layer as `mixed_bfloat16` does, but with its activation and result in float32."""
    if not isinstance(inputs, tf.Tensor):  # Sparse products have no such kernels.
        return call(inputs)
    narrow = functools.partial(tf.cast, dtype=tf.bfloat16)
    activation = layer.activation
    lent = private_api.computing_in(tf.bfloat16) | {
        "kernel": narrow(layer.kernel),
        "bias": None if layer.bias is None else narrow(layer.bias),
    }
    if activation is not tf.keras.activations.relu:  # That one is exact, and oneDNN fuses it.
        lent["activation"] = lambda sums: activation(tf.cast(sums, tf.float32))
    with attributes.replaced((layer, name, value) for name, value in lent.items()):
        return tf.cast(call(narrow(inputs)), tf.float32)
