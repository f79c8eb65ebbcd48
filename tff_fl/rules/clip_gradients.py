"""Gradient clipping on the clients."""

import dataclasses
import math

import tensorflow as tf

from tff_fl.rounds import Rule, RuleClient, Weights


@dataclasses.dataclass(frozen=True)
class ClipGradients(Rule):
    """Scales a step's gradients down to an L2 norm of `norm`, taken over all weights together.

    It reports the `share` of steps that it clipped.
    """

    norm: float = 1.0

    def __post_init__(self) -> None:
        if not 0 < self.norm < math.inf:
            raise ValueError(f"The norm to clip at is {self.norm}; give a number above 0.")

    def gradients(self, client: RuleClient, gradients: Weights) -> Weights:
        # In float64, where the squares of a gradient that is merely huge do not overflow.
        norm = tf.linalg.global_norm([tf.cast(g, tf.float64) for g in gradients])
        client.report(share=norm > self.norm)
        factor = self.norm / tf.maximum(norm, self.norm)
        return [g * tf.cast(factor, g.dtype) for g in gradients]
