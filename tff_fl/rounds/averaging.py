"""Averages clients' updates, each of which may cover only a part of the model."""

import collections
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_fl import private_api
from tff_fl.rounds.tracing import (
    at_clients,
    plain_computation,
    specs_of,
    type_of,
    zeros,
)
from tff_fl.local.model_spec import Delta, ModelSpec
from tff_fl.local.update import Update


class MeanUpdate(NamedTuple):
    """A cohort's update, at full size."""

    delta: Delta
    held: Any  # Per trainable weight, where some client held it; empty unless averaged by holders.
    usable: tf.Tensor  # False if every client was dropped.


class Coverage(NamedTuple):
    """Where a partial update lies in the model. The default is for whole models."""

    scatter: Callable[[Update], Delta] = lambda update: update.delta
    # Masks that broadcast to each weight, to average over its holders; None for the whole cohort.
    held: Callable[[Any], Delta] | None = None


class Averaging(NamedTuple):
    """A way to average. `next` maps (state, updates) to (state, mean, {name: measurements})."""

    initialize: tff.Computation
    next: Callable[[tff.Value, tff.Value], tuple[tff.Value, tff.Value, dict[str, tff.Value]]]
    private: bool = False


class _Sums(NamedTuple):
    delta: Delta
    holders: Any
    weight: tf.Tensor


def require_average(average: object) -> None:
    if average not in ("holders", "cohort"):
        raise ValueError(f"average is {average!r}; use 'holders' or 'cohort'.")


def build_mean(update_type: tff.Type, coverage: Coverage) -> tff.Computation:
    """`({Update}@CLIENTS -> MeanUpdate@SERVER)`: the weighted mean, folded client by client."""

    def contribution(update: Update) -> _Sums:
        delta = coverage.scatter(update._replace(delta=weighted(update.delta, update.weight)))
        masks = coverage.held(update.indices) if coverage.held else ()
        holders = weighted(
            tf.nest.map_structure(lambda m: tf.cast(m, tf.float32), masks), update.weight
        )
        return _Sums(delta, holders, update.weight)

    def add(left: _Sums, right: _Sums) -> _Sums:
        return tf.nest.map_structure(tf.add, left, right)

    sums_type = plain_computation(update_type)(contribution).type_signature.result
    zero = plain_computation()(lambda: zeros(specs_of(sums_type)))
    accumulate = plain_computation(sums_type, update_type)(lambda s, u: add(s, contribution(u)))
    merge = plain_computation(sums_type, sums_type)(add)

    @plain_computation(sums_type)
    def report(sums: _Sums) -> MeanUpdate:
        totals = sums.holders or tf.nest.map_structure(lambda _: sums.weight, sums.delta)
        held = [total > 0 for total in totals.trainable] if coverage.held else []
        return MeanUpdate(tf.nest.map_structure(divide, sums.delta, totals), held, sums.weight > 0)

    @tff.federated_computation(at_clients(update_type))
    def mean(updates: tff.Value) -> tff.Value:
        return tff.federated_aggregate(updates, zero(), accumulate, merge, report)

    return mean


def weighted(values: Any, weight: tf.Tensor) -> Any:
    return tf.nest.map_structure(lambda value: value * tf.cast(weight, value.dtype), values)


def divide(value: tf.Tensor, total: tf.Tensor) -> tf.Tensor:
    # A sum over no weight is zero, so any divisor serves there.
    return value / tf.cast(tf.where(total > 0, total, 1.0), value.dtype)


def without_state(mean: tff.Computation) -> Averaging:
    initialize = tff.federated_computation(lambda: tff.federated_value((), tff.SERVER))
    return Averaging(initialize, lambda state, updates: (state, mean(updates), {}))


def with_aggregator(
    aggregator: Any, spec: ModelSpec, update_type: tff.Type, coverage: Coverage, weighting: str
) -> Averaging:
    """Averages the trainable weights' updates with a `tff.aggregators` factory.

    Those refuse unknown dimensions, so the updates must be of full size.
    """
    process, private = _create(aggregator, spec, coverage, weighting)

    @plain_computation(update_type)
    def split(update: Update) -> Any:
        delta = update.delta
        return collections.OrderedDict(
            trainable=delta.trainable,
            # The statistics and the holders' weights take the plain mean.
            rest=update._replace(delta=Delta([], delta.statistics)),
            mask=[tf.cast(m, tf.float32) for m in coverage.held(update.indices).trainable]
            if coverage.held
            else [],
        )

    def held_statistics(indices: Any) -> Delta:
        assert coverage.held is not None
        return Delta([], coverage.held(indices).statistics)

    mean_of_rest = build_mean(
        split.type_signature.result.rest, Coverage(held=held_statistics if coverage.held else None)
    )

    @plain_computation(split.type_signature.result.mask, np.float32)
    def weigh(masks: Any, weight: tf.Tensor) -> Any:
        # An unweighted aggregator divides by the number of clients, dropped ones included.
        counted = weight if process.is_weighted else tf.ones([])
        return [mask * weight for mask in masks], weight, counted

    def combine(trainable: Any, rest: MeanUpdate, shares: Any) -> MeanUpdate:
        holders, weight, counted = shares
        held = [total > 0 for total in holders]
        if private:
            # Neither the divisor nor the noise may depend on which clients were dropped.
            return MeanUpdate(Delta(list(trainable), []), held, tf.constant(True))
        trainable = [
            divide(mean, total / counted)
            for mean, total in zip(trainable, holders or [weight] * len(trainable), strict=True)
        ]
        return MeanUpdate(Delta(trainable, rest.delta.statistics), held, rest.usable)

    def average(state: tff.Value, updates: tff.Value) -> tuple[Any, Any, dict[str, tff.Value]]:
        parts = tff.federated_map(split, updates)
        weights = (updates.weight,) if process.is_weighted else ()
        output = process.next(state, parts.trainable, *weights)
        shares = tff.federated_sum(tff.federated_map(weigh, (parts.mask, updates.weight)))
        results = (output.result, mean_of_rest(parts.rest), shares)
        types = [result.type_signature.member for result in results]
        mean = tff.federated_map(plain_computation(*types)(combine), results)
        return output.state, mean, {"aggregator": output.measurements}

    return Averaging(process.initialize, average, private)


def _create(
    aggregator: Any, spec: ModelSpec, coverage: Coverage, weighting: str
) -> tuple[Any, bool]:
    """The aggregation process, and whether it is differentially private."""
    value_type = type_of(spec.delta_specs.trainable)
    if isinstance(aggregator, tff.aggregators.WeightedAggregationFactory):
        process = aggregator.create(value_type, tff.TensorType(np.float32))
    elif isinstance(aggregator, tff.aggregators.UnweightedAggregationFactory):
        if weighting != "uniform":
            raise ValueError(
                f"The aggregator, a {type(aggregator).__name__}, takes no weights. "
                "Pass client_weighting='uniform'."
            )
        process = aggregator.create(value_type)
    else:
        raise TypeError(
            f"aggregator is a {type(aggregator).__name__}; pass a tff.aggregators factory, such as "
            "tff.learning.robust_aggregator()."
        )
    private = private_api.adds_private_noise(process)
    if private and coverage.held:
        raise ValueError(
            "Differential privacy adds no noise to the counts of holders. Pass average='cohort'."
        )
    if private and spec.statistic_positions:
        raise ValueError(
            "Differential privacy adds no noise to non-trainable weights, such as BatchNorm's "
            "statistics. Use GroupNormalization or LayerNormalization, or freeze those layers."
        )
    return process, private
