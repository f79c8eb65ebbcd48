"""FedAvg in which a client holds only some units of each hidden layer.

After Federated Select (Charles et al. 2022), Federated Dropout (Caldas et al. 2018) and HeteroFL
(Diao et al. 2021). A round is select, client update, sparse mean and server update; each is public.
"""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_fl.rounds import averaging, routing, server
from tff_fl.rounds.client import Client, client_type
from tff_fl.rounds.ensemble import Ensemble
from tff_fl.rounds.metrics import round_metrics
from tff_fl.algorithms.origin import remembered
from tff_fl.rounds.tiers import Keep, TierOf, Tiers
from tff_fl.rounds.tracing import (
    at_clients,
    at_server,
    local_computation,
    type_of,
)
from tff_fl.local.client_model import ClientModel
from tff_fl.local.model_spec import ModelFn, ModelSpec, ModelWeights
from tff_fl.local.optimizers import ClientOptimizer, Optimizer
from tff_fl.local.update import LocalTraining, Update, report_of, zeros_unless


class Slice(NamedTuple):
    """What a client downloads."""

    weights: ModelWeights
    indices: Any  # {group: units held}
    round: Any


class ClientOutput(NamedTuple):
    update: Update
    report: Any  # A `Report`; with tiers, one per tier, all zero but the client's own.
    loss: Any  # The mean over its batches; NaN if the client was dropped.


@remembered
def build_submodel_fed_avg(
    model_fn: ModelFn,
    submodel_fn: ModelFn | None = None,
    *,
    client_optimizer: Optimizer,
    keep: Keep | None = None,
    tier_of: TierOf | None = None,
    selection: Any = "random",
    average: str = "holders",
    rescale: str = "sqrt",
    server_optimizer: Optimizer | None = None,
    client_weighting: str = "examples",
    client_learning_rate_decay: float = 1.0,
    aggregator: Any = None,
    seed: int = 0,
) -> tff.learning.templates.LearningProcess:
    """Builds submodel training.

    Client i holds the entries m_i of the server's weights and changes them by d_i. The server steps
    with the gradient -sum(p_i * d_i) / sum(p_i * m_i), entry by entry.

        process = build_submodel_fed_avg(model_fn, keep=0.8, client_optimizer=build_sgdm(0.1))
        state, metrics = process.next(process.initialize(), [Client(0, data_0), Client(1, data_1)])

    Args:
      model_fn: Builds the server's model, as for `build_fed_avg`.
      submodel_fn: Builds the clients' model, in place of `keep`: the same layers, with fewer units.
      client_optimizer: A `tff.learning.optimizers` optimizer, started afresh in every round.
      keep: A fraction of every hidden layer, or {layer: units or fraction}. A list gives tiers.
      tier_of: A TensorFlow function from a client's id to its tier. By default `id % len(keep)`.
      selection: "random", "shared", "static", "rolling", "importance", "blocks", or a TensorFlow
        function from a `slicing.SelectionContext` to {group: indices}. With "blocks", the state
        holds disjoint narrow models, and `get_model_weights` gives their ensemble.
      average: "holders", as above: an entry that nobody held keeps its value and its optimizer
        slots. Or "cohort", which divides by sum(p_i).
      rescale: While a client trains, multiplies the input of each layer that sums over a cut axis
        by full / kept units ("linear"), by its square root ("sqrt"), or by 1 ("none").
      server_optimizer: By default SGD at rate 1.
      client_weighting: p_i is the number of examples trained on ("examples") or 1 ("uniform").
      client_learning_rate_decay: Multiplies the clients' learning rate after every round.
      aggregator: A `tff.aggregators` factory, in place of the sparse mean. Clients then pad their
        updates to full size.
      seed: Fixes the initial weights, the units and the dropout masks.

    Returns:
      A process whose `next` has the type
      `(<ServerState@SERVER, {Client}@CLIENTS> -> <state=ServerState@SERVER, metrics=...@SERVER>)`.
    """
    spec = ModelSpec(model_fn, seed)
    tiers = Tiers(spec, submodel_fn, keep, tier_of)
    coverage = _coverage(tiers, average)
    the_server = server.Server(spec, server_optimizer)
    optimizer = ClientOptimizer(client_optimizer, client_learning_rate_decay)

    select_fn = _select_fn(tiers, selection)
    select = _select(tiers, select_fn)
    client_update = _client_update(
        tiers,
        select_fn.type_signature.result,
        LocalTraining(spec, optimizer, client_weighting),
        rescale,
        padded=aggregator is not None,
    )
    update_type = client_update.type_signature.result.member.update
    if aggregator is None:
        mean = averaging.without_state(averaging.build_mean(update_type, coverage))
    else:
        padded = averaging.Coverage(held=coverage.held)
        mean = averaging.with_aggregator(aggregator, spec, update_type, padded, client_weighting)
    initialize = the_server.build_initialize(mean.initialize)

    @tff.federated_computation(
        initialize.type_signature.result, at_clients(client_type(spec.input_spec))
    )
    def next_round(state: tff.Value, clients: tff.Value) -> Any:
        slices = select(state.global_model_weights, state.next_round, clients.id)
        outputs = client_update(slices, clients)
        state, measurements = the_server.apply(state, mean, outputs.update)
        metrics = round_metrics(spec, outputs.report, mean.private, **measurements)
        return tff.learning.templates.LearningProcessOutput(state, metrics)

    ensemble = Ensemble(tiers, rescale) if selection == "blocks" else None
    return server.learning_process(initialize, next_round, ensemble)


