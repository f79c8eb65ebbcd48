"""Makes up for the terms that a cut removes from a layer's sums."""

import collections
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tff_fl._internal.choices import RESCALE_EXPONENTS
from tff_fl.slicing import axes
from tff_fl.slicing.axes import Axis, Chain, Counts, Product
from tff_fl.slicing.layer_call import Sum
from tff_fl.slicing.layout import Layout
from tff_fl.slicing.patches import replace_call
from tff_fl.slicing.recipes import Layer, with_sublayers


def folded(
    layout: Layout, counts: Counts, narrow_weights: Sequence[Any], rescale: str
) -> list[np.ndarray]:
    """The narrow weights, with each input's factors moved into the kernel that sums over it."""
    weights = [np.asarray(weight) for weight in narrow_weights]
    for total, factors in _factors(layout, counts, rescale):
        kernel = weights[total.kernel]
        scaled = kernel * _along(factors, total.kernel_axis, kernel.ndim)
        weights[total.kernel] = scaled.astype(kernel.dtype)
    return weights


def full_size_factors(
    layout: Layout, counts: Counts, rescale: str
) -> Iterator[tuple[Sum, np.ndarray]]:
    """Each sum's factors, shaped to multiply the full model's kernel."""
    for total, factors in _factors(layout, counts, rescale, full_size=True):
        yield total, _along(factors, total.kernel_axis, len(layout.shapes[total.kernel]))


def scale_inputs(layout: Layout, counts: Counts, model: tf.keras.Model, rescale: str) -> None:
    """Replaces `call` on the summing layers."""
    holders = collections.defaultdict(list)
    for layer in with_sublayers(model)[1:]:
        for weight in layer.weights if layer.built else ():
            holders[id(weight), type(layer).__name__].append(layer)
    weights = model.weights
    scales: dict[Layer, dict[int, np.ndarray]] = collections.defaultdict(dict)
    for total, factors in _factors(layout, counts, rescale):
        layers = holders[id(weights[total.kernel]), total.layer_class]
        if not layers:
            raise ValueError(
                f"The narrow model's weight '{weights[total.kernel].name}' must belong to a "
                f"{total.layer_class} layer, as in the full model. Use the same layers in both."
            )
        scales[layers[-1]][total.input_axis] = factors
    for layer, by_axis in scales.items():
        _scale_first_input(layer, {axis: f for axis, f in by_axis.items() if (f != 1).any()})
    # Keras would go on using what it traced before.
    model.train_function = model.test_function = model.predict_function = None


def _factors(
    layout: Layout, counts: Counts, rescale: str, full_size: bool = False
) -> Iterator[tuple[Sum, np.ndarray]]:
    if not isinstance(rescale, str) or rescale not in RESCALE_EXPONENTS:
        raise ValueError(f"Unknown rescale {rescale!r}. Use one of {', '.join(RESCALE_EXPONENTS)}.")
    for total in layout.sums:
        axis = layout.weights[total.kernel][total.kernel_axis]
        yield total, _ratios(axis, counts, full_size) ** RESCALE_EXPONENTS[rescale]


def _ratios(axis: Axis, counts: Counts, full_size: bool) -> np.ndarray:
    """Full over kept units, for each entry of the narrow axis or the full one."""
    if isinstance(axis, Chain | Product):
        parts = [_ratios(part, counts, full_size) for part in axis.parts]
        return (
            np.concatenate(parts) if isinstance(axis, Chain) else functools.reduce(np.kron, parts)
        )
    kept = axes.narrow_size(axis, counts)
    return np.full(axes.length(axis) if full_size else kept, axes.length(axis) / kept)


def _along(factors: np.ndarray, axis: int, rank: int) -> np.ndarray:
    return factors.reshape([-1] + [1] * (rank - 1 - axis % rank))


def _scale_first_input(layer: Layer, by_axis: Mapping[int, np.ndarray]) -> None:
    # Starting from the class's own method means that scaling twice does not compound.
    vars(layer).pop("call", None)
    if not by_axis:
        return

    def call(inputs: Any, *args: Any, **kwargs: Any) -> Any:
        first, *states = tf.nest.flatten(inputs)
        scaled = tf.nest.pack_sequence_as(inputs, [_scaled(first, by_axis), *states])
        return vars(call)["unscaled"](scaled, *args, **kwargs)

    vars(call)["unscaled"] = layer.call
    replace_call(layer, call)


@tf.autograph.experimental.do_not_convert
def _scaled(x: tf.Tensor, by_axis: Mapping[int, np.ndarray]) -> tf.Tensor:
    mask = getattr(x, "_keras_mask", None)  # Attention reads it from the tensor itself.
    for axis, factors in by_axis.items():
        if (factors == factors[0]).all():
            x = x * tf.constant(factors[0], x.dtype)
        else:
            # A grouped convolution's kernel spans one group of its input's channels.
            per_channel = np.tile(factors, x.shape[axis] // len(factors))
            x = x * tf.constant(_along(per_channel, axis, x.shape.rank), x.dtype)
    if mask is not None:
        x._keras_mask = mask
    return x
