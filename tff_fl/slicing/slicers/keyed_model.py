"""A keyed client's Keras model: the server's, with shorter tables and renumbered tokens."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tff_fl._internal import autograph, private_api
from tff_fl._internal.tensors import places_among
from tff_fl.slicing.patches import replace_call
from tff_fl.slicing.slicers.keys import KeyedTable
from tff_fl.slicing.tables import Table

_STOCK = tf.keras.layers.Embedding, tf.keras.layers.Dense


def shorten(
    model: tf.keras.Model, tables: Sequence[KeyedTable], tier: int, keys: list[tf.Tensor] | None
) -> None:
    """Gives a fresh model's tables the tier's rows. Without keys it serves only for counting."""
    weights, shapes = model.weights, dict[int, list[int]]()
    layers = [layer for layer in private_api.all_layers(model) if type(layer) in _STOCK]
    for number, keyed in enumerate(tables):
        table, size = keyed.table, keyed.size(tier)
        own = weights[next(iter(table.axes))]
        layer = next(x for x in layers if any(weight is own for weight in x.weights))
        if table.reader is None:
            layer.units = size
        elif not table.is_embedding:
            held = keys[number] if keys else list(range(size))
            replace_call(layer, _reading_columns(layer.call, held, table.rows))
        else:
            layer.input_dim = size
            if keys:
                replace_call(layer, _reading_rows(layer.call, keyed, keys[number]))
        for at, axis in table.axes.items():
            shapes.setdefault(at, list(weights[at].shape))[axis] = size
    for at, shape in shapes.items():
        private_api.give_shape(model, weights[at], shape)


def require_separable(whole: tf.keras.Model, table: Table, size: int, x_spec: Any) -> None:
    """Refuses a model in which some of the table's rows cannot do without the others."""
    for at, axis in table.axes.items() if size < table.rows else ():
        weight = whole.weights[at]
        if axis in np.ravel(getattr(weight.constraint, "axis", [])) % weight.shape.rank:
            raise ValueError(
                f"The constraint of {weight.name} takes a norm across rows, and a client holds "
                "only some. Give it the other axis, or leave it out."
            )
    if table.is_embedding and not table.outputs and _is_read_otherwise(whole, table.reader, x_spec):
        raise ValueError(
            f"Something besides {table.name!r} reads its table, such as a Lambda. Write a tied "
            "output as a layer that holds the Embedding, as docs/keys.md shows."
        )


def require_shorter_outputs(short: tf.keras.Model, table: Table, size: int, x_spec: Any) -> None:
    """Refuses an output layer that does not follow the table's number of rows."""
    fault = (
        f"The model does not run with {size} of the {table.rows} rows of {table.name!r}. Its "
        "output layer must give a column for each row of the table that it holds, and take their "
        "number from the table's shape."
    )
    try:
        trace = autograph.traced(lambda x: short(x, training=False), x_spec)
    except (ValueError, tf.errors.InvalidArgumentError) as error:
        raise ValueError(fault) from error
    outputs = tf.nest.flatten(trace.structured_outputs)
    if any(outputs[at].shape[-1] != size for at in table.outputs):
        raise ValueError(fault)


def _is_read_otherwise(model: tf.keras.Model, embedding: Any, x_spec: Any) -> bool:
    """Whether the model reads an Embedding's table even if that layer does not."""

    def nothing(tokens: tf.Tensor) -> tf.Tensor:
        shape = tf.concat([tf.shape(tokens), [embedding.output_dim]], 0)
        zeros = tf.zeros(shape, embedding.compute_dtype)
        return tf.ensure_shape(zeros, [*tokens.shape, embedding.output_dim])

    replace_call(embedding, nothing)
    try:
        trace = autograph.traced(lambda x: model(x, training=False), x_spec)
    finally:
        del vars(embedding)["call"]
    return any(each is embedding.embeddings.handle for each in trace.captured_inputs)


def _reading_rows(look_up: Callable[..., Any], keyed: KeyedTable, keys: tf.Tensor) -> Any:
    """An Embedding's call, for a table of the rows `keys`."""

    @tf.autograph.experimental.do_not_convert
    def call(inputs: tf.Tensor) -> tf.Tensor:
        places, is_held = keyed.places_of(keys, inputs)
        rows = look_up(places)
        return rows if is_held is None else rows * tf.cast(is_held, rows.dtype)[..., tf.newaxis]

    return call


def _reading_columns(multiply: Callable[..., Any], keys: Any, words: int) -> Any:
    """A Dense layer's call, for a kernel of the rows `keys`."""

    @tf.autograph.experimental.do_not_convert
    def call(bags: tf.Tensor | tf.SparseTensor) -> tf.Tensor:
        own = tf.convert_to_tensor(keys)
        if not isinstance(bags, tf.SparseTensor):
            columns = tf.gather(bags, tf.minimum(own, words - 1), axis=-1)
            return multiply(columns * tf.cast(own < words, columns.dtype))
        places, is_held = places_among(own, tf.cast(bags.indices[:, -1], tf.int32))
        entries = tf.concat([bags.indices[:, :-1], tf.cast(places, tf.int64)[:, tf.newaxis]], 1)
        values = bags.values * tf.cast(is_held, bags.dtype)
        columns = tf.scatter_nd(entries, values, tf.concat([bags.dense_shape[:-1], own.shape], 0))
        return multiply(tf.ensure_shape(columns, [*bags.shape[:-1], *own.shape]))

    return call
