"""FedAvg in which a client holds only the embedding rows that its data uses most.

After Federated Select (Charles et al. 2022), with keys that come from the data.
"""

from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_fl.rounds import averaging, server
from tff_fl.rounds.client import Client, client_type
from tff_fl.rounds.metrics import round_metrics
from tff_fl.algorithms.origin import remembered
from tff_fl.rounds.tracing import (
    at_clients,
    local_computation,
    plain_computation,
    type_of,
    zeros,
)
from tff_fl.local.keys import KeyedTable
from tff_fl.local.model_spec import ModelFn, ModelSpec, ModelWeights
from tff_fl.local.optimizers import ClientOptimizer, Optimizer
from tff_fl.local.update import LocalTraining, Report, Update, report_of


@remembered
def build_keyed_fed_avg(
    model_fn: ModelFn,
    *,
    client_optimizer: Optimizer,
    layer: str,
    max_keys: int,
    oov_row: int | None = None,
    server_optimizer: Optimizer | None = None,
    client_weighting: str = "examples",
    client_learning_rate_decay: float = 1.0,
    seed: int = 0,
) -> tff.learning.templates.LearningProcess:
    """Builds federated averaging over the rows of one embedding.

    Client i fetches the rows of its `max_keys` most frequent tokens with `tff.federated_select`,
    and all other weights whole. It reads its other tokens as `oov_row`, and changes what it holds
    by d_i. The server steps with the gradient -sum(p_i * d_i) / sum(p_i), over the whole cohort.
    With a key for every token that is FedAvg, except that a regularizer on the table, or a client
    optimizer's weight decay, reaches only the rows held.

        process = build_keyed_fed_avg(
            model_fn, layer="embedding", max_keys=500, client_optimizer=build_sgdm(0.1))
        state, metrics = process.next(process.initialize(), [Client(0, data_0), Client(1, data_1)])

    Args:
      model_fn: Builds the server's model, Sequential or functional, as for `build_fed_avg`.
      client_optimizer: A `tff.learning.optimizers` optimizer, started afresh in every round.
      layer: The name of the Embedding. A token outside its rows is an error, as in FedAvg.
      max_keys: How many rows a client fetches, besides `oov_row` and, with `mask_zero`, row 0. Of
        equally frequent tokens the lower comes first. Spare keys fetch zeros and send nothing back.
      oov_row: The out-of-vocabulary row. By default 1 with `mask_zero` and 0 without, as Keras's
        `StringLookup` numbers it with and without a mask token.
      server_optimizer: By default SGD at rate 1.
      client_weighting: p_i is the number of examples trained on ("examples") or 1 ("uniform").
      client_learning_rate_decay: Multiplies the clients' learning rate after every round.
      seed: Fixes the initial weights and the dropout masks.

    Returns:
      A process whose `next` has the type
      `(<ServerState@SERVER, {Client}@CLIENTS> -> <state=ServerState@SERVER, metrics=...@SERVER>)`.
    """
    spec = ModelSpec(model_fn, seed)
    keyed = KeyedTable(spec, layer, max_keys, oov_row)
    optimizer = ClientOptimizer(client_optimizer, client_learning_rate_decay)
    training = LocalTraining(spec, optimizer, client_weighting)
    the_server = server.Server(spec, server_optimizer)
    one_client = client_type(spec.input_spec)

    token_model = keyed.token_model()

    @local_computation(one_client)
    def choose_keys(client: Client) -> tf.Tensor:
        return keyed.keys(token_model, client.data)

    @plain_computation(type_of(spec.weight_specs))
    def split(weights: ModelWeights) -> tuple[tf.Tensor, ModelWeights]:
        table = keyed.table_in(weights)
        return table, keyed.with_table(weights, table[:0])

    table_type, others_type = split.type_signature.result

    @plain_computation(table_type, np.int32)
    def select_fn(table: tf.Tensor, key: tf.Tensor) -> tf.Tensor:
        # Zeros for `no_key`, which lies past the end: TFF needs a row of one shape for every key.
        return tf.reduce_sum(table[key : key + 1], 0)

    rows_type = tff.SequenceType(select_fn.type_signature.result)
    held_keys = tf.Variable(tf.zeros([keyed.num_keys], tf.int32))
    model = keyed.client_model(held_keys)

    @local_computation(
        others_type, choose_keys.type_signature.result, rows_type, np.int32, one_client
    )
    def train(
        others: ModelWeights,
        keys: tf.Tensor,
        selected: tf.data.Dataset,
        round_number: tf.Tensor,
        client: Client,
    ) -> tuple[Update, Report]:
        held_keys.assign(keys)
        rows = selected.batch(keyed.num_keys, drop_remainder=True).get_single_element()
        weights = keyed.with_table(others, rows)
        update, metrics = training.run(model, weights, round_number, client)
        if keyed.trainable:
            held = tf.math.count_nonzero(keys < keyed.no_key, dtype=tf.int32)
            delta = keyed.with_table(update.delta, keyed.table_in(update.delta)[:held])
            update = Update(delta, update.weight, keys[:held])
        received, sent = (others, rows, round_number), (keys, update)
        return update, report_of(metrics, client, update, received=received, sent=sent)

    update_type = train.type_signature.result[0]
    average = averaging.without_state(
        _build_mean(spec, keyed, update_type)
        if keyed.trainable
        else averaging.build_mean(update_type, averaging.Coverage())
    )
    initialize = the_server.build_initialize(average.initialize)

    @tff.federated_computation(initialize.type_signature.result, at_clients(one_client))
    def next_round(state: tff.Value, clients: tff.Value) -> Any:
        table, others = tff.federated_map(split, state.global_model_weights)
        keys = tff.federated_map(choose_keys, clients)
        max_key = tff.federated_value(np.int32(keyed.no_key + 1), tff.SERVER)
        rows = tff.federated_select(keys, max_key, table, select_fn)
        others, round_number = map(tff.federated_broadcast, (others, state.next_round))
        results = tff.federated_map(train, (others, keys, rows, round_number, clients))
        state, _ = the_server.apply(state, average, results[0])
        return tff.learning.templates.LearningProcessOutput(state, round_metrics(spec, results[1]))

    return server.learning_process(initialize, next_round)


