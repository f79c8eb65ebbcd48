import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tff_fl
from tests.algorithms import problems as p
from tests.algorithms.problems import layers, sgd

optimizers = tff.learning.optimizers
SCHEDULED_YOGI = optimizers.schedule_learning_rate(optimizers.build_yogi(1, epsilon=0.0), abs)
PRIVATE = tff.learning.dp_aggregator(noise_multiplier=0.1, clients_per_round=10)


def shared_model_fn():
    model = p.mlp()
    return lambda: p.classifier(model)


def other_loss_fn():
    loss = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=0)
    return tff.learning.models.from_keras_model(p.mlp(4, 3), loss, p.SPEC)


def regression_fn():
    spec = (p.SPEC[0], tf.TensorSpec([None, 1]))
    return tff.learning.models.from_keras_model(p.mlp(), tf.keras.losses.MeanSquaredError(), spec)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"client_optimizer": tf.keras.optimizers.SGD()}, r"client_optimizer.*build_sgdm"),
        ({"server_optimizer": lambda: sgd(1.0)}, r"server_optimizer is a function.*build_sgdm"),
        ({"model_fn": p.mlp}, r"bare Keras model.*from_keras_model"),
        ({"model_fn": p.mlp()}, r"not a function"),
        ({"model_fn": shared_model_fn()}, r"same Keras model.*Build a new model"),
        ({"model_fn": regression_fn}, r"\[None, 1\].*\[None, 3\]"),
        (
            {"model_fn": lambda: p.classifier(tf.keras.Sequential([layers.Dense(3)]))},
            "no weights yet",
        ),
        ({"client_optimizer": optimizers.build_adam(0.1, epsilon=0)}, "client_opt.* epsilon of 0"),
        ({"server_optimizer": SCHEDULED_YOGI}, "server_optimizer has an epsilon of 0"),
        ({"keep": 1.5}, "keep"),
        ({"keep": {"frist": 2}}, r"frist.*first"),
        ({"keep": None}, "keep.*or a submodel_fn"),
        ({"keep": []}, "empty list"),
        ({"keep": None, "submodel_fn": lambda: p.classifier(p.mlp(9, 6))}, r"\b9\b"),
        ({"keep": None, "submodel_fn": other_loss_fn}, "same loss"),
        ({"tier_of": lambda i: 0}, "keep as a list"),
        ({"keep": [0.5, 1.0], "tier_of": lambda i: {0: 1}[i]}, "tf.gather"),
        ({"average": "mean"}, "'holders' or 'cohort'"),
        ({"rescale": "square"}, "sqrt"),
        ({"selection": "best"}, "rolling"),
        ({"client_weighting": "equal"}, "'examples' or 'uniform'"),
        ({"client_learning_rate_decay": 0}, "1 means no decay"),
        ({"seed": -1}, "whole number"),
        ({"server_optimizer": tff.learning.optimizers.build_adafactor(0.1)}, "Adafactor"),
        ({"aggregator": "mean"}, "tff.aggregators factory"),
        ({"aggregator": PRIVATE}, "client_weighting='uniform'"),
        ({"aggregator": PRIVATE, "client_weighting": "uniform"}, "average='cohort'"),
        (
            {
                "aggregator": PRIVATE,
                "client_weighting": "uniform",
                "average": "cohort",
                "model_fn": lambda: p.classifier(
                    p.chain(layers.Dense(4), layers.BatchNormalization())
                ),
            },
            "GroupNormalization",
        ),
    ],
)
def test_a_mistake_is_refused_at_build_time_with_its_fix(options, message):
    defaults = {"model_fn": p.mlp_fn, "keep": 0.5, "client_optimizer": sgd(0.1)}
    with pytest.raises((TypeError, ValueError), match=message):
        tff_fl.build_submodel_fed_avg(**defaults | options)


@pytest.mark.parametrize("client_id", ["f0001", -1, 2**31, 1.5])
def test_an_id_must_be_a_place_in_the_population(client_id):
    with pytest.raises(ValueError, match="place in the population"):
        tff_fl.Client(client_id, None)
