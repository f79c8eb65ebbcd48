"""The steps that a computation compiles to, and how each runs.

A step reads and writes numbered slots. Each slot holds one leaf of a TFF value: a tensor or a
sequence. Structs and placements exist only while compiling.
"""

import dataclasses
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from tff_fl.runtime import sequences
from tff_fl.runtime.cancellation import Cancellation
from tff_fl.runtime.graph import Graph

Slots = tuple[int, ...]
Values = dict[int, Any]


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """Fills `outputs` from `reads`."""

    inputs: Slots
    outputs: Slots

    @property
    def reads(self) -> set[int]:
        """The inputs, and what the step's functions capture."""
        functions = [value for value in vars(self).values() if isinstance(value, Function)]
        return set(self.inputs).union(*(function.captures for function in functions))

    def compute(self, inputs: list[Any], values: Values, cancellation: Cancellation) -> list[Any]:
        raise NotImplementedError


def run(steps: Iterable[Step], values: Values, cancellation: Cancellation) -> None:
    for step in steps:
        cancellation.check()
        outputs = step.compute([values[slot] for slot in step.inputs], values, cancellation)
        values.update(zip(step.outputs, outputs, strict=True))


@dataclasses.dataclass(frozen=True, eq=False)
class Function:
    """Steps that an intrinsic runs many times. They may read `captures` from around them."""

    parameters: Slots
    steps: tuple[Step, ...]
    results: Slots
    captures: Slots

    def __call__(
        self, arguments: list[Any], outer: Values, cancellation: Cancellation
    ) -> list[Any]:
        values = {slot: outer[slot] for slot in self.captures}
        values.update(zip(self.parameters, arguments, strict=True))
        run(self.steps, values, cancellation)
        return [values[slot] for slot in self.results]


@dataclasses.dataclass(frozen=True, eq=False)
class Constant(Step):
    value: Any

    def compute(self, inputs: list[Any], values: Values, cancellation: Cancellation) -> list[Any]:
        return [self.value]


@dataclasses.dataclass(frozen=True, eq=False)
class CallGraph(Step):
    """Runs a TensorFlow graph. Sequences go in and come out as variant tensors."""

    graph: Graph
    sequence_inputs: tuple[int, ...]
    sequence_outputs: tuple[tuple[int, sequences.ElementOrder], ...]

    def compute(self, inputs: list[Any], values: Values, cancellation: Cancellation) -> list[Any]:
        for i in self.sequence_inputs:
            inputs[i] = inputs[i].graph_input()
        outputs = self.graph(inputs, cancellation)
        for i, layout in self.sequence_outputs:
            outputs[i] = sequences.Dataset(outputs[i], layout)
        return outputs


@dataclasses.dataclass(frozen=True, eq=False)
class Select(Step):
    """One client's part of `federated_select`. Inputs: keys, max_key, the server's leaves."""

    select: Function
    layout: sequences.ElementOrder

    def compute(self, inputs: list[Any], values: Values, cancellation: Cancellation) -> list[Any]:
        keys, max_key, *server = inputs
        limit = int(max_key.numpy())
        elements = []
        for key in keys.numpy():
            if not 0 <= key <= limit:
                raise ValueError(
                    f"federated_select got the key {key}; keys must be from 0 to max_key, {limit}."
                )
            elements.append(self.select([*server, tf.constant(key)], values, cancellation))
        return [sequences.Elements(elements, self.layout)]


@dataclasses.dataclass(frozen=True, eq=False)
class SequenceMap(Step):
    function: Function
    layout: sequences.ElementOrder

    def compute(self, inputs: list[Any], values: Values, cancellation: Cancellation) -> list[Any]:
        elements = [self.function(element, values, cancellation) for element in inputs[0]]
        return [sequences.Elements(elements, self.layout)]


@dataclasses.dataclass(frozen=True, eq=False)
class SequenceReduce(Step):
    """Inputs: the sequence, then the leaves of the zero."""

    function: Function

    def compute(self, inputs: list[Any], values: Values, cancellation: Cancellation) -> list[Any]:
        sequence, *total = inputs
        for element in sequence:
            total = self.function([*total, *element], values, cancellation)
        return total


@dataclasses.dataclass(frozen=True, eq=False)
class Fold(Step):
    """`federated_aggregate` without its report. It runs block by block, not through `compute`."""

    zero: Slots
    accumulate: Function
    merge: Function

    @property
    def reads(self) -> set[int]:
        return super().reads | set(self.zero)
