import numpy as np
import pytest
import tensorflow as tf

import tff_fl
from tests.algorithms import problems as p
from tests.algorithms.problems import layers, sgd

SIZES = {20: 2, 3: 5, 400: 13, 7: 11, 8: 3}
IDS = sorted(SIZES)
RATE, MOMENTUM, DECAY = 0.1, 0.5, 0.8
# Directed, so that a transposed matrix would show.
DIRECTED = 0.5 * np.eye(5) + 0.3 * np.roll(np.eye(5), 1, 0) + 0.2 * np.eye(5)[[0, 3, 2, 1, 4]]


@pytest.fixture(scope="module")
def process():
    return tff_fl.build_gossip(
        p.mlp_fn,
        client_optimizer=sgd(RATE, MOMENTUM),
        mixing=DIRECTED,
        client_learning_rate_decay=DECAY,
    )


def vectors(state):
    """A row of trainable weights for each node."""
    stacks = state.nodes.weights.trainable
    return np.float64(np.concatenate([stack.reshape(len(stack), -1) for stack in stacks], axis=1))


def test_nodes_keep_their_own_weights_and_momentum_as_in_numpy(local, process):
    state = process.initialize()
    stacks = [np.repeat(np.float64(weight)[None], 5, 0) for weight in p.weights_of(state)]
    velocities = [np.zeros_like(stack) for stack in stacks]
    for number, dropped in enumerate([None, 7, None]):
        for row, i in enumerate(IDS):
            x, y = p.examples(i, SIZES[i])
            for at in range(0, 0 if i == dropped else len(y), p.BATCH):
                batch = slice(at, at + p.BATCH)
                gradients = p.numpy_gradients([s[row] for s in stacks], x[batch], y[batch])
                for stack, velocity, gradient in zip(stacks, velocities, gradients, strict=True):
                    velocity[row] = MOMENTUM * velocity[row] + gradient
                    stack[row] -= RATE * DECAY**number * velocity[row]
        stacks = [np.tensordot(DIRECTED, stack, 1) for stack in stacks]

        non_finite = p.bad_clients()[1].data
        clients = [c._replace(data=non_finite) if c.id == dropped else c for c in p.cohort(SIZES)]
        state, metrics = process.next(state, clients[number:] + clients[:number])
        p.assert_close(state.nodes.weights.trainable, stacks)
        p.assert_close(state.nodes.optimizer["accumulator"], velocities)
        p.assert_close(process.get_model_weights(state), [stack.mean(0) for stack in stacks])
        assert metrics["clients_dropped"] == (dropped is not None)

    size = sum(weight.nbytes for weight in p.weights_of(state))
    assert metrics["bytes_down"] == metrics["bytes_up"] == 7 * size  # Seven directed edges.


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (IDS[:4], "has 4, with 4 different"),
        ([*IDS, 9], "has 6, with 6 different"),
        ([*IDS, 3], "has 6, with 5 different"),
        ([*IDS[:4], 3], "has 5, with 4 different"),
        ([*IDS[:4], 21], r"ids are \[3 7 8 20 21\], not \[3 7 8 20 400\]"),
    ],
)
def test_a_wrong_cohort_is_refused(local, process, ids, message):
    state, _ = p.train(process, p.cohort(SIZES))
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"same 5 clients.*{message}"):
        process.next(state, [p.client(i, *p.examples(i, 2)) for i in ids])


@pytest.mark.slow
def test_sixteen_nodes_with_batch_16_equal_one_with_batch_256(local):
    mixing = tff_fl.mixing_matrix("complete", 16)
    process = tff_fl.build_gossip(p.mlp_fn, client_optimizer=sgd(0.5), mixing=mixing)
    state = process.initialize()
    expected = p.weights_of(state)
    for step in range(5):
        x, y = p.examples(step, 256)
        gradients = p.numpy_gradients(expected, x, y)
        expected = [w - 0.5 * g for w, g in zip(expected, gradients, strict=True)]
        state, metrics = process.next(
            state, [p.client(i, x[i::16], y[i::16], 16) for i in range(16)]
        )
        p.assert_close(p.weights_of(state), expected)
        assert metrics["disagreement"] < 1e-6


