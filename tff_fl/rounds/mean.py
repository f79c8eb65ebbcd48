"""A round's third step: the mean of updates that may each cover only a part of the model."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf
import tensorflow_federated as tff

from tff_fl._internal import autograph
from tff_fl._internal.choices import AVERAGES
from tff_fl._internal.tensors import along, summed_at
from tff_fl.client.messages import PartialUpload, Upload
from tff_fl.client.slicer import Slicer
from tff_fl.client.spec import Delta
from tff_fl.client.upload import held_in
from tff_fl.rounds.tracing import at_clients, plain_computation, specs_of, type_of, zeros
from tff_fl.slicing.slicers.rows import Rows
from tff_fl.slicing.slicers.units import Units


class MeanUpdate(NamedTuple):
    """A cohort's update, at full size."""

    delta: Delta
    held: Any  # Per trainable weight, where some client held it; empty unless averaged by holders.
    usable: tf.Tensor  # False if every client was dropped.


class RowsUpdate(NamedTuple):
    """A `MeanUpdate` in which a keyed weight has only the rows that some client held."""

    delta: Delta
    held: Any
    usable: tf.Tensor
    rows: list[tf.Tensor]  # Per trainable weight, their numbers; a scalar if it has no keys.


class _Sums(NamedTuple):
    delta: Any
    holders: Any
    weight: tf.Tensor
    rows: Any = ()


def by_holders(average: object) -> bool:
    if average not in AVERAGES:
        raise ValueError(f"average is {average!r}; use 'holders' or 'cohort'.")
    return average == "holders"


def build_sparse_mean(
    slicer: Slicer, upload_type: tff.Type, as_rows: bool = False
) -> tff.Computation:
    """`({Upload}@CLIENTS -> MeanUpdate@SERVER)`, for the uploads of this slicer's clients.

    With `as_rows`, and a table that goes by key, it may give a `RowsUpdate`.
    """
    if isinstance(slicer, Rows) and upload_type.python_container is not PartialUpload:
        return _build_mean_of_rows(slicer, upload_type, as_rows)
    held = functools.partial(held_in, slicer) if slicer.by_holders else None
    if isinstance(slicer, Units) and slicer.sparse_axes:
        return _build_mean_of_units(slicer, upload_type, held)
    return build_mean(upload_type, slicer.scatter, held)


def build_mean(
    upload_type: tff.Type,
    scatter: Callable[[Delta, Any], Delta],
    held: Callable[[Upload], Delta] | None,
) -> tff.Computation:
    """`({Upload}@CLIENTS -> MeanUpdate@SERVER)`: the weighted mean, folded client by client.

    With `held`, each entry is averaged over its holders, and without, over the whole cohort.
    """

    def contribution(upload: Upload) -> _Sums:
        return _weighed(upload, scatter, held(upload) if held else ())

    shapes = (spec.shape for spec in tf.nest.flatten(specs_of(upload_type)))
    if len(upload_type.indices) or not all(shape.is_fully_defined() for shape in shapes):
        # A part of the model must not grow to the whole before it has left its client.
        return _build_fold(upload_type, contribution, _added, _mean_of)

    # Unlike a fold of our own, TFF can compile this to its DistributeAggregateForm.
    traced = autograph.traced(contribution, specs_of(upload_type))
    weigh = plain_computation(upload_type)(lambda upload: traced(upload))
    finish = plain_computation(weigh.type_signature.result)(_mean_of)

    @tff.federated_computation(at_clients(upload_type))
    def mean(updates: tff.Value) -> tff.Value:
        return tff.federated_map(finish, tff.federated_sum(tff.federated_map(weigh, updates)))

    return mean


