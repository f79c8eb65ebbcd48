"""A client's gradient over all its data, for FedSGD and SCAFFOLD."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tff_fl import autograph
from tff_fl.local.client_model import ClientModel, fold
from tff_fl.local.model_spec import Delta, ModelSpec, ModelWeights
from tff_fl.local.objective import Batch
from tff_fl.local.update import Update, checked_update


def descent_direction(
    spec: ModelSpec,
    model: ClientModel,
    weights: ModelWeights,
    round_number: tf.Tensor,
    client: Any,
    client_weighting: str,
) -> tuple[Update, Any]:
    """Minus the gradient of the loss on all the data at once, and the metrics' sums."""
    model.load(weights, spec.seed, round_number, client.id)
    zeros = [tf.zeros(weight.shape, weight.dtype) for weight in model.variables.trainable]
    # Weighing each batch by its size keeps a short last batch from counting as a full one.
    sums, work = model.train(client.data, add_gradients, zeros, _factors(model, client.data))
    statistics = tf.nest.map_structure(
        tf.subtract, *(spec.changeable(each).statistics for each in (model.weights(), weights))
    )
    delta = Delta(divided(sums, -work.examples), statistics)
    return checked_update(delta, model.metrics(), work, client_weighting)


def _factors(model: ClientModel, dataset: tf.data.Dataset) -> list[tf.Tensor | None]:
    """What makes each loss that of all the data as one batch, if it is no mean over examples."""
    objective = model.model.objective
    needed: list[bool] = []

    def divisors(element: Any) -> tf.Tensor:
        batch = Batch.of(element)
        found = objective.divisors(batch, model(batch.x, training=False))
        needed[:] = [divisor is not None for divisor in found]
        size = tf.cast(batch.size, tf.float64)
        return tf.stack([size, *(size if divisor is None else divisor for divisor in found)])

    counted = autograph.traced(divisors, dataset.element_spec)
    if not any(needed):
        return [None] * len(needed)
    nothing = tf.zeros([1 + len(needed)], tf.float64)
    examples, *totals = tf.unstack(fold(dataset, lambda sums, b: sums + counted(b), nothing))
    return [
        examples / tf.where(total > 0, total, 1) if is_needed else None
        for total, is_needed in zip(totals, needed, strict=True)
    ]


def add_gradients(
    totals: Sequence[tf.Tensor], gradients: Sequence[Any], factor: tf.Tensor | None = None
) -> list[tf.Tensor]:
    """`totals + factor * gradients`, where an embedding's gradient holds only some rows."""

    def scaled(values: tf.Tensor) -> tf.Tensor:
        return values if factor is None else values * tf.cast(factor, values.dtype)

    def add(total: tf.Tensor, gradient: Any) -> tf.Tensor:
        if isinstance(gradient, tf.IndexedSlices):
            rows = gradient.indices[:, tf.newaxis]
            return tf.tensor_scatter_nd_add(total, rows, scaled(gradient.values))
        return tf.ensure_shape(total + scaled(gradient), total.shape)

    return [add(*pair) for pair in zip(totals, gradients, strict=True)]


def divided(values: Sequence[tf.Tensor], count: tf.Tensor | int) -> list[tf.Tensor]:
    return [value / tf.cast(count, value.dtype) for value in values]
