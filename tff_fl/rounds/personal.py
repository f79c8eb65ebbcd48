"""Each client's personal model: measured on the client's own examples, or given as Keras.

The clients' sums behind their metrics are aggregated into a table with a row for each client. So
the runtime folds them as it does a round's updates, and Python handles only whole tables.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff
import tree

from tff_fl._internal import autograph, private_api
from tff_fl._internal.tensors import bytes_of
from tff_fl.client.measures import entries
from tff_fl.client.messages import Client
from tff_fl.client.moments import MeasuredModel, Place, learning_norms
from tff_fl.client.rule_chain import RuleChain
from tff_fl.client.slicer import Slicer
from tff_fl.client.spec import ModelSpec, ModelWeights
from tff_fl.client.work import ClientWork
from tff_fl.rounds.metrics import finalize
from tff_fl.rounds.round import Round
from tff_fl.rounds.tracing import (
    local_computation,
    plain_computation,
    specs_of,
    type_of,
    zeros,
)
from tff_fl.runtime.by_default import by_default_local
from tff_fl.stores.client_states import ClientStates
from tff_fl.stores.index import Arrays

_add = functools.partial(tree.map_structure, np.add)
_MOST_ROWS = 128
_STATES_READ = 32  # However large they are, so many clients' states may be in memory together.
_CALL_BYTES = 2**25  # Of a table, and of its clients' states. An AUC's sums are megabytes a client.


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

    def __init__(self, the_round: Round, states: ClientStates | None) -> None:
        self._round, self._setup, self._states = the_round, the_round.setup, states
        setup, self._spec = self._setup, self._setup.slicer.spec
        self._unfit_norms = unfit_norms(setup.slicer, setup.rules)
        needs_a_pass = setup.slicer.selects_by_data or bool(self._unfit_norms)
        self.epochs = max(setup.rules.personal_epochs, int(needs_a_pass))
        self.has_local_weights = bool(setup.rules.local)
        self._mean = MeanCopies(setup.slicer, setup.rules, states) if states else None
        # A client that tunes its copy, or that shares nothing, owes its model to no other's copy.
        shared = setup.rules.local.left_out_of(self._spec.changeable(self._spec.variables))
        self._may_lend = bool(tf.nest.flatten(shared.trainable)) and not setup.rules.personal_epochs

        by_states = max(_STATES_READ, _CALL_BYTES // max(1, bytes_of(setup.rules.client_states)))
        most_rows = 1 if setup.slicer.depends_on_cohort else min(by_states, _MOST_ROWS)
        self._tables = SumTables(self._spec, most_rows)

        def measure(work: ClientWork, test: tf.data.Dataset) -> Any:
            work.model.evaluate(test)
            return work.model.metrics()

        self._measure = self._for_each(measure, self._tables.collect)

    def __call__(
        self,
        state: Any,
        cohorts: Iterable[Sequence[Examination | Client]],
        lends_copies: bool = False,
    ) -> tuple[dict[str, Any], dict[int, dict[str, Any]]]:
        """Each entry of the metrics over all examples, and by id.

        A client may come several times in a row. With `lends_copies`, it gets the others' mean for
        local weights that it never trained.
        """
        given = (Examination(*each) for cohort in cohorts for each in cohort)
        clients = ((id, list(own)) for id, own in itertools.groupby(given, lambda x: int(x.id)))
        total: Any = None
        by_id: dict[int, dict[str, Any]] = {}
        while some := list(itertools.islice(clients, self._tables.rows)):
            table = self._measured(state, [own for _, own in some], lends_copies)
            columns = self._tables.finalized(table)
            for (id, _), *values in zip(some, *columns.values(), strict=True):
                assert id not in by_id, "A client's examinations must follow one another."
                by_id[id] = dict(zip(columns, values, strict=True))
            total = _summed(table, total)
        if total is None:
            raise ValueError("There is no client to evaluate. Pass a list of cohorts.")
        return {name: values[0] for name, values in self._tables.finalized(total).items()}, by_id

    def filled(self, state: Any, weights: ModelWeights) -> ModelWeights:
        """The server's `weights`, with the mean of the clients' copies in the local layers."""
        assert self._mean is not None
        return self._mean.in_model(state, weights)

    def as_keras(self, state: Any, client: Client, lends_copies: bool = False) -> tf.keras.Model:
        """The personal model of `client`, which comes with its training data."""
        cohort = [Examination(*client, client.data)]
        [(weights, indices)] = self._weights(state, cohort, lends_copies)
        return self._setup.slicer.as_keras(ModelWeights(*weights), indices, client.id)

    @functools.cached_property
    def _weights(self) -> Callable[..., Any]:
        return self._for_each(lambda work, _: (work.model.weights(), work.indices))

    def _measured(
        self, state: Any, clients: Sequence[Sequence[Examination]], lends_copies: bool
    ) -> Any:
        """The sums behind the metrics, with a row for each of these clients."""
        placed = [(each, np.int32(row)) for row, own in enumerate(clients) for each in own]
        tables = []
        # Where the units depend on the cohort, each comes alone, as `as_keras` cuts it.
        for part in [[x] for x in placed] if self._setup.slicer.depends_on_cohort else [placed]:
            cohort, rows = map(list, zip(*part, strict=True))
            tables.append(self._measure(state, cohort, lends_copies, rows))
        return tree.map_structure(lambda x: x[: len(clients)], functools.reduce(_add, tables))

    def _for_each(
        self,
        read: Callable[[ClientWork, tf.data.Dataset], Any],
        collect: Callable[[tff.Value, tff.Value], tff.Value] | None = None,
    ) -> Callable[..., Any]:
        """Runs `read` with each client's personal model and its test data."""
        setup, states = self._setup, self._states

        def on_client(work: ClientWork, test: tf.data.Dataset) -> Any:
            work.personalise()
            if self._unfit_norms:
                measure_statistics(work, self._unfit_norms)
            return read(work, test)

        computation = self._round.on_each_client(on_client, collect)

        def run(
            state: Any, cohort: Sequence[Examination], lends_copies: bool, rows: Any = None
        ) -> Any:
            if setup.rules.personal_epochs and any(each.training is None for each in cohort):
                raise ValueError("These personal models need their clients' training data too.")
            clients = [Client(id, test if own is None else own) for id, test, own in cohort]
            ids, tests = [int(each.id) for each in cohort], [each.test for each in cohort]
            kept = [states.read(state, ids)] if states else []
            if lends_copies and self._mean and self._may_lend:
                kept = [self._mean.lent(state, ids, kept[0])]
            return computation(state, clients, *kept, (tests, rows) if collect else tests)

        return run


