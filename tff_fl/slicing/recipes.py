"""A snapshot of a Keras model as plain data, from which a copy of any width can be built.

Keras's own config cannot serve: it loses layers shared between nested models, custom objects and
functions, and pins the shapes that layers were built with.
"""

import dataclasses
import inspect
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import networkx as nx
import numpy as np
import tensorflow as tf

from tff_fl._internal.stacks import is_keras_own
from tff_fl.slicing.adapter import Adapter

Layer: TypeAlias = tf.keras.layers.Layer
Shape = tuple[int | None, ...] | None
_CALLABLE_SETTINGS = ("activation", "_regularizer", "_constraint", "_initializer")


@dataclasses.dataclass(frozen=True)
class Wire:
    """Stands for a symbolic tensor of a model's graph."""

    number: int
    shape: Shape
    dtype: tf.DType | None


@dataclasses.dataclass(eq=False)
class Recipe:
    """How to make one layer. `config` may hold further recipes; only planning reads `source`."""

    source: Layer
    config: dict[str, Any]
    trainable: list[bool]
    custom_objects: dict[str, Any]


@dataclasses.dataclass
class Step:
    """One call of a layer, with wires in place of its symbolic arguments and results."""

    recipe: Recipe
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: list[Wire]


@dataclasses.dataclass(eq=False)
class ModelRecipe(Recipe):
    """`config["inputs"]` holds the arguments of an `Input` for each wire of `inputs`."""

    inputs: Any
    steps: list[Step]
    outputs: Any
    losses: list[Wire]


def keras_class_name(layer: Layer) -> str | None:
    """Identifies the classes that Keras puts into graphs but does not export."""
    return type(layer).__name__ if is_keras_own(type(layer)) else None


def has_graph(layer: Layer) -> bool:
    call = type(layer).call
    return is_keras_own(call) and call.__qualname__ in ("Functional.call", "Sequential.call")


def with_sublayers(layer: Layer) -> list[Layer]:
    """A layer and all layers within it, each once, in the model's own order."""
    if has_graph(layer):
        inner = [sublayer for child in layer.layers for sublayer in with_sublayers(child)]
    elif type(layer) is tf.keras.layers.TimeDistributed:
        inner = with_sublayers(layer.layer)
    else:
        _forget_dropout_masks(layer)
        inner = [module for module in layer.submodules if isinstance(module, tf.keras.layers.Layer)]
    return list({id(found): found for found in [layer, *inner]}.values())


def _forget_dropout_masks(layer: Layer) -> None:
    """A ConvLSTM's cell keeps them by graph, and `submodules` fails to sort such keys."""
    for member in layer._flatten_layers():
        for name in ("_dropout_mask_cache", "_recurrent_dropout_mask_cache"):
            vars(member).get(name, {}).clear()


def callable_losses(model: tf.keras.Model) -> int:
    """Counts a model's regularizers and other loss functions, without its last call's losses."""
    return sum(len(layer._callable_losses) for layer in with_sublayers(model))


def batch_norm_axes(layer: Layer) -> list[int]:
    """Returns the input's axes that it normalises. `layer.axis` counts that of virtual batches."""
    return [number - (layer.virtual_batch_size is not None) for number in layer.axis]


def shape_of(tensor: Any) -> Shape:
    shape = tf.TensorShape(getattr(tensor, "shape", None))
    return None if shape.rank is None else tuple(shape.as_list())


def snapshot(model: tf.keras.Model, uncopied: Sequence[Layer] = ()) -> ModelRecipe:
    """The `uncopied` layers get a recipe without a config, from which none can be built."""
    if not isinstance(model, tf.keras.Model):
        raise TypeError(
            f"Slicing needs a tf.keras.Model, and got {type(model).__name__}. "
            "Pass the Keras model itself."
        )
    if not has_graph(model):
        raise ValueError(
            f"{type(model).__name__} is a subclassed model, whose call() hides how its layers "
            "connect. Build it with tf.keras.Sequential or the functional API, or train it whole "
            "with FedAvg (--algorithm=fed_avg)."
        )
    if not tf.executing_eagerly():
        raise ValueError("Plan on an eager model, outside tf.function and TFF computations.")
    return _Snapshot(uncopied).of_model(model)


