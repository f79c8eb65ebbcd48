"""The server, as a rule's `mean` hook sees it, and the computation that calls those hooks."""

from __future__ import annotations

import collections
import zlib
from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

from tff_fl import seeds
from tff_fl.local.finite import chosen
from tff_fl.rounds.client_update import RuleSums
from tff_fl.rounds.mean import MeanUpdate
from tff_fl.rounds.rule import Weights
from tff_fl.rounds.rule_chain import Link, RuleChain
from tff_fl.rounds.tracing import local_computation


class RuleServer:
    """The `server` of a rule's `mean` hook. Each rule has its own, and weights are of full size.

    Attributes:
      state: What this rule keeps on the server; see `Rule.server_state`. Assign to it. If every
        client was dropped, it stays as it was.
    """

    # A misspelt assignment must not pass in silence.
    __slots__ = (
        "_draws",
        "_is_private",
        "_link",
        "_metrics",
        "_rules",
        "_server",
        "_sums",
        "state",
    )

    def __init__(
        self, rules: RuleChain, link: Link, state: Any, sums: RuleSums, is_private: bool
    ) -> None:
        self.state: Any = link.state_in(state)
        self._server = state
        self._rules, self._link, self._sums, self._is_private = rules, link, sums, is_private
        self._metrics: dict[str, tf.Tensor] = {}
        self._draws = 0

    @property
    def round(self) -> tf.Tensor:
        """An int32 that counts from 1."""
        return self._server.next_round

    @property
    def weights(self) -> Weights:
        """The trainable weights before this round's step."""
        return list(self._server.global_model_weights.trainable)

    @property
    def messages(self) -> Any:
        """The sum of what this rule's clients sent with `client.send`."""
        return self._sums.messages.get(self._link.name, ())

    @property
    def clients(self) -> tf.Tensor:
        """How many of the cohort were usable, an int64."""
        return self._exact_sums().clients

    @property
    def total_weight(self) -> tf.Tensor:
        """The sum of their updates' weights, a float32."""
        return self._exact_sums().weight

    @property
    def divisors(self) -> Weights:
        """What each entry of the mean was divided by, as float32s that broadcast to each weight.

        That is the weight of the entry's holders under `average="holders"`, or else `total_weight`.
        """
        return list(self._exact_sums().holders) or [self.total_weight for _ in self.weights]

    @property
    def population(self) -> int:
        """The builder's `population`."""
        return self._rules.require_population(self._link)

    def seed(self, *counters: tf.Tensor | int) -> tf.Tensor:
        """A seed for `tf.random.stateless_*`, new for each rule, round and call."""
        self._draws += 1
        moment = zlib.crc32(self._link.name.encode()), self.round, self._draws
        return seeds.stream(self._rules.seed, seeds.Purpose.RULE_SERVER, *moment, *counters)

    def report(self, **metrics: tf.Tensor | float) -> None:
        """Adds to the round's metrics."""
        self._metrics |= {name: self._link.scalar(name, value) for name, value in metrics.items()}

    def _exact_sums(self) -> RuleSums:
        if self._is_private:
            raise ValueError(
                f"{type(self._link.rule).__name__} counts the usable clients, and differential "
                "privacy adds no noise to that count. Use the cohort's fixed size."
            )
        return self._sums


def build_rules_step(rules: RuleChain, is_private: bool, *types: tff.Type) -> tff.Computation:
    """`(<state, MeanUpdate, RuleSums> -> <the rules' states, MeanUpdate, {rule: metrics}>)`"""

    @local_computation(*types)
    def step(state: Any, mean: MeanUpdate, sums: RuleSums) -> Any:
        delta, states, metrics = list(mean.delta.trainable), {}, collections.OrderedDict()
        for link in rules.links:
            server = RuleServer(rules, link, state, sums, is_private)
            if link.has("mean"):
                delta = link.call("mean", server, delta)
            if link.name in rules.server_states:
                old = link.state_in(state)
                new = link.alike("server.state", server.state, old)
                states[link.name] = chosen(mean.usable, new, old)
            undefined = tf.constant(float("nan"), tf.float64)
            own = {
                name: tally[0] if name in link.counted else tally[0] / tally[1]
                for name, tally in sums.tallies.get(link.name, {}).items()
            }
            own |= {n: tf.where(mean.usable, v, undefined) for n, v in server._metrics.items()}
            if own:
                metrics[link.name] = collections.OrderedDict(own)
        states = {name: states[name] for name in rules.server_states}
        return states, mean._replace(delta=mean.delta._replace(trainable=delta)), metrics

    return step