class SumTables:
    """Tables of the sums behind a model's metrics, with a row for each client.

    Attributes:
      rows: How many a table has. Tracing `collect` lowers that if the sums are large.
    """

    def __init__(self, spec: ModelSpec, rows: int) -> None:
        self._spec, self.rows = spec, rows

    def collect(self, sums: tff.Value, rows: tff.Value) -> tff.Value:
        """Adds each client's sums to its row of a table at the server."""
        self._sum_specs = specs_of(sums.type_signature.member)
        self.rows = min(self.rows, max(2, _CALL_BYTES // bytes_of(self._sum_specs)))
        specs, each = self._specs(self.rows), tff.federated_zip((sums, rows))
        table_type = type_of(specs)

        @plain_computation(table_type, each.type_signature.member)
        def enter(table: Any, client: Any) -> Any:
            own, row = client
            return tf.nest.map_structure(
                lambda column, x: tf.tensor_scatter_nd_add(column, [[row]], [x]), table, own
            )

        empty = plain_computation(lambda: zeros(specs))
        merge = plain_computation(table_type, table_type)(
            lambda left, right: tf.nest.map_structure(tf.add, left, right)
        )
        keep = plain_computation(table_type)(lambda table: table)
        return tff.federated_aggregate(each, empty(), enter, merge, keep)

    def _specs(self, rows: int | None) -> Any:
        return tf.nest.map_structure(
            lambda spec: tf.TensorSpec([rows, *spec.shape], spec.dtype), self._sum_specs
        )

    @functools.cached_property
    def finalized(self) -> tff.Computation:
        """From a table of sums, gives a vector for each entry of the metrics."""

        @local_computation(type_of(self._specs(None)))
        def by_row(table: Any) -> Any:
            one = autograph.traced(
                lambda sums: collections.OrderedDict(entries(finalize(self._spec, sums))),
                self._sum_specs,
            )
            dtypes = tf.nest.map_structure(lambda value: value.dtype, one.structured_outputs)
            return tf.map_fn(one, table, fn_output_signature=dtypes, parallel_iterations=1)

        return by_default_local(by_row)


def _summed(table: Any, total: Any) -> Any:
    """Adds the rows to the one of `total` in their order, so that a table's size has no say."""
    if total is not None:
        table = tree.map_structure(lambda *parts: np.concatenate(parts), total, table)
    return tree.map_structure(lambda rows: np.cumsum(rows, 0, rows.dtype)[-1:].copy(), table)


class MeanCopies:
    """The mean of the clients' copies of their local layers, for whoever has no trained copy.

    Only evaluation reads it. No client trains on it, and it counts in no bytes.
    """

    def __init__(self, slicer: Slicer, rules: RuleChain, states: ClientStates) -> None:
        self._slicer, self._rules, self._states = slicer, rules, states
        self._latest: dict[tuple[int, int], tuple[Arrays, set[int]]] = {}

    def in_model(self, state: Any, weights: ModelWeights) -> ModelWeights:
        """`weights`, which are those of the server's model, with the mean in its local layers."""
        slicer, spec = self._slicer, self._slicer.spec
        stored = slicer.from_model(weights)
        changed = self._rules.local.put_into(spec.changeable(stored), self._measured(state)[0])
        model = slicer.as_model(spec.with_changed(stored, changed))
        return tf.nest.map_structure(np.asarray, model)

    def lent(self, state: Any, ids: Sequence[int], states: Sequence[Arrays]) -> list[Arrays]:
        """Clients' states, with the mean for their copies or for the units that they never held."""
        (mean, sampled), lent = self._measured(state), list(map(list, states))
        weights = list(zip(self._places, self._untrained(state), mean, strict=True))
        for id, own in zip(ids, lent, strict=True):
            for at, start, others in weights:
                if id not in sampled:
                    own[at] = others
                elif self._slicer.units_move:
                    own[at] = np.where(own[at] == start, others, own[at])
        return lent

    @functools.cached_property
    def _places(self) -> list[int]:
        """Where the copies are in a client's flat state."""
        places = np.arange(len(tf.nest.flatten(self._rules.client_states)))
        return self._states.by_rule(list(places))[self._rules.local_name]

    def _untrained(self, state: Any) -> Arrays:
        changeable = self._slicer.spec.changeable(state.global_model_weights)
        return list(map(np.asarray, self._rules.local.among(changeable)))

    def _measured(self, state: Any) -> tuple[Arrays, set[int]]:
        """Each entry is averaged over the clients that have changed it, as on submodels."""
        if (key := (int(state.next_round), int(state.store_mark))) not in self._latest:
            states = self._states
            first, sampled = self._untrained(state), states.sampled(state)
            sums, counts = ([np.zeros(each.shape) for each in first] for _ in range(2))
            ids = sorted(sampled)
            for some in (ids[at : at + _STATES_READ] for at in range(0, len(ids), _STATES_READ)):
                for own in states.read(state, some):
                    for total, count, at, start in zip(
                        sums, counts, self._places, first, strict=True
                    ):
                        total += own[at] - start
                        count += own[at] != start
            mean = [
                (start + total / np.maximum(count, 1)).astype(start.dtype)
                for total, count, start in zip(sums, counts, first, strict=True)
            ]
            self._latest = {key: (mean, sampled)}
        return self._latest[key]


def unfit_norms(slicer: Slicer, rules: RuleChain) -> list[Place]:
    """The layers to measure: none if the server's statistics fit, or clients keep their own."""
    spec = slicer.spec
    shared = rules.local.left_out_of(spec.changeable(spec.variables)).statistics
    if not (slicer.mixes_statistics and tf.nest.flatten(shared)):
        return []
    if rules.has("personal_statistics"):
        return []
    return learning_norms(ModelSpec(slicer.model_spec.model_fn, recheck=False))


def measure_statistics(work: ClientWork, places: list[Place]) -> None:
    """Measures BatchNorm's statistics on the client's examples, if it has usable ones."""
    model = work.model
    model_fn = work.slicer.fitted(work.slicer.model_fn(work.tier), work.tier, work.indices)
    with private_api.outside_the_trace():
        twin = MeasuredModel(model_fn, places)
    trainable = [variable.read_value() for variable in model.own_trainable]
    measured = twin.measure(ModelWeights(trainable, model.weights().non_trainable), work.client)
    for place, moments in zip(twin.places, measured, strict=True):
        for position, value in zip(place, (moments.mean, moments.variance), strict=True):
            variable = model.variables.non_trainable[position]
            variable.assign(tf.where(moments.count > 0, tf.cast(value, variable.dtype), variable))
    model.reseed(work.rules.seed, work.round, work.id)  # The twin has restarted the draws.
