"""A round with a second exchange: a client counts if its loss is `bar` times the worst or more."""

import tensorflow as tf
import tensorflow_federated as tff

import tff_fl
from tff_fl import rounds


def build_worst_first(model_fn, *, client_optimizer, bar=0.8, seed=0):
    initialize = rounds.build_initialize(model_fn, seed=seed)
    select = tff_fl.build_select(model_fn, seed=seed)
    train = tff_fl.build_client_update(model_fn, client_optimizer=client_optimizer, seed=seed)
    mean, step = tff_fl.build_sparse_mean(model_fn), tff_fl.build_server_update(model_fn)
    cohort = tff.FederatedType(rounds.client_type(model_fn().input_spec), tff.CLIENTS)
    output = train.type_signature.result.member  # A dropped client's loss is NaN, its weight 0.
    loss_of = rounds.local_computation(output)(lambda o: tf.where(o.update.weight > 0, o.loss, 0))

    @rounds.local_computation(output, output.loss)
    def screen(own, worst):
        return own.update._replace(weight=tf.where(own.loss >= bar * worst, own.update.weight, 0))

    @tff.federated_computation(initialize.type_signature.result, cohort)
    def next_round(state, clients):
        outputs = train(select(state.global_model_weights, state.next_round, clients.id), clients)
        worst = tff.federated_max(tff.federated_map(loss_of, outputs))
        updates = tff.federated_map(screen, (outputs, tff.federated_broadcast(worst)))
        metrics = rounds.round_metrics(model_fn, outputs.report, worst_loss=worst)
        return tff.learning.templates.LearningProcessOutput(step(state, mean(updates)), metrics)

    settings = {"client_optimizer": client_optimizer, "bar": bar}
    info = tff_fl.ProcessInfo("worst_first", model_fn, settings, seed=seed)
    return rounds.learning_process(initialize, next_round, info)


if __name__ == "__main__":
    import digits

    digits.train(build_worst_first, "own_round")
