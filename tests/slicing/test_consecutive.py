import numpy as np
import pytest
import tensorflow as tf

from tests.slicing.catalogue import CASES
from tests.slicing.proof import randomize
from tff_fl.slicing import plan_submodel
from tff_fl.slicing.indexing import Consecutive


def assert_like_any_indices(model, call):
    weights, plan = randomize(model), plan_submodel(model, 0.5)
    indices = {
        group: np.arange(count, dtype=np.int32) + (plan.widths[group] - count + 1) // 2
        for group, count in plan.kept.items()
    }

    def there_and_back(marked):
        narrow = plan.gather(weights, marked)
        return narrow + plan.scatter(narrow, marked)

    quick = call(lambda given: there_and_back(Consecutive(given)), indices)
    for actual, expected in zip(quick, there_and_back(indices), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_stretches_are_cut_like_any_indices(case):
    assert_like_any_indices(CASES[case][0](), lambda function, indices: function(indices))


def test_also_through_a_flatten_and_where_tiers_leave_the_lengths_unknown():
    def traced(function, indices):
        specs = {group: tf.TensorSpec([None], tf.int32) for group in indices}
        graph = tf.function(function, autograph=False).get_concrete_function(specs)
        assert "GatherV2" not in {op.type for op in graph.graph.get_operations()}
        return graph(tf.nest.map_structure(tf.constant, indices))

    layers = tf.keras.layers
    stack = [layers.Conv2D(6, 2), layers.Flatten(), layers.Dense(8), layers.Dense(2)]
    assert_like_any_indices(tf.keras.Sequential([tf.keras.Input((3, 4, 2)), *stack]), traced)
