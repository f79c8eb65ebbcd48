"""Makes each task's `model_fn`: a Keras model, with the loss and metrics that suit its outputs."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from .measures import Measures, ModelFn, Outputs
from .models import Factory

if TYPE_CHECKING:
    from tff_fl.data import FederatedData, InteractionData, SeriesData


def predictor_fn(build: Factory, data: "FederatedData", measures: Measures) -> ModelFn:
    """Makes the `model_fn` for classes, quantities, several labels or the next word."""
    if data.schema.task == "tokens":
        _require_output_for_each_class(build(), data)
        return next_word_fn(build, data, measures, _has_logits(build(), data, binary=False))
    return (_classifier_fn if data.num_classes else _targets_fn)(build, data, measures)


def next_word_fn(
    build: Factory, data: "FederatedData", measures: Measures, logits: bool = True
) -> ModelFn:
    import tensorflow as tf

    def is_right(labels: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        # Class 0 stands for every other word: it is no guess, and such a word counts as missed.
        guesses = tf.argmax(outputs[:, 1:], -1, tf.int32) + 1
        return tf.equal(guesses, tf.cast(tf.reshape(labels, [-1]), tf.int32))

    return measures.model_fn(
        build,
        data.train.element_spec,
        Outputs(by_class=True, logits=logits),
        lambda: tf.keras.losses.SparseCategoricalCrossentropy(from_logits=logits),
        [lambda: tf.keras.metrics.MeanMetricWrapper(is_right, name="accuracy")],
    )


def recommender_fn(build: Factory, data: "InteractionData", measures: Measures) -> ModelFn:
    """Makes the `model_fn` for users' items, whose Keras model gives a logit for each."""
    import tensorflow as tf

    model = build()
    _require_output(model, data, (data.num_classes,), "the data's items need")
    scores = np.asarray(model(data.train.arrays(data.train.ids[0])[0][:1], training=False))
    if ((scores > 0) & (scores <= 1)).all():
        raise ValueError("The model's scores are probabilities. End it in no activation.")
    return measures.model_fn(
        build,
        data.train.element_spec,
        Outputs(by_class=True, logits=True),
        lambda: tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    )


def label_shape(data: "FederatedData") -> tuple[int, ...]:
    return tuple(data.train.element_spec[1].shape[1:])


def forecaster_fn(build: Factory, data: "SeriesData", measures: Measures) -> ModelFn:
    import tensorflow as tf

    fix = "Build it from the factory's output_shape argument, or change --target."
    _require_output(build(), data, label_shape(data), "the targets have shape", fix)
    loss = tf.keras.losses.MeanSquaredError
    return measures.model_fn(build, data.train.element_spec, Outputs(), loss)


def _require_output_for_each_class(model: Any, data: "FederatedData") -> None:
    _require_output(model, data, (data.num_classes,), f"the data's {data.num_classes} classes need")


def _require_output(
    model: Any,
    data: "FederatedData",
    wanted: tuple[int | None, ...],
    need: str,
    fix: str = "Give its last layer the factory's num_classes units.",
) -> None:
    if (shape := _output_shape_of(model, data.input_shape)) != wanted:
        raise ValueError(f"The model's output has shape {shape}, and {need} {wanted}. {fix}")


def _has_logits(model: Any, data: "FederatedData", binary: bool) -> bool:
    ending = ending_of(model, data.input_shape)
    if not binary and ending == "sigmoid":
        raise ValueError(
            "The model ends in a sigmoid, which suits no choice among classes. End it in a "
            "softmax, or in no activation."
        )
    return ending == "logits"


def _classifier_fn(build: Factory, data: "FederatedData", measures: Measures) -> ModelFn:
    model, classes = build(), data.num_classes
    binary = classes == 2 and _output_shape_of(model, data.input_shape) == (1,)
    if not binary:
        _require_output_for_each_class(model, data)
    logits = _has_logits(model, data, binary)
    loss, accuracy = _loss_and_accuracy(binary, logits)
    if data.class_names and classes == 2:
        measures.say_positive_class(data.class_names)
    meaning = Outputs(by_class=not binary, logits=logits, class_names=data.class_names)
    weights = measures.class_weights(data)
    return measures.model_fn(build, data.train.element_spec, meaning, loss, [accuracy], weights)


def _targets_fn(build: Factory, data: "FederatedData", measures: Measures) -> ModelFn:
    import tensorflow as tf

    model, spec, wanted = build(), data.train.element_spec, label_shape(data)
    _require_output(model, data, wanted, "the labels have shape")
    if data.settings["task"] == "regression":
        if data.target_scaling is not None and not is_unbounded(model, data.input_shape):
            raise ValueError(
                "The model's last activation cannot reach standardised targets, which lie on both "
                "sides of 0. End it in no activation, or pass --noscale_targets."
            )
        errors = [functools.partial(_absolute_error, data, at) for at in range(wanted[-1])]
        # Only targets that keep their values can be labels of 0 and 1.
        meaning = Outputs(class_names=None if data.target_scaling else data.target_names)
        return measures.model_fn(build, spec, meaning, tf.keras.losses.MeanSquaredError, errors)

    if (ending := ending_of(model, data.input_shape)) == "softmax":
        raise ValueError(
            "The model ends in a softmax, which allows only one label at a time. End it in a "
            "sigmoid, or in no activation."
        )
    logits = ending == "logits"
    loss, metric = _loss_and_accuracy(binary=True, logits=logits)
    if data.schema.tag_separator:  # Nearly all tags are absent, so accuracy would say nothing.
        best = 5 if wanted[-1] > 5 else 1
        metric = functools.partial(tf.keras.metrics.Recall, top_k=best, name=f"recall_at_{best}")
    meaning = Outputs(logits=logits, class_names=data.target_names or ())
    return measures.model_fn(build, spec, meaning, loss, [metric])


