"""Identifies a TFF computation by its graphs, the same whenever the same program traces it."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

from tff_fl.runtime.function_defs import data_inputs, node_name
from tff_fl.training.record.values import plain_digest

_SEEDS = ("seed", "seed2")  # Keras draws them anew for each model.
# Other text holds generated names, or the machine's settings, such as its number of threads.
_MEANINGFUL_TEXTS = ("padding", "equation", "mode")


class TracedCode:
    """What a computation is made of.

    Attributes:
      ops: The kinds of op in its graphs, but for those that give variables their first values.
      digest: Of its federated operators, and of each op with its settings and its direct inputs.
    """

    def __init__(self, computation: tff.Computation) -> None:
        self.ops: set[str] = set()
        self.digest = plain_digest(list(self._parts(computation.to_building_block())))

    def _parts(self, block: Any) -> Iterator[Any]:
        if isinstance(block, tff.framework.Intrinsic):
            yield block.uri
        elif isinstance(block, tff.framework.Literal):
            yield str(block.value)
        elif isinstance(block, tff.framework.CompiledComputation):
            graph = tf.compat.v1.GraphDef.FromString(block.proto.tensorflow.graph_def.value)
            functions = {each.signature.name: each.node_def for each in graph.library.function}
            yield sorted(
                self._body(nodes, functions) for nodes in (graph.node, *functions.values())
            )
        for child in block.children():
            yield from self._parts(child)

    def _body(self, nodes: Any, functions: Mapping[str, Any]) -> str:
        own = {node.name: "call" if node.op in functions else _described(node) for node in nodes}
        self.ops.update(node.op for node in nodes if not _initializes(node))
        wired = (
            (own[node.name], [own.get(node_name(name), "") for name in data_inputs(node)])
            for node in nodes
        )
        return plain_digest(sorted(wired))


def _initializes(node: Any) -> bool:
    return "/Initializer/" in node.name


def _described(node: Any) -> str:
    hashed = hashlib.sha256(node.op.encode())
    for name, value in sorted(node.attr.items()):
        if name == "value":  # Text holds generated names, and an initializer's integers its seed.
            kind = tf.as_dtype(value.tensor.dtype)
            if kind == tf.string or (kind.is_integer and _initializes(node)):
                continue
        is_text = (value.HasField("s") or value.list.s) and name not in _MEANINGFUL_TEXTS
        is_function = value.func.name or value.list.func
        if not (name.startswith("_") or name in _SEEDS or is_text or is_function):
            hashed.update(value.SerializeToString(deterministic=True))
    return hashed.hexdigest()
