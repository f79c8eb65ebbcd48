"""Evaluation of a running mean of the server's weights (after Polyak and Juditsky 1992)."""

import dataclasses
from typing import Any

import tensorflow as tf

from tff_fl.rounds import Rule, RuleServer, Weights


@dataclasses.dataclass(frozen=True)
class RunningMean(Rule):
    """A run evaluates and saves the mean of the weights after each round. Training is unchanged.

    The weights of k rounds ago count `decay` ** k times as much as the latest. BatchNorm's
    statistics are measured afresh for that mean.
    """

    decay: float = 0.95

    def __post_init__(self) -> None:
        if not 0 <= self.decay < 1:
            raise ValueError(f"The running mean's decay is {self.decay}; give 0 up to below 1.")

    def server_state(self, weights: Weights) -> Any:
        return {"mean": list(map(tf.zeros_like, weights)), "rounds": tf.zeros([], tf.float64)}

    def mean(self, server: RuleServer, mean: Weights) -> Weights:
        # This hook precedes the server's step, so the state lags by a round.
        with_latest = self._including(server.state, server.weights)
        rounds = tf.where(server.round > 1, with_latest["rounds"], 0)
        server.state = with_latest | {"rounds": rounds}
        return mean

    def evaluated_weights(self, state: Any, weights: Weights) -> Weights:
        return self._including(state, weights)["mean"]

    def _including(self, state: Any, weights: Weights) -> dict[str, Any]:
        rounds = self.decay * state["rounds"] + 1
        pairs = zip(state["mean"], weights, strict=True)
        mean = [w + (old - w) * tf.cast(1 - 1 / rounds, w.dtype) for old, w in pairs]
        return {"mean": mean, "rounds": rounds}
