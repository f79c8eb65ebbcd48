"""Logit adjustment (Menon et al. 2021) by each client's own class prior."""

import dataclasses

import tensorflow as tf

import tff_fl


@dataclasses.dataclass(frozen=True)
class LogitAdjustment(tff_fl.Rule):
    """Trains on logits + strength * log(prior). It needs integer labels."""

    strength: float = 1.0

    def begin(self, client):
        classes, dtype = client.model.output_shape[-1], client.received[0].dtype

        def count(counts, batch):
            labels = tf.one_hot(tf.reshape(batch.y, [-1]), classes, dtype=dtype)
            return counts + tf.reduce_sum(labels, axis=0)

        # Each count starts at 1, or a class that the client lacks would give log(0).
        counts = client.fold(count, tf.ones([classes], dtype))
        client.carry = tf.math.log(counts / tf.reduce_sum(counts))

    def loss(self, client, outputs, loss):
        if outputs.op.type == "Softmax":
            raise ValueError("LogitAdjustment needs logits. Remove the model's final softmax.")
        return client.loss(outputs + self.strength * client.carry)


if __name__ == "__main__":
    import digits

    digits.train(tff_fl.build_fed_avg, "logit_adjustment", rules=[LogitAdjustment()])
