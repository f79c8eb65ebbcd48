"""FedAvg (McMahan et al. 2017), with FedProx (Li et al. 2020) and FedOpt (Reddi et al. 2021)."""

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
from tff_fl.local.model_spec import ModelFn, ModelSpec, ModelWeights
from tff_fl.local.optimizers import ClientOptimizer, Optimizer
from tff_fl.local.update import LocalTraining, Report, Update, report_of


@remembered
def build_fed_avg(
    model_fn: ModelFn,
    *,
    client_optimizer: Optimizer,
    server_optimizer: Optimizer | None = None,
    client_weighting: str = "examples",
    client_learning_rate_decay: float = 1.0,
    proximal_strength: float = 0.0,
    aggregator: Any = None,
    seed: int = 0,
) -> tff.learning.templates.LearningProcess:
    """Builds federated averaging.

    Client i trains from the server's weights x to y_i, on its loss + mu / 2 * |y - x|^2. The
    server then steps with the gradient -sum(p_i * (y_i - x)) / sum(p_i).

        process = build_fed_avg(model_fn, client_optimizer=tff.learning.optimizers.build_sgdm(0.1))
        state, metrics = process.next(process.initialize(), [Client(0, data_0), Client(1, data_1)])

    Args:
      model_fn: Builds a new Keras model and returns `tff.learning.models.from_keras_model(...)`.
      client_optimizer: A `tff.learning.optimizers` optimizer, started afresh in every round.
      server_optimizer: Likewise, kept between rounds. By default SGD at rate 1.
      client_weighting: p_i is the number of examples trained on ("examples") or 1 ("uniform").
      client_learning_rate_decay: Multiplies the clients' learning rate after every round.
      proximal_strength: FedProx's mu.
      aggregator: A `tff.aggregators` factory, in place of the mean of the trainable weights.
      seed: Fixes the initial weights and the dropout masks.

    Returns:
      A process whose `next` has the type
      `(<ServerState@SERVER, {Client}@CLIENTS> -> <state=ServerState@SERVER, metrics=...@SERVER>)`.
    """
    spec = ModelSpec(model_fn, seed)
    optimizer = ClientOptimizer(client_optimizer, client_learning_rate_decay)
    training = LocalTraining(spec, optimizer, client_weighting, proximal_strength)
    the_server = server.Server(spec, server_optimizer)

    model = ClientModel(model_fn)

    @local_computation(type_of(spec.weight_specs), np.int32, client_type(spec.input_spec))
    def train(
        weights: ModelWeights, round_number: tf.Tensor, client: Client
    ) -> tuple[Update, Report]:
        update, metrics = training.run(model, weights, round_number, client)
        received = (weights, round_number)
        return update, report_of(metrics, client, update, received=received, sent=update)

    update_type, whole = train.type_signature.result[0], averaging.Coverage()
    if aggregator is None:
        average = averaging.without_state(averaging.build_mean(update_type, whole))
    else:
        average = averaging.with_aggregator(aggregator, spec, update_type, whole, client_weighting)
    initialize = the_server.build_initialize(average.initialize)

    @tff.federated_computation(
        initialize.type_signature.result, at_clients(client_type(spec.input_spec))
    )
    def next_round(state: tff.Value, clients: tff.Value) -> Any:
        weights = tff.federated_broadcast(state.global_model_weights)
        round_number = tff.federated_broadcast(state.next_round)
        results = tff.federated_map(train, (weights, round_number, clients))
        state, measurements = the_server.apply(state, average, results[0])
        metrics = round_metrics(spec, results[1], average.private, **measurements)
        return tff.learning.templates.LearningProcessOutput(state, metrics)

    return server.learning_process(initialize, next_round)
