"""Measures a model on a population, pooled or client by client, with one traced computation.

A call of TensorFlow costs more than a small client's examples do. So each of TFF's clients here is
a group of real ones. Its graph loads the weights once, and between two clients it puts back every
variable that a batch can change, so that each is measured as `build_evaluation` would measure it.
"""

import collections
import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff
import tree

from tff_fl._internal import autograph, private_api
from tff_fl._internal.datasets import DeferredDataset, cut_into_batches, example_bytes
from tff_fl.client.measures import entries, result_of
from tff_fl.client.model import ClientModel, assign, fold
from tff_fl.client.objective import Batch
from tff_fl.client.spec import ModelFn, ModelWeights, require_checked
from tff_fl.data import Population
from tff_fl.rounds.tracing import at_clients, at_server, local_computation, type_of

BATCH = 200
MOST_OUTPUTS = 2**23  # Values in the outputs for one batch, which is 32 MiB of float32.
_GROUP_EXAMPLES = 2000
_GROUP_BYTES = 32 * 2**20  # TFF's stock runtime refuses a dataset above 100 MiB.
_GROUPS_PER_CALL = 16  # That runtime holds all of a call's data at once.


class _Group(NamedTuple):
    owners: Any  # The client of each batch. The last one also owns all further batches.
    data: Any


def batch_size(model: tf.keras.Model, x_spec: Any) -> int:
    """Returns how many examples to evaluate at once, so that the model's outputs stay bounded."""
    outputs = getattr(model, "outputs", None)
    if not outputs or not all(each.shape[1:].is_fully_defined() for each in outputs):
        run = tf.function(lambda x: model(x, training=False))
        outputs = tf.nest.flatten(run.get_concrete_function(x_spec).structured_outputs)
        private_api.forget_earlier_losses(model)
    shapes = (each.shape.as_list()[1:] for each in outputs if each.shape.rank)
    return batch_size_for(sum(math.prod(filter(None, shape)) for shape in shapes))


