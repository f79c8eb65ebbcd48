import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tff_fl
from tests.algorithms import problems as p
from tests.algorithms.problems import layers, sgd

SIZES = {3: 5, 7: 11, 20: 2}


@pytest.mark.parametrize(
    "optimizers",
    [
        {"client": sgd(0.1), "server": sgd(1.0)},
        {"client": sgd(0.05, momentum=0.9), "server": tff.learning.optimizers.build_adam(0.01)},
    ],
    ids=["sgd", "momentum-adam"],
)
def test_fed_avg_and_a_whole_submodel_equal_tffs_fed_avg_on_the_stock_runtime(stock, optimizers):
    options = {"client_optimizer": optimizers["client"], "server_optimizer": optimizers["server"]}
    ours = tff_fl.build_fed_avg(p.mlp_fn, **options)
    whole = tff_fl.build_submodel_fed_avg(p.mlp_fn, keep=1.0, **options)
    theirs = tff.learning.algorithms.build_weighted_fed_avg(p.mlp_fn, *optimizers.values())
    clients = p.cohort(SIZES)
    start = theirs.initialize()
    expected, their_metrics = p.train(theirs, [client.data for client in clients], 3, start)

    for process in ours, whole:
        assert isinstance(process, tff.learning.templates.LearningProcess)
        state = process.set_model_weights(process.initialize(), theirs.get_model_weights(start))
        state, metrics = p.train(process, clients, 3, state)
        p.assert_close(process.get_model_weights(state), theirs.get_model_weights(expected))
        assert dict(metrics["train"]) == pytest.approx(dict(their_metrics["client_work"]["train"]))


def test_fed_prox_with_uniform_weights_and_decay_equals_numpy(local):
    process = tff_fl.build_fed_avg(
        p.mlp_fn,
        client_optimizer=sgd(0.2),
        proximal_strength=0.7,
        client_weighting="uniform",
        client_learning_rate_decay=0.5,
    )
    expected = p.weights_of(process.initialize())
    for rate in 0.2, 0.1, 0.05:
        deltas = [
            p.numpy_delta(expected, *p.examples(*c), rate, proximal=0.7) for c in SIZES.items()
        ]
        expected = [w + np.mean(d, axis=0) for w, *d in zip(expected, *deltas, strict=True)]
    p.assert_close(p.weights_of(p.train(process, p.cohort(SIZES), 3)[0]), expected)


def test_a_clipping_aggregator_equals_numpy(local):
    clipping = tff.aggregators.clipping_factory(0.05, tff.aggregators.MeanFactory())
    process = tff_fl.build_fed_avg(p.mlp_fn, client_optimizer=sgd(0.1), aggregator=clipping)
    start = p.weights_of(process.initialize())
    expected, norms = [np.float64(weight) for weight in start], {}
    for client_id, size in SIZES.items():
        delta = p.numpy_delta(start, *p.examples(client_id, size), 0.1)
        norms[client_id] = np.sqrt(sum((d**2).sum() for d in delta))
        shrink = min(1, 0.05 / norms[client_id])
        for total, d in zip(expected, delta, strict=True):
            total += d * shrink * size / sum(SIZES.values())
    state, metrics = p.train(process, p.cohort(SIZES) + p.bad_clients())
    p.assert_close(p.weights_of(state), expected)
    assert metrics["aggregator"]["clipped_count"] > 0
    assert metrics["largest_update_norm"] == pytest.approx(max(norms.values()), 1e-5)
    assert metrics["largest_update_client"] == max(norms, key=norms.get)


def test_privacy_hides_the_largest_update():
    noisy = tff.aggregators.DifferentiallyPrivateFactory.gaussian_fixed(1.0, 3, 1.0)
    process = tff_fl.build_fed_avg(
        p.mlp_fn, client_optimizer=sgd(0.1), aggregator=noisy, client_weighting="uniform"
    )
    assert "clients_dropped" in (metrics := str(process.next.type_signature.result.metrics))
    assert "largest" not in metrics


@pytest.mark.slow
def test_dropped_clients_do_not_dilute_an_unweighted_aggregator(local):
    options = {"client_optimizer": sgd(0.1), "client_weighting": "uniform"}
    plain = tff_fl.build_fed_avg(p.mlp_fn, **options)
    process = tff_fl.build_fed_avg(
        p.mlp_fn, aggregator=tff.aggregators.UnweightedMeanFactory(), **options
    )
    state, _ = p.train(process, p.cohort(SIZES) + p.bad_clients())
    p.assert_close(p.weights_of(state), p.weights_of(p.train(plain, p.cohort(SIZES))[0]))


