"""Writes the graph of a `ClientLoop`: a pass's graphs, as the body of a loop over clients."""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tff_fl._internal import private_api
from tff_fl.runtime import array_batches
from tff_fl.runtime.function_defs import (
    NoShortcut,
    Writer,
    call_attributes,
    is_pure,
    keep_nodes,
    new_function,
    node_name,
    reference_to,
    rename_tensors,
    set_results,
    turn_into_no_op,
    typed_outputs,
    unknown_shapes,
)
from tff_fl.runtime.inlining import drop_identities, inline_calls
from tff_fl.runtime.schedule import GraphPart
from tff_fl.runtime.steps import Slots

# oneDNN has kernels for these too, and they give the same bits as TensorFlow's.
_EXACT = {"Add", "AddV2", "Cast", "ConcatV2", "Identity", "Maximum", "Mul", "Pad", "Reshape"}
_EXACT |= {"Slice", "Sub", "Transpose"}
_NEED_NEW_VARIABLES = ("ResourceGather", "ResourceScatter", "ResourceSparse", "VarIs", "Destroy")


class Layout(NamedTuple):
    """The graph takes a count, `totals`, `shared`, `columns` and each dataset's arrays."""

    parts: list[GraphPart]
    totals: Slots
    new_totals: Slots  # These and `outputs`, of the last client, are the graph's results.
    outputs: Slots
    shared: Slots
    columns: Slots  # The clients' own tensors, each stacked.
    datasets: dict[int, tuple[tf.TensorSpec, ...]]
    has_pixels: bool  # Whether each dataset's first array comes as bytes.


def is_exact(op: str) -> bool:
    """Whether the op is pure, and gives the same bits in a loop as outside, where oneDNN acts."""
    return is_pure(op) and (op in _EXACT or not private_api.has_onednn_form(op))


def to_functions(layout: Layout, name: str) -> list[Any]:
    """Returns the loop's `FunctionDef`s, or raises `NoShortcut`."""
    functions, callees = [], []
    types: dict[int, tf.DType] = {}
    for number, part in enumerate(layout.parts):
        functions += part.graph.functions(f"{name}_{number}")
        callees.append(functions[-1])
        signature = functions[-1].signature
        if len(signature.input_arg) > len(part.inputs):  # It needs a session token for each client.
            raise NoShortcut
        ends = (end.type for end in (*signature.input_arg, *signature.output_arg))
        types.update(zip(part.inputs + part.outputs, map(tf.as_dtype, ends), strict=True))
    types.update(zip(layout.totals, (types[slot] for slot in layout.new_totals), strict=True))

    given = layout.totals + layout.shared + layout.columns
    array_types = [[tf.int32] * 3 + [s.dtype for s in specs] for specs in layout.datasets.values()]
    for dtypes in array_types if layout.has_pixels else ():
        dtypes[3] = tf.uint8
    main_types = [tf.int32, *(types[s] for s in given), *(t for each in array_types for t in each)]
    main, (count, *arguments) = new_function(name, [t.as_datatype_enum for t in main_types])
    loop, outside = _Loop(f"{name}_loop", count, Writer(main, "main")), iter(arguments)
    write = loop.write
    tensors = {slot: loop.carry(next(outside), types[slot]) for slot in given}
    for slot in layout.columns:
        tensors[slot] = write.gather(tensors[slot], loop.turn, types[slot])
    for slot, dtypes in zip(layout.datasets, array_types, strict=True):
        firsts, *arrays = (next(outside) for _ in dtypes)
        joined = loop.before("OptionalFromValue", *arrays, Toutput_types=dtypes[1:])
        firsts, joined = loop.carry(firsts, tf.int32), loop.carry(joined, tf.variant)
        bounds = [write.gather(firsts, at, tf.int32) for at in (loop.turn, loop.next_turn)]
        tensors[slot] = array_batches.write_cursor(write, *bounds, joined)

    for callee, part in zip(callees, layout.parts, strict=True):
        inputs = (tensors[slot] for slot in part.inputs)
        outputs = write.outputs("StatefulPartitionedCall", *inputs, **call_attributes(callee))
        tensors.update(zip(part.outputs, outputs, strict=True))
        set_results(loop.body, [], [], node_name(outputs[0]))
    results = [tensors[slot] for slot in layout.totals]
    for slot in layout.outputs:
        nothing = loop.before.constant(np.zeros(0, types[slot].as_numpy_dtype), types[slot])
        results.append(loop.carry(nothing, types[slot]))
    for carried, slot in zip(results, layout.new_totals + layout.outputs, strict=True):
        loop.body.ret[f"next_{carried}"] = tensors[slot]

    functions.append(loop.body)
    inline_calls(functions)
    array_batches.read_cursors(
        functions, [tensors[slot] for slot in layout.datasets], layout.has_pixels
    )
    ops = {node.op for function in functions for node in function.node_def}
    if any(op.startswith("Inplace") for op in ops):  # It could change what all clients share.
        raise NoShortcut
    # A graph fills its variables before it reads them, so one set serves client after client.
    # But one from which single rows were read would copy every value that it is given.
    reuses = not any(op.startswith(_NEED_NEW_VARIABLES) for op in ops)
    loop.hoist(main, [tensors[slot] for slot in layout.shared], ["VarHandleOp"] * reuses)
    for function in functions:
        drop_identities(function)
    for slot in layout.totals:
        loop.add_rows_in_place(tensors[slot])
    condition, finals = loop.finish()
    result_types = [types[slot].as_datatype_enum for slot in layout.totals + layout.outputs]
    set_results(main, [finals[carried] for carried in results], result_types)
    return [*functions, condition, main]