class _Snapshot:
    def __init__(self, uncopied: Sequence[Layer]) -> None:
        self._recipes = {id(layer): Recipe(layer, {}, [], {}) for layer in uncopied}

    def of(self, layer: Layer) -> Recipe:
        if id(layer) not in self._recipes:
            make = self.of_model if has_graph(layer) else self._of_layer
            self._recipes[id(layer)] = make(layer)
        return self._recipes[id(layer)]

    def of_model(self, model: tf.keras.Model) -> ModelRecipe:
        if not model.inputs:
            raise ValueError(
                f"The model '{model.name}' has no input shape yet. Start it with tf.keras.Input."
            )
        if any(keras_class_name(layer) == "AddMetric" for layer in model.layers):
            raise ValueError(
                f"The model '{model.name}' uses add_metric, which a submodel cannot copy. "
                "Pass the metric to from_keras_model instead."
            )
        losses = [layer.input for layer in model.layers if keras_class_name(layer) == "AddLoss"]
        wires: dict[int, Wire] = {}

        def new_wire(tensor: Any) -> Wire:
            wires[id(tensor)] = Wire(len(wires), shape_of(tensor), getattr(tensor, "dtype", None))
            return wires[id(tensor)]

        def wired(structure: Any) -> Any:
            return tf.nest.map_structure(lambda x: wires.get(id(x)) or _constant(x), structure)

        inputs = [
            {
                "batch_shape": new_wire(tensor).shape,
                "dtype": tensor.dtype.name,
                "name": name,
                "sparse": isinstance(tensor.type_spec, tf.SparseTensorSpec),
                "ragged": isinstance(tensor.type_spec, tf.RaggedTensorSpec),
            }
            for tensor, name in zip(model.inputs, model.input_names, strict=True)
        ]
        steps = [
            Step(
                self.of(node.layer),
                wired(tuple(node.call_args)),
                wired(dict(node.call_kwargs)),
                [new_wire(tensor) for tensor in tf.nest.flatten(node.outputs)],
            )
            for node in _calls_in_order(model, [*model.outputs, *losses])
        ]
        config = {"name": model.name, "inputs": inputs, "checks_inputs": bool(model.input_spec)}
        graph = wired(model.input), steps, wired(model.output), wired(losses)
        return ModelRecipe(model, config, [model.trainable], {}, *graph)

    def _of_layer(self, layer: Layer) -> Recipe:
        try:
            with warnings.catch_warnings():
                # Keras warns that lambdas are unsafe to save, but these are never saved.
                warnings.simplefilter("ignore")
                config = dict(layer.get_config())
        except (NotImplementedError, TypeError, ValueError, OSError) as error:
            raise ValueError(
                f"Layer '{layer.name}' ({type(layer).__name__}) cannot be copied, because its "
                "get_config() fails. Have that return the constructor's arguments."
            ) from error
        if is_keras_own(type(layer)):
            config.pop("batch_input_shape", None)
        if isinstance(layer, tf.keras.layers.BatchNormalization) and layer.virtual_batch_size:
            config |= {"axis": batch_norm_axes(layer)} if "axis" in config else {}
        if is_keras_own(type(layer).from_config):
            config.update(_live_settings(layer, config))
        family = with_sublayers(layer)
        trainable = [member.trainable for member in family]
        return Recipe(layer, self._plain(config), trainable, _custom_objects(family))

    def _plain(self, value: Any) -> Any:
        """A copy of a config, without the shapes that its inner layers were built with."""
        if isinstance(value, tf.keras.layers.Layer):
            return self.of(value)
        if isinstance(value, Mapping):
            if value.get("class_name") == "Constant" and _is_array(value["config"]["value"]):
                return "zeros"  # The array fits the full weight only.
            stale = ("build_config", "shared_object_id") if "class_name" in value else ()
            return {key: self._plain(item) for key, item in value.items() if key not in stale}
        if isinstance(value, list):
            return [self._plain(item) for item in value]
        if isinstance(value, tuple):
            return tuple(self._plain(item) for item in value)
        return value


