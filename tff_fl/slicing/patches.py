"""Changes what a built layer computes, past Keras's tracking of attributes.

A new layer in the graph would reorder the model's weights.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf


@contextlib.contextmanager
def patched(*changes: tuple[tf.keras.layers.Layer, str, Any]) -> Iterator[None]:
    """Within it, each of these layers has the given value under the given name."""
    with contextlib.ExitStack() as undo:
        for layer, name, value in changes:
            if name in (own := vars(layer)):
                undo.callback(own.update, {name: own[name]})
            else:
                undo.callback(own.pop, name)
            own[name] = value
        yield


def calls_wrapped(
    layers: Sequence[tf.keras.layers.Layer], wrapper: Callable[..., Any]
) -> contextlib.AbstractContextManager[None]:
    """Within it, each of these layers computes `wrapper(layer, its own call, inputs)`."""
    return patched(*((x, "call", functools.partial(wrapper, x, x.call)) for x in layers))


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
