import tensorflow_federated as tff

import tff_fl
from tests.algorithms import problems


def test_initial_weights_enter_a_graph_only_when_one_is_asked_for(local):
    process = tff_fl.build_fed_avg(problems.mlp_fn, client_optimizer=problems.sgd(0.1, 0.9))
    direct = process.initialize()
    assert "_computation_proto" not in vars(process.initialize)

    composed = tff.federated_computation(lambda: process.initialize())
    stored = tff.framework.serialize_computation(process.initialize)
    problems.assert_identical(composed(), direct)
    read = tff.framework.deserialize_computation(stored)
    problems.assert_identical(read()["global_model_weights"]["trainable"], direct[0].trainable)
