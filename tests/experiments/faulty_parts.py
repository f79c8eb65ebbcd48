"""A user's parts that fail, each at the line that a comment marks with its name."""

import dataclasses

import tensorflow as tf

import tff_fl


@dataclasses.dataclass(frozen=True)
class Unmade(tff_fl.Rule):
    def __post_init__(self):
        raise ValueError("not like this")  # Unmade


@dataclasses.dataclass(frozen=True)
class Misspelt(tff_fl.Rule):
    def gradients(self, client, gradients):
        return _helper(client, gradients)


def _helper(client, gradients):
    return [g * client.no_such_thing for g in gradients]  # Misspelt


@dataclasses.dataclass(frozen=True)
class Misshapen(tff_fl.Rule):
    def mean(self, server, mean):
        return [part + tf.ones([7, 7]) for part in mean]  # Misshapen


@dataclasses.dataclass(frozen=True)
class Asserting(tff_fl.Rule):
    def gradients(self, client, gradients):
        tf.debugging.assert_less(client.round, 2, "too late")  # Asserting
        return gradients


@dataclasses.dataclass(frozen=True)
class OutOfRange(tff_fl.Rule):
    def batch(self, client, batch):
        labels = tf.gather(tf.range(2), batch.y)  # OutOfRange
        return batch._replace(y=tf.cast(labels, batch.y.dtype))


def measure(labels, outputs):
    return {}["no such key"]  # measure


def schedule(round):
    return 1 / 0  # schedule


def callback(end):
    return end.row["no such column"]  # callback


def builder(model_fn):
    raise NotImplementedError("later")  # builder
