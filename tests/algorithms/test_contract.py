"""What every training builder promises."""

import functools

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tff_fl
from tests.algorithms import problems as p
from tests.algorithms.problems import layers, sgd
from tff_fl.local.model_spec import ModelSpec

TOKENS = {3: [1, 2, 2], 7: [3, 4, 3, 4, 3], 20: [5, 6], 21: [7, 8, 9, 9]}  # None is shared.
SEED = 5
STEPPING = {"client_optimizer": sgd(0.2, momentum=0.5)}
OPTIONS = {
    "build_fed_avg": STEPPING,
    "build_submodel_fed_avg": STEPPING | {"keep": {"hidden": 12}},
    "build_keyed_fed_avg": STEPPING | {"layer": "words", "max_keys": 3},
    "build_fed_sgd": {"server_optimizer": tff.learning.optimizers.build_adam(0.05)},
    "build_scaffold": STEPPING | {"population": len(TOKENS)},
    "build_gossip": STEPPING | {"mixing": tff_fl.mixing_matrix("ring", len(TOKENS))},
}


def keras_model(dtype="float32", normalised=False):
    start = tf.keras.initializers.RandomNormal(stddev=1.0)
    return tf.keras.Sequential(
        [
            layers.Input([1], dtype=tf.int32),
            layers.Embedding(10, 6, start, name="words", dtype=dtype),
            layers.Flatten(dtype=dtype),
            layers.Dense(16, "tanh", name="hidden", dtype=dtype),
            layers.BatchNormalization(dtype=dtype) if normalised else layers.Dropout(0.1),
            layers.Dense(p.CLASSES, dtype=dtype),
        ]
    )


def model_fn(dtype="float32", normalised=False):
    return tff.learning.models.from_keras_model(
        keras_model(dtype, normalised),
        tf.keras.losses.CategoricalCrossentropy(from_logits=True),
        (tf.TensorSpec([None, 1], tf.int32), tf.TensorSpec([None, p.CLASSES], dtype)),
    )


def cohort(dtype="float32", empty=(), broken=()):
    """A token's class is its remainder by three."""
    clients = []
    for i, tokens in TOKENS.items():
        x = np.int32([] if i in empty else tokens)
        y = np.eye(p.CLASSES, dtype=dtype)[x % p.CLASSES]
        if i in broken:
            y[-1] = np.nan
        clients.append(p.client(i, x[:, None], y))
    return clients


def build(name, model_fn=model_fn):
    return getattr(tff_fl, name)(model_fn, seed=SEED, **OPTIONS[name])


def layout(state):
    return tf.nest.map_structure(lambda leaf: f"{leaf.dtype}{leaf.shape}", state)


@pytest.fixture(scope="module", params=OPTIONS)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def process(name):
    return build(name)


def test_every_training_builder_is_under_contract():
    builders = {name for name in tff_fl.__all__ if name.startswith("build_")}
    parts = {"select", "client_update", "sparse_mean", "server_update", "scaffold_round"}
    assert builders - {f"build_{name}" for name in [*parts, "evaluation"]} == set(OPTIONS)


def test_it_learns_what_no_one_client_knows(local, process):
    state, _ = p.train(process, cohort(), 120)
    model, tokens = keras_model(), np.arange(1, 10)
    process.get_model_weights(state).assign_weights_to(model)
    probabilities = tf.nn.softmax(model(tokens[:, None])).numpy()
    assert probabilities[range(9), tokens % p.CLASSES].min() > 0.8


