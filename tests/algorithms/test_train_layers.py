"""Clients that train only some layers, against NumPy."""

import functools
import gc

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tff_fl
from tests.algorithms import problems as p
from tests.algorithms.problems import layers, sgd
from tests.client import plain as plain_client
from tff_fl.client.costs import training_operations
from tff_fl.client.slicer import Slicer
from tff_fl.client.spec import ModelSpec
from tff_fl.client.trained_layers import LayerChoice
from tff_fl.train_layers import Cyclic, Last, Random

SIZES = {0: 6, 1: 9, 2: 5, 3: 7}
COUNTS = np.array([5 * 8 + 8, 8 * 6 + 6, 6 * 3 + 3])  # Of the weights in each layer of `p.mlp`.
PRODUCTS = 2 * np.array([5 * 8, 8 * 6, 6 * 3])


def by_id(turn):
    return tf.equal(tf.range(len(turn.layers)), turn.client_id % 2)


def numpy_round(weights, trained_by, decay=0.0):
    sums, holders = [np.zeros(w.shape) for w in weights], np.zeros(6)
    for id, size in SIZES.items():
        trained, own, (x, y) = np.repeat(trained_by(id), 2), weights, p.examples(id, size)
        for at in range(0, size, p.BATCH):
            gradients = p.numpy_gradients(own, x[at : at + p.BATCH], y[at : at + p.BATCH])
            own = [
                w - 0.3 * t * (g + decay * w)
                for w, g, t in zip(own, gradients, trained, strict=True)
            ]
        sums = [
            total + size * (new - old) for total, new, old in zip(sums, own, weights, strict=True)
        ]
        holders += size * trained
    return [w + total / max(n, 1) for w, total, n in zip(weights, sums, holders, strict=True)]


CHOICES = {
    "own": (by_id, {}, lambda _, id: np.arange(3) == id % 2),
    "cyclic": (
        Cyclic(1, full_rounds=1),
        {"rules": [tff_fl.rules.WeightDecay(0.1)]},
        lambda n, _: np.arange(3) == n - 2 if n > 1 else np.ones(3, bool),
    ),
    "last": (Last((1, 2)), {"keep": [1.0, 1.0]}, lambda _, id: np.arange(3) >= 2 - id % 2),
}


@pytest.mark.parametrize(
    ("runtime", "name"),
    [
        ("local", "own"),
        pytest.param("stock", "cyclic", marks=pytest.mark.slow),
        pytest.param("local", "last", marks=pytest.mark.slow),
    ],
)
def test_a_layer_is_averaged_over_those_who_trained_it_and_only_they_send_it(
    request, runtime, name
):
    request.getfixturevalue(runtime)
    choice, options, trained = CHOICES[name]
    builder = tff_fl.build_submodel_fed_avg if "keep" in options else tff_fl.build_fed_avg
    process = builder(p.mlp_fn, train_layers=choice, client_optimizer=sgd(0.3), **options)
    state = process.initialize()
    expected = p.weights_of(state)
    for number in 1, 2, 3, 4:
        expected = numpy_round(
            expected, lambda id, n=number: trained(n, id), 0.1 * ("rules" in options)
        )
        state, metrics = process.next(state, p.cohort(SIZES))
        p.assert_close(p.weights_of(state), expected)
        sent = sum(4 * (COUNTS @ trained(number, id) + 1) + 6 for id in SIZES)  # A byte a mask.
        assert metrics["bytes_up"] == sent


@pytest.mark.slow
def test_an_optimizers_own_decay_moves_no_frozen_layer(local):
    adamw = tff.learning.optimizers.build_adamw(0.05, weight_decay=0.5)

    def frozen_fn():
        model = p.mlp()
        model.layers[0].trainable = model.layers[2].trainable = False
        return p.classifier(model)

    second = tff_fl.build_fed_avg(p.mlp_fn, client_optimizer=adamw, train_layers=by_id)
    plain = tff_fl.build_fed_avg(frozen_fn, client_optimizer=adamw)
    found, expected = (
        p.train(each, p.cohort({1: 9}))[0].global_model_weights for each in (second, plain)
    )
    p.assert_close(found.trainable[2:4], expected.trainable)
    p.assert_identical([*found.trainable[:2], *found.trainable[4:]], expected.non_trainable)


