"""A `tff.learning` model that computes what Keras's `fit` and `evaluate` do."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_fl import keras_3
from tff_fl._internal import private_api
from tff_fl._internal.tensors import Specs
from tff_fl.client.class_weights import ClassWeighting
from tff_fl.client.measures import Measures, MetricFn
from tff_fl.client.objective import Batch, Objective
from tff_fl.client.precision import products_in, require_precision

Loss: TypeAlias = tf.keras.losses.Loss
Metrics = Sequence[tf.keras.metrics.Metric | MetricFn]


def from_keras_model(
    keras_model: tf.keras.Model,
    loss: Loss | Sequence[Loss] | Mapping[str, Loss],
    input_spec: Specs | tff.Type,
    loss_weights: Sequence[float] | Mapping[str, float] | None = None,
    metrics: Metrics | Mapping[str, Metrics] | None = None,
    class_weights: Mapping[int, float] | None = None,
    precision: str = "float32",
) -> tff.learning.models.VariableModel:
    """Wraps a Keras model for a `model_fn`, reading the arguments as `Model.compile` does.

        def model_fn():
            return tff_fl.from_keras_model(build(), MeanSquaredError(), dataset.element_spec)

    It takes the place of `tff.learning.models.from_keras_model`, in TFF's own builders too, and
    also accepts sample weights, dicts by output name, and the models, losses and metrics of
    Keras 3, which it converts to `tf.keras`.

    Args:
      keras_model: A new model that is not compiled.
      loss: One `Loss` for every output, a list with one for each, or a dict by output name.
      input_spec: That of a batch: `(x, y)`, `(x, y, sample_weight)`, or a mapping with those keys.
        Labels and weights are one tensor for all outputs, a tuple, or a dict by output name.
      loss_weights: A factor for each output's loss, as a list or a dict.
      metrics: A list of `Metric`s, or of functions that make one, for every output; or such a
        list for each output, in a list or a dict. They heed masks, and not sample weights.
      class_weights: A factor on the training loss by the class's number, as `fit`'s `class_weight`
        is. Evaluation is not weighted. `tff_fl.class_weights` gives balanced ones.
      precision: With "bfloat16", dense, convolutional and attention layers train as under Keras's
        `mixed_bfloat16`. The weights, evaluation and saved models stay in float32.
    """
    if not keras_3.is_model(keras_model):
        raise TypeError(f"keras_model is a {type(keras_model).__name__}; pass a Keras model.")
    if getattr(keras_model, "optimizer", None) is not None:
        raise ValueError(
            "keras_model is compiled. Remove compile(), and pass its loss and metrics here."
        )
    input_spec = _checked_spec(input_spec)
    keras_model = keras_3.converted(keras_model, Batch.of(input_spec).x)
    names, keys = _outputs_of(keras_model, input_spec)
    losses = list(map(keras_3.converted_loss, _for_each_output(loss, keys, "loss")))
    if wrong := [each for each in losses if not isinstance(each, tf.keras.losses.Loss)]:
        raise TypeError(
            f"loss holds {wrong[0]!r}; pass objects such as tf.keras.losses.MeanSquaredError()."
        )
    if isinstance(loss_weights, Mapping):
        loss_weights = dict.fromkeys(keys, 1.0) | dict(loss_weights)
    weights = _for_each_output(1.0 if loss_weights is None else loss_weights, keys, "loss_weights")
    if isinstance(metrics, Mapping):
        metrics = dict.fromkeys(keys, ()) | dict(metrics)
    if isinstance(metrics, Mapping) or any(map(tf.nest.is_nested, metrics or ())):
        lists = _for_each_output(metrics, keys, "metrics")
        metric_fns: Any = dict(zip(names, map(_metric_fns, lists), strict=True))
    else:
        metric_fns = _metric_fns(metrics or ())
    factors = list(map(float, weights))
    parts = private_api.KerasParts(keras_model, losses, factors, metric_fns, precision=precision)
    labels = Batch.of(input_spec).y
    weighting = None if class_weights is None else ClassWeighting(class_weights, labels, len(names))
    return KerasModel(parts, input_spec, names, weighting)


class KerasModel(tff.learning.models.VariableModel):
    def __init__(
        self,
        parts: private_api.KerasParts,
        input_spec: Any,
        output_names: Sequence[str] = (),
        class_weighting: ClassWeighting | None = None,
    ) -> None:
        require_precision(parts.model, parts.precision)
        self.parts, self._input_spec = parts, input_spec
        names = output_names or _outputs_of(parts.model, input_spec)[0]
        self.objective = Objective(parts, names, class_weighting)
        self._measures = Measures(parts, self.objective)
        self._has_run = False
        self._listed: tuple[list[tf.Variable], list[tf.Variable]] | None = None

    @property
    def input_spec(self) -> Any:
        return self._input_spec

    @property
    def trainable_variables(self) -> list[tf.Variable]:
        return self._listed[0] if self._listed else self.parts.model.trainable_variables

    @property
    def non_trainable_variables(self) -> list[tf.Variable]:
        return self._listed[1] if self._listed else self.parts.model.non_trainable_variables

    def list_weights_as(self, whole: tf.keras.Model) -> None:
        """Gives its variables the order of a model that it is part of, with empty ones between."""
        own = set(map(id, self.parts.model.weights))

        def listed(weights: list[tf.Variable]) -> list[tf.Variable]:
            return [
                w if id(w) in own else tf.Variable(tf.zeros([0] * w.shape.rank, w.dtype))
                for w in weights
            ]

        self._listed = listed(whole.trainable_variables), listed(whole.non_trainable_variables)

    @property
    def local_variables(self) -> list[tf.Variable]:
        return tf.nest.flatten(self._complete_measures().variables())

    def predict_on_batch(self, x: Any, training: bool = True) -> Any:
        # No `tf.function` here: its results would lose their masks and a softmax's logits.
        private_api.forget_earlier_losses(self.parts.model)
        with products_in(self.parts.precision if training else "float32", self.parts.model):
            return self.parts.model(x, training=training)

    def forward_pass(
        self, batch_input: Any, training: bool = True
    ) -> tff.learning.models.BatchOutput:
        batch = Batch.of(tf.nest.map_structure(_as_tensor, batch_input))
        batch = self.objective.for_training(batch) if training else batch
        outputs = self.predict_on_batch(batch.x, training)
        return tff.learning.models.BatchOutput(self.measure(batch, outputs), outputs, batch.size)

    def measure(self, batch: Batch, outputs: Any, factors: Sequence[Any] | None = None) -> Any:
        """The loss of the model's latest call, which also goes into the metrics."""
        losses = self.objective.values(batch, outputs, factors)
        total = self.objective.total(losses, self.parts.model.losses)
        self._measures.update(batch, outputs, losses, total)
        self._has_run = True
        return total

    def report_local_unfinalized_metrics(self) -> collections.OrderedDict[str, list[tf.Tensor]]:
        variables = self._complete_measures().variables()
        return tf.nest.map_structure(lambda variable: variable.read_value(), variables)

    def metric_finalizers(self) -> collections.OrderedDict[str, Callable[[list[tf.Tensor]], Any]]:
        return self._complete_measures().finalizers()

    def keras_metrics(self) -> dict[str, tf.keras.metrics.Metric]:
        return self._complete_measures().metrics()

    def without_metrics_of(self, outputs: Collection[int]) -> KerasModel:
        """The same model, which reports only the loss of the outputs with these numbers."""
        given, names = self.parts.metric_fns, self.objective.names
        metric_fns = {
            name: given.get(name, []) if isinstance(given, Mapping) else given
            for at, name in enumerate(names)
            # In TFF's wrapper, a user's metric reads all outputs.
            if at not in outputs and not (outputs and self.parts.from_tff)
        }
        parts = self.parts._replace(metric_fns=metric_fns)
        return KerasModel(parts, self._input_spec, names, self.objective.class_weighting)

    def reset_metrics(self) -> None:
        for variable in self.local_variables:
            variable.assign(tf.zeros_like(variable))

    def _complete_measures(self) -> Measures:
        """Some metrics make their variables at the first batch, for which a trace serves."""
        if not self._has_run:
            with tf.init_scope():
                run = tf.function(lambda batch: self.forward_pass(batch).loss)
                run.get_concrete_function(self._input_spec)
        return self._measures


