import collections

import numpy as np
import pytest
import tensorflow_federated as tff

import tff_fl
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


def test_each_client_keeps_its_own_number_of_epochs(local, tmp_path):
    data = tff_fl.data.from_arrays(*p.examples(0, 150), np.arange(150) % 30)
    epochs = collections.defaultdict(set)

    class Counting(runs.NumpyProcess):
        def next(self, state, clients):
            for client in clients:
                examples = sum(len(y) for _, y in client.data)
                epochs[client.id].add(examples / data.train.size(client.id))
            return super().next(state, clients)

    work = {"clients_per_round": 30, "client_epochs_per_round": 2, "max_client_epochs": 4}
    runs.run_numpy(tmp_path, 2, Counting(), data, **work)
    assert len(epochs) == 30 and set(map(tuple, epochs.values())) == {(2,), (3,), (4,)}
    with pytest.raises(ValueError, match="max_client_epochs"):
        runs.run_numpy(tmp_path, 3, Counting(), data, **work | {"max_client_epochs": 3})


@pytest.mark.parametrize(
    ("work", "message"),
    [
        ({"client_epochs_per_round": 3, "max_client_epochs": 2}, "give at least"),
        ({"client_steps_per_round": 3, "max_client_epochs": 2}, "not both"),
        ({"max_client_epochs": 10**9}, "examples"),
    ],
)
def test_epochs_that_cannot_be_drawn_are_refused(tmp_path, work, message):
    with pytest.raises(ValueError, match=message):
        runs.run_numpy(tmp_path, 1, **work)