@pytest.mark.slow
@pytest.mark.parametrize("keep", [None, 1.0], ids=["fed_avg", "submodel"])
def test_nested_statistics_are_averaged_and_frozen_weights_stay(local, keep):
    def keras_model():
        nested = tf.keras.Sequential(
            [layers.Input([p.FEATURES]), layers.BatchNormalization(momentum=0.5)], name="nested"
        )
        frozen = layers.Dense(4, trainable=False, bias_initializer=tf.constant_initializer(-0.0))
        return p.chain(nested, frozen, layers.BatchNormalization(trainable=False))

    options = {"client_optimizer": sgd(0.1), "server_optimizer": sgd(0.3, momentum=0.9)}
    build = tff_fl.build_submodel_fed_avg if keep else tff_fl.build_fed_avg
    process = build(
        lambda: p.classifier(keras_model()), **options, **({"keep": keep} if keep else {})
    )
    start = process.initialize()
    state, metrics = p.train(process, p.cohort(SIZES), state=start)

    expected = np.zeros(p.FEATURES)
    for client_id, size in SIZES.items():
        x, mean = p.examples(client_id, size)[0], 0
        for at in range(0, size, p.BATCH):
            mean = (mean + x[at : at + p.BATCH].mean(0)) / 2
        expected += mean * size / sum(SIZES.values())
    moving_mean, _, *frozen = state.global_model_weights.non_trainable
    np.testing.assert_allclose(moving_mean, expected, atol=1e-6)
    p.assert_identical(frozen, start.global_model_weights.non_trainable[2:])
    uploaded = 4 * p.FEATURES + 4 * p.CLASSES + p.CLASSES + 1
    assert metrics["bytes_up"] == len(SIZES) * uploaded * 4


def test_dropout_masks_follow_the_seed_the_round_and_the_client(local):
    def model_fn():
        return p.classifier(p.chain(layers.Dense(32), layers.Dropout(0.5)))

    first, again, other = (
        tff_fl.build_fed_avg(model_fn, client_optimizer=sgd(0.1), seed=seed) for seed in (1, 1, 2)
    )
    start = first.initialize()
    x, y = p.examples(0, 1)

    def mask(process, client_id, round_number, steps=1):
        state = start._replace(next_round=np.int32(round_number))
        state, _ = process.next(
            state, [p.client(client_id, x.repeat(steps, 0), y.repeat(steps), 1)]
        )
        return tuple(p.weights_of(state)[1] != 0)  # Only the kept units' biases move.

    assert mask(first, 1, 2) == mask(again, 1, 2)
    others = [mask(first, 2, 1), mask(first, 1, 1), mask(first, 2, 2), mask(other, 1, 2)]
    assert len({mask(first, 1, 2), *others}) == 5
    assert sum(mask(first, 1, 2, steps=4)) > sum(mask(first, 1, 2))
    p.assert_identical(again.initialize(), start)
    assert not np.array_equal(p.weights_of(other.initialize())[0], p.weights_of(start)[0])


@pytest.mark.slow
def test_building_leaves_the_users_model_and_generators_alone():
    model, x = p.mlp(), p.examples(0, 3)[0]
    before, numpy_state = model.predict(x, verbose=0), np.random.get_state()[1].copy()
    tff_fl.build_fed_avg(p.mlp_fn, client_optimizer=sgd(0.1))
    tff_fl.build_submodel_fed_avg(p.mlp_fn, keep=0.5, client_optimizer=sgd(0.1))
    tff_fl.build_evaluation(p.mlp_fn)
    np.testing.assert_array_equal(model.predict(x, verbose=0), before)
    assert len(model.get_weights()) == 6
    np.testing.assert_array_equal(np.random.get_state()[1], numpy_state)
    assert not np.array_equal(p.mlp().get_weights()[0], p.mlp().get_weights()[0])


def test_ids_may_be_numpy_integers_or_come_in_plain_tuples(stock):
    process = tff_fl.build_fed_avg(p.mlp_fn, client_optimizer=sgd(0.1))
    (client,) = p.cohort({4: 5})
    expected, _ = p.train(process, [client])
    for same in tff_fl.Client(np.int64(4), client.data), (4, client.data):
        p.assert_identical(p.train(process, [same])[0], expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["adafactor", "adagrad", "adamw", "rmsprop", "yogi"])
def test_the_server_steps_as_its_optimizer_does_eagerly(local, name):
    optimizer = getattr(tff.learning.optimizers, f"build_{name}")(0.05)
    process = tff_fl.build_fed_avg(p.mlp_fn, client_optimizer=sgd(0.1), server_optimizer=optimizer)
    start = p.weights_of(process.initialize())
    gradients = [np.float32(-d) for d in p.numpy_delta(start, *p.examples(0, 9), rate=0.1)]
    slots = optimizer.initialize([tf.TensorSpec(weight.shape) for weight in start])
    _, expected = optimizer.next(slots, *tf.nest.map_structure(tf.constant, (start, gradients)))
    p.assert_close(p.weights_of(p.train(process, p.cohort({0: 9}))[0]), expected, atol=1e-4)
