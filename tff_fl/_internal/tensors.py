"""Names for nests of tensors, cheap ways to make tensors, and what a traced one depends on."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework import ops

Array: TypeAlias = np.ndarray | tf.Tensor | tf.Variable
Tensors: TypeAlias = "tf.Tensor | float | Sequence[Tensors] | Mapping[str, Tensors]"
Specs: TypeAlias = "tf.TypeSpec | Sequence[Specs] | Mapping[str, Specs]"


def eagerly() -> contextlib.AbstractContextManager[None]:
    """Leaves a TensorFlow 1 graph, which `tf.init_scope` does not."""
    return context.eager_mode()


def bytes_of(tensors: Any) -> int:
    """The size of a nest of tensors, variables or specs. One of unknown shape counts as empty."""
    return sum((x.shape.num_elements() or 0) * x.dtype.size for x in tf.nest.flatten(tensors))


def with_shape(value: Any, shape: Any) -> tf.Tensor:
    """Works like `tf.ensure_shape`, with no op if tracing knows the shape. Ops cost build time."""
    tensor = tf.convert_to_tensor(value)
    if tensor.shape.is_fully_defined() and tensor.shape.is_compatible_with(shape):
        return tensor
    return tf.ensure_shape(tensor, shape)


def of_unknown_length(vector: tf.Tensor) -> tf.Tensor:
    """The same vector, whose length the trace no longer knows."""
    return tf.compat.v1.placeholder_with_default(vector, [None])


def along(vector: tf.Tensor, axis: int, rank: int) -> tf.Tensor:
    """A vector, shaped to broadcast along one axis of a tensor of this rank."""
    return vector[tuple(slice(None) if at == axis else tf.newaxis for at in range(rank))]


def places_among(ascending: tf.Tensor, values: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Each value's place in an ascending vector, or any place, and whether it is in there."""
    found = tf.searchsorted(ascending[:-1], tf.reshape(values, [-1]))
    places = tf.ensure_shape(tf.reshape(found, tf.shape(values)), values.shape)
    return places, tf.equal(tf.gather(ascending, places), values)


def summed_at(rows: tf.Tensor, places: tf.Tensor, count: Any, axis: int) -> tf.Tensor:
    """Adds a matrix's rows or columns into `count` of them. A place below 0 drops its own."""
    sums = tf.math.unsorted_segment_sum(tf.transpose(rows) if axis else rows, places, count)
    return tf.transpose(sums) if axis else sums


def adopted(array: np.ndarray) -> tf.Tensor:
    """A tensor that may share the memory of this array of numbers, which must then not change.

    `tf.constant` would copy it twice, and run an op.
    """
    if not tf.executing_eagerly():
        return tf.constant(array)
    context.ensure_initialized()
    return ops.EagerTensor(array, None, None)


def ops_behind(tensors: Iterable[tf.Tensor]) -> set[tf.Operation]:
    """The ops of a graph from which these tensors' values follow, their own included."""
    seen, waiting = set(), [tensor.op for tensor in tensors]
    while waiting:
        if (op := waiting.pop()) not in seen:
            seen.add(op)
            waiting += [tensor.op for tensor in op.inputs]
    return seen
