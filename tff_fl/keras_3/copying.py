"""Builds the Keras 2 copy of a Keras 3 model, call by call."""

import collections
import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tff_fl._internal.stacks import keras_3_internals
from tff_fl.keras_3 import graph, layers, operations
from tff_fl.keras_3.graph import kind_of
from tff_fl.keras_3.refusals import NoCounterpartError, RefusalError, naming

MASK_CARRIERS = ("value", "key")  # Beside a layer's first argument.
OUTPUTS = "outputs"  # In place of an argument's name.
_FAILURES = (TypeError, ValueError, NotImplementedError, tf.errors.OpError)


@dataclasses.dataclass(frozen=True)
class Adjustments:
    """What a copy needs to act as its source does. Layers go by their place in `layers_in`.

    Releases of Keras 3 differ in where `training` and masks reach, so these come from a trial.
    """

    training: Mapping[int, bool] = dataclasses.field(default_factory=dict)  # If it never varies.
    unmasked: Mapping[int, set[str]] = dataclasses.field(default_factory=dict)  # By argument.
    padding_read: frozenset[int] = frozenset()  # Attention whose outputs at masked steps matter.
    # Keras lists weights by depth, which stays the same if each call becomes a single layer.
    keeps_depths: bool = False


class Copy:
    """`model` has new initial weights, and `pairs` lists each with the one that it stands for."""

    def __init__(self, source: Any, adjustments: Adjustments) -> None:
        self.sources, self._adjustments = graph.layers_in(source), adjustments
        self._place = {id(layer): at for at, layer in enumerate(self.sources)}
        self._made: dict[int, Any] = {}
        self._names: collections.Counter[str] = collections.Counter()
        self.model = self.of(source)
        self.pairs = self._paired_weights()
        self._freeze(source)

    def of(self, source: Any) -> Any:
        """The counterpart of a layer or a model."""
        if id(source) not in self._made:
            if graph.is_model(source):
                self._made[id(source)] = self._model(source)
            else:
                with naming(source):
                    self._made[id(source)] = _tried(layers.converted_layer, source, self._wrapped)
        return self._made[id(source)]

    def _wrapped(self, source: Any) -> Any:
        with naming(source):
            if layers.separate_activation(source):
                raise NoCounterpartError(
                    "has an activation that Keras 2 lacks", "Apply that outside the wrapper"
                )
        return self.of(source)

    def _model(self, source: Any) -> tf.keras.Model:
        wiring, tree = graph.functional(source), keras_3_internals("tree")
        if kind_of(source) == "Sequential" and all(map(self._is_plain, source.layers)):
            return self._sequential(source, _input(wiring.inputs[0]))
        tensors = {id(tensor): _input(tensor) for tensor in wiring.inputs}
        first_input = tensors[id(wiring.inputs[0])]

        def connected(structure: Any) -> Any:
            return tree.map_structure(lambda x: tensors.get(id(x), x), structure)

        for node in graph.calls(source):
            with naming(node.operation, "layer" if graph.is_layer(node.operation) else "op"):
                arguments = connected([node.arguments.args, node.arguments.kwargs])
                if kind_of(node.operation) == "MultiHeadAttention":
                    self._compute_constant_mask(node.operation, arguments[1], first_input)
                results = tf.nest.flatten(self._results(node, arguments))
            tensors.update(zip(map(id, node.outputs), results, strict=True))
        inputs, outputs = _unpacked(connected(wiring.input)), _unpacked(connected(wiring.output))
        model = tf.keras.Model(inputs, outputs, name=source.name)
        if len(set(wiring.output_names)) == len(wiring.output_names):
            model.output_names = list(wiring.output_names)
        return model

    def _compute_constant_mask(self, source: Any, kwargs: dict[str, Any], inputs: Any) -> None:
        """Makes a constant attention mask an op's result, since Keras 2 cannot load it otherwise.

        The other operand comes from the model's inputs, since a query's features may be cut.
        """
        if (mask := kwargs.get("attention_mask")) is None or operations.is_symbolic(mask):
            return
        mask, ones = np.asarray(mask).astype(bool), tf.ones_like(tf.cast(inputs, tf.float32))
        ones = tf.reduce_max(
            tf.expand_dims(ones, axis=-1), axis=list(range(1, inputs.shape.rank + 1))
        )
        ones = ones[(slice(None), *[None] * max(mask.ndim - 1, 2))]
        kwargs["attention_mask"] = tf.logical_and(tf.cast(ones, tf.bool), tf.constant(mask))
        for layer in _layers_between([inputs], kwargs["attention_mask"]):
            layer._name = self._name_for(source)

    def _is_plain(self, source: Any) -> bool:
        """Whether a Sequential, which has one layer and no arguments for a step, can call it."""
        adjusted = {*self._adjustments.training, *self._adjustments.unmasked}
        return self._place[id(source)] not in adjusted and not layers.separate_activation(source)

    def _sequential(self, source: Any, inputs: Any) -> tf.keras.Sequential:
        model = tf.keras.Sequential([inputs], name=source.name)
        for layer in source.layers:
            with naming(layer):
                _tried(model.add, self.of(layer))
        return model

    def _results(self, node: Any, arguments: Any) -> Any:
        source, leaves = node.operation, tf.nest.flatten(arguments)
        if any(kind_of(leaf) == "Variable" or isinstance(leaf, tf.Variable) for leaf in leaves):
            raise NoCounterpartError("takes a variable of no layer", "Use a layer's weights")
        given = list({id(x): x for x in leaves if operations.is_symbolic(x)}.values())
        own = self.of(source) if graph.is_layer(source) else None

        def called(tensors: list[Any]) -> tuple[Any, int]:
            swap = dict(zip(map(id, given), tensors, strict=True))
            args, kwargs = tf.nest.map_structure(lambda x: swap.get(id(x), x), arguments)
            if own is None:
                results = _tried(operations.applied, source, node.outputs[0].dtype, *args, **kwargs)
            else:
                results = _tried(self._call, source, args, kwargs)
            made = _layers_between(tensors, results)
            for layer in made:
                if layer is not own:
                    layer._name = self._name_for(source)
            return results, len(made)

        results, count = called(given)
        if count == 1 or not self._adjustments.keeps_depths:
            return results
        inputs = [
            tf.keras.Input(batch_shape=x.shape, dtype=x.dtype, name=self._name_for(source))
            for x in given
        ]
        return tf.keras.Model(inputs, called(inputs)[0], name=self._name_for(source))(given)

    def _name_for(self, source: Any) -> str:
        """Names a layer that the source lacks. Keras's own name would vary with earlier models."""
        self._names[source.name] += 1
        return f"{source.name}.{self._names[source.name]}"

    def _call(self, source: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        layer, place = self.of(source), self._place[id(source)]
        named = inspect.signature(source.call).bind(*args, **kwargs).arguments
        named = {n: x for n, x in named.items() if any(y is not None for y in tf.nest.flatten(x))}
        first = next(iter(named))
        for name in self._adjustments.unmasked.get(place, set()) & named.keys():
            named[name] = tf.nest.map_structure(tf.identity, named[name])  # That drops a mask.
        named.pop("training", None)
        if place in self._adjustments.training:
            named["training"] = self._adjustments.training[place]
        if kind_of(source) == "MultiHeadAttention":
            _join_masks(named)
        inputs = named.pop(first)
        outputs = layer(inputs, **named)
        if place in self._adjustments.padding_read:
            outputs = _with_bias_at_padding(layer, inputs, named, outputs)
        if kind_of(source) == "Softmax" and "mask" in named:  # Even where a whole row is masked.
            kept = tf.ones_like(outputs) * tf.cast(named["mask"], outputs.dtype)
            outputs = tf.keras.layers.Multiply(dtype=layer.dtype_policy)([outputs, kept])
        if OUTPUTS in self._adjustments.unmasked.get(place, ()):
            outputs = tf.nest.map_structure(tf.identity, outputs)
        activation = layers.separate_activation(source)
        return activation(outputs) if activation else outputs

    def _paired_weights(self) -> list[tuple[Any, tf.Variable]]:
        pairs: dict[int, tuple[Any, tf.Variable]] = {}
        for source in self.sources:
            if graph.is_model(source) or kind_of(source) == "TimeDistributed":
                continue
            ours, theirs = self.of(source).weights, source.weights
            with naming(source):
                if [tuple(x.shape) for x in ours] != [tuple(x.shape) for x in theirs]:
                    raise NoCounterpartError(
                        "has other weights than in Keras 2", "Use its defaults"
                    )
                if [x.constraint is None for x in ours] != [x.constraint is None for x in theirs]:
                    raise NoCounterpartError(
                        "got a constraint after it was built", "Pass that to its constructor"
                    )
            pairs |= {id(new): (old, new) for old, new in zip(theirs, ours, strict=True)}
        return [pairs[id(weight)] for weight in self.model.weights]

    def _freeze(self, model: Any) -> None:
        """Freezes as Keras 3 does, where a thawed layer trains even within a frozen inner model."""
        trained = set(map(id, model.trainable_weights))
        for source in self.sources:
            trains = not trained.isdisjoint(map(id, source.weights))
            if not (trains or (source.trainable and model.trainable)):
                self.of(source).trainable = False
        ours = set(map(id, self.model.trainable_weights))
        wrong = {id(old) for old, new in self.pairs if (id(old) in trained) != (id(new) in ours)}
        for source in reversed(self.sources):
            if not wrong.isdisjoint(map(id, source.weights)):
                with naming(source):
                    raise NoCounterpartError("is frozen only in part", "Freeze all of it or none")

    def has_same_order(self) -> bool:
        """Whether both models list their weights in the same order."""
        return [id(old) for old, _ in self.pairs] == list(map(id, self.sources[0].weights))

    def assign(self, values: list[np.ndarray]) -> None:
        self.model.set_weights(values)
        for source in self.sources:
            if kind_of(source) == "Normalization":
                self.of(source).finalize_state()


def _tried(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except RefusalError:
        raise
    except _FAILURES as error:
        said = " ".join(str(error).split())[:300]
        raise NoCounterpartError(f"fails in Keras 2 ({said})", "Change its arguments") from error


def _input(tensor: Any) -> Any:
    source = tensor._keras_history.operation
    with naming(source):
        if tensor.sparse or tensor.ragged or source.optional or tensor.dtype == "string":
            raise NoCounterpartError("is sparse, ragged, optional or text", "Give dense numbers")
    return tf.keras.Input(batch_shape=tensor.shape, dtype=tensor.dtype, name=source.name)


def _unpacked(structure: Any) -> Any:
    is_single = isinstance(structure, list | tuple) and len(structure) == 1
    return structure[0] if is_single else structure


def _layers_between(inputs: list[Any], outputs: Any) -> list[Any]:
    """Lists the layers from inputs to outputs. A TensorFlow 1 graph has none until its end."""
    if not tf.executing_eagerly():
        return []
    seen, pending, found = set(map(id, inputs)), tf.nest.flatten(outputs), {}
    while pending:
        if id(tensor := pending.pop()) not in seen:
            seen.add(id(tensor))
            found[id(tensor.node.layer)] = tensor.node.layer
            pending += tensor.node.keras_inputs
    return list(found.values())


def _with_bias_at_padding(layer: Any, query: Any, named: dict[str, Any], outputs: Any) -> Any:
    """Gives masked steps only the bias, as Keras 3's attention with dropout does.

    Stock layers make up for that, so that the model can still be cut, and opens without tff_fl.
    """
    stock, policy = tf.keras.layers, layer.dtype_policy
    no_steps = {name: named[name][:, :0] for name in MASK_CARRIERS if name in named}
    mode = {name: x for name, x in named.items() if name == "training"}
    bias = layer(tf.expand_dims(query[:, 0], axis=1), **no_steps, **mode)
    ones = bias * 0 + 1  # Unlike ones_like, this can be cut.
    # Attention to one step gives its value, but zeros for a masked query.
    is_kept = stock.Attention(dtype=policy)([outputs, ones])
    kept = stock.Multiply(dtype=policy)([outputs, is_kept])
    return stock.Add(dtype=policy)([kept, bias * (1 - is_kept)])


def _join_masks(named: dict[str, Any]) -> None:
    """Joins attention's masks into the one that Keras 2 takes. The query's comes with the query."""
    named.pop("query_mask", None)
    for name in ("value_mask", "key_mask"):
        if name in named:
            mask = tf.expand_dims(tf.cast(named.pop(name), tf.bool), axis=-2)
            if "attention_mask" in named:
                mask = tf.logical_and(mask, tf.cast(named["attention_mask"], tf.bool))
            named["attention_mask"] = mask
