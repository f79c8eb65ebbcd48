import numpy as np
import pytest
import tensorflow_federated as tff

from tests.algorithms import problems as p
from tests.training import runs


@pytest.mark.slow
def test_a_users_own_process_starts_from_the_given_keras_weights(local, tmp_path):
    ours = runs.fed_avg(rate=0.0)
    parts = ours.initialize, ours.next, ours.get_model_weights, ours.set_model_weights
    own, data = tff.learning.templates.LearningProcess(*parts), runs.small_data()
    weights = p.mlp().get_weights()
    result = runs.run(own, data, tmp_path, 1, initial_weights=weights)
    p.assert_close(result.model.get_weights(), weights)


@pytest.mark.slow
def test_a_process_of_bare_datasets_is_refused(tmp_path):
    theirs = tff.learning.algorithms.build_weighted_fed_avg(p.mlp_fn, p.sgd(0.1))
    with pytest.raises(TypeError, match="bare datasets"):
        runs.run(theirs, runs.small_data(), tmp_path, 1, model_fn=p.mlp_fn)


class Scale(p.layers.Layer):
    def __init__(self, factors):
        super().__init__()
        self.factors = factors

    def call(self, x):
        return x * self.factors


def test_a_model_that_cannot_be_saved_is_refused_before_training(tmp_path):
    def model_fn():
        return p.classifier(p.chain(Scale(np.ones(5, np.float32))))

    with pytest.raises(ValueError, match=r"cannot save.*get_config"):
        runs.run_numpy(tmp_path / "run", 1, model_fn=model_fn)
    assert not (tmp_path / "run").exists()