@pytest.mark.slow
@pytest.mark.parametrize(("choice", "layer"), [(Last(1), 2), (by_id, 1)])
def test_a_frozen_layers_decay_counts_in_no_clipping_and_gathers_no_momentum(choice, layer):
    rules = tff_fl.rules.WeightDecay(0.5), tff_fl.rules.ClipGradients(0.2)
    setup = plain_client.setup_for(*rules, train_layers=choice, client_optimizer=sgd(0.3, 0.9))
    start, (x, y) = setup.slicer.spec.keras_model.get_weights(), p.examples(1, 12)
    weights, speeds, trained = start, [0] * 6, np.repeat(np.arange(3) == layer, 2)
    for at in range(0, 12, p.BATCH):
        found = p.numpy_gradients(weights, x[at : at + p.BATCH], y[at : at + p.BATCH])
        found = [t * (g + 0.5 * w) for t, g, w in zip(trained, found, weights, strict=True)]
        factor = min(1, 0.2 / np.sqrt(sum(np.sum(g**2) for g in found)))
        speeds = [0.9 * v + factor * g for v, g in zip(speeds, found, strict=True)]
        weights = [w - 0.3 * v for w, v in zip(weights, speeds, strict=True)]
    delta = plain_client.answer(setup, p.client(1, x, y)).output.update.delta.trainable
    p.assert_close(delta, list(map(np.subtract, weights, start)))


