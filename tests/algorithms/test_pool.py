"""FedEcover's selection: no unit is drawn again until all have been."""

import numpy as np
import pytest
import tensorflow as tf

import tff_fl
from tests.algorithms import widths
from tests.algorithms.problems import sgd
from tff_fl.testing.problems import Features

KEEP, SIZES = [0.375, 0.625, 1.0], [3, 5, 8]


@pytest.fixture(scope="module")
def drawn():
    select = tff_fl.build_select(widths.model_fn, keep=KEEP, selection="pool")
    with tff_fl.runtime.local():
        weights = tff_fl.rounds.build_initialize(widths.model_fn)().global_model_weights

    def drawn(number, ids):
        slices = select(weights, number, ids)
        for each in slices:
            units = each.indices["first"]
            np.testing.assert_array_equal(each.weights.trainable[1], weights.trainable[1][units])
        return {id: each.indices for id, each in zip(ids, slices, strict=True)}

    return drawn


@pytest.mark.parametrize("runtime", ["local", "stock"])
def test_after_each_clients_turn_the_units_uses_differ_by_at_most_one(drawn, runtime):
    ids = [9, 0, 4, 2, 3, 7, 12]
    with getattr(tff_fl.runtime, runtime)():
        found, reordered = drawn(1, ids), drawn(1, ids[::-1])
    for group in "first", "second":
        uses = np.zeros(8)
        for id in sorted(ids):
            units = found[id][group]
            assert len(set(units)) == len(units) == SIZES[id % 3]
            np.testing.assert_array_equal(units, reordered[id][group])
            uses[units] += 1
            assert np.ptp(uses) <= 1


def test_a_later_client_gets_every_unit_equally_often(drawn, local):
    uses = np.bincount(np.concatenate([drawn(n, [0, 3])[3]["first"] for n in range(1, 201)]))
    assert np.abs(uses - 75).max() < 4 * np.sqrt(200 * 3 / 8 * 5 / 8)


def test_privacy_is_refused():
    privacy = tff_fl.Privacy(clip_norm=1.0, noise_multiplier=1.0, clients_per_round=4)
    options = {"average": "cohort", "client_weighting": "uniform", "privacy": privacy}
    with pytest.raises(ValueError, match="one client changes the others' units"):
        tff_fl.build_submodel_fed_avg(
            Features().model_fn, keep=0.25, selection="pool", client_optimizer=sgd(0.1), **options
        )


@pytest.mark.slow
def test_a_personal_model_does_not_depend_on_who_is_tested_beside_it(local):
    process = widths.build(keep=0.25, selection="pool", rules=[tff_fl.rules.FineTune(0)])
    state, clients = process.initialize(), widths.cohort(range(4))
    x, y = widths.arrays(3)
    logits = process.info.personal.as_keras(state, clients[3])(x)
    loss = np.mean(tf.keras.losses.sparse_categorical_crossentropy(y, logits, from_logits=True))
    assert process.info.personal(state, [clients])[1][3]["loss"] == pytest.approx(loss, rel=1e-5)
