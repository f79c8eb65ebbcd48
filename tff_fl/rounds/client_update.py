"""A round's second step: every client does its work. This is only the wiring to TFF."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

from tff_fl._internal import raw_draws
from tff_fl.client.messages import Summand
from tff_fl.client.setup import ClientSetup
from tff_fl.client.upload import client_result
from tff_fl.rounds.tracing import client_type, local_computation, type_like


class ClientUpdate:
    """Maps `client_result` over a cohort: once, or twice around a sum."""

    def __init__(self, setup: ClientSetup, slice_type: tff.Type) -> None:
        self.setup, self._slice_type = setup, slice_type
        self._passes = self._traced_passes()

    def __call__(self, inputs: tff.Value) -> tuple[tff.Value, tff.Value | None]:
        """Within a round: `{ClientResult}@CLIENTS`, and any `cohort_sum` at the server."""
        first, second = self._passes
        if second is None:
            return tff.federated_map(first, inputs), None
        total = tff.federated_sum(tff.federated_map(first, inputs).values)
        return tff.federated_map(second, (inputs, tff.federated_broadcast(total))), total

    def _traced_passes(self) -> tuple[tff.Computation, tff.Computation | None]:
        """A client's computation, and the one that follows it if a rule sums over the cohort."""
        setup = self.setup

        def work(inputs: Any, total: Any = None) -> Any:
            result = client_result(setup, inputs, total)
            if raw_draws.has_drawn():
                setup.readers_of_ids.append("dropout, or another random draw,")
            return result

        first = self.traced(lambda inputs: work(inputs))
        answer = first.type_signature.result
        if answer.python_container is not Summand:
            return first, None
        if setup.terms.has_noise:
            raise ValueError(
                f"The rule {tff.structure.name_list(answer.values)[0]} shows clients a sum over "
                "the cohort, so one client's data would reach the others' updates, and epsilon "
                "would not hold. Leave out the rule or the noise."
            )
        return first, self.traced(lambda inputs, total: work(inputs, total), answer.values)

    def traced(self, work: Callable[..., Any], *others: tff.Type) -> tff.Computation:
        """A computation that takes a client's `inputs`, and then any others."""
        setup, rules = self.setup, self.setup.rules
        states = map(type_like, (rules.server_states, tf.nest.flatten(rules.client_states)))
        types = setup.inputs(self._slice_type, client_type(setup.slicer.spec.input_spec), *states)
        return local_computation(types, *others)(work)