def _build_mean_of_units(
    slicer: Units, upload_type: tff.Type, held: Callable[[Upload], Delta] | None
) -> tff.Computation:
    """Like `build_mean`, but adds only a client's rows to the sum of a large weight, in place.

    That sum has its sparse axis first, since TensorFlow scatters along no other.
    """
    spec = slicer.spec

    def each(function: Callable[..., Any], *deltas: Delta) -> Delta:
        """Maps a function of a weight's place and its values."""
        parts = enumerate(zip(*map(spec.flat, deltas), strict=True))
        return spec.view([None if x[0] is None else function(at, *x) for at, x in parts], deltas[0])

    def contribution(upload: Upload) -> _Sums:
        sums = _weighed(upload, slicer.scatter, held(upload) if held else ())
        flat = spec.flat(weighted(upload.delta, upload.weight))
        rows = slicer.sparse_rows(flat, upload.indices)
        delta = each(lambda at, dense: rows[at][1] if at in rows else dense, sums.delta)
        return sums._replace(delta=delta, rows={str(at): rows[at][0] for at in rows})

    def order(at: int) -> list[int]:
        first = slicer.sparse_axes.get(at, 0)
        return sorted(range(spec.order[at].shape.rank), key=lambda axis: axis != first)

    def at_full_size(specs: _Sums) -> _Sums:
        def moved(at: int, own: tf.TensorSpec) -> tf.TensorSpec:
            return tf.TensorSpec([spec.order[at].shape[axis] for axis in order(at)], own.dtype)

        return specs._replace(delta=each(moved, specs.delta), rows=())

    def add_client(sums: _Sums, client: _Sums) -> _Sums:
        def add(at: int, total: tf.Tensor, own: tf.Tensor) -> tf.Tensor:
            if str(at) not in client.rows:
                return total + own
            return tf.tensor_scatter_nd_add(total, tf.reshape(client.rows[str(at)], [-1, 1]), own)

        rest = _added(*(_Sums((), side.holders, side.weight) for side in (sums, client)))
        return rest._replace(delta=each(add, sums.delta, client.delta))

    def report(sums: _Sums) -> MeanUpdate:
        def restored(at: int, total: tf.Tensor) -> tf.Tensor:
            back = [order(at).index(axis) for axis in range(total.shape.rank)]
            return tf.transpose(total, back) if slicer.sparse_axes.get(at) else total

        return _mean_of(sums._replace(delta=each(restored, sums.delta)))

    return _build_fold(upload_type, contribution, _added, report, at_full_size, add_client)


def _build_mean_of_rows(slicer: Rows, upload_type: tff.Type, as_rows: bool) -> tff.Computation:
    """Keeps the rows as a list until the server has them all, since their table is large."""
    spec = slicer.spec
    cuts = spec.view([slicer.fetched_by.get(at) for at in range(len(spec.order))], [])
    keyed = {at: cut for at, cut in enumerate(cuts) if cut}  # By place among the trainable weights.

    def contribution(upload: Upload) -> _Sums:
        masks = slicer.listed_held(upload.indices) if slicer.by_holders else ()
        rows = [upload.indices.keys[number] for number, _ in keyed.values()]
        return _weighed(upload, slicer.listed, masks)._replace(rows=rows)

    def combined(left: Any, right: Any) -> Any:
        trainable = [
            tf.concat(pair, keyed[at][1]) if at in keyed else tf.add(*pair)
            for at, pair in enumerate(zip(left.trainable, right.trainable, strict=True))
        ]
        return Delta(trainable, list(map(tf.add, left.statistics, right.statistics)))

    def add(left: _Sums, right: _Sums) -> _Sums:
        return _Sums(
            combined(left.delta, right.delta),
            combined(left.holders, right.holders) if slicer.by_holders else (),
            left.weight + right.weight,
            [tf.concat(pair, 0) for pair in zip(left.rows, right.rows, strict=True)],
        )

    def report(sums: _Sums) -> MeanUpdate | RowsUpdate:
        rows = [tf.constant(0)] * len(cuts)
        parts = [list(each.trainable) for each in (sums.delta, sums.holders) if each]
        for (at, (number, axis)), keys in zip(keyed.items(), sums.rows, strict=True):
            places, count = keys, slicer.tables[number].table.rows
            if as_rows:
                distinct, places = tf.unique(keys)
                count, rank = tf.size(distinct), parts[0][at].shape.rank
                rows[at] = along(distinct, axis, rank)
            for part in parts:
                part[at] = summed_at(part[at], places, count, axis)
        holders = sums.holders and sums.holders._replace(trainable=parts[1])
        mean = _mean_of(_Sums(sums.delta._replace(trainable=parts[0]), holders, sums.weight))
        return RowsUpdate(*mean, rows) if as_rows else mean

    def of_any_length(specs: _Sums) -> _Sums:
        def opened(part: Delta) -> Delta:
            trainable = list(part.trainable)
            for at, (_, axis) in keyed.items():
                shape = [None if n == axis else size for n, size in enumerate(trainable[at].shape)]
                trainable[at] = tf.TensorSpec(shape, trainable[at].dtype)
            return part._replace(trainable=trainable)

        rows = [tf.TensorSpec([None], tf.int32)] * len(keyed)
        return _Sums(
            opened(specs.delta), specs.holders and opened(specs.holders), specs.weight, rows
        )

    return _build_fold(upload_type, contribution, add, report, of_any_length)


