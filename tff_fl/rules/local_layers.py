"""Layers that never leave a client: FedPer (Arivazhagan et al. 2019) and FedBN (Li et al. 2021)."""

import dataclasses
import fnmatch

import tensorflow as tf

from tff_fl.rounds import Rule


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
        layers = [x for x in (model, *model.submodules) if _is_trained_layer(x)]
        weights = []
        for name in self.names:
            named = [x for x in layers if fnmatch.filter([x.name, type(x).__name__], name)]
            if not named:
                raise ValueError(
                    f"The model trains no layer named {name!r}, so it cannot be local. Use a class "
                    f"name, or one of {', '.join(x.name for x in layers if x is not model)}."
                )
            weights += [weight for layer in named for weight in layer.weights]
        return weights


def _is_trained_layer(part: tf.Module) -> bool:
    is_layer = isinstance(part, tf.keras.layers.Layer)
    is_metric = isinstance(part, tf.keras.metrics.Metric)
    return is_layer and not is_metric and part.trainable and bool(part.weights)
