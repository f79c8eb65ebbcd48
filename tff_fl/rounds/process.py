"""Puts a round and a first state together as a process."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_fl._internal.tensors import Tensors
from tff_fl.client.messages import Client
from tff_fl.client.setup import ClientSetup
from tff_fl.client.spec import ModelWeights
from tff_fl.rounds.bare_datasets import taking_datasets, with_ids
from tff_fl.rounds.info import ProcessInfo
from tff_fl.rounds.round import Round
from tff_fl.rounds.tracing import local_computation, plain_computation
from tff_fl.runtime.by_default import by_default_local
from tff_fl.stores.index import mark_of
from tff_fl.stores.store import Store

State = TypeVar("State")
Built = TypeVar("Built")


def learning_process(
    initialize: tff.Computation, next_round: tff.Computation, info: ProcessInfo
) -> tff.learning.templates.LearningProcess:
    """A process that carries `info`, for a round of your own.

    Args:
      initialize: Such as `build_initialize`'s. The state is a named tuple at the server, with the
        model in `global_model_weights`.
      next_round: Takes the state and `{Client}@CLIENTS`, and returns a `LearningProcessOutput`.
      info: What `training.run` should know.
    """
    return with_info(initialize, next_round, *weight_accessors(initialize), info, "your own round")


def around(the_round: Round, info: ProcessInfo) -> Any:
    """A builder's process: a `StatefulProcess` if clients keep state, or else TFF's own kind."""
    initialize = the_round.initialize
    accessors = weight_accessors(initialize, the_round.setup)

    def with_states(state: tff.Value, clients: tff.Value, states: tff.Value) -> Any:
        state, metrics, results = the_round(state, clients, states)
        return state, metrics, results.states

    if info.client_states:
        pure = tff.templates.IterativeProcess(initialize, the_round.computation(with_states))
        return as_built(StatefulProcess(pure, info, accessors))
    output = tff.learning.templates.LearningProcessOutput
    next_round = the_round.computation(
        lambda state, clients: output(*the_round(state, clients)[:2])
    )
    return as_built(with_info(initialize, next_round, *accessors, info, the_round.reader_of_ids))


def as_built(built: Built) -> Built:
    """Marks a process as a builder's own, so that `info.build_again` gives its like."""
    vars(built)["_is_a_builders"] = True
    return built


def is_built(candidate: object) -> bool:
    """Whether a builder returned this very process, and no wrapper or other round is around it."""
    return getattr(candidate, "__dict__", {}).get("_is_a_builders", False)


def with_info(
    initialize: tff.Computation,
    next_round: tff.Computation,
    get_weights: tff.Computation,
    set_weights: tff.Computation,
    info: ProcessInfo,
    reader_of_ids: str | None,
) -> tff.learning.templates.LearningProcess:
    """A process that carries `info`. Without a `reader_of_ids`, it also takes bare datasets."""
    for computation in initialize, next_round, get_weights, set_weights:
        by_default_local(computation)
    process = tff.learning.templates.LearningProcess(
        initialize, taking_datasets(next_round, reader_of_ids), get_weights, set_weights
    )
    # The computations carry it too, into any process that is put together from them.
    process.info = process.next.info = next_round.info = get_weights.info = info
    return process


def weight_accessors(
    initialize: tff.Computation, setup: ClientSetup | None = None
) -> tuple[tff.Computation, tff.Computation]:
    """A process's `get_model_weights` and `set_model_weights`."""
    state_type = initialize.type_signature.result.member
    slicer, rules = (setup.slicer, setup.rules) if setup else (None, None)
    runs_hooks = rules is not None and rules.has("evaluated_weights")

    @(local_computation if runs_hooks else plain_computation)(state_type)
    def get_weights(state: Any) -> ModelWeights:
        weights = rules.evaluated_weights(state) if rules else state.global_model_weights
        return slicer.as_model(weights) if slicer else weights

    restarts = rules is not None and bool(rules.start_from_weights)
    types = state_type, get_weights.type_signature.result

    @(local_computation if restarts else plain_computation)(*types)
    def set_weights(state: Any, weights: ModelWeights) -> Any:
        stored = slicer.from_model(weights) if slicer else weights
        state = state._replace(global_model_weights=stored)
        return rules.restarted(state) if rules and restarts else state

    return by_default_local(get_weights), by_default_local(set_weights)


class StatefulProcess(Generic[State]):
    """What a builder returns when a rule keeps state on clients.

    It has the methods of a `LearningProcess`, in Python around a TFF round that also takes and
    gives the cohort's states. Between rounds those are in `store`.
    """

    def __init__(
        self,
        pure: tff.templates.IterativeProcess,
        info: ProcessInfo,
        accessors: tuple[tff.Computation, tff.Computation] | None = None,
    ) -> None:
        assert info.client_states is not None
        self._initialize, self._next = map(by_default_local, (pure.initialize, pure.next))
        self._states = info.client_states
        accessors = accessors or weight_accessors(pure.initialize)
        self.get_model_weights, self.set_model_weights = accessors
        self.info = self.get_model_weights.info = info

    @property
    def store(self) -> Store:
        return self._states.store

    @store.setter
    def store(self, store: Store) -> None:
        self._states.choose(store)

    def initialize(self) -> State:
        """The state before round 1. Leaves the store as it is, so it is safe before resuming."""
        state = self._initialize()
        mark = mark_of(tf.nest.flatten(state), self._states.settings)
        return state._replace(store_mark=np.int64(mark))

    def next(
        self, state: State, clients: Sequence[Client]
    ) -> tff.learning.templates.LearningProcessOutput:
        """One round. If it fails, the store still serves `state`."""
        clients = list(
            map(_as_client, with_ids(list(clients), "the state that a rule keeps on clients"))
        )
        ids = [int(client.id) for client in clients]
        if repeated := [i for i, count in collections.Counter(ids).items() if count > 1]:
            raise ValueError(
                f"Client {repeated[0]} is in the cohort more than once, but has only one state. "
                "Sample clients without replacement."
            )
        output = self._states.around(lambda own: self._next(state, clients, own), state, ids)
        return tff.learning.templates.LearningProcessOutput(*output)

    def client_states(self, state: State, ids: Iterable[int]) -> list[dict[str, Tensors]]:
        """What each of these clients would begin `state`'s next round with, by rule."""
        return list(map(self._states.by_rule, self._states.read(state, ids)))


def _as_client(client: Any) -> Client:
    if not isinstance(client, tuple | list) or len(client) != 2:
        raise TypeError(
            f"A client is a {type(client).__name__}; pass tff_fl.Client(id, dataset), since its "
            "state follows its id."
        )
    return Client(*client)
