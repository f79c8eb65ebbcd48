"""Restates a Keras 2 model as one flat model of Keras 3 that gives the same outputs.

The two pass masks along differently, so the flat model has none but those that it computes and
hands to a layer as an argument.
"""

import dataclasses
import functools
import inspect
import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tff_fl._internal import private_api
from tff_fl.slicing.recipes import (
    Layer,
    ModelRecipe,
    Step,
    Wire,
    has_graph,
    keras_class_name,
    snapshot,
)
from tff_fl.training.output.keras_files import configs, graph, weights
from tff_fl.training.output.keras_files.configs import (
    MERGES,
    RECURRENT,
    NeedsKeras2Error,
    described,
)
from tff_fl.training.output.keras_files.graph import (
    Call,
    Operation,
    Value,
    apply,
    apply_layer,
    as_model,
)

# Keras 3 lacks these, but outside training each is a few functions of TensorFlow.
_AS_FUNCTIONS: dict[str | None, Callable[[Any, Any], Any]] = {
    "CustomScaleLayer": lambda layer, x: x[0] + x[1] * layer.scale,
    "Lambda": lambda layer, x: layer.function(x, **layer.arguments),
    "LayerScale": lambda layer, x: x * layer.gamma.numpy(),
    "RandomHeight": lambda layer, x: tf.identity(x),
    "RandomWidth": lambda layer, x: tf.identity(x),
    "StochasticDepth": lambda layer, x: tf.identity(x),
    "ThresholdedReLU": lambda layer, x: x * tf.cast(x > float(layer.theta), x.dtype),
}
# These take a mask, but outside training they only pass it on.
_IGNORING_MASKS = ("BatchNormalization",)


def translated(model: tf.keras.Model) -> Operation:
    """The model for Keras 3. Raises `NeedsKeras2Error` if it cannot be restated."""
    recipe = _recipe_of(model)
    made = {}
    for wire, given in zip(tf.nest.flatten(recipe.inputs), recipe.config["inputs"], strict=True):
        if given["sparse"] or given["ragged"] or given["batch_shape"] is None:
            raise NeedsKeras2Error(f"the input '{given['name']}' is no dense tensor of known rank")
        settings = {key: given[key] for key in ("batch_shape", "dtype", "name")}
        made[wire] = apply_layer("InputLayer", **settings)
    inputs = tf.nest.map_structure(made.get, recipe.inputs)
    return as_model(model.name, inputs, _Translation().of_model(recipe, inputs, None))


def _recipe_of(model: tf.keras.Model) -> ModelRecipe:
    if not has_graph(model):
        raise NeedsKeras2Error(f"{type(model).__name__} is a subclass of Keras 2's Model")
    try:
        return snapshot(model)
    except ValueError as error:
        raise NeedsKeras2Error(f"the graph of '{model.name}' cannot be copied") from error


