"""SCAFFOLD (Karimireddy et al. 2020): control variates that cancel each client's drift."""

import collections
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_fl.rounds import averaging, server
from tff_fl.rounds.client import Client, client_type
from tff_fl.rounds.metrics import round_metrics
from tff_fl.algorithms.origin import remembered
from tff_fl.stores.index import Position, Variate, mark_of
from tff_fl.stores.store import Layout, MemoryStore, Store
from tff_fl.rounds.tracing import (
    at_clients,
    local_computation,
    plain_computation,
    type_of,
    zeros,
)
from tff_fl.integers import is_integer
from tff_fl.local.client_model import ClientModel
from tff_fl.local.corrected_training import CorrectedResult, CorrectedTraining, Download
from tff_fl.local.gradients import add_gradients, divided
from tff_fl.local.model_spec import ModelFn, ModelSpec, ModelWeights
from tff_fl.local.optimizers import ClientOptimizer, Optimizer


class ScaffoldState(NamedTuple):
    global_model_weights: ModelWeights
    optimizer: Any
    variate: Any  # c: an array for each trainable weight.
    store_mark: Any  # Ties the state to the clients' variates. The pure round passes it on.
    next_round: Any  # From 1.


class ScaffoldOutput(NamedTuple):
    state: Any
    metrics: Any
    variates: Any  # Each client's new c_i, in the cohort's order.


@remembered
def build_scaffold(
    model_fn: ModelFn,
    *,
    client_optimizer: Optimizer,
    population: int,
    store: Store | None = None,
    server_optimizer: Optimizer | None = None,
    client_weighting: str = "uniform",
    client_learning_rate_decay: float = 1.0,
    seed: int = 0,
) -> "ScaffoldProcess":
    """Builds SCAFFOLD.

    Client i trains from the server's weights x to y_i, stepping with g - c_i + c in place of each
    gradient g. Its new c_i is the mean of its g. The server steps as in FedAvg, and adds the
    changes in c_i, divided by `population`, to c. All variates start at zero.

        process = build_scaffold(model_fn, client_optimizer=build_sgdm(0.1), population=2)
        state, metrics = process.next(process.initialize(), [Client(0, data_0), Client(1, data_1)])

    Args:
      model_fn: Builds a new Keras model and returns `tff.learning.models.from_keras_model(...)`.
      client_optimizer: A `tff.learning.optimizers` optimizer, started afresh in every round.
      population: How many clients may ever take part. Their ids need not be contiguous.
      store: Where the c_i live between rounds: a `DiskStore`, or by default a new `MemoryStore`.
      server_optimizer: Kept between rounds. By default SGD at rate 1.
      client_weighting: Weighs the y_i - x equally ("uniform") or by "examples". c is a plain mean.
      client_learning_rate_decay: Multiplies the clients' learning rate after every round.
      seed: Fixes the initial weights and the dropout masks.
    """
    if store is not None and not isinstance(store, Store):
        raise TypeError(
            f"store is a {type(store).__name__}; pass tff_fl.DiskStore(path) or "
            "tff_fl.MemoryStore()."
        )
    spec = ModelSpec(model_fn, seed)
    optimizer = ClientOptimizer(client_optimizer, client_learning_rate_decay)
    training = CorrectedTraining(spec, optimizer, client_weighting)
    return ScaffoldProcess(
        _build_round(training, server_optimizer, population),
        store or MemoryStore(),
        Layout(spec.variables.trainable, int(population)),
        settings=(client_weighting, float(client_learning_rate_decay)),
    )


def build_scaffold_round(
    model_fn: ModelFn,
    *,
    client_optimizer: Optimizer,
    population: int,
    server_optimizer: Optimizer | None = None,
    client_weighting: str = "uniform",
    client_learning_rate_decay: float = 1.0,
    seed: int = 0,
) -> tff.templates.IterativeProcess:
    """Builds SCAFFOLD in pure TFF, for callers who keep the clients' variates themselves.

    `initialize` gives the first state, whose `variate` is also every client's first. `next` is

    `(<state=ScaffoldState@SERVER, clients={Client}@CLIENTS, variates={variate}@CLIENTS>
      -> <state=ScaffoldState@SERVER, metrics=...@SERVER, variates={variate}@CLIENTS>)`

    Each id must come at most once in a cohort. The arguments are those of `build_scaffold`.
    """
    optimizer = ClientOptimizer(client_optimizer, client_learning_rate_decay)
    training = CorrectedTraining(ModelSpec(model_fn, seed), optimizer, client_weighting)
    return _build_round(training, server_optimizer, population)


