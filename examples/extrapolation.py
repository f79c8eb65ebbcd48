"""A server step that grows with the spread of the updates, after FedExP (Jhunjhunwala 2023)."""

import dataclasses

import tensorflow as tf

import tff_fl


@dataclasses.dataclass(frozen=True)
class Extrapolation(tff_fl.Rule):
    """Multiplies the mean update d by max(1, mean(|d_i|^2) / (2 * (|d|^2 + epsilon))).

    A narrow client's |d_i| covers only what it holds, so on submodels the step is more cautious.
    """

    epsilon: float = 1e-3

    def update(self, client, update):
        square = tf.linalg.global_norm(update.delta) ** 2
        client.send(tf.cast(update.weight, square.dtype) * square)
        return update

    def mean(self, server, mean):
        mean_square = server.messages / tf.cast(server.total_weight, server.messages.dtype)
        step = tf.maximum(mean_square / (2 * (tf.linalg.global_norm(mean) ** 2 + self.epsilon)), 1)
        server.report(step=step)
        return [step * change for change in mean]


if __name__ == "__main__":
    import digits

    digits.train(tff_fl.build_fed_avg, "extrapolation", rules=[Extrapolation()])