def _calls_in_order(model: tf.keras.Model, results: list[Any]) -> list[Any]:
    """The calls that `results` need, in an order that depends on the wiring alone."""
    makers = {
        id(tensor): node
        for layer in model.layers
        for node in layer.inbound_nodes
        for tensor in tf.nest.flatten(node.outputs)
    }
    for tensor in model.inputs:
        makers.pop(id(tensor), None)
    needs = nx.DiGraph()
    needs.add_node("results")
    uses = [("results", results)] + [(node, node.keras_inputs) for node in makers.values()]
    for user, tensors in uses:
        needs.add_edges_from((user, makers[id(x)]) for x in tensors if id(x) in makers)
    return list(nx.dfs_postorder_nodes(needs, "results"))[:-1]


def _constant(value: Any) -> Any:
    if isinstance(value, tf.Variable):
        raise ValueError(
            f"The model passes the variable '{value.name}' to a layer as an argument, which a "
            "submodel cannot copy. Make it a weight of a custom layer."
        )
    return value


def _is_array(value: Any) -> bool:
    return isinstance(value, Mapping) or np.ndim(value) > 0


def _live_settings(layer: Layer, config: Mapping[str, Any]) -> dict[str, Any]:
    """The objects that a config only names, since a name may not lead back to the same one."""
    if type(layer) is tf.keras.layers.Lambda:
        mask = {"mask": layer.mask, "mask_type": "raw"} if "mask" in config else {}
        return {"function": layer.function, "function_type": "raw", **mask}
    if type(layer) in (tf.keras.layers.TimeDistributed, Adapter):
        return {"layer": layer.layer}
    settings = {}
    for key in config:
        value = getattr(layer, key, None) if key.endswith(_CALLABLE_SETTINGS) else None
        if isinstance(value, tf.keras.layers.Layer):
            if is_keras_own(type(layer)):
                settings[key] = value
        elif callable(value) and not is_keras_own(value):
            settings[key] = value
    return settings


def _custom_objects(family: list[Layer]) -> dict[str, Any]:
    """What the configs of inner layers may name."""
    found: list[Any] = [type(layer) for layer in family]
    for layer in family:
        for key, value in vars(layer).items():
            if key.endswith(_CALLABLE_SETTINGS) and callable(value):
                found.append(value if inspect.isfunction(value) else type(value))
    return {
        name: thing
        for thing in found
        if not is_keras_own(thing)
        for name in (thing.__name__, tf.keras.utils.get_registered_name(thing))
    }


def frozen_layers(model: tf.keras.Model) -> list[Layer]:
    """The layers that are not trainable, with all that is inside them, whatever its flag says."""
    outer = (layer for layer in with_sublayers(model) if not layer.trainable)
    return list({id(x): x for layer in outer for x in with_sublayers(layer)}.values())


def frozen_ids(model: tf.keras.Model) -> set[int]:
    """The `id` of each weight of the model's frozen layers."""
    layers = model._flatten_layers()
    return {id(weight) for layer in layers if not layer.trainable for weight in layer.weights}


def whole_layers(model: tf.keras.Model) -> list[Layer]:
    """The frozen layers that no plan cuts. An adapter's frozen factor is cut, as in FFA-LoRA."""
    adapters = [layer for layer in with_sublayers(model) if isinstance(layer, Adapter)]
    own = {id(part) for each in adapters for part in (each, *each.downs, *each.ups)}
    return [layer for layer in frozen_layers(model) if id(layer) not in own and _has_weights(layer)]


def _has_weights(layer: Layer) -> bool:
    is_container = has_graph(layer) or type(layer) is tf.keras.layers.TimeDistributed
    return not is_container and layer.built and bool(layer.weights)
