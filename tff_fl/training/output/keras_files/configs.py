"""A model's config.json as each Keras reads it, and whether one file can serve them all."""

import collections
import enum
import json
from typing import Any

import tensorflow as tf

from tff_fl._internal import private_api
from tff_fl._internal.stacks import KERAS_2, without_later_settings
from tff_fl.slicing.recipes import (
    Layer,
    ModelRecipe,
    Step,
    Wire,
    has_graph,
    keras_class_name,
    snapshot,
)

Config = dict[str, Any]
# The one name under which every Keras finds the class of a functional model.
MODEL = {"module": "keras", "class_name": "Model", "registered_name": None}


class NeedsKeras2Error(Exception):
    """Says what in a model Keras 3 lacks, or would compute otherwise."""


def _in_1_to_3_dimensions(*patterns: str) -> set[str]:
    return {pattern.format(f"{rank}D") for pattern in patterns for rank in (1, 2, 3)}


RECURRENT = {"Bidirectional", "GRU", "LSTM", "RNN", "SimpleRNN"} | _in_1_to_3_dimensions(
    "ConvLSTM{}"
)
MERGES = {"Add", "Average", "Maximum", "Minimum", "Multiply", "Subtract"}
# Without a mask, these give the same outputs in Keras 3 as in Keras 2.
_ALIKE = {
    *RECURRENT,
    *MERGES,
    *("GRUCell", "LSTMCell", "SimpleRNNCell", "StackedRNNCells", "TimeDistributed"),
    *("Dense", "EinsumDense", "Embedding", "Masking", "Identity", "Concatenate", "Dot"),
    *("Activation", "ELU", "LeakyReLU", "PReLU", "ReLU", "Softmax"),
    *("AdditiveAttention", "Attention", "MultiHeadAttention"),
    *("BatchNormalization", "GroupNormalization", "LayerNormalization", "UnitNormalization"),
    *("Flatten", "Permute", "RepeatVector", "Reshape"),
    *("ActivityRegularization", "AlphaDropout", "Dropout", "GaussianDropout", "GaussianNoise"),
    *("CategoryEncoding", "CenterCrop", "Normalization", "Rescaling", "Resizing"),
    *(f"Random{x}" for x in ("Brightness", "Contrast", "Flip", "Rotation", "Translation", "Zoom")),
    *_in_1_to_3_dimensions("Conv{}", "Conv{}Transpose", "DepthwiseConv{}", "SeparableConv{}"),
    *_in_1_to_3_dimensions("AveragePooling{}", "GlobalAveragePooling{}", "SpatialDropout{}"),
    *_in_1_to_3_dimensions("MaxPooling{}", "GlobalMaxPooling{}"),
    *_in_1_to_3_dimensions("Cropping{}", "UpSampling{}", "ZeroPadding{}"),
}
# Keras 3's hard_sigmoid has another slope.
_ACTIVATIONS_ALIKE = (
    *("elu", "exponential", "gelu", "linear", "mish", "relu", "selu"),
    *("sigmoid", "softmax", "softplus", "softsign", "swish", "tanh"),
)
_OFF_OR_UNKNOWN_TO_KERAS_3 = ("time_major", "sparse", "ragged", "renorm", "virtual_batch_size")
_INEXACT_IN_KERAS_3 = ("stateful", "crop_to_aspect_ratio", "num_constants")
_WITHOUT_EFFECT_ON_OUTPUTS = ("robust_masking", "softmax_robust_masking")
_OF_ATTENTIONS_BUILD = ("query_shape", "key_shape", "value_shape")
_KERNEL_SETTINGS = ("kernel_initializer", "kernel_regularizer", "kernel_constraint")
_MODELS = ("Functional", "Sequential")
# Both use, pass on or drop a mask alike in these. In a sum, for one, they do not.
_ALIKE_UNDER_A_MASK = {
    *("Activation", "BatchNormalization", "Dense", "Dropout", "LayerNormalization"),
    *("Bidirectional", "GRU", "LSTM", "SimpleRNN", "SpatialDropout1D"),
}
_ENDING_A_MASK = {"Conv1D", "Flatten", "GlobalAveragePooling1D"}


