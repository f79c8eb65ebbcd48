"""A client's Keras model, and the loop over its data."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence, Set
from typing import Any, NamedTuple, TypeVar

import tensorflow as tf

from tff_fl._internal import attributes, private_api, raw_draws, seeds
from tff_fl._internal.tensors import with_shape
from tff_fl.client import rewrites
from tff_fl.client.layer_names import layer_named
from tff_fl.client.loss_scale import LossScale
from tff_fl.client.objective import Batch
from tff_fl.client.spec import ModelFn, ModelWeights, build_model
from tff_fl.slicing.recipes import frozen_ids

Carry = TypeVar("Carry")
LossHook = Callable[[Any, tf.Tensor], tf.Tensor]
_FAR_AHEAD = 2**62
_MOST_BACKWARD_PASSES = 6  # In one step's graph, each of which takes time to trace.


class Progress(NamedTuple):
    """How much a pass over a client's data has seen so far."""

    examples: tf.Tensor
    steps: tf.Tensor

    def after(self, batch: Batch) -> "Progress":
        return Progress(self.examples + tf.cast(batch.size, tf.int64), self.steps + 1)


class ClientModel:
    """A client's Keras model, with its loss, metrics and random draws. Call it in a trace."""

    def __init__(self, model_fn: ModelFn, generator: tf.random.Generator | None = None) -> None:
        self._model = build_model(model_fn, 0)
        self.keras_model, self.objective = self._model.parts.model, self._model.objective
        rewrites.subsample_first(self.keras_model)
        rewrites.speed_up(self.keras_model)
        self.variables = ModelWeights(
            list(self._model.trainable_variables), list(self._model.non_trainable_variables)
        )
        # A computation holds its variables' first values, unless those are zero.
        for variable in tf.nest.flatten(self.variables):
            variable.assign(tf.zeros_like(variable))
        # A frozen kernel needs no first value, and then shares the memory of the one that it loads.
        frozen = frozen_ids(self.keras_model)
        kernels = [v for v in self.variables.non_trainable if id(v) in frozen and v.shape.rank > 1]
        self._shared = set(map(id, kernels))
        for kernel in kernels:
            private_api.mark_as_loaded_later(kernel)
        self._generator = generator or raw_draws.own_generator()
        self.side_generator = raw_draws.own_generator()
        self._loss_scale = LossScale(self.keras_model)
        # If set, it is shown each training batch that is measured, with the model's outputs.
        self.watcher: Callable[[Batch, Any], None] | None = None
        self._outputs: dict[int, list[Any]] = {}  # Of each layer in the latest call, by its `id`.

    @property
    def own_trainable(self) -> list[tf.Variable]:
        """The trainable variables of the `model_fn`'s model, whatever `train_instead` was given."""
        return list(self._model.trainable_variables)

    def train_instead(self, variables: Sequence[tf.Variable]) -> None:
        """`variables` are the model's trainable ones, in any order and among others."""
        self.variables = ModelWeights(list(variables), self.variables.non_trainable)

    def load(
        self, weights: ModelWeights, seed: int, round_number: tf.Tensor, client_id: tf.Tensor
    ) -> None:
        """Takes on `weights`, and the random draws of this seed, round and client."""
        assign(self.variables.trainable, weights.trainable)
        self.load_untrained(weights.non_trainable)
        self.reset_tallies()
        self._loss_scale.reset()
        self.reseed(seed, round_number, client_id)

    def reset_tallies(self) -> None:
        for variable in self._tallies():  # Keras counts some among the weights.
            variable.assign(tf.zeros_like(variable))

    def reseed(self, seed: int, round_number: tf.Tensor, client_id: tf.Tensor) -> None:
        raw_draws.start(seed, round_number, client_id)
        if private_api.random_layers(self.keras_model):
            stream = seeds.stream(seed, seeds.Purpose.DROPOUT, round_number, client_id)
            for generator, count in (self._generator, 0), (self.side_generator, _FAR_AHEAD):
                generator.state.assign(tf.concat([[count], stream], 0))

    def load_untrained(self, values: Sequence[Any]) -> None:
        assign(self.variables.non_trainable, values)
        for layer in private_api.all_layers(self.keras_model):
            if isinstance(layer, tf.keras.layers.Normalization):
                layer.finalize_state()  # Or it would use what its variables held when it was built.

    def __call__(self, x: Any, training: bool) -> Any:
        with (
            private_api.drawing_from(self.keras_model, self._generator),
            tables_read_whole(self.keras_model, self._shared),
            private_api.outputs_noted(self.keras_model) as self._outputs,
        ):
            return self._model.predict_on_batch(x, training)

    def output_of(self, name: str, nested: bool = True) -> Any:
        """What the layer of this name returned in the latest call. It may be `nested` in others."""
        layer = layer_named(self.keras_model, name) if nested else self.keras_model.get_layer(name)
        outputs = self._outputs.get(id(layer), [])
        if len(outputs) != 1:
            raise ValueError(
                f"The model calls the layer {name!r} {len(outputs)} times, so it has no one "
                "output. Name a layer that it calls once, such as an Identity put after this one."
            )
        return outputs[0]

    def run_with(self, trainable: Sequence[tf.Tensor], x: Any, training: bool) -> Any:
        """Its outputs with tensors in place of its variables. Gradients reach them."""
        tensor_of = dict(zip(map(id, self.variables.trainable), trainable, strict=True))
        own = [tensor_of[id(variable)] for variable in self.keras_model.trainable_variables]
        with substituted(self.keras_model, own):
            return self(x, training)

    def weights(self) -> ModelWeights:
        return tf.nest.map_structure(lambda variable: variable.read_value(), self.variables)

    def metrics(self) -> Any:
        """The sums behind the model's metrics, over every batch so far."""
        return self._model.report_local_unfinalized_metrics()

    def keras_metrics(self) -> dict[str, tf.keras.metrics.Metric]:
        """Those whose variables `metrics` reads."""
        return self._model.keras_metrics()

    def loss(self, batch: Batch, outputs: Any) -> tf.Tensor:
        """Without the penalties of regularizers and `add_loss`."""
        weighted = self.objective.for_training(batch)
        return self.objective.total(self.objective.values(weighted, outputs), [])

    def gradients(
        self,
        batch: Batch,
        changed: LossHook | None = None,
        factors: Sequence[Any] | None = None,
        measured: bool = True,
        only: Sequence[Any] | None = None,
    ) -> list[Any]:
        """Of Keras's loss, or of the penalties plus `changed(outputs, loss)`.

        An unused weight's gradient is zero, and an embedding's may be `tf.IndexedSlices`. Where
        `only` is false, a gradient may be anything, so that the backward pass can stop early.
        """
        with tf.GradientTape(persistent=only is not None) as tape:
            total = self.total_loss(batch, changed, factors, measured)
        variables = self.variables.trainable
        if only is None:
            return self._loss_scale.gradients(tape, [total], variables)

        def from_place(first: int) -> list[tf.Tensor]:
            wanted = [at for at in range(first, len(only)) if only[at] is not False]
            found = self._loss_scale.gradients(tape, [total], [variables[at] for at in wanted])
            own = dict(zip(wanted, map(tf.convert_to_tensor, found), strict=True))
            return [
                with_shape(own[at], each.shape) if at in own else tf.zeros(each.shape, each.dtype)
                for at, each in enumerate(variables)
            ]

        starts = [at for at, flag in enumerate(only) if not at or flag is not only[at - 1]]
        if all(isinstance(flag, bool) for flag in only):
            return from_place(0)
        starts = starts[:: -(-len(starts) // _MOST_BACKWARD_PASSES)]
        first = tf.argmax(tf.cast(tf.stack(only), tf.int32), output_type=tf.int32)
        branch = tf.searchsorted(starts, first[tf.newaxis], "right")[0] - 1
        return tf.switch_case(branch, [functools.partial(from_place, at) for at in starts])

    def total_loss(
        self, batch: Batch, changed: LossHook | None, factors: Sequence[Any] | None, measured: bool
    ) -> tf.Tensor:
        # A loss hook may differentiate by a hidden layer's output, which that shortcut bypasses.
        with contextlib.nullcontext() if changed else rewrites.pooling_first(self.keras_model):
            outputs = self(batch.x, training=True)
        if measured:
            total = self.measure(weighted := self.objective.for_training(batch), outputs, factors)
            if self.watcher:
                self.watcher(weighted, outputs)
        if changed or not measured:
            penalties, loss = self.keras_model.losses, self.loss(batch, outputs)
            terms = [changed(outputs, loss) if changed else loss, *penalties]
            total = tf.add_n(private_api.in_common_dtype(terms))
        return total

    def measure(self, batch: Batch, outputs: Any, factors: Sequence[Any] | None = None) -> Any:
        """The loss of the model's latest call, which also goes into the metrics."""
        return self._model.measure(batch, outputs, factors)

    def evaluate(self, dataset: tf.data.Dataset) -> None:
        def one_batch(count: tf.Tensor, element: Any) -> tf.Tensor:
            self.evaluate_batch(Batch.of(element))
            return count + 1

        fold(dataset, one_batch, tf.constant(0))

    def evaluate_batch(self, batch: Batch) -> None:
        self.measure(batch, self(batch.x, training=False))

    @contextlib.contextmanager
    def aside(self, trainable: Sequence[Any] | None = None) -> Iterator[None]:
        """What the model does within it, with these weights if given, leaves no trace."""
        layers = private_api.all_layers(self.keras_model)
        memories = [x.states for x in layers if isinstance(x, tf.keras.layers.RNN) and x.stateful]
        variables = [each for each in self.variables.non_trainable if id(each) not in self._shared]
        variables += [*self._tallies(), *tf.nest.flatten(memories), *self._loss_scale.variables]
        variables += [] if trainable is None else self.variables.trainable
        values, generator = [variable.read_value() for variable in variables], self._generator
        if trainable is not None:
            assign(self.variables.trainable, trainable)
        outputs, self._generator = self._outputs, self.side_generator
        with raw_draws.aside():
            yield
        self._outputs, self._generator = outputs, generator
        assign(variables, values)

    def mask_position(self) -> list[tf.Tensor]:
        """Where the dropout masks of the next call begin, for `masks_from`."""
        return [self._generator.state.read_value()]

    @contextlib.contextmanager
    def masks_from(self, position: list[tf.Tensor]) -> Iterator[None]:
        """Within it, a call made `aside` repeats the dropout masks that began at this position."""
        before = self.side_generator.state.read_value()
        self.side_generator.state.assign(position[0])
        yield
        self.side_generator.state.assign(before)

    def _tallies(self) -> list[tf.Variable]:
        metrics = private_api.metrics_of_layers(self.keras_model)
        return [variable for metric in metrics for variable in metric.variables]


def assign(variables: Sequence[tf.Variable], values: Sequence[Any]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(with_shape(value, variable.shape), read_value=False)


def fold(dataset: tf.data.Dataset, step: Callable[[Carry, Any], Carry], carry: Carry) -> Carry:
    """Like `dataset.reduce`, which is several times slower for a training step."""
    batches = iter(dataset)

    def advance(batch: tf.experimental.Optional, carry: Carry) -> tuple[Any, Carry]:
        carry = step(carry, batch.get_value())
        return batches.get_next_as_optional(), carry

    return tf.while_loop(
        lambda batch, _: batch.has_value(),
        advance,
        (batches.get_next_as_optional(), carry),
        parallel_iterations=1,
    )[1]


def counting_fold(
    dataset: tf.data.Dataset, step: Callable[[Carry, Batch, Progress], Carry], carry: Carry
) -> tuple[Carry, Progress]:
    """Calls `step(carry, batch, the work so far)` for each batch."""

    def one_batch(state: tuple[Carry, Progress], element: Any) -> tuple[Carry, Progress]:
        (carry, work), batch = state, Batch.of(element)
        return step(carry, batch, work), work.after(batch)

    return fold(dataset, one_batch, (carry, no_progress()))


def no_progress() -> Progress:
    return Progress(tf.zeros([], tf.int64), tf.zeros([], tf.int64))


@contextlib.contextmanager
def substituted(model: tf.keras.Model, tensors: Sequence[tf.Tensor]) -> Iterator[None]:
    """`tensors` stand for the model's trainable variables."""
    tensor_of = dict(zip(map(id, model.trainable_variables), tensors, strict=True))
    changes = [
        (layer, name, private_api.as_read_by(layer, value, tensor_of[id(value)]))
        for layer in private_api.all_layers(model)
        for name, value in vars(layer).items()
        if id(value) in tensor_of
    ]
    with attributes.replaced(changes), tf.GradientTape() as spy:
        yield
    if missed := [each.name for each in spy.watched_variables() if id(each) in tensor_of]:
        raise ValueError(
            f"The model cannot run with other weights, because it still reads {missed[0]}. Keep "
            "that as an attribute of its layer, and put no @tf.function around the layer's code."
        )


def tables_read_whole(
    model: tf.keras.Model, ids: Set[int]
) -> contextlib.AbstractContextManager[None]:
    """Within it, the embeddings with these `id`s are read whole before their rows are taken.

    A variable would copy shared memory before it gives single rows.
    """
    changes = [
        (layer, "embeddings", private_api.as_read_by(layer, table, table.read_value()))
        for layer in (private_api.all_layers(model) if ids else [])
        if id(table := vars(layer).get("embeddings")) in ids
    ]
    return attributes.replaced(changes)
