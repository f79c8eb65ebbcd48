"""Reads and writes `FunctionDef`s by hand, which is far quicker than tracing them."""

from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any

import tensorflow as tf

from tff_fl._internal import private_api

CALLS = ("PartitionedCall", "StatefulPartitionedCall")
LOOPS = ("While", "StatelessWhile")
BRANCHES = ("If", "StatelessIf", "Case", "StatelessCase")


class NoShortcut(Exception):
    """The graph does something that a rewrite does not cover, and must run as it is."""


def new_function(name: str, types: Sequence[int]) -> tuple[Any, list[str]]:
    function = tf.compat.v1.GraphDef().library.function.add()
    function.signature.name = name
    function.signature.is_stateful = True
    for i, dtype in enumerate(types):
        function.signature.input_arg.add(name=f"input_{i}", type=dtype)
    return function, arguments_of(function)


def add_node(function: Any, name: str, op: str, inputs: list[str], attr: Mapping[str, Any]) -> None:
    function.node_def.add(name=name, op=op, input=inputs, attr=attr)


def set_results(function: Any, tensors: list[str], types: Sequence[int], *must_run: str) -> None:
    for i, (tensor, dtype) in enumerate(zip(tensors, types, strict=True)):
        function.signature.output_arg.add(name=f"output_{i}", type=dtype)
        function.ret[f"output_{i}"] = tensor
    for name in must_run:
        function.signature.control_output.append(name)
        function.control_ret[name] = name


def call_attributes(function: Any) -> dict[str, Any]:
    return {
        "f": reference_to(function),
        "Tin": type_list([argument.type for argument in function.signature.input_arg]),
        "Tout": type_list([argument.type for argument in function.signature.output_arg]),
    }


def reference_to(function: Any) -> Any:
    return tf.compat.v1.AttrValue(func={"name": function.signature.name})


def type_list(types: Sequence[int]) -> Any:
    return tf.compat.v1.AttrValue(list={"type": types})


def shape_list(shapes: Sequence[Any]) -> Any:
    return tf.compat.v1.AttrValue(list={"shape": shapes})


def unknown_shapes(count: int) -> Any:
    return shape_list([tf.TensorShape(None).as_proto()] * count)


def callees(attributes: Mapping[str, Any]) -> Iterator[Any]:
    """Yields each reference to a function among a node's attributes."""
    for attribute in attributes.values():
        yield from [attribute.func] if attribute.HasField("func") else attribute.list.func


def node_name(tensor: str) -> str:
    return tensor.lstrip("^").partition(":")[0]


def data_inputs(node: Any) -> list[str]:
    """Lists the tensors that a node reads, without the nodes that it only waits for."""
    return [tensor for tensor in node.input if not tensor.startswith("^")]


def typed_outputs(node: Any, library: Mapping[str, Any]) -> Iterator[tuple[str, int]]:
    """Yields each output of a node: its name inside a function, and its dtype."""
    signature = library.get(node.op) or private_api.op_signature(node.op)
    if signature is None:
        raise NotImplementedError(
            f"TensorFlow does not know the op {node.op}. Load the library that defines it."
        )
    defaults = {attribute.name: attribute.default_value for attribute in signature.attr}

    def attribute(name: str) -> Any:
        return node.attr[name] if name in node.attr else defaults[name]

    for output in signature.output_arg:
        if output.type_list_attr:
            dtypes = list(attribute(output.type_list_attr).list.type)
        else:
            dtypes = [attribute(output.type_attr).type if output.type_attr else output.type]
            dtypes *= attribute(output.number_attr).i if output.number_attr else 1
        for i, dtype in enumerate(dtypes):
            yield f"{node.name}:{output.name}:{i}", dtype


def rename_tensors(function: Any, new_names: Mapping[str, str]) -> None:
    """Has the function's nodes and results read other tensors."""
    for node in function.node_def:
        if not new_names.keys().isdisjoint(node.input):
            node.input[:] = [new_names.get(tensor, tensor) for tensor in node.input]
    for key, tensor in list(function.ret.items()):
        function.ret[key] = new_names.get(tensor, tensor)


def arguments_of(function: Any) -> list[str]:
    return [argument.name for argument in function.signature.input_arg]


def results_of(function: Any) -> list[str]:
    return [function.ret[result.name] for result in function.signature.output_arg]


def keep_nodes(function: Any, names: Set[str]) -> None:
    """Removes the function's other nodes."""
    for at in reversed(range(len(function.node_def))):
        if function.node_def[at].name not in names:
            del function.node_def[at]


def turn_into_no_op(node: Any) -> None:
    """Leaves only the node's place in the order of the ops."""
    node.op, node.input[:] = "NoOp", [tensor for tensor in node.input if tensor.startswith("^")]
    node.ClearField("attr")
    node.ClearField("experimental_type")


class Writer:
    """Appends nodes to a function, with names that begin with `prefix`."""

    def __init__(self, function: Any, prefix: str) -> None:
        self._function, self._prefix = function, prefix

    def __call__(self, op: str, *inputs: str, **attributes: Any) -> str:
        """Adds an op, and returns its first output, or else its name as a control input."""
        outputs = self.outputs(op, *inputs, **attributes)
        return outputs[0] if outputs else f"^{self._function.node_def[-1].name}"

    def outputs(self, op: str, *inputs: str, **attributes: Any) -> list[str]:
        """Adds an op. An attribute is a dtype, a list of them, a number or an `AttrValue`."""
        name = f"{self._prefix}/{op}_{len(self._function.node_def)}"
        values = {key: _attribute(value) for key, value in attributes.items()}
        add_node(self._function, name, op, list(inputs), values)
        return [tensor for tensor, _ in typed_outputs(self._function.node_def[-1], {})]

    def constant(self, value: Any, dtype: tf.DType = tf.int32) -> str:
        tensor = tf.compat.v1.AttrValue(tensor=tf.make_tensor_proto(value, dtype))
        return self("Const", dtype=dtype, value=tensor)

    def gather(self, values: str, indices: str, dtype: tf.DType) -> str:
        """Adds a `tf.gather` along the first axis, with int32 indices."""
        types = {"Tparams": dtype, "Tindices": tf.int32, "Taxis": tf.int32}
        return self("GatherV2", values, indices, self.constant(0), **types)


def _attribute(value: Any) -> Any:
    if isinstance(value, tf.DType):
        return tf.compat.v1.AttrValue(type=value.as_datatype_enum)
    if isinstance(value, list):
        return type_list([tf.as_dtype(dtype).as_datatype_enum for dtype in value])
    return tf.compat.v1.AttrValue(i=value) if isinstance(value, int) else value


def is_pure(op: str) -> bool:
    """Whether the op's results follow from its inputs alone, and it does nothing else."""
    signature = private_api.op_signature(op)
    if signature is None or signature.is_stateful or "Dataset" in op:
        return False
    return not any("func" in attribute.type for attribute in signature.attr)
