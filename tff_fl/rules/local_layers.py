"""Layers that never leave a client: FedPer (Arivazhagan et al. 2019) and FedBN (Li et al. 2021)."""

import dataclasses

import tensorflow as tf

from tff_fl.rounds import Rule, weights_of_layers


@dataclasses.dataclass(frozen=True)
class LocalLayers(Rule):
    """Each client trains and keeps its own copy of these layers, statistics included.

    A name is that of a layer or of its class, such as "logits" or "BatchNormalization", and `*` in
    it stands for any text. The copies start as the run's first model, and the server's stay so.
    """

    names: tuple[str, ...] = ("BatchNormalization",)

    def __post_init__(self) -> None:
        names = (self.names,) if isinstance(self.names, str) else tuple(self.names)
        if not names or not all(isinstance(name, str) for name in names):
            raise ValueError(f"The local layers are {self.names!r}; give one or more names.")
        super().__setattr__("names", names)

    def local_weights(self, model: tf.keras.Model) -> list[tf.Variable]:
        return weights_of_layers(model, self.names, "be local")