class _Translation:
    def __init__(self) -> None:
        self._operations: dict[tuple[int, str], Operation] = {}  # So that shared layers stay so.

    def of_model(self, recipe: ModelRecipe, inputs: Any, training: bool | None) -> Any:
        """The values of the model's outputs, given those of its inputs."""
        if isinstance(inputs, dict) and not isinstance(recipe.inputs, dict):
            inputs = [inputs[given["name"]] for given in recipe.config["inputs"]]
        elif isinstance(inputs, dict):
            inputs = {key: inputs[key] for key in recipe.inputs}
        values = dict(zip(tf.nest.flatten(recipe.inputs), tf.nest.flatten(inputs), strict=True))

        def filled(structure: Any) -> Any:
            return tf.nest.map_structure(
                lambda part: values[part] if isinstance(part, Wire) else part, structure
            )

        for step in recipe.steps:
            results = self._of_step(step, filled(step.args), filled(step.kwargs), training)
            values.update(zip(step.outputs, results, strict=True))
        return filled(recipe.outputs)

    def _of_step(
        self, step: Step, args: Sequence[Any], kwargs: dict[str, Any], training: bool | None
    ) -> list[Value]:
        layer = step.recipe.source
        kind = keras_class_name(layer)
        if kind in ("TFOpLambda", "SlicingOpLambda"):
            return graph.of_function(step, args, kwargs)
        names = list(inspect.signature(type(layer).call).parameters)[1:]
        named = dict(zip(names, args, strict=False)) | kwargs
        x = named.pop(names[0])
        named = {name: value for name, value in named.items() if value is not None}
        training = named.pop("training", training)
        if isinstance(step.recipe, ModelRecipe) and not named:
            return tf.nest.flatten(self.of_model(step.recipe, x, training))
        if kind in _AS_FUNCTIONS and not (named or training or getattr(layer, "mask", None)):
            if kind == "Lambda" and {"mask", "training"} & set(_parameters(layer.function)):
                raise NeedsKeras2Error(f"{described(layer)} takes `mask` or `training`")
            function = functools.partial(_AS_FUNCTIONS[kind], layer)
            results = self._of_function(function, step.args[0], x, layer)
            mask = _mask(x) if kind == "ThresholdedReLU" else None
            return [dataclasses.replace(each, mask=mask) for each in results]
        configs.require_alike(layer)
        if kind == "Masking":
            return [_masked_where_filled(layer, x)]
        x, named, masks = _with_explicit_masks(layer, x, named, len(step.outputs))
        if training is not None and "training" in names:
            named["training"] = training
        operation, activation = self._operation(layer, "attention_mask" in named)
        call = Call(operation, (x,), named)
        results = [Value(call, at) for at in range(len(step.outputs))]
        if "mask" in named:  # Keras 3 may attach that to the results, and an op drops it.
            results = [apply("Multiply", each, 1) for each in results]
        if activation is not None:
            results = self._of_function(activation, step.outputs[0], results[0], layer)
        return [dataclasses.replace(x, mask=mask) for x, mask in zip(results, masks, strict=True)]

    def _of_function(self, function: Any, wires: Any, x: Any, layer: Layer) -> list[Value]:
        """Follows a Python function as Keras does in a functional model, an op at a time."""
        try:
            inputs = tf.nest.map_structure(
                lambda wire: tf.keras.Input(
                    batch_shape=wire.shape, dtype=wire.dtype, name=f"x{wire.number}"
                ),
                wires,
            )
            if function is tf.keras.activations.hard_sigmoid:
                outputs = tf.clip_by_value(inputs * 0.2 + 0.5, 0.0, 1.0)
            else:
                outputs = function(inputs)
            model = tf.keras.Model(inputs, outputs)
        except Exception as error:  # A user's function may fail in any way on Keras's tensors.
            raise NeedsKeras2Error(f"the function in {described(layer)} is Keras 2's") from error
        if model.weights:
            raise NeedsKeras2Error(f"the function in {described(layer)} has weights")
        return tf.nest.flatten(self.of_model(_recipe_of(model), x, None))

    def _operation(self, layer: Layer, is_masked: bool) -> tuple[Operation, Any]:
        """The layer for Keras 3, and its activation if that has to follow it as a function."""
        entry, activation = configs.of_layer(layer), None
        entry.pop("build_config", None)
        kind, config, layout = entry["class_name"], entry["config"], weights.keras_3_layout(layer)
        wraps_a_model = kind == "TimeDistributed" and has_graph(layer.layer)
        if not (wraps_a_model or configs.has_alike_activations(layer)):
            if kind in RECURRENT or "activation" not in config:
                raise NeedsKeras2Error(f"Keras 3 lacks an activation within {described(layer)}")
            activation, config["activation"] = layer.activation, "linear"
        if kind == "Embedding":
            config["mask_zero"] = False
        if kind == "MultiHeadAttention" and is_masked:
            # With dropout, Keras 3 gives zeros for a query whose keys are all masked.
            config["dropout"] = 0.0
        if wraps_a_model:
            inner = translated(layer.layer)
            entry["config"] = {"name": layer.name, "dtype": config["dtype"], "layer": inner.entry}
            layout = {f"/layer{path}": holder for path, holder in inner.layout.items()}
        else:
            entry = configs.for_keras_3(entry)
        key = id(layer), json.dumps(entry)
        return self._operations.setdefault(key, Operation(entry, layout)), activation


def _parameters(function: Any) -> Any:
    return inspect.signature(function).parameters


def _mask(x: Any) -> Value | None:
    return x.mask if isinstance(x, Value) else None


