"""What training a model costs: operations, by the formulas of TensorFlow's profiler, and memory.

The profiler's own front end skips loops, function calls, `einsum` and ops of unknown shape, and
gives too low a count for them. So this walks the graph itself, by TensorFlow's private names.

A product's backward pass is one product of the same size for each operand that needs a gradient.
"""

import collections
import copy
import dataclasses
import enum
import functools
import graphlib
import math
import re
import weakref
from collections.abc import Callable, Iterator, Sequence, Set
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.python.framework import function_def_to_graph, ops, tensor_util
from tensorflow.python.profiler.internal import flops_registry  # noqa: F401  It registers them.
from tensorflow.python.util import deprecation

from tff_fl._internal import autograph
from tff_fl._internal.tensors import bytes_of, eagerly, ops_behind
from tff_fl.slicing.recipes import frozen_ids

_ALL_PASSES = 3  # The backward pass counts as two forward ones, as in FedScale (Lai et al. 2022).

# The ops that make up nearly all of a count. One of them that has no formula is an error.
_HEAVY = re.compile(
    r"MatMul|Einsum|Conv[23]?(D|$)|Conv2d|LSTM|GRU|RNN|FFT|PyFunc|Solve|Inverse|Svd"
)
_TRANSPOSED = ("Conv2DBackpropInput", "Conv3DBackpropInputV2")
_RESHAPING = ("ExpandDims", "Identity", "Reshape", "Squeeze")
USUAL_BATCH = 20  # A run's default.
# By model and batch, for one that is counted with many sets of layers untrained.
_TRACES: weakref.WeakKeyDictionary[tf.keras.Model, dict[str, Any]] = weakref.WeakKeyDictionary()

Formula = Callable[[tf.Operation], int]


class Origin(enum.IntEnum):
    """The weights that a tensor was computed from. Of several origins, the highest holds."""

    NONE = 0  # Data and constants.
    FROZEN = 1
    TRAINED = 2


Passes = Callable[[Sequence[Origin]], int]  # Of an op, from the origins of its inputs.


def all_passes(_: Sequence[Origin]) -> int:
    return _ALL_PASSES


def _needed_passes(given: Sequence[Origin]) -> int:
    """A trained layer that reads the data costs all passes, as in a model without frozen weights.

    Freezing some other layer would otherwise seem to save a part of this one's work.
    """
    if Origin.TRAINED not in given:
        return 1
    return _ALL_PASSES - (Origin.FROZEN in given)


def _origins_of_inputs(
    graph: Any, model: tf.keras.Model, trained: Set[int], frozen: Set[int]
) -> list[Origin]:
    """Finds the origin of each input of the model's trace, among which are its weights."""
    by_handle = {
        id(weight.handle): Origin.TRAINED if id(weight) in trained else Origin.FROZEN
        for weight in model.weights
        if id(weight) in trained or id(weight) in frozen
    }
    captured = {id(inner): by_handle.get(id(outer)) for outer, inner in graph.captures}
    return [captured.get(id(tensor)) or Origin.NONE for tensor in graph.inputs]


def _origins_of_outputs(op: tf.Operation, given: Sequence[Origin]) -> list[Origin]:
    """Finds the origins of an op's outputs. No gradient passes a shape, an index or a mask."""
    origin = max(given, default=Origin.NONE)
    if op.type == "StopGradient":
        origin = min(origin, Origin.FROZEN)
    return [Origin.NONE if x.dtype.is_integer or x.dtype.is_bool else origin for x in op.outputs]


class _Run(NamedTuple):
    op: tf.Operation
    times: int  # In one forward pass.
    passes: int  # What training costs, in forward passes.


@dataclasses.dataclass(frozen=True)
class Cost:
    """What training a model takes: for each example, and once for each batch."""

    example_operations: float
    batch_operations: float  # Work on the weights alone, such as multiplying an adapter's factors.
    example_bytes: float  # The products' outputs that are held, before and after activation.
    fixed_bytes: float  # The weights, and of the trained ones a gradient and the copy received.

    @property
    def operations(self) -> float:
        """The operations for one example, in batches of the default size."""
        return self.operations_for(USUAL_BATCH, 1) / USUAL_BATCH

    def operations_for(self, examples: Any, batches: Any) -> Any:
        return examples * self.example_operations + batches * self.batch_operations

    def memory(self, batch_size: int) -> int:
        """Estimates the bytes that training takes."""
        return round(self.fixed_bytes + batch_size * self.example_bytes)


def training_cost(
    models: Sequence[tf.keras.Model],
    x_spec: Any,
    passes: Passes | None = None,
    untrained: Set[int] = frozenset(),
) -> Cost:
    """Counts the cost of stepping all these models. `x_spec` is that of a batch's inputs.

    `passes` replaces the backward pass that each model needs. The trainable weights whose `id` is
    in `untrained` count as frozen.
    """
    one = cost_as_one_example(models, x_spec, 1, _operations, passes, untrained)
    if any(x.shape[0] == 1 for model in models for x in model.inputs or ()):
        return one  # Its every batch is one example.
    # What a second example does not add is done once for the batch.
    two = cost_as_one_example(models, x_spec, 2, _operations, passes, untrained)
    operations = max(0, 2 * one.example_operations - two.example_operations)
    held = max(0, 2 * one.example_bytes - two.example_bytes)
    return Cost(
        one.example_operations - operations,
        operations,
        one.example_bytes - held,
        one.fixed_bytes + held,
    )


