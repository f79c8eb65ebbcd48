"""Runs a Keras 3 model and its copy on random inputs, and refuses a copy that computes otherwise.

Rounding grows without bound through a deep, untrained model. So each layer of the copy is compared
on its own, and then hands on the source's values, while its own gradient passes through.
"""

import collections
import contextlib
import dataclasses
import functools
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, NoReturn

import numpy as np
import tensorflow as tf

from tff_fl._internal import attributes
from tff_fl._internal.stacks import keras_3_internals
from tff_fl.keras_3 import graph, layers
from tff_fl.keras_3.copying import MASK_CARRIERS, OUTPUTS, Adjustments, Copy
from tff_fl.keras_3.graph import kind_of
from tff_fl.keras_3.refusals import NoCounterpartError, RefusalError, naming

# In training mode the other layers that ask for the mode only draw masks or noise.
_WITHOUT_DRAWS = ("BatchNormalization", "TimeDistributed")

# Shares of the largest entry.
_TOLERANCE, _TOLERANCE_IN_16_BITS = 1e-3, 0.1

_BATCH = 3
_OPEN_SIZES = (7, 32, 96, 256)  # For an axis of any length. Strides and pooling need a least one.
_MOST_IDS = 10


def mask_of(tensor: Any) -> Any:
    return getattr(tensor, "_keras_mask", None)


class Watch:
    """Notes by layer the modes and the masks that it got. No layer draws while it is watched.

    `after` gets a layer's number, its arguments and its outputs, and gives those to go on with.
    """

    def __init__(self, layers: Mapping[int, Any], after: Callable[[int, Any, Any], Any]) -> None:
        self._layers, self._after = layers, after
        self.modes: dict[int, set[bool]] = collections.defaultdict(set)
        self.masked: dict[int, set[str]] = collections.defaultdict(set)

    def on(self) -> contextlib.AbstractContextManager[None]:
        layers = self._layers.items()
        return attributes.replaced((x, "call", self._watched(at, x)) for at, x in layers)

    def _watched(self, at: int, layer: Any) -> Callable[..., Any]:
        call, signature = layer.call, inspect.signature(layer.call)

        @functools.wraps(call)
        def watched(*args: Any, **kwargs: Any) -> Any:
            bound = signature.bind(*args, **kwargs)
            for name, value in bound.arguments.items():
                if any(mask_of(tensor) is not None for tensor in tf.nest.flatten(value)):
                    self.masked[at].add(name)
            if "training" in signature.parameters:
                default = signature.parameters["training"].default
                self.modes[at].add(bool(bound.arguments.get("training", default)))
                if type(layer).__name__ not in _WITHOUT_DRAWS:
                    bound.arguments["training"] = False
            return self._after(at, bound.args, call(*bound.args, **bound.kwargs))

        vars(watched)["__signature__"] = signature
        return tf.autograph.experimental.do_not_convert(watched)


class _Pass(NamedTuple):
    """What a model did on one batch. Weights go by the `id` of the source's."""

    outputs: list[Any]
    penalty: float
    gradients: dict[int, Any]
    updated: dict[int, Any]
    watch: Watch