def test_a_normalisation_goes_with_its_own_layer_and_draws_are_even():
    def model_fn():
        inputs = layers.Input([p.FEATURES])
        main, side = (layers.Dense(4, name=name)(inputs) for name in ("main", "side"))
        both = [
            layers.BatchNormalization(name=f"of_{n}")(x)
            for n, x in (("main", main), ("side", side))
        ]
        return p.classifier(tf.keras.Model(inputs, layers.Dense(3, name="out")(layers.Add()(both))))

    slicer = Slicer(ModelSpec(model_fn))
    names = [weight.name.split("/")[0] for weight in slicer.spec.order]
    first = LayerChoice(lambda turn: [name == "main" for name in turn.layers], slicer)
    assert {names[at] for at in first.untrained(0, 1, 0, 0)} == {"side", "of_side", "out"}
    random = LayerChoice(Random(0.3), slicer)
    assert random.varies and not first.varies
    drawn = [
        set(names) - {names[at] for at in random.untrained(0, n, n // 2, 0)} for n in range(1, 301)
    ]
    assert all(len(each & {"main", "side", "out"}) == 1 for each in drawn)
    assert all(70 < sum(name in each for each in drawn) < 130 for name in ("main", "side", "out"))


def bare_fn(spec=p.SPEC):
    return p.classifier(
        tf.keras.Sequential(
            [layers.Input([5]), *(layers.Dense(n, use_bias=False) for n in (8, 6, 3))]
        ),
        spec,
    )


@pytest.mark.slow
def test_a_run_counts_the_backward_pass_and_the_memory_of_each_round(local, tmp_path):
    x, y = p.examples(0, 100)
    data = tff_fl.data.from_arrays(x, y, np.arange(100) % 4)
    process = tff_fl.build_fed_avg(
        lambda: bare_fn(data.train.element_spec),
        client_optimizer=sgd(0.1, 0.9),
        train_layers=Cyclic(1),
    )
    options = {"clients_per_round": 4, "count_operations": True, "client_batch_size": 10}
    tff_fl.training.run(process, data, output_dir=tmp_path, total_rounds=1, **options)
    rows = tff_fl.training.run(
        process, data, output_dir=tmp_path, total_rounds=3, **options
    ).metrics
    passes = np.array([[3, 2, 2], [1, 2, 2], [1, 1, 2]])
    assert [row["operations"] for row in rows] == list(data.train.num_examples * passes @ PRODUCTS)
    # The weights; of the trained layer the copy received, a gradient and a momentum; the outputs.
    outputs = np.array([8 + 6 + 3, 8 + 6 + 3, 8 + 3])
    floats = PRODUCTS.sum() // 2 + 3 * PRODUCTS // 2 + 10 * (5 + 2 * outputs)
    assert [row["client_memory"] for row in rows] == list(4 * floats)
    with pytest.raises(ValueError, match="their layers vary"):
        tff_fl.training.run(
            process,
            data,
            output_dir=tmp_path / "timed",
            total_rounds=1,
            deadline=9.0,
            clients_per_round=4,
        )


@pytest.mark.slow
def test_memory_counts_an_optimizers_slots_and_a_rules_states():
    def memory(optimizer, **options):
        process = tff_fl.build_fed_avg(bare_fn, client_optimizer=optimizer, **options)
        return process.info.operations(p.SPEC[0])[0].memory(10)

    plain, model = memory(sgd(0.1)), 4 * PRODUCTS.sum() // 2
    assert memory(tff.learning.optimizers.build_adam(0.1)) == plain + 2 * model
    # Its own variate, the server's, their difference, and the sum of its gradients.
    assert memory(sgd(0.1), rules=[tff_fl.rules.Scaffold()], population=4) == plain + 4 * model


@pytest.mark.slow
def test_a_personal_model_costs_all_its_layers():
    options = {"model_fn": bare_fn, "train_layers": Last(1), "population": 2}
    setup = plain_client.setup_for(tff_fl.rules.Ditto(), **options)
    plain_client.answer(setup, p.client(0, *p.examples(0, 4)))
    [cost] = training_operations(setup, p.SPEC[0])
    assert cost.operations == (np.array([1, 1, 2]) + 3) @ PRODUCTS
    # The weights, the copy received, the gradients and the personal model; the outputs; a flag.
    assert cost.memory(10) == 4 * (4 * PRODUCTS.sum() // 2 + 10 * (5 + 2 * (8 + 6 + 3))) + 1


@pytest.mark.slow
def test_the_estimate_of_memory_is_near_the_allocators_peak():
    allocator, size = tf.config.experimental, 2000
    wide = [functools.partial(layers.Dense, 500, "relu")] * 6
    process = tff_fl.build_fed_avg(
        lambda: p.classifier(p.chain(*(make() for make in wide))), client_optimizer=sgd(0.01, 0.9)
    )
    clients = [p.client(0, *p.examples(0, 2 * size), batch=size)]
    with tff_fl.runtime.local(1):
        state, _ = p.train(process, clients)
        gc.collect()
        try:
            allocator.reset_memory_stats("CPU:0")
        except (ValueError, tf.errors.OpError):
            pytest.skip("Only oneDNN's allocator keeps count.")
        before = allocator.get_memory_info("CPU:0")["current"]
        process.next(state, clients)
    peak = allocator.get_memory_info("CPU:0")["peak"] - before
    assert 0.5 < peak / process.info.operations(p.SPEC[0])[0].memory(size) < 1.5


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        (Cyclic, "pass one of tff_fl.train_layers"),
        (Last((1, 2)), r"keep=\[1.0, 1.0\]"),
        (lambda _: [True], "a bool for each of the 3 layers: first, second, dense"),
        (lambda _: [False] * 3, "train nothing"),
    ],
)
def test_mistakes_name_their_cause(choice, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tff_fl.build_fed_avg(p.mlp_fn, client_optimizer=sgd(0.1), train_layers=choice)
