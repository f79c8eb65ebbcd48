"""Counts a model's floating-point operations with TensorFlow's profiler."""

from typing import Any

import tensorflow as tf

from tff_fl import private_api

_OPAQUE = (
    "While",
    "StatelessWhile",
    "If",
    "StatelessIf",
    "PartitionedCall",
    "StatefulPartitionedCall",
)


def forward_operations(model: tf.keras.Model, x_spec: Any) -> int:
    """Those of predicting one example. `x_spec` is that of a batch's inputs."""
    one = tf.nest.map_structure(
        lambda spec: tf.TensorSpec([1, *spec.shape[1:]], spec.dtype), x_spec
    )
    if not all(spec.shape.is_fully_defined() for spec in tf.nest.flatten(one)):
        raise ValueError("Operations can be counted only for examples of a fixed shape.")
    with private_api.eagerly():
        graph = tf.function(lambda x: model(x, training=False)).get_concrete_function(one).graph
    if hidden := next((op for op in graph.get_operations() if op.type in _OPAQUE), None):
        raise ValueError(f"The profiler cannot count the operations inside {hidden.name}.")
    options = tf.compat.v1.profiler.ProfileOptionBuilder.float_operation() | {"output": "none"}
    return int(tf.compat.v1.profiler.profile(graph, cmd="op", options=options).total_float_ops)
