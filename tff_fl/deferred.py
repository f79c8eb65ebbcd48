"""A dataset that is built where and when it is read."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf


class DeferredDataset(tf.data.Dataset):
    """Stands for `function(source, *arguments)`, a dataset that is the same at every call.

    Our runtimes call `build` at the client's turn, so a cohort's data is never all in memory.
    `source` is large and lasts, such as a population, and the rest is small: Ray sends the first
    to a node once, and keeps it while a weak reference to it lives. All three must pickle. To any
    other code this is an ordinary dataset. It knows the private names that every subclass of
    `tf.data.Dataset` must.
    """

    def __init__(
        self,
        function: Callable[..., tf.data.Dataset],
        source: object,
        arguments: tuple[Any, ...],
        element_spec: Any,
    ) -> None:
        # The base's constructor would need the variant, and costs more than all the rest.
        self.function, self.source, self.arguments = function, source, arguments
        self._element_spec = element_spec
        if not tf.executing_eagerly():  # A dataset belongs to the graph that it was asked for in.
            self._built = self.build()

    def build(self) -> tf.data.Dataset:
        return self.function(self.source, *self.arguments)

    @property
    def element_spec(self) -> Any:
        return self._element_spec

    def _inputs(self) -> list[tf.data.Dataset]:
        return []

    @functools.cached_property
    def _built(self) -> tf.data.Dataset:
        with tf.init_scope():
            return self.build()

    @functools.cached_property
    def _variant_tensor_attr(self) -> tf.Tensor:
        return self._built._variant_tensor

    @functools.cached_property
    def _graph_attr(self) -> tf.Graph:
        return self._built._graph

    @functools.cached_property
    def _options_attr(self) -> tf.data.Options:
        return self._built._options_attr
