"""Runs a builder's `train_layers` on a model's layers."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import tensorflow as tf

from tff_fl._internal import autograph, raw_draws, seeds, subclasses
from tff_fl._internal.tensors import eagerly, ops_behind
from tff_fl.client.rule import Rule
from tff_fl.client.rule_client import RuleClient
from tff_fl.client.slicer import Slicer
from tff_fl.slicing.recipes import Layer
from tff_fl.train_layers import Turn

TrainLayers = Callable[[Turn], Any]
_MOMENT = [tf.TensorSpec([], kind) for kind in (tf.int32, tf.int32, tf.int64)]  # Round, id, seed.


class LayerChoice:
    """A `train_layers`, traced for each tier."""

    def __init__(self, choice: TrainLayers, slicer: Slicer) -> None:
        if isinstance(choice, type) or not callable(choice):
            raise TypeError(
                f"train_layers is {choice!r}; pass one of tff_fl.train_layers, such as Cyclic(), "
                "or a function of a Turn."
            )
        if (tiers := getattr(choice, "tiers", 0)) and tiers != slicer.listed_tiers:
            raise ValueError(
                f"train_layers has {tiers} tiers, and the clients' parts have "
                f"{slicer.listed_tiers or 'none'}. For whole models, give build_submodel_fed_avg "
                f"keep={[1.0] * tiers}."
            )
        self._choice, self._slicer, spec = choice, slicer, slicer.spec
        layer_of = _layer_of_weights(spec.keras_model)
        own = slicer.model_spec.variables.trainable
        # A copy for a tier belongs to the layer that it is a copy of.
        copies = len(spec.variables.trainable) - len(own)
        copied = slicer.by_tier * (copies // max(len(slicer.by_tier), 1))
        self._owners = [layer_of[id(weight)] for weight in (*own, *copied)]
        self._layers = [self._layers_of(tier, layer_of) for tier in slicer.tiers]
        self._fixed: dict[int, list[bool]] = {}  # Of the tiers whose layers are always the same.
        self._traces = [
            autograph.traced(functools.partial(self._asked, tier), *_MOMENT)
            for tier in slicer.tiers
        ]

    @property
    def varies(self) -> bool:
        """Whether some tier's layers depend on the round or the client."""
        return len(self._fixed) < len(self._traces)

    @property
    def reads_id(self) -> bool:
        """Whether some tier's layers depend on the client."""
        return any(each.inputs[1].op in ops_behind(each.outputs) for each in self._traces)

    def by_weight(self, tier: int, number: Any, client_id: Any, seed: int) -> list[Any]:
        """For each trainable weight whether the client trains it: a bool, or a scalar tensor."""
        chosen = self._fixed.get(tier)
        if chosen is None:
            chosen = tf.unstack(self._traces[tier](number, client_id, tf.constant(seed, tf.int64)))
        of_layer = dict(zip(self._layers[tier], chosen, strict=True))
        return [of_layer.get(layer, False) for layer in self._owners]

    def untrained(self, tier: int, number: int, client_id: int, seed: int) -> frozenset[int]:
        """The places in `get_weights()` of the trainable weights that a client does not train."""
        with eagerly():
            flags = self.by_weight(tier, tf.constant(number), tf.constant(client_id), seed)
        flat = self._slicer.spec.flat(list(map(bool, flags)))[: len(self._slicer.model_spec.order)]
        return frozenset(at for at, flag in enumerate(flat) if flag is False)

    def _layers_of(self, tier: int, layer_of: dict[int, Layer]) -> list[Layer]:
        weights = self._slicer.model_spec.order
        held = {layer_of.get(id(weights[at])) for at in self._slicer.places(tier)}
        return [layer for layer in dict.fromkeys(layer_of.values()) if layer in held]

    def _asked(self, tier: int, number: tf.Tensor, client_id: tf.Tensor, seed: tf.Tensor) -> Any:
        names = [layer.name for layer in self._layers[tier]]
        key = seeds.extended(tf.stack([seed, int(seeds.Purpose.LAYERS)]), number, client_id)
        with raw_draws.following(lambda: seeds.extended(key, -1)):
            answer = autograph.converted(self._choice)(Turn(names, number, client_id, tier, key))
        chosen = subclasses.as_tensors(self._choice, "result", [answer])[0]
        chosen = tf.stack(chosen) if isinstance(chosen, list | tuple) else chosen
        if chosen.dtype != tf.bool or not chosen.shape.is_compatible_with([len(names)]):
            raise ValueError(
                f"train_layers returned {subclasses.form_of(chosen)}. Return a bool for each of "
                f"the {len(names)} layers: {', '.join(names)}."
            )
        if (known := tf.get_static_value(chosen)) is not None:
            if not known.any():
                raise ValueError(f"train_layers has tier {tier} train nothing. Choose a layer.")
            self._fixed[tier] = known.tolist()
        return tf.ensure_shape(chosen, [len(names)])


@dataclasses.dataclass(frozen=True)
class TrainedLayers(Rule):
    """Has each client train only the layers of `choice`."""

    choice: LayerChoice
    seed: int
    trains_part: ClassVar[bool] = True

    def begin(self, client: RuleClient) -> None:
        id = client.id if self.choice.reads_id else tf.constant(0)
        client.train_only(self.choice.by_weight(client.tier, client.round, id, self.seed))


def _layer_of_weights(model: tf.keras.Model) -> dict[int, Layer]:
    """By the `id` of each trainable weight, from input to output, the layer that it counts under.

    A layer that has only vectors, as a normalisation does, goes with the one that it follows.
    """
    found: dict[int, Layer] = {}
    for layer in (layer for layer in _leaves(model) if layer.trainable_weights):
        owner = layer
        if found and all(weight.shape.rank < 2 for weight in layer.trainable_weights):
            before = _weighted_before(layer)
            own = (found.get(id(w)) for w in (before.trainable_weights[-1:] if before else ()))
            owner = next(own, None) or (layer if before else list(found.values())[-1])
        found |= {id(w): owner for w in layer.trainable_weights if id(w) not in found}
    # A subclassed model may hold weights of its own.
    return found | {id(w): model for w in model.trainable_weights if id(w) not in found}


def _leaves(model: tf.keras.Model) -> Iterator[Layer]:
    for layer in model.layers:
        yield from _leaves(layer) if isinstance(layer, tf.keras.Model) else [layer]


def _weighted_before(layer: Layer) -> Layer | None:
    """The nearest layer with weights among those that feed this one, if a graph shows it."""
    while layer.inbound_nodes and (
        feeding := tf.nest.flatten(layer.inbound_nodes[0].inbound_layers)
    ):
        if (layer := feeding[0]).weights:
            return layer
    return None
