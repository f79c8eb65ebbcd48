"""FedSGD (McMahan et al. 2017): clients send gradients, and only the server steps."""

from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_fl.rounds import averaging, server
from tff_fl.rounds.client import Client, client_type
from tff_fl.rounds.metrics import round_metrics
from tff_fl.algorithms.origin import remembered
from tff_fl.rounds.tracing import at_clients, local_computation, type_of
from tff_fl.local.client_model import ClientModel
from tff_fl.local.gradients import descent_direction
from tff_fl.local.model_spec import ModelFn, ModelSpec, ModelWeights
from tff_fl.local.optimizers import Optimizer, require_optimizer
from tff_fl.local.update import Report, Update, report_of, require_weighting


@remembered
def build_fed_sgd(
    model_fn: ModelFn,
    *,
    server_optimizer: Optimizer,
    client_weighting: str = "examples",
    seed: int = 0,
) -> tff.learning.templates.LearningProcess:
    """Builds federated SGD.

    Client i sends g_i, the gradient of its loss on all its data at the server's weights. The server
    steps with sum(p_i * g_i) / sum(p_i). Without BatchNorm or dropout the batches have no effect,
    and for a plain mean over examples that is one full-batch step on the cohort's pooled data.

        process = build_fed_sgd(model_fn, server_optimizer=tff.learning.optimizers.build_adam(1e-3))
        state, metrics = process.next(process.initialize(), [Client(0, data_0), Client(1, data_1)])

    Args:
      model_fn: Builds a new Keras model and returns `tff.learning.models.from_keras_model(...)`.
      server_optimizer: A `tff.learning.optimizers` optimizer, kept between rounds.
      client_weighting: p_i is the client's number of examples ("examples") or 1 ("uniform").
      seed: Fixes the initial weights and the dropout masks.

    Returns:
      A process whose `next` has the type
      `(<ServerState@SERVER, {Client}@CLIENTS> -> <state=ServerState@SERVER, metrics=...@SERVER>)`.
    """
    require_optimizer(server_optimizer, "server_optimizer")
    require_weighting(client_weighting)
    spec = ModelSpec(model_fn, seed)
    if any(loss.reduction == tf.keras.losses.Reduction.NONE for loss in spec.parts.losses):
        raise ValueError(
            "FedSGD needs one loss for all of a client's data, and this one has reduction='none'. "
            "Use 'sum', which has the same gradient, or the default."
        )
    the_server = server.Server(spec, server_optimizer, constrained=True)
    one_client = client_type(spec.input_spec)

    model = ClientModel(model_fn)

    @local_computation(type_of(spec.weight_specs), np.int32, one_client)
    def differentiate(
        weights: ModelWeights, round_number: tf.Tensor, client: Client
    ) -> tuple[Update, Report]:
        update, metrics = descent_direction(
            spec, model, weights, round_number, client, client_weighting
        )
        received = (weights, round_number)
        return update, report_of(metrics, client, update, received=received, sent=update)

    mean = averaging.build_mean(differentiate.type_signature.result[0], averaging.Coverage())
    average = averaging.without_state(mean)
    initialize = the_server.build_initialize(average.initialize)

    @tff.federated_computation(initialize.type_signature.result, at_clients(one_client))
    def next_round(state: tff.Value, clients: tff.Value) -> Any:
        sent = map(tff.federated_broadcast, (state.global_model_weights, state.next_round))
        results = tff.federated_map(differentiate, (*sent, clients))
        state, _ = the_server.apply(state, average, results[0])
        return tff.learning.templates.LearningProcessOutput(state, round_metrics(spec, results[1]))

    return server.learning_process(initialize, next_round)
