"""Clients that hold only the first layers, against plain Keras."""

import itertools

import numpy as np
import pytest
import tensorflow as tf

import tff_fl
from tests.algorithms import problems as p
from tests.algorithms.problems import layers, sgd
from tests.client import plain as plain_client
from tff_fl.client.costs import training_operations
from tff_fl.models import add_exits, shorten
from tff_fl.slicing.exits import exit_names

SIZES = {0: 6, 1: 9, 2: 5, 4: 3}
LOSS = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def three_blocks():
    blocks = [
        [layers.Dense(4, "tanh", name=f"block_{n}"), layers.BatchNormalization(name=f"norm_{n}")]
        for n in (1, 2)
    ]
    return p.chain(*itertools.chain(*blocks), layers.Dense(4, "tanh", name="block_3"))


def with_exits():
    return add_exits(three_blocks(), ["norm_2", "norm_1"])


def build(builder=tff_fl.build_submodel_fed_avg, **options):
    options = {"client_optimizer": sgd(0.3), "exits": [1, 2, 3]} | options
    return builder(lambda: p.classifier(with_exits()), **options)


def keras_round(model, teaching):
    """Moves `model` by one round of DepthFL. Returns each client's count of weights."""
    start, sums, holders, sizes = model.get_weights(), {}, {}, []
    for id, size in SIZES.items():
        own = tf.keras.Model(model.input, model.layers[-1].input[: id % 3 + 1])
        before = own.get_weights()
        for x, y in p.client(id, *p.examples(id, size)).data:
            with tf.GradientTape() as tape:
                exits = tf.nest.flatten(own(x, training=True))
                loss = sum(LOSS(y, each) for each in exits)
                for pupil, teacher in itertools.permutations(exits, 2):
                    aim = tf.stop_gradient(tf.nn.softmax(teacher))
                    divergence = tf.keras.losses.KLDivergence()(aim, tf.nn.softmax(pupil))
                    loss += teaching * divergence / (len(exits) - 1)
            for weight, gradient in zip(
                own.trainable_weights, tape.gradient(loss, own.trainable_weights), strict=True
            ):
                weight.assign_sub(0.3 * gradient)
        for weight, old in zip(own.weights, before, strict=True):
            sums[weight.ref()] = sums.get(weight.ref(), 0) + size * (weight.numpy() - old)
            holders[weight.ref()] = holders.get(weight.ref(), 0) + size
        sizes.append(own.count_params())
        model.set_weights(start)
    for weight in model.weights:
        weight.assign_add(sums[weight.ref()] / holders[weight.ref()])
    return sizes


@pytest.mark.slow
@pytest.mark.parametrize(("runtime", "strength"), [("stock", 0), ("local", 0.7)])
def test_rounds_and_bytes_equal_plain_keras(request, runtime, strength):
    request.getfixturevalue(runtime)
    process = build(
        rules=[tff_fl.rules.MutualTeaching(strength, ramp_rounds=2)] if strength else []
    )
    state, model = process.initialize(), with_exits()
    state.global_model_weights.assign_weights_to(model)
    for ramp in np.exp([-5, -5 / 4, 0]):
        sizes = keras_round(model, strength * ramp)
        state, metrics = process.next(state, p.cohort(SIZES))
    p.assert_close(
        p.weights_of(state), [*model.trainable_weights, *model.non_trainable_weights], 2e-5
    )
    assert metrics["bytes_down"] == metrics["bytes_up"] == 4 * (sum(sizes) + 2 * len(SIZES))
    costs = [cost.operations for cost in process.info.operations(p.SPEC[0])]
    assert costs == sorted(set(costs))


