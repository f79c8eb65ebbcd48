"""A client's end of `RuleClient.cohort_sum`."""

from typing import Any

import tensorflow as tf

from tff_fl.rounds.holding import Holding
from tff_fl.rounds.rule import Weights
from tff_fl.rounds.weight_shaped import WeightShaped
from tff_fl.shapes import with_shape


class Exchange:
    """`total` is the cohort's sum at the server's size, or None in the pass that gathers it."""

    def __init__(self, holding: Holding, indices: Any, weights: Weights, total: Any) -> None:
        self._holding, self._indices, self._weights, self._total = holding, indices, weights, total
        self.given: dict[str, Any] = {}  # Under the rule's name.

    def summed(self, name: str, values: Any) -> Any:
        self.given[name] = values
        if self._total is None:
            return tf.nest.map_structure(tf.identity, values)
        return WeightShaped(values, self._weights).map(self._cut, self._total[name])

    def _cut(self, full: Weights) -> Weights:
        pairs = zip(self._holding.gather(full, self._indices), self._weights, strict=True)
        return [with_shape(value, like.shape) for value, like in pairs]
