"""Measures the mean and variance of what a model's BatchNorm layers receive."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import tensorflow as tf

from tff_fl._internal import private_api
from tff_fl.client.finite import zeros_unless
from tff_fl.client.model import ClientModel, fold
from tff_fl.client.objective import Batch
from tff_fl.client.spec import ModelFn, ModelSpec, ModelWeights
from tff_fl.slicing.patches import replace_call
from tff_fl.slicing.recipes import batch_norm_axes

Norm: TypeAlias = tf.keras.layers.BatchNormalization
NORMS = Norm, tf.keras.layers.experimental.SyncBatchNormalization


class Moments(NamedTuple):
    """Per channel, in float64. Unlike sums of squares, these survive a large common offset."""

    count: Any
    mean: Any
    variance: Any


class Place(NamedTuple):
    """Where a BatchNorm layer's statistics lie among the non-trainable weights."""

    mean: int
    variance: int


def pooled(first: Moments, second: Moments) -> Moments:
    """The moments of both samples together (Chan et al. 1979). Either may be empty."""
    count = first.count + second.count
    share = tf.math.divide_no_nan(second.count, count)
    shift = second.mean - first.mean
    within = (1 - share) * first.variance + share * second.variance
    return Moments(count, first.mean + share * shift, within + share * (1 - share) * shift**2)


def learning_norms(spec: ModelSpec) -> list[Place]:
    """The layers whose statistics training moves: not frozen, nor called with `training=False`.

    Only a trace shows the latter, and it spoils `spec`'s model for any other use.
    """
    found = _norms(spec.keras_model, spec.keras_model.non_trainable_variables)
    norms = {place: layer for place, layer in found.items() if layer.trainable}
    learning = set()

    def spy_on(place: Place) -> Callable[..., tf.Tensor]:
        def call(inputs: tf.Tensor, training: Any = None, **_: Any) -> tf.Tensor:
            if training is not False:
                learning.add(place)
            return inputs

        return call

    for place, layer in norms.items():
        replace_call(layer, spy_on(place))
    forward = tf.function(lambda inputs: spec.keras_model(inputs, training=True))
    forward.get_concrete_function(Batch.of(spec.input_spec).x)
    return sorted(learning)


class MeasuredModel:
    """A model that records its BatchNorm layers' inputs. Call `measure` in a `local_computation`.

    Attributes:
      places: Those of the given ones whose layers the model has.
    """

    def __init__(self, model_fn: ModelFn, places: Sequence[Place]) -> None:
        self._model = ClientModel(model_fn)
        norms = _norms(self._model.keras_model, self._model.variables.non_trainable)
        self.places = [place for place in places if place in norms]
        self._moments = [_record_inputs(norms[place]) for place in self.places]

    def measure(self, weights: ModelWeights, client: Any) -> list[Moments]:
        """One entry per place. All are empty if anything was not finite."""
        self._model.load(weights, 0, tf.constant(0), client.id)

        def one_batch(finite: tf.Tensor, batch: Any) -> tf.Tensor:
            inputs = Batch.of(batch).x
            self._model(inputs, training=False)
            return finite & _all_finite(inputs)  # An activation may swallow a NaN.

        finite = fold(client.data, one_batch, tf.constant(True))
        moments = tf.nest.map_structure(lambda variable: variable.read_value(), self._moments)
        return zeros_unless(finite & _all_finite(moments), moments)


def _norms(model: tf.keras.Model, non_trainable: Sequence[tf.Variable]) -> dict[Place, Norm]:
    position = {id(variable): at for at, variable in enumerate(non_trainable)}
    return {
        Place(position[id(layer.moving_mean)], position[id(layer.moving_variance)]): layer
        for layer in private_api.all_layers(model)
        if isinstance(layer, NORMS) and layer.built
    }


def _record_inputs(layer: Norm) -> Moments:
    """Has `layer` normalise as in training, and pool its inputs' moments into new variables."""
    shape, plain_call = layer.moving_mean.shape, layer.call
    totals = Moments(
        *(tf.Variable(tf.zeros(size, tf.float64), trainable=False) for size in ((), shape, shape))
    )

    def call(inputs: tf.Tensor, training: Any = None, **others: Any) -> tf.Tensor:
        mask = None if layer.fused else others.get("mask")  # As Keras does.
        count, mean, variance = _moments_of(inputs, batch_norm_axes(layer), mask)
        batch = Moments(count, tf.reshape(mean, shape), tf.reshape(variance, shape))
        so_far = Moments(*(total.read_value() for total in totals))
        for total, value in zip(totals, pooled(so_far, batch), strict=True):
            total.assign(value, read_value=False)
        return plain_call(inputs, training=True, **others)

    replace_call(layer, call)
    return totals


def _moments_of(inputs: tf.Tensor, channels: Sequence[int], mask: tf.Tensor | None) -> Moments:
    others = [axis for axis in range(inputs.shape.rank) if axis not in channels]
    width = tf.reduce_prod(tf.gather(tf.shape(inputs), channels))
    rows = tf.reshape(tf.transpose(inputs, [*others, *sorted(channels)]), [-1, width])
    if mask is not None:
        rows = tf.boolean_mask(rows, tf.reshape(mask, [-1]))
    rows = tf.cast(rows, tf.float64)
    count = tf.cast(tf.shape(rows)[0], tf.float64)
    mean = tf.math.divide_no_nan(tf.reduce_sum(rows, 0), count)
    squares = tf.reduce_sum(tf.math.squared_difference(rows, mean), 0)
    return Moments(count, mean, tf.math.divide_no_nan(squares, count))


def _all_finite(values: Any) -> tf.Tensor:
    reals = [value for value in tf.nest.flatten(values) if value.dtype.is_floating]
    return tf.reduce_all([True, *(tf.reduce_all(tf.math.is_finite(value)) for value in reals)])
