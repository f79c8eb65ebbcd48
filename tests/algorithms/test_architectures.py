"""Slicing inside real rounds, against plain Keras."""

import numpy as np
import pytest
import tensorflow as tf

import tff_fl
from tests.algorithms import problems as p
from tests.algorithms.problems import layers, sgd

pytestmark = pytest.mark.slow

RATE, SEED, ID = 0.1, 4, 9


def resnet():
    def normalised(x, filters, stride=1):
        return layers.BatchNormalization(momentum=0.6)(layers.Conv2D(filters, 3, stride, "same")(x))

    images = layers.Input([6, 6, 1])
    x = layers.ReLU()(normalised(images, 6))
    x = layers.ReLU()(x + normalised(x, 6))
    x = layers.Add()([layers.Conv2D(8, 1, 2)(x), normalised(x, 8, 2)])
    return tf.keras.Model(images, layers.Dense(p.CLASSES)(layers.GlobalAveragePooling2D()(x)))


def gru_and_lstm():
    recurrent = [layers.GRU(6, return_sequences=True), layers.LSTM(4)]
    return tf.keras.Sequential([layers.Input([4, 2]), *recurrent, layers.Dense(p.CLASSES)])


def transformer():
    tokens = layers.Input([4], dtype=tf.int32)
    x = layers.Embedding(7, 8, mask_zero=True)(tokens)
    attended = layers.MultiHeadAttention(4, 3)(x, x, use_causal_mask=True)
    x = layers.LayerNormalization()(layers.Add()([x, attended]))
    x = layers.LayerNormalization()(x + layers.Dense(8)(layers.Dense(12, "gelu")(x)))
    return tf.keras.Model(tokens, layers.Dense(p.CLASSES)(x[:, -1]))


def batch_for(model, size=6):
    generator, shape = np.random.default_rng(0), (size, *model.input_shape[1:])
    is_tokens = model.input.dtype.is_integer
    x = generator.integers(0, 7, shape) if is_tokens else generator.normal(size=shape)
    return x.astype(model.input.dtype.name), np.arange(size, dtype=np.int32) % p.CLASSES


def keras_order(model, state):
    state.global_model_weights.assign_weights_to(model)
    return model.get_weights()


def keras_step(model, x, y):
    """One step of SGD, and the loss before it."""

    def loss_and_gradients():
        with tf.GradientTape() as tape:
            logits = model(x, training=True)
            loss = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)(y, logits)
        return loss, tape.gradient(loss, model.trainable_weights)

    # XLA has convolutions of its own; oneDNN's fail on the narrow shortcuts.
    if any(isinstance(layer, layers.Conv1D | layers.Conv2D) for layer in model.layers):
        loss_and_gradients = tf.function(loss_and_gradients, jit_compile=True)
    loss, gradients = loss_and_gradients()
    for weight, gradient in zip(model.trainable_weights, gradients, strict=True):
        weight.assign_sub(RATE * tf.convert_to_tensor(gradient))
    return float(loss)


@pytest.mark.parametrize(
    ("keras_model", "groups"), [(resnet, 2), (gru_and_lstm, 2), (transformer, 3)]
)
def test_a_clients_step_is_that_of_the_exported_keras_model(keras_model, groups):
    model = keras_model()
    x, y = batch_for(model)
    client = p.client(ID, x, y, batch=len(y))
    process = tff_fl.build_submodel_fed_avg(
        lambda: p.classifier(keras_model(), client.data.element_spec),
        keep=0.5,
        rescale="linear",
        client_optimizer=sgd(RATE),
        seed=SEED,
    )
    plan = tff_fl.plan_submodel(model, 0.5)
    indices = plan.indices(SEED, 1, ID)
    assert len(indices) == groups

    for runtime in tff_fl.runtime.local, tff_fl.runtime.stock:
        with runtime():
            start = process.initialize()
            state, metrics = process.next(start, [client])
        before, after = keras_order(model, start), keras_order(model, state)

        exported = plan.export(before, indices, "linear")
        folded = exported.get_weights()
        assert metrics["train"]["loss"] == pytest.approx(keras_step(exported, x, y), 1e-5)
        # A kernel that holds a factor f moves f times as far as the client's, whose input has it.
        ones = [np.ones_like(weight) for weight in before]
        factors = plan.export(ones, indices, "linear").get_weights()
        steps = [
            f * (b - a) for f, a, b in zip(factors, folded, exported.get_weights(), strict=True)
        ]
        moved = [w + step for w, step in zip(before, plan.scatter(steps, indices), strict=True)]
        p.assert_close(after, moved, atol=2e-5)
        assert {1, 2} <= {factor for weight in factors for factor in weight.flat}