def build_select(
    model_fn: ModelFn,
    submodel_fn: ModelFn | None = None,
    *,
    keep: Keep | None = None,
    tier_of: TierOf | None = None,
    selection: Any = "random",
    seed: int = 0,
) -> tff.Computation:
    """Sends each client its narrow model, with `tff.federated_select`.

    `(<weights=ModelWeights@SERVER, round_number=int32@SERVER, ids={int32}@CLIENTS>
      -> {<weights=ModelWeights, indices, round=int32>}@CLIENTS)`

    The arguments are those of `build_submodel_fed_avg`. With "blocks", read the model with the
    `get_model_weights` of a process that has the round's `selection`, `keep` and `rescale`.
    """
    tiers = Tiers(ModelSpec(model_fn, seed), submodel_fn, keep, tier_of)
    return _select(tiers, _select_fn(tiers, selection))


def build_client_update(
    model_fn: ModelFn,
    submodel_fn: ModelFn | None = None,
    *,
    client_optimizer: Optimizer,
    keep: Keep | None = None,
    tier_of: TierOf | None = None,
    rescale: str = "sqrt",
    client_weighting: str = "examples",
    client_learning_rate_decay: float = 1.0,
    seed: int = 0,
) -> tff.Computation:
    """Trains each client's narrow model. A dropped client has weight 0 and a NaN loss.

    `(<slices={Slice}@CLIENTS, clients={Client}@CLIENTS>
      -> {<update=<delta, weight=float32, indices>, report, loss=float32>}@CLIENTS)`

    The arguments are those of `build_submodel_fed_avg`.
    """
    spec = ModelSpec(model_fn, seed)
    optimizer = ClientOptimizer(client_optimizer, client_learning_rate_decay)
    training = LocalTraining(spec, optimizer, client_weighting)
    tiers = Tiers(spec, submodel_fn, keep, tier_of)
    return _client_update(tiers, _slice_type(tiers), training, rescale)


def build_sparse_mean(
    model_fn: ModelFn,
    submodel_fn: ModelFn | None = None,
    *,
    keep: Keep | None = None,
    average: str = "holders",
) -> tff.Computation:
    """Scatter-adds narrow updates into a full-size mean, with `tff.federated_aggregate`.

    `({<delta, weight=float32, indices>}@CLIENTS -> <delta, held, usable=bool>@SERVER)`

    The arguments are those of `build_submodel_fed_avg`.
    """
    tiers = Tiers(ModelSpec(model_fn), submodel_fn, keep, None)
    slice_type = _slice_type(tiers)
    delta_type = tff.to_type(tiers.spec.changeable(slice_type.weights))
    update_type = tff.to_type(Update(delta_type, np.float32, slice_type.indices))
    return averaging.build_mean(update_type, _coverage(tiers, average))


