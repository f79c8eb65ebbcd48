"""Makes a client's dataset cheaply: when it is read, from few ops, and without tf.data's tuning."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import tree
from tensorflow.python.eager import context, execute

from tff_fl._internal.tensors import adopted

_MOST_REPEATED_BYTES = 32 * 2**20  # TFF's stock runtime refuses a dataset above 100 MiB.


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
        function: Callable[..., Any],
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
    def details(self) -> tuple[Any, ...]:
        """The constructor's arguments after `source`."""
        return self.arguments, self._element_spec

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


class Takers(NamedTuple):
    """Functions from the rows of a source to a nest of arrays with their examples."""

    take: Callable[[np.ndarray], Any]
    # If it is given, it leaves the first array as the bytes that `take` divides by 255. A graph
    # does that batch by batch, in less time and memory.
    take_pixels: Callable[[np.ndarray], Any] | None


class Batches(NamedTuple):
    """A client's batches, before any example is read. Each epoch has its own short last batch."""

    rows: np.ndarray
    order: np.ndarray  # Places in `rows`, epoch after epoch. The last epoch may be cut short.
    batch_size: int

    def starts(self, offset: int) -> list[int]:
        """Lists each batch's first place in `order`, plus `offset`."""
        stop, epoch = offset + len(self.order), len(self.rows) or 1
        return [
            start
            for first in range(offset, stop, epoch)
            for start in range(first, min(first + epoch, stop), self.batch_size)
        ]


class DeferredBatches(DeferredDataset):
    """A deferred dataset whose function returns `Batches`, of so many `examples` in all.

    Our runtimes cut those from arrays, with no dataset at all, wherever a graph allows it.
    `takers(source)` gives the `Takers` of their rows.
    """

    def __init__(
        self,
        function: Callable[..., Batches],
        source: object,
        arguments: tuple[Any, ...],
        element_spec: Any,
        examples: int,
        takers: Callable[[Any], Takers],
    ) -> None:
        self.examples, self._takers = examples, takers
        super().__init__(function, source, arguments, element_spec)

    @property
    def details(self) -> tuple[Any, ...]:
        return *super().details, self.examples, self._takers

    def takers(self) -> Takers:
        return self._takers(self.source)

    def batches(self) -> Batches:
        return self.function(self.source, *self.arguments)

    def build(self) -> tf.data.Dataset:
        take, (rows, order, batch_size) = self.takers().take, self.batches()
        full, rest = divmod(len(rows), batch_size)
        sizes = [batch_size] * full + [rest] * (rest > 0) or [batch_size]
        size = len(order) * example_bytes(self._element_spec)
        if len(order) <= len(rows) or size <= _MOST_REPEATED_BYTES:
            return cut_into_batches(take(rows[order]), sizes, self._element_spec)
        return _gather_batches(take(rows), order, sizes)


def untuned(variant: tf.Tensor, own_options: bytes = b"", **signature: Any) -> tf.Tensor:
    """The dataset without tf.data's extra threads and rewrites, unless `own_options` has them.

    Clients already fill the cores, so those only cost time.
    """
    # Joined protos merge, and the later one wins.
    options = _without_tuning() + own_options
    return tf.raw_ops.OptionsDataset(input_dataset=variant, serialized_options=options, **signature)


@functools.cache
def _without_tuning() -> bytes:
    """Serializes options that switch tuning off. An iterator would rewrite its graph otherwise.

    These are serialized, for the raw op: the public `with_options` costs as much as it would save.
    """
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    with tf.init_scope():
        carrier = tf.data.experimental.to_variant(tf.data.Dataset.range(0).with_options(options))
        return tf.raw_ops.GetOptions(input_dataset=carrier).numpy()


_CPU = "/job:localhost/replica:0/task:0/device:CPU:0"
_IN_CALLERS_THREAD = ("executor_type", "SINGLE_THREADED_EXECUTOR")
# {a maker, its tensors' dtypes and its settings: the concrete function and its name}
_MAKERS: dict[tuple[Any, ...], tuple[Any, bytes]] = {}


def dataset_variant(
    make: Callable[..., tf.Tensor], tensors: Sequence[tf.Tensor], **settings: Any
) -> tf.Tensor:
    """Calls `make(*tensors, **settings)`, which runs dataset ops, through a function that is kept.

    Today's TensorFlow compiles an eager dataset op anew at every call, in half a millisecond.
    """
    if not tf.executing_eagerly():
        return make(*tensors, **settings)
    key = (make, repr(settings), *(tensor.dtype for tensor in tensors))
    if key not in _MAKERS:
        specs = [tf.TensorSpec(None, tensor.dtype) for tensor in tensors]
        function = tf.function(lambda *given: make(*given, **settings), autograph=False)
        concrete = function.get_concrete_function(*specs)
        _MAKERS.setdefault(key, (concrete, concrete.name))
    with tf.device(_CPU):
        name, here = _MAKERS[key][1], context.context()
        return execute.quick_execute(name, 1, list(tensors), _IN_CALLERS_THREAD, here)[0]


def batched_spec(arrays: Any) -> Any:
    return tree.map_structure(
        lambda part: tf.TensorSpec((None, *part.shape[1:]), part.dtype), arrays
    )


def example_bytes(batch_spec: Any) -> int:
    """Counts the bytes of one example. A part of unknown size counts as none."""
    return sum(s.dtype.size * (s.shape[1:].num_elements() or 0) for s in tree.flatten(batch_spec))


def cut_into_batches(arrays: Any, sizes: Sequence[int], spec: Any) -> tf.data.Dataset:
    """Cuts a nest of arrays into batches, whose sizes cycle through `sizes` until the rows run out.

    A round builds a dataset per client, and for a small model `tf.data`'s overhead outweighs the
    training. So this uses three raw ops, which skip the Python wrappers' type inference, and cuts
    batches as views of one tensor, where `from_tensor_slices` would copy example by example.
    """
    specs = tree.flatten(spec)
    parts = [np.asarray(sizes, np.int64), *tree.flatten(arrays)]  # They are of the callers' making.
    variant = dataset_variant(
        _rebatched,
        list(map(adopted, parts)),
        output_shapes=[part.shape.as_list() for part in specs],
        output_types=[part.dtype.as_datatype_enum for part in specs],
    )
    return tf.data.experimental.from_variant(variant, spec)


def _rebatched(sizes: tf.Tensor, *components: tf.Tensor, **signature: Any) -> tf.Tensor:
    whole = tf.raw_ops.TensorDataset(
        components=components, output_shapes=signature["output_shapes"]
    )
    batches = tf.raw_ops.RebatchDatasetV2(
        input_dataset=whole, batch_sizes=sizes, drop_remainder=False, **signature
    )
    return untuned(batches, **signature)


def _gather_batches(arrays: Any, order: np.ndarray, sizes: Sequence[int]) -> tf.data.Dataset:
    """Batches the rows `order` like `cut_into_batches`, but holds each example only once."""
    whole = tree.map_structure(adopted, arrays)
    places = cut_into_batches(order, sizes, batched_spec(order))
    return places.map(lambda rows: tree.map_structure(lambda part: tf.gather(part, rows), whole))