@pytest.mark.parametrize(
    ("shape", "convolution"),
    [
        ([28, 28, 3], lambda: layers.Conv2D(6, 1, 2, "same")),
        ([27, 28, 15], lambda: layers.Conv2D(6, 1, (3, 2))),
        ([8, 8, 16], lambda: layers.Conv2D(6, 1, 2)),
        ([64, 1], lambda: layers.Conv1D(6, 1, 2, "causal")),
    ],
)
def test_a_strided_pointwise_convolution_of_few_channels_has_the_right_gradient(
    shape, convolution, local
):
    def keras_model():
        hidden = [convolution(), layers.Flatten()]
        return tf.keras.Sequential([layers.Input(shape), *hidden, layers.Dense(p.CLASSES)])

    model = keras_model()
    x, y = batch_for(model)
    client = p.client(ID, x, y, batch=len(y))
    process = tff_fl.build_fed_avg(
        lambda: p.classifier(keras_model(), client.data.element_spec), client_optimizer=sgd(RATE)
    )
    start = process.initialize()
    after = keras_order(model, process.next(start, [client]).state)
    keras_order(model, start)
    keras_step(model, x, y)
    p.assert_close(after, model.get_weights(), atol=2e-5)


def by_parity(context):
    """Uses `==`, Python's `if` and the weights, each of which a TFF graph treats differently."""
    heaviest = tf.argsort(tf.norm(context.weights[0], axis=0), direction="DESCENDING")
    units = heaviest[3:6]
    if (context.client_id + context.round) % 2 == 0:
        units = heaviest[:3]
    return {"lower": units, "above": 7 - units}


def equally_wide():
    """The names are not in alphabetical order, which tf.data would give the groups' indices."""
    return p.chain(layers.Dense(8, "tanh", name="lower"), layers.Dense(8, "tanh", name="above"))


def test_a_round_trains_the_units_that_each_selection_gives():
    processes = {
        selection: tff_fl.build_submodel_fed_avg(
            lambda: p.classifier(equally_wide()),
            keep=3 / 8,
            selection=selection,
            client_optimizer=sgd(RATE),
            seed=SEED,
        )
        for selection in ("random", "shared", "static", "rolling", "importance", by_parity)
    }
    plan = tff_fl.plan_submodel(equally_wide(), 3 / 8)
    for runtime in tff_fl.runtime.local, tff_fl.runtime.stock:
        with runtime():
            for selection, process in processes.items():
                state = process.initialize()
                for round_number in 1, 2:
                    before = p.weights_of(state)
                    state, _ = process.next(state, p.cohort({ID: 5}))
                    units = plan.indices(SEED, round_number, ID, selection, before)
                    for group, bias in ("lower", 1), ("above", 3):
                        trained = np.flatnonzero(p.weights_of(state)[bias] != before[bias])
                        assert trained.tolist() == sorted(units[group].numpy()), selection


def test_a_selection_that_repeats_a_unit_stops_the_round(local):
    process = tff_fl.build_submodel_fed_avg(
        p.mlp_fn,
        keep={"first": 2},
        selection=lambda context: {"first": [0, context.client_id]},
        client_optimizer=sgd(RATE),
    )
    with pytest.raises(Exception, match="must give 'first' 2 distinct indices"):
        p.train(process, p.cohort({0: 5}))