def _added(left: _Sums, right: _Sums) -> _Sums:
    return tf.nest.map_structure(tf.add, left, right)


def _weighed(upload: Upload, scatter: Callable[[Delta, Any], Delta], masks: Any) -> _Sums:
    delta = scatter(weighted(upload.delta, upload.weight), upload.indices)
    shares = tf.nest.map_structure(lambda mask: tf.cast(mask, tf.float32), masks)
    return _Sums(delta, weighted(shares, upload.weight), upload.weight)


def _mean_of(sums: _Sums) -> MeanUpdate:
    totals = sums.holders or tf.nest.map_structure(lambda _: sums.weight, sums.delta)
    masks = [total > 0 for total in totals.trainable] if sums.holders else []
    return MeanUpdate(tf.nest.map_structure(divide, sums.delta, totals), masks, sums.weight > 0)


def _build_fold(
    upload_type: tff.Type,
    contribution: Callable[[Upload], _Sums],
    add: Callable[[_Sums, _Sums], _Sums],
    report: Callable[[_Sums], Any],
    relaxed: Callable[[_Sums], _Sums] = lambda specs: specs,
    add_client: Callable[[_Sums, _Sums], _Sums] | None = None,
) -> tff.Computation:
    """A `tff.federated_aggregate`. An axis that `relaxed` leaves unknown starts out empty.

    `add` joins two sums, and without `add_client` also a sum and a contribution.
    """
    traced = autograph.traced(contribution, specs_of(upload_type))
    specs = relaxed(tf.nest.map_structure(tf.TensorSpec.from_tensor, traced.structured_outputs))
    sums_type = type_of(specs)

    zero = plain_computation(lambda: zeros(specs))
    accumulate = plain_computation(sums_type, upload_type)(
        lambda s, u: (add_client or add)(s, traced(u))
    )
    merge, finish = (
        plain_computation(sums_type, sums_type)(add),
        plain_computation(sums_type)(report),
    )

    @tff.federated_computation(at_clients(upload_type))
    def mean(updates: tff.Value) -> tff.Value:
        return tff.federated_aggregate(updates, zero(), accumulate, merge, finish)

    return mean


def weighted(values: Any, weight: tf.Tensor) -> Any:
    return tf.nest.map_structure(lambda value: value * tf.cast(weight, value.dtype), values)


def divide(value: tf.Tensor, total: tf.Tensor) -> tf.Tensor:
    # A sum over no weight is zero, so any divisor serves there.
    return value / tf.cast(tf.where(total > 0, total, 1.0), value.dtype)