def _build_round(
    training: CorrectedTraining, server_optimizer: Optimizer | None, population: int
) -> tff.templates.IterativeProcess:
    if not is_integer(population):
        raise TypeError(f"population is a {type(population).__name__}; give the number of clients.")
    if population < 1:
        raise ValueError(f"population is {population}; give the number of clients, at least 1.")
    spec = training.spec
    the_server = server.Server(spec, server_optimizer)
    initial_weights, variate_specs = server.constants_of(spec.variables), spec.delta_specs.trainable
    one_client, variate_type = client_type(spec.input_spec), type_of(variate_specs)
    download_specs = Download(spec.weight_specs, variate_specs, tf.TensorSpec([], tf.int32))

    @plain_computation()
    def first_state() -> ScaffoldState:
        slots, no_mark = the_server.initial_optimizer_state(), tf.zeros([], tf.int64)
        return ScaffoldState(
            initial_weights(), slots, zeros(variate_specs), no_mark, tf.constant(1)
        )

    model = ClientModel(spec.model_fn)

    @local_computation(type_of(download_specs), one_client, variate_type)
    def train(received: Download, client: Client, variate: Any) -> CorrectedResult:
        return training.run(model, received, client, variate)

    mean = averaging.build_mean(train.type_signature.result.update, averaging.Coverage())

    @local_computation(
        first_state.type_signature.result, mean.type_signature.result.member, variate_type
    )
    def step(state: Any, mean_update: averaging.MeanUpdate, changes: Any) -> Any:
        variate = add_gradients(state.variate, divided(changes, int(population)))
        state = the_server.step(state, mean_update)
        return state._replace(variate=variate)

    initialize = tff.federated_computation(lambda: tff.federated_eval(first_state, tff.SERVER))

    @tff.federated_computation(
        initialize.type_signature.result, at_clients(one_client), at_clients(variate_type)
    )
    def next_round(state: tff.Value, clients: tff.Value, variates: tff.Value) -> ScaffoldOutput:
        download = Download(state.global_model_weights, state.variate, state.next_round)
        received = tff.federated_broadcast(tff.federated_zip(download))
        results = tff.federated_map(train, (received, clients, variates))
        changes = tff.federated_sum(results.variate_change)
        state = tff.federated_map(step, (state, mean(results.update), changes))
        return ScaffoldOutput(state, round_metrics(spec, results.report), results.variate)

    return tff.templates.IterativeProcess(initialize, next_round)


class ScaffoldProcess:
    """The methods of a `LearningProcess`, over the pure round and a store of variates."""

    def __init__(
        self, pure: tff.templates.IterativeProcess, store: Store, layout: Layout, settings: Any
    ) -> None:
        self.store = store
        self._pure = pure
        self._layout = layout
        self._settings = settings
        self._reached: Position | None = None
        accessors = server.weight_accessors(pure.state_type.member)
        self.get_model_weights, self.set_model_weights = accessors

    def initialize(self) -> ScaffoldState:
        """The state before round 1. Leaves the store as it is, so it is safe before resuming."""
        state = self._pure.initialize()
        return state._replace(store_mark=np.int64(mark_of(tf.nest.flatten(state), self._settings)))

    def next(
        self, state: ScaffoldState, clients: Sequence[Client]
    ) -> tff.learning.templates.LearningProcessOutput:
        """One round. If it fails, the store still serves `state`."""
        clients = [_as_client(client) for client in clients]
        ids = [int(client.id) for client in clients]
        if repeated := [i for i, count in collections.Counter(ids).items() if count > 1]:
            raise ValueError(
                f"Client {repeated[0]} is in the cohort more than once, but has only one variate. "
                "Sample clients without replacement."
            )
        start = _position(state)
        self.store.require_room(self._layout, ids, start, self._reached)
        output = self._pure.next(state, clients, self.client_variates(state, ids))
        variates = dict(zip(ids, output.variates, strict=True))
        self._reached = self.store.write(self._layout, variates, start, self._reached)
        state = output.state._replace(store_mark=np.int64(self._reached.mark))
        return tff.learning.templates.LearningProcessOutput(state, output.metrics)

    def client_variates(self, state: ScaffoldState, ids: Iterable[int]) -> list[Variate]:
        """The c_i with which these clients would begin `state`'s next round."""
        return self.store.read(self._layout, map(int, ids), _position(state))


def _position(state: ScaffoldState) -> Position:
    return Position(int(state.next_round), int(state.store_mark))


def _as_client(client: Any) -> Client:
    if not isinstance(client, tuple | list) or len(client) != 2:
        raise TypeError(
            f"A client is a {type(client).__name__}; pass tff_fl.Client(id, dataset), since its "
            "variate follows its id."
        )
    return Client(*client)
