"""Finds the lists in a structure that are shaped like a model's trainable weights."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
import tree

from tff_fl.rounds.rule import Weights


class WeightShaped:
    """Knows where they lie in `template`, and so in any structure of its form."""

    def __init__(self, template: Any, weights: Sequence[Any]) -> None:
        shapes = [weight.shape for weight in weights]

        def marked(part: Any) -> list[bool] | None:
            if type(part) in (list, tuple) and [getattr(x, "shape", None) for x in part] == shapes:
                return [at == 0 for at in range(len(shapes))]
            return None

        marks = tf.nest.flatten(tree.traverse(marked, template))
        self.template = template
        self._spans = [slice(at, at + len(shapes)) for at, mark in enumerate(marks) if mark is True]

    @property
    def count(self) -> int:
        return len(self._spans)

    @property
    def has_any(self) -> bool:
        return bool(self._spans)

    def map(self, function: Callable[..., Weights], values: Any, *others: Any) -> Any:
        """`values`, with `function` of each such list and of its counterparts in `others`."""
        flat, besides = tf.nest.flatten(values), list(map(tf.nest.flatten, others))
        for span in self._spans:
            flat[span] = function(flat[span], *(other[span] for other in besides))
        return tf.nest.pack_sequence_as(self.template, flat)
