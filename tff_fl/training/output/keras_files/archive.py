"""Writes a model's .keras file, and a second one for Keras 3 where one cannot serve both."""

import collections
import contextlib
import inspect
import json
import sys
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tff_fl._internal import attributes, durable, private_api
from tff_fl._internal.choices import FOR_KERAS_3, SAVED_BY_A_RUN, SAVED_FOR_KERAS_3
from tff_fl._internal.stacks import KERAS_2
from tff_fl.slicing.recipes import keras_class_name
from tff_fl.training.output.keras_files import configs, translation, weights
from tff_fl.training.output.keras_files.configs import Config, NeedsKeras2Error
from tff_fl.training.output.keras_files.graph import Operation


class KerasFiles:
    """The files of one model, and what opens them."""

    def __init__(self, model: tf.keras.Model) -> None:
        self._model = model
        here, *layouts = weights.keras_2_layouts(model)
        for_any = weights.joined([here, *layouts])
        self._layout = for_any or here
        self._is_for_any_keras_2 = for_any is not None
        self._keras_2_obstacle = _keras_2_obstacle(model)
        self._cautions = _keras_2_cautions(model, here)
        self._is_shared = False
        self._second: Operation | None = None
        self._obstacle: str | None = None
        try:
            flat = translation.translated(model)
            can_share = configs.can_share(model)
        except NeedsKeras2Error as error:
            self._obstacle = str(error)
            return
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            # A graph that nobody foresaw must not cost a run its trained model.
            self._obstacle = f"tff_fl cannot write its graph for Keras 3 ({error!r})"
            return
        for_all = can_share and weights.joined([self._layout, weights.keras_3_layout(model)])
        if for_all:
            self._layout, self._is_shared = for_all, True
        else:
            self._second = flat

    def openers(self, name: str) -> dict[str, str | None]:
        """For each Keras the file that it opens, if the model is saved as `name`."""
        second = FOR_KERAS_3 + name if self._second else None
        first = None if self._keras_2_obstacle else name
        return {"Keras 2": first, "Keras 3": name if self._is_shared else second}

    def remark(self, name: str) -> str | None:
        """What a user must know to open the model, unless every Keras opens the file `name`."""
        if self._is_shared:
            return None
        if cause := self._keras_2_obstacle:
            first = f"Keras 2 cannot load {name}, which holds the weights, since {cause}."
            if self._second:
                return f"In Keras 3, open {FOR_KERAS_3}{name}. {first}"
            return f"{first} Nor can Keras 3: {self._obstacle}."
        return " ".join([self._which_keras_opens(name), *self._cautions])

    def _which_keras_opens(self, name: str) -> str:
        kinds = {keras_class_name(layer) for layer in private_api.all_layers(self._model)}
        which = "Keras 2, which is tf.keras in TensorFlow 2.14 and the package tf-keras since"
        if not self._is_for_any_keras_2:
            which = f"the Keras 2 of TensorFlow {tf.__version__}"
        if "Lambda" in kinds:  # Its file holds bytecode.
            which += ", in Python {}.{}".format(*sys.version_info)
        if self._second:
            return f"In Keras 3, open {FOR_KERAS_3}{name}. {name} is the same model for {which}."
        return f"{name} opens only in {which}: {self._obstacle}."

    def write(self, path: Path) -> None:
        second = path.with_name(FOR_KERAS_3 + path.name)
        second.unlink(missing_ok=True)
        with durable.replacing(path) as draft:
            with _activations_renamed(self._model):
                self._model.save(draft)
            with zipfile.ZipFile(draft) as archive:
                metadata = json.loads(archive.read("metadata.json"))
                config = configs.for_any_keras_2(json.loads(archive.read("config.json")))
            if remark := self.remark(path.name):
                config = configs.for_keras_2_alone(config, remark)
            else:
                config = configs.for_both(config)
            _write(draft, metadata, config, self._layout, SAVED_BY_A_RUN)
            if self._second:  # Before `path` appears, since a run looks only for that.
                metadata["keras_version"] = "3.0.0"
                with durable.replacing(second) as other:
                    flat = self._second
                    _write(other, metadata, flat.entry, flat.layout, SAVED_FOR_KERAS_3)


def _write(path: Path, metadata: Any, config: Config, layout: weights.Layout, mark: bytes) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        archive.comment = mark
        archive.writestr("metadata.json", json.dumps(metadata))
        archive.writestr("config.json", json.dumps(config))
        weights.write(archive, layout)


def _keras_2_obstacle(model: tf.keras.Model) -> str | None:
    """Why Keras 2 cannot load the model's file, if its stock layers are the cause."""
    for layer in private_api.all_layers(model):
        if keras_class_name(layer) != "MultiHeadAttention":
            continue
        for node in layer.inbound_nodes:
            _, named = private_api.arguments_of(node)
            mask = named.get("attention_mask")
            # The file has a list in its place, which works only if it is joined with another mask.
            is_joined = named.get("use_causal_mask") or any(
                private_api.mask_of(x) is not None for x in node.keras_inputs
            )
            if isinstance(mask, np.ndarray | tf.__internal__.EagerTensor) and not is_joined:
                return f"{configs.described(layer)} has a constant attention_mask"
    return None


def _keras_2_cautions(model: tf.keras.Model, layout: weights.Layout) -> list[str]:
    """Sentences for someone who loads the file in Keras 2."""
    said = [
        f"Give Keras 2 the {setting} of '{layer.name}' in custom_objects, as '{name}'."
        for layer, setting, name in _misnamed_activations(model)
    ]
    places = collections.Counter(x for x in layout.values() if isinstance(x, tf.keras.layers.Layer))
    if untied := [x.name for x, count in places.items() if count > 1 and x.weights]:
        said.append(
            f"Keras 2 loads a copy of '{untied[0]}' for each nested model that shares it, and "
            "further training would move the copies apart."
        )
    return said


def _activations_renamed(model: tf.keras.Model) -> contextlib.AbstractContextManager[None]:
    """Has its block save a user's function under a name that Keras takes for nothing else."""
    return attributes.replaced(
        (layer, setting, _named(vars(layer)[setting], name))
        for layer, setting, name in _misnamed_activations(model)
    )


def _named(function: Any, name: str) -> Any:
    def activation(x: Any) -> Any:
        return function(x)

    activation.__name__ = name
    return activation


def _misnamed_activations(model: tf.keras.Model) -> list[tuple[Any, str, str]]:
    """The layer, the setting and a safe name for each activation that Keras 2 would load wrongly.

    It cannot load a lambda, and would load its own `relu` for a user's function of that name.
    """
    found = [
        (layer, setting, function)
        for layer in private_api.all_layers(model)
        for setting in ("activation", "recurrent_activation")
        if keras_class_name(layer) and _is_misnamed(function := vars(layer).get(setting))
    ]
    functions = list(dict.fromkeys(function for _, _, function in found))
    names = weights.numbered(f"own_{function.__name__.strip('<>')}" for function in functions)
    return [(layer, setting, names[functions.index(x)]) for layer, setting, x in found]


def _is_misnamed(function: Any) -> bool:
    if not inspect.isfunction(function):
        return False
    if str(function.__module__).partition(".")[0] in ("keras", KERAS_2, "tensorflow"):
        return False
    name = tf.keras.utils.get_registered_name(function)
    try:
        return name == "<lambda>" or tf.keras.activations.get(name) is not function
    except (TypeError, ValueError):  # Loading asks for a function of an unknown name.
        return False
