"""SCAFFOLD (Karimireddy et al. 2020): control variates that cancel each client's drift."""

import dataclasses

import tensorflow as tf

from tff_fl.rounds import Rule, RuleClient, RuleServer, Update, Weights


@dataclasses.dataclass(frozen=True)
class Scaffold(Rule):
    """A client steps with g - c_i + c for each gradient g, and takes the mean of its g as c_i.

    The server adds the changes in c_i, divided by the builder's `population`, to c. All variates
    start at zero. The paper's mean is that of `client_weighting="uniform"`.
    """

    def client_state(self, weights: Weights) -> Weights:
        return list(map(tf.zeros_like, weights))

    def server_state(self, weights: Weights) -> Weights:
        return list(map(tf.zeros_like, weights))

    def begin(self, client: RuleClient) -> None:
        correction = list(map(tf.subtract, client.server_state, client.state))
        client.carry = correction, list(map(tf.zeros_like, correction))

    def gradients(self, client: RuleClient, gradients: Weights) -> Weights:
        correction, sums = client.carry
        client.carry = correction, list(map(tf.add, sums, gradients))
        return list(map(tf.add, correction, gradients))

    def update(self, client: RuleClient, update: Update) -> Update:
        # The paper's (x - y) / (steps * rate) gives this for plain SGD only, not with momentum.
        variate = [total / tf.cast(client.steps, total.dtype) for total in client.carry[1]]
        client.send(list(map(tf.subtract, variate, client.state)))
        client.state = variate
        return update

    def mean(self, server: RuleServer, mean: Weights) -> Weights:
        changes = zip(server.state, server.messages, strict=True)
        server.state = [c + change / server.population for c, change in changes]
        return mean
