"""Flattens a TFF computation into steps, by evaluating it once on slot numbers.

TFF's language has neither branches nor recursion, so every lambda can be inlined. While compiling,
a leaf is a slot, a struct is a tuple and a function is a Python callable.
"""

import functools
import hashlib
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff
import tree

from tff_fl.runtime import graph_import, stacked_select, steps
from tff_fl.runtime.graph import Graph
from tff_fl.runtime.sequences import ElementOrder

# These only change a value's placement. A slot that no client wrote serves every client.
_MOVES = (
    "federated_broadcast",
    "federated_value_at_clients",
    "federated_value_at_server",
    "federated_zip_at_clients",
    "federated_zip_at_server",
)
# Equal graphs load once, and unload when the last computation that uses them goes.
_GRAPHS: weakref.WeakValueDictionary[bytes, Graph] = weakref.WeakValueDictionary()


class Dataflow(NamedTuple):
    """A computation as steps in order. A slot in `at_clients` has a value for each client."""

    parameters: steps.Slots
    steps: list[steps.Step]
    results: steps.Slots
    at_clients: set[int]


def flatten(computation: tff.Computation, functions: list[tff.Computation]) -> Dataflow:
    """Compiles `computation`, given the computations that stand in its argument."""
    compiler = _Compiler()
    signature = computation.type_signature
    if tff.types.contains(signature.result, lambda part: isinstance(part, tff.FunctionType)):
        raise _refusal("a computation that returns a function")
    argument = compiler.parameter(signature.parameter, iter(functions))
    results = _leaves(compiler.load(computation)(argument))
    parameters = tuple(leaf for leaf in _leaves(argument) if isinstance(leaf, int))
    return Dataflow(parameters, _live(compiler.steps, results)[0], results, compiler.at_clients)


