"""Builds a fresh Keras model from recipes, eagerly or in a v1 graph."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tff_fl._internal import keras_state
from tff_fl.slicing.adapter import Adapter
from tff_fl.slicing.recipes import Layer, ModelRecipe, Recipe, Wire, with_sublayers

Path = tuple[str | int, ...]
Changes = Mapping[Recipe, Mapping[Path, int]]
Exchange = Callable[[Layer, Layer], Layer]


def changed_config(recipe: Recipe, changes: Changes) -> dict[str, Any]:
    config = recipe.config
    for path, size in changes.get(recipe, {}).items():
        config = _replaced(config, path, size)
    return config


def rebuild(
    model: ModelRecipe, changes: Changes, exchange: Exchange = lambda source, layer: layer
) -> dict[Recipe, Layer]:
    """The new layer or model for each recipe, with sizes in their configs changed.

    From the old layer and the new one, `exchange` gives the layer that the new graph calls.
    """
    builder = _Builder(changes, exchange)
    with keras_state.shapes_without_cudnn():
        builder.layer(model)
    # Setting `trainable` overwrites it on everything inside, so go from the outside in.
    for recipe, layer in reversed(builder.built.items()):
        family = [layer] if isinstance(recipe, ModelRecipe) else with_sublayers(layer)
        if recipe.source is not None:  # Any layer may have one, and few configs hold it.
            layer._activity_regularizer = recipe.source._activity_regularizer
        for member, trainable in zip(family, recipe.trainable, strict=False):
            if member.trainable != trainable:
                member.trainable = trainable
    return builder.built


class _Builder:
    def __init__(self, changes: Changes, exchange: Exchange) -> None:
        self._changes, self._exchange = changes, exchange
        self._called: dict[Recipe, Layer] = {}
        self.built: dict[Recipe, Layer] = {}

    def layer(self, recipe: Recipe) -> Layer:
        if recipe not in self.built:
            config = self._filled(changed_config(recipe, self._changes))
            if isinstance(recipe, ModelRecipe):
                self.built[recipe] = self._model(recipe, config)
            else:
                self.built[recipe] = _from_config(recipe, config)
            self._called[recipe] = self._exchange(recipe.source, self.built[recipe])
        return self._called[recipe]

    def _model(self, recipe: ModelRecipe, config: dict[str, Any]) -> tf.keras.Model:
        inputs = [tf.keras.Input(**arguments) for arguments in config["inputs"]]
        if isinstance(recipe.source, tf.keras.Sequential) and not recipe.losses:
            layers = [self.layer(step.recipe) for step in recipe.steps]
            model = tf.keras.Sequential([*inputs, *layers], name=config["name"])
        else:
            model = self._functional(recipe, inputs, config["name"])
        if not config["checks_inputs"]:
            model.input_spec = None
        return model

    def _functional(self, recipe: ModelRecipe, inputs: list[Any], name: str) -> tf.keras.Model:
        tensors = dict(zip(tf.nest.flatten(recipe.inputs), inputs, strict=True))

        def value(x: Any) -> Any:
            if isinstance(x, tf.Tensor):
                return tf.constant(x.numpy())  # An eager tensor cannot enter a v1 graph.
            return tensors[x] if isinstance(x, Wire) else x

        def connected(structure: Any) -> Any:
            return tf.nest.map_structure(value, structure)

        def layer_input(x: Any) -> Any:
            if isinstance(x, np.ndarray | tf.Tensor) and not tf.executing_eagerly():
                # In a v1 graph, Keras needs each input of a layer to come from another layer.
                array = np.asarray(x)
                return tf.keras.layers.Lambda(lambda _: tf.constant(array))(inputs[0])
            return value(x)

        for step in recipe.steps:
            first, rest = tf.nest.map_structure(layer_input, step.args[0]), step.args[1:]
            outputs = self.layer(step.recipe)(first, *connected(rest), **connected(step.kwargs))
            tensors.update(zip(step.outputs, tf.nest.flatten(outputs), strict=True))
        model = tf.keras.Model(connected(recipe.inputs), connected(recipe.outputs), name=name)
        for loss in connected(recipe.losses):
            model.add_loss(loss)
        return model

    def _filled(self, value: Any) -> Any:
        """A copy, since `from_config` may consume its argument, with inner recipes built."""
        if isinstance(value, Recipe):
            return self.layer(value)
        if isinstance(value, dict):
            return {key: self._filled(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(map(self._filled, value))
        return value


def _from_config(recipe: Recipe, config: dict[str, Any]) -> Layer:
    layer_class = type(recipe.source)
    try:
        with tf.keras.utils.custom_object_scope(recipe.custom_objects):
            if layer_class in (tf.keras.layers.TimeDistributed, Adapter):
                return layer_class(**config)
            if layer_class is tf.keras.layers.MultiHeadAttention:
                # Its from_config would make weights for the full model's input shapes.
                for key in ("query_shape", "key_shape", "value_shape"):
                    del config[key]
                return layer_class(**config)
            return layer_class.from_config(config)
    except (TypeError, ValueError, KeyError) as error:
        raise ValueError(
            f"Layer '{recipe.source.name}' ({layer_class.__name__}) cannot be copied, because "
            "from_config(get_config()) fails. Have get_config() return the constructor's "
            "arguments, and use named functions in place of lambdas."
        ) from error


def _replaced(value: Any, path: Path, size: int) -> Any:
    if not path:
        return size
    copy: Any = dict(value) if isinstance(value, dict) else list(value)
    copy[path[0]] = _replaced(value[path[0]], path[1:], size)
    return type(value)(copy)
