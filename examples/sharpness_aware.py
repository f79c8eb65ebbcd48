"""Sharpness-aware minimisation (Foret et al. 2021) in each of a client's steps."""

import dataclasses

import tensorflow as tf

import tff_fl


@dataclasses.dataclass(frozen=True)
class SharpnessAware(tff_fl.Rule):
    """Steps with the gradient at the point that lies `radius` uphill of the weights."""

    radius: float = 0.05

    def gradients(self, client, gradients):
        norm = tf.linalg.global_norm(gradients) + 1e-12  # A gradient may be exactly zero.
        pairs = zip(client.variables, gradients, strict=True)
        return client.gradients_at([w + self.radius * g / norm for w, g in pairs])


if __name__ == "__main__":
    import digits

    digits.train(tff_fl.build_fed_avg, "sharpness_aware", rules=[SharpnessAware()])