class _Loop:
    """Writes a `While` of `count` turns. `before` adds ops before it, and `write` to its body."""

    def __init__(self, name: str, count: str, before: Writer) -> None:
        self._name, self.before = name, before
        self.body, _ = new_function(f"{name}_body", [])
        self.write = Writer(self.body, "loop")
        self._starts: dict[str, str] = {}
        self.turn = self.carry(before.constant(0), tf.int32)
        self.carry(count, tf.int32)
        self.next_turn = self.write("AddV2", self.turn, self.write.constant(1), T=tf.int32)
        self.body.ret[f"next_{self.turn}"] = self.next_turn

    def carry(self, start: str, dtype: tf.DType) -> str:
        """Passes a tensor into the body. It stays the same, unless `next_<its name>` is set."""
        name, signature = f"carried_{len(self._starts)}", self.body.signature
        signature.input_arg.add(name=name, type=dtype.as_datatype_enum)
        signature.output_arg.add(name=f"next_{name}", type=dtype.as_datatype_enum)
        self.body.ret[f"next_{name}"], self._starts[name] = name, start
        return name

    def hoist(self, outer: Any, fixed: list[str], further_ops: list[str]) -> None:
        """Moves before the loop what pure or `further_ops` make of the `fixed` tensors alone."""
        known = set(fixed)
        moved: dict[str, Any] = {}
        waiting = [
            node for node in self.body.node_def if is_exact(node.op) or node.op in further_ops
        ]
        while ready := [n for n in waiting if known.issuperset(map(node_name, n.input))]:
            moved.update((node.name, node) for node in ready)
            known.update(moved)
            waiting = [node for node in waiting if node.name not in moved]
        for source in moved.values():
            node = outer.node_def.add()
            node.CopyFrom(source)
            node.input[:] = [self._starts.get(tensor, tensor) for tensor in source.input]
        # In the body a constant costs less than one more argument.
        gone = {name for name, node in moved.items() if node.op != "Const" or node.input}
        gone -= set(self.body.control_ret.values())
        staying = [node for node in self.body.node_def if node.name not in gone]
        read = {tensor for node in staying for tensor in node.input} | set(self.body.ret.values())
        carried = {
            tensor: self.carry(tensor, tf.as_dtype(dtype))
            for name in sorted(gone)
            for tensor, dtype in typed_outputs(moved[name], {})
            if tensor in read
        }
        for node in staying:
            node.input[:] = [t for t in node.input if t[0] != "^" or t[1:] not in gone]
        keep_nodes(self.body, {node.name for node in staying})
        rename_tensors(self.body, carried)

    def add_rows_in_place(self, total: str) -> None:
        """Spares the copy of a carried sum in each turn, if the body only scatters rows into it."""
        nodes = {node.name: node for node in self.body.node_def}
        readers = [node for node in nodes.values() if total in node.input]
        if [node.op for node in readers] != ["TensorScatterAdd"]:
            return
        (add,), made = readers, f"{readers[0].name}:output:0"
        places, dtype = nodes.get(node_name(add.input[1])), tf.as_dtype(add.attr["T"].type)
        shape = nodes.get(node_name(places.input[1])) if places and places.op == "Reshape" else None
        if not (
            shape is not None
            and shape.op == "Const"
            and tf.make_ndarray(shape.attr["value"].tensor).tolist() == [-1, 1]
            and (dtype, add.attr["Tindices"].type) == (tf.float32, tf.int32)
            and [tensor for tensor in add.input if tensor == total] == add.input[:1]
            and total not in self.body.ret.values()
        ):
            return
        write, zero = self.write, self.write.constant(0)
        length = write.gather(write("Shape", total, T=dtype), zero, tf.int32)
        every = write("Range", zero, length, write.constant(1), Tidx=tf.int32)
        flat = write("Reshape", add.input[1], write.constant([-1]), T=tf.int32)
        rows = write.gather(every, flat, tf.int32)  # `InplaceAdd` would take any row number.
        rename_tensors(self.body, {made: write("InplaceAdd", total, rows, *add.input[2:], T=dtype)})
        turn_into_no_op(add)
        self._starts[total] = self.before("DeepCopy", self._starts[total], T=dtype)

    def finish(self) -> tuple[Any, dict[str, str]]:
        """Adds the loop. Returns its condition, and the last value of each carried tensor."""
        types = [argument.type for argument in self.body.signature.input_arg]
        condition, (turn, count, *_) = new_function(f"{self._name}_condition", types)
        goes_on = Writer(condition, "loop")("Less", turn, count, T=tf.int32)
        set_results(condition, [goes_on], [tf.bool.as_datatype_enum])
        finals = self.before.outputs(
            "While",
            *self._starts.values(),
            T=types,
            cond=reference_to(condition),
            body=reference_to(self.body),
            parallel_iterations=1,
            output_shapes=unknown_shapes(len(types)),
            **private_api.AS_TRACED_LOOPS,
        )
        return condition, dict(zip(self._starts, finals, strict=True))
