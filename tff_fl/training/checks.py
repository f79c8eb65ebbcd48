"""Refuses a process or a model that cannot train on a run's data, before the run begins."""

import contextlib
import copy
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tree

from tff_fl._internal import attributes, private_api
from tff_fl.client.spec import ModelFn, ModelSpec
from tff_fl.data import FederatedData
from tff_fl.data.clients.population import spaced_examples, with_named_batches
from tff_fl.rounds.info import Process, ProcessInfo, Trained, Variant, info_of, whole_model

_METHODS = {
    "initialize": "initialize() gives the first state",
    "next": "next(state, clients) gives the next state and the metrics",
    "get_model_weights": "get_model_weights(state) gives a tff.learning.models.ModelWeights",
}
_FOR_INITIAL_WEIGHTS = {
    "set_model_weights": "for initial_weights, set_model_weights(state, weights) gives a state"
}
_layers = tf.keras.layers
_READERS_OF_IDS = (
    _layers.Embedding,
    _layers.IntegerLookup,
    _layers.Hashing,
    _layers.CategoryEncoding,
)
_PROBING_ID = 7
_FAINT = 0.05  # Between a division by 16, which the digits may have, and one by a deviation of 60.


def require_process(process: Process, sets_weights: bool) -> None:
    """Refuses an object that lacks a method which the run will call."""
    for name, duty in (_METHODS | (_FOR_INITIAL_WEIGHTS if sets_weights else {})).items():
        if not callable(getattr(process, name, None)):
            raise TypeError(
                f"The process, a {type(process).__name__}, has no method {name}. Add it: {duty}."
            )


def info_for(process: Process, model_fn: ModelFn | None) -> ProcessInfo:
    """The process's info, with `model_fn` in place of its own. Without one, the name is empty."""
    info = info_of(process)
    if model_fn is None:
        if info is None:
            raise ValueError(
                "This process is not from a tff_fl builder. Pass model_fn= as well, or give it an "
                "attribute info, a tff_fl.ProcessInfo."
            )
        return info
    if info is None:
        return ProcessInfo("", model_fn)
    if (variants := info.variants) and model_fn is not info.model_fn:

        def with_given_model(trained: Trained) -> list[Variant]:
            first, *others = variants(trained)
            return [whole_model(model_fn, first.weights), *others]

        info = dataclasses.replace(info, variants=with_given_model)
    return dataclasses.replace(info, model_fn=model_fn)


def with_batches_for(spec: ModelSpec, info: ProcessInfo, data: FederatedData) -> FederatedData:
    """The data, whose training batches are mappings of "x" and "y" if the model's are.

    Refuses a model that does not fit the data.
    """
    wanted = spec.input_spec
    is_named = isinstance(wanted, Mapping) and wanted.keys() == {"x", "y"} and not info.personal
    _require_fit(spec, data, (wanted["x"], wanted["y"]) if is_named else wanted)
    if is_named:
        data = copy.copy(data)  # Unlike `dataclasses.replace`, it keeps the source's digest.
        object.__setattr__(data, "train", with_named_batches(data.train, wanted))
    return data


def _require_fit(spec: ModelSpec, data: FederatedData, wanted: Any) -> None:
    """Refuses a model that cannot take the data's batches, or has too few outputs for them."""
    given = data.train.element_spec
    if not isinstance(wanted, tuple | list) or not _are_compatible(wanted, given):
        raise ValueError(
            f"The model's input_spec is {spec.input_spec} and the data's batches are {given}. Pass "
            "input_spec=data.train.element_spec, or preprocess a ClientData to suit the model."
        )
    x, classes = spaced_examples(data.test, 1, 1)[0], data.num_classes
    shape = tf.nest.flatten(spec.keras_model(x, training=False))[0].shape
    if classes is not None and classes > max(shape[-1], 2):
        raise ValueError(
            f"The data has labels up to {classes - 1}, and the model's output has shape "
            f"{(None, *shape[1:])}. Give its last layer {classes} units."
        )