def _loss_and_accuracy(binary: bool, logits: bool) -> tuple[Callable[[], Any], Callable[[], Any]]:
    """Returns what makes the cross-entropy and the accuracy, of yes-or-no outputs or of classes."""
    import tensorflow as tf

    losses, metrics = tf.keras.losses, tf.keras.metrics
    if binary:
        return (
            lambda: losses.BinaryCrossentropy(from_logits=logits),
            lambda: metrics.BinaryAccuracy("accuracy", threshold=0 if logits else 0.5),
        )
    return (
        lambda: losses.SparseCategoricalCrossentropy(from_logits=logits),
        lambda: metrics.SparseCategoricalAccuracy("accuracy"),
    )


def _absolute_error(data: "FederatedData", at: int) -> Any:
    """Makes the metric of one target's mean absolute error, in its own units."""
    import tensorflow as tf

    unit = 1.0 if data.target_scaling is None else float(data.target_scaling.std[at])
    name = "mae" if data.train.element_spec[1].shape[-1] == 1 else f"mae_{at}"
    return tf.keras.metrics.MeanMetricWrapper(
        lambda labels, outputs: unit * tf.abs(labels - outputs)[..., at], name=name
    )


def ending_of(model: Any, input_shape: tuple[int, ...]) -> Literal["logits", "softmax", "sigmoid"]:
    """Tells from a model's outputs what its last layer does."""
    outputs = _outputs_under_stress(model, input_shape)
    is_zeroed = not outputs.any()  # As a linear model may be at the start.
    if is_zeroed or ((outputs < 0) | (outputs > 1)).any():
        return "logits"
    return "softmax" if np.allclose(outputs.sum(-1), 1, atol=1e-2) else "sigmoid"


def is_unbounded(model: Any, input_shape: tuple[int, ...]) -> bool:
    """Whether its outputs get well below -1 and above 1, as those of a ReLU or a tanh do not."""
    outputs = _outputs_under_stress(model, input_shape, mirrored=True)
    return bool((outputs < -1.5).any() and (outputs > 1.5).any())


def _outputs_under_stress(
    model: Any, input_shape: tuple[int, ...], mirrored: bool = False
) -> np.ndarray:
    """Outputs for wild inputs and biases, which only a softmax or a sigmoid keeps within 0 and 1.

    There are too many ways to write those to read them from the last layer.
    """
    import tensorflow as tf

    from tff_fl._internal import private_api

    layers = tf.keras.layers
    of_ids = layers.Embedding, layers.IntegerLookup, layers.CategoryEncoding
    readers = [layer for layer in private_api.all_layers(model) if isinstance(layer, of_ids)]
    # Any other id may be too high. With padding alone, a mean over the tokens would be 0 / 0.
    id = any(getattr(layer, "mask_zero", False) for layer in readers)
    random, weights, outputs = np.random.default_rng(0), model.get_weights(), []
    for scale in 1, 1, 3, 3, 10, 10:
        for weight in model.trainable_weights:
            if weight.shape.rank < 2:
                weight.assign(scale * random.normal(size=weight.shape).astype(weight.dtype.name))
        inputs = scale**2 * random.normal(size=(4, *input_shape)).astype(np.float32)
        inputs = np.full_like(inputs, id) if readers else inputs
        outputs.append(np.asarray(model(inputs, training=False)))
        if mirrored:  # Chance alone must not keep all of one output on one side.
            for weight in model.trainable_weights[-2:]:
                weight.assign(-weight)
            outputs.append(np.asarray(model(inputs, training=False)))
    model.set_weights(weights)
    stacked = np.concatenate(outputs)
    if not (is_finite := np.isfinite(stacked).all(-1)).any():
        raise ValueError(
            "The model gives no finite output for trial inputs, so it is unknown whether it ends "
            "in logits or in probabilities. Make it safe for any input, or train it from Python."
        )
    return stacked[is_finite]


def _output_shape_of(model: Any, input_shape: tuple[int, ...]) -> tuple[int | None, ...]:
    """Returns the shape of a model's output for one example, and refuses a misfit input."""
    import tensorflow as tf

    takes = [tuple(tensor.shape[1:]) for tensor in getattr(model, "inputs", None) or ()]
    misfit = ValueError(
        f"The model takes inputs of shape {', '.join(map(str, takes)) or 'unknown'}, and the "
        f"data's have shape {input_shape}. Build it from the factory's input_shape argument."
    )
    if takes and (len(takes) > 1 or not tf.TensorShape(takes[0]).is_compatible_with(input_shape)):
        raise misfit
    try:
        output = model(np.zeros((1, *input_shape), np.float32))
    except (ValueError, tf.errors.InvalidArgumentError) as error:
        raise misfit from error
    if not tf.is_tensor(output):
        raise ValueError(
            "The model has several outputs, and the data one label. Return one tensor."
        )
    return tuple(output.shape[1:])