def cost_as_one_example(
    models: Sequence[tf.keras.Model],
    x_spec: Any,
    batch_size: int,
    formula: Formula,
    passes: Passes | None = None,
    untrained: Set[int] = frozenset(),
) -> Cost:
    """The cost of a whole batch, in the fields for an example.

    `formula` counts a single op. The arguments after it are those of `training_cost`.
    """
    batch = tf.nest.map_structure(
        lambda spec: tf.TensorSpec([batch_size, *spec.shape[1:]], spec.dtype), x_spec
    )
    if not all(spec.shape.is_fully_defined() for spec in tf.nest.flatten(batch)):
        raise ValueError("Operations can be counted only for examples of a fixed shape.")
    operations, fixed, outputs, passing = 0, 0, 0, 0
    for model, copies in collections.Counter(models).items():
        trained = [weight for weight in model.trainable_weights if id(weight) not in untrained]
        with eagerly(), deprecation.silence():
            traces = _TRACES.setdefault(model, {}) if untrained else {}
            if (key := repr(batch)) not in traces:
                traces[key] = autograph.traced(
                    functools.partial(_forward, weakref.ref(model)), batch
                )
            graph, frozen = traces[key].graph, frozen_ids(model) | untrained
            given = _origins_of_inputs(graph, model, set(map(id, trained)), frozen)
            needed = _needed_passes if frozen else all_passes
            runs, _ = _runs(graph, given, copies, passes or needed)
            for run in runs:
                operations += run.passes * run.times * formula(run.op)
                size = bytes_of(run.op.outputs[:1]) if _HEAVY.search(run.op.type) else 0
                if run.passes > 1:
                    outputs += run.times * size
                else:  # No backward pass reads it, so the next can take its place.
                    passing = max(passing, size)
        fixed += copies * (bytes_of(model.weights) + 2 * bytes_of(trained))
    return Cost(operations, 0, bytes_of(batch) + 2 * (outputs + passing), fixed)


def _forward(model: Callable[[], Any], x: Any) -> Any:
    return model()(x, training=False)


def _runs(
    graph: Any, given: Sequence[Origin], times: int, passes: Passes
) -> tuple[list[_Run], list[Origin]]:
    """Each op, and the origins of the graph's outputs. `given` has those of its inputs."""
    origins = {x.name: origin for x, origin in zip(graph.inputs, given, strict=True)}
    runs = []
    for op in _needed(graph):
        own, results = _runs_of_op(op, [origins[x.name] for x in op.inputs], times, passes)
        runs += own
        for tensor, origin in zip(op.outputs, results, strict=False):
            origins.setdefault(tensor.name, origin)
    return runs, [origins[x.name] for x in graph.outputs]


def _runs_of_op(
    op: tf.Operation, given: list[Origin], times: int, passes: Passes
) -> tuple[list[_Run], list[Origin]]:
    """Like `_runs`. Of a choice, the ops are those of its dearest branch."""
    kind = op.type.removeprefix("Stateless").removeprefix("Stateful")
    if kind == "PartitionedCall":
        return _runs(_called(op), given, times, passes)
    if kind in ("If", "Case"):
        sides = "then_branch", "else_branch"
        branches = op.get_attr("branches") if kind == "Case" else map(op.get_attr, sides)
        ways = [_runs(_graph_of(op, each), given[1:], times, passes) for each in branches]
        dearest = max(
            (runs for runs, _ in ways),
            key=lambda runs: sum(run.passes * run.times * _operations(run.op) for run in runs),
        )
        return dearest, [max(each) for each in zip(*(results for _, results in ways), strict=False)]
    if kind == "While":
        body, turns = _graph_of(op, op.get_attr("body")), _turns(op)
        while True:  # A turn hands its origins on to the next.
            runs, results = _runs(body, given, times * turns, passes)
            before, given = given, [max(pair) for pair in zip(given, results, strict=True)]
            if given == before:
                return runs, given
    return [_Run(op, times, passes(given))], _origins_of_outputs(op, given)


def _needed(graph: Any) -> Iterator[tf.Operation]:
    """Yields the ops that the outputs need, in order. Keras also traces a step only for shapes."""
    needed = ops_behind(graph.outputs)
    sources = {op: [x.op for x in op.inputs] for op in graph.get_operations() if op in needed}
    yield from graphlib.TopologicalSorter(sources).static_order()


def _graph_of(op: tf.Operation, function: Any) -> Any:
    return op.graph._get_function(function.name).graph


def _called(op: tf.Operation) -> tf.Graph:
    """A function may have been traced for any batch size, as a grouped convolution's is."""
    function, shapes = op.graph._get_function(op.get_attr("f").name), [x.shape for x in op.inputs]
    if shapes == [each.shape for each in function.graph.inputs]:
        return function.graph
    definition = copy.deepcopy(function.definition)
    definition.ClearField("arg_attr")
    for node in definition.node_def:
        node.attr.pop("_output_shapes", None)
    with op.graph.as_default():
        return function_def_to_graph.function_def_to_graph(definition, input_shapes=shapes)


