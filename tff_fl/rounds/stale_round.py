"""A round whose clients downloaded their slices in earlier rounds."""

from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_fl.rounds import mean, process
from tff_fl.rounds.aggregation import Aggregation
from tff_fl.rounds.client_update import ClientResult, ClientUpdate
from tff_fl.rounds.info import ProcessInfo
from tff_fl.rounds.round import Round
from tff_fl.rounds.rule_chain import RuleChain
from tff_fl.rounds.server import Server
from tff_fl.rounds.tracing import at_clients, plain_computation
from tff_fl.rounds.versions import BufferedProcess

_SYNCHRONOUS = "which assumes synchronous rounds. Leave out the rule or buffer_size."


class StaleAggregation(Aggregation):
    def require_fit(self, rules: RuleChain, messages: dict[str, Any]) -> None:
        if messages:
            raise ValueError(f"The rule {next(iter(messages))} sends a message, {_SYNCHRONOUS}")


class StaleRound(Round):
    """In place of clients' states, it is called with their slices and a factor on each update."""

    _client_update: Any

    def __init__(self, client: ClientUpdate, server: Server) -> None:
        rules = client.rules
        for link in rules.links:
            # A state that is there to be evaluated, such as a running mean, stays on the server.
            shares = link.name in rules.server_states and not link.has("evaluated_weights")
            if shares or link.name in rules.client_states:
                raise ValueError(f"The rule {link.name} keeps state, {_SYNCHRONOUS}")
        if rules.is_personal:
            raise ValueError("Personal models need synchronous rounds. Leave out buffer_size.")
        super().__init__(client, server)
        self._undiscounted = self._client_update
        self._client_update = self._discounted

    def inputs(self, state: tff.Value, clients: tff.Value, own_states: Any) -> Any:
        slices, factors = own_states
        shared = tff.federated_broadcast(state.rules) if self._rules.server_states else None
        return tff.federated_zip(self._client.inputs(slices, clients, shared)), factors

    def buffered(self, info: ProcessInfo) -> BufferedProcess:
        next_round = self.computation(
            lambda state, clients, slices, factors: self(state, clients, (slices, factors))[:2],
            further=[at_clients(self._holding.slice_type()), at_clients(np.float32)],
        )
        return BufferedProcess(
            self.initialize,
            self._holding.build_select(),
            next_round,
            process.weight_accessors(self.initialize, self._holding, self._rules),
            self.completed(info, None),
        )

    def _discounted(self, given: Any) -> tff.Value:
        inputs, factors = given
        results = self._undiscounted(inputs)

        @plain_computation(results.type_signature.member, np.float32)
        def discount(result: ClientResult, factor: tf.Tensor) -> ClientResult:
            update = result.output.update
            update = update._replace(delta=mean.weighted(update.delta, factor))
            return result._replace(output=result.output._replace(update=update))

        return tff.federated_map(discount, (results, factors))