def batch_size_for(outputs_per_example: int) -> int:
    return max(1, min(BATCH, MOST_OUTPUTS // max(1, outputs_per_example)))


class Scorer:
    """Measures one model's loss and metrics at any weights, a bounded batch at a time."""

    def __init__(self, model_fn: ModelFn, batch_spec: Any) -> None:
        require_checked(model_fn)
        model = ClientModel(model_fn)
        self._batch_size = batch_size(model.keras_model, Batch.of(batch_spec).x)
        weights_type = type_of(tf.nest.map_structure(_spec_of, model.variables))
        group_type = tff.types.StructWithPythonType(
            [
                ("owners", tff.TensorType(np.int32, [None])),
                ("data", tff.SequenceType(type_of(batch_spec))),
            ],
            _Group,
        )

        @local_computation(weights_type, group_type)
        def measure(weights: ModelWeights, group: _Group) -> Any:
            return _measured(model, weights, group)

        @tff.federated_computation(at_server(weights_type), at_clients(group_type))
        def run(weights: tff.Value, groups: tff.Value) -> tff.Value:
            return tff.federated_map(measure, (tff.federated_broadcast(weights), groups))

        self._run, self._metrics = run, model.keras_metrics()

    def pooled(self, weights: ModelWeights, population: Population) -> dict[str, Any]:
        """Each entry of the model's metrics, over all the examples."""
        chunks = population.evaluation_datasets(self._batch_size, by_client=False)
        groups = (_Group(np.array([at], np.int32), chunk) for at, chunk in chunks)
        add = functools.partial(tf.nest.map_structure, np.add)
        totals = functools.reduce(add, (sums for _, (sums, _) in self._results(weights, groups)))
        for name, metric in self._metrics.items():
            assign(metric.variables, totals[name])
        return _entries_of(self._metrics)

    def by_client(
        self, weights: ModelWeights, population: Population
    ) -> Iterator[tuple[np.ndarray, dict[str, np.ndarray]]]:
        """Group by group, the ids and each entry of the metrics. No client is empty."""
        for group, (_, columns) in self._results(weights, _groups(population, self._batch_size)):
            yield np.unique(group.owners), dict(columns)

    def _results(self, weights: ModelWeights, groups: Iterable[_Group]) -> Iterator[Any]:
        waiting = iter(groups)
        while some := list(itertools.islice(waiting, _GROUPS_PER_CALL)):
            yield from zip(some, self._run(weights, some), strict=True)


def _spec_of(variable: tf.Variable) -> tf.TensorSpec:
    return tf.TensorSpec(variable.shape, variable.dtype)


def _entries_of(metrics: dict[str, tf.keras.metrics.Metric]) -> dict[str, Any]:
    return collections.OrderedDict(entries({name: result_of(m) for name, m in metrics.items()}))


def _measured(model: ClientModel, weights: ModelWeights, group: _Group) -> Any:
    """The last client's sums, and for each entry of the metrics a vector by client."""
    owners = group.owners
    model.load(weights, 0, 0, owners[0])

    def evaluate(element: Any) -> None:
        with private_api.variables_made_eagerly():
            model.evaluate_batch(Batch.of(element))

    def scalars() -> dict[str, Any]:
        with private_api.variables_made_eagerly():
            return _entries_of(model.keras_metrics())

    step, results = autograph.traced(evaluate, group.data.element_spec), autograph.traced(scalars)
    fresh = [
        (handle, tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype))
        for handle, dtype in private_api.written_by(step) + private_api.written_by(results)
    ]

    def with_row(columns: Any) -> Any:
        return tf.nest.map_structure(lambda c, value: c.write(c.size(), value), columns, results())

    def one_batch(carry: Any, element: Any) -> Any:
        at, owner, columns = carry
        next_owner = tf.gather(owners, tf.minimum(at, tf.size(owners) - 1))

        def change_client() -> Any:
            grown = with_row(columns)
            for handle, value in fresh:
                tf.raw_ops.AssignVariableOp(resource=handle, value=value)
            model.reseed(0, 0, next_owner)
            return grown

        columns = tf.cond(tf.equal(next_owner, owner), lambda: columns, change_client)
        step(element)
        return at + 1, next_owner, columns

    empty = tf.nest.map_structure(
        lambda value: tf.TensorArray(value.dtype, 0, dynamic_size=True, element_shape=[]),
        results.structured_outputs,
    )
    *_, columns = fold(group.data, one_batch, (tf.constant(0), owners[0], empty))
    return model.metrics(), tf.nest.map_structure(lambda c: c.stack(), with_row(columns))


def _groups(population: Population, batch: int) -> Iterator[_Group]:
    spec = population.element_spec
    most = min(_GROUP_EXAMPLES, _GROUP_BYTES // max(1, example_bytes(spec)))

    def group(start: int, stop: int) -> _Group:
        ids = population.ids[start:stop]
        batches = [math.ceil(size / batch) for size in sizes[start:stop]]
        data = DeferredDataset(_batches_of, population, (start, stop, batch), spec)
        return _Group(np.repeat(ids, batches), data)

    sizes = list(map(population.size, population.ids.tolist()))
    start = held = 0
    for at, size in enumerate(sizes):
        if held and size and held + size > most:
            yield group(start, at)
            start, held = at, 0
        held += size
    if held:
        yield group(start, len(sizes))


def _batches_of(population: Population, start: int, stop: int, batch: int) -> tf.data.Dataset:
    """Of the clients at these places, in order. No batch mixes two clients."""
    ids = population.ids[start:stop].tolist()
    joined = tree.map_structure(lambda *parts: np.concatenate(parts), *map(population.arrays, ids))
    sizes = [min(batch, n - at) for n in map(population.size, ids) for at in range(0, n, batch)]
    return cut_into_batches(joined, sizes, population.element_spec)
