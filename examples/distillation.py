"""Distillation (Hinton et al. 2015) from the weights that the client received."""

import dataclasses

import tensorflow as tf

import tff_fl


@dataclasses.dataclass(frozen=True)
class Distillation(tff_fl.Rule):
    """Adds strength * temperature^2 * KL(teacher, student) to the loss."""

    strength: float = 1.0
    temperature: float = 2.0

    def loss(self, client, outputs, loss):
        if outputs.op.type == "Softmax":
            raise ValueError("Distillation needs logits. Remove the model's final softmax.")
        # The teacher runs in training mode too, so BatchNorm and rescaling treat both alike.
        received = client.predict(client.batch.x, client.received)
        teacher = tf.nn.log_softmax(received / self.temperature)
        student = tf.nn.log_softmax(outputs / self.temperature)
        divergence = tf.reduce_mean(tf.reduce_sum(tf.exp(teacher) * (teacher - student), axis=-1))
        client.report(divergence=divergence)
        return loss + self.strength * self.temperature**2 * divergence


if __name__ == "__main__":
    import digits

    digits.train(tff_fl.build_fed_avg, "distillation", rules=[Distillation()])
