"""Nested widths: SHeteroFL (Hong et al. 2022) and FjORD (arXiv 2102.13451)."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import tensorflow as tf

from tff_fl.rounds import Rule, RuleClient


@dataclasses.dataclass(frozen=True)
class Nested(Rule):
    """A client also trains the narrower tiers' models, which are the first of its own units.

    With `widths="all"`, each step adds all their losses, times `weight`, to the client's own. With
    "one", a step draws one width, the client's own included, and trains only that.

    A narrower model learns from the labels by 1 - `distillation`, and from the outputs of the
    client's model by `distillation`. That teacher then learns from the labels in every step.
    """

    widths: Literal["all", "one"] = "all"
    distillation: float = 0.0
    weight: float = 1.0
    trains_narrower: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if self.widths not in ("all", "one"):
            raise ValueError(f"widths is {self.widths!r}; use 'all' or 'one'.")
        if not 0 <= self.distillation <= 1:
            raise ValueError(f"distillation is {self.distillation}; give a share from 0 to 1.")
        if not 0 < self.weight < math.inf:
            raise ValueError(f"The narrower models' weight is {self.weight}; give more than 0.")

    def loss(self, client: RuleClient, outputs: Any, loss: tf.Tensor) -> tf.Tensor:
        def of_narrower(keep: Any) -> tf.Tensor:
            narrow, share = client.predict(client.batch.x, keep=keep), self.distillation
            hard = (1 - share) * client.loss(narrow) if share < 1 else 0
            soft = share * client.soft_loss(narrow, outputs) if share else 0
            return self.weight * tf.cast(hard + soft, loss.dtype)

        others = [functools.partial(of_narrower, keep) for keep in client.narrower]
        if self.widths == "all" or not others:
            return tf.add_n([loss, *(other() for other in others)])
        drawn = tf.random.stateless_uniform([], client.seed(), 0, len(others) + 1, tf.int32)
        own = loss if self.distillation else tf.cast(tf.equal(drawn, 0), loss.dtype) * loss
        return own + tf.switch_case(drawn, [lambda: tf.zeros([], loss.dtype), *others])

    def operations(self, own: float, narrower: Sequence[float]) -> float:
        if self.widths == "all":
            return sum(narrower)
        spared = 0 if self.distillation else own * len(narrower)
        return (sum(narrower) - spared) / (len(narrower) + 1)
