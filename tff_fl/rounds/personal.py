"""Evaluates each client with the weights that the rules' `personal_weights` give it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_fl.local.client_model import assign
from tff_fl.rounds.client import Client
from tff_fl.rounds.client_update import ClientUpdate
from tff_fl.rounds.metrics import finalize
from tff_fl.stores.client_states import ClientStates


def build_evaluation(
    update: ClientUpdate,
    inputs_of: Callable[..., tff.Value],
    computation: Callable[..., tff.Computation],
    states: ClientStates | None,
) -> Callable[[Any, Iterable[Sequence[Client]]], Any]:
    """A `ProcessInfo.personal`. A client gets the slice that it would train in the next round."""
    spec = update.holding.spec

    def in_tier(tier: int, inputs: Any) -> Any:
        visit = update.visit(tier, inputs)
        visit.is_measured, visit.is_evaluation = False, True
        weights = visit.call("personal_weights", list(visit.received.trainable))
        assign(visit.model.variables.trainable, weights)
        visit.model.evaluate(inputs["client"].data)
        return visit.model.metrics()

    @update.traced
    def measure(inputs: Any) -> Any:
        sums = update.holding.in_tier(inputs["client"].id, lambda tier: in_tier(tier, inputs))
        return sums, finalize(spec, sums)

    def of_cohort(state: tff.Value, clients: tff.Value, own_states: Any) -> Any:
        results = tff.federated_map(measure, inputs_of(state, clients, own_states))
        return tff.federated_sum(results[0]), results[1]

    def without_states(state: tff.Value, clients: tff.Value) -> Any:
        return of_cohort(state, clients, None)

    run = computation(of_cohort if states else without_states)

    def evaluate(state: Any, cohorts: Iterable[Sequence[Client]]) -> Any:
        total = None
        by_id: dict[int, Any] = {}
        for cohort in cohorts:
            ids = [int(client[0]) for client in cohort]
            sums, each = run(state, list(cohort), *([states.read(state, ids)] if states else []))
            total = sums if total is None else tf.nest.map_structure(np.add, total, sums)
            by_id |= dict(zip(ids, each, strict=True))
        if total is None:
            raise ValueError("There is no client to evaluate. Pass a list of cohorts.")
        pooled = finalize(spec, tf.nest.map_structure(tf.constant, total))
        return tf.nest.map_structure(lambda value: value.numpy(), pooled), by_id

    return evaluate