def for_any_keras_2(saved: Any) -> Any:
    """Rewrites a part of config.json, leaving out what some Keras refuses and none needs."""
    if isinstance(saved, list):
        return [for_any_keras_2(part) for part in saved]
    if not isinstance(saved, dict):
        return saved
    entry = {key: for_any_keras_2(part) for key, part in saved.items()}
    package, dot, rest = str(entry.get("module")).partition(".")
    if package not in ("keras", KERAS_2):
        return entry
    entry["module"] = f"keras{dot}{rest}"
    if isinstance(config := entry.get("config"), dict):
        if entry["class_name"] == "Policy":
            return config["name"]
        entry["config"] = _plainest(entry["class_name"], config)
    return entry


def _plainest(kind: str, config: Config) -> Config:
    config = without_later_settings(config)
    needless = [key for key in ("time_major", "sparse", "input_length") if not config.get(key)]
    if kind.startswith("SpatialDropout"):
        needless += ["trainable", "noise_shape"]
    if kind.endswith("Transpose") or kind.startswith(("Depthwise", "Separable")):
        needless += ["groups"] * (config.get("groups") == 1)
    if kind.startswith(("Depthwise", "Separable")):
        needless += _KERNEL_SETTINGS
    config = {key: value for key, value in config.items() if key not in needless}
    if kind == "BatchNormalization" and isinstance(axes := config["axis"], list) and len(axes) == 1:
        config["axis"] = axes[0]
    return config


def of_layer(layer: tf.keras.layers.Layer) -> Config:
    """The layer's entry in a config.json for any Keras 2."""
    return for_any_keras_2(json.loads(json.dumps(tf.keras.utils.serialize_keras_object(layer))))


def described(layer: tf.keras.layers.Layer) -> str:
    return f"the layer '{layer.name}' ({type(layer).__name__})"


def is_alike(activation: Any) -> bool:
    """Whether Keras 3 has the same function under the name that Keras 2 saves."""
    return activation is tf.nn.softmax or any(
        activation is getattr(tf.keras.activations, name) for name in _ACTIVATIONS_ALIKE
    )


def has_alike_activations(layer: tf.keras.layers.Layer) -> bool:
    """Whether Keras 3 has the activations of the layer, of its cells and of wrapped layers."""
    return all(
        is_alike(getattr(part, name, tf.keras.activations.linear))
        for part in private_api.all_layers(layer)
        for name in ("activation", "recurrent_activation")
    )


def require_alike(layer: tf.keras.layers.Layer) -> None:
    if keras_class_name(layer) not in _ALIKE:
        raise NeedsKeras2Error(f"Keras 3 has no equal of {described(layer)}")


def for_keras_3(entry: Config) -> Config:
    """Rewrites a layer's entry for Keras 3, with those of the cells and layers that it wraps."""
    kind, config = entry["class_name"], dict(entry["config"])
    whose = f"the layer '{config.get('name')}' ({kind})"
    if kind not in _ALIKE or not _is_of_keras(entry):
        raise NeedsKeras2Error(f"Keras 3 has no equal of {whose}")
    for key, value in list(config.items()):
        if (value and key in (*_OFF_OR_UNKNOWN_TO_KERAS_3, *_INEXACT_IN_KERAS_3)) or (
            (kind, key) == ("BatchNormalization", "axis") and isinstance(value, list)
        ):
            raise NeedsKeras2Error(f"Keras 3 has no equal of {key}={value} in {whose}")
        if key in ("layer", "backward_layer", "cell") and value:
            config[key] = for_keras_3(value)
        elif key == "cells":
            config[key] = [for_keras_3(cell) for cell in value]
        elif key.endswith(("_initializer", "_regularizer", "_constraint")):
            if isinstance(value, dict) and not _is_of_keras(value):
                del config[key]  # It matters only to further training.
        elif key in ("batch_input_shape", *_WITHOUT_EFFECT_ON_OUTPUTS, *_OF_ATTENTIONS_BUILD):
            del config[key]
    return entry | {"config": config}


def _is_of_keras(entry: Config) -> bool:
    public = ("layers", "initializers", "regularizers", "constraints")
    return entry.get("module") in [f"keras.{name}" for name in public] and (
        entry["class_name"] != "RadialConstraint"
    )


class _Mask(enum.IntEnum):
    """Whether a tensor has a mask."""

    NONE = 0
    IN_BOTH = 1
    IN_KERAS_2 = 2  # The recurrent layers of some releases of Keras 3 pass none on.


class _DiffersError(Exception):
    pass


def can_share(model: tf.keras.Model) -> bool:
    """Whether one file can serve Keras 2 and Keras 3, for a model that can be translated."""
    calls: collections.Counter[Layer] = collections.Counter()
    try:
        _follow_model(snapshot(model), _Mask.NONE, calls)
    except (_DiffersError, NeedsKeras2Error):
        return False
    return max(calls.values()) == 1  # The two number the calls and weights of a shared layer apart.