def test_it_offers_what_the_training_loop_needs(local, name, process):
    assert process.info.name == name
    weights = ModelSpec(model_fn, SEED + 1).variables
    weights = tf.nest.map_structure(lambda variable: variable.numpy(), weights)
    state = process.set_model_weights(process.initialize(), weights)
    p.assert_identical(process.get_model_weights(state), weights)

    output = process.next(state, cohort())
    assert (state.next_round, output.state.next_round) == (1, 2)
    assert layout(output.state) == layout(state)
    assert list(output.metrics)[:4] == ["train", "bytes_down", "bytes_up", "clients_dropped"]
    assert output.metrics["train"]["num_examples"] == sum(map(len, TOKENS.values()))
    assert min(output.metrics["bytes_down"], output.metrics["bytes_up"]) > 0
    # Training went on from the weights that were set.
    moved = process.get_model_weights(output.state).trainable[0] - weights.trainable[0]
    assert 0 < abs(moved).max() < 0.5


def test_float64_and_batch_norm_keep_their_types(local, name):
    process = build(name, functools.partial(model_fn, "float64", normalised=True))
    start = process.initialize()
    state, metrics = p.train(process, cohort("float64"), 3, start)
    assert metrics["clients_dropped"] == 0
    assert layout(state) == layout(start)
    for before, after in zip(p.weights_of(start), p.weights_of(state), strict=True):
        assert after.dtype == np.float64
        assert not np.array_equal(before, after)
        assert not np.array_equal(after, np.float32(after))  # It never passed through float32.


def test_it_repeats_from_its_seed(local, name, process):
    p.assert_identical(p.train(build(name), cohort(), 3), p.train(process, cohort(), 3))
    seeded, unseeded = (ModelSpec(model_fn, seed).variables.trainable[0] for seed in (SEED, 0))
    np.testing.assert_array_equal(p.weights_of(process.initialize())[0], seeded)
    assert not np.array_equal(seeded, unseeded)


def test_a_non_finite_client_counts_as_an_empty_one(local, process):
    start, _ = p.train(process, cohort())
    expected, _ = process.next(start, cohort(empty=[3, 7]))
    state, metrics = process.next(start, cohort(empty=[3], broken=[7]))
    p.assert_identical(state, expected)
    assert all(np.isfinite(leaf).all() for leaf in tf.nest.flatten((state, metrics)))
    assert (metrics["clients_dropped"], metrics["train"]["num_examples"]) == (2, 6)
    assert metrics["largest_update_client"] in (20, 21) and metrics["largest_update_norm"] > 0
    assert not np.array_equal(p.weights_of(state)[0], p.weights_of(start)[0])


def test_the_model_stays_when_every_client_is_dropped(local, name, process):
    start, _ = p.train(process, cohort(), 2)
    state, metrics = process.next(start, cohort(empty=[3, 20], broken=[7, 21]))
    # Gossip's nodes still mix, which rounds their mean.
    compare = p.assert_close if name == "build_gossip" else p.assert_identical
    compare(p.weights_of(state), p.weights_of(start))
    assert (metrics["clients_dropped"], state.next_round) == (len(TOKENS), 4)
    assert np.isnan([metrics["train"]["loss"], metrics["largest_update_norm"]]).all()
    assert process.next(state, cohort()).metrics["clients_dropped"] == 0


def test_data_of_another_type_is_refused(local, process):
    with pytest.raises(TypeError, match=r"float32.*float64"):
        process.next(process.initialize(), cohort("float64"))


def test_labels_that_a_regression_would_broadcast_are_refused(name):
    def regression_fn():
        spec = (tf.TensorSpec([None, 1], tf.int32), tf.TensorSpec([None, 1]))
        loss = tf.keras.losses.MeanSquaredError()
        return tff.learning.models.from_keras_model(keras_model(), loss, spec)

    with pytest.raises(ValueError, match=r"\[None, 1\].*\[None, 3\]"):
        build(name, regression_fn)


def test_the_runtimes_agree(process):
    results = []
    for runtime in tff_fl.runtime.local, tff_fl.runtime.stock:
        with runtime():
            state, _ = p.train(process, cohort())
            state, metrics = process.next(state, cohort(empty=[3], broken=[20]))
        # SCAFFOLD's mark is a hash of the variates' bits.
        results.append((state._asdict() | {"store_mark": 0}, metrics))
    p.assert_close(*results)
