"""Layers that make new units from a kernel: Dense, convolutions, Embedding and adapters."""

import re
from typing import Any

import tensorflow as tf

from tff_fl.slicing import axes
from tff_fl.slicing.adapter import Adapter
from tff_fl.slicing.axes import Axis
from tff_fl.slicing.layer_call import Call, CannotFollow, axes_in
from tff_fl.slicing.layers.channels import (
    channels_of,
    is_channels_first,
    output_with,
    split_into_groups,
)
from tff_fl.slicing.layers.elementwise import activated
from tff_fl.slicing.recipes import Layer

layers = tf.keras.layers

_EQUATION = re.compile(r"(\.{3}|)([a-zA-Z]+)(\.{3}|),([a-zA-Z]+)->\1([a-zA-Z]+)\3")


def _dense(layer: Layer, call: Call) -> Any:
    *leading, features = call.inputs[0]
    units = call.units(layer.units, "units")
    call.weight(layer.kernel, features, units)
    call.weight(layer.bias, units)
    call.sums_over(layer.kernel)
    return activated(call, layer.activation, (*leading, units))


def _embedding(layer: Layer, call: Call) -> Any:
    for axis in call.inputs[0]:
        call.keep_whole(axis, "takes it as tokens")
    units = call.units(layer.output_dim, "output_dim")
    call.weight(layer.embeddings, None, units)
    return output_with(call, units, -1)


def _convolution(layer: Layer, call: Call) -> Any:
    summed = channels_of(call, _channel_axis(layer))
    if layer.groups == 1:
        filters = call.units(layer.filters, "filters")
    else:
        by_whole_groups = layer.groups > axes.length(summed) // layer.groups
        groups, summed = split_into_groups(call, summed, layer.groups)
        size = layer.filters // layer.groups
        each = axes.fixed(size) if by_whole_groups else axes.free(size)
        filters = call.owns(axes.product(groups, each), "filters")
    call.weight(layer.kernel, *_window(layer), summed, filters)
    call.sums_over(layer.kernel, -2, _channel_axis(layer))
    return _output(layer, call, filters)


def _transposed(layer: Layer, call: Call) -> Any:
    channels = channels_of(call, _channel_axis(layer))
    filters = call.units(layer.filters, "filters")
    call.weight(layer.kernel, *_window(layer), filters, channels)
    call.sums_over(layer.kernel, -1, _channel_axis(layer))
    return _output(layer, call, filters)


def _depthwise(layer: Layer, call: Call) -> Any:
    return _output(layer, call, _depthwise_channels(layer, call))


def _separable(layer: Layer, call: Call) -> Any:
    spread = _depthwise_channels(layer, call)
    filters = call.units(layer.filters, "filters")
    call.weight(layer.pointwise_kernel, *_window(layer), spread, filters)
    # The pointwise step sums, but both are linear, and this kernel has the input's own channels.
    call.sums_over(
        layer.depthwise_kernel, -2, _channel_axis(layer), mixed_by=layer.pointwise_kernel
    )
    return _output(layer, call, filters)


def _depthwise_channels(layer: Layer, call: Call) -> Axis:
    channels = channels_of(call, _channel_axis(layer))
    call.weight(layer.depthwise_kernel, *_window(layer), channels, None)
    return axes.product(channels, axes.fixed(layer.depth_multiplier))


def _output(layer: Layer, call: Call, filters: Axis) -> Any:
    call.weight(layer.bias, filters)
    return activated(call, layer.activation, output_with(call, filters, _channel_axis(layer)))


def _channel_axis(layer: Layer) -> int:
    return -1 - layer.rank if is_channels_first(layer) else -1


def _window(layer: Layer) -> list[None]:
    return [None] * layer.rank


def _einsum_dense(layer: Layer, call: Call) -> Any:
    call.is_recent = True
    x, match = call.inputs[0], _EQUATION.fullmatch(layer.equation)
    if not match or any(len(set(term)) < len(term) for term in match.group(2, 4, 5)):
        raise CannotFollow(f"has the equation {layer.equation!r}, which cannot be followed")
    given, kernel, made = match.group(2, 4, 5)
    start = len(x) - len(given) if match[1] else 0
    before, after = x[:start], x[start + len(given) :]
    sized = made if before else made[1:]  # `output_shape` leaves out the batch.
    if len(sized) != len(layer.partial_output_shape) or not (before or made[0] == given[0]):
        raise CannotFollow("has an output_shape that does not follow its equation")

    along: dict[str, Axis] = dict(zip(given, x[start:], strict=False))
    sizes = dict(zip(sized, layer.partial_output_shape, strict=True))
    new = [letter for letter in sized if letter not in given]
    wide = [letter for letter in new if sizes[letter] > 1] or new
    for number, (letter, size) in enumerate(sizes.items()):
        if letter in wide[-1:]:
            along[letter] = call.units(size, ("output_shape", number))
        elif letter in new:
            along[letter] = axes.fixed(size, f"{call.label} cuts only the last of its new axes")
        elif size is not None:
            call.setting(along[letter], ("output_shape", number))

    call.weight(layer.kernel, *(along[letter] for letter in kernel))
    summed = [letter for letter in given if letter not in made]
    for letter in summed:
        if letter in kernel:
            call.sums_over(layer.kernel, kernel.index(letter), start + given.index(letter))
        else:
            call.keep_whole(along[letter], "reduces over it")
    # The ensemble of `blocks` would add up, and not average, a sum over two cut axes.
    call.cuts_only_one([along[letter] for letter in summed], "sums over it and another cut axis")
    if layer.bias is not None:
        spanned = made[min(map(made.index, layer.bias_axes)) :]
        bias = [along[letter] if letter in layer.bias_axes else None for letter in spanned]
        call.weight(layer.bias, *bias, *[None] * len(after))
    return activated(call, layer.activation, (*before, *(along[letter] for letter in made), *after))


def _adapter(layer: Adapter, call: Call) -> Any:
    rank, reason = call.adapter_rank(layer.rank), "has an adapter"
    for down, up in zip(layer.downs, layer.ups, strict=True):
        window = [None] * (up.kernel.shape.rank - 2)
        call.weight(down.kernel, *window, None, rank)
        call.weight(up.kernel, *window, rank, None)
        # All of its factors are equal, so any axis serves.
        call.sums_over(up.kernel, -2, within=up)
    for axis in (axis for tensor in axes_in((call.args, call.kwargs)) for axis in tensor):
        call.keep_whole(axis, reason)
    return [
        tuple(axes.fixed(size, f"{call.label} {reason}") for size in shape or ())
        for shape in call.output_shapes
    ]


RULES = {
    layers.Dense: _dense,
    layers.Embedding: _embedding,
    **dict.fromkeys([layers.Conv1D, layers.Conv2D, layers.Conv3D], _convolution),
    **dict.fromkeys(
        [layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose], _transposed
    ),
    **dict.fromkeys([layers.DepthwiseConv1D, layers.DepthwiseConv2D], _depthwise),
    **dict.fromkeys([layers.SeparableConv1D, layers.SeparableConv2D], _separable),
    layers.EinsumDense: _einsum_dense,
    Adapter: _adapter,
}
