import numpy as np
import pytest

from tests.slicing.catalogue import CASES
from tests.slicing.proof import L, assert_close, predict, randomize, sample_inputs, stack
from tff_fl.slicing import plan_submodel

JOINED_EARLY = ["one_channel_gate", "added_loss"]


def three_layers():
    hidden = [L.Dense(units, "tanh", name=name) for name, units in {"a": 5, "b": 9, "c": 7}.items()]
    return stack((3,), *hidden, L.Dense(2))


def assert_mean_of_blocks(model, keep, count, rescale):
    weights, x, plan = randomize(model), sample_inputs(model), plan_submodel(model, keep)
    blocks = [plan.indices(0, 1, client_id, "blocks") for client_id in range(count)]
    alone = [predict(plan.export(weights, indices, rescale), x) for indices in blocks]
    assert not np.allclose(alone[0], alone[1])
    factors = plan.ensemble_factors(rescale)
    model.set_weights([weight * factor for weight, factor in zip(weights, factors, strict=True)])
    assert_close(predict(model, x), np.mean(alone, 0))


@pytest.mark.slow
@pytest.mark.parametrize("case", [case for case in CASES if case not in JOINED_EARLY])
def test_the_ensemble_predicts_the_mean_of_its_blocks(case):
    assert_mean_of_blocks(CASES[case][0](), 0.5, 2, "sqrt")


@pytest.mark.parametrize("rescale", ["none", "linear"])
@pytest.mark.parametrize("shared", [{}, {"a": 1.0}])
def test_blocks_may_share_a_trunk_and_leave_units_over(shared, rescale):
    assert_mean_of_blocks(three_layers(), {"b": 2, "c": 2} | shared, 3, rescale)


def test_a_client_visits_every_block_in_turn():
    plan = plan_submodel(three_layers(), {"b": 2, "c": 2})
    last_id = 2**31 - 1
    visited = [plan.indices(0, round, last_id, "blocks")["b"].numpy() for round in (1, 2, 3, 4)]
    assert np.array_equal(visited, [[2, 3], [4, 5], [0, 1], [2, 3]])


@pytest.mark.parametrize(
    ("keep", "message"),
    [
        ({"b": 4, "c": 4}, "at most half of 'c'"),
        (1.0, "at most half of the hidden layers"),
        ({"a": 2, "c": 2}, "mixed in 'b'"),
        ({"b": 2, "c": 1.0}, "mixed in 'c'"),
    ],
)
def test_a_cut_that_gives_no_ensemble_is_refused(keep, message):
    with pytest.raises(ValueError, match=message):
        plan_submodel(three_layers(), keep).indices(0, selection="blocks")


@pytest.mark.parametrize("case", JOINED_EARLY)
def test_a_hidden_layer_that_cannot_be_cut_must_not_join_the_blocks(case):
    with pytest.raises(ValueError, match="hidden layer that cannot be cut"):
        plan_submodel(CASES[case][0](), 0.5).ensemble_factors()


@pytest.mark.parametrize("norm", [L.LayerNormalization, lambda: L.GroupNormalization(1)])
def test_a_norm_must_not_count_unused_units(norm):
    model = stack((3,), L.Dense(4, name="a"), L.Dense(8, name="b"), norm(), L.Dense(2))
    assert all(factor.any() for factor in plan_submodel(model, 0.5).ensemble_factors())
    with pytest.raises(ValueError, match="4 of the 8 units of 'b'"):
        plan_submodel(model, {"a": 2, "b": 2}).ensemble_factors()
