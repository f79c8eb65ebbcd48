import numpy as np
import pytest
import tensorflow as tf

from tests.algorithms import problems as p
from tff_fl.rounds import local_computation


def test_a_function_means_what_it_does_in_tensorflow_2_and_leaves_keras_working(local):
    model, (x, _) = p.mlp(), p.examples(0, 1)
    calls = tf.Variable(10)

    @local_computation(np.int32)
    def output(number):
        made_inside = tf.keras.Sequential([p.layers.Dense(1, kernel_initializer="ones")])
        calls.assign_add(1)
        if number == 3:
            return made_inside(model(x))[0, 0], calls.read_value()
        return 0.0, calls.read_value()

    expected = model.predict(x, verbose=0).sum()
    assert [*output(3), *output(4)] == pytest.approx([expected, 11, 0, 11], 1e-5)
    assert calls.numpy() == 10


def test_a_dataset_from_outside_is_refused():
    outside = tf.data.Dataset.range(3)
    with pytest.raises(TypeError, match="pass anything else as an argument"):
        local_computation(np.int64)(lambda start: outside.reduce(start, tf.add))
