"""Gossip, or decentralised SGD: each node trains its own model, then mixes with its neighbours.

TFF has no message from client to client, so the server holds the nodes' models and routes them.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import tensorflow as tf
import tensorflow_federated as tff

from tff_fl.algorithms.assembly import described
from tff_fl.algorithms.gossip.mixing import checked_matrix, spectral_gap
from tff_fl.algorithms.gossip.nodes import (
    Node,
    NodeInput,
    first_weights,
    mixed,
    node_costs,
    repeated,
    train_node,
)
from tff_fl.client.finite import norm_of
from tff_fl.client.messages import Client, Report, UpdateSize, size_in_bytes
from tff_fl.client.model import ClientModel
from tff_fl.client.optimizers import ClientOptimizer, Optimizer, Schedule
from tff_fl.client.spec import ModelFn, ModelSpec, ModelWeights
from tff_fl.rounds import routing, server
from tff_fl.rounds.info import ProcessInfo
from tff_fl.rounds.metrics import summarised
from tff_fl.rounds.process import with_info
from tff_fl.rounds.tracing import (
    at_clients,
    client_type,
    local_computation,
    plain_computation,
    specs_of,
    type_of,
)


class GossipState(NamedTuple):
    global_model_weights: ModelWeights  # The nodes' mean.
    nodes: Node  # Every array has a row per node.
    ids: Any  # The client of each row; -1 before round 1.
    next_round: Any  # From 1.


def build_gossip(
    model_fn: ModelFn,
    *,
    client_optimizer: Optimizer,
    mixing: npt.ArrayLike,
    init: str = "shared",
    client_learning_rate_decay: float = 1.0,
    client_schedule: Schedule | None = None,
    seed: int = 0,
) -> tff.learning.templates.LearningProcess:
    """Builds gossip training.

    Node i trains from its own weights x_i to y_i, then takes x_i = sum over j of W[i, j] * y_j.
    Every cohort is the same n clients, in any order. Rows go to them in order of id.

        ring = mixing_matrix("ring", 8)
        process = build_gossip(model_fn, client_optimizer=build_sgdm(0.1), mixing=ring)
        state, metrics = process.next(process.initialize(), [Client(i, data[i]) for i in range(8)])

    Args:
      model_fn: Builds a new Keras model and returns it through a `from_keras_model`.
      client_optimizer: A `tff.learning.optimizers` optimizer. Each node keeps its own state of it.
      mixing: W, a doubly stochastic n x n matrix over a connected graph.
      init: One model for all nodes ("shared"), one each ("independent"), or one each with its
        random weights times sqrt(n) ("scaled").
      client_learning_rate_decay: Multiplies the learning rate after every round.
      client_schedule: From the round to a factor on the learning rate.
      seed: Fixes the initial weights and the dropout masks.

    Returns:
      A process whose `next` has the type
      `(<GossipState@SERVER, {Client}@CLIENTS> -> <state=GossipState@SERVER, metrics=...@SERVER>)`.
      `get_model_weights` gives the nodes' mean, and `set_model_weights` sets every node's.
    """
    facts = described(build_gossip, locals())
    matrix = checked_matrix(mixing)
    count, spec = len(matrix), ModelSpec(model_fn, seed)
    optimizer = ClientOptimizer(
        client_optimizer, client_learning_rate_decay, client_schedule, restarts=False
    )
    initial_weights, spread = server.constants_of(spec.variables), first_weights(spec, count, init)

    @plain_computation()
    def first_state() -> GossipState:
        weights = initial_weights()
        slots = repeated(optimizer.start(weights.trainable), count)
        nodes = Node(spread(spec.changeable(weights)), slots)
        mean = spec.with_changed(weights, mixed(np.eye(count), nodes.weights)[1])
        return GossipState(mean, nodes, tf.fill([count], -1), tf.constant(1))

    state_type = first_state.type_signature.result

    @local_computation(state_type, type_of(tf.TensorSpec([None], tf.int32)))
    def seat(state: GossipState, ids: tf.Tensor) -> GossipState:
        return state._replace(ids=(_checked_ids(tf.sort(ids), state.ids)))

    @plain_computation(state_type, np.int32)
    def select_node(state: GossipState, client_id: tf.Tensor) -> NodeInput:
        row = tf.searchsorted(state.ids, client_id[tf.newaxis])[0]
        node = tf.nest.map_structure(lambda stack: tf.gather(stack, row), state.nodes)
        weights = spec.with_changed(state.global_model_weights, node.weights)
        return NodeInput(weights, tf.nest.flatten(node.optimizer), state.next_round, row)

    train = _build_train(spec, optimizer, matrix, select_node.type_signature.result)
    mix = _build_mix(spec, matrix, state_type)
    initialize = tff.federated_computation(lambda: tff.federated_eval(first_state, tff.SERVER))

    @tff.federated_computation(
        initialize.type_signature.result, at_clients(client_type(spec.input_spec))
    )
    def next_round(state: tff.Value, clients: tff.Value) -> Any:
        state = tff.federated_map(seat, (state, routing.collect(clients.id)))
        trained = tff.federated_map(
            train, (routing.deliver(select_node, state, clients.id), clients)
        )
        output = tff.federated_map(mix, (state, routing.collect(trained[0], count)))
        others = {"disagreement": output[1], "spectral_gap": output[2]}
        metrics = summarised(spec, trained[1], False, others)
        return tff.learning.templates.LearningProcessOutput(output[0], metrics)

    @plain_computation(state_type, state_type.global_model_weights)
    def set_weights(state: GossipState, weights: ModelWeights) -> GossipState:
        nodes = state.nodes._replace(weights=repeated(spec.changeable(weights), count))
        return state._replace(global_model_weights=weights, nodes=nodes)

    get_weights = plain_computation(state_type)(lambda state: state.global_model_weights)
    facts["cohort_size"] = count
    facts["client_costs"] = lambda x_spec: node_costs(spec, optimizer, x_spec)
    parts = initialize, next_round, get_weights, set_weights
    return with_info(*parts, ProcessInfo(**facts), "gossip, in which each has its own model,")


def _build_train(
    spec: ModelSpec, optimizer: ClientOptimizer, matrix: np.ndarray, input_type: tff.Type
) -> tff.Computation:
    """`(<NodeInput, Client> -> <<row, Node>, Report>)`, with bytes counted along the edges."""
    edges = (matrix > 0) & ~np.eye(len(matrix), dtype=bool)

    model = ClientModel(spec.model_fn)

    @local_computation(input_type, client_type(spec.input_spec))
    def train(received: NodeInput, client: Client) -> Any:
        node, metrics, usable = train_node(spec, optimizer, model, received, client)
        down, up = (
            size_in_bytes(node.weights) * tf.gather(edges.sum(axis), received.row)
            for axis in (1, 0)
        )
        changes = list(map(tf.subtract, node.weights.trainable, received.weights.trainable))
        dropped = tf.cast(~usable, tf.int64)
        size = UpdateSize(norm_of(changes), client.id)
        # Frozen weights never travel along an edge.
        has_frozen = len(spec.statistic_positions) < len(spec.weight_specs.non_trainable)
        return (received.row, node), Report(
            metrics, down, up, dropped, size, down if has_frozen else ()
        )

    return train


def _build_mix(spec: ModelSpec, matrix: np.ndarray, state_type: tff.Type) -> tff.Computation:
    """`(<GossipState, <rows, stacked Nodes>> -> <GossipState, disagreement, spectral_gap>)`"""
    gap = spectral_gap(matrix)
    collected_specs = tf.nest.map_structure(
        lambda stack: tf.TensorSpec([None, *stack.shape[1:]], stack.dtype),
        specs_of(tff.to_type((state_type.ids, state_type.nodes))),
    )

    @plain_computation(state_type, type_of(collected_specs))
    def mix(state: GossipState, collected: Any) -> Any:
        rows, nodes = collected
        order = tf.ensure_shape(tf.math.invert_permutation(rows), [len(matrix)])
        nodes = tf.nest.map_structure(lambda stack: tf.gather(stack, order), nodes)
        weights, mean, disagreement = mixed(matrix, nodes.weights)
        state = state._replace(
            global_model_weights=spec.with_changed(state.global_model_weights, mean),
            nodes=nodes._replace(weights=weights),
            next_round=state.next_round + 1,
        )
        return state, disagreement, tf.constant(gap, tf.float64)

    return mix


def _checked_ids(ids: tf.Tensor, earlier: tf.Tensor) -> tf.Tensor:
    """The cohort's sorted ids, if they give every row of the matrix its own client."""
    count, size, different = earlier.shape[0], tf.size(ids), tf.size(tf.unique(ids).y)
    rule = f"Gossip needs the same {count} clients in every round, one for each row of mixing."
    whole = tf.Assert(
        tf.equal(size, count) & tf.equal(different, count),
        [
            tf.strings.format(
                rule + " This cohort has {}, with {} different ids.", (size, different)
            )
        ],
    )
    with tf.control_dependencies([whole]):
        # Not `ensure_shape`, from which the graph optimiser would take the size for granted.
        ids = tf.gather(ids, tf.range(count))
    same = tf.Assert(
        tf.reduce_all(tf.equal(ids, earlier) | (earlier < 0)),
        [tf.strings.format(rule + " This cohort's ids are {}, not {}.", (ids, earlier))],
    )
    with tf.control_dependencies([same]):
        return tf.identity(ids)
