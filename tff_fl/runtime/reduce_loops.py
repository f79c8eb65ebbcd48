"""Rewrites `dataset.reduce` as a loop over an iterator.

TensorFlow compiles the function of a `ReduceDataset` op anew each time the op runs, which is once
per client in TFF's own algorithms. It compiles the body of a loop once.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from tff_fl.runtime.function_defs import (
    add_node,
    call_attributes,
    new_function,
    reference_to,
    set_results,
    shape_list,
    type_list,
)

_VARIANT = tf.variant.as_datatype_enum
_RESOURCE = tf.resource.as_datatype_enum


def rewrite(functions: Sequence[Any], prefix: str) -> list[Any]:
    """Changes the `FunctionDef`s in place, and returns the new ones that they now call."""
    by_name = {function.signature.name: function for function in functions}
    numbers = itertools.count()
    added = []
    for function in functions:
        for node in function.node_def:
            if node.op == "ReduceDataset":
                loop = _loop(node.attr, by_name, f"{prefix}_loop_{next(numbers)}")
                _replace_by_call(node, loop[-1], function)
                added += loop
    return added


def _loop(reduce: Mapping[str, Any], by_name: Mapping[str, Any], name: str) -> list[Any]:
    """A condition, a body, and a function with the op's inputs and outputs."""
    step = by_name[reduce["f"].func.name]
    state, captured = list(reduce["Tstate"].list.type), list(reduce["Targuments"].list.type)
    element = range(len(state), len(step.signature.input_arg) - len(captured))
    element_types = [step.signature.input_arg[i].type for i in element]
    element_attributes = {
        "output_types": type_list(element_types),
        "output_shapes": shape_list([_argument_shape(step, i) for i in element]),
    }
    carried = [_RESOURCE, _VARIANT, *state, *captured]

    condition, (_, upcoming, *_) = new_function(f"{name}_condition", carried)
    add_node(condition, "has", "OptionalHasValue", [upcoming], {})
    set_results(condition, ["has:has_value:0"], [tf.bool.as_datatype_enum], "has")

    body, (iterator, upcoming, *rest) = new_function(f"{name}_body", carried)
    totals, constants = rest[: len(state)], rest[len(state) :]
    add_node(body, "element", "OptionalGetValue", [upcoming], element_attributes)
    inputs = [*totals, *(f"element:components:{i}" for i in range(len(element))), *constants]
    add_node(body, "step", "StatefulPartitionedCall", inputs, call_attributes(step))
    add_node(body, "next", "IteratorGetNextAsOptional", [iterator, "^step"], element_attributes)
    totals = [f"step:output:{i}" for i in range(len(state))]
    set_results(body, [iterator, "next:optional:0", *totals, *constants], carried, "next")

    main, (dataset, *rest) = new_function(name, [_VARIANT, *state, *captured])
    iterator = "iterator:handle:0"
    add_node(main, "iterator", "AnonymousIteratorV3", [], element_attributes)
    add_node(main, "start", "MakeIterator", [dataset, iterator], {})
    add_node(main, "first", "IteratorGetNextAsOptional", [iterator, "^start"], element_attributes)
    loop_attributes = {
        "T": type_list(carried),
        "cond": reference_to(condition),
        "body": reference_to(body),
        "parallel_iterations": tf.compat.v1.AttrValue(i=1),
    }
    add_node(main, "loop", "While", [iterator, "first:optional:0", *rest], loop_attributes)
    set_results(main, [f"loop:output:{2 + i}" for i in range(len(state))], state, "loop")
    return [condition, body, main]


def _replace_by_call(node: Any, callee: Any, owner: Any) -> None:
    node.op = "StatefulPartitionedCall"
    node.ClearField("attr")
    node.ClearField("experimental_type")
    for key, value in call_attributes(callee).items():
        node.attr[key].CopyFrom(value)
    renamed = {
        f"{node.name}:components:{i}": f"{node.name}:output:{i}"
        for i in range(len(callee.signature.output_arg))
    }
    for consumer in owner.node_def:
        consumer.input[:] = [renamed.get(tensor, tensor) for tensor in consumer.input]
    for key, tensor in list(owner.ret.items()):
        owner.ret[key] = renamed.get(tensor, tensor)


def _argument_shape(function: Any, index: int) -> Any:
    if index in function.arg_attr and "_output_shapes" in function.arg_attr[index].attr:
        return function.arg_attr[index].attr["_output_shapes"].list.shape[0]
    return tf.TensorShape(None).as_proto()