class _Compiler:
    def __init__(self) -> None:
        self.steps: list[steps.Step] = []
        self.at_clients: set[int] = set()
        self._numbers = itertools.count()
        self._in_client = False
        self._in_function = False
        # For the sequence of a `federated_select` of one key, what emits its element instead.
        self._lone_elements: dict[int, Callable[[], Any]] = {}
        # For that of one which only gathers, its length, and what emits all its elements stacked.
        self._stacks: dict[int, tuple[int, Callable[[], Any]]] = {}

    def load(self, computation: Any) -> Callable[[Any], Any]:
        # Sums, means, minima and maxima become federated_aggregate, as on the stock runtime.
        block, _ = tff.tensorflow.replace_intrinsics_with_bodies(computation.to_building_block())
        return self._evaluate(block, {})

    def parameter(self, value_type: Any, functions: Iterator[tff.Computation]) -> Any:
        if isinstance(value_type, tff.FunctionType):
            return self.load(next(functions))
        if isinstance(value_type, tff.StructType):
            return tuple(self.parameter(field, functions) for field in value_type)
        value = self._new(value_type)
        if isinstance(value_type, tff.FederatedType) and not value_type.all_equal:
            self.at_clients.update(_leaves(value))
        return value

    def _new(self, value_type: Any) -> Any:
        if value_type is None:
            return ()
        if isinstance(value_type, tff.FederatedType):
            return self._new(value_type.member)
        if isinstance(value_type, tff.StructType):
            return tuple(self._new(field) for field in value_type)
        if isinstance(value_type, tff.TensorType | tff.SequenceType):
            return next(self._numbers)
        raise _refusal(f"a value of type {value_type} in this position")

    def _emit(self, kind: type[steps.Step], inputs: Any, result_type: Any, *fields: Any) -> Any:
        result = self._new(result_type)
        self.steps.append(kind(_leaves(inputs), _leaves(result), *fields))
        if self._in_client:
            self.at_clients.update(_leaves(result))
        return result

    def _evaluate(self, block: Any, scope: dict[str, Any]) -> Any:
        if isinstance(block, tff.framework.Reference):
            return scope[block.name]
        if isinstance(block, tff.framework.Selection):
            return self._evaluate(block.source, scope)[block.as_index()]
        if isinstance(block, tff.framework.Struct):
            return tuple(self._evaluate(field, scope) for field in block.children())
        if isinstance(block, tff.framework.Call):
            function = self._evaluate(block.function, scope)
            return function(() if block.argument is None else self._evaluate(block.argument, scope))
        if isinstance(block, tff.framework.Lambda):
            return lambda x: self._evaluate(block.result, scope | {block.parameter_name: x})
        if isinstance(block, tff.framework.Block):
            for name, value in block.locals:
                # A scope per name: a lambda must not see a later local that shadows one of its own.
                scope = scope | {name: self._evaluate(value, scope)}
            return self._evaluate(block.result, scope)
        if isinstance(block, tff.framework.Literal):
            value = tf.constant(block.value, block.type_signature.dtype)
            return self._emit(steps.Constant, (), block.type_signature, value)
        if isinstance(block, tff.framework.CompiledComputation):
            return functools.partial(self._call_graph, _graph(block.proto), block.type_signature)
        if isinstance(block, tff.framework.Intrinsic):
            if block.uri.startswith("federated_secure_"):
                return self.load(_in_the_clear(block))
            return functools.partial(self._call_intrinsic, block.uri, block.type_signature)
        raise _refusal(f"a tff.framework.{type(block).__name__} block")

    def _call_graph(self, graph: Graph, signature: Any, argument: Any) -> Any:
        def sequences(value_type: Any) -> dict[int, Any]:
            types = [] if value_type is None else tff.structure.flatten(value_type)
            return {i: t.element for i, t in enumerate(types) if isinstance(t, tff.SequenceType)}

        element = (
            self._in_client and isinstance(argument, int) and self._lone_elements.get(argument)
        )
        if element and (positions := graph_import.unwrapped_positions(graph.source)):
            parts = _leaves(element())
            return tree.unflatten_as(self._new(signature.result), [parts[i] for i in positions])
        leaves, inputs = list(_leaves(argument)), sequences(signature.parameter)
        for at in sorted(inputs, reverse=True) if self._in_client else ():
            length, stacks = self._stacks.get(leaves[at], (0, None))
            if stacks and (changed := stacked_select.taking_stacks(graph, at, length)):
                graph, given = changed, _leaves(stacks())
                leaves[at : at + 1] = given
                inputs = {i + (i > at) * (len(given) - 1): t for i, t in inputs.items() if i != at}
        outputs = tuple(
            (i, ElementOrder.inside_computation(t)) for i, t in sequences(signature.result).items()
        )
        fields = graph, tuple(inputs), outputs
        return self._emit(steps.CallGraph, tuple(leaves), signature.result, *fields)

    def _call_intrinsic(self, uri: str, signature: Any, argument: Any) -> Any:
        if uri.startswith("federated_") and (self._in_client or self._in_function):
            raise _refusal(f"{uri} inside the function of another intrinsic")
        if uri in _MOVES:
            return argument
        match uri:
            case "federated_apply" | "federated_map_all_equal":
                return argument[0](argument[1])
            case "federated_eval_at_server":
                return argument(())
            case "federated_map":
                return self._at_each_client(lambda: argument[0](argument[1]))
            case "federated_eval_at_clients":
                return self._at_each_client(lambda: argument(()))
            case "federated_aggregate":
                value, zero, accumulate, merge, report = argument
                types = signature.parameter
                folding = self._function(accumulate, types[2]), self._function(merge, types[3])
                return report(
                    self._emit(steps.Fold, value, types[2].result, _leaves(zero), *folding)
                )
            case "federated_select":
                return self._select(signature, argument)
            case "sequence_map":
                function = self._function(argument[0], signature.parameter[0])
                layout = ElementOrder.inside_computation(signature.result.element)
                return self._emit(
                    steps.SequenceMap, argument[1], signature.result, function, layout
                )
            case "sequence_reduce":
                function = self._function(argument[2], signature.parameter[2])
                return self._emit(steps.SequenceReduce, argument[:2], signature.result, function)
            case "sequence_sum":
                return self.load(_sequence_sum(signature.parameter))(argument)
        raise _refusal(f"the intrinsic {uri}")

    def _select(self, signature: Any, argument: Any) -> int:
        """Emits a `federated_select`, and notes the shortcuts that its readers may take."""
        keys, max_key, server, select_fn = argument
        select = self._function(select_fn, signature.parameter[3])
        element = signature.result.member.element
        # The stock runtime lays these elements out in the type's order, names or not.
        layout = ElementOrder.of(element, sort_names=False)
        sequence = self._at_each_client(
            lambda: self._emit(steps.Select, argument[:3], signature.result, select, layout)
        )
        (length,) = signature.parameter[0].member.shape
        if length == 1:
            self._lone_elements[sequence] = lambda: select_fn(
                (server, self.load(_lone_key())((keys, max_key)))
            )
        if layout == ElementOrder.of(element) and (graph := stacked_select.of_all_keys(select)):

            def stacks() -> Any:
                checked = self.load(_checked_keys(length))((keys, max_key))
                return self._emit(steps.CallGraph, (server, checked), element, graph, (), ())

            self._stacks[sequence] = length, stacks
        return sequence

    def _at_each_client(self, work: Callable[[], Any]) -> Any:
        self._in_client = True
        result = work()
        self._in_client = False
        return result

    def _function(self, function: Callable[[Any], Any], signature: Any) -> steps.Function:
        outer = self.steps, self._in_function
        self.steps, self._in_function = [], True
        argument = self._new(signature.parameter)
        results = _leaves(function(argument))
        body, reads = _live(self.steps, results)
        self.steps, self._in_function = outer
        parameters = _leaves(argument)
        return steps.Function(parameters, tuple(body), results, tuple(reads - set(parameters)))


