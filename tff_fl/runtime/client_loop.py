"""Runs consecutive clients in one graph call: a loop that cuts their batches and folds as it goes.

A client that cannot be folded yet goes through the same graph, in a loop of one turn, and its
values are folded later. So no result depends on how the clients were shared out.
"""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tff_fl._internal import private_api
from tff_fl._internal.datasets import DeferredBatches, example_bytes
from tff_fl._internal.tensors import adopted
from tff_fl.runtime import array_batches, sequences
from tff_fl.runtime.cancellation import Cancellation
from tff_fl.runtime.function_defs import NoShortcut
from tff_fl.runtime.graph import Graph
from tff_fl.runtime.inlining import inline_calls
from tff_fl.runtime.loop_graph import Layout, is_exact, to_functions
from tff_fl.runtime.schedule import ClientPass, GraphPart
from tff_fl.runtime.steps import CallGraph, Fold, Slots, Step, Values

_MOST_BYTES = 16 * 2**20  # Of one call's examples as a model sees them, unless it has one client.
_MOST_SECONDS = 0.05  # That a thread commits itself to, while others may have nothing left to do.
_MEMORY = 0.9  # One delayed call lowers the estimated speed only to this share.


class ClientLoop:
    """The loop for one pass. Its constructor raises `NoShortcut` if the pass does not suit.

    Attributes:
      folds: Whether the loop accumulates the clients' values.
      takes_many: Whether one call may run several clients.
    """

    def __init__(self, client_pass: ClientPass, client: Values) -> None:
        """`client` has the inputs of any client that `suits`. Others must agree in `has_pixels`."""
        calls, own = _graph_calls(client_pass.steps), client_pass.inputs
        parts = [GraphPart(call.graph, call.inputs, call.outputs) for call in calls]
        datasets = {s: client[s].layout.specs for s in own if _is_sequence(client[s])}
        read = {call.inputs[i] for call in calls for i in call.sequence_inputs}
        if read != datasets.keys() or len(client_pass.folds) > 1:
            raise NoShortcut
        written = [slot for part in parts for slot in part.outputs]
        needed = {*client_pass.kept, *(s for fold in client_pass.folds for s in fold.inputs)}
        totals: Slots = ()
        new_totals: Slots = ()
        for fold in client_pass.folds:
            if needed.isdisjoint(datasets) and (folding := _folding_parts(fold)):
                parts += folding
                totals = fold.accumulate.parameters[: len(fold.zero)]
                new_totals = fold.accumulate.results
        inputs = {slot for part in parts for slot in part.inputs} - datasets.keys()
        self._layout = Layout(
            parts,
            totals,
            new_totals,
            tuple(slot for slot in written if slot in needed),
            tuple(slot for slot in client_pass.shared if slot in inputs),
            tuple(slot for slot in own if slot in inputs),
            datasets,
            has_pixels(client),
        )
        self._graph = Graph(to_functions, self._layout)
        self._graph.write_now()
        self.folds = bool(totals)
        self.takes_many = self.folds and not client_pass.kept
        self._example_bytes = max(map(example_bytes, datasets.values()))
        self._examples_a_second = 0.0

    def examples(self, client: Values) -> int:
        """Measures a client's work. Its fixed costs count as one example."""
        return 1 + sum(client[slot].dataset.examples for slot in self._layout.datasets)

    def examples_for_a_turn(self) -> float:
        """Estimates how many examples a thread should take on at once."""
        return _MOST_SECONDS * self._examples_a_second

    def count_alike(self, clients: Sequence[Values]) -> int:
        """Counts how many of these clients, from the first on, can share a call."""
        first, room = clients[0], _MOST_BYTES // max(1, self._example_bytes)
        for count, client in enumerate(clients):
            if count and not (
                suits(client)
                and all(
                    client[s].dataset.source is first[s].dataset.source
                    for s in self._layout.datasets
                )
                and all(client[s].shape == first[s].shape for s in self._layout.columns)
            ):
                return count
            if (room := room - self.examples(client)) < 0:
                return max(count, 1)
        return len(clients)

    def run(
        self, clients: Sequence[Values], shared: Values, totals: list[Any], stop: Cancellation
    ) -> tuple[list[Any], Values]:
        """Returns `totals` with these clients accumulated, and the values of the last client."""
        layout, began, used = self._layout, time.perf_counter(), time.process_time()
        arrays = [_stacked([client[slot] for client in clients]) for slot in layout.columns]
        for slot in layout.datasets:
            takers = clients[0][slot].dataset.takers()
            batches = [each[slot].dataset.batches() for each in clients]
            arrays += array_batches.arrays_of(
                batches, takers.take_pixels if layout.has_pixels else takers.take
            )
        inputs = [adopted(np.array(len(clients), np.int32)), *totals]
        inputs += [shared[slot] for slot in layout.shared]
        results = self._graph.run([*inputs, *map(adopted, arrays)], stop)
        # On a busy machine the clock overstates the work, and with many threads the CPU time does.
        elapsed = time.perf_counter() - began
        seconds = min(elapsed, time.process_time() - used) or elapsed
        speed = sum(map(self.examples, clients)) / seconds
        self._examples_a_second = max(speed, _MEMORY * self._examples_a_second)
        outputs = zip(layout.outputs, results[len(totals) :], strict=True)
        return results[: len(totals)], dict(outputs)


def suits(client: Values) -> bool:
    """Whether a client has datasets, all of them cut from arrays, and otherwise only numbers."""
    has_data = False
    for leaf in client.values():
        if type(leaf) is sequences.Deferred and type(leaf.dataset) is DeferredBatches:
            has_data = True
        elif type(leaf) is not np.ndarray and (_is_sequence(leaf) or leaf.dtype == tf.string):
            return False
    return has_data


def has_pixels(client: Values) -> bool:
    """Whether all datasets of a client that `suits` can give their inputs as bytes."""
    return all(x.dataset.takers().take_pixels for x in client.values() if _is_sequence(x))


def _is_sequence(leaf: Any) -> bool:
    return isinstance(leaf, sequences.Sequence)


def _stacked(leaves: list[Any]) -> np.ndarray:
    arrays = [x if type(x) is np.ndarray else private_api.view_of(x) for x in leaves]
    return np.asarray(arrays[0])[np.newaxis] if len(arrays) == 1 else np.array(arrays)


def _graph_calls(steps: Sequence[Step]) -> list[CallGraph]:
    """Requires steps that can stand in a loop, and be run again to find a failing client."""
    calls = [step for step in steps if isinstance(step, CallGraph) and not step.sequence_outputs]
    if len(calls) < len(steps) or any(call.graph.has_outside_effects for call in calls):
        raise NoShortcut
    return calls


def _folding_parts(fold: Fold) -> list[GraphPart]:
    """Returns `accumulate` for the loop, if it surely gives the same bits there as by itself."""
    accumulate = fold.accumulate
    try:
        calls = _graph_calls(accumulate.steps)
    except NoShortcut:
        return []
    for call in calls:
        functions = call.graph.functions("trial")
        inline_calls(functions)
        if call.sequence_inputs or not all(is_exact(node.op) for node in functions[-1].node_def):
            return []
    if not {slot for call in calls for slot in call.outputs}.issuperset(accumulate.results):
        return []
    values = dict(zip(accumulate.parameters[len(fold.zero) :], fold.inputs, strict=True))
    return [GraphPart(c.graph, tuple(values.get(s, s) for s in c.inputs), c.outputs) for c in calls]
