"""Each client's personal model: measured on the client's own examples, or given as Keras."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_fl.local.model_spec import ModelWeights
from tff_fl.rounds.client import Client
from tff_fl.rounds.client_update import ClientUpdate
from tff_fl.rounds.metrics import finalize
from tff_fl.rounds.tracing import at_clients, type_of
from tff_fl.rounds.visit import Visit
from tff_fl.stores.client_states import ClientStates

_add = functools.partial(tf.nest.map_structure, np.add)


class Examination(NamedTuple):
    id: int
    test: tf.data.Dataset
    training: tf.data.Dataset | None = None  # For all of `PersonalModels.epochs`.


class PersonalModels:
    """A `ProcessInfo.personal`. A client gets the slice that it would train in the next round.

    Attributes:
      epochs: For how many a model needs its client's training data. 0 if it needs none.
      has_local_weights: Whether part of the server's model is never trained.
    """

    def __init__(
        self,
        update: ClientUpdate,
        inputs_of: Callable[..., tff.Value],
        computation: Callable[..., tff.Computation],
        states: ClientStates | None,
    ) -> None:
        self._update, self._inputs_of, self._computation = update, inputs_of, computation
        self._states, self._spec = states, update.holding.spec
        self.epochs = max(update.rules.personal_epochs, int(update.holding.selects_by_data))
        self.has_local_weights = bool(update.rules.local)

        def measure(visit: Visit, test: tf.data.Dataset) -> Any:
            visit.model.evaluate(test)
            return visit.model.metrics()

        self._measure = self._for_each(measure, lambda sums: (sums, finalize(self._spec, sums)))

    def __call__(
        self, state: Any, cohorts: Iterable[Sequence[Examination | Client]]
    ) -> tuple[Any, dict[int, Any]]:
        """The metrics over all examples, and by id. A client may come several times."""
        if self._update.holding.depends_on_cohort:  # Each alone, as `as_keras` cuts it.
            cohorts = ([each] for cohort in cohorts for each in cohort)
        sums: dict[int, Any] = {}
        by_id: dict[int, Any] = {}
        for cohort in cohorts:
            given = [Examination(*each) for each in cohort]
            for each, (own, metrics) in zip(given, self._measure(state, given), strict=True):
                if (id := int(each.id)) in sums:
                    own = _add(sums[id], own)
                    metrics = self._finalized(own)
                sums[id], by_id[id] = own, metrics
        if not sums:
            raise ValueError("There is no client to evaluate. Pass a list of cohorts.")
        return self._finalized(functools.reduce(_add, sums.values())), by_id

    def as_keras(self, state: Any, client: Client) -> tf.keras.Model:
        """`client` has its training data."""
        [(weights, indices)] = self._weights(state, [Examination(*client, client.data)])
        return self._update.holding.as_keras(ModelWeights(*weights), indices, client.id)

    @functools.cached_property
    def _weights(self) -> Callable[..., Any]:
        return self._for_each(lambda visit, _: (visit.model.weights(), visit.indices), tuple)

    def _for_each(
        self, work: Callable[[Visit, tf.data.Dataset], Any], finish: Callable[[Any], Any]
    ) -> Callable[[Any, Sequence[Examination]], Any]:
        """Runs `work` with each client's personal model and its test data."""
        update, states = self._update, self._states
        test_type = tff.SequenceType(type_of(self._spec.input_spec))

        def on_client(inputs: Any, test: tf.data.Dataset) -> Any:
            def in_tier(tier: int) -> Any:
                visit = update.visit(tier, inputs)
                visit.personalise()
                return work(visit, test)

            return finish(update.holding.in_tier(inputs["client"].id, in_tier))

        traced = update.traced(on_client, test_type)

        def of_cohort(state: tff.Value, clients: tff.Value, own: Any, tests: tff.Value) -> Any:
            return tff.federated_map(traced, (self._inputs_of(state, clients, own), tests))

        def without_states(state: tff.Value, clients: tff.Value, tests: tff.Value) -> Any:
            return of_cohort(state, clients, None, tests)

        function = of_cohort if states else without_states
        computation = self._computation(function, further=[at_clients(test_type)])

        def run(state: Any, cohort: Sequence[Examination]) -> Any:
            if update.rules.personal_epochs and any(each.training is None for each in cohort):
                raise ValueError("These personal models need their clients' training data too.")
            clients = [Client(id, test if own is None else own) for id, test, own in cohort]
            kept = [states.read(state, [each.id for each in cohort])] if states else []
            return computation(state, clients, *kept, [each.test for each in cohort])

        return run

    def _finalized(self, sums: Any) -> Any:
        metrics = finalize(self._spec, tf.nest.map_structure(tf.constant, sums))
        return tf.nest.map_structure(lambda value: value.numpy(), metrics)