def _build_mean(spec: ModelSpec, keyed: KeyedTable, update_type: tff.Type) -> tff.Computation:
    """`({Update}@CLIENTS -> MeanUpdate@SERVER)`. Rows stay a list until the server has them all."""
    table = keyed.table_in(spec.weight_specs)

    def weighted(update: Update) -> Update:
        return update._replace(delta=averaging.weighted(update.delta, update.weight))

    def join(left: Update, right: Update) -> Update:
        def combined(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
            is_list = a is left.indices or a is keyed.table_in(left.delta)
            return tf.concat([a, b], 0) if is_list else a + b

        return tf.nest.map_structure(combined, left, right)

    @plain_computation()
    def nothing() -> Update:
        specs = keyed.with_table(spec.delta_specs, tf.TensorSpec([0, table.shape[1]], table.dtype))
        return Update(zeros(specs), tf.zeros([]), tf.zeros([0], tf.int32))

    accumulate = plain_computation(update_type, update_type)(lambda s, u: join(s, weighted(u)))
    merge = plain_computation(update_type, update_type)(join)

    @plain_computation(update_type)
    def report(sums: Update) -> averaging.MeanUpdate:
        delta = tf.nest.map_structure(lambda d: averaging.divide(d, sums.weight), sums.delta)
        rows = tf.scatter_nd(sums.indices[:, None], keyed.table_in(delta), table.shape)
        return averaging.MeanUpdate(keyed.with_table(delta, rows), [], sums.weight > 0)

    return tff.federated_computation(
        lambda updates: tff.federated_aggregate(updates, nothing(), accumulate, merge, report),
        at_clients(update_type),
    )
