"""Lets a graph run op after op on one thread.

Clients already fill the cores. TensorFlow's usual executor still passes ops and every batch from
thread to thread, which doubles the time of a small model's step.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from tff_fl import private_api
from tff_fl.runtime import settings

_BRANCHES = {"If", "StatelessIf", "Case", "StatelessCase"}
# These have ops wait for one another, which one thread cannot do.
_WAITING = {"Switch", "RefSwitch", "Merge", "Enter", "MutexLock", "VariableV2", "TemporaryVariable"}
# Inside a loop, only the usual executor gets oneDNN's kernels for these.
_SLOWER = ("Conv", "Depthwise", "FusedBatchNorm", "MaxPool", "AvgPool", "BatchMatMul", "Einsum")
_FULL_PRECISION = (tf.float32.as_datatype_enum, tf.float64.as_datatype_enum)

_changed = threading.Condition()
_blocked = 0


def prepare(functions: Sequence[Any]) -> int:
    """Changes the `FunctionDef`s if they suit, and gives the threads that a call blocks, or 0."""
    nodes = [node for function in functions for node in function.node_def]
    if not settings.blockable_threads or not private_api.has_only_cpus() or any(map(_unfit, nodes)):
        return 0
    if (threads := 1 + _nested_branches(functions)) > settings.THREADS_PER_GRAPH:
        return 0
    for node in nodes:
        private_api.fit_for_one_thread(node)
    return threads


@contextlib.contextmanager
def reserved(threads: int) -> Iterator[None]:
    """With TensorFlow's whole pool blocked, no thread would be left to wake the others."""
    global _blocked
    with _changed:
        _changed.wait_for(lambda: _blocked + threads <= settings.blockable_threads)
        _blocked += threads
    try:
        yield
    finally:
        with _changed:
            _blocked -= threads
            _changed.notify_all()


def _unfit(node: Any) -> bool:
    if node.op == "MatMul":
        return node.attr["T"].type not in _FULL_PRECISION
    return node.op in _WAITING or node.op.startswith(_SLOWER)


def _nested_branches(functions: Sequence[Any]) -> int:
    """A branch runs on another thread, while the one around it waits."""
    by_name = {function.signature.name: function for function in functions}

    def called(node: Any) -> Iterator[str]:
        if node.op in by_name:
            yield node.op
        for attribute in node.attr.values():
            for function in [attribute.func] if attribute.HasField("func") else attribute.list.func:
                yield function.name

    @functools.cache
    def depth(name: str) -> int:
        nodes = by_name[name].node_def if name in by_name else []
        return max(((n.op in _BRANCHES) + depth(f) for n in nodes for f in called(n)), default=0)

    return depth(functions[-1].signature.name)
