"""Gossip's nodes: their first weights, their training, and the mixing of their weights."""

import dataclasses
import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tff_fl._internal.choices import NODE_INITS
from tff_fl._internal.tensors import bytes_of
from tff_fl.client.finite import all_finite, chosen, zeros_unless
from tff_fl.client.model import ClientModel, counting_fold
from tff_fl.client.optimizers import ClientOptimizer
from tff_fl.client.spec import Delta, ModelSpec, ModelWeights, build_model
from tff_fl.rounds.server import GRAPH_LIMIT, constants_of
from tff_fl.slicing.operations import Cost, training_cost


class Node(NamedTuple):
    """What a node carries from round to round."""

    weights: Any  # A `Delta`: frozen weights are the same everywhere.
    optimizer: Any


class NodeInput(NamedTuple):
    weights: ModelWeights
    optimizer: list[Any]  # Flat, since it travels in a dataset, which would reorder a mapping.
    round: Any
    row: Any  # In the mixing matrix.


def train_node(
    spec: ModelSpec,
    optimizer: ClientOptimizer,
    model: ClientModel,
    received: NodeInput,
    client: Any,
) -> tuple[Node, Any, tf.Tensor]:
    """The trained node, its metrics' sums, and whether it was usable.

    A node that is empty or turns non-finite comes back as it began.
    """
    model.load(received.weights, spec.seed, received.round, client.id)
    variables = model.variables.trainable
    slots = tf.nest.pack_sequence_as(optimizer.start(variables), list(received.optimizer))
    before = Node(spec.changeable(received.weights), slots)
    slots, work = counting_fold(
        client.data,
        lambda state, batch, _: optimizer.step(state, variables, model.gradients(batch)),
        optimizer.rates.in_round(slots, received.round),
    )
    after, metrics = Node(spec.changeable(model.weights()), slots), model.metrics()
    usable = tf.logical_and(work.examples > 0, all_finite([after, metrics["loss"]]))
    return chosen(usable, after, before), zeros_unless(usable, metrics), usable


def node_costs(spec: ModelSpec, optimizer: ClientOptimizer, x_spec: Any) -> Callable[..., Cost]:
    """What a node's training costs, which is the same for all nodes and rounds."""
    cost = training_cost([spec.keras_model], x_spec)
    slots = optimizer.slot_bytes(spec.variables.trainable)
    return lambda *_: dataclasses.replace(cost, fixed_bytes=cost.fixed_bytes + slots)


def repeated(values: Any, nodes: int) -> Any:
    return tf.nest.map_structure(lambda v: tf.broadcast_to(v, [nodes, *v.shape]), values)


def first_weights(spec: ModelSpec, nodes: int, init: str) -> Callable[[Delta], Delta]:
    """A TensorFlow function from the seed's one model to every node's."""
    if init not in NODE_INITS:
        raise ValueError(f"init is {init!r}; use 'shared', 'independent' or 'scaled'.")
    if init == "shared" or nodes == 1:
        return lambda weights: repeated(weights, nodes)
    size = nodes * bytes_of(spec.variables.trainable)
    if size > GRAPH_LIMIT:
        raise ValueError(
            f"{nodes} independent models take {size / 2**30:.1f} GiB and a TFF computation holds "
            "under 2. Use init='shared', or fewer nodes."
        )
    if init == "independent":
        warnings.warn(
            f"Mixing {nodes} independent initialisations shrinks the weights by a factor of "
            f"{math.sqrt(nodes):.1f}, which can stall training. Use init='shared' or 'scaled'.",
            stacklevel=4,
        )
    seeds = np.random.SeedSequence(spec.seed).generate_state(nodes).tolist()
    models = [build_model(spec.model_fn, seed).trainable_variables for seed in seeds]
    stacks = [tf.stack(versions) for versions in zip(*models, strict=True)]
    if init == "scaled":
        # What every node starts with, such as a norm's scale of 1, does not shrink.
        stacks = [
            tf.where(tf.reduce_all(stack == stack[0], 0), stack, stack * math.sqrt(nodes))
            for stack in stacks
        ]
    trainable = constants_of(stacks)
    return lambda weights: Delta(trainable(), repeated(weights.statistics, nodes))


def mixed(matrix: np.ndarray, stacks: Delta) -> tuple[Delta, Delta, tf.Tensor]:
    """The mixed stacks, their mean, and the nodes' root-mean-square distance from that mean."""
    nodes, entries = len(matrix), np.nonzero(matrix)
    sparse = tf.SparseTensor(np.transpose(entries), matrix[entries], matrix.shape)

    def mix(stack: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        # Measured from one node, so that rounding cannot move nodes that already agree.
        origin = stack[0]
        offsets = tf.reshape(stack - origin, [nodes, -1])
        offsets = tf.sparse.sparse_dense_matmul(tf.cast(sparse, stack.dtype), offsets)
        offsets = tf.reshape(offsets, [nodes, *stack.shape[1:]])
        mean = tf.reduce_mean(offsets, 0)
        squares = tf.cast(tf.reduce_sum(tf.math.squared_difference(offsets, mean)), tf.float64)
        return origin + offsets, origin + mean, squares

    results = list(map(mix, tf.nest.flatten(stacks)))
    new, mean, squares = (tf.nest.pack_sequence_as(stacks, r) for r in zip(*results, strict=True))
    return new, mean, tf.sqrt(tf.add_n(squares.trainable) / nodes)
