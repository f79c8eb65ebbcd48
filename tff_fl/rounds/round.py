"""The round of every builder but gossip: select, client update, mean, server update."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_fl.client.messages import ClientResult
from tff_fl.client.setup import ClientSetup
from tff_fl.client.work import ClientWork
from tff_fl.rounds import metrics
from tff_fl.rounds.aggregation import Aggregation
from tff_fl.rounds.client_update import ClientUpdate
from tff_fl.rounds.mean import weighted
from tff_fl.rounds.select import select_for
from tff_fl.rounds.server import Server, build_hooks_step
from tff_fl.rounds.tracing import at_clients, client_type, plain_computation, type_like, type_of
from tff_fl.runtime.by_default import by_default_local


class RoundOutput(NamedTuple):
    state: Any
    metrics: Any
    clients: Any  # `{ClientResult}@CLIENTS`


class Round:
    """The four steps, and their wiring. Call it inside a `tff.federated_computation`."""

    def __init__(self, setup: ClientSetup, aggregation: Aggregation, server: Server) -> None:
        self.setup = setup
        self.select = select_for(setup.slicer)
        self.client_update = ClientUpdate(setup, self.select.slice_type)
        self.mean = aggregation
        self.server = server
        self.initialize = server.build_initialize(aggregation.initialize, setup)

    @property
    def reader_of_ids(self) -> str | None:
        """Names something that makes the round's result depend on the clients' ids, if any does."""
        slicer = self.setup.slicer
        parts = {
            "the dealing of tiers": slicer.listed_tiers > 1,
            "the selection": slicer.chooser and "client_id" in slicer.chooser.reads,
            "the choice of keys": any(
                each.is_asked or each.table.outputs for each in slicer.tables
            ),
            "the robust aggregator, which puts the updates in order,": self.mean.robust,
        }
        readers = [name for name, reads in parts.items() if reads] + self.setup.readers_of_ids
        return readers[0] if readers else None

    def __call__(self, state: tff.Value, clients: tff.Value, own_states: Any = None) -> RoundOutput:
        slices, changes = self.select(state, clients)
        inputs = self.inputs(state, slices, clients, own_states)
        return self.from_inputs(_replaced(state, changes) if changes else state, inputs)

    def inputs(
        self, state: tff.Value, slices: tff.Value, clients: tff.Value, own_states: Any = None
    ) -> tff.Value:
        """All that each client is given, as one value at the clients."""
        shared = tff.federated_broadcast(state.rules) if self.setup.rules.server_states else None
        return tff.federated_zip(self.setup.inputs(slices, clients, shared, own_states))

    def from_inputs(
        self, state: tff.Value, inputs: tff.Value, factors: tff.Value | None = None
    ) -> RoundOutput:
        """The last three steps. `factors` multiply each client's update, as staleness asks."""
        results, cohort_sum = self.client_update(inputs)
        if factors is not None:
            discount = plain_computation(results.type_signature.member, np.float32)(_discounted)
            results = tff.federated_map(discount, (results, factors))

        needs_all_rows = self.setup.rules.has("mean")  # Those hooks take the server's size.
        as_rows = not needs_all_rows and self.server.can_step_rows(self.setup.slicer.by_holders)
        aggregator, mean, measured = self.mean(
            state.aggregator, results.output.update, inputs.client.id, state.next_round, as_rows
        )
        changes = {"aggregator": aggregator}
        if self.setup.rules.act_at_the_server:
            given = [state, mean, tff.federated_sum(results.sums)]
            given += [] if cohort_sum is None else [cohort_sum]
            step = build_hooks_step(self.setup, *(x.type_signature.member for x in given))
            states, mean, reported = tff.federated_map(step, given)
            changes |= _by_name(states)
            measured |= _by_name(reported)

        state = _replaced(state, changes)
        update = self.server.build_update(state.type_signature.member, mean.type_signature.member)
        spec, has_noise = self.setup.slicer.spec, self.setup.terms.has_noise
        summary = metrics.summarised(spec, results.output.report, has_noise, measured)
        return RoundOutput(update(state, mean), summary, results)

    def computation(
        self, function: Callable[..., Any], state_type: Any = None, further: Sequence[Any] = ()
    ) -> tff.Computation:
        """Traces a function of the state, the cohort, its states if it has any, and `further`."""
        types = [state_type or self.initialize.type_signature.result]
        types.append(at_clients(client_type(self.setup.slicer.spec.input_spec)))
        if flat := tf.nest.flatten(self.setup.rules.client_states):
            types.append(at_clients(type_like(flat)))
        return tff.federated_computation(function, *types, *further)

    def on_each_client(
        self,
        read: Callable[[ClientWork, tf.data.Dataset], Any],
        collect: Callable[[tff.Value, tff.Value], tff.Value] | None = None,
    ) -> tff.Computation:
        """Maps `read(work, dataset)` over a cohort that has got its slices, and changes nothing.

        The computation takes the state, the cohort, its states if it has any, and the datasets.
        With `collect`, the last is a pair of the datasets and an int32 for each client, and the
        result is `collect(the clients' results, those numbers)`.
        """
        setup = self.setup

        def on_client(inputs: Any, dataset: tf.data.Dataset) -> Any:
            return setup.slicer.in_tier(
                inputs["client"].id, lambda tier: read(ClientWork(setup, tier, inputs), dataset)
            )

        data_type = tff.SequenceType(type_of(setup.slicer.spec.input_spec))
        traced = self.client_update.traced(on_client, data_type)

        def mapped(state: tff.Value, clients: tff.Value, own: Any, datasets: tff.Value) -> Any:
            inputs = self.inputs(state, self.select(state, clients)[0], clients, own)
            if collect is None:
                return tff.federated_map(traced, (inputs, datasets))
            return collect(tff.federated_map(traced, (inputs, datasets[0])), datasets[1])

        def without_states(state: tff.Value, clients: tff.Value, datasets: tff.Value) -> Any:
            return mapped(state, clients, None, datasets)

        function = mapped if self.setup.rules.client_states else without_states
        last = (at_clients(data_type), at_clients(np.int32)) if collect else at_clients(data_type)
        return by_default_local(self.computation(function, further=[last]))


def _discounted(result: ClientResult, factor: tf.Tensor) -> ClientResult:
    update = result.output.update
    update = update._replace(delta=weighted(update.delta, factor))
    return result._replace(output=result.output._replace(update=update))


def _by_name(value: tff.Value) -> dict[str, tff.Value]:
    return {name: value[name] for name in tff.structure.name_list(value.type_signature.member)}


def _replaced(state: tff.Value, changes: dict[str, tff.Value]) -> tff.Value:
    container = state.type_signature.member.python_container
    fields = (changes[name] if name in changes else state[name] for name in container._fields)
    return tff.federated_zip(container(*fields))
