"""Turns the graph of a TFF computation into functions that many threads can call at once."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tff_fl._internal import private_api
from tff_fl.runtime.function_defs import (
    add_node,
    call_attributes,
    callees,
    new_function,
    node_name,
    reference_to,
    rename_tensors,
    set_results,
    shape_list,
    type_list,
    typed_outputs,
)

INPUT_PREFIX = "tff_fl_input_"
# Ops whose state outlives a call, each with its twin whose state does not.
_ANONYMOUS_TWINS = {
    "HashTableV2": "AnonymousHashTable",
    "IteratorV2": "AnonymousIteratorV3",
    "MutableDenseHashTableV2": "AnonymousMutableDenseHashTable",
    "MutableHashTableOfTensorsV2": "AnonymousMutableHashTableOfTensors",
    "MutableHashTableV2": "AnonymousMutableHashTable",
}
_SAFE_TO_SHARE = ("MutexV2", "SummaryWriter")
# These pair the CPU and GPU forms of a Keras RNN by name.
_NAMING_ATTRIBUTES = ("api_implements", "backward_function_name", "forward_function_name")
_VARIANT = tf.variant.as_datatype_enum
_RESOURCE = tf.resource.as_datatype_enum


def to_functions(computation: Any, name: str) -> list[Any]:
    """The `FunctionDef`s of a `TensorFlow` computation proto.

    The last is called `name`. It takes the parameter's leaves, then the session token if
    it reads that, and returns the result's leaves. The others' names start with
    `name`, since those of different graphs collide.
    """
    graph = tf.compat.v1.GraphDef.FromString(computation.graph_def.value)
    functions = list(graph.library.function)
    new_names = {f.signature.name: f"{name}_{f.signature.name}" for f in functions}
    main = _main_function(graph, computation)
    for function in [*functions, main]:
        function.signature.name = new_names.get(function.signature.name, name)
        for key in _NAMING_ATTRIBUTES:
            if key in function.attr:
                function.attr[key].s = f"{name}_".encode() + function.attr[key].s
        for node in function.node_def:
            _make_state_private(node)
            node.op = new_names.get(node.op, node.op)
            _rename_functions(node.attr, new_names)
    loops = _reduces_as_loops([*functions, main], name)
    return [*functions, *loops, main]


def unwrapped_positions(computation: Any) -> list[int] | None:
    """Finds each result's place in the element, if the graph only calls `get_single_element`."""
    if computation.initialize_op or b"DatasetToSingleElement" not in computation.graph_def.value:
        return None
    graph = tf.compat.v1.GraphDef.FromString(computation.graph_def.value)
    nodes = {node.name: node for node in graph.node}

    def source(tensor: str) -> tuple[Any, int]:
        node = nodes[node_name(tensor)]
        if node.op == "Identity" and len(node.input) == 1:
            return source(node.input[0])
        return node, int(tensor.partition(":")[2] or 0)

    sources = list(map(source, _bound_tensors(computation.result)))
    for node, _ in sources:
        if node.op != "DatasetToSingleElement" or len(node.input) != 1:
            return None
        if source(node.input[0])[0].op != "Placeholder":
            return None
    return [position for _, position in sources]


def is_constant(main: Any) -> bool:
    """Whether it only makes constants, as the zero of an aggregation does."""
    ops = {node.op for node in main.node_def}
    return not main.signature.input_arg and ops <= {"Const", "Fill", "Identity"}