def build_server_update(
    model_fn: ModelFn, *, server_optimizer: Optimizer | None = None, average: str = "holders"
) -> tff.Computation:
    """Steps the server's model with a sparse mean, and counts the round.

    `(<state=ServerState@SERVER, mean=<delta, held, usable=bool>@SERVER> -> ServerState@SERVER)`

    The state is that of `build_submodel_fed_avg(...).initialize()`, whose arguments these are.
    """
    averaging.require_average(average)
    spec = ModelSpec(model_fn)
    the_server = server.Server(spec, server_optimizer)
    # A mask's shape depends on which axes are cut; its rank is left open so that any plan fits.
    masks = [tf.TensorSpec(None, tf.bool) for _ in spec.delta_specs.trainable]
    mean = averaging.MeanUpdate(
        spec.delta_specs, masks if average == "holders" else [], tf.TensorSpec([], tf.bool)
    )
    return the_server.build_update(the_server.state_type(), type_of(mean))


def _coverage(tiers: Tiers, average: str) -> averaging.Coverage:
    averaging.require_average(average)
    return averaging.Coverage(
        scatter=lambda update: tiers.scatter(update.delta, update.indices),
        held=tiers.held if average == "holders" else None,
    )


def _select_fn(tiers: Tiers, selection: Any) -> tff.Computation:
    @local_computation((type_of(tiers.spec.weight_specs), np.int32), np.int32)
    def select_fn(at_the_server: Any, client_id: tf.Tensor) -> Slice:
        weights, round_number = at_the_server

        def cut(tier: int) -> Any:
            return tiers.select(tier, weights, round_number, client_id, selection)

        narrow, indices = tiers.in_tier(client_id, cut)
        return Slice(narrow, indices, round_number)

    return select_fn


def _slice_type(tiers: Tiers) -> tff.Type:
    """It is the same for every selection."""
    return _select_fn(tiers, "static").type_signature.result


def _select(tiers: Tiers, select_fn: tff.Computation) -> tff.Computation:
    @tff.federated_computation(
        at_server(type_of(tiers.spec.weight_specs)), at_server(np.int32), at_clients(np.int32)
    )
    def select(weights: tff.Value, round_number: tff.Value, ids: tff.Value) -> tff.Value:
        return routing.deliver(select_fn, tff.federated_zip((weights, round_number)), ids)

    return select


def _client_update(
    tiers: Tiers, slice_type: tff.Type, training: LocalTraining, rescale: str, padded: bool = False
) -> tff.Computation:
    one_client = client_type(tiers.spec.input_spec)

    models = [ClientModel(tiers.model_fn(tier, rescale)) for tier in range(len(tiers.plans))]

    @local_computation(slice_type, one_client)
    def train(received: Slice, client: Client) -> ClientOutput:

        def in_own_tier(tier: int) -> tuple[Update, Any]:
            return training.run(models[tier], received.weights, received.round, client)

        def run() -> ClientOutput:
            update, metrics = tiers.in_tier(client.id, in_own_tier)
            delta = tiers.scatter(update.delta, received.indices) if padded else update.delta
            update = Update(delta, update.weight, received.indices)
            report: Any = report_of(metrics, client, update, received=received, sent=update)
            if tiers.listed:
                own = tiers.tier(client.id)
                report = [zeros_unless(tf.equal(own, tier), report) for tier in range(len(models))]
            total_loss, examples = metrics["loss"]
            return ClientOutput(update, report, total_loss / examples)

        return run()

    @tff.federated_computation(at_clients(slice_type), at_clients(one_client))
    def client_update(slices: tff.Value, clients: tff.Value) -> tff.Value:
        return tff.federated_map(train, (slices, clients))

    return client_update
