"""Frozen layers, which cannot learn to do without the units that a cut takes."""

import warnings
import weakref
from collections.abc import Iterable, Sequence

import tensorflow as tf

from tff_fl.slicing.adapter import Adapter
from tff_fl.slicing.recipes import Layer, has_graph, with_sublayers

# A layer that is merely not trainable is cut, as it was in the first release.
_WHOLE: weakref.WeakSet[Layer] = weakref.WeakSet()


def freeze_whole(layer: Layer) -> None:
    """Freezes a layer or a nested model, and keeps every plan from cutting it."""
    layer.trainable = False
    _WHOLE.update(with_sublayers(layer))


def frozen_layers(model: tf.keras.Model) -> list[Layer]:
    """With all that is inside them, whatever its own flag says."""
    outer = (layer for layer in with_sublayers(model) if not layer.trainable)
    return list({id(x): x for layer in outer for x in with_sublayers(layer)}.values())


def whole_layers(model: tf.keras.Model) -> list[Layer]:
    """The frozen layers that no plan cuts: all of them, in a model with adapters."""
    layers = with_sublayers(model)
    if any(isinstance(layer, Adapter) for layer in layers):
        return _beside_factors(model)
    return [layer for layer in layers if layer in _WHOLE and _has_weights(layer)]


def warn_if_cut(model: tf.keras.Model, narrow_shapes: Iterable[Sequence[tuple[int, ...]]]) -> None:
    """`narrow_shapes` has a list for each plan, in the order of the model's weights."""
    if not model.non_trainable_weights:
        return
    pairs = (pair for shapes in narrow_shapes for pair in zip(model.weights, shapes, strict=True))
    cut = {id(weight) for weight, shape in pairs if tuple(weight.shape) != shape}
    names = [x.name for x in _beside_factors(model) if not cut.isdisjoint(map(id, x.weights))]
    if names:
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        warnings.warn(
            f"The clients' model cuts the frozen {', '.join(map(repr, names[:3]))}{more}. That "
            "ruins pretrained weights, which cannot adjust to the cut. Name only other layers in "
            "keep, freeze with --freeze, which leaves layers whole, or use adapters.",
            stacklevel=2,
        )


def _beside_factors(model: tf.keras.Model) -> list[Layer]:
    """An adapter's factor may be frozen and still be cut, as in FFA-LoRA."""
    adapters = [layer for layer in with_sublayers(model) if isinstance(layer, Adapter)]
    own = {id(part) for each in adapters for part in (each, *each.downs, *each.ups)}
    return [layer for layer in frozen_layers(model) if id(layer) not in own and _has_weights(layer)]


def _has_weights(layer: Layer) -> bool:
    is_container = has_graph(layer) or type(layer) is tf.keras.layers.TimeDistributed
    return not is_container and layer.built and bool(layer.weights)