def checked_adjustments(source: Any, has_values: bool) -> Adjustments:
    """Finds what a copy of `source` needs to agree with it. `source` is left as it was."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Keras 3 has said the same while the model was built.
        return _Trial(source, has_values).adjustments()


class _Trial:
    def __init__(self, source: Any, has_values: bool) -> None:
        self._source, self._copy = source, Copy(source, Adjustments())
        self._layers = self._copy.sources
        is_narrow = any(layer.compute_dtype in ("float16", "bfloat16") for layer in self._layers)
        self._tolerance = _TOLERANCE_IN_16_BITS if is_narrow else _TOLERANCE
        rng = np.random.default_rng(0)
        self._values = {id(old): _varied_weight(new.numpy(), rng) for old, new in self._copy.pairs}
        for layer in self._layers:
            if kind_of(layer) == "Normalization":  # It reads its weights only when they are set.
                fresh = self._copy.of(layer).weights
                for old, new in zip(layer.weights, fresh, strict=True):
                    self._values[id(old)] = (old if has_values else new).numpy()
        self._seen: dict[bool, dict[int, list[Any]]] = {}
        self._suspect: Any = None
        self._expected = self._passes_of_source(rng)

    def adjustments(self) -> Adjustments:
        found = Adjustments(self._fixed_modes(), self._lost_masks())
        try:
            return self._checked(found)
        except RefusalError:
            if self._suspect is None or not (places := self._masked_attention_with_dropout()):
                raise
        self._suspect = None
        return self._checked(dataclasses.replace(found, padding_read=places))

    def _masked_attention_with_dropout(self) -> frozenset[int]:
        return frozenset(
            at
            for at, layer in enumerate(self._layers)
            if kind_of(layer) == "MultiHeadAttention" and layer.dropout
            if "query" in self._expected[False].watch.masked[at]
            and [len(x.shape) for x in self._seen[False][at][0]] == [3]
        )

    def _checked(self, found: Adjustments) -> Adjustments:
        if found != Adjustments():
            self._copy = Copy(self._source, found)
        if not self._copy.has_same_order():
            found = dataclasses.replace(found, keeps_depths=True)
            self._copy = Copy(self._source, found)
            self._require_distinct_order()
        for training in (False, True):
            self._compare(training, found.padding_read)
        return found

    def _passes_of_source(self, rng: np.random.Generator) -> dict[bool, _Pass]:
        reason = "gives values that are not finite"
        for batch in _random_batches(self._source, rng):
            self._batch = batch
            try:
                passes = {mode: self._run_source(mode) for mode in (False, True)}
            except (ValueError, TypeError, RuntimeError, tf.errors.OpError) as error:
                reason = f"fails ({' '.join(str(error).split())[:300]})"
                continue
            outputs = [np.asarray(x, float) for each in passes.values() for x in each.outputs]
            if all(x.size and np.isfinite(x).all() for x in outputs):
                return passes
        with naming(self._source, "model"):
            raise NoCounterpartError(
                f"cannot be checked, since on random inputs it {reason}",
                "Give its inputs fixed shapes, and let it take any values",
            )

    def _inputs(self, model: Any, pack: Any) -> Any:
        return pack(model.input, [tf.constant(x) for x in self._batch])

    def _leaves(self) -> dict[int, Any]:
        return {at: x for at, x in enumerate(self._layers) if not graph.is_model(x)}

    def _run_source(self, training: bool) -> _Pass:
        seen = self._seen[training] = collections.defaultdict(list)

        def note(at: int, _: Any, outputs: Any) -> Any:
            seen[at].append(tf.nest.flatten(outputs))
            return outputs

        source, watch = self._source, Watch(self._leaves(), note)
        tree, scopes = map(keras_3_internals, ("tree", "backend.common.stateless_scope"))
        values = [(x, tf.constant(self._values[id(x)])) for x in source.weights]
        inputs = self._inputs(graph.functional(source), tree.pack_sequence_as)
        with tf.GradientTape() as tape, watch.on():
            with scopes.StatelessScope(values, collect_losses=True) as scope:
                trained = {id(x): scope.get_current_value(x) for x in source.trainable_weights}
                tape.watch(trained)
                outputs = tree.flatten(source(inputs, training=training))
                penalty = _total(source.losses)
            target = _projected(outputs, list(map(mask_of, outputs))) + penalty
        updated = {id(x): scope.get_current_value(x) for x in source.non_trainable_weights}
        return _Pass(outputs, float(penalty), _gradients(tape, target, trained), updated, watch)

    def _run_copy(self, training: bool, after: Any) -> _Pass:
        copy = self._copy
        copy.assign([self._values[id(old)] for old, _ in copy.pairs])
        leaves = {at: copy.of(x) for at, x in self._leaves().items()}
        watch = Watch(leaves, after)
        # Where several layers stand for one, these must not draw either.
        parts = [
            x for each in leaves.values() if isinstance(each, tf.keras.Model) for x in each.layers
        ]
        within = Watch(dict(enumerate(parts)), _unchanged)
        for layer in copy.model._flatten_layers():
            # On images, Keras 2 updates with the variance over n - 1, where Keras 3 divides by n.
            vars(layer)["_bessels_correction_test_only"] = False
        trained = {id(old): new for old, new in copy.pairs}
        trained = {key: trained[key] for key in self._expected[training].gradients}
        inputs = self._inputs(copy.model, tf.nest.pack_sequence_as)
        with tf.GradientTape() as tape, watch.on(), within.on():
            outputs = tf.nest.flatten(copy.model(inputs, training=training))
            penalty = _total(copy.model.losses)
            masks = list(map(mask_of, self._expected[training].outputs))
            target = _projected(outputs, masks) + penalty
        updated = {id(old): new.numpy() for old, new in copy.pairs}
        return _Pass(outputs, float(penalty), _gradients(tape, target, trained), updated, watch)

    def _fixed_modes(self) -> dict[int, bool]:
        testing, training = (self._expected[mode].watch.modes for mode in (False, True))
        return {
            at: min(modes)
            for at, modes in training.items()
            if len(modes | testing[at]) == 1 and self._takes(at, "training")
        }

    def _takes(self, at: int, argument: str) -> bool:
        return argument in inspect.signature(self._copy.of(self._layers[at]).call).parameters

    def _lost_masks(self) -> dict[int, set[str]]:
        """Finds the layers at which Keras 3 drops a mask that Keras 2 would hand on."""
        expected = self._expected[False]
        makers = ("Embedding", "Masking")
        if not any(kind_of(layer) in makers for layer in self._layers):
            return {}
        last = [
            _last_layer(tensor)
            for tensor, output in zip(self._source.outputs, expected.outputs, strict=True)
            if mask_of(output) is None
        ]
        lost = {}
        for at in list(self._run_copy(False, _unchanged).watch.masked):
            layer = self._layers[at]
            parameters = list(inspect.signature(layer.call).parameters)
            carriers = {parameters[0], *(x for x in MASK_CARRIERS if x in parameters)}
            is_last = any(layer is x for x in last)
            if self._takes(at, "mask") or self._takes(at, "attention_mask"):
                lost[at] = carriers - expected.watch.masked[at] | ({OUTPUTS} if is_last else set())
            elif is_last:  # Not after it, where a softmax would lose its logits.
                lost[at] = carriers
        return {at: names for at, names in lost.items() if names}

    def _compare(self, training: bool, padding_read: frozenset[int]) -> None:
        expected, mode = self._expected[training], "in training" if training else "in inference"
        wrapped = [x.layer for x in self._layers if kind_of(x) == "TimeDistributed"]
        stepwise = {id(layer) for each in wrapped for layer in graph.layers_in(each)}
        differing = []

        def aligned(at: int, args: Any, outputs: Any) -> Any:
            source = self._layers[at]
            is_finished_later = layers.separate_activation(source) or kind_of(source) == "Softmax"
            if id(source) in stepwise or is_finished_later:
                return outputs
            if at in padding_read and not args[1].shape[1]:  # The call that gives its bias.
                return outputs
            ours, mask = tf.nest.flatten(outputs), mask_of(tf.nest.flatten(args)[0])
            calls = self._seen[training][at]  # A shared layer has several.
            for theirs in calls:
                if all(map(self._is_close, ours, theirs)):
                    return tf.nest.pack_sequence_as(outputs, list(map(_with_value, ours, theirs)))
            if not any(all(map(self._is_close, ours, x, [mask] * len(x))) for x in calls):
                differing.append(source)  # Keras would rewrite an error that is raised here.
            elif not differing and at not in padding_read:
                self._suspect = self._suspect or source
            return outputs

        found = self._run_copy(training, aligned)
        for layer in differing:
            self._refuse(layer, f"gives other outputs in Keras 2 {mode}")
        for at, modes in found.watch.modes.items():
            if expected.watch.modes.get(at, modes) != modes:
                self._refuse(self._layers[at], "is called both with and without a fixed `training`")
        for tensor, ours, theirs in zip(
            self._source.outputs, found.outputs, expected.outputs, strict=True
        ):
            if not np.array_equal(mask_of(ours), mask_of(theirs)):
                self._refuse(_last_layer(tensor), "hands on another mask in Keras 2")
            if not self._is_close(ours, theirs, mask_of(theirs)):
                self._refuse(_last_layer(tensor), f"gives other outputs in Keras 2 {mode}")
        if not self._is_close(found.penalty, expected.penalty):
            self._refuse(self._source, "gets another loss from its regularizers in Keras 2")
        self._compare_weights(found, expected, mode)

    def _compare_weights(self, found: _Pass, expected: _Pass, mode: str) -> None:
        # A gradient that is zero but for rounding, such as a bias's before BatchNorm, has no scale.
        floor = 0.01 * max(map(_largest, expected.gradients.values()), default=0)
        for layer in reversed(self._leaves().values()):
            keys = list(map(id, layer.weights))
            trained = [key for key in keys if key in expected.gradients]
            scale = max([floor, *(_largest(expected.gradients[key]) for key in trained)])
            for key in trained:
                if not self._is_close(found.gradients[key], expected.gradients[key], None, scale):
                    self._refuse(layer, f"gets other gradients in Keras 2 {mode}")
            for key in expected.updated.keys() & keys:
                ours, theirs = (x.updated[key] - self._values[key] for x in (found, expected))
                if not self._is_close(ours, theirs, None, 1e-3 * _largest(self._values[key])):
                    self._refuse(layer, f"updates its statistics otherwise in Keras 2 {mode}")

    def _is_close(self, ours: Any, theirs: Any, mask: Any = None, scale: float = 1e-6) -> bool:
        ours, theirs = np.asarray(ours, np.float64), np.asarray(theirs, np.float64)
        if ours.shape != theirs.shape:
            return False
        if mask is not None and ours.shape[: len(mask.shape)] == tuple(mask.shape):
            ours, theirs = (x[np.asarray(mask, bool)] for x in (ours, theirs))
        limit = self._tolerance * max(_largest(theirs), scale)
        return bool(np.isclose(ours, theirs, rtol=0, atol=limit, equal_nan=True).all())

    def _refuse(self, layer: Any, reason: str) -> NoReturn:
        fix = "Give it other arguments"
        if self._suspect is not None and self._suspect is not layer:
            layer, reason = (
                self._suspect,
                "gives other values at masked steps, which are used later",
            )
            fix = "Do without the mask"
            if kind_of(layer) == "MultiHeadAttention" and layer.dropout:
                fix = "Set its dropout to 0, and put a Dropout layer after it"
        elif any(self._expected[False].watch.masked.values()):
            fix = "If masks are the cause, do without them"
        with naming(layer, "model" if graph.is_model(layer) else "layer"):
            raise NoCounterpartError(reason, fix)

    def _require_distinct_order(self) -> None:
        """Refuses weights in another order, if their shapes would not give that away."""
        theirs, ours = self._source.weights, [old for old, _ in self._copy.pairs]
        if [x.shape for x in ours] == [x.shape for x in theirs] and not self._copy.has_same_order():
            moved = next(x for x, y in zip(theirs, ours, strict=True) if x is not y)
            owners = [x for x in self._layers if any(weight is moved for weight in x.weights)]
            self._refuse(owners[-1], "has its weights in another order in Keras 2")


def _unchanged(at: int, args: Any, outputs: Any) -> Any:
    return outputs


def _last_layer(tensor: Any) -> Any:
    """The layer or op that makes a symbolic tensor, within any inner model."""
    operation, _, place = tensor._keras_history
    return _last_layer(operation.outputs[place]) if graph.is_model(operation) else operation


def _with_value(ours: tf.Tensor, theirs: tf.Tensor) -> tf.Tensor:
    if not ours.dtype.is_floating:
        return ours
    value = tf.stop_gradient(tf.cast(theirs, ours.dtype))
    result = tf.grad_pass_through(lambda _: value)(ours)
    if mask_of(ours) is not None:
        result._keras_mask = mask_of(ours)
    return result


def _largest(values: Any) -> float:
    values = np.abs(np.asarray(values, np.float64))
    return float(values[np.isfinite(values)].max(initial=0))


def _total(losses: list[Any]) -> tf.Tensor:
    return sum((tf.reduce_sum(tf.cast(x, tf.float32)) for x in losses), tf.constant(0.0))


def _projected(outputs: list[Any], masks: list[Any]) -> tf.Tensor:
    """A number that depends on every unmasked output. A plain sum would be 1 for any softmax."""
    rng, terms = np.random.default_rng(1), []
    for output, mask in zip(outputs, masks, strict=True):
        factors = rng.normal(size=output.shape).astype(np.float32)
        if mask is not None and factors.shape[: len(mask.shape)] == tuple(mask.shape):
            factors[~np.asarray(mask, bool)] = 0
        terms.append(tf.cast(output, tf.float32) * factors)
    return _total(terms)


def _gradients(tape: tf.GradientTape, target: tf.Tensor, weights: dict[int, Any]) -> Any:
    found = tape.gradient(target, weights, unconnected_gradients="zero") if weights else {}
    return {key: tf.convert_to_tensor(gradient) for key, gradient in found.items()}


def _random_batches(model: Any, rng: np.random.Generator) -> Iterator[list[np.ndarray]]:
    """Batches to try in turn, until the model gives finite outputs for one."""
    layers, tensors = graph.layers_in(model), graph.functional(model).inputs
    tables = [layer.input_dim for layer in layers if kind_of(layer) == "Embedding"]
    paddings = [layer.mask_value for layer in layers if kind_of(layer) == "Masking"]
    is_open = any(None in tensor.shape[1:] for tensor in tensors)
    batch = next((x.shape[0] for x in tensors if x.shape[0]), _BATCH)

    def drawn(tensor: Any, size: int, is_positive: bool) -> np.ndarray:
        shape = [batch, *(length or size for length in tensor.shape[1:])]
        dtype = tf.as_dtype(tensor.dtype)
        values: Any
        # Ids often come as floats, so with an Embedding any input may hold them.
        if tables or not dtype.is_floating:
            count = min([_MOST_IDS, *tables])
            values = rng.integers(min(1, count - 1) * (count > 2), count, shape)
        else:
            values = rng.uniform(0.1, 0.9, shape) if is_positive else rng.normal(size=shape)
        if len(shape) > 1 and not is_positive and (tables or paddings or not dtype.is_floating):
            is_masked = paddings and dtype.is_floating and len(shape) > 2
            values[0, (shape[1] + 1) // 2 :] = paddings[0] if is_masked else 0
        return values.astype(dtype.as_numpy_dtype)

    for size in _OPEN_SIZES if is_open else _OPEN_SIZES[:1]:
        for is_positive in (False, True):
            yield [drawn(tensor, size, is_positive) for tensor in tensors]


def _varied_weight(value: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """An initial weight. Those that start as all zeros or ones would hide mistakes."""
    if value.dtype.kind != "f" or not value.size or value.min() != value.max():
        return value
    return np.asarray(value + rng.uniform(0.02, 0.2, value.shape), value.dtype)
