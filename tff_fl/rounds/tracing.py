"""Turns TensorFlow 2 code, Keras models included, into TFF computations."""

import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_fl._internal import autograph, private_api, raw_draws
from tff_fl._internal.tensors import Specs, eagerly
from tff_fl.client.messages import Client

# For tensor arithmetic of our own, which needs none of `local_computation` and traces faster.
plain_computation = tff.tensorflow.computation

_TABLE_KEYS = (tf.string, tf.int64, tf.int32)
_TABLE_VALUES = (*_TABLE_KEYS, tf.float32, tf.float64, tf.bool)


def local_computation(
    *types: tff.Type | type | tuple[Any, ...] | dict[str, Any],
) -> Callable[[Callable[..., Any]], tff.Computation]:
    """Like `tff.tensorflow.computation`, but the function means what it would in `tf.function`.

    TFF traces under a TensorFlow 1 graph, where `==` on tensors is plain False, reads need not
    follow writes, and Keras switches the whole process to its old classes. Here none of that
    happens. The function may make Keras models and variables, or use those made before it. Each
    call of the computation gets its own copies, with the values that they had when it was traced.

        @local_computation(weights_type)
        def norm(weights):
            return tf.linalg.global_norm(weights.trainable)
    """

    def trace(function: Callable[..., Any]) -> tff.Computation:
        specs = []

        @functools.wraps(function)
        def note_specs(*args: Any, **kwargs: Any) -> tuple[()]:
            specs.append(tf.nest.map_structure(tf.type_spec_from_value, _plain((args, kwargs))))
            return ()

        tff.tensorflow.computation(note_specs, *types)

        def run(given: Any) -> Any:
            with private_api.variables_made_eagerly(), raw_draws.computation():
                return autograph.converted(function)(*given[0], **given[1])

        traced = autograph.traced(run, *specs)

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            traced.set_external_captures(list(map(_copied_into_graph, traced.captured_inputs)))
            return traced(_plain((args, kwargs)))

        return tff.tensorflow.computation(call, *types)

    return trace


def _plain(values: Any) -> Any:
    """With tuples and dicts in place of TFF's anonymous structures, which `tf.nest` cannot open."""

    def opened(value: Any) -> Any:
        if isinstance(value, tff.structure.Struct):
            return _plain(tff.structure.to_odict_or_tuple(value, recursive=False))
        return value

    return tf.nest.map_structure(opened, values)


def _copied_into_graph(captured: tf.Tensor) -> tf.Tensor:
    """TFF's graph cannot refer to an eager constant, variable or lookup table."""
    if captured.dtype.is_numpy_compatible:
        return tf.constant(captured.numpy())
    if (empty := private_api.without_value(captured)) is not None:
        return empty
    with eagerly():
        value = private_api.value_behind(captured)
        entries = _table_entries(captured) if value is None else None
    if entries is not None:
        keys, values = entries
        start = tf.lookup.KeyValueTensorInitializer(keys, values)
        return tf.lookup.StaticHashTable(start, tf.zeros([], start.value_dtype)).resource_handle
    assert value is not None
    is_zero = value.dtype != object and not value.any()
    return tf.Variable(tf.zeros(value.shape, value.dtype) if is_zero else value).handle


def _table_entries(handle: tf.Tensor) -> list[np.ndarray]:
    if handle.dtype == tf.resource:
        # A table's handle does not tell its types, and an export with the wrong ones aborts.
        for keys, values in itertools.product(_TABLE_KEYS, _TABLE_VALUES):
            with contextlib.suppress(tf.errors.OpError):
                tf.raw_ops.LookupTableFindV2(
                    table_handle=handle,
                    keys=tf.zeros([0], keys),
                    default_value=tf.zeros([], values),
                )
                exported = tf.raw_ops.LookupTableExportV2(
                    table_handle=handle, Tkeys=keys, Tvalues=values
                )
                return [part.numpy() for part in exported]
    raise TypeError(
        "A traced function uses a dataset, an iterator or another resource from outside it. It may "
        "close over constants, variables and lookup tables; pass anything else as an argument."
    )


def type_of(specs: Any) -> tff.Type:
    return tff.types.tensorflow_to_type(specs)


def type_like(tensors: Any) -> tff.Type:
    return type_of(tf.nest.map_structure(tf.TensorSpec.from_tensor, tensors))


def client_type(input_spec: Specs) -> tff.Type:
    """The type of a `Client` whose batches have this spec: `<id=int32, data=batch*>`."""
    fields = [("id", np.int32), ("data", tff.SequenceType(type_of(input_spec)))]
    return tff.types.StructWithPythonType(fields, Client)


def specs_of(tensors_type: tff.Type) -> Any:
    return tff.types.structure_from_tensor_type_tree(
        lambda tensor: tf.TensorSpec(tensor.shape, tensor.dtype), tensors_type
    )


def at_server(member: Any) -> tff.FederatedType:
    return tff.FederatedType(member, tff.SERVER)


def at_clients(member: Any) -> tff.FederatedType:
    return tff.FederatedType(member, tff.CLIENTS)


def zeros(specs: Any) -> Any:
    """An axis of unknown length is empty."""
    return tf.nest.map_structure(lambda x: tf.zeros([n or 0 for n in x.shape], x.dtype), specs)
