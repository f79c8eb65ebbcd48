"""Has a graph cut its batches from arrays, where it would iterate over a `tf.data` dataset.

Starting an iterator costs more than a small client's training. So a dataset, an iterator's state
and an element all become a *cursor*: an optional that holds the number of a batch, the number at
which the client's batches stop, and the arrays. That is a variant tensor, as a dataset is, so no
function's signature changes. An iterator becomes a variable that holds a cursor.
"""

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import tree

from tff_fl._internal import private_api
from tff_fl._internal.datasets import Batches
from tff_fl.runtime.function_defs import (
    BRANCHES,
    CALLS,
    LOOPS,
    NoShortcut,
    Writer,
    arguments_of,
    callees,
    data_inputs,
    node_name,
    rename_tensors,
    results_of,
    turn_into_no_op,
    unknown_shapes,
)

_CURSOR = [tf.int32, tf.int32, tf.variant]
_MAKERS = ("AnonymousIteratorV3", "IteratorGetNextAsOptional")
_READERS = ("MakeIterator", "IteratorGetNextAsOptional", "OptionalHasValue", "OptionalGetValue")
_PASSING = ("Identity", "IdentityN", *CALLS, *LOOPS, *BRANCHES)

Tensor = tuple[str, str]  # The names of a function and of a tensor in it.


def arrays_of(clients: Sequence[Batches], take: Callable[[np.ndarray], Any]) -> list[np.ndarray]:
    """Lays out the batches of clients that share their examples, for `write_cursor`.

    Returns the number of each client's first batch, each batch's first place in the order, the
    order, and the examples' arrays. The first two have one more entry, for the end.
    """
    firsts, bounds, orders, rows, places = [0], [], [], 0, 0
    for client in clients:
        bounds += client.starts(places)
        firsts.append(len(bounds))
        orders.append(client.order + rows if rows else client.order)
        rows, places = rows + len(client.rows), places + len(client.order)
    taken = take(np.concatenate([client.rows for client in clients]))
    return [
        np.array(firsts, np.int32),
        np.array([*bounds, places], np.int32)[:, np.newaxis],
        np.concatenate(orders, dtype=np.int32),
        *tree.flatten(taken),
    ]


def write_cursor(write: Writer, first: str, stop: str, arrays: str, *waits: str) -> str:
    """Adds a cursor. `arrays` is an optional of all but the first result of `arrays_of`."""
    return write("OptionalFromValue", first, stop, arrays, *waits, Toutput_types=_CURSOR)


def read_cursors(functions: list[Any], cursors: Sequence[str], has_pixels: bool) -> None:
    """Changes all ops that read these tensors of the last function, which stand for datasets.

    With `has_pixels`, an element's first array comes as bytes, and is divided by 255 here. Raises
    `NoShortcut` unless the functions do nothing with them but iterate.
    """
    given = {(functions[-1].signature.name, cursor) for cursor in cursors}
    changed = _Links(functions).nodes_to_change(given)
    for function in functions:
        renamed = {}
        for node in list(function.node_def):
            if (function.signature.name, node.name) in changed:
                renamed.update(_replace(node, Writer(function, node.name), has_pixels))
        rename_tensors(function, renamed)