@pytest.mark.slow
def test_at_rate_zero_mixing_keeps_the_mean_and_contracts_the_disagreement(local):
    nodes = 23  # Enough to fill every level of the stacks that collect them.
    mixing = tff_fl.mixing_matrix("erdos_renyi", nodes)
    with pytest.warns(UserWarning, match=r"factor of 4\.8.*'shared' or 'scaled'"):
        process = tff_fl.build_gossip(
            p.mlp_fn, client_optimizer=sgd(0.0), mixing=mixing, init="independent"
        )
    second = np.linalg.svd(mixing, compute_uv=False)[1]
    state = process.initialize()
    assert len(np.unique(vectors(state), axis=0)) == nodes
    for _ in range(4):
        before = vectors(state)
        state, metrics = process.next(state, p.cohort(dict.fromkeys(range(nodes)[::-1], 1)))
        after = vectors(state)
        np.testing.assert_allclose(after, mixing @ before, atol=1e-6)
        np.testing.assert_allclose(after.mean(0), before.mean(0), atol=1e-6)
        was, now = (np.linalg.norm(each - each.mean(0)) for each in (before, after))
        assert 0 < now <= second * was
        assert metrics["disagreement"] == pytest.approx(now / np.sqrt(nodes), rel=1e-5)
        assert metrics["spectral_gap"] == pytest.approx(1 - second)


@pytest.mark.slow
def test_the_gain_restores_the_means_scale_and_leaves_constant_and_frozen_weights(local):
    def model_fn():
        frozen = layers.Dense(40, trainable=False)
        return p.classifier(p.chain(frozen, layers.Dense(60), layers.BatchNormalization()))

    mixing = tff_fl.mixing_matrix("complete", 9)
    process = tff_fl.build_gossip(model_fn, client_optimizer=sgd(0.1), mixing=mixing, init="scaled")
    start = process.initialize()
    kernel, bias, gamma, *_ = start.global_model_weights.trainable
    glorot = np.sqrt(2 / (40 + 60))
    assert kernel.std() == pytest.approx(glorot, rel=0.05)
    assert start.nodes.weights.trainable[0][4].std() == pytest.approx(3 * glorot, rel=0.05)
    assert (bias == 0).all() and (gamma == 1).all()
    state, _ = p.train(process, p.cohort(dict.fromkeys(range(9), 4)), state=start)
    p.assert_identical(*(each.global_model_weights.non_trainable[:2] for each in (state, start)))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"init": "random"}, "'shared', 'independent'"), ({"mixing": np.eye(3)}, "disconnected")],
)
def test_a_mistake_is_refused_at_build_time(options, message):
    with pytest.raises(ValueError, match=message):
        tff_fl.build_gossip(p.mlp_fn, client_optimizer=sgd(0.1), **{"mixing": DIRECTED} | options)


@pytest.mark.slow
def test_frozen_weights_never_travel(local):
    def model_fn():
        model = p.mlp()
        model.get_layer("first").trainable = False
        return p.classifier(model)

    ring = tff_fl.mixing_matrix("ring", 3)
    process = tff_fl.build_gossip(model_fn, client_optimizer=p.sgd(0.1), mixing=ring)
    _, metrics = p.train(process, p.cohort(dict.fromkeys(range(3), 2)))
    trainable = p.mlp().count_params() - (p.FEATURES + 1) * 8
    assert metrics["bytes_down_without_frozen"] == metrics["bytes_down"] == 6 * 4 * trainable


@pytest.mark.slow
def test_nodes_cost_what_as_many_clients_of_fed_avg_do(local, process, tmp_path):
    data = tff_fl.data.from_arrays(*p.examples(0, 62), num_clients=5)
    plain = tff_fl.build_fed_avg(p.mlp_fn, client_optimizer=sgd(RATE, MOMENTUM))
    options = {"total_rounds": 1, "clients_per_round": 5, "count_operations": True}
    (ours,), (theirs,) = (
        tff_fl.training.run(each, data, output_dir=tmp_path / name, **options).metrics
        for name, each in {"gossip": process, "plain": plain}.items()
    )
    assert ours["operations"] == theirs["operations"] > 0
    assert ours["client_memory"] == theirs["client_memory"] > 0
