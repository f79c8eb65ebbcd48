"""Rules, builders and other parts, as a user would write them for specs."""

import dataclasses
import json
from pathlib import Path
from typing import Literal

import tensorflow as tf
import tensorflow_federated as tff

import tff_fl
from tests.algorithms import problems


def mlp():
    return problems.mlp()


@dataclasses.dataclass(frozen=True)
class ScaledSteps(tff_fl.Rule):
    factor: float = 1.0

    def gradients(self, client, gradients):
        client.report(factor=self.factor)
        return [self.factor * gradient for gradient in gradients]


@dataclasses.dataclass(frozen=True)
class EveryType(ScaledSteps):
    count: "int" = 1
    switch: bool = True
    text: str = "a"
    widths: tuple[float, ...] = (0.5, 1.0)
    limit: float | None = None
    kind: Literal["flip", "noise"] = "flip"


class Tethered(tff_fl.rules.Ditto):
    pass


@dataclasses.dataclass(frozen=True)
class FromUnit(tff_fl.Selection):
    first: int = 0

    def choose(self, context):
        return from_unit(context, self.first)


class OwnBlocks(tff_fl.selections.Blocks):
    pass


def from_unit(context, first=0):
    return {group: first + tf.range(count) for group, count in context.kept.items()}


def clipped(norm=1):
    return tff.aggregators.clipping_factory(float(norm), tff.aggregators.MeanFactory())


def only_in(round, number: int):
    return tf.cast(round == number, tf.float32)


def scaled_entropy(labels, logits, factor=1.0):
    return factor * tf.keras.losses.sparse_categorical_crossentropy(labels, logits, True)


def mean_label(labels, outputs):
    return tf.cast(tf.reshape(labels, [-1]), tf.float32)


@dataclasses.dataclass(frozen=True)
class StopAfter(tff_fl.training.Callback):
    rounds: int

    def reason_to_stop(self, rows):
        return "that is enough" if len(rows) >= self.rounds else None


def log(end, to: Path):
    with to.open("a") as file:
        print(json.dumps(end.round), file=file)


def narrow(model_fn, client_optimizer, seed, rules=(), client_weighting="uniform", width=0.5):
    return tff_fl.build_submodel_fed_avg(
        model_fn,
        keep=width,
        client_optimizer=client_optimizer,
        client_weighting=client_weighting,
        rules=rules,
        seed=seed,
    )


def forwarding(model_fn, **arguments):
    return tff_fl.build_fed_avg(model_fn, **arguments)
