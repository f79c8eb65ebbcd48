"""Flips and shifts, read from the batches that a client trains on."""

import collections
import dataclasses
import itertools

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tff_fl
from tff_fl.rules import Augment

IMAGE = np.arange(40, dtype=np.float32).reshape(4, 5, 2)


@dataclasses.dataclass(frozen=True)
class Recorded(tff_fl.Rule):
    def client_state(self, weights):
        return tf.zeros([900, *IMAGE.shape])

    def after_step(self, client):
        client.state = tf.ensure_shape(client.batch.x, client.state.shape)


def build(rules, x_shape=IMAGE.shape, y_shape=(1,)):
    def model_fn():
        layers = tf.keras.layers
        dense = [layers.Flatten(), layers.Dense(np.prod(y_shape)), layers.Reshape(y_shape)]
        spec = tf.TensorSpec([None, *x_shape]), tf.TensorSpec([None, *y_shape])
        model = tf.keras.Sequential([layers.Input(x_shape), *dense])
        return tff_fl.from_keras_model(model, tf.keras.losses.MeanSquaredError(), spec)

    sgd = tff.learning.optimizers.build_sgdm(0.0)
    return tff_fl.build_fed_avg(model_fn, client_optimizer=sgd, rules=rules)


@pytest.mark.parametrize(("flip", "shift"), [(True, 1), (False, 2), (True, 0)])
def test_every_flip_and_shift_is_as_likely_and_the_seed_decides(flip, shift, local):
    process = build([Augment(flip, shift), Recorded()])
    batch = np.tile(IMAGE, (900, 1, 1, 1)), np.zeros((900, 1), np.float32)

    def seen(state, id):
        state, _ = process.next(state, [tff_fl.Client(id, tf.data.Dataset.from_tensors(batch))])
        return state, process.client_states(state, [id])[0]["recorded"]

    state, images = seen(process.initialize(), 0)
    padded = np.pad(IMAGE, [[shift] * 2, [shift] * 2, [0, 0]], "edge")
    starts, directions = range(2 * shift + 1), (1, -1)[: 1 + flip]
    possible = {
        padded[top : top + 4, left : left + 5][:, ::direction].tobytes()
        for top, left, direction in itertools.product(starts, starts, directions)
    }
    counts = collections.Counter(image.tobytes() for image in np.asarray(images))
    assert counts.keys() == possible
    expected = 900 / len(possible)
    assert all(abs(count - expected) < 4 * np.sqrt(expected) for count in counts.values())
    assert not np.array_equal(seen(state, 0)[1], images)
    assert not np.array_equal(seen(process.initialize(), 1)[1], images)
    np.testing.assert_array_equal(seen(process.initialize(), 0)[1], images)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Augment(shift=0.1), "whole number of pixels"),
        (lambda: build([Augment(shift=4)]), "4 by 5; shift by fewer"),
        (lambda: build([Augment(flip=True)], x_shape=(6,)), "images of a fixed height"),
        (lambda: build([Augment(flip=True)], y_shape=(4, 5, 1)), "labels are images too"),
    ],
)
def test_what_cannot_be_moved_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()
