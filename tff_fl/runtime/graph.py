"""A TensorFlow function, loaded into this process at its first call."""

import contextlib
import functools
import pickle
import threading
import uuid
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tff_fl._internal import private_api
from tff_fl.runtime import gpu_graphs, graph_import, one_thread
from tff_fl.runtime.cancellation import Cancellation

# Within one graph only data orders the ops, and these can pass it by another way.
_OUTSIDE_EFFECTS = ("PyFunc", "WriteFile", "SaveV2", "SaveDataset", "DatasetToTFRecord")


class Graph:
    """Maps flat tensors to flat tensors. It keeps no state, so all threads share one."""

    def __init__(
        self, write: Callable[[Any, str], list[Any]], source: Any, plain: bool = False
    ) -> None:
        """`write(source, name)` gives `FunctionDef`s, as `graph_import.to_functions` does.

        A `plain` graph always runs on TensorFlow's usual executor.
        """
        self._write, self.source, self._is_plain = write, source, plain
        self._name = f"tff_fl_{uuid.uuid4().hex}"
        self._lock = threading.Lock()
        self._loaded, self._threads = False, 0
        self._written: list[Any] = []
        self._constants: list[tf.Tensor] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Graph, (self._write, self.source, self._is_plain)

    def __call__(self, inputs: list[tf.Tensor], cancellation: Cancellation) -> list[tf.Tensor]:
        try:
            return self.run(inputs, cancellation)
        except tf.errors.InvalidArgumentError:
            # Only the usual executor names the failed op.
            if self._threads and not self.has_outside_effects:
                Graph(self._write, self.source, plain=True)(inputs, Cancellation())
            raise

    def run(self, inputs: list[tf.Tensor], cancellation: Cancellation) -> list[tf.Tensor]:
        """Calls it, with no second try for the sake of a better error."""
        if not self._loaded:
            self._load(inputs)
        if self._constants is not None:
            return list(self._constants)
        with one_thread.reserved(self._threads):
            outputs = self._call(inputs, cancellation)
        if self._is_constant:
            self._constants = list(outputs)
        return outputs

    def functions(self, name: str) -> list[Any]:
        """Writes its `FunctionDef`s anew. The last is called `name`."""
        return self._write(self.source, name)

    def write_now(self) -> None:
        """Writes the functions for its first call, which raises whatever `write` may."""
        self._written = self.functions(self._name)

    def has_op(self, *ops: str) -> bool:
        """Whether it may have one of these. A source's pickle holds all its ops' names."""
        source = pickle.dumps(self.source)
        return any(op.encode() in source for op in ops)

    @functools.cached_property
    def has_outside_effects(self) -> bool:
        """Whether it calls Python or writes a file."""
        return self.has_op(*_OUTSIDE_EFFECTS)

    def _call(self, inputs: list[tf.Tensor], cancellation: Cancellation) -> list[tf.Tensor]:
        tokens = [tf.constant(uuid.uuid4().hex) for _ in range(self._inputs - len(inputs))]
        return private_api.call_function(
            self._name, inputs + tokens, self._outputs, self._attributes, cancellation.manager
        )

    def _load(self, inputs: list[tf.Tensor]) -> None:
        with self._lock:
            if self._loaded:
                return
            functions, self._written = self._written or self.functions(self._name), []
            main = functions[-1]
            self._inputs = len(main.signature.input_arg)
            self._outputs = len(main.signature.output_arg)
            self._is_constant = graph_import.is_constant(main)
            if not private_api.has_only_cpus():
                gpu_graphs.adapt(functions)
            suits = self._inputs and not self._is_plain
            self._threads = one_thread.prepare(functions) if suits else 0
            # Optimizing a graph without inputs only makes copies of its constants: initial weights.
            self._attributes = private_api.function_attributes(self._inputs > 0, self._threads > 0)
            for function in functions:
                private_api.add_function(function)
            names = [function.signature.name for function in reversed(functions)]
            weakref.finalize(self, _remove_functions, names).atexit = False
            # A cancelled call only compiles. Otherwise each thread's first call would do that.
            cancelled = Cancellation()
            cancelled.cancel()
            with contextlib.suppress(tf.errors.OpError):  # The real call reports a faulty graph.
                self._call(inputs, cancelled)
            self._loaded = True


def _remove_functions(names: list[str]) -> None:
    for name in names:
        private_api.remove_function(name)