def _main_function(graph: Any, computation: Any) -> Any:
    nodes = {node.name: node for node in graph.node}
    results = list(_bound_tensors(computation.result))
    arguments = {
        node_name(tensor): f"{INPUT_PREFIX}{i}"
        for i, tensor in enumerate(_bound_tensors(computation.parameter))
    }
    initializer = [computation.initialize_op] if computation.initialize_op else []
    needed = _ancestors(nodes, [*results, *initializer])
    if (token := node_name(computation.session_token_tensor_name)) in needed:
        arguments[token] = "tff_fl_token"
    initializing = _ancestors(nodes, initializer)
    library = {f.signature.name: f.signature for f in graph.library.function}
    outputs = {name: list(typed_outputs(nodes[name], library)) for name in needed}

    def output(tensor: str) -> tuple[str, int]:
        producer, _, index = tensor.partition(":")
        return outputs[producer][int(index or 0)]

    main, _ = new_function("", [])
    for i, (placeholder, argument) in enumerate(arguments.items()):
        attributes = nodes[placeholder].attr
        main.signature.input_arg.add(name=argument, type=attributes["dtype"].type)
        main.arg_attr[i].attr["_output_shapes"].list.shape.append(attributes["shape"].shape)
        identity = main.node_def.add(name=placeholder, op="Identity", input=[argument])
        identity.attr["T"].type = attributes["dtype"].type

    for source in graph.node:
        if source.name not in needed or source.name in arguments:
            continue
        node = main.node_def.add()
        node.CopyFrom(source)
        node.input[:] = [t if t.startswith("^") else output(t)[0] for t in source.input]
        # Whatever can reach an initialized resource waits for the initializer.
        if source.name not in initializing and any(
            node_name(tensor) in initializing for tensor in source.input
        ):
            node.input.append(f"^{computation.initialize_op}")
        if "_class" in node.attr:
            colocated = node.attr["_class"].list.s
            colocated[:] = [c for c in colocated if c.decode().removeprefix("loc:@") in needed]

    for i, (reference, dtype) in enumerate(map(output, results)):
        main.signature.output_arg.add(name=f"tff_fl_output_{i}", type=dtype)
        main.ret[f"tff_fl_output_{i}"] = reference
    return main


def _bound_tensors(binding: Any) -> Iterator[str]:
    if binding.HasField("tensor"):
        yield binding.tensor.tensor_name
    elif binding.HasField("sequence"):
        if not binding.sequence.variant_tensor_name:
            raise NotImplementedError(
                "This runtime cannot run a graph that binds a sequence as a serialized dataset. "
                "Use tff_fl.runtime.stock()."
            )
        yield binding.sequence.variant_tensor_name
    for element in binding.struct.element:
        yield from _bound_tensors(element)


def _ancestors(nodes: Mapping[str, Any], tensors: Iterable[str]) -> set[str]:
    found: set[str] = set()
    waiting = list(tensors)
    while waiting:
        if (name := node_name(waiting.pop())) not in found:
            found.add(name)
            waiting.extend(nodes[name].input)
    return found


def _make_state_private(node: Any) -> None:
    """Has each call make its own variables and tables, so that no two clients share one."""
    if node.op == "VarHandleOp":
        node.attr["shared_name"].s = private_api.ANONYMOUS_RESOURCE
    elif node.op in _ANONYMOUS_TWINS:
        node.op = _ANONYMOUS_TWINS[node.op]
        for key in "container", "shared_name", "use_node_name_sharing":
            node.attr.pop(key, None)
    elif "shared_name" in node.attr and node.op not in _SAFE_TO_SHARE:
        raise NotImplementedError(
            f"This runtime cannot run the TensorFlow 1 op {node.op}, whose state clients would "
            "share. Use its TensorFlow 2 form, or tff_fl.runtime.stock()."
        )


def _rename_functions(attributes: Mapping[str, Any], new_names: Mapping[str, str]) -> None:
    for function in callees(attributes):
        function.name = new_names.get(function.name, function.name)
        _rename_functions(function.attr, new_names)


def _reduces_as_loops(functions: Sequence[Any], prefix: str) -> list[Any]:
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
    rename_tensors(owner, renamed)


def _argument_shape(function: Any, index: int) -> Any:
    if index in function.arg_attr and "_output_shapes" in function.arg_attr[index].attr:
        return function.arg_attr[index].attr["_output_shapes"].list.shape[0]
    return tf.TensorShape(None).as_proto()