def _as_tensor(value: Any) -> Any:
    return tf.convert_to_tensor(value) if isinstance(value, np.ndarray) else value


def _outputs_of(model: tf.keras.Model, input_spec: Any) -> tuple[list[str], list[str]]:
    """The outputs' names in metrics, and their keys in a dict of losses."""
    if getattr(model, "outputs", None):
        outputs, names = model.output, model.output_names
    else:
        run = tf.function(lambda x: model(x, training=False))
        outputs = run.get_concrete_function(Batch.of(input_spec).x).structured_outputs
        names = private_api.invented_output_names(outputs)
    return list(names), sorted(outputs) if isinstance(outputs, Mapping) else list(names)


def _checked_spec(spec: Any) -> Any:
    if isinstance(spec, tff.Type):
        spec = tff.types.structure_from_tensor_type_tree(
            lambda tensor: tf.TensorSpec(tensor.shape, tensor.dtype), spec
        )
    if isinstance(spec, Mapping):
        fits = {"x", "y"} <= spec.keys() <= set(Batch._fields)
    else:
        fits = isinstance(spec, tuple | list) and len(spec) in (2, 3)
    if not fits or not all(isinstance(leaf, tf.TypeSpec) for leaf in tf.nest.flatten(spec)):
        raise ValueError(
            f"input_spec is {spec}. Pass the element_spec of a dataset of (x, y) or (x, y, "
            "sample_weight) batches, or of mappings with those keys."
        )
    return spec


def _for_each_output(given: Any, keys: Sequence[str], name: str) -> list[Any]:
    if isinstance(given, Mapping):
        if given.keys() == set(keys):
            return [given[key] for key in keys]
    elif not isinstance(given, list | tuple):
        return [given] * len(keys)
    elif len(given) == len(keys):
        return list(given)
    found = f"the keys {list(given)}" if isinstance(given, Mapping) else f"{len(given)} entries"
    raise ValueError(f"{name} has {found}; give one for each of the outputs {list(keys)}.")


def _metric_fns(metrics: Any) -> list[tuple[str, MetricFn]]:
    named: dict[str, MetricFn] = {}
    for given in tf.nest.flatten(metrics):
        make = keras_3.converted_metric_or_maker(given)
        try:
            name = private_api.new_metric(make).name
        except TypeError as error:
            raise TypeError(
                f"metrics holds {given!r}; pass objects such as tf.keras.metrics.AUC(), or "
                f"functions that take nothing and make one. ({error})"
            ) from error
        if name in named:
            raise ValueError(f"Two metrics are called {name!r}. Give each its own name=.")
        named[name] = functools.partial(private_api.new_metric, make)
    return list(named.items())
