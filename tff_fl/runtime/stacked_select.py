"""Serves all of a client's keys in one gather, where `federated_select` would go key by key.

It applies when `select_fn` only gathers at its key, and the client reads the selected sequence
only as `batch(number of keys).get_single_element()`. No dataset then lies between the two.
"""

from typing import Any

import tensorflow as tf

from tff_fl.runtime import steps
from tff_fl.runtime.function_defs import (
    NoShortcut,
    Writer,
    arguments_of,
    data_inputs,
    is_pure,
    node_name,
    rename_tensors,
    results_of,
    turn_into_no_op,
)
from tff_fl.runtime.graph import Graph
from tff_fl.runtime.inlining import inline_calls


def of_all_keys(select: steps.Function) -> Graph | None:
    """Returns a graph that takes a vector of keys and stacks `select`'s results, if it is sure."""
    if len(select.steps) != 1 or not isinstance(step := select.steps[0], steps.CallGraph):
        return None
    if (step.inputs, step.outputs) != (select.parameters, select.results) or step.sequence_inputs:
        return None
    return _if_possible(Graph(_gathering_all, step.graph))


def taking_stacks(graph: Graph, at: int, length: int) -> Graph | None:
    """Returns `graph` with the stacked elements in place of its input `at`, if it is sure."""
    return _if_possible(Graph(_taking_stacks, (graph, at, length)))


def _if_possible(graph: Graph) -> Graph | None:
    try:
        graph.functions("trial")
    except NoShortcut:
        return None
    return graph


def _gathering_all(graph: Graph, name: str) -> list[Any]:
    functions = graph.functions(name)
    inline_calls(functions)
    main = functions[-1]
    flow, arguments = _Flow(main), arguments_of(main)
    if not all(is_pure(node.op) for node in main.node_def):
        raise NoShortcut

    def require_key(tensor: str) -> None:
        if (source := flow.source(tensor)) != arguments[-1]:
            key, last = flow.producer(source, "Minimum").input[:2]
            if flow.constant(last).ndim:
                raise NoShortcut
            require_key(key)

    write = Writer(main, "stacked")
    for result, tensor in list(main.ret.items()):
        gather = flow.producer(tensor, "GatherV2")
        table, axis = flow.source(gather.input[0]), int(flow.constant(gather.input[2]))
        require_key(gather.input[1])
        if table not in arguments[:-1] or (
            "batch_dims" in gather.attr and gather.attr["batch_dims"].i
        ):
            raise NoShortcut
        shape = main.arg_attr[arguments.index(table)].attr["_output_shapes"].list.shape[0]
        if axis < 0 or not tf.TensorShape(shape).is_fully_defined():
            raise NoShortcut
        if axis:
            order = write.constant([axis, *(i for i in range(len(shape.dim)) if i != axis)])
            main.ret[result] = write("Transpose", tensor, order, T=gather.attr["Tparams"])
    del main.arg_attr[len(arguments) - 1]
    for node in main.node_def:
        node.attr.pop("_output_shapes", None)
    return functions


def _taking_stacks(source: tuple[Graph, int, int], name: str) -> list[Any]:
    graph, at, length = source
    functions = graph.functions(name)
    inline_calls(functions)
    main = functions[-1]
    flow, arguments = _Flow(main), main.signature.input_arg
    batch, passed = flow.only_reader(arguments[at].name, "BatchDatasetV2")
    single, further = flow.only_reader(f"{batch.name}:handle:0", "DatasetToSingleElement")
    if flow.constant(batch.input[1]) != length:
        raise NoShortcut

    types, shapes = single.attr["output_types"].list.type, single.attr["output_shapes"].list.shape
    stacks = [f"stack_{at}_{i}" for i in range(len(types))]
    described = [
        (argument.name, argument.type, main.arg_attr[i].attr["_output_shapes"].list.shape[:])
        for i, argument in enumerate(arguments)
    ]
    described[at : at + 1] = zip(stacks, types, ([shape] for shape in shapes), strict=True)
    del arguments[:]
    main.arg_attr.clear()
    for i, (argument, dtype, shape) in enumerate(described):
        arguments.add(name=argument, type=dtype)
        main.arg_attr[i].attr["_output_shapes"].list.shape.extend(shape)
    rename_tensors(main, {f"{single.name}:components:{i}": s for i, s in enumerate(stacks)})
    for node in batch, single, *passed, *further:  # Others may wait for them.
        turn_into_no_op(node)
    return functions


class _Flow:
    """Follows tensors through a function's `Identity` ops. Anything else is `NoShortcut`."""

    def __init__(self, function: Any) -> None:
        self._nodes = {node.name: node for node in function.node_def}
        self._results = results_of(function)

    def source(self, tensor: str) -> str:
        node = self._nodes.get(node_name(tensor))
        return self.source(node.input[0]) if node and node.op == "Identity" else tensor

    def producer(self, tensor: str, op: str) -> Any:
        node = self._nodes.get(node_name(self.source(tensor)))
        if node is None or node.op != op:
            raise NoShortcut
        return node

    def constant(self, tensor: str) -> Any:
        return tf.make_ndarray(self.producer(tensor, "Const").attr["value"].tensor)

    def only_reader(self, tensor: str, op: str) -> tuple[Any, list[Any]]:
        """Returns the one node that reads `tensor`, and the `Identity` ops that pass it on."""
        nodes = [n for n in self._nodes.values() if tensor in map(self.source, data_inputs(n))]
        readers = [node for node in nodes if node.op != "Identity"]
        if [node.op for node in readers] != [op] or tensor in map(self.source, self._results):
            raise NoShortcut
        return readers[0], [node for node in nodes if node.op == "Identity"]