def _turns(loop: tf.Operation) -> int:
    """The most that it can take, by a condition such as `time < steps` on a counter."""
    test, body = (_graph_of(loop, loop.get_attr(name)) for name in ("cond", "body"))

    def source(tensor: tf.Tensor) -> tf.Tensor:
        return source(tensor.op.inputs[0]) if tensor.op.type == "Identity" else tensor

    def place(tensor: tf.Tensor, graph: Any) -> int | None:
        return next((at for at, x in enumerate(graph.inputs) if x is source(tensor)), None)

    def constant(tensor: tf.Tensor, graph: Any) -> Any:
        at = place(tensor, graph)
        if at is not None and place(body.outputs[at], body) == at:  # The loop passes it on.
            tensor = loop.inputs[at]
        return tensor_util.try_evaluate_constant(tensor)

    def bounds(op: tf.Operation) -> Iterator[int]:
        if op.type == "LogicalAnd":
            for part in op.inputs:
                yield from bounds(source(part).op)
        elif op.type == "Less" and (at := place(op.inputs[0], test)) is not None:
            step = source(body.outputs[at]).op
            if step.type == "AddV2" and place(step.inputs[0], body) == at:
                start = tensor_util.try_evaluate_constant(loop.inputs[at])
                end, stride = constant(op.inputs[1], test), constant(step.inputs[1], body)
                if start is not None and end is not None and stride is not None and stride > 0:
                    yield max(0, math.ceil((end - start) / stride))

    if (turns := min(bounds(source(test.outputs[0]).op), default=None)) is None:
        raise ValueError(
            f"The operations of the loop {loop.name} cannot be counted, since its length is "
            "unknown. Give tf.while_loop a constant maximum_iterations."
        )
    return turns


def _operations(op: tf.Operation) -> int:
    """A convolution counts by the textbook, and not with the padding that TensorFlow adds to it."""
    if op.type in _TRANSPOSED and all(x.shape.is_fully_defined() for x in op.inputs[1:]):
        _, kernel, given = op.inputs
        if (dilated := _among_reshaped(given, "SpaceToBatchND", lambda x: [x.op])) is not None:
            given = dilated.inputs[0]
        return 2 * math.prod(given.shape) * math.prod(kernel.shape[:-1])
    count = profiled_operations(op)
    if op.type.startswith(("Conv", "DepthwiseConv")):
        # TensorFlow dilates by cutting a padded input into pieces, and crops their results.
        joined = _among_reshaped(op.outputs[0], "BatchToSpaceND", lambda x: x.consumers())
        return count if joined is None else count * _entries(joined) // _entries(op)
    return count


def _among_reshaped(
    tensor: tf.Tensor, kind: str, neighbours: Callable[[tf.Tensor], Sequence[tf.Operation]]
) -> tf.Operation | None:
    """The op of this kind that is next to `tensor`, or is apart from it only by reshaping."""
    for op in neighbours(tensor):
        if op.type == kind:
            return op
        if op.type in _RESHAPING:
            beyond = op.inputs[0] if op is tensor.op else op.outputs[0]
            return _among_reshaped(beyond, kind, neighbours)
    return None


def profiled_operations(op: tf.Operation) -> int:
    """Counts an op's operations as TensorFlow runs it."""
    is_heavy = _HEAVY.search(op.type)
    if is_heavy and not all(each.shape.is_fully_defined() for each in (*op.inputs, *op.outputs)):
        raise ValueError(f"The operations of {op.name} cannot be counted: its size is not fixed.")
    if op.type == "Einsum":
        return _of_einsum(op)
    if op.type.startswith("BatchMatMul"):  # The profiler overlooks that it may transpose.
        return 2 * op.inputs[0].shape[-2 if op.get_attr("adj_x") else -1] * _entries(op)
    try:
        count = ops.get_stats_for_node_def(op.graph, op.node_def, "flops").value
    except ValueError:  # A shape or a data format that the formula does not take.
        count = None
    if count is None and is_heavy:
        raise ValueError(f"TensorFlow's profiler cannot count {op.name}, which is a {op.type}.")
    return int(count or 0)


def _of_einsum(op: tf.Operation) -> int:
    """Counts an einsum like a product: two for each entry of the result and term of its sum."""
    operands, result = op.get_attr("equation").decode().split("->")
    summed: dict[str, int] = {}
    for letters, tensor in zip(operands.split(","), op.inputs, strict=True):
        first, _, last = letters.partition("...")
        sizes = [
            *zip(first, tensor.shape, strict=False),
            *zip(last[::-1], tensor.shape[::-1], strict=False),
        ]
        summed |= {letter: size for letter, size in sizes if letter not in result}
    return len(op.inputs) * _entries(op) * math.prod(summed.values())


def _entries(op: tf.Operation) -> int:
    return math.prod(op.outputs[0].shape)
