"""Changes what a built layer computes, past Keras's tracking of attributes.

A new layer in the graph would reorder the model's weights.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tff_fl._internal import attributes


def calls_wrapped(
    layers: Sequence[tf.keras.layers.Layer], wrapper: Callable[..., Any]
) -> contextlib.AbstractContextManager[None]:
    """Within it, each of these layers computes `wrapper(layer, its own call, inputs)`."""
    return attributes.replaced((x, "call", functools.partial(wrapper, x, x.call)) for x in layers)


def replace_call(layer: tf.keras.layers.Layer, call: Callable[..., Any]) -> None:
    """Changes what one layer computes, for good."""
    # Wrappers read the signature to decide whether to pass `training` and `mask`.
    vars(call)["__signature__"] = inspect.signature(layer.call)
    vars(layer)["call"] = call


def replace_innermost_call(layer: tf.keras.layers.Layer, call: Callable[..., Any]) -> None:
    """Works like `replace_call`, but inside any scaling of the layer's input."""
    if hasattr(scaling := layer.call, "unscaled"):
        scaling.unscaled = call
    else:
        replace_call(layer, call)