def _require(condition: Any) -> None:
    if not condition:
        raise _DiffersError


def _follow_model(recipe: ModelRecipe, mask: _Mask, calls: Any) -> _Mask:
    """Takes and returns the most doubtful mask among the inputs, and among the outputs."""
    model = recipe.source
    _require(type(model).__name__ in _MODELS or type(model) is tf.keras.Model)
    _require(keras_class_name(model) and not recipe.losses)
    inputs = tf.nest.flatten(recipe.inputs)
    masks = dict.fromkeys(inputs, mask)
    for step in recipe.steps:
        layer = step.recipe.source
        calls[layer] += 1
        # Keras 3 reads no tensor from the keyword arguments of Keras 2's format.
        first, *others = step.args
        _require(not others and not isinstance(first, dict))
        _require(all(isinstance(part, Wire) for part in tf.nest.flatten(first)))
        _require(all(key == "training" or value is None for key, value in step.kwargs.items()))
        # Keras 3 adds the making of a mask to the graph, which may reorder the layers before it.
        _require(keras_class_name(layer) != "Masking" or first in inputs)
        given = max(masks[wire] for wire in tf.nest.flatten(first))
        masks |= dict.fromkeys(step.outputs, _follow_step(step, given, calls))
    return max(masks[wire] for wire in tf.nest.flatten(recipe.outputs))


def _follow_step(step: Step, mask: _Mask, calls: Any) -> _Mask:
    layer = step.recipe.source
    kind = keras_class_name(layer)
    if isinstance(step.recipe, ModelRecipe):
        _require(not isinstance(step.recipe.outputs, dict))
        return _follow_model(step.recipe, mask, calls)
    _require(not has_graph(getattr(layer, "layer", layer)))
    _require(kind not in RECURRENT or isinstance(step.args[0], Wire))
    _require(not mask or kind in _ALIKE_UNDER_A_MASK | _ENDING_A_MASK)
    _require(has_alike_activations(layer))
    entry = of_layer(layer)
    _require(_without_input_shapes(entry) == for_keras_3(entry))
    if kind == "Masking" or getattr(layer, "mask_zero", False):
        return _Mask.IN_BOTH
    if kind in RECURRENT or kind == "GlobalAveragePooling1D":
        _require(mask != _Mask.IN_KERAS_2)
    if mask and kind in RECURRENT:
        return _Mask.IN_KERAS_2 if layer.return_sequences else _Mask.NONE
    return _Mask.NONE if kind in _ENDING_A_MASK else mask


def _without_input_shapes(saved: Any) -> Any:
    """Only an input layer needs one, and in Keras 3 no other takes it."""
    if isinstance(saved, list):
        return [_without_input_shapes(part) for part in saved]
    if not isinstance(saved, dict) or saved.get("class_name") == "InputLayer":
        return saved
    return {k: _without_input_shapes(v) for k, v in saved.items() if k != "batch_input_shape"}


def for_both(saved: Config) -> Config:
    """The config.json of a model that can share its file."""
    return _model_for_both(_without_input_shapes(saved) | {"compile_config": None})


def _model_for_both(entry: Config) -> Config:
    if entry["class_name"] not in (*_MODELS, "Model"):
        return entry
    config = entry["config"] | {"layers": list(map(_model_for_both, entry["config"]["layers"]))}
    entry = {key: value for key, value in entry.items() if key != "compile_config"}
    if entry["class_name"] == "Sequential":
        return entry | {"config": config}
    for ends in "input_layers", "output_layers":
        if isinstance(config[ends], list) and len(config[ends]) == 1:
            config[ends] = config[ends][0]  # Or Keras 3 would take and give lists of one.
    for layer in config["layers"]:
        if "layers" in layer["config"]:
            # Keras 2 numbers the calls of a nested model from 1, and Keras 3 from 0. With the
            # call listed twice, number 1 is right for both.
            layer["inbound_nodes"] = layer["inbound_nodes"] * 2
    return entry | MODEL | {"config": config}


def for_keras_2_alone(saved: Config, hint: str) -> Config:
    """A config.json that Keras 3 refuses, quoting the hint, and so cannot misread."""
    if (saved["module"], saved["class_name"]) == ("keras", "Sequential"):
        saved = saved | {"module": "keras.src.engine.sequential"}
    return {"hint": hint} | saved
