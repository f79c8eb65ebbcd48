"""From clients' reports to the metrics that a round returns."""

from __future__ import annotations

import collections
import functools
from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

from tff_fl.client.messages import Report, UpdateSize
from tff_fl.client.spec import ModelFn, ModelSpec
from tff_fl.rounds.tracing import local_computation, plain_computation

_WORD = 2**32


def finalize(spec: ModelSpec, sums: Any) -> collections.OrderedDict[str, Any]:
    """The model's metrics from their sums. Over no examples they are NaN, where Keras says 0."""
    _, examples = sums["loss"]

    def undefined_if_empty(value: tf.Tensor) -> tf.Tensor:
        if not value.dtype.is_floating:
            return value
        return tf.where(examples > 0, value, tf.constant(float("nan"), value.dtype))

    return collections.OrderedDict(
        (name, tf.nest.map_structure(undefined_if_empty, finalizer(list(sums[name]))))
        for name, finalizer in spec.model.metric_finalizers().items()
        if name in sums  # A client with keys on an output measures only its loss.
    )


def round_metrics(model_fn: ModelFn, reports: tff.Value, **others: tff.Value) -> tff.Value:
    """The builders' metrics, for a round of your own. Call it in a `tff.federated_computation`.

    Args:
      model_fn: The server's model.
      reports: The `report` of `build_client_update`'s outputs.
      others: Further metrics, each a value at the server.
    """
    return summarised(ModelSpec(model_fn), reports, False, others)


def summarised(
    spec: ModelSpec, reports: tff.Value, private: bool, others: dict[str, tff.Value]
) -> tff.Value:
    """Sums `{Report}@CLIENTS`, or a list of them by tier, and appends `others@SERVER`."""
    extra = tff.federated_zip(collections.OrderedDict(_total=_total(reports), **others))

    def summary(report: Report) -> collections.OrderedDict[str, Any]:
        metrics = collections.OrderedDict(
            train=finalize(spec, report.metrics),
            bytes_down=report.bytes_down,
            bytes_up=report.bytes_up,
            clients_dropped=report.clients_dropped,
        )
        for name in "bytes_down_without_frozen", "bytes_up_with_spare_keys":
            if tf.is_tensor(value := getattr(report, name)):
                metrics[name] = value
        return metrics

    @local_computation(extra.type_signature.member)
    def summarise(values: Any) -> Any:
        tiers, rank = values["_total"]
        metrics = summary(tf.nest.map_structure(lambda *x: functools.reduce(tf.add, x), *tiers))
        if reports.type_signature.member.python_container is not Report:
            metrics["tiers"] = [summary(tier) for tier in tiers]
        metrics.update((name, values[name]) for name in others)
        if not private:  # They would give one client away.
            metrics["largest_update_norm"], metrics["largest_update_client"] = _size_of(rank)
        return metrics

    return tff.federated_map(summarise, extra)


def _total(reports: tff.Value) -> tff.Value:
    """The reports' sum, and the highest `_rank` among them, each as a list by tier.

    TFF cannot compile a `federated_aggregate` to its DistributeAggregateForm.
    """

    @plain_computation(reports.type_signature.member)
    def split(given: Any) -> Any:
        tiers: Any = [given] if isinstance(given, Report) else given
        highest = functools.reduce(tf.maximum, map(_rank, tiers))
        return [tier._replace(size=()) for tier in tiers], highest

    parts = tff.federated_map(split, reports)
    return tff.federated_zip((tff.federated_sum(parts[0]), tff.federated_max(parts[1])))


def _rank(report: Report) -> tf.Tensor:
    """An update's norm and client in one number, which is negative if the client did not train.

    Norms are ordered as their bits are. Of equal updates the lower id's ranks higher, so that the
    cohort's order has no say.
    """
    bits = tf.cast(tf.bitcast(report.size.norm, tf.int32), tf.int64)
    rank = bits * _WORD + (tf.int32.max - tf.cast(report.size.client, tf.int64))
    return tf.where(report.metrics["loss"][1] > 0, rank, -1)


def _size_of(rank: tf.Tensor) -> UpdateSize:
    """Undoes `_rank`. If no client trained, the norm is NaN and the client is -1."""
    norm = tf.bitcast(tf.cast(rank // _WORD, tf.int32), tf.float32)
    client = tf.cast(tf.int32.max - rank % _WORD, tf.int32)
    return UpdateSize(tf.where(rank < 0, float("nan"), norm), tf.where(rank < 0, -1, client))