def _are_compatible(wanted: Any, given: Any) -> bool:
    ours, theirs = (dict(tree.flatten_with_path(specs)) for specs in (wanted, given))
    return ours.keys() == theirs.keys() and all(
        ours[at].is_compatible_with(theirs[at]) for at in ours
    )


def require_suited(model: tf.keras.Model, data: FederatedData, is_continued: bool = False) -> None:
    """Refuses data that was scaled in a way that the model's first layers cannot use.

    A model that `is_continued` has learnt from its inputs, however it scales them.
    """
    if layer := reader_of_standardised_ids(model, data):
        raise ValueError(
            f"Layer {layer!r} reads the inputs as ids, and they are standardised. Pass "
            "--noscale_features (in Python, scale_features=False). Time series are always "
            "standardised, so a forecaster cannot read ids."
        )
    if is_continued:
        return
    is_table = data.scaling is not None and not data.settings.get("scale_channels")
    if is_table and _shrinks_inputs(model, data):
        raise ValueError(
            "The model scales its inputs down itself, as Rescaling(1 / 255) does, and the data's "
            "are standardised already. Pass --noscale_features (in Python, scale_features=False), "
            "or remove that scaling from the model, as a forecaster must."
        )
    if not is_table and _has_scaled_pixels(data) and _shrinks_inputs(model, data):
        raise ValueError(
            "The model scales pixels from 0 to 255 itself, as Rescaling(1 / 255) does, and the "
            "data's are scaled already. Pass --noscale_pixels and no --scale_channels (in Python, "
            "scale_pixels=False), or remove that scaling from the model."
        )


def reader_of_standardised_ids(model: tf.keras.Model, data: FederatedData) -> str | None:
    """The name of a layer such as an Embedding that a standardised input reaches unchanged."""
    if data.scaling is None:
        return None
    shape = (1, *data.input_shape)
    for layer in private_api.all_layers(model):
        if isinstance(layer, _READERS_OF_IDS):
            low, high = (_first_input(model, [layer], np.full(shape, n)) for n in (0, _PROBING_ID))
            if low is not None and high is not None and (high - low == _PROBING_ID).any():
                return layer.name
    return None


def _has_scaled_pixels(data: FederatedData) -> bool:
    spec = data.train.element_spec[0]
    if not isinstance(spec, tf.TensorSpec) or spec.shape.rank < 3 or not spec.dtype.is_floating:
        return False
    if data.feature_names or data.settings.get("scale_pixels") is False:
        return False
    return data.scaling is not None or np.abs(spaced_examples(data.train, 8, 8)[0]).max() <= 1


def _shrinks_inputs(model: tf.keras.Model, data: FederatedData) -> bool:
    """Whether 0 and 1 are nearly the same by the time they reach the first weights."""
    weighted = [
        layer
        for layer in private_api.all_layers(model)
        if layer.weights and len(private_api.all_layers(layer)) == 1
        if not isinstance(layer, _layers.Normalization)
    ]
    shape = data.input_shape
    images = np.stack([np.zeros(shape), np.ones(shape), np.random.default_rng(0).random(shape)])
    reached = _first_input(model, weighted, images)
    if reached is None or reached.shape[:1] != (len(images),):
        return False
    black, others = reached[0], reached[1:]
    return bool(0 < np.abs(others - black).max() < _FAINT * max(1, np.abs(black).max()))


class _ReachedError(Exception):
    """Ends a model's call early."""


def _first_input(model: tf.keras.Model, layers: Sequence[Any], x: np.ndarray) -> np.ndarray | None:
    """What the first of `layers` to be called gets, when the model is called on `x`."""
    found: list[Any] = []

    def stop(inputs: Any, *_: Any, **__: Any) -> None:
        found.extend(tf.nest.flatten(inputs))
        raise _ReachedError

    # Keras wraps errors in its own. If the model cannot take `x`, another check says so.
    with (
        attributes.replaced((each, "call", stop) for each in layers),
        contextlib.suppress(Exception),
    ):
        model(x.astype(np.float32), training=False)
    with contextlib.suppress(TypeError, ValueError, NotImplementedError):  # Inside a tf.function.
        return np.asarray(found[0], np.float64) if found else None
    return None
