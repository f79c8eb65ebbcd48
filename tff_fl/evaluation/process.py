"""Federated evaluation, pooled and client by client."""

from __future__ import annotations

import collections
from typing import Any, NamedTuple

import tensorflow as tf
import tensorflow_federated as tff

from tff_fl._internal import raw_draws
from tff_fl.client.messages import Client
from tff_fl.client.model import ClientModel
from tff_fl.client.spec import ModelFn, ModelSpec, ModelWeights
from tff_fl.rounds import routing
from tff_fl.rounds.bare_datasets import taking_datasets
from tff_fl.rounds.metrics import finalize
from tff_fl.rounds.server import constants_of
from tff_fl.rounds.tracing import (
    at_clients,
    client_type,
    local_computation,
    plain_computation,
    specs_of,
    type_of,
    zeros,
)
from tff_fl.runtime.by_default import by_default_local


class EvaluationState(NamedTuple):
    global_model_weights: ModelWeights
    sums: Any  # Of the metrics, over every call since the weights were set.


def build_evaluation(model_fn: ModelFn, *, seed: int = 0) -> tff.learning.templates.LearningProcess:
    """Builds a process that measures a model on clients' data.

        evaluation = build_evaluation(model_fn)
        state = evaluation.set_model_weights(evaluation.initialize(), weights)
        state, metrics = evaluation.next(state, [Client(0, data_0), Client(1, data_1)])

    `metrics["pooled"]` holds the model's metrics over all the examples of this call, and
    `metrics["cumulative"]` over those of every call since `set_model_weights`, so that a large test
    set can come in parts. `metrics["per_client"]` holds `id` and each metric as vectors, by id.
    No client is dropped: an empty one has NaN for its own metrics and adds nothing to the rest.
    Bare datasets serve too, and their ids are then their places in the list.

    Args:
      model_fn: Builds a new Keras model and returns `tff.learning.models.from_keras_model(...)`.
      seed: Fixes the weights that `initialize` gives, as in the training builders.
    """
    spec = ModelSpec(model_fn, seed)
    weights_type = type_of(spec.weight_specs)

    model, reader_of_ids = ClientModel(model_fn), None

    @local_computation(weights_type, client_type(spec.input_spec))
    def measure(weights: ModelWeights, client: Client) -> Any:
        nonlocal reader_of_ids
        model.load(weights, spec.seed, 0, client.id)
        model.evaluate(client.data)
        reader_of_ids = "the model's random draw" if raw_draws.has_drawn() else None
        sums = model.metrics()
        return sums, collections.OrderedDict(id=client.id, **finalize(spec, sums))

    sums_type, row_type = measure.type_signature.result
    sum_specs = specs_of(sums_type)
    initial_weights = constants_of(spec.variables)
    first_state = plain_computation()(lambda: EvaluationState(initial_weights(), zeros(sum_specs)))
    state_type = first_state.type_signature.result
    table_specs = tf.nest.map_structure(
        lambda row: tf.TensorSpec([None, *row.shape], row.dtype), specs_of(row_type)
    )

    @local_computation(state_type, sums_type, type_of(table_specs))
    def summarise(state: EvaluationState, sums: Any, rows: Any) -> Any:
        totals = tf.nest.map_structure(tf.add, state.sums, sums)
        order = tf.argsort(rows["id"], stable=True)
        rows = tf.nest.map_structure(lambda column: tf.gather(column, order), rows)
        return state._replace(sums=totals), collections.OrderedDict(
            pooled=finalize(spec, sums), cumulative=finalize(spec, totals), per_client=rows
        )

    initialize = tff.federated_computation(lambda: tff.federated_eval(first_state, tff.SERVER))

    @tff.federated_computation(
        initialize.type_signature.result, at_clients(client_type(spec.input_spec))
    )
    def next_round(state: tff.Value, clients: tff.Value) -> Any:
        weights = tff.federated_broadcast(state.global_model_weights)
        results = tff.federated_map(measure, (weights, clients))
        output = tff.federated_map(
            summarise, (state, tff.federated_sum(results[0]), routing.collect(results[1]))
        )
        return tff.learning.templates.LearningProcessOutput(output[0], output[1])

    get_weights = plain_computation(state_type)(lambda state: state.global_model_weights)
    set_weights = plain_computation(state_type, weights_type)(
        lambda _, weights: EvaluationState(weights, zeros(sum_specs))
    )
    accessors = map(by_default_local, (get_weights, set_weights))
    return tff.learning.templates.LearningProcess(
        by_default_local(initialize), taking_datasets(next_round, reader_of_ids), *accessors
    )
