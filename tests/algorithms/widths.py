"""A tanh network with two hidden layers of 8 units, in Keras and in NumPy, for tiers of 2, 4, 8."""

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

import tff_fl

KEEP, WIDTHS, RATE, BATCH = [0.25, 0.5, 1.0], [2, 4, 8], 0.3, 4
SPEC = tf.TensorSpec([None, 5], tf.float64), tf.TensorSpec([None], tf.int64)


def keras_model(width=8, regularizer=None):
    def dense(units, name, activation="tanh"):
        options = {"bias_initializer": "random_normal", "kernel_regularizer": regularizer}
        return tf.keras.layers.Dense(units, activation, name=name, dtype="float64", **options)

    layers = [dense(width, "first"), dense(width, "second"), dense(3, "logits", None)]
    return tf.keras.Sequential([tf.keras.Input([5], dtype="float64"), *layers])


def model_fn(regularizer=None):
    loss = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    return tff_fl.from_keras_model(keras_model(regularizer=regularizer), loss, SPEC)


def build(model_fn=model_fn, **options):
    sgd = tff.learning.optimizers.build_sgdm(RATE)
    defaults = {"keep": KEEP, "selection": "static", "rescale": "none", "client_optimizer": sgd}
    return tff_fl.build_submodel_fed_avg(model_fn, **defaults | options)


def arrays(id):
    random = np.random.default_rng(id)
    return random.normal(size=(6 + id % 4, 5)), random.integers(3, size=6 + id % 4)


def cohort(ids):
    datasets = (tf.data.Dataset.from_tensor_slices(arrays(id)).batch(BATCH) for id in ids)
    return list(map(tff_fl.Client, ids, datasets))


def batches(id):
    x, y = arrays(id)
    return [(x[at : at + BATCH], y[at : at + BATCH]) for at in range(0, len(y), BATCH)]


def places(units):
    """An index for each weight."""
    units, inputs, classes = np.asarray(units), np.arange(5), np.arange(3)
    pairs = (inputs, units), (units, units), (units, classes)
    return [index for rows, columns in pairs for index in (np.ix_(rows, columns), columns)]


def cut(weights, units):
    return [weight[index] for weight, index in zip(weights, places(units), strict=True)]


def padded(narrow, units, like):
    full = [np.zeros_like(weight) for weight in like]
    for weight, index, values in zip(full, places(units), narrow, strict=True):
        weight[index] = values
    return full


def activations(weights, x, factor=1):
    first = np.tanh(x @ weights[0] + weights[1])
    second = np.tanh(factor * first @ weights[2] + weights[3])
    return first, second, factor * second @ weights[4] + weights[5]


def probabilities(weights, x, factor=1):
    powers = np.exp(activations(weights, x, factor)[2])
    return powers / powers.sum(1, keepdims=True)


def gradients(weights, x, targets, factor=1):
    """Of the mean cross-entropy, with `targets` as class numbers or as probabilities."""
    first, second, _ = activations(weights, x, factor)
    targets = np.eye(3)[targets] if targets.ndim == 1 else targets
    top = (probabilities(weights, x, factor) - targets) / len(x)
    middle = factor * top @ weights[4].T * (1 - second**2)
    bottom = factor * middle @ weights[2].T * (1 - first**2)
    pairs = (x, bottom), (factor * first, middle), (factor * second, top)
    return [part for inputs, error in pairs for part in (inputs.T @ error, error.sum(0))]


def holders_mean(weights, updates):
    """The weights after a round. An update is (its weight, its change, where it holds)."""
    result = []
    for at, weight in enumerate(weights):
        total = sum(count * change[at] for count, change, _ in updates)
        holders = sum(count * held[at] for count, _, held in updates)
        result.append(weight + total / np.maximum(holders, 1))
    return result


def assert_close(found, expected):
    assert len(found) == len(expected)
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-6, atol=1e-7)
