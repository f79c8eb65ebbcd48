"""A client's Keras model, and the one loop over its data that every algorithm uses."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import tensorflow as tf

from tff_fl import private_api, seeds
from tff_fl.local import strided_convolutions
from tff_fl.local.model_spec import ModelFn, ModelWeights, build_model
from tff_fl.local.objective import Batch

Carry = TypeVar("Carry")


class Work(NamedTuple):
    """How much a pass over a client's data saw."""

    examples: tf.Tensor
    steps: tf.Tensor


class ClientModel:
    """Build it outside a `local_computation`, and call its methods inside one."""

    def __init__(self, model_fn: ModelFn) -> None:
        with tf.variable_creator_scope(_start_at_zero):
            self.model = build_model(model_fn, 0)
        self.keras_model = self.model.parts.model
        strided_convolutions.subsample_first(self.keras_model)
        self.variables = ModelWeights(
            list(self.model.trainable_variables), list(self.model.non_trainable_variables)
        )
        # A computation holds its variables' first values, unless those are zero.
        for variable in tf.nest.flatten(self.variables):
            variable.assign(tf.zeros_like(variable))
        self._generator = tf.random.Generator.from_state([0, 0, 0], "philox")

    def load(
        self, weights: ModelWeights, seed: int, round_number: tf.Tensor, client_id: tf.Tensor
    ) -> None:
        """Takes on `weights`, and the dropout masks of this seed, round and client."""
        for variable, value in zip(
            tf.nest.flatten(self.variables), tf.nest.flatten(weights), strict=True
        ):
            variable.assign(tf.ensure_shape(value, variable.shape), read_value=False)
        for layer in private_api.all_layers(self.keras_model):
            if isinstance(layer, tf.keras.layers.Normalization):
                layer.finalize_state()  # Or it would use what its variables held when it was built.
        for metric in private_api.metrics_of_layers(self.keras_model):
            for variable in metric.variables:  # Keras counts some among the weights.
                variable.assign(tf.zeros_like(variable))
        if private_api.random_layers(self.keras_model):
            stream = seeds.stream(seed, seeds.Purpose.DROPOUT, round_number, client_id)
            self._generator.state.assign(tf.concat([[0], stream], 0))

    def __call__(self, x: Any, training: bool) -> Any:
        with private_api.drawing_from(self.keras_model, self._generator):
            return self.model.predict_on_batch(x, training)

    def weights(self) -> ModelWeights:
        return tf.nest.map_structure(lambda variable: variable.read_value(), self.variables)

    def metrics(self) -> Any:
        """The sums behind the model's metrics, over every batch so far."""
        return self.model.report_local_unfinalized_metrics()

    def train(
        self,
        dataset: tf.data.Dataset,
        step: Callable[[Carry, list[Any], tf.Tensor], Carry],
        carry: Carry,
        factors: Sequence[Any] | None = None,
    ) -> tuple[Carry, Work]:
        """Calls `step(carry, gradients, batch_size)` for each batch.

        An unused weight's gradient is zero, and an embedding's is `tf.IndexedSlices`.
        """

        def one_batch(state: tuple[Carry, Work], batch: Any) -> tuple[Carry, Work]:
            carry, work = state
            batch = Batch.of(batch)
            with tf.GradientTape() as tape:
                loss = self.model.measure(batch, self(batch.x, training=True), factors)
            gradients = tape.gradient(loss, self.variables.trainable, unconnected_gradients="zero")
            size = tf.cast(batch.size, tf.int64)
            return step(carry, gradients, size), Work(work.examples + size, work.steps + 1)

        nothing = tf.zeros([], tf.int64)
        return fold(dataset, one_batch, (carry, Work(nothing, nothing)))

    def evaluate(self, dataset: tf.data.Dataset) -> None:
        def one_batch(count: tf.Tensor, batch: Any) -> tf.Tensor:
            batch = Batch.of(batch)
            self.model.measure(batch, self(batch.x, training=False))
            return count + 1

        fold(dataset, one_batch, tf.constant(0))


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


def _start_at_zero(create: Callable[..., tf.Variable], **arguments: Any) -> tf.Variable:
    """Skips the random initializers: their values would only be overwritten."""
    shape, dtype = arguments.get("shape"), arguments.get("dtype")
    if arguments.get("trainable") and shape is not None and dtype is not None:
        arguments["initial_value"] = lambda: tf.zeros(shape, dtype)
    return create(**arguments)