@pytest.mark.slow
def test_the_last_layer_of_a_tier_is_its_deepest_exit(local):
    process = build(train_layers=tff_fl.train_layers.Last(1))
    start, model = process.initialize(), with_exits()
    for id in range(3):
        start.global_model_weights.assign_weights_to(model)
        own = tf.keras.Model(model.input, model.layers[-1].input[id])
        head, client = own.layers[-1].trainable_weights, p.client(id, *p.examples(id, 9))
        for x, y in client.data:
            with tf.GradientTape() as tape:
                loss = LOSS(y, own(x, training=True))
            for weight, gradient in zip(head, tape.gradient(loss, head), strict=True):
                weight.assign_sub(0.3 * gradient)
        found = process.next(start, [client]).state.global_model_weights.trainable
        p.assert_close(found, model.trainable_weights)


@pytest.mark.slow
def test_fed_buff_a_robust_mean_and_a_state_on_clients_work_on_exits_and_widths(local):
    options = {"keep": [0.5, 0.75, 1.0], "client_weighting": "uniform"}
    expected = p.train(build(**options), p.cohort(SIZES), 2)[0].global_model_weights.trainable
    for other in (
        build(tff_fl.build_fed_buff, buffer_size=4, **options),
        build(aggregator=tff_fl.aggregators.TrimmedMean(0), **options),
        build(rules=[tff_fl.rules.TopK(1.0)], population=5, **options),
    ):
        p.assert_close(
            p.train(other, p.cohort(SIZES), 2)[0].global_model_weights.trainable, expected
        )


@pytest.mark.slow
def test_a_run_reports_and_saves_each_tiers_mean_of_exits_and_resumes(local, tmp_path):
    x, y = p.examples(0, 240)
    data = tff_fl.data.from_arrays(x, y, np.arange(240) % 6, scale_features=False)
    rules = [tff_fl.rules.Nested(), tff_fl.rules.FineTune()]
    process = tff_fl.build_submodel_fed_avg(
        lambda: p.classifier(with_exits(), data.train.element_spec),
        exits=[1, 2, 3],
        keep=[0.5, 1.0, 1.0],
        rules=rules,
        client_optimizer=sgd(0.1),
    )
    tff_fl.training.run(process, data, output_dir=tmp_path, total_rounds=1, clients_per_round=6)
    result = tff_fl.training.run(
        process, data, output_dir=tmp_path, total_rounds=2, clients_per_round=6
    )
    x, y = map(np.concatenate, zip(*map(data.test.arrays, data.test.ids), strict=True))
    sizes = []
    for suffix in "_keep_0.5_exits_1", "_keep_1.0_exits_2", "":
        saved = tf.keras.models.load_model(tmp_path / f"model{suffix}.keras")
        assert result.metrics[-1][f"test_loss{suffix}"] == pytest.approx(
            float(LOSS(y, saved(x))), 1e-5
        )
        sizes.append(saved.count_params())
    assert sizes == [12 + 8 + 9, 24 + 20 + 2 * (16 + 15), with_exits().count_params()]
    assert np.isfinite(result.metrics[-1]["test_loss_personal"])


def bare_setup(*rules):
    """Three hidden layers without biases, which the tiers hold at 2, 4 and 8 units."""

    def model_fn():
        model = p.chain(*(layers.Dense(8, use_bias=False, name=name) for name in "abc"))
        return p.classifier(add_exits(model, ["a", "b"]))

    options = {"keep": [0.25, 0.5, 1.0], "exits": [1, 2, 3], "average": "holders"}
    return plain_client.setup_for(*rules, model_fn=model_fn, **options)


@pytest.mark.slow
def test_a_client_pays_only_for_the_indices_of_its_own_layers():
    report = plain_client.answer(bare_setup(), p.client(0, *p.examples(0, 4))).output.report[0]
    weights, indices = 5 * 2 + (2 * 3 + 3), 2
    assert report.bytes_down == report.bytes_up == 4 * (weights + indices + 2)