def _all_of(masks: Sequence[Any]) -> Any:
    present = list({id(mask): mask for mask in masks if mask is not None}.values())
    return functools.reduce(functools.partial(apply, "LogicalAnd"), present) if present else None


def _masked_where_filled(layer: Layer, x: Value) -> Value:
    mask = apply("Any", apply("NotEqual", x, np.asarray(layer.mask_value).item()), axis=-1)
    kept = apply("Where", apply("ExpandDims", mask, axis=-1), x, 0.0)
    return dataclasses.replace(kept, mask=mask)


def _with_explicit_masks(
    layer: Layer, x: Any, named: dict[str, Any], count: int
) -> tuple[Any, dict[str, Any], list[Any]]:
    """The layer's arguments in Keras 3, and the masks that Keras 2 gives its `count` results."""
    kind, named = keras_class_name(layer), dict(named)
    masks = [_mask(part) for part in tf.nest.flatten(x)]
    mask = named.pop("mask", masks[0])
    passed_on = mask if layer.supports_masking else None
    if kind in RECURRENT:
        x, *states = tf.nest.flatten(x)
        mask = tf.nest.flatten(mask)[0]
        named |= {"initial_state": states} if states else {}
        named |= {} if mask is None else {"mask": mask}
        sequences = 1 + (kind == "Bidirectional" and layer.merge_mode is None)
        return (
            x,
            named,
            [mask if layer.return_sequences and at < sequences else None for at in range(count)],
        )
    if kind == "Embedding":
        passed_on = apply("NotEqual", x, 0) if layer.mask_zero else None
    elif kind in MERGES:
        passed_on = _all_of(masks)
    elif kind == "MultiHeadAttention":
        named = _with_attention_mask(layer, x, named)
    elif kind == "TimeDistributed" and any(
        getattr(each, "mask_zero", False) or keras_class_name(each) == "Masking"
        for each in private_api.all_layers(layer)
    ):
        raise NeedsKeras2Error(f"{described(layer)} makes a mask inside")
    elif mask is None and not any(masks):
        pass
    elif kind == "Concatenate" and layer.axis in (-1, len(layer.get_output_shape_at(0)) - 1):
        passed_on = _all_of(masks)
    elif kind in ("Attention", "AdditiveAttention"):
        # Keras 3 gives zeros where all values are masked, as Keras 2 does if the query is too.
        of_query, of_value = (mask if isinstance(mask, list | tuple) else masks)[:2]
        if of_value is not None and of_value is not of_query:
            raise NeedsKeras2Error(f"Keras 3 treats the masks of {described(layer)} otherwise")
        named["mask"], passed_on = [of_query, of_value], of_query
    elif kind == "GlobalAveragePooling1D":
        named["mask"], passed_on = mask, None
    elif kind == "Softmax":  # Keras 3 would give zeros where a whole row is masked.
        kept = apply("Cast", mask, module="core", dtype="bool")
        x, passed_on = apply("Where", kept, x, -1e9), masks[0]
    elif kind == "Dot":
        passed_on = None
    elif kind == "TimeDistributed" and "mask" not in _parameters(layer.layer.call):
        passed_on = mask
    elif kind == "Concatenate" or (
        "mask" in _parameters(layer.call) and kind not in _IGNORING_MASKS
    ):
        raise NeedsKeras2Error(f"Keras 3 treats the mask of {described(layer)} otherwise")
    return x, named, [passed_on, *[None] * (count - 1)]


def _with_attention_mask(layer: Layer, query: Any, named: dict[str, Any]) -> dict[str, Any]:
    given = named.get("attention_mask")
    if isinstance(given, Value):
        given = apply("Cast", given, module="core", dtype="bool")
    parts = [(query, -1), (named["value"], -2), (named.get("key"), -2)]
    masks: list[Any] = [apply("ExpandDims", _mask(x), axis=axis) for x, axis in parts if _mask(x)]
    if given is not None:
        masks.append(given if isinstance(given, Value) else np.asarray(given, bool))
    if masks and named.get("return_attention_scores"):
        raise NeedsKeras2Error(f"Keras 3 gives other scores for the padding in {described(layer)}")
    return named | {"attention_mask": _all_of(masks)} if masks else named