def _replace(node: Any, write: Writer, has_pixels: bool) -> dict[str, str]:
    """Adds ops that do the node's work, which then only waits for them. Maps its outputs."""
    inputs = data_inputs(node)
    waits, outputs = node.input[len(inputs) :], {}

    def opened(optional: str, types: list[Any]) -> list[str]:
        attributes = {"output_types": types, "output_shapes": unknown_shapes(len(types))}
        return write.outputs("OptionalGetValue", optional, *waits, **attributes)

    def after(number: str) -> str:
        return write("AddV2", number, write.constant(1), T=tf.int32)

    if node.op == "AnonymousIteratorV3":
        name = tf.compat.v1.AttrValue(s=private_api.ANONYMOUS_RESOURCE)
        scalar = tf.compat.v1.AttrValue(shape={})
        last = write("VarHandleOp", *waits, dtype=tf.variant, shape=scalar, shared_name=name)
        outputs["handle:0"] = last
    elif node.op == "MakeIterator":
        last = write("AssignVariableOp", inputs[1], inputs[0], *waits, dtype=tf.variant)
    elif node.op == "IteratorGetNextAsOptional":
        cursor = write("ReadVariableOp", inputs[0], *waits, dtype=tf.variant)
        number, stop, arrays = opened(cursor, _CURSOR)
        moved = write_cursor(write, after(number), stop, arrays)
        last = write("AssignVariableOp", inputs[0], moved, dtype=tf.variant)
        outputs["optional:0"] = write("Identity", cursor, last, T=tf.variant)
    else:
        number, stop, arrays = opened(inputs[0], _CURSOR)
        last = has_value = write("Less", number, stop, T=tf.int32)
        if node.op == "OptionalHasValue":
            outputs["has_value:0"] = has_value
        else:
            types = list(map(tf.as_dtype, node.attr["output_types"].list.type))
            types[0] = tf.uint8 if has_pixels else types[0]
            bounds, order, *parts = opened(arrays, [tf.int32, tf.int32, *types])
            # Past the end it must fail, and not read the next client's batch.
            number = write("SelectV2", has_value, number, write.constant(-1), T=tf.int32)
            ends = [write.gather(bounds, at, tf.int32) for at in (number, after(number))]
            ones = write.constant([1])
            last = write("StridedSlice", order, *ends, ones, T=tf.int32, Index=tf.int32)
            for i, (part, dtype) in enumerate(zip(parts, types, strict=True)):
                outputs[f"components:{i}"] = write.gather(part, last, dtype)
            if has_pixels:
                real = write("Cast", outputs["components:0"], SrcT=tf.uint8, DstT=tf.float32)
                divisor = write.constant(255, tf.float32)
                outputs["components:0"] = write("RealDiv", real, divisor, T=tf.float32)
    turn_into_no_op(node)
    node.input.append(f"^{node_name(last)}")
    return {f"{node.name}:{output}": tensor for output, tensor in outputs.items()}


class _Use(NamedTuple):
    op: str
    node: str


class _Links:
    """Knows which tensors must be cursors together, across calls, loops and branches."""

    def __init__(self, functions: list[Any]) -> None:
        self._by_name = {function.signature.name: function for function in functions}
        self._linked: dict[Tensor, list[Tensor]] = collections.defaultdict(list)
        self._readers: dict[Tensor, list[_Use]] = collections.defaultdict(list)
        self._ops = {(name, n.name): n.op for name, f in self._by_name.items() for n in f.node_def}
        # The functions whose callers are not all followed.
        self._opaque = {name for name, f in self._by_name.items() if "api_implements" in f.attr}
        self._main = functions[-1]
        for name, function in self._by_name.items():
            for node in function.node_def:
                inputs = [(name, tensor) for tensor in data_inputs(node)]
                for one, other in self._pairs(name, node, inputs):
                    self._linked[one].append(other)
                    self._linked[other].append(one)
                if node.op not in _PASSING:
                    self._opaque.update([node.op], (each.name for each in callees(node.attr)))
                    for tensor in inputs:
                        self._readers[tensor].append(_Use(node.op, node.name))

    def nodes_to_change(self, given: set[Tensor]) -> set[tuple[str, str]]:
        found, waiting = set(given), list(given)
        while waiting:
            linked = set(self._linked[waiting.pop()]) - found
            found |= linked
            waiting += linked
        main = self._main.signature.name
        ends = {(main, tensor) for tensor in (*arguments_of(self._main), *results_of(self._main))}
        changed: set[tuple[str, str]] = set()
        for function, tensor in found:
            uses, maker = self._readers[function, tensor], node_name(tensor)
            op = self._ops.get((function, maker))  # None for an argument.
            is_known = op is None or op in _PASSING + _MAKERS or (function, tensor) in given
            if not is_known or function in self._opaque or (function, tensor) in ends:
                raise NoShortcut
            if any(use.op not in _READERS for use in uses):
                raise NoShortcut
            changed.update((function, use.node) for use in uses)
            changed.update([(function, maker)] * (op in _MAKERS))
        return changed

    def _pairs(
        self, owner: str, node: Any, inputs: list[Tensor]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        def outputs(count: int) -> list[Tensor]:
            return [(owner, f"{node.name}:output:{i}") for i in range(count)]

        if node.op == "MakeIterator":
            yield inputs[0], inputs[1]
        if node.op == "IteratorGetNextAsOptional":
            yield inputs[0], (owner, f"{node.name}:optional:0")
        if node.op in ("Identity", "IdentityN", *LOOPS):
            yield from zip(inputs, outputs(len(inputs)), strict=True)
        for callee in callees(node.attr) if node.op in _PASSING else ():
            function, given = self._by_name[callee.name], inputs[node.op in BRANCHES :]
            yield from zip(given, ((callee.name, a) for a in arguments_of(function)), strict=True)
            if not (node.op in LOOPS and callee.name == node.attr["cond"].func.name):
                results = [(callee.name, tensor) for tensor in results_of(function)]
                yield from zip(results, outputs(len(results)), strict=True)