def _leaves(value: Any) -> tuple[Any, ...]:
    return tuple(tree.flatten(value))


def _live(program: list[steps.Step], results: steps.Slots) -> tuple[list[steps.Step], set[int]]:
    """The steps that `results` depend on, and the slots that must be filled beforehand."""
    needed = set(results)
    kept = []
    for step in reversed(program):
        if not needed.isdisjoint(step.outputs):
            kept.append(step)
            needed = needed.difference(step.outputs) | step.reads
    return kept[::-1], needed


def _graph(proto: Any) -> Graph:
    if (kind := proto.WhichOneof("computation")) != "tensorflow":
        raise _refusal(f"a computation of kind {kind!r}")
    digest = hashlib.sha256(proto.tensorflow.SerializeToString()).digest()
    return _GRAPHS.setdefault(digest, Graph(graph_import.to_functions, proto.tensorflow))


def _in_the_clear(intrinsic: tff.framework.Intrinsic) -> tff.Computation:
    """TFF's own simulation of a secure intrinsic: its arithmetic and checks, with no secrecy."""
    alone = tff.framework.ConcreteComputation.from_building_block(intrinsic)
    return tff.backends.test.replace_secure_intrinsics_with_bodies(alone)


@functools.cache
def _lone_key() -> tff.Computation:
    types = tff.TensorType(np.int32, [1]), np.int32
    return tff.tensorflow.computation(lambda keys, limit: _in_range(keys[0], limit), *types)


@functools.cache
def _checked_keys(length: int) -> tff.Computation:
    def checked(keys: tf.Tensor, max_key: tf.Tensor) -> tf.Tensor:
        lowest = tf.reduce_min(keys)
        suspect = tf.where(lowest < 0, lowest, tf.reduce_max(keys))
        with tf.control_dependencies([_in_range(suspect, max_key)]):
            return tf.identity(keys)

    return tff.tensorflow.computation(checked, tff.TensorType(np.int32, [length]), np.int32)


def _in_range(key: tf.Tensor, max_key: tf.Tensor) -> tf.Tensor:
    message = ["federated_select's keys must be from 0 to max_key; key and max_key:", key, max_key]
    with tf.control_dependencies([tf.Assert((key >= 0) & (key <= max_key), message)]):
        return tf.identity(key)


def _sequence_sum(sequence_type: tff.SequenceType) -> tff.Computation:
    element = sequence_type.element

    @tff.tensorflow.computation
    def zero() -> Any:
        return tff.types.structure_from_tensor_type_tree(
            lambda leaf: tf.zeros(leaf.shape, leaf.dtype), element
        )

    @tff.tensorflow.computation(element, element)
    def add(total: Any, value: Any) -> Any:
        sums = map(tf.add, tff.structure.flatten(total), tff.structure.flatten(value))
        return tff.structure.pack_sequence_as(total, list(sums))

    return tff.federated_computation(lambda x: tff.sequence_reduce(x, zero(), add), sequence_type)


def _refusal(what: str) -> NotImplementedError:
    return NotImplementedError(f"This runtime cannot run {what}. Use one of TFF's own contexts.")