@pytest.mark.slow
def test_a_nested_width_costs_what_it_does_at_the_clients_own_depth():
    def operations(units, depth):
        hidden, heads = 5 * units + (depth - 1) * units**2, depth * units * 3
        means = 3 * depth * (depth > 1)
        return 3 * (2 * (hidden + heads) + 3 * depth + means)

    def counted(*rules):
        return [cost.operations for cost in training_operations(bare_setup(*rules), p.SPEC[0])]

    widths = [2], [4, 2], [8, 4, 2]
    expected = [sum(operations(units, len(own)) for units in own) for own in widths]
    assert counted(tff_fl.rules.Nested()) == expected


@pytest.mark.slow
def test_each_tiers_statistics_are_measured_for_the_running_mean_on_those_who_hold_it(
    local, tmp_path
):
    x, y = p.examples(0, 120)
    owners = np.arange(120) % 4
    data = tff_fl.data.from_arrays(x + owners[:, None], y, owners, scale_features=False)
    process = tff_fl.build_submodel_fed_avg(
        lambda: p.classifier(with_exits(), data.train.element_spec),
        exits=[1, 3],
        tier_of=tff_fl.data.ClientTiers(np.array([0, 0, 1, 1])),
        rules=[tff_fl.rules.RunningMean(0.9)],
        client_optimizer=sgd(0.3),
    )
    tff_fl.training.run(process, data, output_dir=tmp_path, total_rounds=2, clients_per_round=4)
    for suffix, holders in ("_keep_exits_1", [0, 1, 2, 3]), ("", [2, 3]):
        saved = tf.keras.models.load_model(tmp_path / f"model{suffix}.keras")
        kernel, bias = saved.get_layer("block_1").get_weights()
        seen = np.tanh(np.concatenate([data.train.arrays(id)[0] for id in holders]) @ kernel + bias)
        p.assert_close(saved.get_layer("norm_1").get_weights()[2:], [seen.mean(0), seen.var(0)])


def test_a_shortened_model_is_the_first_layers_and_a_head():
    plain, x = three_blocks(), p.examples(0, 4)[0]
    short = shorten(plain, "norm_1")
    w = plain.get_weights()
    hidden = np.tanh(x @ w[0] + w[1]) / np.sqrt(1 + 1e-3)
    kernel, bias = short.layers[-1].get_weights()
    p.assert_close(short(x), hidden @ kernel + bias)
    assert short.count_params() == 24 + 16 + 15
    assert short.get_layer("block_1") is plain.get_layer("block_1")


@pytest.mark.parametrize(
    "ending",
    [
        lambda: [layers.Dense(3, "softmax")],
        lambda: [layers.Dense(3), layers.Softmax()],
        lambda: [layers.Dense(3, "softmax"), layers.Activation("linear")],
    ],
)
@pytest.mark.parametrize("head", [None, tff_fl.models.mlp])
def test_an_exit_gives_probabilities_if_the_model_does(ending, head):
    plain = tf.keras.Sequential([layers.Input([5]), layers.Dense(4, name="early"), *ending()])
    outputs = shorten(plain, "early", head)(p.examples(0, 4)[0]).numpy()
    assert outputs.min() > 0
    p.assert_close(outputs.sum(-1), np.ones(4))


def test_exits_are_in_the_order_of_depth_and_the_output_is_their_mean():
    plain, x = three_blocks(), p.examples(0, 4)[0]
    model = add_exits(plain, ["norm_2", "block_1"])
    assert exit_names(model) == ["exit_block_1", "exit_norm_2", plain.layers[-1].name]
    hidden = plain.layers[0](x)
    deeper = tf.keras.Sequential(plain.layers[1:4])(hidden)
    exits = (
        model.get_layer("exit_block_1")(hidden),
        model.get_layer("exit_norm_2")(deeper),
        plain(x),
    )
    p.assert_close(model(x), np.mean(exits, 0))


def test_a_nested_model_is_opened_and_keeps_its_mode_and_an_exit_ends_as_the_model_does():
    base = tf.keras.Sequential(
        [
            layers.Input([6, 6, 1]),
            layers.Conv2D(2, 3, name="early"),
            layers.Dropout(0.9),
            layers.Conv2D(2, 3),
            layers.Flatten(),
        ]
    )
    images = layers.Input([6, 6, 1])
    plain = tf.keras.Model(images, layers.Dense(3, "softmax")(base(images, training=False)))
    model, x = add_exits(plain, ["early"]), np.random.default_rng(0).normal(size=(2, 6, 6, 1))
    early, last = tf.keras.Model(model.input, model.layers[-1].input)(x, training=True)
    p.assert_close([last, np.sum(early, -1)], [plain(x), np.ones(2)])
    heavy = add_exits(tff_fl.models.cnn((16, 16, 1), 3), ["pool_1"], tff_fl.models.separable_head)
    assert heavy.get_layer("exit_pool_1").layers[0].layers[-2].input_shape == (None, 4, 4, 64)


def two_outputs(units=p.CLASSES, activation=None, head_layers=0):
    inputs = layers.Input([p.FEATURES])
    hidden = layers.Dense(4)(inputs)
    late = layers.Dense(p.CLASSES, name="late")(layers.Dense(4)(hidden))
    for _ in range(head_layers):
        hidden = layers.Dense(2)(hidden)
    return tf.keras.Model(inputs, [late, layers.Dense(units, activation, name="early")(hidden)])


def test_a_models_own_outputs_become_its_exits():
    assert exit_names(add_exits(two_outputs())) == ["early", "late"]
    assert exit_names(add_exits(two_outputs(), ["early"])) == ["early", "late"]
    assert exit_names(add_exits(two_outputs(head_layers=3), ["early"])) == ["early", "late"]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: add_exits(three_blocks()), "only its own output"),
        (lambda: add_exits(three_blocks(), ["block"]), "no layer 'block'.*block_1"),
        (lambda: add_exits(two_outputs(2)), "predict the same thing"),
        (
            lambda: add_exits(
                three_blocks(), ["block_1"], lambda shape, _: tff_fl.models.mlp(shape, 7)
            ),
            "Give a head",
        ),
        (lambda: add_exits(two_outputs(3, "softmax")), "late in linear and early in softmax"),
        (
            lambda: add_exits(
                three_blocks(),
                ["block_1"],
                lambda _, classes: tf.keras.Sequential([layers.Dense(classes, "softmax")]),
            ),
            "exit_block_1 in softmax",
        ),
        (lambda: shorten(two_outputs(), "early"), "a model with one output"),
        (lambda: shorten(three_blocks(), "block"), "no layer 'block'"),
        (lambda: build(exits=[1, 4]), "of the model's 3 exits"),
        (lambda: build(keep=[0.5, 1.0]), "exits has 3 tiers, and keep has 2"),
        (lambda: build(tier_layers=["norm_1"]), "does not combine with tier_layers"),
        (
            lambda: tff_fl.build_submodel_fed_avg(p.mlp_fn, exits=1, client_optimizer=sgd(1)),
            "from tff_fl.models.add_exits",
        ),
        (
            lambda: tff_fl.build_submodel_fed_avg(
                lambda: p.classifier(two_outputs()), p.mlp_fn, client_optimizer=sgd(1)
            ),
            "add_exits",
        ),
    ],
)
def test_mistakes_name_their_cause(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()


def test_an_exit_after_an_adapted_layer_sees_its_adapter():
    model = p.chain(layers.Dense(4, "tanh", name="hidden"), layers.Dense(4, name="later"))
    adapted = tff_fl.models.add_adapters(model, 2)
    random = np.random.default_rng(0)
    adapted.set_weights([random.normal(size=w.shape) for w in adapted.weights])
    short, x = shorten(adapted, "hidden"), p.examples(0, 4)[0]
    hidden = next(layer for layer in adapted.layers if layer.weights)(x)
    np.testing.assert_allclose(short(x), short.layers[-1](hidden), atol=1e-6)
    assert len(short.trainable_weights) == 4  # The adapter's factors, and the exit's layer.
